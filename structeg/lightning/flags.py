"""The flags of a `Trainer` that cannot work with EG."""

from typing import Any

from structeg.errors import InputError

_PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed")
_SHARDING = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAStrategy"}


def check_flags(trainer: Any, has_optimizer: bool) -> None:
    if trainer.precision not in _PRECISIONS:
        raise InputError(f"precision {trainer.precision} cannot work with EG; use {', '.join(_PRECISIONS)}")
    if _SHARDING & {kind.__name__ for kind in type(trainer.strategy).__mro__}:
        raise InputError(f"the strategy {type(trainer.strategy).__name__} cannot work with EG; use ddp")
    if trainer.reload_dataloaders_every_n_epochs:
        raise InputError("reload_dataloaders_every_n_epochs cannot work, since EG keeps duals for the same examples")
    if trainer.overfit_batches:
        raise InputError("overfit_batches cannot work, since the certificate covers every example; give less data")
    by_gradient = {
        "gradient_clip_val": trainer.gradient_clip_val,
        "accumulate_grad_batches": trainer.accumulate_grad_batches > 1,
    }
    for name, is_given in by_gradient.items():
        if is_given and not has_optimizer:
            raise InputError(f"{name} needs EGModule's optimizer; EG itself takes no gradient steps")
