"""The device route: a feature matrix, its duals and its weights on a GPU, where Triton kernels do all of a pass.

Whatever is rare, such as following the curvature, is left to the general route. The two share their duals.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.devices import launch
from structeg.linear.matrix import FeatureMatrix, part_counts
from structeg.linear.triton_product import Matrix
from structeg.optim.problem.curvature import Sketch
from structeg.optim.problem.problem import Problem
from structeg.optim.routes import device_kernels as kernels
from structeg.optim.routes.base import Measurement, Route, UpdateRule
from structeg.optim.routes.batch import Batch
from structeg.optim.routes.fused_kernel import annotate_all
from structeg.optim.routes.general import GeneralRoute
from structeg.optim.routes.moments import Moments
from structeg.structures.corpus import Corpus, DeviceInference

BYTES_A_PART = 36  # θ, μ, the scores, the gold indicator and the cost


class DeviceRoute(Route):
    """The problem's one parameter is the matrix's weights. `update` takes a whole pass, in steps of `batch_size`."""

    name = "device"

    def __init__(
        self,
        matrix: FeatureMatrix,
        corpus: Corpus,
        resident: Callable[[str], Tensor],
        inference: DeviceInference,
        general: GeneralRoute,
        batch_size: int,
        unit: float,
    ) -> None:
        """`resident` gives one of the matrix's arrays on the device. Sums of features are whole numbers of `unit`."""
        self.host_matrix = matrix
        self.corpus = corpus
        self.resident = resident
        self.inference = inference
        self.general = general
        self.unit = unit
        self.sizes = part_counts(matrix)
        self.lengths = np.diff(matrix.items[0])
        self.batch_size = min(batch_size, len(self.sizes))
        self.steps = math.ceil(len(self.sizes) / self.batch_size)
        self.device = resident("items").device
        self.parts: kernels.Parts
        self._problem: Problem | None = None
        self._edits = -1  # of the duals, when their marginals were derived

    def update(self, problem: Problem, rule: UpdateRule, ids: Array) -> None:
        rule.update_on_device(self, ids)

    def measure(self, problem: Problem, weights: Tensor) -> Measurement:
        temperature = problem.temperature
        table = self._score(problem, weights, temperature)
        self._total(True, table[2])
        if not problem.objective.temperature:
            self._total(False, table[3])
        table[4] = self.parts.entropies
        gold, expected, smooth, best, entropy = table.numpy(force=True)
        smooth_loss = temperature * smooth - gold
        loss = smooth_loss if problem.objective.temperature else temperature * best - gold
        return Measurement(loss, smooth_loss, expected - gold, entropy, 2.0 * self.lengths.sum())

    def losses(self, problem: Problem, weights: Tensor) -> Array:
        table = self._score(problem, weights, 1.0)
        self._total(bool(problem.objective.temperature), table[2])
        return (table[2] - table[0]).numpy(force=True)

    def rebuild(self, problem: Problem) -> Tensor:
        self.prepare(problem)
        sums = torch.zeros_like(problem.weights.point, dtype=torch.long)
        factors = self.send(problem.duals.sample_weights / self.unit)
        self.run(kernels.imply_all, len(self.sizes), factors, sums, LANES=self.lanes)
        return sums.double().mul_(problem.C * self.unit)

    def respond(self, problem: Problem, weights: Tensor) -> tuple[Measurement, Tensor]:
        return self.general.respond(problem, weights)

    def moments(self, problem: Problem, with_tables: bool, seed: int) -> Moments:
        return self.general.moments(problem, with_tables, seed)

    def sketch(self, problem: Problem, rows: int, rounds: int, random: np.random.Generator) -> Sketch:
        return self.general.sketch(problem, rows, rounds, random)

    def batches(self, problem: Problem, graph: bool) -> Iterator[Batch]:
        return self.general.batches(problem, graph)

    # For the steps.

    @property
    def lanes(self) -> int:
        return self.inference.task.rows

    def send(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def run(self, kernel: Any, programs: int, *arguments: object, warps: int = kernels.WARPS, **constants: Any) -> None:
        launch(kernel, (programs,), warps, self.parts.gold, self.matrix, self.parts, *arguments, **constants)

    def infer(self, number: int) -> None:
        function, task, warps, _ = self.inference
        task = task._replace(gradient=True)
        self.run(kernels.infer, self.batch_size, self.visits, number, warps=warps, INFER=function, TASK=task)

    def set_plan(self, ids: Array) -> Array:
        """Returns the ids by step, with −1 for none. Of an id that a step has twice, the first counts."""
        by_step = np.full((self.steps, self.batch_size), -1)
        _, firsts = np.unique(np.arange(len(ids)) // self.batch_size * len(self.sizes) + ids, return_index=True)
        by_step.flat[firsts] = ids[firsts]
        rooms = [np.where(by_step < 0, 0, own[by_step]) for own in (self.sizes, self.lengths * self.inference.notes)]
        plan = np.stack([by_step, *[room.cumsum(1) - room for room in rooms]], 1)
        self.visits.plan.copy_(torch.from_numpy(plan), non_blocking=True)
        return by_step

    def prepare(self, problem: Problem) -> None:
        """Point the kernels at the present arrays, and derive μ again if anything else has changed θ."""
        duals = problem.duals
        if problem is not self._problem or duals.edits != self._edits:
            duals.collect()
            duals.reserve(np.arange(len(duals)), self.sizes)
        if problem is not self._problem or not np.array_equal(duals.offsets, self._offsets):
            self._lay_out(problem)
        self.parts = self.parts._replace(theta=duals.theta)
        self.matrix = self._matrix(problem.weights.point.numel())
        if duals.edits != self._edits:
            self._derive_marginals(np.flatnonzero(duals.visited))
            self._edits = duals.edits

    def _matrix(self, weights: int) -> Matrix:
        host = self.host_matrix
        inputs = host.dense.shape[1]
        return Matrix(
            items=self.resident("items"),
            pointers=self.resident("pointers"),
            attributes=self.resident("attributes"),
            amounts=self.resident("values") if host.values.size else None,
            dense=self.resident("dense") if host.dense.size else None,
            dense_starts=self.resident("dense_starts"),
            heights=self.resident("heights"),
            examples=len(self.sizes),
            K=host.columns,
            D=inputs,
            first_dense_row=weights // host.columns - inputs,
        )

    def _lay_out(self, problem: Problem) -> None:
        duals = problem.duals
        self._problem = problem
        self._offsets = duals.offsets.copy()
        self._edits = -1
        gold, costs = np.zeros((2, duals.used))
        annotate_all(self.host_matrix, self.corpus, problem.objective.has_cost, duals.offsets, gold, costs)

        def empty(size: int) -> Tensor:
            return torch.empty(size, dtype=torch.float64, device=self.device)

        def room(sizes: Array) -> int:
            return int(np.sort(sizes)[-self.batch_size :].sum())

        self.parts = kernels.Parts(
            offsets=self.send(self._offsets),
            sizes=self.send(self.sizes),
            gold=self.send(gold.astype(np.float32)),
            costs=self.send(costs),
            theta=duals.theta,
            marginals=empty(duals.used),
            augmented=empty(duals.used),
            entropies=empty(len(duals)),
        )
        plan = torch.empty(self.steps, 3, self.batch_size, dtype=torch.long, device=self.device)
        rooms = room(self.sizes), room(self.sizes), room(self.lengths) * self.inference.notes, self.batch_size
        self.visits = kernels.Visits(plan, *map(empty, rooms))

    def _derive_marginals(self, visited: Array) -> None:
        self.parts.marginals.copy_(self.parts.gold)
        self.parts.entropies.zero_()
        self.set_plan(visited)
        for number in range(math.ceil(len(visited) / self.batch_size)):
            self.run(kernels.exchange, self.batch_size, self.visits, number, BACK=False)
            self.infer(number)
            self.run(kernels.exchange, self.batch_size, self.visits, number, BACK=True)

    def _score(self, problem: Problem, weights: Tensor, temperature: float) -> Tensor:
        """Five rows for each example, of which the first two are filled."""
        self.prepare(problem)
        table = weights.new_zeros(5, len(self.sizes))
        divisor = weights.new_full((), temperature)
        self.run(kernels.score_all, len(self.sizes), weights, divisor, table, LANES=self.lanes)
        return table

    def _total(self, is_summed: bool, out: Tensor) -> None:
        function, task, warps, _ = self.inference
        task = task._replace(summed=is_summed)
        self.run(kernels.total_all, len(self.sizes), out, warps=warps, INFER=function, TASK=task)


def unit_for(matrix: FeatureMatrix, largest_weight: float) -> float:
    """The least power of two of which any sum over the corpus, of one feature times marginals, fits int64."""
    values = np.abs(matrix.values) if len(matrix.values) else None
    counts = np.bincount(matrix.attributes, values, minlength=1)
    tokens = int(matrix.items[0, -1])
    inputs = 32.0 if matrix.dense.dtype == np.int16 else max(matrix.dense.max(initial=0), -matrix.dense.min(initial=0))
    bound = max(counts.max(), tokens * max(float(inputs), 1.0)) * max(largest_weight, 1e-300)
    return 2.0 ** (math.ceil(math.log2(bound)) - 61)
