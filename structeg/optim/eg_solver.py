"""Exponentiated gradient steps on the dual, with a step size for each example."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from structeg.arrays import Array
from structeg.devices import LaunchError, has_triton, warn_of_failure
from structeg.errors import check_positive
from structeg.io import migrations
from structeg.io.state import Json
from structeg.optim.certificate.bounds import PassBounds
from structeg.optim.problem.problem import Problem
from structeg.optim.problem.weights import assign
from structeg.optim.proximal.curvature_schedule import CurvatureSchedule, is_slow
from structeg.optim.proximal.first_step import first_bonus, set_first_term
from structeg.optim.proximal.schedule import Schedule
from structeg.optim.proximal.strengths import may_need_strengths, strengths_for
from structeg.optim.rounds import Rounds
from structeg.optim.routes.base import Measurement, Route
from structeg.optim.routes.batch import Batch, Closure
from structeg.optim.routes.visit import FusedProblem
from structeg.optim.solver import PROCESSES, Solver
from structeg.optim.step import completion, completion_kernel, groups, kernel, tensors
from structeg.optim.whole_batch.search import WholeBatch, can_precondition, may_suit_whole_batch
from structeg.report import Report

if TYPE_CHECKING:
    from structeg.optim.routes.device import DeviceRoute
    from structeg.optim.step.device import DeviceSteps


class EGSolver(Solver):
    name = "EG"
    may_turn = True  # to strengths, whole-batch steps or the curvature; until the last has been tried

    def __init__(self, problem: Problem, tol: float, seed: int | None) -> None:
        super().__init__(problem, tol, seed)
        self.schedule = Schedule(problem)
        self.curvature_schedule: CurvatureSchedule | None = None  # in place of `schedule`, if that proves slow
        self.whole_batch: WholeBatch | None = None  # in place of all steps, if those cannot be small
        self.joint = tensors.JointSteps(problem.weights.point.device)
        self.rounds = Rounds(problem) if len(problem.targets.offsets) else None  # for incomplete labels
        self._on_device: DeviceSteps | None = None
        self._tries_triton = True
        self._adopted_weights: Tensor | None = None  # Whole-batch steps start from weights, and not from duals.
        self.gaps: list[float] = []  # after each pass, since the problem last changed
        self.aim = 0.7 if problem.objective.temperature else 1.0  # the share of the best step along its line to take

    @property
    def method(self) -> str:
        return "L-BFGS" if self.whole_batch is not None and self.passes > 1 else self.name

    @property
    def fixes_sample_weights(self) -> bool:
        """Whole-batch steps renew all duals, also of examples whose weights no step has told yet."""
        return self.whole_batch is None

    def update(self, route: Route, ids: Array) -> None:
        if self.rounds is not None and self.rounds.is_due:
            self._begin_round(self.rounds, route)
        if self.whole_batch is None:
            super().update(route, ids)

    def order(self, random: np.random.Generator) -> Array:
        """The first pass of a round visits every example."""
        if self.rounds is not None and self.rounds.visits_all:
            return random.permutation(self.problem.ranks.own(len(self.problem.duals)))
        return super().order(random)

    def update_fused(self, fused: FusedProblem, ids: Array) -> None:
        problem = self.problem
        if self._has_pending(ids):
            completion_kernel.complete_and_update(fused, ids, self.aim)
        elif self.curvature_schedule is not None:
            groups.update_in_groups(problem, self.curvature_schedule.curvature, fused, ids, self.aim)
        else:
            kernel.update(fused, ids, self.aim)

    def update_batch(self, batch: Batch, closure: Closure) -> None:
        if self._has_pending(batch.ids):
            completion.complete_and_follow(batch)
            batch = Batch(self.problem, closure(), batch.labels, batch.ids)
        if not self.problem.duals.visited.any():
            self._begin(batch)
        if self._tries_triton and has_triton(self.problem.duals.theta):
            from structeg.optim.step import triton_batch

            try:
                triton_batch.update(self.joint, batch, closure, self.aim)
                return
            except LaunchError as error:
                warn_of_failure("EG's Triton step", batch.mask.device, error)
                self._tries_triton = False
                self.problem.weights.set_parameters_to_iterate()
                batch = Batch(self.problem, closure(), batch.labels, batch.ids)
        self.joint.update(batch, closure, self.aim)

    def update_on_device(self, route: "DeviceRoute", ids: Array) -> None:
        from structeg.optim.step.device import DeviceSteps

        if self.curvature_schedule is not None:
            super().update_on_device(route, ids)
            return
        if not self.problem.duals.visited.any():
            self.problem.weights.set_parameters_to_iterate()
            closure, gold = route.general.examples.batch(ids[: route.batch_size])
            self._begin(Batch(self.problem, closure(), gold, ids[: route.batch_size]))
        self._on_device = self._on_device or DeviceSteps(route, self.problem, self.joint.bonus)
        self._on_device.update(ids, self.aim)
        self.joint.largest = max(self.joint.largest, min(route.batch_size, len(ids)))

    def settle(self, route: Route) -> Measurement | None:
        self.joint.check()
        if self.whole_batch is not None:
            return self.whole_batch.evaluate(route)
        if self.curvature_schedule is not None:  # Under so stiff a term, w(α) cannot be told from w.
            self.problem.weights.set_implied(self.problem.ranks.add_up(route.rebuild(self.problem)))
        return None

    def advance(self, route: Route, measured: PassBounds) -> None:
        """Set τ and the proximal term."""
        problem = self.problem
        if measured.inputs_changed:
            self.forget_progress()
        self.gaps.append(self.bounds.certificate.gap)
        if self.rounds is not None:
            self.rounds.after_pass(route, self.bounds.certificate, self.tol)
        random = np.random.default_rng([self.seed, self.passes, problem.ranks.rank, 1])
        if self.may_turn and not self.passes and self._adapt_to_large_steps(route, measured):
            return
        if self.whole_batch is not None:
            self.whole_batch.advance(measured.progress, self.tol)
        elif self.curvature_schedule is not None:
            self.curvature_schedule.advance(route, measured.progress, self.tol, random)
        elif not self._turn_to_curvature(route, random):
            self.schedule.advance(measured.progress, np.repeat(problem.duals.step_sizes, self.revisits))

    def audit_duals(self, route: Route) -> None:
        """Under a curvature, each certificate starts from the duals alone."""
        if self.curvature_schedule is None:
            super().audit_duals(route)
        weights = self.problem.weights
        if weights.strengths is not None and not route.can_apply(weights.strengths):  # They are another route's.
            self.schedule.take_strengths(None, weights.kappa)

    def refresh(self, route: Route) -> None:
        """Rebuild the weights from the duals, after the inputs have changed."""
        problem = self.problem
        with self.working():
            if self.whole_batch is None:
                self._restart(problem.ranks.add_up(route.rebuild(problem)), problem.weights.kappa)
                return
            best = self.bounds.certificate.best
            moments = route.moments(problem, True, self.seed)
            self.whole_batch = self.whole_batch.refresh(route, moments, problem.weights.point if best is None else best)
            problem.weights.place(self.whole_batch.trial, problem.ranks.add_up(route.rebuild(problem)))
            problem.weights.set_parameters_to_iterate()
            self.forget()

    def relayout(self, route: Route) -> None:
        """After the examples' parts have changed and the parameters have grown. The problem's bounds still hold."""
        weights = self.problem.weights
        weights.lengthen()
        self.bounds.lengthen()
        self.schedule.lengthen()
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
            implied = problem.weights.implied() * ratio
            if self.whole_batch is not None:
                self.whole_batch.change_C(ratio)
            # A softer problem needs less of the proximal term, but enough to hold w near where it was.
            stiffness = max((1 + problem.weights.kappa) * self.schedule.reheat(problem.temperature), 2.0)
            self._restart(implied, max(stiffness * ratio - 1, 0.0) if self.curvature_schedule is None else 0.0)

    def adopt(self, state: Json, origins: Array, sizes: Array, route: Route) -> int:
        """Start from an earlier run's duals. Example i was `origins[i]` there, or is new if that is −1.

        Any θ of the right size is a valid start, so the certificate never depends on the match. Returns how many fit.
        """
        state = migrations.current_optimizer(state)
        problem = self.problem
        ids = problem.ranks.own(len(problem.duals))
        if self.rounds is not None:  # An incomplete example's duals belong to a gold that this run lacks.
            origins = np.where(problem.targets.offsets < 0, origins, -1)
        self._adopted_weights = state["certificate"]["best"]
        with self.working():
            problem.duals.reserve(ids, sizes[ids])
            for share in state["ranks"].values():
                problem.duals.adopt(share["duals"], ids[origins[ids] >= 0], origins)
            (count,) = problem.ranks.totals(problem.duals.visited.sum())
            if count:
                self.schedule.reheat(min(problem.temperature, state["progress"]["temperature"]))
                self._restart(problem.ranks.add_up(route.rebuild(problem)), 0.0)
                self.prioritise(self.bounds.evaluate(route))  # The first pass then goes mostly to the new examples.
                self.bounds.forget()
        return int(count)

    def forget(self) -> None:
        super().forget()
        self.schedule.forget()
        self.forget_progress()

    def own_state(self) -> Json:
        curvature = None if self.curvature_schedule is None else self.curvature_schedule.state_dict()
        turn = {"gaps": list(self.gaps), "may_turn": self.may_turn, "curvature": curvature}
        whole_batch = None if self.whole_batch is None else self.whole_batch.state_dict()
        turn["rounds"] = None if self.rounds is None else self.rounds.state_dict()
        return self.schedule.state_dict() | turn | {"joint": self.joint.state_dict(), "whole_batch": whole_batch}

    def load_own_state(self, state: Json) -> None:
        self.schedule.load_state_dict(state)
        self.gaps = list(state["gaps"])
        if self.rounds is not None:
            self.rounds.load_state_dict(state["rounds"])
        self.may_turn = type(self).may_turn and state["may_turn"]
        self.joint.load_state_dict(state["joint"])
        self.whole_batch = state["whole_batch"] and WholeBatch.restore(self.problem, state["whole_batch"])
        self.curvature_schedule = None
        self.problem.weights.curvature = None
        if state["curvature"] is not None:
            self.curvature_schedule = CurvatureSchedule(self.problem)
            self.curvature_schedule.load_state_dict(state["curvature"])
            self.problem.single_precision = False

    def load_state_dict(self, state: Json) -> None:
        super().load_state_dict(state)
        if self.rounds is not None:
            self.rounds.load_shares(state["ranks"], state["settings"][PROCESSES])

    def forget_progress(self) -> None:
        self.gaps = []
        if self.curvature_schedule is not None:
            self.curvature_schedule.forget()
        if self.whole_batch is not None:
            self.whole_batch.forget()

    def _share(self) -> Json:
        return super()._share() | ({} if self.rounds is None else {"targets": self.rounds.share()})

    def _report(self, seconds: float) -> Report:
        report = super()._report(seconds)
        if self.rounds is None:
            return report
        converged = report.converged and self.rounds.has_settled(self.tol)
        return replace(report, converged=converged, rounds=self.rounds.count, moved=self.rounds.moved)

    def _has_pending(self, ids: Array) -> bool:
        return self.rounds is not None and bool(self.problem.targets.pending[ids].any())

    def _begin_round(self, rounds: Rounds, route: Route) -> None:
        """Where visits move the weights one by one, each takes up its own new gold, so that they never jump."""
        rounds.begin()
        best = self.bounds.certificate.best
        if best is None or (self.whole_batch is None and self.curvature_schedule is None):
            self.forget()
            return
        with self.working():
            rounds.complete_all(route, best)
        self.refresh(route)

    def _begin(self, batch: Batch) -> None:
        set_first_term(batch, self.seed)
        self.joint.bonus.fill_(first_bonus(batch))

    def _adapt_to_large_steps(self, route: Route, measured: PassBounds) -> bool:
        """After the first pass. Returns whether that has prepared the next."""
        problem = self.problem
        ranks = problem.ranks
        parts, examples, batch_size = ranks.totals(
            measured.gold_parts, len(ranks.own(len(problem.duals))), self.joint.largest
        )
        example_parts = parts / examples
        earlier, self._adopted_weights = self._adopted_weights, None
        if may_suit_whole_batch(problem, example_parts):
            moments = route.moments(problem, True, self.seed)
            if can_precondition(moments):
                self.whole_batch = WholeBatch.begin(problem, moments)
                if earlier is not None and earlier.shape == problem.weights.point.shape:
                    self.whole_batch.start_from(route, earlier.to(problem.weights.point))
                return True
        step_parts = example_parts * batch_size
        if not may_need_strengths(problem, batch_size, step_parts):
            return False
        found = strengths_for(problem, route.moments(problem, False, self.seed).counts, step_parts)
        if found is None or not route.can_apply(found.by_weight):
            return False
        self.schedule.take_strengths(*found)
        return True

    def _turn_to_curvature(self, route: Route, random: np.random.Generator) -> bool:
        """If the plain schedule is slow, and the curvature suits the problem."""
        problem = self.problem
        if not (self.may_turn and is_slow(problem, self.gaps, self.tol, route.name)):
            return False
        (visited,) = problem.ranks.totals(problem.duals.visited.sum())
        if visited < len(problem.duals):
            return False
        self.may_turn = False
        schedule = CurvatureSchedule(problem)
        if not schedule.begin(route, random):
            return False
        self.curvature_schedule = schedule
        problem.single_precision = False  # Such features have terms that cancel.
        return True

    def _restart(self, implied: Tensor, kappa: float) -> None:
        weights = self.problem.weights
        if self.bounds.certificate.best is not None:
            weights.centre = assign(weights.centre, self.bounds.certificate.best)
        weights.reset(implied, kappa)
        weights.set_parameters_to_iterate()
        self.forget()
