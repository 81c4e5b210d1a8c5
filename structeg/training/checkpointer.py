"""Saves a run: now and then, on a signal, and at its end."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from structeg.io.state import Json, ModelState
from structeg.models import checkpoints
from structeg.optim.problem.weights import without_copies
from structeg.report import Report
from structeg.training import slurm
from structeg.training.calibration import calibrate
from structeg.training.folder import RunFolder
from structeg.training.resume import checkpoint_of
from structeg.training.runs.base import Run

_LOG = logging.getLogger("structeg")


class Checkpointer:
    """Every process has one, and the first writes all but the others' duals. Without a folder it only notices signals.

    `write` saves a checkpoint to a path, for a caller that has more to put into it than `checkpoint` does.
    """

    def __init__(self, run: Run, folder: RunFolder | None, write: Callable[[Path], None] | None = None) -> None:
        self.run = run
        self.folder = folder
        self.final_state: ModelState | None = None  # the finished model's
        self.signal = 0
        self._is_requeued = False
        self._write = write or (lambda path: checkpoints.write(path, self.checkpoint(), run.ranks))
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
        """Save if it is time. Returns SIGINT or SIGTERM if any process has had one. Other signals ask for a requeue."""
        due = time.monotonic() - self._saved_at >= self.run.options.checkpoint_seconds
        received = self.signal
        flags = received == signal.SIGINT, received == signal.SIGTERM, received != 0, due
        interrupted, terminated, signalled, overdue = self.run.ranks.totals(*flags)
        requeues = signalled > interrupted + terminated
        self._is_requeued |= requeues
        if requeues and self.signal == received:
            self.signal = 0
        if signalled or overdue:
            self.save_checkpoint()
        if requeues and self.run.ranks.rank == 0:
            slurm.requeue()
        return signal.SIGINT if interrupted else signal.SIGTERM if terminated else 0

    def checkpoint(self) -> Json:
        job = None if self.folder is None else slurm.job(self.folder.config, self._is_requeued)
        return checkpoint_of(self.run, self.final_state, job)

    def save_checkpoint(self) -> None:
        if self.folder is not None:
            with self.folder.saving_checkpoint() if self.run.ranks.rank == 0 else nullcontext(), without_copies():
                self._write(checkpoints.last_in(self.folder.root))
        self._saved_at = time.monotonic()

    def finish(self) -> Report | None:
        """The model is saved before it is calibrated, so that nothing after training can cost the result."""
        run = self.run
        report = run.finish()
        self.final_state = run.model.state()
        self._save_model(self.final_state, report)
        try:
            if calibrate(run):
                self.final_state.settings.update(run.model.calibration_settings())
                self._save_model(self.final_state, report)
        finally:
            self.save_checkpoint()
        return report

    def _save_model(self, state: ModelState, report: Report | None) -> None:
        if self.folder is not None and self.run.ranks.rank == 0:
            self.folder.save_model(state, {"metric": self.run.model.metric, "passes": self.run.history}, report)
