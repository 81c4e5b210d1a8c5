"""The fused route, for scores that come from a feature matrix: many examples in one call of a CPU kernel."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.kernels.threads import spread
from structeg.linear.matrix import FeatureMatrix, part_counts
from structeg.optim.problem.curvature import Sketch
from structeg.optim.problem.duals import Duals
from structeg.optim.problem.problem import Problem
from structeg.optim.routes import sketch_kernel
from structeg.optim.routes.base import Measurement, Route, UpdateRule
from structeg.optim.routes.batch import Batch
from structeg.optim.routes.fused_kernel import IMPLIED, LOSSES, MEASUREMENT, RESPONSE, evaluate
from structeg.optim.routes.moments import Moments, of_matrix
from structeg.optim.routes.visit import Constants, DualArrays, FusedProblem
from structeg.structures.corpus import Corpus
from structeg.structures.tensors import long_zeros

_MOST_CACHED = 50_000_000  # Parts whose marginals are kept beside θ, which spares each visit one inference.
_SECONDS_A_PART = 1e-8
_NOISE = 2**14  # random numbers, of which each example takes a run


class FusedRoute(Route):
    """The problem's one parameter is the matrix's weights."""

    name = "fused"

    def __init__(self, matrix: FeatureMatrix, corpus: Corpus, general: Route) -> None:
        """`general` is the same data on the general route, for the little that has no kernel."""
        self.matrix = matrix
        self.corpus = corpus
        self.general = general
        self.sizes = part_counts(matrix)
        self._cached_for: tuple[Duals, int, bool] | None = None

    def update(self, problem: Problem, rule: UpdateRule, ids: Array) -> None:
        weights = problem.weights
        fused = self.for_kernels(problem, weights.point, weights.threshold)
        if weights.stiffness is not None and weights.curvature is None:
            by_row = self._as_table(weights.stiffness)[:, 0].copy()
            fused = fused._replace(matrix=fused.matrix._replace(stiffness=by_row))
        rule.update_fused(fused, ids[problem.ranks.owns(ids)])
        weights.parameters_are_iterate = False

    def measure(self, problem: Problem, weights: Tensor) -> Measurement:
        return self._measure(problem, weights, MEASUREMENT)

    def losses(self, problem: Problem, weights: Tensor) -> Array:
        return self._evaluate(problem, weights, LOSSES)[0]

    def can_apply(self, strengths: Tensor) -> bool:
        """The kernels take one for each row of weights, and none for those of dense inputs."""
        table = self._as_table(strengths)
        return not self.matrix.dense.size and bool((table == table[:, :1]).all())

    def rebuild(self, problem: Problem) -> Tensor:
        implied = long_zeros(len(problem.weights.point), "cpu")
        self._evaluate(problem, problem.weights.point, IMPLIED, implied)
        return implied.mul_(problem.C)

    def respond(self, problem: Problem, weights: Tensor) -> tuple[Measurement, Tensor]:
        implied = long_zeros(len(weights), "cpu")
        return self._measure(problem, weights, RESPONSE, implied), implied.mul_(problem.C)

    def moments(self, problem: Problem, with_tables: bool, seed: int) -> Moments:
        rows, columns = self._as_table(problem.weights.point).shape
        return of_matrix(self.matrix, rows, columns, with_tables)

    def sketch(self, problem: Problem, rows: int, rounds: int, random: np.random.Generator) -> Sketch:
        ids = problem.ranks.own(len(self.sizes))
        matrix, corpus, weights, duals, _ = self.for_kernels(problem, problem.weights.point, threshold=0.0)
        noise = random.standard_normal(_NOISE + self.sizes.max())
        starts = random.integers(_NOISE, size=(len(ids), rounds))
        out = np.zeros((rows, *weights.shape))
        directions = sketch_kernel.sketch(matrix, corpus, duals, ids, noise, starts, out)
        return Sketch(torch.from_numpy(out.reshape(rows, -1)), directions)

    def batches(self, problem: Problem, graph: bool) -> Iterator[Batch]:
        return self.general.batches(problem, graph)

    def _measure(self, problem: Problem, weights: Tensor, mode: int, implied: Tensor | None = None) -> Measurement:
        loss, smooth_loss, linear, entropy = self._evaluate(problem, weights, mode, implied)
        items = np.diff(self.matrix.items[0])[problem.ranks.own(len(self.sizes))]
        positions = np.sqrt(items) if self.matrix.packed else items  # A packed item is a pair of positions.
        return Measurement(loss, smooth_loss, linear, entropy, 2.0 * positions.sum())

    def _evaluate(self, problem: Problem, weights: Tensor, mode: int, implied: Tensor | None = None) -> Array:
        ids = problem.ranks.own(len(self.sizes))
        fused = self.for_kernels(problem, weights, threshold=0.0)  # These weights are already shrunk.
        out = np.zeros((4, len(self.sizes)))
        sums, threads = (fused.weights, torch.get_num_threads()) if implied is None else (self._as_table(implied), 1)
        spread(evaluate, len(ids), self.sizes.sum() * _SECONDS_A_PART, threads, fused, ids, mode, out, sums)
        return out

    def _as_table(self, vector: Tensor) -> Array:
        return vector.numpy().reshape(-1, 1 if self.matrix.packed else self.matrix.columns)

    def for_kernels(self, problem: Problem, weights: Tensor, threshold: float) -> FusedProblem:
        constants = Constants(
            temperature=float(problem.temperature),
            final_temperature=problem.objective.temperature,
            has_cost=problem.objective.has_cost,
            weight_step=float(problem.weight_step),
            threshold=float(threshold),
            targets=problem.targets,
        )
        matrix = self.matrix._replace(precision=np.empty(0, np.float32)) if problem.single_precision else self.matrix
        return FusedProblem(matrix, self.corpus, self._as_table(weights), self._dual_arrays(problem), constants)

    def _dual_arrays(self, problem: Problem) -> DualArrays:
        duals = problem.duals
        version = duals, duals.edits, duals.holds_marginals
        if self._cached_for != version:
            self._reset_cache(problem)
            self._cached_for = version
        theta = duals.theta.numpy()
        marginals = theta if duals.holds_marginals else self._marginals
        return DualArrays(
            theta, duals.offsets, duals.visited, duals.step_sizes, duals.sample_weights, marginals, self._entropies
        )

    def _reset_cache(self, problem: Problem) -> None:
        if problem.cost is not None:
            raise InputError("the fused route takes its costs from its corpus")
        duals = problem.duals
        ids = problem.ranks.own(len(self.sizes))
        duals.reserve(ids, self.sizes[ids])
        cached = duals.used <= _MOST_CACHED and not duals.mapped and not duals.holds_marginals
        self._marginals = np.empty(duals.used if cached else 0)
        self._entropies = np.full(len(self.sizes), 0.0 if duals.holds_marginals else math.nan)
