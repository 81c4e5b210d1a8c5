"""Nothing that structeg writes destroys what it did not write, or a finished model."""

import itertools
import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

import structeg
from structeg import InputError
from structeg.io import crfsuite
from structeg.models import checkpoints
from structeg.training.run import Run
from tests import toys

pytestmark = pytest.mark.quick
PACKAGE = Path(structeg.__file__).parent


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def models(folder):
    """The C of each model that opens, by its folder."""
    found = (path.parent for path in folder.rglob("model.json"))
    return {str(path.relative_to(folder)): structeg.load(path)._model.training["C"] for path in found}


def test_only_one_module_writes_where_users_point():
    """The others write into the kernels' cache, a new folder of logs, or a temporary folder."""
    writes = re.compile(r"""write_(text|bytes)\(|open\([^)]*["'][wax]b?\+?["']|shutil\.(move|copy)|os\.(link|re[np])""")
    writers = {str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py") if writes.search(path.read_text())}
    assert writers == {"io/files.py", "kernels/cache.py", "training/fit.py", "hf/export.py"}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("evaluate {run}/model {dev} --html", "errors.html"),
        *(("plot {run} --output", f"plot.{suffix}") for suffix in ("png", "svg", "pdf")),
        ("export named model.crfsuite --format crfsuite", None),
    ],
)
def test_an_output_replaces_only_an_earlier_one(command, name, cli, runs, train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, _, dev = runs("tagger")
    train([([{"w": "a"}, {"w": "b"}], ["A", "B"])]).save("named")
    arguments = [*command.format(run=run, dev=dev).split(), *[name] * bool(name)]
    for _ in range(2):
        cli(*arguments)
    shutil.copy(dev, name or "model.crfsuite")
    before = tree(tmp_path)
    assert "exists and is not an earlier" in cli(*arguments, status=1).err
    assert tree(tmp_path) == before


def test_a_model_that_crfsuite_trained_is_no_earlier_export(tmp_path):
    trainer = pytest.importorskip("pycrfsuite").Trainer(verbose=False)
    trainer.append([{"w": "a"}, {"w": "b"}], ["A", "B"])
    trainer.train(str(tmp_path / "theirs"))
    assert crfsuite.is_model(tmp_path / "theirs")
    assert not crfsuite.is_export(tmp_path / "theirs")


def test_label_refuses_before_its_first_file(cli, runs, tmp_path):
    for path in ("in/a.txt", "in/b.txt", "out/b.txt"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text("Ada saw Mei .\n")
    before = tree(tmp_path)
    cli("label", runs("tagger")[0] / "model", tmp_path / "in", "--output", tmp_path / "out", status=1)
    assert tree(tmp_path) == before


@pytest.mark.parametrize("url", ["file:///tmp/run", "s3://bucket/run", "simplecache::s3://bucket/run"])
def test_a_url_is_refused_wherever_we_write(url, cli, fit, train, runs, tmp_path, monkeypatch):
    run, data, dev = runs("tagger")
    monkeypatch.chdir(tmp_path)
    assert "is a URL" in fit(url, data, status=1).err
    assert "is a URL" in cli("fit", "--config", "own_module", "--trainer.default_root_dir", url, status=1).err
    assert "is a URL" in cli("label", run / "model", dev, "--output", url, status=1).err
    model = structeg.load(run / "model")
    for write in (lambda: train(data, run=url), lambda: model.save(url), lambda: model.evaluate(dev, html=url)):
        with pytest.raises(InputError, match="is a URL"):
            write()
    assert not tree(tmp_path)


def test_a_refused_fit_makes_no_folder(fit, train, tmp_path):
    fit(tmp_path / "a/b", "missing.txt", status=1)
    with pytest.raises(InputError, match="missing"):
        train("missing.txt", run=tmp_path / "a/b")
    assert not tree(tmp_path)


def test_ones_own_module_leaves_another_config_alone(cli, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1\n")
    options = "--trainer.default_root_dir", tmp_path, "--trainer.logger", "false"
    assert "config.yaml exists" in cli("fit", "--config", "own_module", *options, status=1).err
    assert (tmp_path / "config.yaml").read_text() == "mine: 1\n"


def test_every_finished_model_of_a_folder_survives(train, tmp_path, monkeypatch):
    for C in (1, 2, 3, 4):
        train(toys.pairs(6), run=tmp_path, C=C)
    assert models(tmp_path) == {"model": 4, "previous/model": 3, "earlier/2/model": 2, "earlier/1/model": 1}
    monkeypatch.setattr("structeg.io.storage.save", lambda arrays: 1 / 0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            train(toys.pairs(6), run=tmp_path, C=5)
        assert models(tmp_path).items() >= {"model": 4, "previous/model": 4, "earlier/3/model": 3}.items()
        assert len(models(tmp_path)) == 5


def test_a_resumed_run_keeps_the_model_that_it_had_finished(train, tmp_path):
    first = train(toys.pairs(6), run=tmp_path, tol=0.1)
    second = train(toys.pairs(6), run=tmp_path, tol=0.001, ckpt_path="last")
    assert structeg.load(tmp_path / "previous/model").report == first.report != second.report


def killed_at(point, work):
    """Whether a process that does this work came to so many changes of the disk. It is killed before the last."""
    if (child := os.fork()) == 0:
        changes = itertools.count(1)

        def fatal(change):
            def changed(*arguments, **options):
                if next(changes) == point:
                    signal.raise_signal(signal.SIGKILL)
                return change(*arguments, **options)

            return changed

        try:
            os.replace, os.link, os.unlink = map(fatal, (os.replace, os.link, os.unlink))
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def test_a_kill_at_each_point_of_a_save_loses_no_model(train, tmp_path):
    examples = toys.pairs(2)
    options = {"features": "none", "tol": 0.5}
    for C in (1, 2):
        train(examples, run=tmp_path / "start", C=C, **options)
    for point in itertools.count(1):
        run = shutil.copytree(tmp_path / "start", tmp_path / str(point))
        if not killed_at(point, lambda run=run: train(examples, run=run, C=3, **options)):
            break
        assert set(models(run).values()) >= {1, 2}
        if (run / "report.json").exists():
            assert json.loads((run / "report.json").read_text())["primal"] == structeg.load(run / "model").report.primal
        try:
            train(examples, run=run, C=3, ckpt_path="last", **options)
        except InputError:  # The checkpoint is still that of the run before.
            train(examples, run=run, C=3, **options)
        assert models(run)["model"] == 3
        assert set(models(run).values()) == {1, 2, 3}
    assert point > 24


@pytest.mark.parametrize("by_signal", [True, False])
def test_a_job_that_slurm_requeues_goes_on_in_its_folder(by_signal, fit, tmp_path, monkeypatch):
    options = toys.write("tagger", tmp_path), "--data.batch_size", 8
    fit(tmp_path / "whole", *options)
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    for name, value in {"JOB_ID": "7", "NTASKS": "1", "JOB_NAME": "tag", "PROCID": "0", "LOCALID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    steps = []

    def step(run, ids, step=Run.step):
        steps.append(run.steps)
        if number := {5: signal.SIGUSR1 * by_signal, 7: signal.SIGTERM}.get(len(steps)):
            signal.raise_signal(number)
        step(run, ids)

    monkeypatch.setattr(Run, "step", step)
    fit(tmp_path / "run", *options, status=143)
    if by_signal:
        assert (tmp_path / "asked").read_text() == "requeue 7\n"
    else:
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert list(tmp_path.glob("run/**/*.ckpt")) == [checkpoints.last_in(tmp_path / "run")]
    fit(tmp_path / "run", *options)
    assert steps == list(range(len(steps)))
    assert tree(tmp_path / "run/model") == tree(tmp_path / "whole/model")
    (tmp_path / "run/hpc_ckpt_1.ckpt").write_text("of another program")
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    fit(tmp_path / "run", *options)
    assert steps.count(0) == 2
