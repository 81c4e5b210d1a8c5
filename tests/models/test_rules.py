"""Predictions under rules, beside the enumeration of all predictions."""

import itertools
import json
import math
import pickle
import random
import re

import numpy as np
import pytest
import torch

import structeg
from structeg import InputError
from structeg.lightning import GradientModule, TaggingDataModule
from structeg.models.tagger import ruled
from structeg.nn import CRF, SparseLinear
from structeg.text import rules as text_rules
from structeg.text.tags import Tagging
from tests import toys

WORDS = ["a", "b", "1", "22"]
TAGGERS = [
    ("IOB2", {}),
    ("IOB2", {"edge_features": True}),
    ("IOB2", {"bioes": True}),
    ("BIOES", {}),
    ("IO", {}),
    ("IOE2", {}),
    ("IOB1", {}),
    (None, {}),
]
EACH = {
    "at_most": [0, 1, 1, 2],
    "at_least": [1, 1, 2],
    "pattern": [r"\d+", r"[a-z] \d+", r"a( b)*", r"\S+ \S+", "zzz", r"(?!\w$).+", r"(?r)\w \d+"],
    "one_of": [["a", "1 22"], ["b a", "b a 1", "22"]],
}
INVOICES = [
    {
        "text": f"Bill {n}-{n * 7}\n\nTotal {n}.50 {c}",
        "label": [[5, 11, "NUMBER"], [19, 24, "TOTAL"], [25, 28, "CURRENCY"]],
    }
    for n, c in zip(range(15, 30), itertools.cycle(["EUR", "USD"]))
]
RULES = {"*": {"at_most": 1}, "NUMBER": {"at_least": 1, "pattern": r"\d+-\d+"}, "CURRENCY": {"one_of": ["EUR", "USD"]}}
TWICE = "Bill 31-217\n\nTotal 31.50 EUR\n\nTotal 32.50 CHF"


def random_tagger(train, scheme, **options):
    tagging = Tagging(scheme)
    layouts = [[(0, 3, kind), (3, 4, kind), (5, 6, kind)] for kind in "XY"]
    examples = [(WORDS + WORDS[:2], tagging.of_spans(spans, 6)) for spans in layouts]
    model = train(examples, scheme=scheme or "none", **options)
    model._model.sharpness = 1.3
    return model, tagging


def random_rules(r, names):
    rules = {kind: {name: r.choice(EACH[name]) for name in names if name in EACH and r.random() < 0.6} for kind in "XY"}
    if "after" in names:
        rules["Y"]["after"] = "X"
    return rules


def broken(rules, entities):
    """Entities are (type, text), in order."""
    found = set()
    for kind, own in rules.items():
        texts = [text for label, text in entities if label == kind]
        holds = {
            "at_most": len(texts) <= own.get("at_most", math.inf),
            "at_least": len(texts) >= own.get("at_least", 0),
            "pattern": all(re.fullmatch(own.get("pattern", ".*").removeprefix("(?r)"), text) for text in texts),
            "one_of": all(text in own.get("one_of", texts) for text in texts),
            "after": (kind, own.get("after")) not in itertools.combinations([label for label, _ in entities], 2),
        }
        found |= {f"{kind}.{name}" for name, held in holds.items() if not held}
    return found


def enumerated(model, spans_of, sentences, rules, known=None):
    """The readings that break the fewest rules as (probability, predictions, spans, broken), the best first."""
    readings = []
    for choice in itertools.product(*model.nbest(sentences, 1000, known=known)):
        spans = [(n, *span) for n, (tags, _) in enumerate(choice) for span in spans_of(tags)]
        names = broken(rules, [(kind, " ".join(sentences[n][a:b])) for n, a, b, kind in spans])
        readings.append((math.prod(p for _, p in choice), [tags for tags, _ in choice], spans, names))
    assert sum(reading[0] for reading in readings) == pytest.approx(1)
    fewest = min(len(reading[3]) for reading in readings)
    kept = sorted((reading for reading in readings if len(reading[3]) == fewest), key=lambda reading: -reading[0])
    total = sum(reading[0] for reading in kept)
    return [(p / total, *rest) for p, *rest in kept]


def assert_equal_to_enumeration(model, tagging, r, rules, tolerance):
    words = iter(r.sample(WORDS, 4))  # A repeated word could make a tie.
    sentences = [list(itertools.islice(words, k)) for k in r.choice([[4], [2, 2], [1, 2, 1], [1], [3, 1]])]
    known = [None] * len(sentences)
    if r.random() < 0.3 and tagging.scheme == "IOB2":
        known[0] = [(0, 1, r.choice("XYO"))]
    try:
        given = {"document": True, "known": known, "rules": rules}
        predicted = model.predict(sentences, **given)
    except InputError as error:
        return "contradict" in str(error)
    readings = enumerated(model, tagging.spans, sentences, rules, known)
    assert predicted == readings[0][1]
    if not any(rules.values()):
        return True
    assert set(predicted[0].broken) == readings[0][3]
    unruled = enumerated(model, tagging.spans, sentences, {}, known)[0][2]
    resisted = broken(rules, [(kind, " ".join(sentences[n][a:b])) for n, a, b, kind in unruled])
    assert set(predicted[0].enforced) == resisted - readings[0][3]
    ranked = model.nbest(sentences, 7, **given)
    assert [[tags for tags, _ in shares] for shares in zip(*ranked)] == [reading[1] for reading in readings[:7]]
    assert [set(tags.broken) for tags, _ in ranked[0]] == [reading[3] for reading in readings[:7]]
    assert [p for _, p in ranked[0]] == pytest.approx([reading[0] for reading in readings[:7]], abs=tolerance)
    for n, rows in enumerate(model.marginals(sentences, **given) if tagging.scheme != "IOB1" else ()):
        for t, row in enumerate(rows):
            wanted = {tag: sum(p for p, tags, *_ in readings if tags[n][t] == tag) for tag in row}
            assert row == pytest.approx(wanted, abs=tolerance)
    if known[0] is None:
        (entities,) = model.entities(["\n\n".join(map(" ".join, sentences))], rules=rules)
        wanted = [sum(p for p, _, spans, _ in readings if span in spans) for span in readings[0][2]]
        assert [entity.confidence for entity in entities] == pytest.approx(wanted, abs=tolerance)
    return True


@pytest.mark.quick
@pytest.mark.parametrize(("scheme", "options"), TAGGERS)
def test_every_rule_alone_and_combined_equals_enumeration(train, scheme, options):
    model, tagging = random_tagger(train, scheme, **options)
    r = random.Random(0)
    for seed, names in enumerate(
        [*([name] for name in [*EACH, "after"]), *(r.sample([*EACH, "after"], 4) for _ in range(20))]
    ):
        model._model.weights = np.random.default_rng(seed).normal(0, 0.3, model._model.shape)
        assert assert_equal_to_enumeration(model, tagging, r, random_rules(r, names), 1e-5)


@pytest.mark.parametrize("room", [4, 1 << 13])
def test_guided_and_sampled_searches_equal_enumeration(train, room, monkeypatch):
    monkeypatch.setattr(ruled, "_SMALL", 0)
    monkeypatch.setattr(ruled, "_FIRST_ROOM", room)
    model, tagging = random_tagger(train, "IOB2")
    r = random.Random(1)
    for seed in range(60):
        model._model.weights = np.random.default_rng(seed).normal(0, r.choice([0.2, 0.7]), model._model.shape)
        assert assert_equal_to_enumeration(model, tagging, r, random_rules(r, r.sample([*EACH, "after"], 4)), 0.01)


def test_many_types_with_no_type_twice_equal_an_assignment(train):
    from scipy.optimize import linear_sum_assignment

    kinds = [f"T{n:02}" for n in range(70)]
    words = [f"w{n}" for n in range(9)]
    model = train([([words[n % 9]], [kind]) for n, kind in enumerate(kinds)], route="fused")
    tagger = model._model
    tagger.weights = np.random.default_rng(0).normal(0, 1, tagger.shape) + np.linspace(0, 1.5, 70)
    tagger.weights[tagger.token_attributes :] = 0
    scores = np.log([list(row.values()) for row in model.marginals([words])[0]])
    assert len(set(model.predict([words])[0])) < 8
    best = [model.labels[k] for k in linear_sum_assignment(scores, maximize=True)[1]]
    assert model.predict([words], rules={"*": {"at_most": 1}}) == [best]


@pytest.mark.parametrize("ranks_by_rules", [False, True])
def test_nbest_ranks_the_readings_of_raw_text(train, ranks_by_rules):
    model, tagging = random_tagger(train, "IOB2")
    model._model.weights = np.random.default_rng(0).normal(0, 0.3, model._model.shape)
    rules = {"X": {"at_most": 1, "at_least": 1}} if ranks_by_rules else {}
    readings = enumerated(model, tagging.spans, [["a", "1"], ["b", "22"]], rules)
    ranked, empty = model.nbest(["a 1\n\nb 22", ""], 9, rules=rules)
    assert empty == [([], 1.0)]
    assert len(ranked) == 9
    for (entities, probability), (wanted, _, spans, _) in zip(ranked, readings):
        assert probability == pytest.approx(wanted)
        assert [(e.start, e.label) for e in entities] == [(5 * n + 2 * begin, kind) for n, begin, _, kind in spans]
        chances = [sum(p for p, _, own, _ in readings if span in own) for span in spans]
        assert [e.confidence for e in entities] == pytest.approx(chances)


def test_nested_entities_keep_to_forms_and_refuse_the_other_rules(train):
    rows = [{"text": "a b 1 22", "label": [[0, 5, "X"], [2, 3, "Y"], [6, 8, "Y"]]}]
    model = train(rows, task="nested")
    model._model.offset = 0.0
    rules = {"X": {"pattern": r"a( \w+)*"}, "Y": {"one_of": ["b", "b 1"]}}
    for seed, known in enumerate([None, None, [[(2, 3, "O")]], [[(0, 2, "X")]]]):
        model._model.weights = np.random.default_rng(seed).normal(0.03, 0.2, model._model.shape)
        readings = enumerated(model, lambda spans: spans, [WORDS[:3]], rules, known)
        (entities,) = model.entities([WORDS[:3]], rules=rules, known=known)
        assert [(0, e.start, e.end, e.label) for e in entities] == readings[0][2]
        chances = [sum(p for p, _, own, _ in readings if span in own) for span in readings[0][2]]
        unruled = enumerated(model, list, [WORDS[:3]], {}, known)[0][2]
        assert set(entities.enforced) == broken(rules, [(kind, " ".join(WORDS[a:b])) for _, a, b, kind in unruled])
        assert [e.confidence for e in entities] == pytest.approx(chances)
        assert [p for _, p in model.nbest([WORDS[:3]], 3, rules=rules, known=known)[0]] == pytest.approx(
            [r[0] for r in readings[:3]]
        )
        assert seed != 2 or all(end < 3 for reading in readings for _, _, end, _ in reading[2])
    assert model.entities(["a 1"], rules=rules, known=[[(2, 3, "Y")]])[0].broken == ["Y.one_of"]
    (((best, _), *_),), (entities,) = (
        model.nbest(["a b\n\nb 1"], 3, rules=rules),
        model.entities(["a b\n\nb 1"], rules=rules),
    )
    assert [entity[:4] for entity in best] == [entity[:4] for entity in entities] != []
    with pytest.raises(InputError, match="pattern and one_of, and not at_most"):
        model.predict([WORDS], rules={"*": {"at_most": 1}})


@pytest.fixture(scope="module")
def invoices(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("invoices")
    train(INVOICES, rules=RULES).save(folder / "model")
    return folder / "model"


def labels_of(entities):
    return sorted(entity.label for entity in entities)


def test_saved_rules_hold_until_a_call_gives_others(invoices, caplog):
    for model in (structeg.load(invoices), pickle.loads(pickle.dumps(structeg.load(invoices)))):
        found, numberless, empty = model.entities([TWICE, "Total 31.50 EUR", ""])
        assert (labels_of(found), found.broken) == (["CURRENCY", "NUMBER", "TOTAL"], [])
        assert numberless.broken == empty.broken == ["NUMBER.at_least"]
        assert pickle.loads(pickle.dumps(numberless)).broken == ["NUMBER.at_least"]
        assert "example 2 (index 1): some texts cannot obey every rule (2 in all): NUMBER.at_least" in caplog.text
        assert labels_of(model.entities([TWICE], rules={})[0]).count("TOTAL") == 2
        assert "TOTAL" not in labels_of(
            model.entities([TWICE], rules={"*": {"at_most": np.int64(0)}, "NUMBER": {"at_most": None}})[0]
        )
    for blank in ("O", None):
        (entities,) = model.entities([TWICE], known=[[(17, 22, blank)]])
        assert [entity.text for entity in entities if entity.label == "TOTAL"] == ["32.50"]
    with pytest.raises(InputError, match="no entity, overlaps an entity"):
        model.entities([TWICE], known=[[(19, 24, "TOTAL"), (20, 28, "O")]])


def test_a_text_stays_whole_in_any_batch(invoices, monkeypatch):
    model = structeg.load(invoices)
    texts = [TWICE, "\n\n".join([TWICE] * 5), TWICE]
    alone = [model.entities([text])[0] for text in texts]
    monkeypatch.setattr("structeg.models.base._BATCH_EFFORT", 1)
    assert model.entities(texts) == alone


@pytest.mark.parametrize("pattern", [r"Total \d+\.50", r"Total\s\d+\.50", r"Total\r\n *\d+\.50"])
def test_a_pattern_matches_over_a_line_break(train, pattern):
    model = train([{"text": f"Pay Total\n{n}.50 now", "label": [[4, 15, "TOTAL"]]} for n in range(10, 20)])
    (found,) = model.entities(["Pay Total\r\n  31.50 now"], rules={"TOTAL": {"pattern": pattern}})
    assert ([entity.text for entity in found], found.broken, found.enforced) == (["Total\r\n  31.50"], [], [])


def test_fit_counts_the_examples_that_break_a_rule(train, caplog):
    train(INVOICES, rules={"CURRENCY": {"one_of": ["EUR"]}, "NUMBER": {"pattern": r"\d+-\d+", "at_least": 1}})
    assert "example 2 (index 1): some training examples break a rule (7 in all): CURRENCY.one_of in 7\n" in caplog.text


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"TOTL": {"at_most": 1}}, "name 'TOTL', and the model's types are CURRENCY, NUMBER, TOTAL"),
        ({"TOTAL": {"after": "DATE"}}, "name 'DATE'"),
        ({"TOTAL": {"atmost": 1}}, "unknown field atmost"),
        ({"TOTAL": {"at_most": -1}}, ">= 0"),
        ({"TOTAL": {"at_most": True}}, "got bool"),
        ({"TOTAL": {"one_of": "EUR"}}, "got str"),
        ({"TOTAL": {"one_of": []}}, "length >= 1"),
        ({"TOTAL": 1}, "the rules of 'TOTAL'"),
        (["TOTAL"], "rules must be by type"),
        ({"*": {"at_most": 1}, "TOTAL": {"at_least": 2}}, "at_least 2 is over at_most 1"),
        ({"TOTAL": {"pattern": r"\d+", "one_of": ["a"]}}, "nothing in one_of matches"),
        ({"TOTAL": {"after": "NUMBER"}, "NUMBER": {"after": ["TOTAL"]}}, "contradict each other: .* after .* after"),
        ({"TOTAL": {"after": "TOTAL"}}, "TOTAL after TOTAL"),
        ({"TOTAL": {"pattern": "(a"}}, "the pattern of TOTAL is no regular expression"),
        ("missing.yaml", "missing.yaml: No such file"),
    ],
)
def test_bad_rules_are_refused_before_any_text_is_read(invoices, rules, message):
    with pytest.raises(InputError, match=message):
        structeg.load(invoices).entities([], rules=rules)


def test_limits_on_patterns_and_on_states(invoices, train, monkeypatch):
    model = structeg.load(invoices)
    monkeypatch.setattr(text_rules, "PATTERN_SECONDS", 0.05)
    slow = r"(a|aa)+\1\d"
    with pytest.raises(InputError, match="the pattern of TOTAL took over"):
        model.entities(["a" * 200 + "z"], rules={"TOTAL": {"pattern": slow}})
    with pytest.raises(InputError, match="the pattern of slow took over"):
        train(INVOICES, patterns={"slow": slow}).entities(["a" * 200])
    monkeypatch.setattr(ruled, "MOST_RULE_STATES", 64)
    with pytest.raises(InputError, match=r"example 2 \(index 1\): .* more states than the limit of 64"):
        model.entities(["", "\n\n".join([TWICE] * 4)])


def test_the_command_line_obeys_rules_in_every_form(invoices, cli, tmp_path):
    rows = [{"text": TWICE, "label": [[5, 11, "NUMBER"]]}, {"text": "Total 31.50 EUR", "label": []}]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "a.txt").write_text(TWICE)
    (tmp_path / "rules.yaml").write_text(
        "\ufeffCURRENCY:\r\n  one_of: [NO, CHF, 010]\r\n  at_least: 1\r\n  pattern: ~\r\n"
        "'*': {at_most: 1, pattern: '[^A-Z]+'}\r\n"
    )

    def labelled(*arguments):
        return list(map(json.loads, cli("label", invoices, *arguments).out.splitlines()))

    for more, key in ((), "label"), (("--json",), "entities"), (("--keep",), "label"):
        first, second = labelled(tmp_path / "a.jsonl", *more)
        assert (len(first[key]), "broken_rules" in first, second["broken_rules"]) == (3, False, ["NUMBER.at_least"])
    raw = tmp_path / "a.txt", "--format", "raw", "--rules"
    for rules, wanted in ("none", ["EUR", "CHF"]), (tmp_path / "rules.yaml", ["CHF"]):
        assert [
            e["text"] for line in labelled(*raw, rules) for e in line["entities"] if e["type"] == "CURRENCY"
        ] == wanted
    (tmp_path / "a.txt").write_text("Total 31.50 EUR\n\nThanks")
    assert [line["broken_rules"] for line in labelled(*raw[:-1])] == [["NUMBER.at_least"]] * 2
    assert len(labelled(*raw[:-1], "--cut", "never")) == 1
    assert labelled(tmp_path / "a.jsonl")[0]["enforced_rules"] == [
        "CURRENCY.at_most",
        "CURRENCY.one_of",
        "TOTAL.at_most",
    ]
    (tmp_path / "a.txt").write_text("")
    assert "NUMBER.at_least in 1" in cli("label", invoices, *raw[:-1]).err
    assert "texts that break a rule: 1\n" in cli("evaluate", invoices, tmp_path / "a.jsonl").out
    scores = json.loads(cli("evaluate", invoices, tmp_path / "a.jsonl", "--json").out)
    assert (scores["broken_texts"], scores["types"]["TOTAL"]["found"]) == (1, 2)
    assert structeg.load(invoices).evaluate(rows, rules={})["types"]["TOTAL"]["found"] == 3
    for text, message in ("*: {}", "single quotes"), ("TOTAL: {}\nTOTAL: {}", "'TOTAL' twice"), ("", "has no rules"):
        (tmp_path / "rules.yaml").write_text(text)
        assert message in cli("label", invoices, *raw, tmp_path / "rules.yaml", status=1).err


@pytest.mark.parametrize(("marks", "found"), [((), 4), ((0,), 4), ((0, 2), 2)])
def test_in_a_file_of_tokens_a_text_is_a_document_or_a_sentence(train, cli, tmp_path, marks, found):
    train([(["Ada", "sings"], ["B-PER", "O"])], rules={"PER": {"at_most": 1}}).save(tmp_path / "model")
    (tmp_path / "a.conll").write_text(
        "".join("-DOCSTART- O\n\n" * (n in marks) + "Ada B-PER\nsings O\n\n" for n in range(4))
    )
    given = tmp_path / "model", tmp_path / "a.conll"
    assert (
        sum(len(json.loads(line)["entities"]) for line in cli("label", *given, "--json", "--nbest", 2).out.splitlines())
        == found
    )
    assert json.loads(cli("evaluate", *given, "--json").out)["types"]["PER"]["found"] == found


class Net(torch.nn.Module):
    def __init__(self, labels, num_attributes):
        super().__init__()
        self.sparse = SparseLinear(num_attributes, len(labels))
        self.crf = CRF(len(labels), labels=labels)

    def forward(self, batch):
        return self.crf(5 * self.sparse(batch["attributes"]).tanh(), batch["mask"])


def test_a_network_of_ones_own_keeps_its_rules(tmp_path):
    data = TaggingDataModule(INVOICES, rules=RULES, patterns={"money": r"\d\.\d\d"})
    module = GradientModule(Net(data.labels, data.num_attributes), lambda weights: torch.optim.SGD(weights, 0.05))
    toys.trainer(max_epochs=8).fit(module, data)
    module.tagger.save(tmp_path / "model")
    model = structeg.load(tmp_path / "model", scorer=Net)
    assert labels_of(model.entities([TWICE], rules={})[0]).count("TOTAL") == 2
    assert labels_of(model.entities([TWICE])[0]) == ["CURRENCY", "NUMBER", "TOTAL"]


def test_other_tasks_refuse_rules(train):
    with pytest.raises(InputError, match="rules is for the tasks tagger and nested"):
        train([({"a": 1.0}, "A"), ({"b": 1.0}, "B")], task="classifier", rules={"A": {"at_most": 1}})
    with pytest.raises(InputError, match="rules are for taggers"):
        train([([[0.0], [1.0]], ["A", "B"])]).predict([[[0.0]]], rules={"A": {"at_most": 1}})
    with pytest.raises(InputError, match="needs words"):
        train([([{"a": 1}], ["B-X"])]).predict([[{"a": 1}]], rules={"X": {"pattern": "a"}})


def test_long_lists_that_differ_in_the_middle_are_other_rules(invoices):
    model = structeg.load(invoices)
    for currency in "EUR", "USD":
        listed = np.array([*["X"] * 1000, currency, *["Y"] * 1000])
        (found,) = model.entities([INVOICES[0]["text"]], rules={"CURRENCY": {"one_of": listed}})
        assert ("CURRENCY" in [entity.label for entity in found]) == (currency == "EUR")


def test_nbest_refuses_strings_beside_tokens(invoices):
    for mixed in itertools.permutations(["Total 1.50 EUR", ["Total"]]):
        with pytest.raises(InputError, match="give only one kind"):
            structeg.load(invoices).nbest(mixed, 2)
