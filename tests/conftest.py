import functools
import io
import logging
import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import structeg
from structeg.structures.common import deferred
from tests import toys

os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
if find_spec("hypothesis"):  # The GPU check runs without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")

if find_spec("triton") and not torch.cuda.is_available():
    from tests import interpreter

    interpreter.quicken()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if not (config.getoption("--all") or torch.cuda.is_available()):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    deferred._PENDING.clear()


@pytest.fixture(scope="session")
def data():
    if "STRUCTEG_DATA" not in os.environ:
        pytest.skip("STRUCTEG_DATA is not set")
    return Path(os.environ["STRUCTEG_DATA"]).resolve()


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return toys.encoder(tmp_path_factory.mktemp("encoder"))


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def cli():
    """Runs the command in this process, and checks its status. A failure must end in one line."""
    from structeg.cli import main

    def run(*arguments, status=0):
        out, err, log = io.TextIOWrapper(io.BytesIO()), io.StringIO(), logging.getLogger("structeg")
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (("argv", ["structeg", *map(str, arguments)]), ("stdout", out), ("stderr", err)):
                patch.setattr(sys, name, value)
            for name in ("handlers", "propagate", "level"):
                patch.setattr(log, name, getattr(log, name))
            try:
                code = main() or 0
            except SystemExit as stop:
                code = stop.code
            finally:
                for number, handler in handlers.items():
                    signal.signal(number, handler)
        out.flush()
        outcome = Outcome(code, out.buffer.getvalue().decode(), err.getvalue())
        assert outcome.status in (status if isinstance(status, tuple) else (status,)), outcome.err
        assert outcome.status != 1 or outcome.err.splitlines()[-1].startswith("structeg: error: ")
        return outcome

    return run


@pytest.fixture(scope="session")
def fit(cli):
    def run(folder, train, *options, status=0):
        quiet = "--trainer.enable_progress_bar", "false"
        return cli("fit", "--data.train", train, "--trainer.default_root_dir", folder, *quiet, *options, status=status)

    return run


@pytest.fixture(scope="session")
def runs(fit, tmp_path_factory):
    """The folder of a finished run of each kind, with its train and dev files."""
    done = {}

    def run(kind):
        if kind not in done:
            folder = tmp_path_factory.mktemp(kind)
            train, dev = toys.write(kind, folder), toys.write(kind, folder, "dev", 10, seed=1)
            fit(folder, train, "--data.val", dev, "--config", kind)
            done[kind] = folder, train, dev
        return done[kind]

    return run


@pytest.fixture(scope="session")
def train():
    return functools.partial(structeg.fit, enable_progress_bar=False)


@pytest.fixture
def interrupt_at(monkeypatch):
    """Presses Ctrl-C during each of these steps of a run."""
    from structeg.training.build import _HELPER
    from structeg.training.run import Run

    steps = set()

    def step(run, ids, step=Run.step):
        if run.steps + 1 in steps and run.options is not _HELPER:
            signal.raise_signal(signal.SIGINT)
        step(run, ids)

    monkeypatch.setattr(Run, "step", step)
    return steps.update
