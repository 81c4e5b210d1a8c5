"""The rivals whose duals are marginals.

They are block-coordinate Frank-Wolfe (Lacoste-Julien, Jaggi, Schmidt and Pletscher 2013), factored SMO for chains
(Taskar, Guestrin and Koller 2003), and the hybrid that goes on from SMO with EG.
"""

import math

import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError, as_whole
from structeg.io.state import Json
from structeg.kernels.jit import helper, inline, kernel
from structeg.kernels.semirings import MAX
from structeg.kernels.simd import LANES, above, largest, load, maximum, splat, store, where
from structeg.kernels.vectors import NEVER, combine, dot
from structeg.linear.matrix import FeatureMatrix
from structeg.linear.product import Table, close_table, count_rows, open_table, push
from structeg.optim.batch import Batch, Closure, dots, flatten
from structeg.optim.certificate import PassBounds
from structeg.optim.eg_solver import EGSolver
from structeg.optim.fused.visit import (
    Buffers,
    Constants,
    DualArrays,
    FusedProblem,
    buffers_in,
    following,
    load_marginals,
    open_visits,
    pack,
    prefetch_example,
    score_example,
)
from structeg.optim.general.step import Move
from structeg.optim.problem.problem import Problem
from structeg.optim.problem.weights import snapshot
from structeg.optim.route import Route
from structeg.solvers.printed import Rival
from structeg.structures.chain.base import ChainParts
from structeg.structures.chain.structure import LinearChain
from structeg.structures.common.parts import long_zeros, map_parts, refill
from structeg.structures.contract.base import Structure
from structeg.structures.corpus import Corpus, Workspace, infer

_SMOOTHING = 1e-4  # The share of the uniform distribution that is mixed in, since EG never revives a zero.
PAIRS_A_VISIT = 4  # SMO's steps on one example before it moves on.
SUPPORTED = 1e-12  # A marginal below this counts as 0.


def move_mass(batch: Batch, marginals: Tensor, direction: Tensor) -> tuple[Move, float]:
    """Take the best step of at most `direction` from the batch's marginals. Returns the whole move and its share."""
    problem = batch.problem
    weighted = direction * batch.column(batch.sample_weights)
    move = Move(problem.weights, batch.transposed(weighted), problem.weight_step)
    share = line_search(float(dots(weighted, batch.augmented).sum()), float(move.q), 1.0)
    batch.store(marginals + share * direction)
    move.commit(share)
    return move, share


class FrankWolfeSolver(Rival):
    name = "FrankWolfe"
    hinge_only = True

    def __init__(self, problem: Problem, tol: float, seed: int | None) -> None:
        super().__init__(problem, tol, seed)
        problem.duals.holds_marginals = True
        # Step k's iterate has weight k. The average is then w − lag / Σk, and a step touches only its own features.
        self.steps = 0
        self.lag = long_zeros(len(problem.weights.point), problem.weights.point.device)

    def update_batch(self, batch: Batch, closure: Closure) -> None:
        marginals = batch.stored().marginals
        move, share = move_mass(batch, marginals, batch.best(batch.augmented) - marginals)
        move.add_to(self.lag, share * self.steps * (self.steps + 1) / 2)
        self.steps += 1

    def update_fused(self, fused: FusedProblem, ids: Array) -> None:
        frank_wolfe(fused, ids, self.lag.numpy().reshape(fused.weights.shape), self.steps)
        self.steps += len(ids)

    def mean_weights(self, iterate: Tensor) -> Tensor | None:
        total = max(self.steps * (self.steps + 1) / 2, 1)
        return torch.sub(iterate, self.lag, alpha=1 / total, out=self.problem.weights.buffer("mean"))

    def method_state(self) -> Json:
        return {"steps": self.steps, "lag": snapshot(self.lag)}

    def load_method_state(self, state: Json) -> None:
        self.steps = state["steps"]
        self.lag.copy_(state["lag"])


class SMOSolver(Rival):
    name = "SMO"
    hinge_only = True

    def __init__(self, problem: Problem, tol: float, seed: int | None) -> None:
        super().__init__(problem, tol, seed)
        _hold_edge_marginals(problem)

    def update_batch(self, batch: Batch, closure: Closure) -> None:
        for pair in range(PAIRS_A_VISIT):
            if pair:
                batch = batch.again(closure)
            marginals = batch.stored().marginals
            best = batch.best(batch.augmented)
            worst = batch.best((-batch.augmented).masked_fill(marginals <= SUPPORTED, -math.inf))
            most = marginals.masked_fill(worst <= best, 1.0).amin(1, keepdim=True) * worst.amax(1, keepdim=True)
            _, share = move_mass(batch, marginals, (best - worst) * most)
            if not share:
                return

    def update_fused(self, fused: FusedProblem, ids: Array) -> None:
        smo(fused, ids)


class SMOThenEGSolver(SMOSolver, EGSolver):
    """Takes SMO's steps for `smo_passes`, and then EG's."""

    name = "SMOThenEG"

    def __init__(self, problem: Problem, tol: float, seed: int | None, smo_passes: int = 5) -> None:
        self.smo_passes = as_whole("smo_passes", smo_passes)
        EGSolver.__init__(self, problem, tol, seed, may_change_strategy=False)
        _hold_edge_marginals(problem)

    def step(self, route: Route, ids: Array) -> None:
        if self.problem.duals.holds_marginals:
            SMOSolver.step(self, route, ids)
        else:
            EGSolver.step(self, route, ids)

    def advance(self, route: Route, measured: PassBounds) -> None:
        if not self.problem.duals.holds_marginals:
            super().advance(route, measured)
        elif self.passes + 1 >= self.smo_passes:
            self._switch_to_eg(route)

    def load_method_state(self, state: Json) -> None:
        super().load_method_state(state)
        self.problem.duals.holds_marginals = self.problem.temperature == 0

    def _switch_to_eg(self, route: Route) -> None:
        """Replace the marginals by a θ that nearly has them, and set τ from the gap."""
        problem = self.problem
        for batch in route.batches(problem, graph=False):
            uniform, _ = batch.distribution(torch.zeros_like(batch.gold))
            mixed = torch.lerp(batch.stored().marginals, uniform, _SMOOTHING)
            chain = batch.structure
            assert isinstance(chain, LinearChain)
            batch.store(flatten(potentials_of(chain, refill(chain.potentials, batch.unflatten(mixed)))))
        problem.duals.holds_marginals = False
        # EG's own runs reach this gap at about this temperature.
        problem.temperature = max(0.4 * self.bounds.certificate.gap, 1e-6)
        problem.duals.step_sizes[:] = 0.1 / problem.temperature
        problem.weights.reset(route.rebuild(problem), 0.0)


def potentials_of(chain: LinearChain, marginals: ChainParts) -> ChainParts:
    """Return a θ with these marginals: log p(y₁), and log p(y_t | y_{t−1}) on each edge."""
    first = (chain.mask.cumsum(1) == 1)[..., None]
    conditional = marginals.transitions / marginals.transitions.sum(3, keepdim=True)
    emissions, transitions = (p.log().nan_to_num(0.0, 0.0, 0.0) for p in (marginals.emissions * first, conditional))
    return map_parts(torch.zeros_like, marginals)._replace(emissions=emissions, transitions=transitions)


def _stepwise(structure: Structure) -> Structure:
    """Return the chain with a matrix for each step, so that each edge has marginals of its own."""
    if not isinstance(structure, LinearChain):
        raise InputError(f"SMO trains linear chains, got {type(structure).__name__}; use EG or FrankWolfe")
    parts = structure.potentials
    if parts.transitions.dim() == 3:
        parts = parts._replace(transitions=parts.transitions[:, None].expand(-1, parts.emissions.shape[1] - 1, -1, -1))
    return structure.with_potentials(parts)


def _hold_edge_marginals(problem: Problem) -> None:
    problem.duals.holds_marginals = True
    problem.duals.refactor = _stepwise
    problem.temperature = 0.0


@inline
def line_search(lin: float, q: float, most: float) -> float:
    """Return the γ from 0 to `most` that maximises γ·lin − γ²·q/2."""
    return 0.0 if lin <= 0 else most if q * most <= lin else lin / q


@kernel
def frank_wolfe(fused: FusedProblem, ids: Array, lag: Array, steps: int) -> None:
    """Move mass to each example's best structure from all others.

    `lag` gathers Σ_k k(k − 1)/2 · Δw_k for the weighted average, where `steps` came before this call.
    """
    matrix, corpus, _, duals, constants = fused
    lags = open_table(matrix, lag)
    table, memory, work = open_visits(fused, ids)
    for n, i in enumerate(ids):
        buffers = buffers_in(memory, count_rows(matrix, i))
        prefetch_example(matrix, following(ids, n), duals)
        _find_best(matrix, corpus, table, duals, constants, i, buffers, work)
        combine(buffers.new_marginals, 1.0, buffers.marginals, -1.0, buffers.spare)
        scale = constants.weight_step * duals.sample_weights[i]
        share = _move_mass(matrix, table, duals, i, scale, 1.0, buffers)
        if share:
            push(matrix, i, buffers.spare, -scale * share * (steps + n) * (steps + n + 1) / 2, lags, 0.0)
    close_table(matrix, table)
    close_table(matrix, lags)


@kernel
def smo(fused: FusedProblem, ids: Array) -> None:
    """Move mass to each example's best structure from its worst supported one, a few times over."""
    matrix, corpus, _, duals, constants = fused
    table, memory, work = open_visits(fused, ids)
    for n, i in enumerate(ids):
        buffers = buffers_in(memory, count_rows(matrix, i))
        prefetch_example(matrix, following(ids, n), duals)
        scale = constants.weight_step * duals.sample_weights[i]
        for _ in range(PAIRS_A_VISIT):
            _find_best(matrix, corpus, table, duals, constants, i, buffers, work)
            most = _find_worst(corpus, i, buffers, work)
            combine(buffers.new_marginals, 1.0, buffers.trial, -1.0, buffers.spare)
            if not _move_mass(matrix, table, duals, i, scale, most, buffers):
                break
    close_table(matrix, table)


@helper
def _find_best(
    matrix: FeatureMatrix,
    corpus: Corpus,
    table: Table,
    duals: DualArrays,
    constants: Constants,
    i: int,
    buffers: Buffers,
    work: Workspace,
) -> None:
    """Write example i's duals to `marginals`, and its best structure under ℓ + s to `new_marginals`."""
    score_example(matrix, corpus, i, i, table, constants, buffers)
    load_marginals(matrix, corpus, i, duals, buffers, work)
    combine(buffers.augmented, 1.0, buffers.constraints, 1.0, buffers.spare)
    infer(corpus, i, buffers.spare, work, buffers.new_marginals, MAX, True)


@helper
def _find_worst(corpus: Corpus, i: int, buffers: Buffers, work: Workspace) -> float:
    """Write the worst structure that the marginals support to `trial`. Return the most mass that it has."""
    rows, width = buffers.spare.shape
    for row in range(rows):
        for k in range(0, width, LANES):
            supported = above(load(buffers.marginals, (row, k)), SUPPORTED)
            store(buffers.spare, (row, k), where(supported, 0.0 - load(buffers.augmented, (row, k)), NEVER))
    if infer(corpus, i, buffers.spare, work, buffers.trial, MAX, True) == NEVER:
        return 0.0
    negated_least = splat(-1.0)
    for row in range(rows):
        for k in range(0, width, LANES):
            given_up = above(load(buffers.trial, (row, k)), load(buffers.new_marginals, (row, k)))
            negated_least = maximum(where(given_up, 0.0 - load(buffers.marginals, (row, k)), NEVER), negated_least)
    return -largest(negated_least)


@helper
def _move_mass(
    matrix: FeatureMatrix,
    table: Table,
    duals: DualArrays,
    i: int,
    scale: float,
    most: float,
    buffers: Buffers,
) -> float:
    """Take the best step of at most `most` along the direction in `spare`, and return its length."""
    direction = buffers.spare
    lin = dot(direction, buffers.augmented)
    share = 0.0
    if lin > SUPPORTED and most > 0 and scale > 0:
        # The longest step is pushed first, since q comes with it.
        growth = push(matrix, i, direction, -scale * most, table, 0.0)
        q = (growth / (scale * most) + 2 * dot(direction, buffers.scores)) / most
        share = line_search(lin, q, most)
        if share < most:
            push(matrix, i, direction, scale * (most - share), table, 0.0)
    if share or not duals.visited[i]:
        combine(buffers.marginals, 1.0, direction, share, buffers.marginals)
        pack(matrix, i, buffers.marginals, duals.theta, duals.offsets[i])
        duals.visited[i] = True
    return share
