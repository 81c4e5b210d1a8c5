"""`structeg.fit`: its data, its options, and that it gives what the command line does."""

import functools
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import structeg
from structeg import InputError
from tests import toys


def arcs():
    sentences = [[row.split("\t") for row in block.splitlines()] for block in toys.conllu().strip().split("\n\n")]
    return [([row[1] for row in rows], [(int(row[6]), row[7], row[3]) for row in rows]) for rows in sentences]


def classified():
    rows = map(str.split, toys.libsvm().splitlines())
    return [({k: float(v) for k, v in (pair.split(":") for pair in rest)}, label) for label, *rest in rows]


EXAMPLES = {
    "tagger": toys.pairs(),
    "parser": toys.treebank().splitlines(),
    "wcfg": toys.treebank().splitlines(),
    "dependency": arcs(),
    "classifier": classified(),
}


@pytest.mark.quick
@pytest.mark.parametrize("kind", toys.CORPORA)
def test_files_and_examples_give_the_command_lines_model(kind, runs, train, cli, tmp_path):
    folder, data, dev = runs(kind)
    model = train(data, dev, kind, run=tmp_path)
    for name in ("model/model.json", "history.json", "report.json", "config.yaml", "checkpoints/last.ckpt"):
        assert (tmp_path / name).exists()
    assert (tmp_path / "model/model.json").read_text() == (folder / "model/model.json").read_text()
    assert model.evaluate(dev) == json.loads(cli("evaluate", folder / "model", dev, "--json").out)
    from_memory = train(iter(EXAMPLES[kind]), config=kind)
    assert from_memory.report == model.report
    assert from_memory.evaluate(EXAMPLES[kind]) == model.evaluate(data)


def test_a_hugging_face_data_set_with_numbered_tags(train):
    import datasets

    names = ["O", "B-PER", "B-THING", "I-THING"]
    rows = [{"id": 1, "tokens": words, "ner_tags": list(map(names.index, tags))} for words, tags in toys.pairs()]
    data = datasets.Dataset.from_list(rows).cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=names)))
    plain = train(toys.pairs())
    for form in (data, data.with_format("numpy"), data.to_iterable_dataset()):
        model = train(form, form)
        assert model.report == plain.report
        assert model.evaluate(form) == plain.evaluate(toys.pairs())
    assert train(rows, label_names=names).report == train(data.to_pandas(), label_names=names).report == plain.report
    assert train(data, label_names=list("abcd")).labels == list("abcd")
    with pytest.raises(InputError, match="choose one of 'train'"):
        train(datasets.DatasetDict(train=data))


@pytest.mark.parametrize(
    "token", [lambda word: (word, word.upper()), lambda word: {"word": word, "size": len(word)}], ids=["tuple", "dict"]
)
def test_tokens_with_more_than_a_word(token, train):
    examples = [(list(map(token, words)), np.array(tags)) for words, tags in toys.pairs()]
    assert train(examples).predict([list(map(token, ["Ada", "saw"]))]) == [["B-PER", "O"]]


@pytest.mark.parametrize(
    ("kind", "example", "message"),
    [
        ("tagger", (["a", "b"], ["O"]), "2 tokens"),
        ("tagger", ("a b", ["O", "O"]), "the tokens must be a list"),
        ("tagger", ([None], ["O"]), "string"),
        ("tagger", (["a"], [float("nan")]), "got nan"),
        ("tagger", ([{"a": 1}], ["O"]), "its tokens are dicts"),
        ("tagger", {"words": ["a"]}, "tokens"),
        ("tagger", None, "an example must be"),
        ("parser", "(S (NP a)", "bracket"),
        ("dependency", (["a"], [(2, "root", "X")]), "the head of word 1"),
        ("classifier", ({"1": float("nan")}, "1"), "NaN"),
    ],
)
def test_a_bad_example_is_named_by_its_number(kind, example, message, train):
    with pytest.raises(InputError, match=rf"^train, example 3 \(index 2\): .*{message}.*$"):
        train([*EXAMPLES[kind][:2], example], task=kind)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"C": 0}, "C must be a finite number above 0"),
        ({"C": "abc"}, "model.C: expected"),
        ({"objective": "crf"}, "objective must be"),
        ({"task": "ner"}, "task must be one of"),
        ({"learning_rate": 1}, "no option 'learning_rate'"),
        ({"C": [1, 2]}, "chosen on dev data"),
        ({"solver": "online_eg"}, "step_size"),
        ({"precision": "16-mixed"}, "bf16-mixed"),
        ({"config": "missing.yaml"}, "missing.yaml: No such file"),
        ({"config": {"model": {"nothing": 1}}}, "no option model.nothing"),
        ({"optimizer": "Nothing"}, "no class 'Nothing'"),
        ({"lr_scheduler": "StepLR"}, "^the option lr_scheduler needs the option optimizer"),
        ({"gradient_clip_val": 1}, "EG takes no gradient steps"),
        ({"ckpt_path": "last"}, "needs the run's folder"),
        ({"init_from": {}}, "init_from: expected str"),
        ({"seed": -1}, "seed must be"),
        ({"typo.C": 1}, "no option 'typo.C'"),
        ({"val": []}, "val: there are no examples"),
    ],
    ids=str,
)
def test_bad_options(options, message, train):
    with pytest.raises(InputError, match=message):
        train(toys.pairs(), **options)


@pytest.mark.parametrize("config", ["hmm", "pcfg", "crf", "adamw", "online_eg", "batch_eg"])
def test_the_other_configs_learn(config, train, tmp_path):
    kind = "wcfg" if config == "pcfg" else "tagger"
    model = train(EXAMPLES[kind], config=f"configs/{config}.yaml")
    assert model.evaluate(toys.write(kind, tmp_path, seed=1))["f1"] > 0.9


@pytest.mark.parametrize(
    "options", [{"solver": "smo"}, {"solver": "smo_eg"}, {"solver": "frank_wolfe"}, {"route": "general"}, {}], ids=str
)
def test_other_solvers_and_routes_reach_the_same_optimum(options, train, tmp_path):
    report = train(toys.pairs(), **options or {"dual_storage": tmp_path}).report
    assert report.converged
    assert report.primal == pytest.approx(train(toys.pairs()).report.primal, rel=1e-2)


def test_the_compact_form_from_a_config(train):
    full, compact = (train(toys.pairs(), None, "batch_eg", solver=s, max_epochs=4) for s in ("batch_eg", "compact_eg"))
    assert compact.report.primal == pytest.approx(full.report.primal)


def test_an_interrupt_returns_the_model_so_far(train, interrupt_at, caplog):
    three = train(toys.pairs(), max_epochs=3)
    interrupt_at({3})
    assert train(toys.pairs()).report == three.report
    assert "interrupted, so this is the model so far" in caplog.text


def test_it_shows_each_pass_and_writes_nothing(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = structeg.fit(toys.pairs(), toys.pairs()).report
    summary, *lines = capsys.readouterr().out.splitlines()
    assert "30 sentences" in summary
    assert len(lines) == report.passes
    assert f"gap={report.gap:.3g}, val_f1=1" in lines[-1]
    assert not list(tmp_path.iterdir())


def test_it_imports_no_lightning(tmp_path):
    code = (
        "import structeg, sys; structeg.fit('sample:train', run='.'); sys.exit('lightning' in str(list(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


def test_a_classifiers_rows_of_numbers_keep_their_width(train):
    import pandas

    model = train(list(zip(np.eye(3), "abc")), task="classifier", optimizer=torch.optim.Adam)
    assert model.predict(np.eye(3)) == list("abc")
    with pytest.raises(InputError, match="2 features, and the training data has 3"):
        model.predict([[1, 0]])
    with pytest.raises(InputError, match="to_numpy"):
        model.predict(pandas.DataFrame(np.eye(3)))


@pytest.mark.slow
def test_a_parser_that_allows_crossing_arcs_learns_them(tmp_path):
    train = functools.partial(structeg.fit, enable_progress_bar=False)
    arcs = [(3, "nsubj", "NOUN"), (0, "root", "AUX"), (2, "xcomp", "VERB"), (1, "acl", "ADJ")]
    examples = [([noun, "is", verb, "red"], arcs) for noun in ("it", "one", "Ada") for verb in ("seen", "held")]
    assert train(examples, task="dependency").evaluate(examples)["uas"] < 1
    for objective in ("hinge", "log"):
        options = {"task": "dependency", "projective": False, "objective": objective}
        fused, general = (train(examples, route=route, **options) for route in ("fused", "general"))
        assert fused.report.converged
        assert max(fused.report.dual, general.report.dual) <= min(fused.report.primal, general.report.primal)
        fused.save(tmp_path)
        model = structeg.load(tmp_path)
        assert model.evaluate(examples)["uas"] == 1
        assert model.nbest([examples[0][0]], 3)[0][0][0] == [arc[:2] for arc in arcs]


def test_a_second_run_knows_the_first_ones_config(tmp_path):
    for C in (1.0, 5.0):
        structeg.fit(toys.pairs(), run=tmp_path, C=C, enable_progress_bar=False)
    assert "C: 5.0" in (tmp_path / "config.yaml").read_text()
    assert "C: 1.0" in (tmp_path / "previous/config.yaml").read_text()
