"""A `Run` under Lightning's trainer. These are mixins, which `base.with_base` gives a base from either package."""

import functools
import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from structeg.arrays import Array
from structeg.errors import InputError, Stopped
from structeg.io.files import PathLike, check_local
from structeg.io.state import Json
from structeg.lightning.trainer_state import SolverSlot, count_step, set_progress, why_stopped
from structeg.models import checkpoints
from structeg.models.base import Model
from structeg.models.evaluation import Evaluation
from structeg.models.labelling import Details, label
from structeg.models.options import ModelOptions
from structeg.models.predictor import open_model
from structeg.models.reading import DataOptions
from structeg.models.registry import restore
from structeg.training.checkpointer import Checkpointer, resume
from structeg.training.messages import summarise
from structeg.training.start import Setup

if TYPE_CHECKING:
    from pytorch_lightning import LightningDataModule, LightningModule
    from pytorch_lightning.plugins.io import CheckpointIO
else:
    LightningDataModule = LightningModule = CheckpointIO = object

_LOG = logging.getLogger("structeg")


class Files(LightningDataModule):
    """The data: files, folders, or corpora such as wnut17:train."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__()
        self.options = DataOptions(**kwargs)

    def source(self, split: str) -> str:
        if (source := getattr(self.options, split)) is None:
            raise InputError(f"this command needs --data.{split} FILE")
        return source

    def train_dataloader(self) -> "_Plan":
        """Give the run's next batches. The trainer asks anew each epoch, since they follow the duals."""
        assert self.trainer is not None
        return _Plan(cast(Learner, self.trainer.lightning_module).run.plan())

    def val_dataloader(self) -> range:
        """Give a single step, which scores the whole file, since F1 does not add up over batches."""
        return range(1)

    test_dataloader = predict_dataloader = val_dataloader


class Learner(LightningModule):
    """Trains a tagger, a parser or a classifier."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__()
        self.options = ModelOptions(**kwargs)
        self.automatic_optimization = False
        # The command sets these before `fit`.
        self.fit_setup: Setup
        self.requeue_signal: signal.Signals | None = None
        self.cleanup = ExitStack()
        self._model: Model | None = None

    @property
    def files(self) -> Files:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    # `fit`.

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        trainer = self.trainer
        group = torch.distributed.group.WORLD if trainer.world_size > 1 else None
        train, val = self.files.source("train"), self.files.options.val
        self.run = self.fit_setup.start(train, val, trainer.strategy.root_device, group)
        self.folder = self.fit_setup.folder
        self.checkpointer = Checkpointer(
            self.run, self.folder, functools.partial(trainer.save_checkpoint, weights_only=False)
        )
        for callback in (*trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks):
            if monitor := getattr(callback, "monitor", None):
                self.run.check_metric(monitor)
            check_local(getattr(callback, "dirpath", None) or "")
        if self.requeue_signal is not None:  # Lightning's own handler would save in the middle of a step.
            self.cleanup.enter_context(self.checkpointer.catching(self.requeue_signal))

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [SolverSlot(), *self.run.optimizers]

    def on_fit_start(self) -> None:
        if self.run.done:
            self.trainer.limit_train_batches = 0

    def on_train_start(self) -> None:
        self.cleanup.enter_context(self.checkpointer.catching(signal.SIGINT, signal.SIGTERM))
        if self.trainer.received_sigterm:
            self.checkpointer.signal = signal.SIGTERM

    def training_step(self, ids: Array, batch_idx: int) -> None:
        self.run.step(ids)
        count_step(self.trainer)
        if batch_idx + 1 == self.trainer.num_training_batches:
            self.run.end_pass()
            self.log_dict(self.run.metrics(), prog_bar=True, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)
            self.trainer.should_stop |= self.run.done

    def on_train_batch_end(self, outputs: object, batch: object, batch_idx: int) -> None:
        if received := self.checkpointer.after_step():
            self.trainer.strategy.barrier()
            if self.trainer.progress_bar_callback is not None:
                self.trainer.progress_bar_callback.on_train_end(self.trainer, self)
            saved = "nothing" if self.folder is None else checkpoints.last_in(self.folder.root)
            raise Stopped(
                f"stopped, and saved {saved}; to resume, run the same command with --ckpt_path last", received
            )

    def on_fit_end(self) -> None:
        run = self.run
        if not (run.history or run.done):
            if run.cursor:
                self.checkpointer.save_checkpoint()
            raise InputError("the trainer's limits ended the run before its first pass, so no model is saved")
        summarise(run, self.checkpointer.finish(), *self._ending())
        _LOG.info("a fast_dev_run saves nothing" if self.folder is None else f"saved {self.folder.root / 'model'}")

    def on_save_checkpoint(self, checkpoint: Json) -> None:
        del checkpoint["loops"]  # The run's own state says all.
        ours = self.checkpointer.checkpoint()
        if "optimizer_states" not in checkpoint:  # It was asked to hold only the weights.
            del ours["optimizer_states"]
        checkpoint.update(ours)

    def on_load_checkpoint(self, checkpoint: Json) -> None:
        path = str(self.trainer.ckpt_path)
        if self.trainer.state.fn != "fit":
            self._model = restore(checkpoints.model_state(checkpoint, path), path)
            return
        resume(self.run, checkpoint, path)
        checkpoint["optimizer_states"] = []  # The run has loaded them.
        set_progress(self.trainer, self.run.epoch, self.run.steps)

    def _ending(self) -> tuple[str, str]:
        """Say what stopped a run that has not converged, and how to go on."""
        trainer = self.trainer
        if self.folder is None:
            return "the fast_dev_run ended after pass {passes}", "leave that option out to train"
        if trainer.should_stop:
            cause, _ = why_stopped(trainer)
            return f"stopped early by {cause} after {{passes}} passes", "go on with --ckpt_path last, without it"
        if 0 <= trainer.max_steps <= trainer.global_step:
            return "out of steps after {passes} passes", "go on with --ckpt_path last and a higher --trainer.max_steps"
        return "out of passes after {passes}", "go on with --ckpt_path last and a higher --trainer.max_epochs"

    # `validate`, `test` and `predict`.

    def validation_step(self, batch: int) -> None:
        self._log_scores("val")

    def test_step(self, batch: int) -> None:
        self._log_scores("test")

    def predict_step(self, batch: int) -> int:
        """Print the predictions. Return the batch, because Lightning warns of a step that returns nothing."""
        if self.trainer.is_global_zero:
            model = self._trained()
            label(model, self.files.options.reader(), self.files.source("predict"), Details(rules=model.rules))
        return batch

    def _trained(self) -> Model:
        """Return the checkpoint's model, or else the one in the run's folder."""
        model = self._model or open_model(Path(self.trainer.default_root_dir, "model"))
        if model.encoder is not None:
            model.encoder.to(self.trainer.strategy.root_device)
        return model

    def _log_scores(self, split: str) -> None:
        model = self._trained()
        sentences = self.files.options.reader().held_out(model, self.files.source(split))
        scores = Evaluation(model, sentences, strict=False, rules=model.rules).scores
        rates = {f"{split}_{name}": score for name, score in scores.items() if isinstance(score, float)}
        self.log_dict(rates, batch_size=1, sync_dist=True)


class CheckpointFiles(CheckpointIO):
    def save_checkpoint(self, checkpoint: Json, path: PathLike, storage_options: object = None) -> None:
        checkpoints.write(path, checkpoint)

    def load_checkpoint(self, path: PathLike, map_location: object = None, weights_only: bool | None = None) -> Json:
        """Read a checkpoint, and add the keys that Lightning needs and `structeg.fit` leaves out."""
        lightnings = {"pytorch-lightning_version": "2.6.0", "state_dict": {}, "lr_schedulers": []}
        return lightnings | checkpoints.read(path)

    def remove_checkpoint(self, path: PathLike) -> None:
        checkpoints.remove(path)


class _Plan:
    """This wraps an epoch's batches, because Lightning would take a list for several loaders."""

    def __init__(self, batches: list[Array]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Array]:
        return iter(self.batches)
