"""The strategy whose proximal term follows the curvature, and the test of when to turn to it.

With M = γH, each pass solves a proximal problem that is well conditioned whatever the features and the temperature, and
moving the centre to its solution is a damped Newton step. As in a bundle method, the centre moves only if the smoothed
primal has not risen. Otherwise it stays, and γ rises.
"""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from structeg.io.state import Json
from structeg.optim.certificate import Progress
from structeg.optim.problem.curvature import MOST_WEIGHTS, Sketch, curvature_for
from structeg.optim.problem.problem import Problem
from structeg.optim.problem.weights import assign
from structeg.optim.route import Route
from structeg.optim.strategies.base import COLDEST, FIRST_TEMPERATURE, FinishedPass, Strategy

_FIRST_STRENGTH = 0.5
_STRENGTH_FACTOR = 1.5
_USUAL_STRENGTH = 0.1  # γ falls below this only while a pass solves its proximal problem well.
_LEAST_STRENGTH = 1e-3
_COOL_AT = 0.5  # τ halves once the smoothed problem's gap is under this share of the examples' hinge gaps.
_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 12

_FIRST_FORECAST = 8  # passes
_HINGE_SLOWS = 24  # From here on, the hinge's gap falls as a power of the passes.
_HUGE = 1e6  # Under such a stiffness the gap stands still, and falls at once when the bundle has enough passes.
_BUNDLE_FILLED = 48
# The plain schedule is slow if more passes than these seem to remain. The turn starts afresh, and its passes cost more.
_SMOOTH_PATIENCE = 30
_HINGE_PATIENCE = 50
_FEW_WEIGHTS = 1024  # With more, its linear algebra costs far more than a plain pass.


def can_follow_curvature(problem: Problem) -> bool:
    """Tell whether the weights are few enough, and have no L1 term, which needs a diagonal proximal term."""
    return not problem.weights.l1 and len(problem.weights.point) <= MOST_WEIGHTS


def is_slow(problem: Problem, gaps: Sequence[float], tol: float, route: Route) -> bool:
    """Tell whether too many passes remain, if the gaps go on falling as in the last third of those so far."""
    weights = problem.weights
    if not can_follow_curvature(problem) or gaps[-1] <= tol:
        return False
    earliest = _FIRST_FORECAST
    patience = _SMOOTH_PATIENCE if problem.objective.temperature else _HINGE_PATIENCE
    if len(weights.point) > _FEW_WEIGHTS:
        if problem.well_scaled:  # One κ serves them well enough.
            return False
        patience *= route.patience
        if weights.scales is not None and weights.scales.max() > _HUGE:
            earliest = _BUNDLE_FILLED
    if len(gaps) < earliest:
        return False
    window = max(len(gaps) // 3, _FIRST_FORECAST // 2)
    fallen = _log_odds(gaps[-1 - window]) - _log_odds(gaps[-1])
    to_fall = _log_odds(gaps[-1]) - _log_odds(tol)
    if problem.objective.temperature or len(gaps) < _HINGE_SLOWS:
        return fallen * patience < to_fall * window
    return fallen * math.log1p(patience / len(gaps)) < to_fall * math.log(len(gaps) / (len(gaps) - window))


def _log_odds(gap: float) -> float:
    """Return log((P − D)/D), which falls steadily also while the gap is near 1."""
    gap = min(max(gap, 1e-300), 0.99)
    return math.log(gap / (1 - gap))


class FollowingCurvature(Strategy):
    """Gives the proximal term the shape of the losses' Hessian."""

    rebuilds_weights = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.curvature = curvature_for(problem.weights.decays())
        self.centre_primal = math.inf  # the smoothed primal at the centre

    def begin(self, route: Route, random: np.random.Generator) -> bool:
        """Start around w = 0 from uniform duals, since those so far are often saturated and would take long to undo.

        If the curvature does not suit the problem, nothing changes and the result is False.
        """
        problem = self.problem
        with problem.duals.uniform():
            sketch = self._sketch(route, random)
        if not self.curvature.suits(sketch):
            return False
        problem.temperature = problem.objective.temperature or FIRST_TEMPERATURE
        problem.duals.make_uniform(step_size=1 / problem.temperature)
        problem.weights.curvature = self.curvature
        problem.weights.centre = problem.weights.strengths = None
        self._follow(sketch, _FIRST_STRENGTH)
        problem.weights.reset(route.implied(problem), 0.0)
        problem.single_precision = False  # Such features have terms that cancel.
        return True

    def forget_progress(self) -> None:
        self.centre_primal = math.inf

    def settle(self, route: Route) -> None:
        """Derive w(α) from the duals, since under so stiff a term it cannot be told from w."""
        self.problem.weights.set_implied(route.implied(self.problem))

    def advance(self, finished: FinishedPass) -> Strategy:
        """Move the centre and weaken γ if the smoothed primal has not risen, and else strengthen γ."""
        problem = self.problem
        progress = finished.bounds.progress
        weights = problem.weights
        allowed_gap = finished.tol * progress.smooth_primal
        if progress.smooth_primal <= self.centre_primal + allowed_gap / 100:  # A smaller rise may be rounding.
            self.centre_primal = min(progress.smooth_primal, self.centre_primal)
            weights.centre = assign(weights.centre, progress.iterate)
            if problem.objective.temperature == 0 and _is_time_to_cool(progress, allowed_gap):
                problem.temperature = max(problem.temperature / 2, COLDEST)
                self.centre_primal = math.inf
            strength = self._weaker(progress, allowed_gap)
        else:
            strength = self.curvature.strength * _STRENGTH_FACTOR
        self._follow(self._sketch(finished.route, finished.random(problem.ranks.rank)), strength)
        weights.reset(progress.implied, 0.0)
        return self

    def state_dict(self) -> Json:
        return {"curvature": {"centre_primal": self.centre_primal, "curvature": self.curvature.state_dict()}}

    @classmethod
    def restore(cls, problem: Problem, state: Json) -> Self:
        strategy = cls(problem)
        strategy.centre_primal = state["centre_primal"]
        strategy.curvature.load_state_dict(state["curvature"])
        problem.weights.curvature = strategy.curvature
        problem.single_precision = False
        return strategy

    def _weaker(self, progress: Progress, allowed_gap: float) -> float:
        """Return the next, weaker γ. It must end small, since w(α) − w is γH times the rounding of w."""
        strength = self.curvature.strength
        smooth_gap = progress.smooth_primal - progress.smooth_dual
        well_solved = progress.proximal_gap < smooth_gap / 2 or smooth_gap < allowed_gap / 10
        return max(strength / _STRENGTH_FACTOR, _LEAST_STRENGTH if well_solved else min(strength, _USUAL_STRENGTH))

    def _sketch(self, route: Route, random: np.random.Generator) -> Sketch:
        """Sketch the curvature at C = τ = 1, over all processes."""
        problem = self.problem
        enough = 2 * min(len(problem.weights.point), self.curvature.rows_wanted) // len(problem.duals)
        rounds = min(max(enough, _FEWEST_ROUNDS), _MOST_ROUNDS)
        share = route.sketch(problem, self.curvature.rows_wanted, rounds, random)
        directions = int(problem.ranks.totals(share.directions)[0])
        return Sketch(problem.ranks.add_up(share.rows)[: max(directions, 1)], directions)

    def _follow(self, sketch: Sketch, strength: float) -> None:
        scale = math.sqrt(self.problem.C / self.problem.temperature)
        self.curvature.absorb(sketch._replace(rows=sketch.rows * scale))
        self.curvature.factorise(strength)


def _is_time_to_cool(progress: Progress, allowed_gap: float) -> bool:
    """Tell whether τ should halve. It stays once the examples' gaps are small, so that w(α) can catch up."""
    smoothing_matters = progress.example_gap > allowed_gap / 2
    return smoothing_matters and progress.smooth_primal - progress.smooth_dual < _COOL_AT * progress.example_gap
