"""Gives the run of a user's own network the folder that a built-in model's run has."""

import logging
import time
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, cast

import torch
from jsonargparse import Namespace

from structeg.cli.base import with_base
from structeg.errors import InputError
from structeg.io import files
from structeg.io.files import PathLike
from structeg.io.state import Json
from structeg.lightning.trainer_state import is_sharded, main_score, trainer_seed
from structeg.models import checkpoints
from structeg.training.folder import RunFolder

if TYPE_CHECKING:
    from pytorch_lightning import Callback, LightningModule, Trainer

    from structeg.lightning.scoring import ScoringModule
else:
    Callback = object


def best_in(root: PathLike) -> Path:
    """Return the path of the checkpoint that has the weights of a run's `model`, if those are not its last."""
    return checkpoints.last_in(root).with_name("best-weights.ckpt")


class RunSaver(Callback):
    """After each epoch, this saves the checkpoint, the history, and the model if it is the best so far.

    The best has the highest dev score. Without dev data, or where EG alone trains, it is the latest.
    """

    def __init__(self, folder: RunFolder, writes_checkpoints: bool) -> None:
        self.folder = folder
        self.writes_checkpoints = writes_checkpoints
        self.history: list[Json] = []
        self.best: Json | None = None  # the row of the saved model

    @property
    def state_key(self) -> str:
        return "structeg"

    def state_dict(self) -> Json:
        return {"history": self.history, "best": self.best}

    def load_state_dict(self, state_dict: Json) -> None:
        self.history = state_dict["history"]
        self.best = state_dict["best"] if self.folder.continues() else None  # Another run's model is not here.

    def on_load_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: Json) -> None:
        """Let a new patience hold, and refuse other settings of the optimizer. Lightning would ignore both."""
        states = checkpoint["callbacks"]
        for callback in trainer.early_stopping_callbacks:
            states.get(callback.state_key, {})["patience"] = callback.patience
        for name in ("optimizer", "lr_scheduler"):
            before, now = checkpoint.get("hyper_parameters", {}).get(name), pl_module.hparams.get(name)
            if self.state_key in states and _differ(before, now):
                raise InputError(f"the checkpoint has another {name}, or other arguments for it; a resume keeps those")

    def on_train_batch_start(self, trainer: "Trainer", pl_module: object, batch: object, batch_idx: int) -> None:
        """Seed each epoch, so that a resumed run repeats an unbroken one's dropout."""
        if batch_idx == 0:
            torch.manual_seed(hash((trainer_seed(), trainer.current_epoch, trainer.global_rank)) % 2**63)

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt) and self.folder.has_saved:
            self.on_fit_end(trainer, pl_module)
            logging.getLogger("structeg").info("--ckpt_path last goes on after epoch %d", self.history[-1]["passes"])

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._began = time.monotonic() - (self.history[-1]["seconds"] if self.history else 0.0)

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        module = cast("ScoringModule", pl_module)
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}
        metric = main_score(metrics)
        row = {
            "passes": trainer.current_epoch + 1,
            "seconds": time.monotonic() - self._began,
            "dev": metrics.get(metric),
        }
        row |= {"primal": metrics.get("primal", metrics.get("train_loss")), "dual": metrics.get("dual", 0.0)}
        self.history.append(row | {"gap": metrics.get("gap", 1.0)})
        self._metric = metric.removeprefix("val_")
        goes_by_dev = bool(metric) and module._has_gradient_steps
        if not goes_by_dev or self.best is None or metrics[metric] >= (self.best["dev"] or 0.0):
            self.best = self.history[-1]
            self._save_model(trainer, module, goes_by_dev)
        elif trainer.is_global_zero:
            self.folder.save_history(self._whole_history())
        if self.writes_checkpoints:
            with self.folder.saving_checkpoint() if trainer.is_global_zero else nullcontext():
                _save_checkpoint(trainer, checkpoints.last_in(self.folder.root), weights_only=False)

    def on_fit_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self.best is not None and trainer.is_global_zero:
            score = "" if self.best["dev"] is None else f", with a dev score of {self.best['dev']:.4f}"
            message = "the model of epoch %d is in %s%s"
            logging.getLogger("structeg").info(message, self.best["passes"], self.folder.files.model, score)

    def _save_model(self, trainer: "Trainer", module: "ScoringModule", goes_by_dev: bool) -> None:
        """Save the model. All processes call it, since sharded weights must be gathered."""
        gathered = trainer.strategy.lightning_module_state_dict() if is_sharded(trainer) else None
        module._calibrate()
        if trainer.is_global_zero:
            self.folder.save_model(module._as_model(gathered).state(), self._whole_history(), module.report)
            best_in(self.folder.root).unlink(missing_ok=True)
        if goes_by_dev and self.writes_checkpoints:
            _save_checkpoint(trainer, best_in(self.folder.root), weights_only=True)

    def _whole_history(self) -> Json:
        return {"metric": self._metric, "passes": self.history}


def saver_for(package: ModuleType, trainer: Namespace, config: str, ckpt_path: str | None) -> RunSaver:
    """Make the saver for a trainer with these options. It takes the place of Lightning's default checkpoints."""
    folder = RunFolder(trainer.default_root_dir or ".", config, None if ckpt_path is None else Path(ckpt_path))
    writes = trainer.enable_checkpointing is not False
    return with_base(RunSaver, package.callbacks.Checkpoint if writes else package.Callback)(folder, writes)


def _save_checkpoint(trainer: "Trainer", path: Path, weights_only: bool) -> None:
    """Have the trainer write a checkpoint so that one is always whole. All processes call it, and the first writes."""
    if not trainer.is_global_zero:
        trainer.save_checkpoint(path, weights_only=weights_only)
        return
    with files.replacing(path, checkpoints.CHECKPOINTS) as file:
        trainer.save_checkpoint(file.name, weights_only=weights_only)


def _differ(before: object, now: object) -> bool:
    """Tell whether two configs differ. An argument that only one has came with another version of its library."""
    if isinstance(before, dict) and isinstance(now, dict):
        return any(_differ(before[name], now[name]) for name in before.keys() & now.keys())
    return before != now
