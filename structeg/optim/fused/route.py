"""Trains on a feature matrix on the CPU, with many examples in one call of a kernel."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array, starts_of
from structeg.errors import InputError
from structeg.kernels.threads import spread
from structeg.linear.matrix import FeatureMatrix, part_counts
from structeg.optim import rules
from structeg.optim.batch import Batch
from structeg.optim.fused import step
from structeg.optim.fused.sums import IMPLIED, LOSSES, MEASUREMENT, RESPONSE, evaluate, sketch
from structeg.optim.fused.visit import Constants, DualArrays, FusedProblem
from structeg.optim.moments import Moments, of_matrix
from structeg.optim.problem.curvature import Curvature, Sketch
from structeg.optim.problem.duals import Duals
from structeg.optim.problem.problem import Problem
from structeg.optim.route import JointSteps, Measurement, Route
from structeg.structures.common.parts import long_zeros
from structeg.structures.corpus import Corpus

_MOST_CACHED = 50_000_000  # Parts whose marginals are kept beside θ, which spares each visit one inference.
_SECONDS_A_PART = 1e-8
_NOISE = 2**14  # random numbers, of which each example takes a run
_SMALLEST_GROUP = 32
_GROUPS_A_PASS = 16
_NO_SUMS = np.empty((0, 0))


class FusedRoute(Route):
    """The problem's one parameter is the matrix's weights."""

    name = "fused"
    steps_jointly = False
    patience = 10

    def __init__(self, matrix: FeatureMatrix, corpus: Corpus, general: Route) -> None:
        """Take the data, and as `general` the same on the general route, for the little that has no kernel."""
        self.matrix = matrix
        self.corpus = corpus
        self.general = general
        self.sizes = part_counts(matrix)
        self._cached_for: tuple[Duals, int, bool] | None = None

    def step(self, problem: Problem, ids: Array, joint: JointSteps, seed: int) -> None:
        ids = ids[problem.ranks.owns(ids)]
        fused = self.for_steps(problem)
        if problem.targets.any_pending(ids):
            step.complete_and_update(fused, ids, problem.aim)
        elif problem.weights.curvature is not None:
            _update_in_groups(problem, problem.weights.curvature, fused, ids)
        else:
            step.update(fused, ids, problem.aim)

    def for_steps(self, problem: Problem) -> FusedProblem:
        """Return the problem as a kernel takes it that moves the weights."""
        weights = problem.weights
        weights.parameters_are_iterate = False
        fused = self._for_kernels(problem, weights.point, weights.threshold)
        fused = fused._replace(matrix=fused.matrix._replace(sums_in_weights_dtype=True))
        if weights.stiffness is None or weights.curvature is not None:
            return fused
        by_row = self._as_table(weights.stiffness)[:, 0].copy()
        return fused._replace(matrix=fused.matrix._replace(stiffness=by_row))

    def complete(self, problem: Problem, weights: Tensor) -> None:
        step.survey(self._for_kernels(problem, weights, 0.0), problem.incomplete_ids(), True, np.zeros(0))

    def slacks(self, problem: Problem, weights: Tensor) -> Array:
        slacks = np.zeros(len(self.sizes))
        step.survey(self._for_kernels(problem, weights, 0.0), problem.incomplete_ids(), False, slacks)
        return slacks

    def measure(self, problem: Problem, weights: Tensor) -> Measurement:
        return self._measure(problem, weights, MEASUREMENT)

    def losses(self, problem: Problem, weights: Tensor) -> Array:
        return self._evaluate(problem, weights, LOSSES)[0]

    def can_apply(self, strengths: Tensor) -> bool:
        """Tell whether the strengths suit the kernels: one for each row of weights, and no dense inputs."""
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
        ids = problem.local_ids()
        fused = self._for_kernels(problem, problem.weights.point, threshold=0.0)
        noise = random.standard_normal(_NOISE + self.sizes.max())
        starts = random.integers(_NOISE, size=(len(ids), rounds))
        out = np.zeros((rows, *fused.weights.shape))
        directions = sketch(fused, ids, noise, starts, out)
        return Sketch(torch.from_numpy(out.reshape(rows, -1)), directions)

    def batches(self, problem: Problem, graph: bool) -> Iterator[Batch]:
        return self.general.batches(problem, graph)

    def _measure(self, problem: Problem, weights: Tensor, mode: int, implied: Tensor | None = None) -> Measurement:
        loss, smooth_loss, linear, entropy = self._evaluate(problem, weights, mode, implied)
        items = np.diff(self.matrix.items[0])[problem.local_ids()]
        positions = np.sqrt(items) if self.matrix.packed else items  # A packed item is a pair of positions.
        return Measurement(loss, smooth_loss, linear, entropy, 2.0 * positions.sum())

    def _evaluate(self, problem: Problem, weights: Tensor, mode: int, implied: Tensor | None = None) -> Array:
        ids = problem.local_ids()
        fused = self._for_kernels(problem, weights, threshold=0.0)  # These weights are already shrunk.
        out = np.zeros((4, len(self.sizes)))
        sums, threads = (
            (_NO_SUMS if problem.weights.is_float32 else fused.weights, torch.get_num_threads())
            if implied is None
            else (self._as_table(implied), 1)
        )
        spread(evaluate, len(ids), self.sizes.sum() * _SECONDS_A_PART, threads, fused, ids, mode, out, sums)
        return out

    def _as_table(self, vector: Tensor) -> Array:
        return vector.numpy().reshape(-1, 1 if self.matrix.packed else self.matrix.columns)

    def _for_kernels(self, problem: Problem, weights: Tensor, threshold: float) -> FusedProblem:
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
        ids = problem.local_ids()
        duals.reserve(ids, self.sizes[ids])
        cached = duals.used <= _MOST_CACHED and not duals.mapped and not duals.holds_marginals
        self._marginals = np.empty(duals.used if cached else 0)
        self._entropies = np.full(len(self.sizes), 0.0 if duals.holds_marginals else math.nan)


def _update_in_groups(problem: Problem, curvature: Curvature, fused: FusedProblem, ids: Array) -> None:
    """Take joint steps under a curvature. A solve with it costs far more than a visit, so a group shares one."""
    size = max(len(problem.duals) // _GROUPS_A_PASS, _SMALLEST_GROUP)
    for begin in range(0, len(ids), size):
        _joint_step(problem, curvature, fused, np.unique(ids[begin : begin + size]))


def _joint_step(problem: Problem, curvature: Curvature, fused: FusedProblem, ids: Array) -> None:
    """Take one step for all these examples, shortened until the dual does not fall."""
    duals = problem.duals
    starts = starts_of(duals.sizes[ids])
    theta, marginals, changes = np.empty((3, starts[-1]))
    entropies, gains = np.empty((2, len(ids)))
    trial = step.Trial(ids, starts, duals.step_sizes[ids], theta, marginals, changes, entropies, gains)
    for _ in range(rules.MOST_TRIALS):
        gradient = np.zeros_like(fused.weights)
        step.propose(fused, trial, gradient)
        fall = problem.weight_step * curvature.solve(torch.from_numpy(gradient.ravel())).numpy().reshape(gradient.shape)
        if rules.acceptable(float(gains @ duals.sample_weights[ids]), float(np.vdot(gradient, fall))):
            step.accept(fused.matrix, fused.duals, trial, fall, problem.aim, fused.constants.temperature)
            fused.weights[:] -= fall
            return
        trial.step_sizes[:] *= rules.RETREAT
