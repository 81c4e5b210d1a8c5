"""EG's joint steps on the device route. A step is five launches, and a pass replays them as one CUDA graph.

    propose   ℓ + s at the present weights, and from it the trial θ
    infer     the trial's marginals and entropy; the only one that knows the structure
    push      lin for each example, and g = Σ Φᵀ Δμ
    share     each example's share of q, from how much g lowers the scores that it raised
    commit    if the dual does not fall, keep θ and μ and move the weights; adapt ρ, and zero g

Under an L1 term, q is that of the problem without it, which is no less.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils._pytree import tree_leaves

from structeg.arrays import Array
from structeg.kernels.tiles import NEVER, finite, flag, kernel
from structeg.linear import triton_product as product
from structeg.linear.triton_product import Matrix
from structeg.optim.problem.mirror import PerExample
from structeg.optim.problem.problem import Problem
from structeg.optim.routes.device import DeviceRoute
from structeg.optim.routes.device_kernels import BLOCK, Parts, Visits, extent, plain, planned, tile
from structeg.optim.step import triton_rules
from structeg.optim.step.triton_rules import Step

_WEIGHT_STEP = tl.constexpr(2)  # places in the step's settings
_THRESHOLD = tl.constexpr(3)
_UNIT = tl.constexpr(4)


class _Weights(NamedTuple):
    point: Any
    freedom: Any  # 1 / stiffness
    g: Any  # int64, and 0 between steps
    sample_weights: Any


@triton.jit
def _shrunk(table: tl.tuple, places: tl.tensor, exist: tl.tensor) -> tl.tensor:
    point, freedom, threshold = table
    weights = tl.load(point + places, exist, 0.0)
    bound = threshold * tl.load(freedom + places, exist, 0.0)
    return weights - tl.minimum(tl.maximum(weights, -bound), bound)


@kernel
def _propose(
    matrix: Matrix,
    parts: Parts,
    visits: Visits,
    number: int,
    step: Step,
    weights: _Weights,
    examples: PerExample,
    LANES: tl.constexpr,
    L1: tl.constexpr,
) -> None:
    i = planned(visits, number, 0)
    offset, count = extent(matrix, parts, i)
    trial = visits.trial + planned(visits, number, 1)
    is_first, step_size, bonus = triton_rules.begin_visit(step, examples, i)
    tl.store(step.weights + tl.program_id(0), tl.load(weights.sample_weights + i, i >= 0, 0.0))
    table = weights.point, weights.freedom, tl.load(step.settings + _THRESHOLD)
    for first in range(0, count, BLOCK // LANES):
        rows, place, inside = tile(matrix, i, first, count, LANES)
        costs = tl.load(parts.costs + offset + place, inside, NEVER)
        augmented = product.score(matrix, rows, _shrunk if L1 else plain, table, LANES) + finite(costs)
        theta = tl.load(parts.theta + offset + place, inside & flag(~is_first), 0.0)
        gold = tl.load(parts.gold + offset + place, inside, 0.0)
        stepped = triton_rules.proposed(step, theta, augmented, gold, step_size, bonus)
        tl.store(parts.augmented + offset + place, augmented, inside)
        tl.store(trial + place, tl.where(costs > NEVER, stepped, NEVER), inside)


@triton.jit
def _change(parts: Parts, visits: Visits, offset: tl.tensor, slot: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(visits.marginals + slot, inside, 0.0) - tl.load(parts.marginals + offset, inside, 0.0)


@kernel
def _push(
    matrix: Matrix, parts: Parts, visits: Visits, number: int, step: Step, weights: _Weights, LANES: tl.constexpr
) -> None:
    b = tl.program_id(0)
    i = planned(visits, number, 0)
    offset, count = extent(matrix, parts, i)
    slot = planned(visits, number, 1)
    factor = tl.load(step.weights + b) / tl.load(step.settings + _UNIT)
    terms = tl.zeros([BLOCK // LANES, LANES], tl.float64)
    for first in range(0, count, BLOCK // LANES):
        rows, place, inside = tile(matrix, i, first, count, LANES)
        change = _change(parts, visits, offset + place, slot + place, inside)
        terms += change * tl.load(parts.augmented + offset + place, inside, 0.0)
        product.push(matrix, rows, change * factor, weights.g, LANES)
    entropy = tl.load(visits.entropies + b, i >= 0, 0.0) - tl.load(parts.entropies + i, i >= 0, 0.0)
    tl.store(step.gains + b, tl.sum(terms) + tl.load(step.settings) * entropy)


@triton.jit
def _fall(weights: _Weights, places: tl.tensor, exist: tl.tensor) -> tl.tensor:
    return tl.load(weights.g + places, exist, 0).to(tl.float64) * tl.load(weights.freedom + places, exist, 0.0)


@kernel
def _share(
    matrix: Matrix, parts: Parts, visits: Visits, number: int, step: Step, weights: _Weights, LANES: tl.constexpr
) -> None:
    i = planned(visits, number, 0)
    offset, count = extent(matrix, parts, i)
    slot = planned(visits, number, 1)
    terms = tl.zeros([BLOCK // LANES, LANES], tl.float64)
    for first in range(0, count, BLOCK // LANES):
        rows, place, inside = tile(matrix, i, first, count, LANES)
        change = _change(parts, visits, offset + place, slot + place, inside)
        terms += change * product.score(matrix, rows, _fall, weights, LANES)
    scale = tl.load(step.settings + _WEIGHT_STEP) * tl.load(step.settings + _UNIT)
    tl.store(step.shares + tl.program_id(0), tl.sum(terms) * scale)


@triton.jit
def _drain(given: tl.tuple, places: tl.tensor, exist: tl.tensor) -> None:
    """Whoever takes an entry of g first applies it, and leaves a zero."""
    weights, scale = given
    taken = tl.atomic_xchg(weights.g + places, tl.zeros(places.shape, tl.int64), exist, sem="relaxed")
    moves = exist & (taken != 0)
    fall = taken.to(tl.float64) * tl.load(weights.freedom + places, moves, 0.0) * scale
    tl.atomic_add(weights.point + places, -fall, moves, sem="relaxed")


@kernel
def _commit(
    matrix: Matrix,
    parts: Parts,
    visits: Visits,
    number: int,
    step: Step,
    weights: _Weights,
    examples: PerExample,
    LANES: tl.constexpr,
) -> None:
    b = tl.program_id(0)
    i = planned(visits, number, 0)
    offset, count = extent(matrix, parts, i)
    slot = planned(visits, number, 1)
    lin, first_lin = triton_rules.weighted_sums(step, step.gains)
    q, first_q = triton_rules.weighted_sums(step, step.shares)
    accepted = flag(triton_rules.acceptable(lin, q))
    scale = tl.where(accepted, tl.load(step.settings + _WEIGHT_STEP) * tl.load(step.settings + _UNIT), 0.0)
    triton_rules.adapt_bonus(step, first_lin, first_q)
    product.visit_dense(matrix, _drain, (weights, scale), LANES)
    for first in range(0, count, BLOCK // LANES):
        rows, place, inside = tile(matrix, i, first, count, LANES)
        product.visit_attributes(matrix, rows, _drain, (weights, scale), LANES)
        kept = inside & accepted
        tl.store(parts.theta + offset + place, finite(tl.load(visits.trial + slot + place, kept, 0.0)), kept)
        tl.store(parts.marginals + offset + place, tl.load(visits.marginals + slot + place, kept, 0.0), kept)
    if i >= 0:
        tl.store(parts.entropies + i, tl.load(visits.entropies + b), accepted)
        triton_rules.end_visit(step, examples, i, tl.load(step.shares + b), accepted)


class DeviceSteps:
    """It owns what the graph's kernels read, and records the graph again if any other tensor has moved."""

    def __init__(self, route: DeviceRoute, problem: Problem, bonus: Tensor) -> None:
        point = problem.weights.point
        self.route = route
        self.problem = problem
        self.step = Step(point.new_empty(5), bonus, *[point.new_empty(route.batch_size) for _ in range(4)])
        g = torch.zeros_like(point, dtype=torch.long)
        self.weights = _Weights(point, torch.empty_like(point), g, point.new_empty(len(problem.duals)))
        self._addresses: list[int] = []
        self._replay: Callable[[], None] | None = None

    def update(self, ids: Array, aim: float) -> None:
        problem = self.problem
        route = self.route
        weights = problem.weights
        route.prepare(problem)
        examples = problem.duals.per_example(weights.point)
        route.set_plan(ids)
        settings = np.array([problem.temperature, aim, problem.weight_step, weights.threshold, route.unit])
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
            route.run(_propose, *shared, examples, LANES=route.lanes, L1=bool(self.problem.weights.l1))
            route.infer(number)
            route.run(_push, *shared, LANES=route.lanes)
            route.run(_share, *shared, LANES=route.lanes)
            route.run(_commit, *shared, examples, LANES=route.lanes)


def recorded(function: Callable[[], None], like: Tensor) -> Callable[[], None]:
    """Its launches as a CUDA graph. Recording runs none of them."""
    if not like.is_cuda:
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device_of(like), torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="relaxed"):
        function()
    return graph.replay
