"""Saves a run: now and then, on a signal, and at its end."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from structeg.io.state import ModelState
from structeg.models import checkpoints
from structeg.optim.weights import without_copies
from structeg.report import Report
from structeg.training.folder import RunFolder
from structeg.training.resume import checkpoint_of
from structeg.training.run import Run

_LOG = logging.getLogger("structeg")


class Checkpointer:
    """Every process has one, and the first writes all but the others' duals. Without a folder it only notices signals.

    `write` saves a checkpoint to a path, for a caller that has more to put into it than `checkpoint_of` does.
    """

    def __init__(self, run: Run, folder: RunFolder | None, write: Callable[[Path], None] | None = None) -> None:
        self.run = run
        self.folder = folder
        self.final_state: ModelState | None = None  # the finished model's
        self.signal = 0
        self._write = write or (lambda path: checkpoints.write(path, checkpoint_of(run, self.final_state), run.ranks))
        self._saved_at = time.monotonic()

    @contextmanager
    def catching(self, *numbers: signal.Signals) -> Iterator[None]:
        """A signal only sets a flag, since in the middle of a step the duals disagree with the weights."""
        if threading.current_thread() is not threading.main_thread():
            numbers = ()
        before = {
            number: signal.signal(number, lambda number, _: setattr(self, "signal", number)) for number in numbers
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def after_step(self) -> int:
        """Save if it is time. Returns the signal that any process has had, or 0."""
        due = time.monotonic() - self._saved_at >= self.run.options.checkpoint_seconds
        flags = self.signal == signal.SIGINT, self.signal == signal.SIGTERM, due
        interrupted, terminated, overdue = self.run.ranks.totals(*flags)
        if interrupted or terminated or overdue:
            self.save_checkpoint()
        return signal.SIGINT if interrupted else signal.SIGTERM if terminated else 0

    def save_checkpoint(self) -> None:
        if self.folder is not None:
            with self.folder.saving_checkpoint() if self.run.ranks.rank == 0 else nullcontext(), without_copies():
                self._write(checkpoints.last_in(self.folder.root))
        self._saved_at = time.monotonic()

    def finish(self) -> Report | None:
        """The model is saved before it is calibrated, so that nothing after training can cost the result."""
        run = self.run
        folder = self.folder if run.ranks.rank == 0 else None
        report = run.finish()
        self.final_state = run.model.state()
        if folder is not None:
            folder.save_model(self.final_state)
            folder.save_results({"metric": run.model.metric, "passes": run.history}, report)
        try:
            if run.calibrate():
                self.final_state.settings.update(run.model.calibration_settings())
                if folder is not None:
                    folder.save_model(self.final_state)
        finally:
            self.save_checkpoint()
        return report
