"""The commands, on every kind of model."""

import json
import re
import shutil
from pathlib import Path

import pytest

import structeg
from structeg.limits import LONGEST_PARSE
from tests import toys

kinds = pytest.mark.parametrize("kind", toys.CORPORA)


def report(folder):
    return json.loads((folder / "report.json").read_text())


METRICS = {"dependency": ("las", "uas"), "classifier": ("macro_f1", "accuracy")}


@pytest.mark.quick
@kinds
def test_fit_evaluate_label_and_inspect(kind, runs, cli, tmp_path):
    folder, _, dev = runs(kind)
    assert set(report(folder)) == {"primal", "dual", "gap", "passes", "converged", "seconds", "method"}
    assert report(folder)["converged"]
    scores = json.loads(cli("evaluate", folder / "model", dev, "--json").out)
    name, other = METRICS.get(kind, ("f1", "accuracy"))
    assert min(scores[name], scores[other]) > 0.9
    assert f"{100 * scores[name]:.2f}" in cli("evaluate", folder / "model", dev).out
    (labelled := tmp_path / Path(dev).name).write_text(cli("label", folder / "model", dev).out)
    assert json.loads(cli("evaluate", folder / "model", labelled, "--json").out)[name] == 1
    assert f"{report(folder)['primal']:.8g}" in cli("inspect", folder / "model").out
    assert {"primal", "dual", "gap"} < set(
        next(folder.glob("logs/*/metrics.csv")).read_text().split("\n")[0].split(",")
    )


@kinds
def test_validate_test_and_predict(kind, runs, cli):
    folder, _, dev = runs(kind)
    config, (name, *_) = ("--config", folder / "config.yaml"), METRICS.get(kind, ["f1"])
    score = json.loads(cli("evaluate", folder / "model", dev, "--json").out)[name]
    assert f"{score:.4f}".rstrip("0")[:4] in cli("validate", *config).out.partition(f"val_{name}")[2].split("\n")[0]
    assert f"test_{name}" in cli("test", "--ckpt_path", folder / "checkpoints/last.ckpt", "--data.test", dev).out
    assert (
        cli("predict", *config, "--ckpt_path", "last", "--data.predict", dev).out
        == cli("label", folder / "model", dev).out
    )


@pytest.mark.parametrize("kind", ["parser", "wcfg", "dependency"])
def test_parsers_take_plain_text_and_drop_no_line(kind, runs, cli, tmp_path):
    model, text = runs(kind)[0] / "model", tmp_path / "new.txt"
    text.write_text("Ada saw the dog .\n\n( f(x) ) . . .\nhm\n")
    out = cli("label", model, text).out
    if kind == "dependency":
        assert [row.split("\t")[6] for row in out.split("\n")[:5]] == ["2", "0", "4", "2", "2"]
        assert out.count("\t0\t") == 3
    else:
        first, empty, odd, single = out.splitlines()
        assert (
            first
            == "( (S (NP (NNP Ada)) (VP (VBD saw) (NP (DT the) (NN dog))) (. .)))"
            == structeg.load(model).predict([["Ada", "saw", "the", "dog", "."]])[0]
        )
        assert (empty, " f-LRB-x-RRB-)" in odd, " hm)" in single) == ("", True, True)
        (tmp_path / "out.ptb").write_text(out)
        assert cli("label", model, tmp_path / "out.ptb").out.split() == out.split()
    text.write_text("Ada saw Mei .\n" + "a " * (LONGEST_PARSE + 1))
    refusal = cli("label", model, text, status=1)
    assert "new.txt:2" in refusal.err
    assert "Mei" in refusal.out


def test_long_and_crossing_training_trees_are_reported(fit, tmp_path):
    assert (
        "have over 5 words"
        in fit(tmp_path, toys.write("parser", tmp_path), "--config", "parser", "--model.max_length", 5).err
    )
    rows = "".join(f"{t}\tw{t}\t_\tX\t_\t_\t{head}\tdep\t_\t_\n" for t, head in enumerate([3, 0, 2], 1))
    (tmp_path / "a.conllu").write_text(rows)
    assert "1 trees are not projective" in fit(tmp_path, tmp_path / "a.conllu", "--config", "dependency").err


def test_a_folder_of_trees_reads_as_one_file(fit, runs, tmp_path):
    (tmp_path / "bank").mkdir()
    lines = toys.treebank().splitlines(keepends=True)
    for name, text in {"a.mrg": lines[:9], "b.mrg": lines[9:], "README": ["Trees."]}.items():
        (tmp_path / "bank" / name).write_text("".join(text))
    fit(tmp_path, tmp_path / "bank", "--config", "parser")
    assert report(tmp_path)["primal"] == report(runs("parser")[0])["primal"]


def test_a_path_keeps_the_best_c_and_plots(fit, cli, tmp_path):
    log = fit(tmp_path, "sample:train", "--data.val", "sample:dev", "--model.C", "[0.1, 0.0001, 0.02]").err
    rows = {row["C"]: row for row in json.loads((tmp_path / "history.json").read_text())["passes"]}
    best = max(rows.values(), key=lambda row: row["dev"])
    assert list(rows) == [0.0001, 0.02, 0.1]
    assert f"C = {best['C']}: dev f1 {best['dev']:.4f} (kept)" in log
    assert report(tmp_path)["primal"] == best["primal"]
    assert json.loads(cli("evaluate", tmp_path / "model", "sample:dev", "--json").out)["f1"] == pytest.approx(
        best["dev"]
    )
    assert Path(cli("plot", tmp_path).out.strip()).read_bytes().startswith(b"\x89PNG")


def test_a_log_has_a_line_for_each_pass_and_running_out_is_said(fit, tmp_path):
    done = fit(
        tmp_path,
        "sample:train",
        "--data.val",
        "sample:dev",
        "--trainer.max_epochs",
        2,
        "--trainer.enable_progress_bar",
        "true",
    )
    assert re.fullmatch(r"(pass \d: primal=\S+, dual=\S+, gap=\S+, val_f1=\S+\n){2}", done.out)
    assert "out of passes after 2" in done.err
    assert f"gap {report(tmp_path)['gap']:.3g}" in done.err
    assert not report(tmp_path)["converged"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--model.C 0", "C must be a finite number above 0"),
        ("--model.C abc", "model.C"),
        ("--model.objective crf", "expected one of 'hinge'"),
        ("--model.nothing 1", "model.nothing"),
        ("--data.train missing.txt", "missing.txt: No such file"),
        ("--data.val missing.txt", "missing.txt: No such file"),
        ("--trainer.precision 16-mixed", "bf16-mixed"),
        ("--trainer.strategy fsdp", "strategy ddp"),
        ("--model.C [1,2]", "--data.val"),
        ("--model.solver online_eg", "step_size"),
        ("--model.encoder ./missing", "cannot load the encoder"),
        ("--ckpt_path missing.ckpt", "missing.ckpt"),
        ("--ckpt_path best", "last or a file"),
        ("--trainer.max_epochs 0", "before its first pass"),
        ("--trainer.devices abc", "--trainer.devices"),
        ("--trainer.default_root_dir null", "the run's folder"),
        ("--trainer.callbacks EarlyStopping --trainer.callbacks.monitor dev_f1", "gap"),
        ("--optimizer Adam --optimizer.lr -1", "learning rate"),
        ("--seed_everything -1", "--seed_everything"),
        ("--model.C 1e300", "lower C"),
        ("--data.feature_columns 2", "expected one of list"),
    ],
)
def test_bad_input_gives_a_line_and_leaves_the_earlier_model(options, cause, fit, runs, tmp_path):
    folder, train, _ = runs("tagger")
    shutil.copytree(folder / "model", tmp_path / "model")
    assert cause in fit(tmp_path, train, *options.split(), status=1).err.splitlines()[-1]
    assert (tmp_path / "model/model.json").read_bytes() == (folder / "model/model.json").read_bytes()


def test_a_folder_named_like_a_config_does_not_hide_it(fit, runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("crf").mkdir()
    fit("crf", runs("tagger")[1], "--config", "crf")
    assert "objective: log" in Path("crf/config.yaml").read_text()


def test_a_parser_reads_text_that_begins_like_a_comment_and_refuses_other_formats(cli, runs, tmp_path):
    (tmp_path / "new.txt").write_text("# 1 hit\n")
    model = runs("dependency")[0] / "model"
    assert "3\thit\t" in cli("label", model, tmp_path / "new.txt").out
    assert "the suffix says trees" in cli("label", model, runs("parser")[1], status=1).err


def test_a_folder_that_is_no_model(cli, runs):
    assert "is not a model" in cli("label", runs("tagger")[0], "sample:dev", status=1).err
