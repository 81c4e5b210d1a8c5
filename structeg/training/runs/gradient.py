"""Training of the same model on the same objective by any torch optimizer. It has no certificate."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.formats.base import Sentence
from structeg.io.state import Json
from structeg.kernels.jit import clock
from structeg.models.options import ModelOptions
from structeg.models.training_set import TrainingSet
from structeg.report import Report
from structeg.training.options import RunOptions
from structeg.training.runs.base import Run
from structeg.training.runs.descent import Descent


class GradientRun(Run):
    """Its reports have the true primal, and the trivial dual of 0."""

    def __init__(
        self, training_set: TrainingSet, options: ModelOptions, run_options: RunOptions, dev: Sequence[Sentence] = ()
    ) -> None:
        super().__init__(training_set, options, run_options, dev)
        assert run_options.optimizer is not None
        self.weight = training_set.scorer.to(self.ranks.device).weight
        training_set.scorer.sparse = False
        try:
            self.optimizer = run_options.optimizer([self.weight])
        except (TypeError, ValueError) as error:
            raise InputError(f"--optimizer: {error}") from None
        try:
            self.scheduler = None if run_options.lr_scheduler is None else run_options.lr_scheduler(self.optimizer)
        except (TypeError, ValueError) as error:
            raise InputError(f"--lr_scheduler: {error}") from None
        self._monitor = getattr(self.scheduler, "monitor", "primal")  # Lightning's ReduceLROnPlateau names one.
        self.check_metric(self._monitor)
        self.descent = Descent(self)
        self.seconds = 0.0

    @property
    def optimizers(self) -> list[Optimizer]:
        encoders = self.descent.encoder_optimizer
        return [self.optimizer] if encoders is None else [self.optimizer, encoders]

    @property
    def done(self) -> bool:
        return False

    def state(self) -> Json:
        return super().state() | {
            "weights": self.weight.detach(),
            "seconds": self.seconds,
            "matrix_checksum": self.training_set.matrix_checksum,
            "lr_scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
        }

    @torch.no_grad()
    def load(self, state: Json, optimizer_states: list[Json]) -> None:
        same_matrix = state["matrix_checksum"] in (None, self.training_set.matrix_checksum)
        if not same_matrix or state["weights"].shape != self.weight.shape:
            raise InputError("the features have changed since the checkpoint was saved, so it cannot resume")
        super().load(state, optimizer_states)
        self.weight.copy_(state["weights"])
        self.seconds = state["seconds"]
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["lr_scheduler"])

    def _batches(self) -> list[Array]:
        return self.descent.batches()

    def _update(self, ids: Array) -> None:
        began = clock()
        tuning = self.turns.gradient_epochs < self.options.finetune_epochs

        @torch.enable_grad()
        def closure() -> float:
            penalty = self._penalty() / (self.C * len(self.training_set))
            return self.descent.set_gradients(ids, [self.weight], tuning, penalty)

        with self.descent.encoder_step() if tuning else nullcontext():
            self.optimizer.step(closure)
        self.seconds += clock() - began

    @torch.no_grad()
    def _end_pass(self) -> None:
        began = clock()
        if self.turns.gradient_epochs < self.options.finetune_epochs:
            self.turns.after_gradient_epoch()
            self._encode_again()
        primal = self._primal()
        self.seconds += clock() - began
        self._record(self._report(primal))
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(self.metrics()[self._monitor])
        elif self.scheduler is not None:
            self.scheduler.step()

    def _keep_best(self) -> tuple[Report | None, float]:
        if not self.cursor:
            return self._report(self.history[-1]["primal"]) if self.history else None, self.C
        if self.turns.gradient_epochs < self.options.finetune_epochs:
            self._encode_again()
        return self._report(self._primal()), self.C

    @torch.no_grad()
    def _primal(self) -> float:
        batches = self.training_set.by_size(self.ranks.own(len(self.training_set)))
        (losses,) = self.ranks.totals(sum(float(self.descent.losses(ids, False).sum()) for ids in batches))
        primal = float(self._penalty()) + self.C * losses
        if not math.isfinite(primal):
            raise InputError("the objective is no longer finite; lower --optimizer.lr")
        return primal

    def _needed_vectors(self) -> Array:
        """Once the encoder is frozen again, batches take any sentence's vectors."""
        if self.turns.gradient_epochs < self.options.finetune_epochs:
            return super()._needed_vectors()
        return np.arange(len(self.training_set))

    def _report(self, primal: float) -> Report:
        return Report(primal, 0.0, 1.0, self.epoch, converged=False, seconds=self.seconds, method="gradient steps")

    def _penalty(self) -> Tensor:
        squares = self.weight.flatten() @ self.weight.flatten() / 2
        return squares + self.options.l1 * self.weight.abs().sum() if self.options.l1 else squares
