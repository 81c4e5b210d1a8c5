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
from structeg.optim.batch import Batch, Closure, dots, flatten
from structeg.optim.certificate import PassBounds
from structeg.optim.eg_solver import EGSolver
from structeg.optim.fused.visit import FusedProblem
from structeg.optim.general.step import Move
from structeg.optim.problem.problem import Problem
from structeg.optim.problem.weights import snapshot
from structeg.optim.route import Route
from structeg.solvers import vertices
from structeg.solvers.printed import Rival
from structeg.structures.chain.base import ChainParts
from structeg.structures.chain.structure import LinearChain
from structeg.structures.common.parts import long_zeros, map_parts, refill
from structeg.structures.contract.base import Structure

_SMOOTHING = 1e-4  # The share of the uniform distribution that is mixed in, since EG never revives a zero.


def move_mass(batch: Batch, marginals: Tensor, direction: Tensor) -> tuple[Move, float]:
    """Take the best step of at most `direction` from the batch's marginals. Returns the whole move and its share."""
    problem = batch.problem
    weighted = direction * batch.column(batch.sample_weights)
    move = Move(problem.weights, batch.transposed(weighted), problem.weight_step)
    share = vertices.line_search(float(dots(weighted, batch.augmented).sum()), float(move.q), 1.0)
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
        vertices.frank_wolfe(fused, ids, self.lag.numpy().reshape(fused.weights.shape), self.steps)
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
        for pair in range(vertices.PAIRS_A_VISIT):
            if pair:
                batch = batch.again(closure)
            marginals = batch.stored().marginals
            best = batch.best(batch.augmented)
            worst = batch.best((-batch.augmented).masked_fill(marginals <= vertices.SUPPORTED, -math.inf))
            most = marginals.masked_fill(worst <= best, 1.0).amin(1, keepdim=True) * worst.amax(1, keepdim=True)
            _, share = move_mass(batch, marginals, (best - worst) * most)
            if not share:
                return

    def update_fused(self, fused: FusedProblem, ids: Array) -> None:
        vertices.smo(fused, ids)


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
