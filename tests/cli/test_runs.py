"""Runs that are stopped, killed, resumed, spread over processes or short of room."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch

import structeg
from scripts import forked, kills
from structeg import InputError
from structeg.models import checkpoints
from tests import toys

SLOW = "--model.tol=1e-9", "--model.checkpoint_seconds=0.2", "--trainer.max_epochs=100000", "--data.batch_size=20"


def weights(folder):
    return json.loads((folder / "model/model.json").read_text())["arrays"]  # The name holds their checksum.


def report(folder):
    return json.loads((folder / "report.json").read_text())


def command(folder, *options):
    return ["fit", "--data.train", "sample:train", "--trainer.default_root_dir", folder, *options]


def as_ranks(folder, count, *options):
    """The processes, started as torchrun would. They log to `log` in the folder."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "TORCHELASTIC_RUN_ID": "test"}
    shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "GROUP_RANK": 0}
    environments = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(count)] if count > 1 else [{}]
    folder.mkdir(exist_ok=True)
    return [
        forked.start(command(folder, *options), folder / "log", {name: str(value) for name, value in own.items()})
        for own in environments
    ]


def under_way(folder, count=1):
    processes = as_ranks(folder, count, *SLOW)
    while not checkpoints.last_in(folder).exists():
        assert all(process.is_alive() for process in processes), (folder / "log").read_text()
        time.sleep(0.05)
    return processes


@pytest.mark.parametrize("options", ["--config tagger", "--config adamw --trainer.max_epochs 4"])
def test_a_run_resumed_in_the_middle_of_a_pass_ends_the_same(options, fit, tmp_path):
    train = toys.write("tagger", tmp_path)
    options = [*options.split(), "--data.batch_size", 8]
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
    (process,) = under_way(tmp_path)
    assert "another fit is running" in fit(tmp_path, "sample:train", status=1).err
    os.kill(process.pid, number)
    assert forked.wait(process) == 128 + number
    assert "--ckpt_path last" in (tmp_path / "log").read_text()
    passes = checkpoints.read(checkpoints.last_in(tmp_path))["structeg"]["progress"]["epoch"] + 2
    for folder in (tmp_path, tmp_path / "whole"):
        fit(folder, "sample:train", *SLOW, "--trainer.max_epochs", passes, "--ckpt_path", "last")
    assert weights(tmp_path) == weights(tmp_path / "whole")


@pytest.mark.slow
def test_kills_at_random_moments(tmp_path):
    assert kills.survive(tmp_path, 3, seed=0) == 3


def test_a_full_disk_and_an_unwritable_folder(fit, runs, tmp_path):
    shutil.copytree(runs("tagger")[0], tmp_path / "run")
    before = weights(tmp_path / "run")
    for options in ([], ["--model.checkpoint_seconds", "0"]):
        log = tmp_path / f"{len(options)}.log"
        status = forked.wait(forked.start(command(tmp_path / "run", *options), log, largest_file=50_000))
        assert (status, "cannot write" in log.read_text(), "Traceback" in log.read_text()) == (1, True, False)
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
        ({"structeg": {"format_version": 99}}, "upgrade structeg"),
        ({"extra": trap}, "not a checkpoint"),
    ):
        torch.save(checkpoint | change, path)
        with pytest.raises(InputError, match=message):
            checkpoints.read(path)
    assert not (tmp_path / "sprung").exists()
    arrays, header = run / "model" / weights(run), run / "model/model.json"
    for file, contents, message in [
        (arrays, arrays.read_bytes()[:-9], "truncated"),
        (header, header.read_bytes().replace(b'"format_version": ', b'"format_version": 9'), "upgrade structeg"),
        (header, header.read_bytes()[:50], "damaged"),
    ]:
        file.write_bytes(contents)
        with pytest.raises(InputError, match=message):
            structeg.load(run / "model")


def test_two_processes_reach_the_optimum_with_half_the_duals_each(fit, data, tmp_path):
    (tmp_path / "train.txt").write_text("\n\n".join((data / "conll2003/train.txt").read_text().split("\n\n")[:601]))
    options = "--config", "crf", "--data.train", str(tmp_path / "train.txt"), "--data.batch_size", "100"
    fit(tmp_path / "one", "", *options)
    two = *options, "--trainer.devices", "2", "--trainer.strategy", "ddp", "--ckpt_path", "last"
    for more in (["--trainer.max_steps", "7"], []):
        assert list(map(forked.wait, as_ranks(tmp_path / "two", 2, *two, *more))) == [0, 0]
    assert report(tmp_path / "two")["converged"]
    assert report(tmp_path / "two")["primal"] == pytest.approx(report(tmp_path / "one")["primal"], rel=1e-4)
    assert report(tmp_path / "two")["passes"] <= 2 * report(tmp_path / "one")["passes"]
    one, shares = (
        [
            len(s["duals"]["theta"])
            for s in checkpoints.read(checkpoints.last_in(tmp_path / n))["optimizer_states"][0]["ranks"].values()
        ]
        for n in ("one", "two")
    )
    assert shares == pytest.approx([one[0] / 2] * 2, rel=0.1)


def test_a_run_resumes_on_any_number_of_processes(fit, tmp_path):
    options = "--config", "crf", "--data.batch_size", "16", "--ckpt_path", "last"
    fit(tmp_path / "whole", "sample:train", *options)
    duals = []
    for count, steps in [(2, 17), (3, 26), (1, -1)]:
        more = "--trainer.devices", str(count), "--trainer.max_steps", str(steps)
        assert set(map(forked.wait, as_ranks(tmp_path / "moved", count, *options, *more))) == {0}
        assert len(checkpoints.share_files(checkpoints.last_in(tmp_path / "moved"))) == count * (count > 1)
        duals.append(report(tmp_path / "moved")["dual"])
    assert duals == sorted(duals)
    assert "duals alone" not in (tmp_path / "moved/log").read_text()
    assert report(tmp_path / "moved")["converged"]
    assert report(tmp_path / "moved")["primal"] == pytest.approx(report(tmp_path / "whole")["primal"], rel=1e-4)


def test_the_ranks_files_stay_with_their_checkpoint(fit, cli, tmp_path):
    options = "--config", "crf", "--trainer.max_epochs", "2"
    for _ in range(2):
        assert set(map(forked.wait, as_ranks(tmp_path, 2, *options, "--trainer.devices", "2"))) == {0}
        assert (tmp_path / "log").read_text().count("is kept in") == (tmp_path / "previous").exists()
    fit(tmp_path / "again", "sample:train", "--config", "crf", "--model.init_from", tmp_path / "previous")
    checkpoint = checkpoints.last_in(tmp_path)
    checkpoints.share_files(checkpoint)[1].unlink()
    cli("evaluate", checkpoint, "sample:test")
    assert "rank1.pt is missing" in fit(tmp_path, "sample:train", *options, "--ckpt_path", "last", status=1).err


@pytest.mark.slow
def test_two_nodes_under_torchrun(fit, tmp_path):
    fit(tmp_path / "one", "sample:train", "--config", "crf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        launch = f"torch.distributed.run --nnodes 2 --master_addr 127.0.0.1 --master_port {free.getsockname()[1]}"
    own = "-m", "structeg", *command(tmp_path / "two", "--config", "crf", "--trainer.num_nodes", "2")
    nodes = [subprocess.Popen([sys.executable, "-m", *launch.split(), "--node_rank", n, *own]) for n in "01"]
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert len(checkpoints.read(checkpoints.last_in(tmp_path / "two"))["optimizer_states"][0]["ranks"]) == 2
    assert report(tmp_path / "two")["primal"] == pytest.approx(report(tmp_path / "one")["primal"], rel=1e-4)


@pytest.mark.parametrize(("victim", "number"), [(1, signal.SIGTERM), (0, signal.SIGKILL), (1, signal.SIGKILL)])
def test_when_one_rank_ends_the_other_does(victim, number, tmp_path):
    ranks = under_way(tmp_path, 2)
    os.kill(ranks[victim].pid, number)
    assert 0 not in list(map(forked.wait, ranks))
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert len(checkpoints.read(checkpoints.last_in(tmp_path))["optimizer_states"][0]["ranks"]) == 2


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_second_fit_keeps_the_first_and_says_so(fit, runs, tmp_path):
    shutil.copytree(runs("tagger")[0], tmp_path, dirs_exist_ok=True)
    assert f"is kept in {tmp_path / 'previous'}" in fit(tmp_path, "sample:train").err
    assert weights(tmp_path / "previous") == weights(runs("tagger")[0]) != weights(tmp_path)
    assert (tmp_path / "previous/config.yaml").read_text() == (runs("tagger")[0] / "config.yaml").read_text()


@pytest.mark.parametrize("options", [[], ["--data.val", "sample:dev"], ["--model.checkpoint_seconds", 0]], ids=str)
def test_a_fast_dev_run_saves_nothing(options, fit, runs, tmp_path):
    shutil.copytree(runs("tagger")[0], tmp_path / "run")
    before = contents(tmp_path)
    for folder in ("run", "new"):
        assert "saves nothing" in fit(tmp_path / folder, "sample:train", "--trainer.fast_dev_run", True, *options).err
    assert contents(tmp_path) == before


def test_ctrl_c_while_the_data_is_read(fit, tmp_path, monkeypatch):
    def interrupt(_):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores the signal.
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("structeg.models.reading.locate", interrupt)
    assert fit(tmp_path, "sample:train", status=130).err.splitlines()[-1] == "structeg: error: interrupted"
