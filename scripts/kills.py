"""Kills `structeg fit` at random moments, and checks that nothing is lost. Usage: python -m scripts.kills [COUNT]"""

import json
import random
import sys
import tempfile
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

import structeg
from scripts import forked
from structeg.models import checkpoints


def _start(folder: Path, passes: int) -> BaseProcess:
    """A checkpoint after every step, so that most kills land in the middle of a write."""
    options = {"data.train": "sample:train", "data.batch_size": 50, "model.tol": 1e-12, "model.checkpoint_seconds": 0}
    options |= {"trainer.default_root_dir": folder, "trainer.max_epochs": passes, "ckpt_path": "last"}
    return forked.start(["fit", *(f"--{name}={value}" for name, value in options.items())], folder.with_suffix(".log"))


def _passes(folder: Path) -> int:
    return checkpoints.read(checkpoints.last_in(folder))["structeg"]["progress"]["epoch"]


def survive(folder: Path, count: int, seed: int) -> int:
    """Raises if a model or a checkpoint does not open, or the weights end differently. Returns the kills made."""
    broken, whole, chance, kills = folder / "broken", folder / "whole", random.Random(seed), 0
    assert forked.wait(_start(broken, 1)) == 0
    while kills < count:
        written = (broken / "config.yaml").stat().st_mtime_ns
        process = _start(broken, _passes(broken) + 2)  # A run this short is also killed while it saves the model.
        while (broken / "config.yaml").stat().st_mtime_ns == written:
            assert process.is_alive(), "a resumed run failed"
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 0.6))
        process.kill()
        kills += forked.wait(process) < 0
        assert structeg.load(broken / "model").predict([["the"]]) == [["O"]]
    passes = _passes(broken) + 1
    assert [forked.wait(_start(run, passes)) for run in (broken, whole)] == [0, 0]
    a, b = (json.loads((run / "model/model.json").read_text()) for run in (broken, whole))
    assert a == b, "the weights or the certificate differ from an unbroken run's"
    return kills


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        made = survive(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 50, random.randrange(2**32))
    print(f"{made} kills: every model and checkpoint opened, and the weights equal an unbroken run's")
