"""Takes exponentiated gradient steps on the dual, with a step size for each example."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from structeg.arrays import Array
from structeg.errors import check_positive
from structeg.io import migrations
from structeg.io.state import Json
from structeg.optim.certificate import CHANGED, MOST_DRIFT, Certificate, PassBounds
from structeg.optim.problem.problem import Problem
from structeg.optim.route import JointSteps, Measurement, Route
from structeg.optim.solver import PROCESSES, Solver
from structeg.optim.strategies.base import FIRST_TEMPERATURE, FinishedPass, Strategy
from structeg.optim.strategies.curvature import FollowingCurvature
from structeg.optim.strategies.plain import Plain
from structeg.optim.strategies.whole_batch import WholeBatch
from structeg.report import Report

_FAR = 0.2  # Above this gap, a round is one pass.
_MOST_EARLY_ROUNDS = 20
_DRIFT_EVERY = 12  # passes
_MOST_FLOAT32_KAPPA = 200.0  # The weights' rounding reaches w(α) times 1 + κ.
_LOOSENESS = 2.0  # A later round ends at a gap of so many times the last move.


class EGSolver(Solver):
    """Takes EG's steps on a route, and lets its strategy prepare each pass."""

    name = "EG"

    def __init__(self, problem: Problem, tol: float, seed: int | None, may_change_strategy: bool = True) -> None:
        """Start on the plain strategy. Without `may_change_strategy` it stays there, with one strength."""
        super().__init__(problem, tol, seed)
        problem.temperature = problem.objective.temperature or FIRST_TEMPERATURE
        self.may_change_strategy = may_change_strategy
        self.strategy: Strategy = Plain(problem, may_change_strategy)
        self.joint = JointSteps(problem.weights.point.device)
        self.rounds = Rounds(problem) if len(problem.targets.offsets) else None  # for incomplete labels

    @property
    def method(self) -> str:
        return self.strategy.method if self.strategy.method and self.passes > 1 else self.name

    @property
    def fixes_sample_weights(self) -> bool:
        """Whether an example's weight must stay. Without steps, all duals are renewed before a step has told it."""
        return self.strategy.takes_steps

    def update(self, route: Route, ids: Array) -> None:
        if self.rounds is not None and self.rounds.is_due:
            self._begin_round(self.rounds, route)
        if self.strategy.takes_steps:
            super().update(route, ids)

    def step(self, route: Route, ids: Array) -> None:
        route.step(self.problem, ids, self.joint, self.seed)

    def order(self, random: np.random.Generator) -> Array:
        """Return the visits of a pass. The first pass of a round visits every example once."""
        if self.rounds is not None and self.rounds.visits_all:
            return random.permutation(self.problem.local_ids())
        return super().order(random)

    def settle(self, route: Route) -> Measurement | None:
        self.joint.check()
        return self.strategy.settle(route)

    def advance(self, route: Route, measured: PassBounds) -> None:
        if measured.inputs_changed:
            self.forget_progress()
        certificate = self.bounds.certificate
        if self.problem.weights.is_float32 and self._has_drifted(route):
            self.to_float64(route)
            self.bounds.forget_duals()
            measured = self.bounds.evaluate(route)
            self.bounds.confirm(route, measured, self.tol)
        if self.rounds is not None:
            self.rounds.after_pass(route, certificate, self.tol)
        counts = self.passes, certificate.gap, self.tol, self.seed, self.revisits, self.joint.largest
        self.strategy = self.strategy.advance(FinishedPass(route, measured, *counts, partial(self.to_float64, route)))

    def to_float64(self, route: Route) -> None:
        """Go on in float64 from the duals, if the weights have been in float32."""
        weights = self.problem.weights
        if weights.is_float32 or weights.needs_rebuilding:
            weights.set_precision(torch.float64)
            weights.needs_rebuilding = False
            self.bounds.certificate.best = weights.copy_of(self.bounds.certificate.best)
            self.bounds.averages.forget()
            self.strategy.suit_route(route)
            weights.reset(route.implied(self.problem), weights.kappa)

    def _has_drifted(self, route: Route) -> bool:
        """Tell whether float32 has moved w(α) too far. That is measured now and then, and at a claim to converge."""
        if self.problem.weights.kappa > _MOST_FLOAT32_KAPPA:
            return True
        if (self.passes + 1) % _DRIFT_EVERY == 0:
            self.bounds.rebuilt(route, self.problem.weights.implied(), CHANGED)
            return self.bounds.drift > MOST_DRIFT / 2
        return self.bounds.drift > MOST_DRIFT

    def audit_duals(self, route: Route) -> None:
        if not self.strategy.rebuilds_weights:
            super().audit_duals(route)
        if self.problem.weights.needs_rebuilding:
            self.to_float64(route)
        self.strategy.suit_route(route)

    def refresh(self, route: Route) -> None:
        """Rebuild the weights from the duals, after the inputs have changed."""
        with self.working():
            self.strategy = self.strategy.refresh(route, self.bounds.certificate.best, self.seed)
            self._restart()

    def relayout(self, route: Route) -> None:
        """Go on after the examples' parts have changed and the parameters have grown. The bounds still hold."""
        weights = self.problem.weights
        weights.lengthen()
        self.bounds.lengthen()
        self.strategy.suit_route(route)
        weights.reset(route.rebuild(self.problem), weights.kappa)
        self.set_parameters_to_certified()

    def warm_start(self, C: float) -> None:
        """Go on to another C from the present duals."""
        check_positive("C", C)
        problem = self.problem
        problem.duals.collect()
        ratio = C / problem.C
        problem.C = float(C)
        with self.working():
            self.strategy.change_C(ratio, self.bounds.certificate.best)
            self._restart()

    def adopt(self, state: Json, origins: Array, sizes: Array, route: Route) -> int:
        """Start from an earlier run's duals. Example i was `origins[i]` there, or is new if that is −1.

        Any θ of the right size is a valid start, so the certificate never depends on the match. Returns how many fit.
        """
        state = migrations.current_optimizer(state)
        problem = self.problem
        ids = problem.local_ids()
        if self.rounds is not None:  # An incomplete example's duals belong to a gold that this run lacks.
            origins = np.where(problem.targets.offsets < 0, origins, -1)
        self.strategy.earlier_weights = state["certificate"]["best"]
        with self.working():
            problem.duals.reserve(ids, sizes[ids])
            for share in state["ranks"].values():
                problem.duals.adopt(share["duals"], ids[origins[ids] >= 0], origins)
            (count,) = problem.ranks.totals(problem.duals.visited.sum())
            if count:
                self.strategy.reheat(min(problem.temperature, state["progress"]["temperature"]))
                problem.weights.recentre(self.bounds.certificate.best, route.implied(problem), 0.0)
                self._restart()
                self.prioritise(self.bounds.evaluate(route))  # The first pass then goes mostly to the new examples.
                self.bounds.forget()
        return int(count)

    def forget(self) -> None:
        super().forget()
        self.strategy.forget()

    def forget_progress(self) -> None:
        self.strategy.forget_progress()

    def method_state(self) -> Json:
        rounds = None if self.rounds is None else self.rounds.state_dict()
        return self.strategy.state_dict() | {"rounds": rounds, "joint": self.joint.state_dict()}

    def load_method_state(self, state: Json) -> None:
        if self.rounds is not None:
            self.rounds.load_state_dict(state["rounds"])
        self.joint.load_state_dict(state["joint"])
        self.problem.weights.curvature = None
        if state.get("whole_batch"):
            self.strategy = WholeBatch.restore(self.problem, state["whole_batch"])
        elif state.get("curvature"):
            self.strategy = FollowingCurvature.restore(self.problem, state["curvature"])
        else:
            self.strategy = plain = Plain(self.problem, self.may_change_strategy)
            plain.load_state_dict(state)

    def load_state_dict(self, state: Json) -> None:
        super().load_state_dict(state)
        if self.rounds is not None:
            self.rounds.load_shares(state["ranks"], state["settings"][PROCESSES])

    def _share(self) -> Json:
        return super()._share() | ({} if self.rounds is None else {"targets": self.rounds.share()})

    def _report(self, seconds: float) -> Report:
        report = super()._report(seconds)
        if self.rounds is None:
            return report
        converged = report.converged and self.rounds.has_settled(self.tol)
        return replace(report, converged=converged, rounds=self.rounds.count, moved=self.rounds.moved)

    def _begin_round(self, rounds: "Rounds", route: Route) -> None:
        """Begin a round. Where visits move the weights one by one, each takes up its new gold, so they never jump."""
        rounds.begin()
        best = self.bounds.certificate.best
        if best is None or self.strategy.moves_one_by_one:
            self.forget()
            return
        with self.working():
            route.complete(self.problem, best)
        self.refresh(route)

    def _restart(self) -> None:
        self.problem.weights.set_parameters_to_iterate()
        self.forget()


class Rounds:
    """Trains on incomplete labels as a series of convex problems, which `Targets` describes.

    A round begins with a pass that estimates every soft gold anew, and ends once its gap is small beside what the round
    before it gained. An example's new gold is its own dual distribution, given its labels. At the optimum that is the
    model's posterior. Before then it is safer than the posterior, since it moves no further than EG's steps have; the
    posterior feeds back into the weights, and they diverge. Under the hinge the gold hardens as EG cools.
    """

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
        self._ids = problem.incomplete_ids()
        self._is_convex = bool(targets.is_fixed[self._incomplete].all())

    def has_settled(self, tol: float) -> bool:
        return self.moved is not None and self.moved <= tol

    def after_pass(self, route: Route, certificate: Certificate, tol: float) -> None:
        """End the round if its gap is small enough, and decide whether another follows."""
        self.visits_all = False
        if certificate.gap > max(tol, _FAR) and self.count < _MOST_EARLY_ROUNDS:
            self.is_due = self.visits_all = True
            return
        moved = math.inf if self.moved is None else self.moved
        if certificate.best is None or certificate.gap > max(tol, _LOOSENESS * moved):
            return
        problem = self.problem
        slacks = route.slacks(problem, certificate.best)
        (slack,) = problem.ranks.totals(float(slacks @ problem.duals.sample_weights))
        objective = certificate.primal - problem.C * slack
        if self.objective is not None:
            change = 0.0 if self._is_convex else abs(self.objective - objective)
            self.moved = change / max(objective, self.objective, 1e-300)
        self.objective = objective
        self.is_due = self.visits_all = not (self.has_settled(tol) and (certificate.gap <= tol or self._is_convex))

    def begin(self) -> None:
        self.count += 1
        self.is_due = False
        self.problem.targets.pending[self._ids] = True

    def state_dict(self) -> Json:
        return {name: getattr(self, name) for name in ("count", "objective", "moved", "is_due", "visits_all")}

    def load_state_dict(self, state: Json) -> None:
        vars(self).update({name: state[name] for name in self.state_dict()})

    def share(self) -> Json:
        """Return the soft gold of this process's examples, for a saved state."""
        targets = self.problem.targets
        return {
            "gold": torch.from_numpy(targets.gold[targets.places(self._ids)]),
            "pending": torch.tensor(targets.pending),
        }

    def load_shares(self, shares: Json, saved_by: int) -> None:
        """Load the soft gold from the shares that `saved_by` processes have saved."""
        targets = self.problem.targets
        everyone = np.flatnonzero(self._incomplete)
        for rank, share in shares.items():
            ids = everyone[everyone % saved_by == rank]
            targets.gold[targets.places(ids)] = share["targets"]["gold"].numpy(force=True)
            targets.pending[ids] = share["targets"]["pending"].numpy(force=True)[ids] & self.problem.ranks.owns(ids)
