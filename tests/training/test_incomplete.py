"""Training on incomplete labels, and labelling around known ones."""

import itertools
import json
import random
from functools import partial

import numpy as np
import pytest
import torch

import structeg
from structeg.errors import InputError
from structeg.models.options import ModelOptions
from structeg.models.reading import DataReader
from structeg.text.tags import IOB2, Tagging
from structeg.training.checkpointer import checkpoint_of, resume
from structeg.training.options import RunOptions
from structeg.training.start import start_run
from tests import toys

train = partial(structeg.fit, enable_progress_bar=False)
WHOLE = toys.pairs(60)
HELD_OUT = toys.pairs(20, seed=1)


def hidden(pairs, share=0.5):
    draw = random.Random(0).random
    return [(words, [tag if draw() > share else "?" for tag in tags]) for words, tags in pairs]


def started(rows, **options):
    return start_run(ModelOptions(**options), RunOptions(batch_size=16), DataReader(), rows, None)


def enumerated_objective(run, rows, weights):
    """½‖w‖² + C Σ smax(cost + score) − smax(score of what the labels allow), over all sequences."""
    labels, scorer, is_log = run.model.labels, run.training_set.scorer, run.options.objective == "log"
    total = weights.square().sum() / 2
    for i, (_, tags) in enumerate(rows):
        chain = torch.func.functional_call(scorer, {"weight": weights}, (np.array([i]),))
        paths = list(itertools.product(range(len(labels)), repeat=len(tags)))
        scores = chain.score(torch.tensor(paths)[:, None])[:, 0]
        wrong = torch.tensor(
            [sum(own != "?" and labels[k] not in np.ravel(own) for k, own in zip(p, tags)) for p in paths]
        )
        allowed = scores[wrong == 0]
        total += run.C * (
            scores.logsumexp(0) - allowed.logsumexp(0) if is_log else (scores + wrong).max() - allowed.max()
        )
    return total


SMALL = [
    (["Ada", "Mei", "sang"], ["B-PER", "?", "O"]),
    (["Mei", "Li", "left"], ["B-PER", "I-PER", "?"]),
    (["Li", "sang"], [["B-PER", "O"], "O"]),
    (["she", "left"], ["O", "O"]),
]


@pytest.mark.parametrize("route", ["fused", "general"])
@pytest.mark.parametrize("objective", ["log", "hinge"])
def test_rounds_end_at_a_local_optimum_of_the_enumerated_objective(route, objective):
    run = started(SMALL, route=route, objective=objective, tol=1e-7 if objective == "log" else 1e-3, C=0.3)
    run.train(400)
    report = run.finish()
    assert report.converged
    assert report.rounds > 1
    run.training_set.scorer.sparse = False
    weights = run.training_set.parameter.detach().clone().requires_grad_()
    value = enumerated_objective(run, SMALL, weights)
    assert run.solver.rounds.objective == pytest.approx(value.item(), rel=1e-9)
    (gradient,) = torch.autograd.grad(value, weights)
    if objective == "log":
        assert gradient.norm() < 2e-3
    with torch.no_grad():
        assert enumerated_objective(run, SMALL, weights - 0.01 * gradient) > value * (1 - 2e-3)


@pytest.mark.parametrize("objective", ["log", "hinge"])
def test_gradient_steps_have_the_same_objective(objective):
    options = RunOptions(optimizer=partial(torch.optim.SGD, lr=0.1))
    run = start_run(ModelOptions(objective=objective), options, DataReader(), SMALL, None)
    run.train(3)
    assert run.history[-1]["primal"] == pytest.approx(enumerated_objective(run, SMALL, run.weight.detach()).item())


@pytest.mark.parametrize("options", [{}, {"route": "general"}, {"optimizer": "LBFGS", "max_epochs": 3}])
def test_probabilities_are_the_gold(options):
    votes = [{"B-PER": 7, "O": 3}, {"I-PER": 5, "B-PER": 1, "O": 4}, "O"]
    model = train([(["Ada", "Li", "sang"], votes)], objective="log", C=1e3, tol=1e-6, **options)
    first, second, _ = model.marginals([["Ada", "Li", "sang"]])[0]
    assert [first["B-PER"], second["I-PER"], second["O"]] == pytest.approx([0.7, 0.5, 0.4], abs=0.01)


@pytest.mark.parametrize("scheme", ["IOB2", "IOB1", "BIOES", "IOE2"])
def test_hidden_tags_in_any_scheme(scheme):
    def converted(pairs):
        return [(words, Tagging(scheme).convert(tags)) for words, tags in pairs]

    model = train(hidden(converted(WHOLE)), scheme=scheme)
    assert model.report.converged
    assert model.evaluate(converted(HELD_OUT))["f1"] == 1


def test_dense_inputs_under_whole_batch_steps():
    generator = np.random.default_rng(0)
    states = [generator.integers(3, size=400).repeat(10) for _ in range(4)]
    pairs = [
        (2 * np.eye(3)[own] + generator.normal(size=(len(own), 3)), list(map("s{}".format, own))) for own in states
    ]
    run = started([(x, [None if tag == "?" else tag for tag in y]) for x, y in hidden(pairs, 0.7)], objective="log")
    run.train(300)
    assert run.finish().converged
    assert run.solver.method == "L-BFGS"
    predicted = run.model.predict([x for x, _ in pairs])
    assert np.mean(np.array(predicted) == [y for _, y in pairs]) > 0.95


def without(pairs, kind):
    return [(w, IOB2.of_spans([span for span in IOB2.spans(tags) if span[2] != kind], len(w))) for w, tags in pairs]


@pytest.mark.parametrize("task", ["tagger", pytest.param("nested", marks=pytest.mark.slow)])
def test_a_type_that_was_added_late(task):
    early = [{"tokens": words, "tags": tags, "types": ["THING"]} for words, tags in without(WHOLE[8:], "PER")]
    model = train([*WHOLE[:8], *early], task=task)
    assert model.evaluate(HELD_OUT)["f1"] == 1
    assert train([*WHOLE[:8], *without(WHOLE[8:], "PER")], task=task).evaluate(HELD_OUT)["f1"] < 0.9
    scores = model.evaluate(early)
    assert (scores["f1"], list(scores["types"])) == (1, ["THING"])
    assert scores["unknown_tokens"] == sum(row["tags"].count("O") for row in early)


@pytest.mark.parametrize(
    ("task", "missed"), [("tagger", 0.6), ("tagger", [0.1, 0.6]), ("tagger", "auto"), ("nested", 0.6)]
)
def test_unmarked_entities(task, missed):
    draw = random.Random(0).random
    rows = [(w, IOB2.of_spans([s for s in IOB2.spans(tags) if draw() > 0.6], len(w))) for w, tags in toys.pairs(150)]
    assert train(rows, task=task, missed_cost=1).evaluate(HELD_OUT)["f1"] < 0.7
    assert train(rows, HELD_OUT, task=task, missed=missed).evaluate(HELD_OUT)["f1"] > 0.9


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"projective": False}, marks=pytest.mark.slow), {"route": "general", "objective": "log"}],
)
def test_unknown_heads(options, tmp_path):
    draw = random.Random(0).random
    rows = [line.split("\t") for line in toys.conllu(40).split("\n")]
    lines = ["\t".join([*row[:6], "_", "_", *row[8:]] if len(row) > 1 and draw() < 0.5 else row) for row in rows]
    (tmp_path / "a.conllu").write_text("\n".join(lines))
    (tmp_path / "b.conllu").write_text(toys.conllu(10, seed=1))
    parser = train(tmp_path / "a.conllu", config="dependency", **options)
    assert parser.report.converged
    assert parser.evaluate(tmp_path / "b.conllu")["las"] > 0.95
    assert parser.evaluate(tmp_path / "a.conllu")["unknown_tokens"] == sum(
        "\t_\t_\t_\t_\t_\t_" in line for line in lines
    )
    words = ["Ada", "saw", "Mei", "."]
    (parse,) = parser.predict([words], known=[[(0, "odd"), None, None, None]])
    assert parse[0] == (0, "odd")
    assert [head for head, _ in parse].count(0) == 1
    with pytest.raises(InputError, match="has the known heads"):
        parser.predict([words], known=[[2, 1, None, None]])


@pytest.mark.parametrize("route", ["fused", "general"])
def test_a_run_resumes_exactly_in_the_middle_of_a_round(route):
    rows = hidden(WHOLE)
    first, second = started(rows, route=route), started(rows, route=route)
    first.train(2)
    first.step(first.plan()[0])
    resume(second, checkpoint_of(first, None, None), "the checkpoint")
    first.train(5)
    second.train(5)
    assert first.history[-1]["primal"] == pytest.approx(second.history[-1]["primal"], rel=1e-9)


def test_rows_with_nothing_known_change_nothing(caplog, tmp_path):
    empty = [(["new", "words"], ["?", "?"]), {"tokens": ["more"], "tags": ["O"], "types": []}]
    assert train([*empty, *WHOLE]).report == train(WHOLE).report
    assert "no known label train nothing (2 in all)" in caplog.text


def test_files_say_what_rows_say(tmp_path):
    rows = [
        {"tokens": ["Ada", "sang"], "tags": [{"B-PER": 0.7, "O": 0.3}, "?"], "weight": 0.5},
        {"tokens": ["Mei", "left"], "tags": [["B-PER", "B-LOC"], "O"]},
        {"tokens": ["Li", "left"], "tags": ["B-PER", "O"], "types": ["PER"]},
    ]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "a.txt").write_text(
        '# weight = 0.5\nAda\t{"B-PER": 0.7, "O": 0.3}\nsang\t?\n\n'
        "Mei\t['B-PER', 'B-LOC']\nleft\tO\n\n# types = PER\nLi\tB-PER\nleft\tO\n"
    )
    assert train(tmp_path / "a.jsonl").report == train(tmp_path / "a.txt").report == train(rows).report


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tags": [{"B-PER": -0.1, "O": 1}, "O"]}, "at least 0"),
        ({"tags": [{}, "O"]}, "some tag more than 0"),
        ({"tags": [{"PER": 0.5, "O": 0.5}, "O"]}, "'PER' is no tag"),
        ({"tags": [[], "O"]}, "must name tags"),
        ({"tags": ["O", "O"], "types": ["PRE"]}, "types names 'PRE'"),
        ({"tags": ["O", "O"], "types": "PER"}, "types must be a list"),
        ({"tags": ["O", ["I-PER", "I-THING"]]}, "no legal IOB2 sequence"),
    ],
)
def test_bad_labels_are_refused_with_their_line(row, message, tmp_path):
    rows = [{"tokens": ["a", "b"], "tags": ["B-PER", "I-PER"]}, {"tokens": ["c", "d"]} | row]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(InputError, match=rf"a\.jsonl:2: .*{message}"):
        train(tmp_path / "a.jsonl")


@pytest.mark.parametrize("task", ["tagger", "nested"])
def test_prodigys_answers(task):
    def asked(answer, start, end):
        spans = [{"start": start, "end": end, "label": "PER"}]
        return {"text": "Zed saw Kim", "spans": spans, "answer": answer, "_view_id": "ner"}

    texts = [(" ".join(words), [[0, len(words[0]), "PER"]] * (tags[0] == "B-PER")) for words, tags in WHOLE]
    model = train([*texts, *[asked("reject", 0, 3), asked("accept", 8, 11)] * 5], task=task, C=1)
    assert [entity.text for entity in model.entities(["Zed saw Kim"])[0]] == ["Kim"]
    assert model.evaluate([asked("accept", 8, 11), asked("reject", 8, 11)])["precision"] == 0.5


@pytest.fixture(scope="module")
def tagger():
    return train(WHOLE, C=0.002)


@pytest.mark.parametrize("known", [["?", "I-THING", "?"], [["B-PER", "B-THING"], "?", "O"], [(1, 2, "THING")]])
def test_known_tags_condition_the_enumerated_distribution(tagger, known):
    words = ["Ada", "saw", "Mei"]

    def agrees(tags):
        if isinstance(known[0], tuple):
            return known[0] in IOB2.spans(tags)
        return all(own == "?" or tag in np.ravel(own) for tag, own in zip(tags, known))

    ranked = [(tags, p) for tags, p in tagger.nbest([words], 1000)[0] if agrees(tags)]
    total = sum(p for _, p in ranked)
    assert tagger.predict([words], known=[known]) == [ranked[0][0]]
    for entity in tagger.entities([words], known=[known])[0]:
        holding = sum(p for tags, p in ranked if (entity.start, entity.end, entity.label) in IOB2.spans(tags))
        assert entity.confidence == pytest.approx(holding / total)


@pytest.mark.parametrize("options", [{}, {"bioes": True}, {"task": "nested"}])
def test_known_spans_of_a_text(options):
    model = train(WHOLE, **options)
    held, free = model.entities(["Omar saw the doghouse. Ada fed Mei."] * 2, known=[[(13, 16, "PER")], None])
    assert ("dog", "PER", 13, 16, pytest.approx(1)) in held
    assert [entity.text for entity in held][-2:] == [entity.text for entity in free][-2:] == ["Ada", "Mei"]
    with pytest.raises(InputError, match="overlap"):
        model.entities([["a", "b", "c"]], known=[[(0, 2, "PER"), (1, 3, "PER")]])
    with pytest.raises(InputError, match="no type 'CAT'"):
        model.predict([["a"]], known=[[(0, 1, "CAT")]])


@pytest.mark.parametrize(
    ("known", "message"),
    [
        ([["O", "I-THING"]], "no legal IOB2"),
        ([["O"]], "2 tokens but 1"),
        ([], "each of the 1"),
        ([["?", "X"]], "no tag"),
    ],
)
def test_what_cannot_be_known(tagger, known, message):
    with pytest.raises(InputError, match=message):
        tagger.predict([["a", "b"]], known=known)


def test_label_keeps_what_the_file_has(tagger, cli, tmp_path):
    tagger.save(tmp_path / "model")
    (tmp_path / "a.txt").write_text("Ada O\nsaw ?\nthe ?\ndog I-THING\n")
    assert cli("label", tmp_path / "model", tmp_path / "a.txt", "--keep").out.split()[2::3] == [
        "O", "O", "B-THING", "I-THING",
    ]  # fmt: skip
    (tmp_path / "a.jsonl").write_text('{"text": "Ada saw the dog", "label": [[4, 7, "PER"]]}\n{"text": "the dog"}\n')
    first, second = map(json.loads, cli("label", tmp_path / "model", tmp_path / "a.jsonl", "--keep").out.splitlines())
    assert first["label"][-2:] == [[4, 7, "PER"], [8, 15, "THING"]]
    assert second["label"] == [[0, 7, "THING"]]


def test_the_least_sure_come_first_and_train_again(cli, tmp_path):
    model = train(WHOLE)
    model.save(tmp_path / "model")
    texts = ["Ada saw the dog .", "Quux Zork blee", "Mei fed the wug ."]
    uncertainty = model.uncertainty([text.split() for text in texts])
    assert uncertainty[1] == pytest.approx(-np.log(model.nbest([texts[1].split()], 1)[0][0][1]) / 3)
    assert uncertainty == pytest.approx(model.uncertainty(texts))
    (tmp_path / "a.txt").write_text("\n".join(texts))
    (tmp_path / "a.json").write_text(json.dumps([{"id": n, "data": {"text": text}} for n, text in enumerate(texts)]))
    out = cli("label", tmp_path / "model", tmp_path / "a.txt", "--least-sure", 2).out
    assert [json.loads(line)["text"] for line in out.splitlines()] == [texts[1], texts[2]]
    (tmp_path / "next.jsonl").write_text(out)
    assert model.evaluate(tmp_path / "next.jsonl")["f1"] == 1
    tasks = json.loads(cli("label", tmp_path / "model", tmp_path / "a.json", "--least-sure", 2).out)
    assert [task["id"] for task in tasks] == [1, 2]
    assert tasks[1]["predictions"][0]["result"]
