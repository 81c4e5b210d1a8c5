"""What EG changes between passes: the temperature and the proximal term."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.io.state import Json
from structeg.optim.certificate.bounds import Progress
from structeg.optim.problem.problem import Problem
from structeg.optim.problem.weights import assign, snapshot

FIRST_TEMPERATURE = 0.5
_REHEATED = 1 / 16  # A changed problem is solved sooner from this τ than from the cold one that the last run ended on.
_COOL_AT = 0.65  # τ halves once the smoothed problem's gap is under this share of the hinge's.
_PATIENCE = 6  # Passes without a new low of the smoothed gap, after which the schedule turns careful for good.
_LAG = 3.0  # When careful, κ is steered so that (1 + κ) × the examples' gaps is this many times the centre's lag.
_HINGE_LAG = 2.0  # The same for the hinge under strengths, where (1 + κ) is left out.
_CAREFUL_POWER = 0.15
# Limits on the factor by which 1 + κ changes after a pass.
_FASTEST_FALL = 0.7
_FASTEST_RISE = 8.0
_CAREFUL_RISE = 2.0
COLDEST = 1e-9
_COUNTS = "last_primal", "streak", "least_gap", "stalled"


class _Pace(NamedTuple):
    step: float  # κ is steered so that the median ρτ of the visits comes to this.
    momentum: float  # the share of Catalyst's


# The hinge's dual lags behind its primal under a strong proximal term, so it gets a weaker one.
_SMOOTH = _Pace(0.5, 1.0)
_HINGE = _Pace(0.1, 0.5)


class Schedule:
    """κ follows the median step, which is quick where examples are many. Where a few hard ones decide the gap, the
    median misleads and w swings. The schedule then turns careful: κ follows how well the proximal problem is solved.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        problem.temperature = problem.objective.temperature or FIRST_TEMPERATURE
        self.forget()

    def forget(self) -> None:
        self.previous: Tensor | None = None  # w after the pass before
        self.last_primal = math.inf
        self.streak = 0  # passes since the smoothed primal last rose
        self.least_gap = math.inf  # the smoothed gap's low at this τ
        self.stalled = 0  # passes since that low

    def lengthen(self) -> None:
        self.previous = self.problem.weights.lengthened(self.previous)

    @property
    def careful(self) -> bool:
        return self.stalled >= _PATIENCE

    def reheat(self, reached: float) -> float:
        """Set τ for a changed problem, whose duals come from the temperature `reached`. Returns `reached`/τ."""
        problem = self.problem
        step_sizes = self.problem.duals.step_sizes
        problem.temperature = problem.objective.temperature or max(reached, _REHEATED)
        step_sizes.clip(max=1 / problem.temperature, out=step_sizes)
        return reached / problem.temperature

    def take_strengths(self, strengths: Tensor | None, kappa: float) -> None:
        """Around the present weights."""
        weights = self.problem.weights
        implied = weights.implied().clone()
        self.previous = assign(self.previous, weights.iterate())
        weights.centre = assign(weights.centre, self.previous)
        weights.strengths = strengths
        weights.reset(implied, kappa)

    def advance(self, progress: Progress, step_sizes: Array) -> None:
        """`step_sizes` has an entry for each visit of the pass, first visits aside."""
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
        """v = w + momentum · (w − the w before)."""
        weights = self.problem.weights
        if self.previous is None or weights.centre is None:
            weights.centre = assign(weights.centre, iterate)
            return
        root = math.sqrt(1 + kappa)
        momentum = pace.momentum * min(self.streak / (self.streak + 3), (root - 1) / (root + 1))
        torch.lerp(iterate, self.previous, -momentum, out=weights.centre)

    def state_dict(self) -> Json:
        return {"previous": snapshot(self.previous)} | {name: getattr(self, name) for name in _COUNTS}

    def load_state_dict(self, state: Json) -> None:
        self.previous = snapshot(state["previous"], self.problem.weights.point.device)
        for name in _COUNTS:
            setattr(self, name, state[name])
