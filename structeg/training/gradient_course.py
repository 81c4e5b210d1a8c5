"""Training of the same model on the same objective by any torch optimizer. It has no certificate."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from structeg.errors import InputError
from structeg.kernels.cpu.jit import Array, clock
from structeg.optim.certificate import Report
from structeg.training.course import Course, Setup


class GradientCourse(Course):
    """Its reports have the true primal, and the trivial dual of 0."""

    def __init__(self, setup: Setup, optimizer: Callable[[list[Tensor]], Any]) -> None:
        super().__init__(setup)
        if self.task.partial and self.options.objective != "log":
            raise InputError("sentences with unknown labels train only with --model.objective log")
        self.weight = self.task.scorer.weight
        self.task.scorer.sparse = False
        try:
            self.optimizers = [optimizer([self.weight]), *self._encoder_optimizer()]
        except ValueError as error:
            raise InputError(f"--optimizer: {error}") from None
        self.seconds = 0.0

    @property
    def done(self) -> bool:
        return False

    def plan(self) -> list[Array]:
        return self._shuffled()

    def step(self, optimizers: Sequence[Any], ids: Array, progress: float) -> None:
        began, tuning = clock(), self.tuned < self.options.finetune_epochs
        encoder = self._begin_tuning_step(progress) if tuning else []

        def closure() -> Tensor:
            loss = self._penalty() / (self.C * len(self.task)) + (self._losses(ids, tuning).mean() if len(ids) else 0.0)
            self._backward(loss, [self.weight, *encoder])
            return loss.detach()

        optimizers[0].step(closure)
        if tuning:
            torch.nn.utils.clip_grad_norm_(encoder, 1.0)
            optimizers[1].step()
        self.seconds += clock() - began

    @torch.no_grad()
    def end_epoch(self) -> None:
        super().end_epoch()
        began = clock()
        if self.tuned < self.options.finetune_epochs:
            self.tuned += 1
            self._encode_again()
        (losses,) = self.ranks.totals(
            sum(float(self._losses(ids, False).sum()) for ids in self.task.by_size(self.ranks.own(len(self.task))))
        )
        primal = float(self._penalty()) + self.C * losses
        if not np.isfinite(primal):
            raise InputError("the objective is no longer finite; lower --optimizer.lr")
        self.seconds += clock() - began
        self._record(Report(primal, 0.0, 1.0, self.epoch, False, self.seconds))

    def conclude(self) -> Report | None:
        return Report(self.history[-1]["primal"], 0.0, 1.0, self.epoch, False, self.seconds) if self.history else None

    def state(self) -> dict[str, Any]:
        return super().state() | {"weights": self.weight.detach(), "seconds": self.seconds}

    @torch.no_grad()
    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self.weight.copy_(state["weights"])
        self.seconds = state["seconds"]

    def _penalty(self) -> Tensor:
        squares = self.weight.flatten() @ self.weight.flatten() / 2
        return squares + self.options.l1 * self.weight.abs().sum() if self.options.l1 else squares
