"""The epochs in which a gradient optimizer trains what EG does not own."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from structeg.errors import InputError
from structeg.optim.ranks import Ranks

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class Descent:
    """It does for the trainer's flags what Lightning's automatic optimization would."""

    def __init__(self, optimizer: Optimizer, make_scheduler: Callable[[Optimizer], Any] | None) -> None:
        self.optimizer = optimizer
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        made = None if make_scheduler is None else make_scheduler(optimizer)
        settings = made if isinstance(made, Mapping) else {"scheduler": made}
        self.scheduler = settings.get("scheduler")
        self.interval = settings.get("interval", "epoch")
        self.monitor = settings.get("monitor", "primal")
        if settings.keys() - {"scheduler", "interval", "monitor"} or self.interval not in ("epoch", "step"):
            raise InputError("lr_scheduler must give a scheduler, or a dict of scheduler, interval and monitor")

    def accumulate(self, loss: Tensor, trainer: "Trainer") -> None:
        """Not by `backward`, at which DDP would wait for gradients of EG's parameters too."""
        loss = loss / trainer.accumulate_grad_batches
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        with torch.autocast(loss.device.type, enabled=False):
            found = torch.autograd.grad(scaler.scale(loss) if scaler else loss, self.parameters, allow_unused=True)
        for parameter, gradient in zip(self.parameters, found):
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient

    def step(self, wrapped: Any, trainer: "Trainer", ranks: Ranks) -> None:
        """`wrapped` is Lightning's wrapper of the optimizer, which counts steps and minds the precision."""
        ranks.average_gradients(self.parameters)
        wrapped.step()
        self.optimizer.zero_grad()
        self.schedule("step", trainer)

    def clip(self, trainer: "Trainer") -> None:
        """Within the step, once the gradients have been unscaled."""
        if trainer.gradient_clip_val:
            algorithm: Any = trainer.gradient_clip_algorithm or "norm"
            trainer.precision_plugin.clip_gradients(self.optimizer, trainer.gradient_clip_val, algorithm)

    def schedule(self, interval: str, trainer: "Trainer") -> None:
        if self.scheduler is None or interval != self.interval:
            return
        if not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()
        elif self.monitor in trainer.callback_metrics:
            self.scheduler.step(trainer.callback_metrics[self.monitor])
        else:
            raise InputError(f"lr_scheduler monitors {self.monitor}, which is none of {list(trainer.callback_metrics)}")
