"""What `fit` shows while it trains: a bar on a terminal, and elsewhere a line for each pass. These are mixins."""

import sys
from types import ModuleType
from typing import TYPE_CHECKING

from structeg.cli.packages import with_base
from structeg.training.messages import formatted, pass_line

if TYPE_CHECKING:
    from pytorch_lightning import Callback, LightningModule, Trainer
    from pytorch_lightning.callbacks import ProgressBar, TQDMProgressBar
else:
    ProgressBar = TQDMProgressBar = object


class _Bar(TQDMProgressBar):
    def get_metrics(self, trainer: "Trainer", pl_module: "LightningModule") -> dict[str, str]:  # type: ignore[override]
        return formatted(trainer.progress_bar_metrics)


class _Lines(ProgressBar):
    enabled = True

    def disable(self) -> None:
        self.enabled = False

    def enable(self) -> None:
        self.enabled = True

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        metrics = trainer.progress_bar_metrics
        if self.enabled:
            print(pass_line(trainer.current_epoch + 1, metrics), flush=True)


def with_progress(package: ModuleType, callbacks: list["Callback"]) -> list["Callback"]:
    """Unless the user has chosen a progress bar."""
    if any(isinstance(callback, package.callbacks.ProgressBar) for callback in callbacks):
        return callbacks
    if sys.stdout.isatty():
        return [*callbacks, with_base(_Bar, package.callbacks.TQDMProgressBar)()]
    return [*callbacks, with_base(_Lines, package.callbacks.ProgressBar)()]
