"""Models and checkpoints of every released format open and predict the same. The files never change."""

import json
import shutil
from pathlib import Path

import pytest

RUNS = sorted(path.parent for path in Path(__file__).parent.glob("released/*/*/config.yaml"))


@pytest.fixture(params=RUNS, ids=lambda path: f"{path.parent.name}/{path.name}")
def run(request, tmp_path, monkeypatch):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return next(tmp_path.glob("new.*")), (tmp_path / "expected.txt").read_text()


def test_every_kind_has_a_run():
    assert {path.name for path in RUNS} == {"tagger", "hybrid", "parser", "wcfg", "dependency", "classifier"}


def test_the_model_and_the_checkpoint_predict_the_same(run, cli):
    new, expected = run
    assert cli("label", "model", new).out == expected
    assert cli("predict", "--ckpt_path", "checkpoints/last.ckpt", "--data.predict", new).out == expected


def test_the_checkpoint_resumes(run, cli):
    before = json.loads(Path("report.json").read_text())
    cli("fit", "--config", "config.yaml", "--model.tol", 1e-4, "--ckpt_path", "last")
    after = json.loads(Path("report.json").read_text())
    assert after["passes"] > before["passes"]
    assert before["dual"] <= after["dual"] <= after["primal"] <= before["primal"]
