"""All that structeg needs of a trainer and that Lightning has no public hook for."""

from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def set_progress(trainer: "Trainer", epoch: int, steps: int) -> None:
    """For a resume. Lightning's own saved loops restart the epoch's data, and change with its version."""
    epochs = trainer.fit_loop.epoch_progress.current
    epochs.completed = epochs.processed = epoch  # type: ignore[attr-defined]
    loop = trainer.fit_loop.epoch_loop
    loop.manual_optimization.optim_step_progress.total.completed = steps
    loop._batches_that_stepped = steps


def training_loader(trainer: "Trainer") -> object:
    """The loader that was given to `fit`, or that a module or a data module supplies."""
    return trainer.fit_loop._data_source.dataloader()


def replace_training_loader(trainer: "Trainer", batches: Iterable[object]) -> None:
    trainer.fit_loop._data_source.instance = batches


def reload_training_loader(trainer: "Trainer") -> None:
    """Make the trainer count and load the batches anew, at the start of an epoch."""
    trainer.fit_loop._combined_loader = None
    trainer.fit_loop.setup_data()


def has_validation_loader(trainer: "Trainer") -> bool:
    loops = trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop
    return any(loop._data_source.is_defined() for loop in loops)


def ignore_hpc_checkpoints(trainer: "Trainer") -> None:
    """Under SLURM, Lightning would take any `hpc_ckpt_N.ckpt` in the folder where it is given no checkpoint."""
    trainer._checkpoint_connector._user_managed = True


def count_step(trainer: "Trainer") -> None:
    """For a step that has not gone through Lightning's wrapper of the optimizer."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    progress.increment_ready()
    progress.increment_completed()


def is_built_by_cli(package: ModuleType) -> bool:
    """Then the hyperparameters are the config's, with class paths in place of objects."""
    return package.core.mixins.hparams_mixin._given_hyperparameters.get() is not None
