"""Runs that are stopped, killed, resumed, spread over processes or short of room."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import structeg
from scripts import kills
from structeg import InputError
from structeg.models import checkpoints
from tests import toys

SLOW = (
    "--model.tol",
    "1e-9",
    "--model.checkpoint_seconds",
    "0.2",
    "--trainer.max_epochs",
    "100000",
    "--data.batch_size",
    "20",
)


def weights(folder):
    return json.loads((folder / "model/model.json").read_text())["arrays"]  # The name holds their checksum.


def report(folder):
    return json.loads((folder / "report.json").read_text())


def command(folder, *options):
    return [
        sys.executable,
        "-m",
        "structeg",
        "fit",
        "--data.train",
        "sample:train",
        "--trainer.default_root_dir",
        folder,
        *options,
    ]


def under_way(folder, *options):
    process = subprocess.Popen(
        command(folder, *SLOW, *options), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    while not checkpoints.last_in(folder).exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    return process


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, f"--config {kind}") for kind in toys.CORPORA),
        ("tagger", "--model.route general"),
        ("tagger", "--model.C [0.001,0.1] --data.val DEV"),
        ("tagger", "--config adamw --trainer.max_epochs 4"),
        ("tagger", "--model.encoder ENCODER --model.finetune_epochs 2 --model.tol 0.3"),
    ],
)
def test_a_run_resumed_in_the_middle_of_a_pass_ends_the_same(kind, options, fit, encoder, tmp_path):
    train = toys.write(kind, tmp_path)
    options = [*options.replace("DEV", train).replace("ENCODER", encoder).split(), "--data.batch_size", 8]
    fit(tmp_path / "whole", train, *options)
    steps = torch.load(checkpoints.last_in(tmp_path / "whole"))["global_step"]
    for stop in (max(steps // 3, 4) | 1, steps // 3 * 2 | 1, -1):  # A pass has four steps.
        fit(tmp_path / "broken", train, *options, "--trainer.max_steps", stop, "--ckpt_path", "last")
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")
    fit(tmp_path / "broken", train, *options, "--ckpt_path", "last")
    assert report(tmp_path / "broken") | {"seconds": 0} == report(tmp_path / "whole") | {"seconds": 0}


def test_changed_data_or_settings_are_refused(fit, runs, tmp_path):
    folder, train, _ = runs("tagger")
    shutil.copytree(folder / "checkpoints", tmp_path / "checkpoints")
    assert (
        "--model.init_from"
        in fit(tmp_path, toys.write("tagger", tmp_path, seed=2), "--ckpt_path", "last", status=1).err
    )
    assert "was saved with C [0.1]" in fit(tmp_path, train, "--model.C", 1, "--ckpt_path", "last", status=1).err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_says_how_to_resume(number, fit, tmp_path):
    process = under_way(tmp_path)
    process.send_signal(number)
    assert "--ckpt_path last" in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number
    passes = checkpoints.read(checkpoints.last_in(tmp_path))["structeg"]["progress"]["epoch"] + 2
    for folder in (tmp_path, tmp_path / "whole"):
        fit(folder, "sample:train", *SLOW, "--trainer.max_epochs", passes, "--ckpt_path", "last")
    assert weights(tmp_path) == weights(tmp_path / "whole")


def test_kills_at_random_moments(tmp_path):
    assert kills.survive(tmp_path, 3, seed=0) == 3


def test_a_full_disk_and_an_unwritable_folder(fit, runs, tmp_path):
    shutil.copytree(runs("tagger")[0], tmp_path / "run")
    before = weights(tmp_path / "run")
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # noqa: E731
    for options in ([], ["--model.checkpoint_seconds", "0"]):
        done = subprocess.run(command(tmp_path / "run", *options), preexec_fn=limit, capture_output=True, text=True)
        assert (done.returncode, "cannot write" in done.stderr, "Traceback" in done.stderr) == (1, True, False)
    assert weights(tmp_path / "run") == before
    assert structeg.load(tmp_path / "run/model").predict([["Ada"]]) == [["B-PER"]]
    assert checkpoints.read(checkpoints.last_in(tmp_path / "run"))["global_step"] > 0
    assert not list(tmp_path.rglob("*.partial"))
    assert "Not a directory" in fit(tmp_path / "run/report.json/run", "sample:train", status=1).err


def test_duals_past_the_limit_are_refused_with_their_size(fit, tmp_path, monkeypatch):
    monkeypatch.setattr("structeg.limits.memory", lambda: 10**6)
    assert "the duals need" in fit(tmp_path, "sample:train", status=1).err
    (tmp_path / "many.txt").write_text("".join(f"a L{n}\n\n" for n in range(1001)))
    assert "the limit is 1,000" in fit(tmp_path, tmp_path / "many.txt", status=1).err


class Trap:
    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_damaged_newer_and_hostile_files(runs, tmp_path):
    shutil.copytree(runs("tagger")[0], run := tmp_path / "run")
    path, trap = checkpoints.last_in(run), Trap()
    checkpoint, trap.path = torch.load(path), str(tmp_path / "sprung")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="truncated"):
        checkpoints.read(path)
    for change, message in (
        ({"structeg": {"format_version": 3}}, "upgrade structeg"),
        ({"extra": trap}, "not a checkpoint"),
    ):
        torch.save(checkpoint | change, path)
        with pytest.raises(InputError, match=message):
            checkpoints.read(path)
    assert not (tmp_path / "sprung").exists()
    arrays, header = run / "model" / weights(run), run / "model/model.json"
    for file, contents, message in [
        (arrays, arrays.read_bytes()[:-9], "truncated"),
        (header, header.read_bytes().replace(b'"format_version": 1', b'"format_version": 2'), "upgrade structeg"),
        (header, header.read_bytes()[:50], "damaged"),
    ]:
        file.write_bytes(contents)
        with pytest.raises(InputError, match=message):
            structeg.load(run / "model")


def test_two_processes_reach_the_optimum_with_half_the_duals_each(fit, data, tmp_path):
    (tmp_path / "train.txt").write_text("\n\n".join((data / "conll2003/train.txt").read_text().split("\n\n")[:601]))
    options = "--config", "crf", "--data.train", str(tmp_path / "train.txt"), "--data.batch_size", "100"
    fit(tmp_path / "one", "", *options)
    two = [
        *command(tmp_path / "two", *options, "--trainer.devices", "2", "--trainer.strategy", "ddp"),
        "--ckpt_path",
        "last",
    ]
    for more in (["--trainer.max_steps", "7"], []):
        subprocess.run([*two, *more], check=True, stdout=subprocess.DEVNULL, timeout=200)
    assert report(tmp_path / "two")["converged"]
    assert report(tmp_path / "two")["primal"] == pytest.approx(report(tmp_path / "one")["primal"], rel=1e-4)
    assert report(tmp_path / "two")["passes"] <= 2 * report(tmp_path / "one")["passes"]
    one, shares = (
        [
            len(s["duals"]["theta"])
            for s in torch.load(checkpoints.last_in(tmp_path / n))["optimizer_states"][0]["ranks"].values()
        ]
        for n in ("one", "two")
    )
    assert shares == pytest.approx([one[0] / 2] * 2, rel=0.1)
    assert "a process count of 2" in fit(tmp_path / "two", "", *options, "--ckpt_path", "last", status=1).err


@pytest.mark.parametrize(("victim", "number"), [(1, signal.SIGTERM), (0, signal.SIGKILL), (1, signal.SIGKILL)])
def test_when_one_rank_ends_the_other_does(victim, number, tmp_path):
    process = under_way(tmp_path, "--trainer.devices", "2")
    ranks = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
    ranks[victim].send_signal(number)
    log = process.communicate(timeout=60)[1]  # The pipe closes when both have ended.
    assert process.returncode != 0
    assert "Traceback" not in log
    assert len(checkpoints.read(checkpoints.last_in(tmp_path))["optimizer_states"][0]["ranks"]) == 2
