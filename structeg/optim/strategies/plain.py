"""The strategy that EG starts with, and mostly keeps."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.io.state import Json
from structeg.optim.certificate import Progress
from structeg.optim.moments import may_need_strengths, strengths_for
from structeg.optim.problem.problem import Problem
from structeg.optim.problem.weights import assign, snapshot
from structeg.optim.route import Route
from structeg.optim.strategies.base import COLDEST, FinishedPass, Strategy
from structeg.optim.strategies.curvature import FollowingCurvature, is_slow
from structeg.optim.strategies.whole_batch import WholeBatch, can_precondition, may_suit_whole_batch

_COOL_AT = 0.65  # τ halves once the smoothed problem's gap is under this share of the hinge's.
_PATIENCE = 6  # Passes without a new low of the smoothed gap, after which the schedule turns careful for good.
_LAG = 3.0  # When careful, κ is steered so that (1 + κ) × the examples' gaps is this many times the centre's lag.
_HINGE_LAG = 2.0  # The same for the hinge under strengths, where (1 + κ) is left out.
_CAREFUL_POWER = 0.15
# Limits on the factor by which 1 + κ changes after a pass.
_FASTEST_FALL = 0.7
_FASTEST_RISE = 8.0
_CAREFUL_RISE = 2.0
_COUNTS = "last_primal", "streak", "least_gap", "stalled"


class _Pace(NamedTuple):
    step: float  # κ is steered so that the median ρτ of the visits comes to this.
    momentum: float  # the share of Catalyst's


# The hinge's dual lags behind its primal under a strong proximal term, so it gets a weaker one.
_SMOOTH = _Pace(0.5, 1.0)
_HINGE = _Pace(0.1, 0.5)


class Plain(Strategy):
    """Steers one strength κ of the proximal term, and hands over to another strategy where that one suits better.

    κ follows the median step, which is quick where examples are many. Where a few hard ones decide the gap, the median
    misleads and w swings. The strategy then turns careful: κ follows how well the proximal problem is solved.
    """

    moves_one_by_one = True

    def __init__(self, problem: Problem, may_change_strategy: bool) -> None:
        super().__init__(problem)
        self.may_change_strategy = may_change_strategy  # until the curvature, the last choice, has been tried
        self.forget()

    def forget_progress(self) -> None:
        self.gaps: list[float] = []  # after each pass, since the problem last changed

    def forget(self) -> None:
        self.forget_progress()
        self.previous: Tensor | None = None  # w after the pass before
        self.last_primal = math.inf
        self.streak = 0  # passes since the smoothed primal last rose
        self.least_gap = math.inf  # the smoothed gap's low at this τ
        self.stalled = 0  # passes since that low

    @property
    def careful(self) -> bool:
        return self.stalled >= _PATIENCE

    def advance(self, finished: FinishedPass) -> Strategy:
        self.gaps.append(finished.gap)
        if self.may_change_strategy and finished.number == 0 and (adapted := self._for_large_steps(finished)):
            return adapted
        if self.may_change_strategy and (turned := self._for_slow_progress(finished)):
            return turned
        if finished.bounds.progress.iterate.dtype == self.problem.weights.point.dtype:  # or else it was just widened
            self._steer(finished.bounds.progress, np.repeat(self.problem.duals.step_sizes, finished.revisits))
        return self

    def suit_route(self, route: Route) -> None:
        weights = self.problem.weights
        if self.previous is not None and self.previous.dtype != weights.point.dtype:
            self.previous = weights.copy_of(self.previous)
        if self.previous is not None and len(self.previous) < len(weights.point):
            self.previous = weights.lengthened(self.previous)
        if weights.strengths is not None and not route.can_apply(weights.strengths):
            self._take_strengths(None, weights.kappa)

    def _for_large_steps(self, finished: FinishedPass) -> Strategy | None:
        """Turn to whole-batch steps or to strengths, if the first pass has shown that the steps are large."""
        problem = self.problem
        route = finished.route
        parts, examples, batch_size = problem.ranks.totals(
            finished.bounds.gold_parts, len(problem.local_ids()), finished.largest_step
        )
        example_parts = parts / examples
        earlier, self.earlier_weights = self.earlier_weights, None
        if may_suit_whole_batch(problem, example_parts):
            finished.to_float64()
            moments = route.moments(problem, True, finished.seed)
            if can_precondition(moments):
                whole_batch = WholeBatch.begin(problem, moments)
                if earlier is not None and earlier.shape == problem.weights.point.shape:
                    whole_batch.start_from(route, earlier.to(problem.weights.point))
                return whole_batch
        step_parts = example_parts * batch_size
        if not may_need_strengths(problem, batch_size, step_parts):
            return None
        finished.to_float64()
        found = strengths_for(problem, route.moments(problem, False, finished.seed).counts, step_parts)
        if found is None or not route.can_apply(found.by_weight):
            return None
        self._take_strengths(*found)
        return self

    def _for_slow_progress(self, finished: FinishedPass) -> Strategy | None:
        """Turn to the curvature, if the gap falls slowly and the curvature suits the problem."""
        problem = self.problem
        if not is_slow(problem, self.gaps, finished.tol, finished.route):
            return None
        (visited,) = problem.ranks.totals(problem.duals.visited.sum())
        if visited < len(problem.duals):
            return None
        self.may_change_strategy = False
        finished.to_float64()
        following = FollowingCurvature(problem)
        return following if following.begin(finished.route, finished.random(problem.ranks.rank)) else None

    def _take_strengths(self, strengths: Tensor | None, kappa: float) -> None:
        """Give the proximal term these strengths, and centre it on the present weights."""
        weights = self.problem.weights
        implied = weights.implied().clone()
        self.previous = assign(self.previous, weights.iterate())
        weights.centre = assign(weights.centre, self.previous)
        weights.strengths = strengths
        weights.reset(implied, kappa)

    def _steer(self, progress: Progress, step_sizes: Array) -> None:
        """Set τ, κ and the centre. `step_sizes` has an entry for each visit of the pass, first visits aside."""
        problem = self.problem
        smooth_gap = progress.smooth_primal - progress.smooth_dual
        if not self.careful and problem.weights.strengths is None:
            self.stalled = 0 if smooth_gap < self.least_gap else self.stalled + 1
            self.least_gap = min(self.least_gap, smooth_gap)
        hinge = problem.objective.temperature == 0
        pace = _HINGE if hinge and not self.careful else _SMOOTH
        kappa = self._next_kappa(progress, step_sizes, pace)
        self.streak = self.streak + 1 if progress.smooth_primal <= self.last_primal else 0
        self.last_primal = progress.smooth_primal
        if hinge and smooth_gap < _COOL_AT * progress.gap:
            problem.temperature = max(problem.temperature / 2, COLDEST)
            self.last_primal = self.least_gap = math.inf
        has_centre = kappa > 0 or not problem.weights.is_uniform
        if has_centre:
            self._move_centre(progress.iterate, kappa, pace)
        self.previous = assign(self.previous, progress.iterate) if has_centre else None
        problem.weights.reset(progress.implied, kappa)

    def _next_kappa(self, progress: Progress, step_sizes: Array, pace: _Pace) -> float:
        """Return the next pass's κ, from the median step size or from how far the centre lags."""
        problem = self.problem
        kappa = problem.weights.kappa
        medians, voters = problem.ranks.totals(np.median(step_sizes) if len(step_sizes) else 0, len(step_sizes) > 0)
        if not voters:
            return kappa
        lag = max(progress.smooth_primal - progress.smooth_dual - progress.proximal_gap, 1e-300)
        balance = max(progress.proximal_gap, 0.0) / lag
        if problem.weights.strengths is not None and not problem.objective.temperature:
            factor = min((balance / _HINGE_LAG) ** _CAREFUL_POWER, _CAREFUL_RISE)
        elif self.careful:
            factor = min(((1 + kappa) * balance / _LAG) ** _CAREFUL_POWER, _CAREFUL_RISE)
        else:
            factor = math.sqrt(pace.step * voters / (medians * problem.temperature))
        return max((1 + kappa) * min(max(factor, _FASTEST_FALL), _FASTEST_RISE) - 1, 0.0)

    def _move_centre(self, iterate: Tensor, kappa: float, pace: _Pace) -> None:
        """Set the centre to w + momentum · (w − the w before)."""
        weights = self.problem.weights
        if self.previous is None or weights.centre is None:
            weights.centre = assign(weights.centre, iterate)
            return
        root = math.sqrt(1 + kappa)
        momentum = pace.momentum * min(self.streak / (self.streak + 3), (root - 1) / (root + 1))
        torch.lerp(iterate, self.previous, -momentum, out=weights.centre)

    def state_dict(self) -> Json:
        state = {"previous": snapshot(self.previous), "gaps": list(self.gaps), "may_turn": self.may_change_strategy}
        return state | {name: getattr(self, name) for name in _COUNTS}

    def load_state_dict(self, state: Json) -> None:
        self.previous = self.problem.weights.copy_of(state["previous"])
        self.gaps = list(state["gaps"])
        self.may_change_strategy &= state["may_turn"]
        for name in _COUNTS:
            setattr(self, name, state[name])
