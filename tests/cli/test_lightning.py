"""The command line as Lightning's users know it."""

import csv
import io
import json
import re

import pytest
import torch

import structeg
from structeg.models import checkpoints

PACKAGES = ["pytorch_lightning", "lightning.pytorch"]
DEV = "--data.val", "sample:dev"

OWN_CALLBACK = """
import {package} as L

class Counter(L.Callback):
    def on_train_end(self, trainer, module):
        print("epochs:", trainer.current_epoch)
"""


def passes(folder):
    return json.loads((folder / "history.json").read_text())["passes"]


@pytest.mark.parametrize("package", PACKAGES)
def test_early_stopping_and_a_logger(package, fit, tmp_path):
    stopping = {"class_path": f"{package}.callbacks.EarlyStopping", "init_args": {"monitor": "val_f1", "mode": "max"}}
    logger = {"class_path": f"{package}.loggers.CSVLogger", "init_args": {"save_dir": str(tmp_path / "own")}}
    (tmp_path / "own.yaml").write_text(json.dumps({"trainer": {"callbacks": [stopping], "logger": logger}}))
    log = fit(tmp_path, "sample:train", *DEV, "--config", tmp_path / "own.yaml").err
    assert f"stopped early by EarlyStopping after {len(passes(tmp_path))} passes" in log
    assert "out of passes" not in log
    with next(tmp_path.glob("own/**/metrics.csv")).open() as file:
        logged = [float(row["gap"]) for row in csv.DictReader(file)]
    assert logged == pytest.approx([row["gap"] for row in passes(tmp_path)])


@pytest.mark.parametrize("package", PACKAGES)
def test_a_callback_of_ones_own(package, fit, tmp_path, monkeypatch):
    name = f"own_{package.replace('.', '_')}"
    (tmp_path / f"{name}.py").write_text(OWN_CALLBACK.format(package=package))
    monkeypatch.syspath_prepend(tmp_path)
    options = "--trainer.callbacks+", f"{name}.Counter", "--trainer.callbacks+", "pytorch_lightning.callbacks.Timer"
    assert fit(tmp_path, "sample:train", "--trainer.max_epochs", 2, *options).out == "epochs: 2\n"


@pytest.mark.parametrize("only_weights", [False, True])
def test_model_checkpoints_best_file_opens(only_weights, fit, cli, tmp_path):
    settings = {"monitor": "val_f1", "mode": "max", "filename": "best", "save_weights_only": only_weights}
    callback = {"class_path": "ModelCheckpoint", "init_args": settings | {"dirpath": str(tmp_path)}}
    fit(tmp_path, "sample:train", *DEV, "--trainer.callbacks+", json.dumps(callback))
    best = max(passes(tmp_path), key=lambda row: row["dev"])
    assert best["primal"] > passes(tmp_path)[-1]["primal"]
    assert json.loads(cli("evaluate", tmp_path / "best.ckpt", "sample:dev", "--json").out)["f1"] == best["dev"]
    assert structeg.load(tmp_path / "best.ckpt").report.primal == best["primal"]


def test_a_scheduler_clipping_and_accumulation(fit, tmp_path):
    def trained(name, *options):
        sgd = "--optimizer", "SGD", "--optimizer.lr", 0.1, "--trainer.max_epochs", 2, "--model.objective", "log"
        fit(tmp_path / name, "sample:train", *sgd, *options)
        return checkpoints.read(checkpoints.last_in(tmp_path / name))

    plain = trained("plain", "--data.batch_size", 32)
    halves = trained("halves", "--data.batch_size", 16, "--trainer.accumulate_grad_batches", 2)
    torch.testing.assert_close(halves["structeg"]["progress"]["weights"], plain["structeg"]["progress"]["weights"])
    clipped = trained("clipped", "--trainer.gradient_clip_val", 0.01)
    assert 0 < clipped["structeg"]["progress"]["weights"].norm() <= 0.1 * 0.01 * clipped["global_step"]
    scheduled = trained("scheduled", "--lr_scheduler", "ExponentialLR", "--lr_scheduler.gamma", 0.5)
    assert scheduled["optimizer_states"][0]["param_groups"][0]["lr"] == 0.1 / 4
    trained("plateau", "--lr_scheduler", "ReduceLROnPlateau", "--lr_scheduler.monitor", "primal")


def test_a_module_and_data_of_ones_own(cli, tmp_path):
    options = "--config", "own_module", "--trainer.default_root_dir", tmp_path
    assert "there is no checkpoint" in cli("validate", *options, status=1).err
    cli("fit", *options, "--trainer.max_epochs", 2)
    first, *_, last = re.findall("pass .*", cli("fit", *options, "--ckpt_path", "last").out)
    assert first.startswith("pass 3: ")
    values = {name: float(value) for name, value in (pair.split("=") for pair in last.partition(": ")[2].split(", "))}
    assert values["gap"] <= 1e-3
    assert values["val_accuracy"] > 0.85
    scores = cli("validate", *options).out
    assert float(scores.partition("val_accuracy")[2].strip(" │").split()[0]) == pytest.approx(
        values["val_accuracy"], 1e-2
    )


def test_a_terminal_gets_a_bar(fit, tmp_path, monkeypatch):
    class Terminal(io.TextIOWrapper):
        def isatty(self):
            return True

    monkeypatch.setattr(io, "TextIOWrapper", Terminal)
    out = fit(tmp_path, "sample:train", *DEV, "--trainer.max_epochs", 2, "--trainer.enable_progress_bar", True).out
    assert all(text in out for text in ("\r", "primal=", "dual=", "gap=", "val_f1="))
