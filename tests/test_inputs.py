"""An input is read whole or refused, and each number goes by its own name."""

import json
import shutil
from importlib.metadata import version

import numpy as np
import pytest
import torch

import structeg
from scripts import lowest
from structeg import InputError
from structeg.estimators import ChainTagger
from structeg.text.tokens import Cutting
from tests import toys

pytestmark = pytest.mark.quick


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def examples_in(model):
    return model._model.training["examples"]


def test_a_folder_is_read_whole_or_refused(train, tmp_path, caplog):
    for name, count in [("a.txt", 3), ("b.txt", 4), ("extra.conll", 5)]:
        (tmp_path / name).write_text(toys.columns(count))
    (tmp_path / "README.md").write_text("# A corpus\n")
    with pytest.raises(InputError, match=r"extra\.conll.*a\.txt, b\.txt.*format"):
        train(tmp_path)
    assert examples_in(train(tmp_path, format="columns")) == 12
    assert "not reading README.md" in caplog.text


def test_links_in_a_folder_are_followed(train, tmp_path):
    for folder in ("data", "more"):
        (tmp_path / folder).mkdir()
        toys.write("tagger", tmp_path / folder, count=3)
    (tmp_path / "data/more").symlink_to(tmp_path / "more")
    assert examples_in(train(tmp_path / "data")) == 6
    for target, message in [("gone", "No such file"), ("data", "link back")]:
        (tmp_path / "more/link").symlink_to(tmp_path / target)
        with pytest.raises(InputError, match=message):
            train(tmp_path / "data")
        (tmp_path / "more/link").unlink()


def rows_of(kind):
    if kind == "spans":
        return [{"text": f"Ada saw {name}.", "label": [[0, 3, "PER"]]} for name in ("it", "us", "me")]
    if kind == "tagger":
        return [{"tokens": tokens, "tags": tags} for tokens, tags in toys.pairs(3)]
    if kind == "classifier":
        return [{"features": [n, 1.0], "label": "ab"[n % 2]} for n in range(3)]
    if kind == "dependency":
        row = {"tokens": ["a", "b"], "deprel": ["x", "y"], "upos": ["N", "V"]}
        return [row | {"head": [2, 0]}, row | {"head": [0, 1]}, row | {"head": [2, 0], "tokens": ["c", "b"]}]
    return [{"tree": tree} for tree in toys.treebank(3).splitlines()]


@pytest.mark.parametrize(
    "kind", ["tagger", "spans", "classifier", "dependency", pytest.param("parser", marks=pytest.mark.slow)]
)
def test_a_rows_weight_counts_as_its_repetition_and_other_keys_are_named(kind, train, tmp_path, caplog):
    first, *others = rows_of(kind)
    options = {"task": "tagger" if kind == "spans" else kind, "objective": "log", "tol": 1e-7}
    weighted = [first | {"weight": 3, "wieght": 3, "id": 1}, *others]
    repeated = train([first] * 3 + others, **options).report.primal
    assert "not used" not in caplog.text
    sources = [weighted, jsonl(tmp_path / "a.jsonl", weighted)] if options["task"] == "tagger" else [weighted]
    for source in sources:
        assert train(source, **options).report.primal == pytest.approx(repeated, rel=1e-6)
    assert caplog.text.count("is not used") == caplog.text.count("the key 'wieght' is not used") == len(sources)
    for wrong in (-1, "2", float("nan"), True):
        with pytest.raises(InputError, match=r"example 1.*weight must be"):
            train([first | {"weight": wrong}, *others], **options)


def test_weights_that_cannot_count_are_refused(train):
    with pytest.raises(InputError, match="every example has the weight 0"):
        train([row | {"weight": 0} for row in rows_of("tagger")])
    with pytest.raises(InputError, match="counts takes no weights"):
        train([row | {"weight": 2} for row in rows_of("tagger")], config="hmm")


def test_numbered_tags_are_scored_by_accuracy(train, tmp_path, caplog):
    names = ["O", "B-PER", "B-THING", "I-THING"]
    rows = [{"tokens": tokens, "ner_tags": list(map(names.index, tags))} for tokens, tags in toys.pairs()]
    path = jsonl(tmp_path / "a.jsonl", rows)
    model = train(path, path, run=tmp_path / "run")
    assert "label_names" in caplog.text
    assert model.evaluate(path).keys() == {"sentences", "tokens", "accuracy", "accuracy_interval", "macro_f1", "types"}
    assert json.loads((tmp_path / "run/history.json").read_text())["metric"] == "accuracy"
    assert train(path, label_names=names).evaluate(path)["f1"] == 1


@pytest.mark.parametrize("kind", ["dependency", "classifier"])
def test_no_other_score_goes_by_the_name_f1(kind, runs):
    run, _, dev = runs(kind)
    assert "f1" not in structeg.load(run / "model").evaluate(dev)


def test_every_gold_entity_counts(train, tmp_path):
    text = "The Bank of England fell. Ada left."
    outer, person = [0, 19, "ORG"], [26, 29, "PER"]
    model = train([{"text": text, "label": [outer, person]}], C=10)
    inner, twin, part, across = [12, 19, "LOC"], [0, 19, "FAC"], [26, 28, "PER"], [20, 29, "ORG"]
    gold = [{"text": text, "label": [twin, inner, outer, outer, part, across]}]
    scores = model.evaluate(gold, errors=True, html=tmp_path / "errors.html")
    assert (scores["gold"], scores["found"], scores["correct"]) == (5, 2, 1)
    assert sorted(error["error"] for error in scores["errors"]) == ["missed"] * 3 + ["wrong boundary"]


def test_all_of_litbanks_entities_count(train, data):
    scores = train(rows_of("spans")).evaluate(data / "litbank/test.jsonl")
    assert scores["gold"] == 1448


@pytest.mark.parametrize("options", [{}, {"config": "adamw"}], ids=["eg", "adamw"])
def test_a_question_mark_among_punctuation_is_a_label(options, train):
    examples = [(["who", "came"], ["O", "?"]), (["Ada", "came"], ["O", "."])] * 20
    model = train(examples, **options)
    assert model.predict([["who", "came"]]) == [["O", "?"]]
    assert model.evaluate(examples)["tokens"] == 80


def test_a_question_mark_among_other_plain_labels_needs_the_option(train, fit, tmp_path, caplog):
    (path := tmp_path / "a.txt").write_text("who O\ncame ?\n\nAda O\ncame PERIOD\n")
    assert "--data.unknown_label" in fit(tmp_path / "run", path, "--config", "adamw", status=1).err
    fit(tmp_path / "run", path, "--data.unknown_label", "")
    assert structeg.load(tmp_path / "run/model").evaluate(path)["tokens"] == 4
    fit(tmp_path / "run", path, "--data.unknown_label", "?", "--config", "adamw")
    assert structeg.load(tmp_path / "run/model").evaluate(path)["tokens"] == 3
    assert "1 tokens have no known label" in caplog.text
    assert train([(["a", "b"], ["N", "V"])]).evaluate([(["a", "b"], ["N", "?"])])["accuracy"] == 0.5


def test_an_encoder_whose_weights_do_not_load_is_refused(train, encoder, tmp_path, caplog):
    from safetensors.torch import load_file, save_file

    shutil.copytree(encoder, tmp_path, dirs_exist_ok=True)
    weights = load_file(f"{encoder}/model.safetensors")  # They may be mapped, so not from the file that is rewritten.
    save_file({f"module.{name}": tensor for name, tensor in weights.items()}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"would be random; it has module\."):
        train(toys.pairs(), encoder=tmp_path)
    with pytest.raises(InputError, match="would be random"):
        structeg.hf.CRFForTokenClassification.from_pretrained(tmp_path, num_labels=3)
    extra = {"encoder.layer.7.output.dense.bias": torch.zeros(16)}
    save_file(weights | extra, tmp_path / "model.safetensors")
    train(toys.pairs(3), encoder=tmp_path, max_epochs=1)
    assert "no place, such as encoder.layer.7" in caplog.text


@pytest.mark.parametrize("last", [".", "today", "O"])
def test_lines_of_equally_many_words_are_sentences(last, cli, train, tmp_path):
    train([*toys.pairs(), (["."], ["."])]).save(tmp_path / "model")
    (tmp_path / "new.txt").write_text(f"Ada saw Mei {last}\n" + f"Omar fed Ada {last.lower()}\n" * 4)
    lines = cli("label", tmp_path / "model", tmp_path / "new.txt", "--json").out.splitlines()
    assert [len(json.loads(line)["tokens"]) for line in lines] == [4] * 5


def test_predictions_count_offsets_as_the_training_export_did(cli, train, tmp_path):
    rows = [{"text": f"😀😀 Ada {verb}.", "label": [[5, 8, "PER"]]} for verb in toys.VERBS]
    train(jsonl(tmp_path / "a.jsonl", rows)).save(tmp_path / "model")
    new = [{"text": "😀😀 Ada sang.", "label": label} for label in ([], [[3, 6, "PER"]])]
    lines = cli("label", tmp_path / "model", jsonl(tmp_path / "new.jsonl", new)).out.splitlines()
    assert [json.loads(line)["label"] for line in lines] == [[[5, 8, "PER"]], [[3, 6, "PER"]]]


def test_white_space_makes_no_second_type(train, tmp_path):
    (tmp_path / "a.tsv").write_text("Ada\tB-PER\n\nMei\tB- PER\u00a0\nsang\tO\n")
    spans = [("Ada sang", [(0, 3, "PER")]), ("Mei sang", [(0, 3, " PER ")])]
    tagged = [(["Ada", "sang"], ["B-PER", "O"]), (["Mei", "sang"], [" B-PER ", "O "])]
    for source in (spans, tagged, tmp_path / "a.tsv"):
        assert train(source).labels == ["O", "B-PER"]


@pytest.mark.parametrize(
    "labels", ["O PER-B PER-I", "O PER_B PER_I", "o b-per i-per", "O b-PER i-PER", "O per-b per-i"]
)
def test_the_layer_reads_tags_as_the_readers_do(labels, train):
    outside, begin, inside = labels = labels.split()
    emissions = torch.tensor([[[5.0, 0, 0], [0, 1, 2], [5, 0, 0]]])
    assert structeg.nn.CRF(3, labels=labels)(emissions).argmax().tolist() == [[0, 1, 0]]
    examples = [(["Ada", "Marsh", "met", "Mei"], [begin, inside, outside, begin])]
    model = train(examples, C=10)
    assert [entity.text for entity in model.entities([examples[0][0]])[0]] == ["Ada Marsh", "Mei"]
    assert model.predict([["Marsh"]]) != [[inside]]


def test_a_layer_of_plain_labels_claims_no_constraint():
    assert "constrained=False" in repr(structeg.nn.CRF(3, labels=["N", "V", "b-ish"]))


def test_the_bounds_rule_out_versions_that_are_known_to_fail():
    bounds = dict(line.split("==") for line in lowest.constraints())
    for name, faulty in [("regex", (2026, 11, 9)), ("jsonargparse", (4, 49))]:
        assert faulty < tuple(map(int, bounds[name].split("."))) <= tuple(map(int, version(name).split(".")))
    assert [token.text for token in Cutting().tokens("\u0300,")] == ["\u0300", ","]  # from Unicode's own tests


def noisy_classes(count, seed):
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=count)
    return list(zip((np.eye(3, 6)[labels] * 1.5 + random.normal(size=(count, 6))).tolist(), map(str, labels)))


@pytest.mark.parametrize("objective", ["hinge", "softmax_margin"])
def test_a_classifiers_confidence_is_its_accuracy(objective, train):
    model = train(noisy_classes(1000, 0), task="classifier", objective=objective)
    test = noisy_classes(2000, 1)
    confidence = np.mean([max(row.values()) for row in model.marginals([x for x, _ in test])])
    assert confidence == pytest.approx(model.evaluate(test)["accuracy"], abs=0.05)


@pytest.mark.parametrize("options", [{}, {"route": "active"}, {"optimizer": "AdamW"}, None], ids=str)
def test_a_taggers_confidence_is_its_accuracy_without_dev_data(options, train):
    from structeg.io.sources import SAMPLE

    X, y, test, gold = (
        column
        for split in ("train", "test")
        for column in zip(*(zip(*map(str.split, block.splitlines())) for block in blocks(SAMPLE / f"{split}.conll")))
    )
    if options is None:
        marginals = ChainTagger(0.1, "hinge").fit(X, y).predict_marginals(test)
    else:
        marginals = train("sample:train", **options).marginals(test)
    rows = [(row, tag) for own, tags in zip(marginals, gold) for row, tag in zip(own, tags)]
    accuracy = np.mean([max(row, key=row.get) == tag for row, tag in rows])
    assert np.mean([max(row.values()) for row, _ in rows]) == pytest.approx(accuracy, abs=0.05)


def blocks(path):
    return path.read_text().strip().split("\n\n")
