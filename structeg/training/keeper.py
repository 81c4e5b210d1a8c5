"""Keeps a run safe: checkpoints, signals, and the files that it leaves."""

import json
import logging
import signal
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import TQDMProgressBar

from structeg import files
from structeg.errors import InputError, Stopped
from structeg.models import storage
from structeg.optim.certificate import Report
from structeg.optim.weights import lending
from structeg.training.checkpoints import last_in

_LOG = logging.getLogger("structeg")


class Keeper(Callback):
    """A signal only sets a flag, which all processes read together when a step has ended."""

    def __init__(self, config: str) -> None:
        self.config, self.signal = config, 0

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.is_global_zero:  # An unwritable folder is found before the work, not after.
            files.write(Path(trainer.default_root_dir, "config.yaml"), self.config)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.saved_at = time.monotonic()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, frame: setattr(self, "signal", number))
        self.signal = self.signal or signal.SIGTERM * trainer.received_sigterm

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        due = time.monotonic() - self.saved_at >= module.options.checkpoint_seconds
        interrupted, terminated, overdue = module.course.ranks.totals(
            self.signal == signal.SIGINT, self.signal == signal.SIGTERM, due
        )
        if interrupted or terminated or overdue:
            self._save(trainer, module)
        if interrupted or terminated:
            trainer.strategy.barrier()
            if isinstance(bar := trainer.progress_bar_callback, TQDMProgressBar):
                bar.train_progress_bar.close()
            raise Stopped(
                f"stopped, and saved {last_in(trainer.default_root_dir)}; to resume, "
                "run the same command with --ckpt_path last",
                signal.SIGINT if interrupted else signal.SIGTERM,
            )

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        course, run = module.course, Path(trainer.default_root_dir)
        if not (course.history or course.done):
            if module.cursor:
                self._save(trainer, module)
            raise InputError("the trainer's limits ended the run before its first pass, so no model is saved")
        report = course.finish()
        module.final_state = module.model.state()
        if trainer.is_global_zero:
            storage.write(run / "model", module.final_state)
            files.write(
                run / "history.json", json.dumps({"metric": module.model.metric, "passes": course.history}) + "\n"
            )
            if report is None:
                (run / "report.json").unlink(missing_ok=True)
            else:
                files.write(run / "report.json", json.dumps(asdict(report), indent=2) + "\n")
            _summarise(module, report, run)
        self._save(trainer, module)

    def _save(self, trainer: Trainer, module: Any) -> None:
        with lending():
            trainer.save_checkpoint(last_in(trainer.default_root_dir), weights_only=False)
        self.saved_at = time.monotonic()


def _summarise(module: Any, report: Report | None, run: Path) -> None:
    course, options = module.course, module.options
    if len(options.path) > 1:
        for row in {row["C"]: row for row in course.history}.values():
            mark = " (kept)" if row["C"] == course.chosen_C() else ""
            _LOG.info("C = %g: dev %s %.4f%s", row["C"], module.model.metric, row["dev"], mark)
    if report is not None and module.optimizer is not None:
        _LOG.info(
            "primal %.8g after %d epochs; a gradient optimizer gives no certificate", report.primal, report.passes
        )
    elif report is not None:
        scope = " (it covers the head, given the encoder)" if options.finetune_epochs else ""
        bounds = f"gap {report.gap:.3g}{scope}, primal {report.primal:.8g}, dual {report.dual:.8g}"
        if course.done:
            _LOG.info("converged after %d passes and %.1f s: %s", report.passes, report.seconds, bounds)
        else:
            message = (
                "out of passes after %d, not converged to tol %g: %s; "
                "go on with --ckpt_path last and a higher --trainer.max_epochs"
            )
            _LOG.warning(message, course.history[-1]["passes"], options.tolerance, bounds)
    _LOG.info("saved %s", run / "model")
