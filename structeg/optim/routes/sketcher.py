"""Sketches the curvature on the general route. `sketch_kernel.py` is the same on the fused route."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from structeg.optim.problem.curvature import Sketch
from structeg.optim.problem.problem import Problem
from structeg.optim.routes.batch import Batch, dots
from structeg.optim.routes.gradients import add_gradients
from structeg.optim.routes.sketch_kernel import NUDGE, last_share, least_variance

_MOST_STACKED = 2**20  # parts, of the usages that share a backward pass


class Sketcher:
    """A backward pass sums over its batch. So each row takes a pass, in which only that row's examples are used."""

    def __init__(self, problem: Problem, rows: int, rounds: int, random: np.random.Generator) -> None:
        self.problem = problem
        self.rounds = rounds
        self.random = random
        self.rows = problem.weights.point.new_zeros(rows, len(problem.weights.point))
        self.filled = 0
        self.directions = 0
        self.stacks = True  # whether the scorer's backward pass takes a stack of usages

    @property
    def sketch(self) -> Sketch:
        return Sketch(self.rows, self.directions)

    def add(self, batch: Batch) -> None:
        share = math.ceil(len(self.rows) * len(batch.ids) / len(self.problem.duals))
        for usage in self._directions(batch):
            active = usage.any(1)
            count = int(active.sum())
            self.directions += count
            groups = (active.cumsum(0) - 1) % share  # the examples of a group share a row
            numbers = torch.arange(min(count, share), device=usage.device)
            for chunk in numbers.split(max(_MOST_STACKED // usage.numel(), 1)) if count else ():
                pulled = self._transposed(batch, usage * (groups == chunk[:, None])[..., None])
                self.rows.index_add_(0, (self.filled + chunk) % len(self.rows), pulled)
            self.filled += len(numbers)

    def _directions(self, batch: Batch) -> Iterator[Tensor]:
        """For each round, the examples' directions [B,P] of `problem/curvature.py`; 0 where none is left."""
        duals = batch.stored()
        sample_weights = batch.column(batch.sample_weights)
        found: list[Tensor] = []
        for number in range(self.rounds):
            z = torch.from_numpy(self.random.standard_normal(batch.gold.shape)).to(batch.gold)
            z.masked_fill_(batch.unused, 0.0)
            nudged, _ = batch.distribution(duals.theta + NUDGE * z)
            u = (nudged - duals.marginals) / NUDGE
            whole = dots(u, z)[:, None]
            for earlier in found:
                u -= earlier * dots(earlier, z)[:, None]
            variance = dots(u, z)[:, None]
            found.append(torch.where(variance > least_variance(whole), u / variance.sqrt(), 0.0))
            share = last_share(variance.clamp(min=0.0)) if number == self.rounds - 1 else 1.0
            yield found[-1] * (sample_weights * share).sqrt()

    def _transposed(self, batch: Batch, usages: Tensor) -> Tensor:
        """Φᵀ·usage as a flat vector, for each of a stack of usages."""
        weights = self.problem.weights
        pulled = weights.point.new_zeros(len(usages), len(weights.point))
        if self.stacks:
            try:
                gradients = batch.transposed(usages)
            except RuntimeError:  # Sparse gradients cannot be stacked, nor those of some custom functions.
                self.stacks = False
            else:
                targets = pulled.split([parameter.numel() for parameter in weights.parameters], 1)
                for target, gradient in zip(targets, gradients):
                    if gradient is not None:
                        target.copy_(gradient.reshape(target.shape))
                return pulled
        for usage, total in zip(usages, pulled):
            add_gradients(weights, batch.transposed(usage), 1.0, total)
        return pulled
