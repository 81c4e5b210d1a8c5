"""Training on incomplete labels, as a series of convex problems. `problem/targets.py` says how each is made.

A round begins with a pass that estimates every soft gold anew, and ends once its gap is small beside what the round
before it gained. An example's new gold is its own dual distribution, given its labels. At the optimum that is the
model's posterior. Before then it is safer than the posterior, since it moves no further than EG's steps have; the
posterior feeds back into the weights, and they diverge. Under the hinge the gold hardens as EG cools.
"""

import math

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.io.state import Json
from structeg.optim.certificate.best import Certificate
from structeg.optim.problem.problem import Problem
from structeg.optim.routes.base import Route
from structeg.optim.routes.fused import FusedRoute
from structeg.optim.step import completion, completion_kernel

_FAR = 0.2  # Above this gap, a round is one pass.
_MOST_EARLY_ROUNDS = 20
_LOOSENESS = 2.0  # A later round ends at a gap of so many times the last move.


class Rounds:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.count = 1
        self.objective: float | None = None  # the true one, at the end of the last round
        self.moved: float | None = None  # by how much of itself that round changed it
        self.is_due = False  # whether the next pass begins a round
        self.visits_all = True  # whether this pass, or the next, is a round's first
        targets = problem.targets
        targets.pending[:] &= problem.ranks.owns(np.arange(len(targets.pending)))
        self._incomplete = targets.offsets >= 0
        self._own = np.flatnonzero(targets.pending)
        self._is_convex = bool(targets.is_fixed[self._incomplete].all())

    def has_settled(self, tol: float) -> bool:
        return self.moved is not None and self.moved <= tol

    def after_pass(self, route: Route, certificate: Certificate, tol: float) -> None:
        self.visits_all = False
        if certificate.gap > max(tol, _FAR) and self.count < _MOST_EARLY_ROUNDS:
            self.is_due = self.visits_all = True
            return
        moved = math.inf if self.moved is None else self.moved
        if certificate.best is None or certificate.gap > max(tol, _LOOSENESS * moved):
            return
        problem = self.problem
        slacks = self._survey(route, certificate.best, completes=False)
        (slack,) = problem.ranks.totals(float(slacks @ problem.duals.sample_weights))
        objective = certificate.primal - problem.C * slack
        if self.objective is not None:
            self.moved = (
                0.0 if self._is_convex else abs(self.objective - objective) / max(objective, self.objective, 1e-300)
            )
        self.objective = objective
        self.is_due = self.visits_all = not (self.has_settled(tol) and (certificate.gap <= tol or self._is_convex))

    def begin(self) -> None:
        self.count += 1
        self.is_due = False
        self.problem.targets.pending[self._own] = True

    def complete_all(self, route: Route, weights: Tensor) -> None:
        """For a solver that visits no single examples. Its weights must then be rebuilt."""
        self._survey(route, weights, True)

    def state_dict(self) -> Json:
        return {name: getattr(self, name) for name in ("count", "objective", "moved", "is_due", "visits_all")}

    def load_state_dict(self, state: Json) -> None:
        vars(self).update({name: state[name] for name in self.state_dict()})

    def share(self) -> Json:
        """What this process alone knows."""
        targets = self.problem.targets
        return {
            "gold": torch.from_numpy(targets.gold[targets.places(self._own)]),
            "pending": torch.tensor(targets.pending),
        }

    def load_shares(self, shares: Json, saved_by: int) -> None:
        """`saved_by` is the number of processes that there were."""
        targets = self.problem.targets
        everyone = np.flatnonzero(self._incomplete)
        for rank, share in shares.items():
            ids = everyone[everyone % saved_by == rank]
            targets.gold[targets.places(ids)] = share["targets"]["gold"].numpy(force=True)
            targets.pending[ids] = share["targets"]["pending"].numpy(force=True)[ids] & self.problem.ranks.owns(ids)

    def _survey(self, route: Route, weights: Tensor, completes: bool) -> Array:
        slacks = np.zeros(len(self._incomplete))
        if isinstance(route, FusedRoute):
            completion_kernel.survey(route.for_kernels(self.problem, weights, 0.0), self._own, completes, slacks)
            return slacks
        self.problem.weights.set_parameters(weights)
        for batch in route.batches(self.problem, graph=False):
            if completes:
                completion.complete(batch)
            else:
                slacks[batch.ids] = completion.slacks(batch).numpy(force=True)
        return slacks
