"""Reads and sets a trainer's state. All uses of Lightning's private parts are here."""

import os
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from structeg.errors import InputError

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

_PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed")
_STOCK_PACKAGES = ("pytorch_lightning", "lightning", "structeg")
_SHARDING = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAStrategy"}


def set_progress(trainer: "Trainer", epoch: int, steps: int) -> None:
    """Set the trainer's counts for a resume. Its own saved loops restart the epoch, and change by version."""
    epochs = trainer.fit_loop.epoch_progress.current
    epochs.completed = epochs.processed = epoch  # type: ignore[attr-defined]
    loop = trainer.fit_loop.epoch_loop
    loop.manual_optimization.optim_step_progress.total.completed = steps
    loop._batches_that_stepped = steps


def training_loader(trainer: "Trainer") -> object:
    """Return the loader that was given to `fit`, or that a module or a data module supplies."""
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
    """Keep the trainer from taking any `hpc_ckpt_N.ckpt` in its folder under SLURM, as it would unasked."""
    trainer._checkpoint_connector._user_managed = True


def count_step(trainer: "Trainer") -> None:
    """Count a step that has not gone through Lightning's wrapper of an optimizer."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    progress.increment_ready()
    progress.increment_completed()


def is_built_by_cli(package: ModuleType) -> bool:
    """Tell whether a `LightningCLI` is making the module. Its hyperparameters then have class paths."""
    return package.core.mixins.hparams_mixin._given_hyperparameters.get() is not None


def is_sharded(trainer: "Trainer") -> bool:
    """Tell whether each process holds only a part of the module's weights."""
    return not _SHARDING.isdisjoint(kind.__name__ for kind in type(trainer.strategy).__mro__)


def has_spawned(trainer: "Trainer") -> bool:
    """Tell whether the trainer has finished its work in processes that it has spawned or forked."""
    return trainer.state.finished and type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher"


def check_flags(trainer: "Trainer", has_optimizer: bool) -> None:
    """Refuse the trainer's flags that cannot work with EG."""
    if trainer.precision not in _PRECISIONS:
        raise InputError(f"precision {trainer.precision} cannot work with EG; use {', '.join(_PRECISIONS)}")
    if is_sharded(trainer):
        raise InputError(f"the strategy {type(trainer.strategy).__name__} cannot work with EG; use ddp")
    if vars(trainer)["reload_dataloaders_every_n_epochs"]:
        raise InputError("reload_dataloaders_every_n_epochs cannot work, since EG keeps duals for the same examples")
    if vars(trainer)["overfit_batches"]:
        raise InputError("overfit_batches cannot work, since the certificate covers every example; give less data")
    by_gradient = {
        "gradient_clip_val": trainer.gradient_clip_val,
        "accumulate_grad_batches": trainer.accumulate_grad_batches > 1,
    }
    for name, is_given in by_gradient.items():
        if is_given and not has_optimizer:
            raise InputError(f"{name} needs EGModule's optimizer; EG itself takes no gradient steps")


class SolverSlot(torch.optim.Optimizer):
    """Holds the solver's place among the trainer's optimizers. A run takes the steps, and `count_step` counts them."""

    def __init__(self) -> None:
        super().__init__([{"params": []}], {})
        self.param_groups.clear()


def transferred(module: "LightningModule", batch: object) -> object:
    """Move a batch to the module's device through the hooks that Lightning's own batches pass."""
    data = getattr(module.trainer, "datamodule", None)

    def hook(name: str) -> Callable[..., object]:
        overridden = data is not None and not getattr(data, name).__qualname__.startswith("DataHooks.")
        return getattr(data if overridden else module, name)

    batch = hook("on_before_batch_transfer")(module.trainer.precision_plugin.convert_input(batch), 0)
    batch = hook("transfer_batch_to_device")(batch, module.device, 0)
    return hook("on_after_batch_transfer")(batch, 0)


def why_stopped(trainer: "Trainer") -> tuple[str, str]:
    """Name what has ended a fit, and say what lets it go on."""
    if not trainer.should_stop:
        limit = "max_steps" if 0 <= trainer.max_steps <= trainer.global_step else "max_epochs"
        return limit, f"raise {limit}"
    callbacks = vars(trainer)["callbacks"]
    stopped = [each for each in callbacks if getattr(getattr(each, "stopping_reason", None), "value", 0)]
    late = [each for each in callbacks if hasattr(each, "time_remaining") and (each.time_remaining() or 0) < 0]
    of_user = [each for each in callbacks if type(each).__module__.partition(".")[0] not in _STOCK_PACKAGES]
    if late and not stopped:
        return "max_time", "raise max_time"
    return " or ".join(type(each).__name__ for each in stopped or of_user) or "a callback", "leave it out"


def main_score(metrics: Mapping[str, object]) -> str:
    """Name the dev score by which epochs are compared, or return "" if none is among the metrics."""
    return next((name for name in ("val_las", "val_f1", "val_accuracy") if name in metrics), "")


def trainer_seed() -> int:
    """Return the seed that `seed_everything` has given to all processes, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", "0"))
