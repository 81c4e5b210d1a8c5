"""What EG changes between passes: the temperature and the proximal term."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from structeg.kernels.cpu.jit import Array
from structeg.optim.problem import Problem
from structeg.optim.weights import assign, snapshot

FIRST_TEMPERATURE = 0.5
_REHEATED = 1 / 16  # A changed problem is solved sooner from this τ than from the cold one that the last run ended on.
_COOL_AT = 0.65  # τ halves once the smoothed problem's gap is under this share of the hinge's.
_SOLVED = 0.05  # κ falls once the examples hold under this share of the smoothed gap, since it then only slows w.
_COLDEST = 1e-9


class _Pace(NamedTuple):
    step: float  # κ is steered so that the median ρτ of the visits comes to this.
    momentum: float  # the share of Catalyst's


# The hinge's dual lags behind its primal under a strong proximal term, so it gets a weaker one.
_SMOOTH, _HINGE = _Pace(0.5, 1.0), _Pace(0.1, 0.5)


class Progress(NamedTuple):
    """Where a pass has ended. The smooth values are those of the problem at the updates' temperature."""

    iterate: Tensor
    implied: Tensor
    gap: float
    smooth_primal: float
    smooth_dual: float
    example_gaps: float  # Their sum is the proximal problem's gap. The rest of the smooth gap is the centre's lag.


class Schedule:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        problem.temperature = problem.objective.temperature or FIRST_TEMPERATURE
        self.forget()

    def forget(self) -> None:
        self.previous: Tensor | None = None  # w after the pass before
        self.last_primal = math.inf
        self.streak = 0  # passes since the smoothed primal last rose

    def reheat(self, reached: float) -> float:
        """Set τ for a changed problem, whose duals come from the temperature `reached`. Returns `reached`/τ."""
        problem, step_sizes = self.problem, self.problem.duals.step_sizes
        problem.temperature = problem.objective.temperature or max(reached, _REHEATED)
        step_sizes.clip(max=1 / problem.temperature, out=step_sizes)
        return reached / problem.temperature

    def advance(self, progress: Progress, step_sizes: Array) -> None:
        """`step_sizes` has an entry for each visit of the pass, first visits aside."""
        problem, weights, iterate = self.problem, self.problem.weights, progress.iterate
        pace, kappa = _SMOOTH if problem.objective.temperature else _HINGE, weights.kappa
        medians, voters = problem.ranks.totals(np.median(step_sizes) if len(step_sizes) else 0, len(step_sizes) > 0)
        if voters:
            factor = math.sqrt(pace.step * voters / (medians * problem.temperature))
            if progress.example_gaps < _SOLVED * (progress.smooth_primal - progress.smooth_dual):
                factor = 0.0
            kappa = max((1 + kappa) * min(max(factor, 0.7), 8.0) - 1, 0.0)
        self.streak = self.streak + 1 if progress.smooth_primal <= self.last_primal else 0
        self.last_primal = progress.smooth_primal
        if pace is _HINGE and progress.smooth_primal - progress.smooth_dual < _COOL_AT * progress.gap:
            problem.temperature, self.last_primal = max(problem.temperature / 2, _COLDEST), math.inf
        if kappa > 0:
            root = math.sqrt(1 + kappa)
            momentum = pace.momentum * min(self.streak / (self.streak + 3), (root - 1) / (root + 1))
            centre = weights.centre = assign(weights.centre, iterate)
            if self.previous is not None:
                centre.lerp_(self.previous, -momentum)
        self.previous = assign(self.previous, iterate) if kappa > 0 else None
        weights.reset(progress.implied, kappa)

    def state_dict(self) -> dict[str, Any]:
        return {"previous": snapshot(self.previous), "last_primal": self.last_primal, "streak": self.streak}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.previous = snapshot(state["previous"], self.problem.weights.point.device)
        self.last_primal, self.streak = state["last_primal"], state["streak"]
