"""The fused route for scorers that are a `Design`: whole passes run inside kernels, on the CPU."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from structeg.data.design import part_counts
from structeg.errors import InputError
from structeg.kernels.cpu import sweep, vertices
from structeg.kernels.cpu.examples import Corpus
from structeg.kernels.cpu.jit import Array
from structeg.kernels.cpu.linear import Design
from structeg.kernels.cpu.threads import spread
from structeg.kernels.cpu.visit import Setting, State
from structeg.optim.problem import Data, Measurement, Problem, Sweep
from structeg.structures.arrays import long_zeros

_MOST_CACHED = 50_000_000  # Parts whose marginals are kept beside θ, which spares each visit one inference.


class FusedSweep(Sweep):
    """Pass it to a solver in place of a structure and of `everything`. The solver's one parameter is the weights."""

    def __init__(self, design: Design, corpus: Corpus, general: Data) -> None:
        """`general` is the same data on the general route, for the little that has no kernel."""
        self.design, self.corpus, self.sizes, self.general = design, corpus, part_counts(design), general
        self._seen: tuple[object, int, bool] | None = None  # Which duals the cached marginals follow from.

    def update(self, problem: Problem, ids: Array) -> None:
        sweep.update(self.design, self.corpus, ids, self.matrix(problem.weights.point), *self.arguments(problem))

    def update_marginals(self, problem: Problem, ids: Array, lag: Tensor | None = None, steps: int = 0) -> None:
        """Frank-Wolfe with a `lag`, and SMO without."""
        weights = self.matrix(problem.weights.point)
        lags = weights[:0] if lag is None else self.matrix(lag)
        vertices.update(self.design, self.corpus, ids, weights, *self.arguments(problem), lags, steps)

    def batches(self, problem: Problem, graph: bool) -> Iterator[Any]:
        return self.general.batches(problem, graph)

    def measure(self, problem: Problem, weights: Tensor, loss_only: bool = False) -> Measurement:
        table, ids = np.zeros((4, len(self.sizes))), problem.ranks.own(len(self.sizes))
        matrix = self.matrix(weights)
        inputs = self.design, self.corpus, ids, matrix, *self.arguments(problem), table[: 1 if loss_only else 4]
        spread(sweep.measure, len(ids), self.sizes.sum() * 1e-8, torch.get_num_threads(), *inputs, matrix[:0])
        return Measurement(*table)

    def rebuild(self, problem: Problem) -> Tensor:
        total, ids = long_zeros(len(problem.weights.point), "cpu"), problem.ranks.own(len(self.sizes))
        weights, table = self.matrix(problem.weights.point), np.zeros((0, 0))
        sweep.measure(
            0, len(ids), self.design, self.corpus, ids, weights, *self.arguments(problem), table, self.matrix(total)
        )
        return total.mul_(problem.C)

    def matrix(self, vector: Tensor) -> Array:
        return vector.numpy().reshape(-1, 1 if self.design.packed else self.design.columns)

    def arguments(self, problem: Problem) -> tuple[State, Setting]:
        """The duals and the problem, as kernels take them."""
        duals = problem.duals
        if self._seen != (seen := (duals, duals.edits, problem.holds_marginals)):
            if problem.cost is not None:
                raise InputError("a fused sweep takes its costs from its corpus")
            ids = problem.ranks.own(len(self.sizes))
            duals.reserve(ids, self.sizes[ids])
            cached = duals.used <= _MOST_CACHED and not duals.mapped and not problem.holds_marginals
            self._marginals = np.empty(duals.used if cached else 0)
            self._entropies = np.full(len(self.sizes), 0.0 if problem.holds_marginals else math.nan)
            self._seen = seen
        theta = duals.theta.numpy()
        marginals = theta if problem.holds_marginals else self._marginals
        state = State(
            theta, duals.offsets, duals.visited, duals.step_sizes, duals.sample_weights, marginals, self._entropies
        )
        fixed_step = math.nan if problem.fixed_step is None else problem.fixed_step
        numbers = problem.reach, problem.weights.threshold, problem.aim, fixed_step, problem.first_bonus
        return state, Setting(float(problem.temperature), *problem.objective, *map(float, numbers))
