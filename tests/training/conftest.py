import functools
import signal

import pytest

import structeg
from structeg.training.run import Run
from structeg.training.start import _HELPER


@pytest.fixture(scope="session")
def train():
    return functools.partial(structeg.fit, enable_progress_bar=False)


@pytest.fixture
def interrupt_at(monkeypatch):
    """Presses Ctrl-C during each of these steps of a run."""
    steps = set()

    def step(run, ids, step=Run.step):
        if run.steps + 1 in steps and run.options is not _HELPER:
            signal.raise_signal(signal.SIGINT)
        step(run, ids)

    monkeypatch.setattr(Run, "step", step)
    return steps.update
