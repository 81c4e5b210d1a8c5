"""Models and checkpoints of every released format open and predict the same. The files never change."""

import dataclasses
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import structeg
from tests import toys

pytestmark = pytest.mark.quick
RELEASED = Path(__file__).parent / "released"
RUNS = sorted(path.parent for path in RELEASED.glob("*/*/config.yaml"))
every_version = pytest.mark.parametrize("version", ["v1", "v2", "v3"])


@pytest.fixture(params=RUNS, ids=lambda path: f"{path.parent.name}/{path.name}")
def run(request, tmp_path, monkeypatch):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return next(tmp_path.glob("new.*")), (tmp_path / "expected.txt").read_text()


@every_version
def test_every_kind_has_a_run(version):
    kinds = {path.name for path in RUNS if path.parent.name == version}
    assert kinds >= {"tagger", "hybrid", "parser", "wcfg", "dependency", "classifier"}


def test_the_model_and_the_checkpoint_predict_the_same(run, cli):
    new, expected = run
    assert cli("label", "model", new).out == expected
    assert cli("label", "checkpoints/last.ckpt", new).out == expected
    assert cli("predict", "--ckpt_path", "checkpoints/last.ckpt", "--data.predict", new).out == expected


def test_the_checkpoint_resumes(run, cli):
    before = json.loads(Path("report.json").read_text())
    err = cli("fit", "--config", "config.yaml", "--model.tol", 1e-4, "--ckpt_path", "last").err
    after = json.loads(Path("report.json").read_text())
    assert "duals alone" not in err
    assert after["passes"] > before["passes"]
    if "rounds" in before:  # Each round has a problem of its own.
        assert after["converged"]
    else:
        assert before["dual"] <= after["dual"] <= after["primal"] <= before["primal"]


def resumed(version, folder, tmp_path, monkeypatch):
    shutil.copytree(RELEASED / version / "unfinished" / folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    report = structeg.fit("train.txt", config="config.yaml", run=".", ckpt_path="last").report
    return report, json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize(("version", "name"), [("v1", "eg"), ("v2", "eg"), ("v2", "lower"), ("v3", "eg")])
def test_an_unfinished_run_of_eg_ends_as_the_release_would_have(version, name, tmp_path, monkeypatch):
    report, expected = resumed(version, name, tmp_path, monkeypatch)
    assert report.converged
    assert report.passes <= expected["passes"] + 2
    assert max(report.dual, expected["dual"]) <= min(report.primal, expected["primal"])


@every_version
def test_an_unfinished_run_by_gradient_ends_as_the_release_would_have(version, tmp_path, monkeypatch):
    report, expected = resumed(version, "adamw", tmp_path, monkeypatch)
    assert (report.passes, report.primal) == (expected["passes"], pytest.approx(expected["primal"]))


def test_an_option_that_is_newer_than_the_checkpoint_has_its_default(tmp_path, monkeypatch):
    def with_new_option(options):
        return dataclasses.asdict(options) | ({"new": 0} if hasattr(options, "task") else {})

    monkeypatch.setattr("structeg.training.checkpointer.asdict", with_new_option)
    assert resumed("v1", "eg", tmp_path, monkeypatch)[0].converged


@pytest.mark.parametrize(
    ("name", "passes"),
    [("v1/python/eg.pt", 6), ("v2/python/eg.pt", 6), ("v2/python/eg_curvature.pt", 14), ("v3/python/eg.pt", 6)],
)
def test_an_optimizers_state_resumes(name, passes):
    saved = torch.load(RELEASED / name)
    x, y = saved["x"], saved["y"]
    head, crf = torch.nn.Linear(3, 3).double(), structeg.nn.CRF(3).double()
    optimizer = structeg.optim.EG([*head.parameters(), *crf.parameters()], 12, C=2, tol=1e-3)
    optimizer.load_state_dict(saved["state"])
    torch.testing.assert_close(optimizer.param_groups[0]["params"], saved["weights"])
    for number in optimizer.passes(200):
        for ids in optimizer.batches(4):
            optimizer.step(lambda ids=ids: crf(head(x[ids])), gold=y[ids], ids=ids)
        report = optimizer.end_pass(lambda: [(crf(head(x)), y, torch.arange(12))])
        assert report.passes == passes + number + 1
    dual, primal = saved["final"]
    assert report.converged
    assert max(report.dual, dual) <= min(report.primal, primal)


def unpickled(version, name):
    expected = json.loads((RELEASED / version / "python/expected.json").read_text())[name]
    estimator = pickle.loads((RELEASED / version / f"python/{name}.pickle").read_bytes())
    return pickle.loads(pickle.dumps(estimator)), expected


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_pickled_model_keeps_its_calibration(version):
    model, expected = unpickled(version, "predictor")
    assert model.predict(expected["X"]) == expected["y"]
    assert model.marginals(expected["X"])[0] == list(map(pytest.approx, expected["marginals"][0]))


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_modules_checkpoint_from_the_middle_of_a_pass_has_no_report_and_resumes(version):
    from structeg.lightning import EGModule

    folder = RELEASED / version / "python"
    scorer = torch.nn.Sequential(torch.nn.Linear(3, 3), structeg.nn.CRF(3))
    module = EGModule.load_from_checkpoint(folder / "eg_module.ckpt", scorer=scorer)
    assert module.report is None
    saved = torch.load(folder / "eg.pt")
    loader = torch.utils.data.DataLoader(list(zip(saved["x"].float(), saved["y"])), 4)
    toys.trainer().fit(module, loader, ckpt_path=folder / "eg_module.ckpt")
    expected = json.loads((folder / "expected.json").read_text())["eg_module"]
    assert module.report.converged
    assert max(module.report.dual, expected["dual"]) <= min(module.report.primal, expected["primal"])


def test_a_tagging_modules_checkpoint_keeps_its_probabilities(caplog):
    from structeg.lightning import EGModule, TaggingDataModule
    from tests.lightning.test_hybrid import Sparse

    path = RELEASED / "v3/python/tagging_module.ckpt"
    scorer = Sparse(TaggingDataModule.load_from_checkpoint(path))
    tagger = EGModule.load_from_checkpoint(path, scorer=scorer).tagger
    expected = json.loads(path.with_name("expected.json").read_text())["tagging_module"]
    assert tagger.predict(expected["X"]) == expected["y"]
    assert tagger.marginals(expected["X"])[0] == list(map(pytest.approx, expected["marginals"][0]))
    assert "calibration" not in caplog.text


@pytest.mark.parametrize("name", ["chain_tagger", "dense_chain_tagger"])
@every_version
def test_a_pickled_tagger(version, name):
    tagger, expected = unpickled(version, name)
    X = expected["X"] if name == "chain_tagger" else list(map(np.array, expected["X"]))
    assert tagger.predict(X) == expected["y"]
    for found, wanted in zip(tagger.predict_marginals(X), expected.get("marginals", ())):
        assert [list(token.values()) for token in found] == [pytest.approx(list(token.values())) for token in wanted]
    assert tagger.report_.primal == expected["primal"]
    assert tagger.fit(X, expected["y"]).predict(X) == expected["y"]


@every_version
def test_a_pickled_classifier(version):
    classifier, expected = unpickled(version, "linear_classifier")
    assert classifier.predict(expected["X"]).tolist() == expected["y"]
    assert classifier.predict_proba(expected["X"]) == pytest.approx(np.array(expected["proba"]))
    assert classifier.report_.primal == expected["primal"]
