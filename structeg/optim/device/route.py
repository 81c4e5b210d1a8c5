"""Keeps a feature matrix, its duals and its weights on a GPU, where Triton kernels do all of a pass.

Whatever is rare, such as following the curvature, is left to the general route. The two share their duals.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from triton import JITFunction

from structeg.arrays import Array
from structeg.devices import launch, warn_of_failure
from structeg.linear.matrix import FeatureMatrix, part_counts
from structeg.linear.scorer import Scorer
from structeg.linear.triton_product import Matrix
from structeg.optim.batch import Batch, add_implied, dots
from structeg.optim.device import kernels
from structeg.optim.fused.sums import annotate_all
from structeg.optim.general import step
from structeg.optim.general.route import GeneralRoute, ScoredExamples
from structeg.optim.general.triton_step import Step
from structeg.optim.problem.duals import PerExample
from structeg.optim.problem.problem import Problem
from structeg.optim.route import JointSteps, Measurement
from structeg.optim.solver import Solver
from structeg.structures.backends.self_check import PASSED
from structeg.structures.corpus import DeviceInference

BYTES_A_PART = 36  # θ, μ, the scores, the gold indicator and the cost
_EXAMPLES = 4


class DeviceRoute(GeneralRoute):
    """The problem's one parameter is the matrix's weights. `step` takes a whole pass, in batches of `batch_size`."""

    name = "device"
    takes_whole_pass = True
    patience = 10

    def __init__(
        self,
        examples: ScoredExamples,
        scorer: Scorer,
        inference: DeviceInference,
        batch_size: int,
        unit: float,
    ) -> None:
        """Sums of features are held as whole numbers of `unit`."""
        super().__init__(examples)
        self.host_matrix = matrix = scorer.matrix
        self.corpus = scorer.corpus
        self.resident = scorer.resident
        self.inference = inference
        self.unit = unit
        self.sizes = part_counts(matrix)
        self.lengths = np.diff(matrix.items[0])
        self.batch_size = min(batch_size, len(self.sizes))
        self.steps = math.ceil(len(self.sizes) / self.batch_size)
        self.device = scorer.weight.device
        self.parts: kernels.Parts
        self._problem: Problem | None = None
        self._steps: DeviceSteps | None = None
        self._edits = -1  # of the duals, when their marginals were derived

    def step(self, problem: Problem, ids: Array, joint: JointSteps, seed: int) -> None:
        if problem.weights.curvature is not None:
            for first in range(0, len(ids), self.batch_size):
                super().step(problem, ids[first : first + self.batch_size], joint, seed)
            return
        if not problem.duals.visited.any():
            problem.weights.set_parameters_to_iterate()
            closure, gold = self.examples.batch(ids[: self.batch_size])
            step.begin(joint, Batch(problem, closure(), gold, ids[: self.batch_size]), seed)
        if self._steps is None or self._steps.problem is not problem:
            self._steps = DeviceSteps(self, problem, joint.bonus)
        self._steps.update(ids)
        joint.largest = max(joint.largest, min(self.batch_size, len(ids)))

    def inputs_changed(self, problem: Problem) -> bool:
        return False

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

    # For the steps.

    @property
    def lanes(self) -> int:
        return self.inference.task.rows

    def send(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def run(
        self, kernel: JITFunction, programs: int, *arguments: object, warps: int = kernels.WARPS, **constants: object
    ) -> None:
        launch(kernel, (programs,), warps, self.parts.gold, self.matrix, self.parts, *arguments, **constants)

    def infer(self, number: int) -> None:
        function, task, warps, _ = self.inference
        task = task._replace(gradient=True)
        self.run(kernels.infer, self.batch_size, self.visits, number, warps=warps, INFER=function, TASK=task)

    def set_plan(self, ids: Array) -> Array:
        """Send a pass's ids to the device, and return them by step. −1 fills gaps, and replaces repeats."""
        by_step = np.full((self.steps, self.batch_size), -1)
        _, firsts = np.unique(np.arange(len(ids)) // self.batch_size * len(self.sizes) + ids, return_index=True)
        by_step.flat[firsts] = ids[firsts]
        rooms = [
            np.where(by_step < 0, 0, sizes[by_step]) for sizes in (self.sizes, self.lengths * self.inference.notes)
        ]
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
        """Send the gold and the costs to the device, and make room there for the steps."""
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
        """Score all examples. Return a table of five rows, of which `score_all` has filled the first two."""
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
    """Find the least power of two in whose units any sum of one feature times marginals fits int64."""
    values = np.abs(matrix.values) if len(matrix.values) else None
    counts = np.bincount(matrix.attributes, values, minlength=1)
    tokens = int(matrix.items[0, -1])
    inputs = 32.0 if matrix.dense.dtype == np.int16 else max(matrix.dense.max(initial=0), -matrix.dense.min(initial=0))
    bound = max(counts.max(), tokens * max(float(inputs), 1.0)) * max(largest_weight, 1e-300)
    return 2.0 ** (math.ceil(math.log2(bound)) - 61)


class DeviceSteps:
    """Launches a pass as one CUDA graph, and records that again if a tensor that it reads has moved."""

    def __init__(self, route: DeviceRoute, problem: Problem, bonus: Tensor) -> None:
        point = problem.weights.point
        self.route = route
        self.problem = problem
        self.step = Step(point.new_empty(5), bonus, *[point.new_empty(route.batch_size) for _ in range(4)])
        g = torch.zeros_like(point, dtype=torch.long)
        self.weights = kernels.StepWeights(point, torch.empty_like(point), g, point.new_empty(len(problem.duals)))
        self._addresses: list[int] = []
        self._replay: Callable[[], None] | None = None

    def update(self, ids: Array) -> None:
        """Take EG's steps on these ids, which are a whole pass."""
        problem = self.problem
        route = self.route
        weights = problem.weights
        route.prepare(problem)
        examples = problem.duals.per_example(weights.point)
        route.set_plan(ids)
        settings = np.array([problem.temperature, problem.aim, problem.weight_step, weights.threshold, route.unit])
        self.step.settings.copy_(torch.from_numpy(settings), non_blocking=True)
        self.weights.sample_weights.copy_(route.send(problem.duals.sample_weights))
        if weights.stiffness is None:
            self.weights.freedom.fill_(1.0)
        else:
            torch.reciprocal(weights.stiffness, out=self.weights.freedom)

        tensors = tree_leaves((route.matrix, route.parts, route.visits, examples))
        addresses = [tensor.data_ptr() for tensor in tensors if isinstance(tensor, Tensor)]
        if addresses != self._addresses:  # This pass compiles the kernels.
            self._addresses = addresses
            self._replay = None
            self._launch(examples)
        else:
            self._replay = self._replay or recorded(lambda: self._launch(examples), weights.point)
            self._replay()
        problem.duals.note_steps(ids)
        weights.parameters_are_iterate = False

    def _launch(self, examples: PerExample) -> None:
        route = self.route
        for number in range(route.steps):
            shared = route.batch_size, route.visits, number, self.step, self.weights
            route.run(kernels.propose, *shared, examples, LANES=route.lanes, L1=bool(self.problem.weights.l1))
            route.infer(number)
            route.run(kernels.push, *shared, LANES=route.lanes)
            route.run(kernels.share, *shared, LANES=route.lanes)
            route.run(kernels.commit, *shared, examples, LANES=route.lanes)


def recorded(function: Callable[[], None], like: Tensor) -> Callable[[], None]:
    """Record the function's launches as a CUDA graph, without running them, and return its replay."""
    if not like.is_cuda:
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device_of(like), torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="relaxed"):
        function()
    return graph.replay


def works(route: DeviceRoute, solver: Solver) -> bool:
    """Tell whether the device route agrees with the general one on a few examples, and warn if it does not."""
    matrix = route.host_matrix
    problem = solver.problem
    kind = matrix.columns, route.inference.task, len(matrix.values) > 0, matrix.dense.dtype, matrix.dense.shape[1]
    case = DeviceRoute, route.device, kind, problem.objective, bool(problem.weights.l1)
    try:
        if case not in PASSED:
            _compare(route, solver)
            PASSED.add(case)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError) as error:  # Recording a graph may fail too.
        warn_of_failure("the device route", route.device, error)
        return False
    return True


def _compare(route: DeviceRoute, solver: Solver) -> None:
    """Take two steps, of which the second replays a graph, and assert that the general route measures the same."""
    problem = solver.problem
    ids = np.argsort(route.sizes, kind="stable")[len(route.sizes) // 2 :][: min(_EXAMPLES, route.batch_size)]
    for _ in range(2):
        solver.update(route, ids)
    problem.duals.collect()
    with solver.working():
        measured = route.measure(problem, problem.weights.iterate())
        problem.weights.set_parameters_to_iterate()
        closure, gold = route.examples.batch(ids)
        batch = Batch(problem, closure(), gold, ids)
        duals = batch.stored()
        implied = torch.zeros_like(problem.weights.point)
        add_implied(batch, batch.gold - duals.marginals, implied)
        linear = dots(duals.marginals - batch.gold, batch.augmented)
        wanted = batch.loss(problem.objective.temperature), batch.loss(problem.temperature), linear, duals.entropy
        found = [torch.from_numpy(column[ids]).to(implied) for column in measured[:4]]
        sums = route.rebuild(problem), problem.weights.implied()
        torch.testing.assert_close([*found, *sums], [*wanted, implied, implied], rtol=1e-5, atol=1e-5)
