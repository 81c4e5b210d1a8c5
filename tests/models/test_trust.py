"""Explanations, likely spans, suspects, thresholds and intervals, beside enumeration and simulation."""

import json
import math
import random
import re

import numpy as np
import pytest
import torch
from scipy import stats

import structeg
from structeg import InputError
from structeg.io.sentences import Sentence
from structeg.lightning import GradientModule, TaggingDataModule
from structeg.models import statistics
from structeg.models.checksums import is_same_data, rare_checksums
from structeg.models.reading import DataReader
from structeg.nn import SparseLinear
from tests import toys
from tests.models.test_rules import EACH, TAGGERS, WORDS, Net, enumerated, random_rules, random_tagger

NESTED = [{"text": "a b 1 22", "label": [[0, 5, "X"], [2, 3, "Y"], [6, 8, "Y"]]}]


def spans_in(entities):
    return [(entity.start, entity.end, entity.label) for entity in entities]


def assert_explained_as_by_enumeration(model, spans_of, sentences, rules=None):
    text = "\n\n".join(map(" ".join, sentences))
    places = iter(match.span() for match in re.finditer(r"\S+", text))
    places = [[next(places) for _ in words] for words in sentences]

    def placed(spans):
        return [(places[n][a][0], places[n][b - 1][1], kind) for n, a, b, kind in spans]

    readings = [(p, placed(spans)) for p, _, spans, _ in enumerated(model, spans_of, sentences, rules or {})]
    chances = {span: sum(p for p, own in readings if span in own) for _, spans in readings for span in spans}
    for least in (0.01, 0.2):
        (likely,) = model.entities([text], min_confidence=least, rules=rules)
        wanted = {span: chance for span, chance in chances.items() if chance >= least}
        assert dict(zip(spans_in(likely), (entity.confidence for entity in likely))) == pytest.approx(wanted, abs=1e-5)
    assert spans_in(why.entity for why in model.explain([text], rules=rules)[0]) == readings[0][1]
    asked = placed(
        (n, a, b, kind)
        for n, words in enumerate(sentences)
        for b in range(len(words) + 1)
        for a in range(b)
        for kind in "XY"
    )
    for span, why in zip(asked, model.explain([text], [asked], rules=rules)[0], strict=True):
        ours, theirs = (next((one for one in readings if (span in one[1]) == has), None) for has in (True, False))
        assert spans_in([why.entity]) == [span]
        assert why.entity.confidence == pytest.approx(chances.get(span, 0), abs=1e-5)
        if ours is None or theirs is None:
            assert (why.margin, why.features) == (math.inf if ours else -math.inf, [])
            continue
        assert why.margin == pytest.approx(math.log(ours[0] / theirs[0]), abs=1e-5)
        assert sum(value for _, value in why.features) == pytest.approx(why.margin, abs=1e-5)
        assert spans_in(why.rival) == theirs[1]
    return why


@pytest.mark.quick
@pytest.mark.parametrize(("scheme", "options"), TAGGERS)
def test_a_taggers_explanations_and_likely_spans_equal_enumeration(train, scheme, options):
    model, tagging = random_tagger(train, scheme, **options)
    r = random.Random(0)
    for seed in range(4):
        model._model.weights = np.random.default_rng(seed).normal(0, 0.2, model._model.shape)
        words = r.sample(WORDS, 4)
        rules = random_rules(r, r.sample([*EACH][:3], 2)) | {"Y": {"at_most": 1}}
        if seed % 2 and rules["X"].get("at_least", 0) <= rules["X"].get("at_most", 9):
            assert_explained_as_by_enumeration(model, tagging.spans, [words[:2], words[2:]], rules)
        else:
            assert_explained_as_by_enumeration(model, tagging.spans, [words])


def test_nested_explanations_equal_enumeration(train):
    model = train(NESTED, task="nested")
    model._model.offset = 0.0
    for seed in range(3):
        model._model.weights = np.random.default_rng(seed).normal(0.01, 0.05, model._model.shape)
        why = assert_explained_as_by_enumeration(model, list, [WORDS[:2]])
    assert {"b: lower[0]=b (first)", "width 1 of Y"} <= dict(why.features).keys()


def test_dense_inputs_and_networks_are_one_entry(train, encoder, tmp_path):
    (tmp_path / "vectors.txt").write_text("a 1 0\nb 0 1\n1 1 1\n22 2 -1\n")
    for name, options in (
        ("word vectors", {"word_vectors": tmp_path / "vectors.txt"}),
        ("encoder", {"encoder": encoder}),
    ):
        model, tagging = random_tagger(train, "IOB2", **options)
        why = assert_explained_as_by_enumeration(model, tagging.spans, [WORDS[:3]])
        assert {name, "1: lower[0]=1"} <= dict(why.features).keys()

    class Spans(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.sparse = SparseLinear(data.num_attributes, 2 * data.max_width)
            torch.nn.init.normal_(self.sparse.weight, std=0.3)

        def forward(self, batch):
            return structeg.NestedSpans(self.sparse(batch["attributes"]).unflatten(2, (-1, 2)), batch["lengths"])

    for nested in (False, True):
        data = TaggingDataModule(NESTED, nested=nested)
        module = GradientModule(Spans() if nested else Net(data.labels, data.num_attributes))
        toys.trainer(max_epochs=1).fit(module, data)
        spans_of = list if nested else module.tagger._model.tagging.spans
        if not nested:
            torch.nn.init.normal_(module.scorer.sparse.weight, std=0.03)
        why = assert_explained_as_by_enumeration(module.tagger, spans_of, [WORDS[:2]])
        assert [name for name, _ in why.features if "→" not in name] == ["network"]


def test_sparse_weights_and_named_attributes_are_explained(train):
    model = train([([{"w": str(n), "size": 0.5}], [f"L{n}"]) for n in range(70)])
    sentence = [{"w": "3", "size": 2.0}, {"w": "5"}]
    for why in model.explain([sentence])[0]:
        assert sum(value for _, value in why.features) == pytest.approx(why.margin)
    assert why.features[0][0] == "#2: w:5"


@pytest.fixture(scope="module")
def sample(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trust") / "model"
    train("sample:train").save(folder)
    return folder


def test_spans_to_explain_are_checked_and_the_picture_keeps_text_as_text(sample):
    model = structeg.load(sample)
    text = "Ada <b>moved to Leeds. Omar stayed."
    ((typeless, inside),) = found = model.explain([text], [[(16, 21), (17, 18, "PER")]])
    assert (typeless.entity[:2], inside.entity[:2], inside.margin < 0 < typeless.margin) == (
        ("Leeds", "LOC"),
        ("Leeds", "PER"),
        True,
    )
    assert "&lt; b &gt;" in found._repr_html_()
    for span, message in (
        ((16, 27), "one sentence"),
        ((0, 99), "one sentence"),
        ((0, 3, "DOG"), "no type"),
        ("Ada", "a span must"),
    ):
        with pytest.raises(InputError, match=f"spans, example 1 .*{message}"):
            model.explain([text], [[span]])
    assert spans_in(model.entities(["Ada Marsh moved to Leeds."], known=[[(0, 9, "PER")]], min_confidence=1)[0])[0] == (
        0,
        9,
        "PER",
    )
    with pytest.raises(InputError, match="min_confidence must be a number from"):
        model.entities([text], min_confidence=90)


@pytest.mark.parametrize("task", ["tagger", "nested"])
def test_a_changed_type_in_the_training_data_is_the_first_suspect(train, cli, tmp_path, task):
    rows = [
        {"text": f"{name} saw {place} {n}", "label": [[0, 3, "PER"], [8, 12, "LOC"]]}
        for n in range(8)
        for name in ("Ada", "Mei")
        for place in ("Rome", "Oslo")
    ]
    rows[13]["label"] = [[0, 3, "PER"], [8, 12, "PER"]]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = train(rows, task=task)
    first, second, *rest = model.suspects(tmp_path / "a.jsonl")
    assert (first.sentence, first.line, first.doubt > 0 > second.doubt, len(rest)) == (13, 14, True, 30)
    assert first.suggested == model.predict([["Ada", "saw", "Rome", "3"]])[0] != first.given
    assert all(one.suggested != one.given for one in rest)
    model.save(tmp_path / "model")
    (tmp_path / "b.jsonl").write_text(cli("evaluate", tmp_path / "model", tmp_path / "a.jsonl", "--suspects", 1).out)
    row = json.loads((tmp_path / "b.jsonl").read_text())
    assert (row["text"], row["label"], row["meta"]["given"]) == (rows[13]["text"], rows[0]["label"], rows[13]["label"])
    assert model.evaluate(tmp_path / "b.jsonl")["gold"] == 2


def test_a_texts_suspects_share_one_line_that_can_replace_it(train, cli, tmp_path):
    text = "Ada saw Rome. Mei saw Oslo. Ada saw Oslo."
    right = [
        [14 * n + start, 14 * n + end, kind] for n in range(3) for start, end, kind in ((0, 3, "PER"), (8, 12, "LOC"))
    ]
    rows = [{"id": f"t{n}", "text": text, "label": right} for n in range(20)]
    rows[7]["label"] = [[0, 3, "LOC"], *right[1:5]]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    train(rows).save(tmp_path / "model")
    row = json.loads(cli("evaluate", tmp_path / "model", tmp_path / "a.jsonl", "--suspects", 2).out)
    meta = row.pop("meta")
    assert row == rows[7] | {"label": right}
    assert (meta["line"], meta["given"], sorted(meta["doubted"])) == (8, rows[7]["label"], [text[28:], text[:13]])
    assert (
        json.loads(cli("label", tmp_path / "model", tmp_path / "a.jsonl", "--json").out.splitlines()[7])["id"] == "t7"
    )


def clustered(random, documents, trials):
    """Counts [documents, trials] whose documents differ in size and in their chance, which is 0.85 on average."""
    total = random.integers(1, 50, (documents, trials))
    return random.binomial(total, random.beta(8.5, 1.5, total.shape)), total


@pytest.mark.quick
@pytest.mark.parametrize("documents", [10, 40, 200])
def test_intervals_and_bounds_hold_as_often_as_they_say(documents):
    random = np.random.default_rng(0)
    right, total = clustered(random, documents, 1000)
    intervals = [statistics.interval(*pair) for pair in zip(right.T, total.T)]
    assert 0.93 <= np.mean([low <= 0.85 <= high for low, high in intervals]) <= 0.98
    other = right - random.binomial(right, random.beta(2, 18, right.shape))
    differences = [
        statistics.difference_interval((a, n), (b, n), (a - b).sum() / n.sum())
        for a, b, n in zip(right.T, other.T, total.T)
    ]
    assert 0.91 <= np.mean([low <= 0.085 <= high for low, high in differences]) <= 0.975
    new_right, new_total = clustered(random, documents, 1000)
    assert (
        0.93
        <= np.mean(new_right.sum(0) / new_total.sum(0) >= statistics.lower_bound(right, total, 0.05, samples=2))
        <= 0.99
    )


def test_independent_trials_get_the_exact_binomial_interval():
    right = np.arange(5000) < 4900
    assert statistics.interval(right * 1.0, np.ones(5000)) == pytest.approx(
        stats.binomtest(4900, 5000).proportion_ci(), abs=1e-5
    )


def test_evaluate_gives_intervals_by_documents_and_a_paired_difference(sample, train, cli, tmp_path):
    model, weak = structeg.load(sample), train("sample:train", features="none")
    scores = model.evaluate("sample:test", against=weak)
    assert scores["f1_interval"][0] < scores["f1"] <= scores["f1_interval"][1]
    assert (
        0 < scores["difference_interval"][0] < scores["difference"] == scores["f1"] - weak.evaluate("sample:test")["f1"]
    )
    assert model.evaluate("sample:test", rules={"PER": {"at_most": 0}}, against=model)["difference"] < 0
    assert json.loads(cli("evaluate", sample, "sample:test", "--against", sample, "--json").out)[
        "difference_interval"
    ] == [0, 0]
    assert re.search(r"\nf1 [\d.]+, 95% interval [\d.]+ to [\d.]+\n", cli("evaluate", sample, "sample:test").out)
    sentences = [f"Omar {tag}\nsang O\n\n" for tag in ("B-PER", "B-LOC") for _ in range(60)]
    widths = []
    for size in (1, 20):
        (tmp_path / "a.conll").write_text(
            "".join("-DOCSTART- O\n\n" * (n % size == 0) + own for n, own in enumerate(sentences))
        )
        widths.append(np.ptp(model.evaluate(tmp_path / "a.conll")["f1_interval"]))
    assert widths[1] > 3 * widths[0]


def test_a_threshold_gives_its_rate_or_says_what_the_data_can(sample, cli):
    model = structeg.load(sample)
    sentences = DataReader().held_out(model._model, "sample:test")
    gold = {(n, *span) for n, one in enumerate(sentences) for span in model._model.tagging.spans(one.labels)}

    def rates(least):
        found = model.entities([one.words for one in sentences], min_confidence=least)
        spans = {(n, *span) for n, own in enumerate(found) for span in spans_in(own)}
        return {"precision": len(spans & gold) / len(spans), "recall": len(spans & gold) / len(gold)}

    for row in model.evaluate("sample:test", thresholds=True)["thresholds"]:
        assert row.items() >= rates(row["min_confidence"]).items()
    for measure in ("precision", "recall"):
        least = model.threshold("sample:test", **{measure: 0.8})
        assert rates(least)[measure] > 0.85
        (row,) = json.loads(cli("evaluate", sample, "sample:test", "--min-confidence", least, "--json").out)[
            "thresholds"
        ]
        assert row.items() >= rates(least).items()
        assert cli("evaluate", sample, "sample:test", f"--{measure}", 0.8, "--thresholds").out.endswith(
            f"--min-confidence {least}\n"
        )
        with pytest.raises(InputError, match=f"cannot support a {measure} of 0.999.*label more") as error:
            model.threshold("sample:test", **{measure: 0.999})
        assert (
            model.threshold("sample:test", **{measure: float(re.search(r"can is ([\d.]+),", str(error.value))[1])}) > 0
        )
    with pytest.raises(InputError, match="either a precision or a recall"):
        model.threshold("sample:test")
    assert model.threshold("sample:test", precision=0.3) == 0.5
    assert "must be a number from" in cli("evaluate", sample, "sample:test", "--min-confidence", 0, status=1).err
    assert "trained the model" in cli("evaluate", sample, "sample:train", "--recall", 0.8, status=1).err
    with pytest.raises(InputError, match="too weak"):
        model.threshold([(["Omar", "sang"], ["O", "B-LOC"])] * 9, precision=0.5)


@pytest.mark.parametrize(("kind", "score"), [("dependency", "las"), ("parser", "f1"), ("signal", "accuracy")])
def test_parsers_and_signals_have_intervals_and_thresholds(runs, train, kind, score):
    if kind == "signal":
        random = np.random.default_rng(0)
        dev = [
            (labels[:, None] + random.normal(0, 0.3, (30, 1)), labels) for labels in random.integers(2, size=(20, 30))
        ]
        seen, dev = dev[:10], dev[10:]
        model = train(seen)
    else:
        folder, seen, dev = runs(kind)
        model = structeg.load(folder / "model")
    scores = model.evaluate(dev, thresholds=True)
    assert scores[f"{score}_interval"][0] < scores[score] <= scores[f"{score}_interval"][1]
    assert scores["thresholds"][4]["f1"] == pytest.approx(scores[score], abs=0.1)
    assert 0.5 <= model.threshold(dev, precision=0.6) <= 1
    with pytest.raises(InputError, match="this data trained the model"):
        model.threshold(seen, precision=0.6)


def test_the_flags_of_label_and_the_report(sample, cli, tmp_path):
    model = structeg.load(sample)
    text = "Ada Zed moved to Qux. Then Omar left Leeds."
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text}))
    (tmp_path / "rules.yaml").write_text("LOC: {at_most: 1}")
    for source in ([tmp_path / "a.txt", "--format", "raw"], [tmp_path / "a.jsonl"]):
        for rules in (None, tmp_path / "rules.yaml"):
            lines = cli(
                "label", sample, *source, "--explain", "--min-confidence", 0.002, "--rules", rules or "none"
            ).out
            found = [entity for line in lines.splitlines() for entity in json.loads(line)["entities"]]
            (likely,) = model.entities([text], min_confidence=0.002, rules=rules)
            assert [(one["start"], one["end"], one["type"]) for one in found] == spans_in(likely)
            assert len(likely) > 4
            assert [one["margin"] for one in found] == pytest.approx(
                [why.margin for why in model.explain([text], [likely], rules=rules)[0]]
            )
    assert "add --json" in cli("label", sample, "sample:test", "--min-confidence", 0.5, status=1).err
    rows = [(["Omar", "<i>", "sang"], ["B-LOC", "O", "O"]), (["Omar", "sang"], ["B-PER", "O"])]
    model.evaluate(rows, html=tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert all(part in page for part in ("95% interval", "by confidence", "suggested", "Omar as PER: margin"))
    assert "Omar <i>" not in page


def test_models_that_cut_one_long_text_differently_are_not_paired(train):
    rows = [{"text": "Ada sings. Mei\ndances.", "label": [[0, 3, "PER"], [11, 14, "PER"]]}]
    crossing = [{"text": "Ada\nMarsh sings. Go.", "label": [[0, 9, "PER"]]}]
    long = [{"text": "Ada sings.\nMei\nDances. " * 210, "label": [[0, 3, "PER"]]}]
    with pytest.raises(InputError, match="into different sentences"):
        train(rows).evaluate(long, against=train(crossing))


@pytest.mark.quick
@pytest.mark.parametrize("population", [3, 30, 300, 10**6])
def test_training_data_is_known_again_and_fresh_data_that_repeats_it_is_not(population):
    r = random.Random(0)

    def forms(count):
        lines = (line for _ in range(count) for line in ("INVOICE", f"No {r.randrange(population)}", "Thank you"))
        return [Sentence([line.split()], 0, 0) for line in lines]

    for count in (5, 40, 120, 250, 2000):
        checksums = rare_checksums(seen := forms(count))
        assert not any(is_same_data(checksums, forms(size)) for size in (20, count, 5 * count))
        assert is_same_data(checksums, seen[::-1]) or population <= 300 or count == 5
