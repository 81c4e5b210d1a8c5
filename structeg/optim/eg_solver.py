"""Exponentiated gradient steps on the dual, with a step size for each example."""

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError, check_positive
from structeg.io import migrations
from structeg.io.state import Json
from structeg.optim import eg_kernel, joint, rules
from structeg.optim.batch import Batch, Closure, dots
from structeg.optim.bounds import PassBounds
from structeg.optim.curvature_schedule import CurvatureSchedule, is_slow
from structeg.optim.first_step import first_kappa
from structeg.optim.move import Move
from structeg.optim.problem import Problem
from structeg.optim.route import Route
from structeg.optim.schedule import Schedule
from structeg.optim.solver import Solver
from structeg.optim.threaded import ThreadedUpdates, can_use_threads
from structeg.optim.visit import FusedProblem
from structeg.optim.weights import assign, lengthened


class EGSolver(Solver):
    name = "EG"
    may_follow_curvature = True  # until that has been tried

    def __init__(self, problem: Problem, tol: float, seed: int | None) -> None:
        super().__init__(problem, tol, seed)
        self.schedule = Schedule(problem)
        self.curvature_schedule: CurvatureSchedule | None = None  # in place of `schedule`, if that proves slow
        self._threaded: ThreadedUpdates | None = None
        self.gaps: list[float] = []  # after each pass, since the problem last changed
        self.aim = 0.7 if problem.objective.temperature else 1.0  # the share of the best step along its line to take

    def update_fused(self, fused: FusedProblem, ids: Array) -> None:
        problem = self.problem
        if self.curvature_schedule is not None:
            joint.update_in_groups(problem, self.curvature_schedule.curvature, fused, ids, self.aim)
        elif problem.threads > 1 and can_use_threads(fused):
            if self._threaded is None or self._threaded.point is not problem.weights.point:
                self._threaded = ThreadedUpdates(fused, problem.weights, problem.threads)
            self._threaded.update(fused, ids, self.aim)
        else:
            eg_kernel.update(*fused, ids, self.aim)

    def update_batch(self, batch: Batch, closure: Closure) -> None:
        """One joint step, shortened until the dual does not fall. `rules.py` explains lin and q."""
        problem = self.problem
        temperature = problem.temperature
        first_visits = ~problem.duals.visited[batch.ids]
        step_sizes = np.where(first_visits, 1 / temperature, problem.duals.step_sizes[batch.ids])
        bonus = 0.0
        old = batch.stored()
        if not problem.duals.visited.any():
            problem.weights.kappa = first_kappa(batch)
        sample_weights = batch.column(batch.sample_weights)
        needs_shares = batch.rows.sum() > 1 and not first_visits.all()
        # On an accelerator, the shares of q come with each trial: a wasted scoring costs less than a second wait.
        looks_ahead = needs_shares and not batch.mask.is_cpu
        for _ in range(rules.MOST_TRIALS):
            trial = rules.proposed(old.theta, batch.augmented, batch.column(step_sizes), temperature)
            if bonus and first_visits.any():
                trial = rules.favouring_gold(trial, batch.gold.clamp(max=1), batch.column(first_visits * bonus))
            marginals, entropy = batch.distribution(trial)
            change = marginals - old.marginals
            lin = dots(change, batch.augmented) + temperature * (entropy - old.entropy)
            move = Move(problem.weights, batch.transposed(change * sample_weights), problem.weight_step)
            columns = [lin, batch.mask.sum(1), move.q.expand(len(lin))]
            if looks_ahead:
                move.preview()
                columns.append(_shares_of_q(batch, closure, change))
            gains, sizes, (q, *_), *shares = torch.stack(columns).numpy(force=True)  # in one transfer
            if not np.isfinite(q):
                raise InputError("the gradient of the scores holds NaN or inf; check the inputs, padding included")
            if rules.acceptable(gains @ batch.sample_weights, q):
                break
            if looks_ahead:
                problem.weights.set_parameters_to_iterate()
                batch.score_again(closure)
            step_sizes = np.where(first_visits, step_sizes, step_sizes * rules.RETREAT)
            bonus = rules.stronger(bonus)
        else:
            batch.reserve(sizes)  # It names an example that has changed.
            return
        batch.store(trial, sizes)
        move.commit()
        if looks_ahead:
            (q_shares,) = shares
        elif needs_shares:
            q_shares = _shares_of_q(batch, closure, change).numpy()
        else:
            q_shares = q / np.maximum(batch.sample_weights, 1e-300)
        for row in np.flatnonzero(batch.rows):
            step_size = step_sizes[row]
            if not first_visits[row]:
                step_size = rules.adapted(step_size, gains[row], q_shares[row], self.aim, temperature)
            problem.duals.step_sizes[batch.ids[row]] = step_size

    def certify(self, route: Route) -> PassBounds | None:
        """And then set τ and the proximal term for the next pass."""
        problem = self.problem
        if self.curvature_schedule is not None:  # Under so stiff a term, w(α) cannot be told from w.
            problem.weights.set_implied(problem.ranks.add_up(route.rebuild(problem)))
        evaluation = super().certify(route)
        assert evaluation is not None
        if evaluation.inputs_changed:
            self.forget_progress()
        self.gaps.append(self.bounds.certificate.gap)
        random = np.random.default_rng([self.seed, self.passes, problem.ranks.rank, 1])
        if self.curvature_schedule is not None:
            self.curvature_schedule.advance(route, evaluation.progress, self.tol, random)
        elif not self._turn_to_curvature(route, random):
            self.schedule.advance(evaluation.progress, np.repeat(problem.duals.step_sizes, self.revisits))
        return evaluation

    def audit_duals(self, route: Route) -> None:
        """Under a curvature, each certificate starts from the duals alone."""
        if self.curvature_schedule is None:
            super().audit_duals(route)

    def refresh(self, route: Route) -> None:
        """Rebuild the weights from the duals, after the inputs have changed."""
        problem = self.problem
        with self.working():
            self._restart(problem.ranks.add_up(route.rebuild(problem)), problem.weights.kappa)

    def relayout(self, route: Route) -> None:
        """After the examples' parts have changed and the parameters have grown. The problem's bounds still hold."""
        weights = self.problem.weights
        weights.lengthen()
        averages = self.bounds.averages
        holders = (
            (self.bounds.certificate, "best"),
            (averages, "weights"),
            (averages, "implied"),
            (self.schedule, "previous"),
        )
        for holder, name in holders:
            if (vector := getattr(holder, name)) is not None:
                setattr(holder, name, lengthened(vector, len(weights.point)))
        self.bounds.bundle.forget()
        weights.reset(route.rebuild(self.problem), weights.kappa)
        self.set_parameters_to_certified()

    def warm_start(self, C: float) -> None:
        """Go on to another C from the present duals."""
        check_positive("C", C)
        problem = self.problem
        ratio = C / problem.C
        problem.C = float(C)
        with self.working():
            implied = problem.weights.implied() * ratio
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
        with self.working():
            problem.duals.reserve(ids, sizes[ids])
            for share in state["ranks"].values():
                problem.duals.adopt(share["duals"], ids[origins[ids] >= 0], origins)
            (count,) = problem.ranks.totals(problem.duals.visited.sum())
            if count:
                self.schedule.reheat(min(problem.temperature, state["progress"]["temperature"]))
                self._restart(problem.ranks.add_up(route.rebuild(problem)), 0.0)
                self.prioritise(route)  # The first pass then goes mostly to the new examples.
                self.bounds.forget()
        return int(count)

    def forget(self) -> None:
        super().forget()
        self.schedule.forget()
        self.forget_progress()

    def own_state(self) -> Json:
        curvature = None if self.curvature_schedule is None else self.curvature_schedule.state_dict()
        turn = {"gaps": list(self.gaps), "may_turn": self.may_follow_curvature, "curvature": curvature}
        return self.schedule.state_dict() | turn

    def load_own_state(self, state: Json) -> None:
        self.schedule.load_state_dict(state)
        self.gaps = list(state["gaps"])
        self.may_follow_curvature = type(self).may_follow_curvature and state["may_turn"]
        self.curvature_schedule = None
        self.problem.weights.curvature = None
        if state["curvature"] is not None:
            self.curvature_schedule = CurvatureSchedule(self.problem)
            self.curvature_schedule.load_state_dict(state["curvature"])
            self.problem.single_precision = False

    def forget_progress(self) -> None:
        self.gaps = []
        if self.curvature_schedule is not None:
            self.curvature_schedule.forget()

    def _turn_to_curvature(self, route: Route, random: np.random.Generator) -> bool:
        """If the plain schedule is slow, and the curvature suits the problem."""
        problem = self.problem
        if not (self.may_follow_curvature and is_slow(problem, self.gaps, self.tol, route.name)):
            return False
        (visited,) = problem.ranks.totals(problem.duals.visited.sum())
        if visited < len(problem.duals):
            return False
        self.may_follow_curvature = False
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


@torch.no_grad()
def _shares_of_q(batch: Batch, closure: Closure, change: Tensor) -> Tensor:
    """An example's share is how much the move, which the parameters must hold, lowers the scores that it raised."""
    return dots(change, batch.scores - batch.rescored(closure()))
