"""Entities that nest: the model, its files and its scores."""

import json
import logging
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import structeg
from structeg import InputError, NestedSpans
from structeg.linear import predict
from structeg.models.options import ModelOptions
from structeg.models.reading import DataReader
from structeg.text import mistakes, nesting
from structeg.training.build import build_training_set
from structeg.training.options import RunOptions
from tests import toys

QUIET = {"enable_progress_bar": False}
PLACES = ["England", "Oslo", "Peru", "Kenya", "Japan"]
TEXT = "They left the Bank of Peru today ."
FOUND = [("Bank of Peru", "ORG", 14, 26), ("Peru", "LOC", 22, 26)]


def rows():
    for place in PLACES:
        yield {
            "text": f"She joined the Bank of {place} today .",
            "label": [[15, 23 + len(place), "ORG"], [23, 23 + len(place), "LOC"]],
        }
        yield {"text": f"They left {place} .", "label": [[10, 10 + len(place), "LOC"]]}
        yield {"text": "They left the house today .", "label": []}


def layered():
    for place in PLACES:
        yield ["the", "Bank", "of", place, "fell"], ["O", "B-ORG", "I-ORG", "I-ORG", "O"], ["O", "O", "O", "B-LOC", "O"]
        yield [place, "fell"], ["B-LOC", "O"], ["O", "O"]


@pytest.fixture(scope="module")
def model():
    return structeg.fit(rows(), C=1.0, **QUIET)


def test_overlaps_choose_the_model_unless_a_config_is_named(caplog):
    assert "nested" in repr(structeg.fit(rows(), **QUIET))
    assert "67% of the entities overlap another" in caplog.text
    for options in ({"config": "crf"}, {"task": "tagger"}, {"bioes": True}):
        assert "model: tagger" in repr(structeg.fit(rows(), **options, **QUIET))
    assert "do not train the model (5 in all)" in caplog.text
    few = [*list(rows())[:1], *[{"text": "Oslo", "label": [[0, 4, "LOC"]]}] * 200]
    assert "model: tagger" in repr(structeg.fit(few, **QUIET))


def test_the_interface(model, tmp_path):
    model.save(tmp_path / "model")
    for own in (model, structeg.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert [entity[:4] for entity in own.entities([TEXT])[0]] == FOUND
    assert model.predict([TEXT.split(), []]) == [[(3, 6, "ORG"), (5, 6, "LOC")], []]
    words = ["Bank", "Peru"]
    (ranked,), (marginals,) = model.nbest([words], 100), model.marginals([words])
    assert len(ranked) == 27
    assert ranked[0][0] == model.predict([words])[0]
    for span, probability in marginals.items():
        assert probability == pytest.approx(sum(p for spans, p in ranked if span in spans))
    for entity in model.entities([words])[0]:
        assert entity.confidence == pytest.approx(marginals[entity.start, entity.end, entity.label])
    assert model.nbest([[]], 2) == [[([], 1.0)]]
    assert model.marginals([[]]) == [{}]


def test_every_gold_entity_counts(model, tmp_path):
    wide = {"text": "the house " * 5 + "of Oslo", "label": [[0, 57, "ORG"], [53, 57, "LOC"], [4, 9, "NEW"]]}
    scores = model.evaluate([*rows(), wide], errors=True, html=tmp_path / "errors.html")
    assert (scores["gold"], scores["correct"], scores["inner_gold"]) == (18, 16, 7)
    assert scores["inner_recall"] == 6 / 7
    assert [error["error"] for error in scores["errors"] if error["gold"]] == ["missed", "missed"]
    assert "inner_recall 85.71" in (tmp_path / "errors.html").read_text()
    assert structeg.fit(rows(), task="tagger", C=1.0, **QUIET).evaluate(rows())["inner_recall"] == 0


def test_what_cannot_train_is_counted(caplog):
    spans = [[0, 3, "A"], [2, 5, "A"], [0, 3, "B"], [0, 9, "A"], [0, 1, "B"]]
    structeg.fit([{"text": "a b c d e", "label": spans}] * 2, config="nested", max_width=4, **QUIET)
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    for cause in ("over 4 tokens", "another type", "cross"):
        assert any(cause in warning and "(2 in all)" in warning for warning in warnings)


@pytest.mark.parametrize("objective", ["hinge", "log", "softmax_margin"])
@pytest.mark.parametrize("task", ["nested", "tagger"])
def test_both_routes_solve_the_same_problem(task, objective):
    options = {"task": task, "objective": objective, "tol": 2e-3, "missed_cost": None if objective == "log" else 2.5}
    fused, general = (structeg.fit(list(rows())[:6], route=r, **options, **QUIET).report for r in ("fused", "general"))
    assert fused.converged
    assert general.converged
    assert max(fused.dual, general.dual) <= min(fused.primal, general.primal) + 1e-9
    if objective != "log":
        assert structeg.fit(list(rows())[:6], **options | {"missed_cost": 1}, **QUIET).report.primal < fused.dual


@pytest.mark.parametrize("flat", [False, True])
def test_the_fused_kernels_with_many_types_and_wide_spans(flat):
    r = random.Random(0)
    spans = [[2 * n, 2 * n + 1, f"T{n}"] for n in range(19)] + [[0, 35, "T18"]] * (not flat)
    data = [{"text": " ".join(r.choices("abc", k=40)), "label": spans}]
    found = build_training_set(ModelOptions("nested", features="basic"), RunOptions(), DataReader(), data)
    model, ids = found.model, np.arange(1)
    model.weights[:] = np.random.default_rng(0).normal(-0.02, 0.2, model.shape)
    structure = found.scorer(ids)
    structure._backend = "reference"
    assert structure.flat == flat
    prepared = model.prepare([found.sentences[0].inputs])
    predict.best(*prepared, model.weights, ids)
    assert (prepared.texts.labels == structure.argmax()[0].numpy()).all()
    wanted = structure.marginals().spans[0]
    for (begin, end, kind), probability in model.marginals([found.sentences[0].inputs])[0].items():
        assert probability == pytest.approx(wanted[begin, end - begin - 1, model.labels.index(kind)].item())


@pytest.mark.parametrize("options", [{"features": "none"}, {"finetune_epochs": 1}])
@pytest.mark.slow
def test_with_an_encoder(options, encoder, tmp_path):
    trained = structeg.fit(rows(), config="nested", encoder=encoder, C=3.0, tol=0.1, **options, **QUIET)
    trained.save(tmp_path / "model")
    assert structeg.load(tmp_path / "model").evaluate(rows())["f1"] == trained.evaluate(rows())["f1"] > 0.6


def test_a_run_resumes(tmp_path):
    whole = structeg.fit(list(rows()), **QUIET)
    structeg.fit(list(rows()), run=tmp_path, max_epochs=2, **QUIET)
    assert structeg.fit(list(rows()), run=tmp_path, ckpt_path="last", **QUIET).report.primal == whole.report.primal
    changed = [row | {"label": row["label"][:1]} for row in list(rows())[:1]] + list(rows())[1:]
    with pytest.raises(InputError, match="data has changed"):
        structeg.fit(changed, run=tmp_path, ckpt_path="last", **QUIET)


def test_a_column_for_each_depth(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.tsv").write_text("\n".join("".join("\t".join(row) + "\n" for row in zip(*one)) for one in layered()))
    cli("fit", "--data.train", "a.tsv", "--data.label_column", "[2, 3]", "--model.C", "1")
    assert "inner_recall 100.00" in cli("evaluate", "run/model", "a.tsv").out
    assert "first words" in cli("inspect", "run/model").out
    Path("out.tsv").write_text(cli("label", "run/model", "a.tsv").out)
    cells = [line.split("\t") for line in Path("out.tsv").read_text().splitlines() if line]
    assert [row[1:3] for row in cells] == [row[3:] for row in cells]
    assert json.loads(cli("evaluate", "run/model", "out.tsv", "--label_column", "[5,4]", "--json").out)["f1"] == 1
    Path("new.txt").write_text("the Bank of Peru fell\n\n")
    assert "Peru/I-ORG/B-LOC" in cli("label", "run/model", "new.txt").out
    first, second = map(json.loads, cli("label", "run/model", "new.txt", "--json", "--nbest", "2").out.splitlines())
    assert [entity["text"] for entity in first["entities"]] == ["Bank of Peru", "Peru"]
    assert (len(first["nbest"]), second["entities"]) == (2, [])
    assert "--json" in cli("label", "run/model", "new.txt", "--confidence", status=1).err
    Path("b.tsv").write_text("Oslo\tB-LOC\tNNP\n")
    assert "b.tsv:1" in cli("evaluate", "run/model", "b.tsv", status=1).err


def test_a_key_for_each_depth(cli, tmp_path):
    records = [dict(zip(("tokens", "outer", "inner"), one)) for one in layered()]
    structeg.fit(records, label_column=["outer", "inner"], C=1.0, **QUIET).save(tmp_path / "model")
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    assert structeg.load(tmp_path / "model").evaluate(path)["inner_recall"] == 1
    for flags in ([], ["--confidence"]):
        for row in map(json.loads, cli("label", tmp_path / "model", path, *flags).out.splitlines()):
            assert (row["tags"], row["tags_2"]) == (row["outer"], row["inner"])


def test_formats_of_spans_go_both_ways(model, cli, tmp_path):
    model.save(saved := tmp_path / "model")
    (tmp_path / "brat").mkdir()
    (tmp_path / "brat/a.txt").write_text(TEXT)
    cli("label", saved, tmp_path / "brat", "--format", "brat", "--output", tmp_path / "out")
    assert (tmp_path / "out/a.ann").read_text() == "T1\tORG 14 26\tBank of Peru\nT2\tLOC 22 26\tPeru\n"
    assert model.evaluate(tmp_path / "out")["inner_recall"] == 1
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": TEXT}))
    assert json.loads(cli("label", saved, tmp_path / "a.jsonl").out)["label"] == [[14, 26, "ORG"], [22, 26, "LOC"]]
    raw = json.loads(cli("label", saved, tmp_path / "brat/a.txt", "--format", "raw").out)
    assert [entity["text"] for entity in raw["entities"]] == ["Bank of Peru", "Peru"]
    lines = [f"d 0 {n} {word} - - - - - - * -\n" for n, word in enumerate(TEXT.split())]
    (path := tmp_path / "a.gold_conll").write_text("#begin document (d); part 000\n" + "".join(lines))
    written = cli("label", saved, path, "--format", "conll2012").out
    assert [line.split()[10] for line in written.splitlines()[4:7]] == ["(ORG*", "*", "(LOC))"]
    path.write_text(written)
    assert model.evaluate(path, format="conll2012")["correct"] == 2


def test_bad_input():
    for data, options, message in [
        ([(["a"], ["NN"])], {}, "plain labels"),
        ([(["a", "b", "c"], ["B-X", "O", ["O", "B-X"]])], {}, "lists and probabilities"),
        ([([{"a": 1}], ["B-X"])], {}, "need words"),
        (toys.pairs(2), {"label_column": [2, 3]}, "needs rows"),
        (toys.pairs(2), {"max_width": 0}, "from 1 to 256"),
        (toys.pairs(2), {"objective": "log", "missed_cost": 2}, "hinge or softmax_margin"),
    ]:
        with pytest.raises(InputError, match=message):
            structeg.fit(data, config="nested", **options, **QUIET)


@pytest.mark.parametrize("backend", ["reference", "numba", "triton"])
@pytest.mark.parametrize(
    ("spans", "flat", "message"),
    [
        ([(0, 1), (1, 1)], False, "crosses"),
        ([(2, 1)], False, "past the sentence"),
        ([(0, 1), (1, 0)], True, "holds another"),
        ([(0, 1), (0, 0)], True, "holds another"),
    ],
)
def test_labels_that_form_no_set(spans, flat, message, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    labels = torch.full((1, 3, 2), -100, device=device)
    for span in spans:
        labels[0][span] = 0
    with pytest.raises(InputError, match=message):
        (
            NestedSpans(torch.zeros(1, 3, 2, 1, device=device), flat=flat, backend=backend).loss(labels),
            structeg.finish_checks(),
        )


def test_nesting_agrees_with_its_definitions():
    r = random.Random(0)
    for _ in range(300):
        spans = list({(a, a + r.randint(1, 4), r.choice("AB")) for a in r.choices(range(7), k=5)})
        kept, doubled, crossing = nesting.nested(spans)

        def crosses(span, kept=kept):
            return any(a < span[0] < b < span[1] or span[0] < a < span[1] < b for a, b, _ in kept)

        assert sorted(kept + doubled + crossing) == sorted(spans)
        assert all(map(crosses, crossing))
        assert not any(map(crosses, kept))
        held = {s for s in spans for a, b, _ in spans if a <= s[0] and s[1] <= b and (a, b) != s[:2]}
        assert set(nesting.inner(spans)) == held
        assert not any(map(nesting.count_overlapping, nesting.layers(kept)))


def test_a_wrong_type_inside_a_wrong_boundary():
    matches = mistakes.compare([(0, 4, "A"), (1, 2, "B")], [(0, 3, "A"), (1, 2, "A")])
    assert [(m.outcome, m.predicted) for m in matches] == [
        ("wrong boundary", [(0, 3, "A")]),
        ("wrong type", [(1, 2, "A")]),
    ]


def test_sets_that_must_have_a_span():
    labels = torch.full((2, 3, 3), -100)
    labels[0, 0, 1] = 0
    known = NestedSpans(torch.zeros(2, 3, 3, 1) - 1).condition(labels)
    assert known.count().tolist() == [16, 48]
    assert torch.equal(known.argmax(), labels)
    assert (known.sample((5,))[:, 0, 0, 1] == 0).all()
    assert known.marginals().spans[0, 0, 1, 0] == pytest.approx(1)
    assert known.log_prob(torch.full_like(labels, -100)).isinf().tolist() == [True, False]
    assert known[:1].entropy().isfinite().all()
