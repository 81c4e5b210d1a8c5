"""L-BFGS with one evaluation of the data in each pass.

At any w, the duals θ = (ℓ + s)/τ are feasible, and Rw − w(α) is the gradient of the smoothed primal. So the evaluation
that a step needs is also its certificate.
"""

import math

import torch
from torch import Tensor

from structeg.errors import InputError
from structeg.io.state import Json, require
from structeg.optim.certificate.bounds import CHANGED, Progress
from structeg.optim.problem.problem import Problem
from structeg.optim.problem.weights import snapshot
from structeg.optim.proximal.schedule import COLDEST, FIRST_TEMPERATURE
from structeg.optim.routes.base import Measurement, Route
from structeg.optim.routes.moments import Moments
from structeg.optim.whole_batch.inverse import InverseHessian

_COOL_AT = 5e-4  # τ halves once the next step promises less than this share of what smoothing adds to the gap.
_FIRST_SCALE = 0.25  # times C/τ: an indicator's variance is at most this.
_RETREAT = 0.5
_VECTORS = "trial", "base", "gradient", "warmer"
_ALIKE = 0.2  # the share by which second moments may change under the same history
_SAME_FEATURES = 1e-4  # a change that rounding may explain
_LONG = 1000  # gold parts of an example; a chain has two for each position
_WEIGHTS_A_PART = 4  # With more, most weights are an example's own, and EG's steps solve for those at once.


def may_suit_whole_batch(problem: Problem, example_parts: float) -> bool:
    """EG is the faster on indicators, and with more examples than positions in each."""
    has_few_weights = len(problem.weights.point) <= _WEIGHTS_A_PART * example_parts
    is_long = example_parts >= max(_LONG, 2 * len(problem.duals))
    return is_long and has_few_weights and not (problem.weights.l1 or problem.well_scaled)


def can_precondition(moments: Moments) -> bool:
    """From the diagonal alone, L-BFGS is slower than EG."""
    return sum(table.places.numel() for table in moments.tables) >= len(moments.counts) / 2


class WholeBatch:
    def __init__(self, problem: Problem, inverse: InverseHessian, start: Tensor) -> None:
        self.problem = problem
        self.inverse = inverse
        self.trial = start  # the weights to evaluate next
        problem.single_precision = False  # The line search compares values that are close.
        self.forget()

    @classmethod
    def begin(cls, problem: Problem, moments: Moments) -> "WholeBatch":
        """From w = 0, since weights that suit the last long example are far worse."""
        problem.temperature = problem.objective.temperature or FIRST_TEMPERATURE
        inverse = InverseHessian(problem.weights, moments, _FIRST_SCALE * problem.C / problem.temperature)
        return cls(problem, inverse, torch.zeros_like(problem.weights.point))

    def start_from(self, route: Route, weights: Tensor) -> bool:
        """From weights that suited other data, if they beat w = 0. Returns whether they do."""
        problem = self.problem
        saved = route.losses(problem, torch.zeros_like(weights)) - route.losses(problem, weights)
        (gain,) = problem.ranks.totals(problem.C * saved @ problem.duals.sample_weights)
        is_better = gain > problem.weights.penalty(weights)
        if is_better:
            self.trial = weights.clone()
        return is_better

    def refresh(self, route: Route, moments: Moments, weights: Tensor) -> "WholeBatch":
        """The search for inputs that have changed. It keeps its history if they have changed little."""
        if torch.allclose(moments.counts, self.inverse.moments.counts, rtol=_ALIKE):
            return self if self.start_from(route, weights) else WholeBatch.begin(self.problem, moments)
        search = WholeBatch.begin(self.problem, moments)
        search.start_from(route, weights)
        return search

    def forget(self) -> None:
        """The objective has changed, so the next evaluation cannot be compared with the last."""
        self.base: Tensor | None = None  # the last weights that were accepted
        self.gradient: Tensor | None = None
        self.warmer: Tensor | None = None  # the optimum at twice this τ
        self.primal = math.inf
        self.length = 1.0  # of the next step, as a share of the quasi-Newton one

    def change_C(self, ratio: float) -> None:
        self.trial = self.trial if self.base is None else self.base
        self.inverse.scale_losses(ratio)
        self.forget()

    def evaluate(self, route: Route) -> Measurement:
        problem = self.problem
        measured, implied = route.respond(problem, self.trial)
        if measured.inputs_changed:
            self._check_features(route)
        problem.weights.place(self.trial, problem.ranks.add_up(implied))
        return measured

    def advance(self, progress: Progress, tol: float) -> None:
        problem = self.problem
        gradient = problem.weights.decays() * self.trial - progress.implied
        accepted = True
        if self.base is not None and self.gradient is not None:
            step = self.trial - self.base
            change = gradient - self.gradient
            self.inverse.soften(step, change, -self.length * float(step @ self.gradient))
            self.inverse.learn(step, change)
            # By convexity a falling slope proves a descent, also where rounding hides it in the values.
            accepted = progress.smooth_primal < self.primal or float(step @ gradient) <= 0
        if accepted:
            self.base, self.gradient, self.primal = self.trial, gradient, progress.smooth_primal
        self.length = min(2 * self.length, 1.0) if accepted else self.length * _RETREAT
        assert self.base is not None
        assert self.gradient is not None
        direction = self.inverse.times(self.gradient)
        self.trial = self.base - self.length * direction
        promise = float(direction @ self.gradient) / 2
        smoothing_matters = progress.example_gap > tol * progress.smooth_primal / 2
        if accepted and smoothing_matters and promise < _COOL_AT * progress.example_gap:
            self._cool()

    def _cool(self) -> None:
        """The optimum moves about in proportion to τ, and the curvature grows as 1/τ."""
        if self.problem.temperature / 2 < COLDEST:
            return
        self.problem.temperature /= 2
        warmer, optimum = self.warmer, self.trial
        if warmer is not None:
            self.trial = optimum + (optimum - warmer) / 2
        self.inverse.scale_losses(2.0)
        self.forget()
        self.warmer = optimum

    def _check_features(self, route: Route) -> None:
        """New offsets and labels are just another problem. New features also outdate the history and the moments."""
        problem = self.problem
        fingerprint = problem.fingerprint
        before = fingerprint.pullback
        fingerprint.forget()
        route.measure(problem, self.trial)
        assert before is not None
        assert fingerprint.pullback is not None
        change, size = problem.ranks.totals(float(torch.dist(before, fingerprint.pullback)), float(before.norm()))
        if change > _SAME_FEATURES * size:
            raise InputError(f"the features differ by {change / size:.2%} from those of the pass before: {CHANGED}")

    def state_dict(self) -> Json:
        vectors = {name: snapshot(getattr(self, name)) for name in _VECTORS}
        return vectors | {"primal": self.primal, "length": self.length, "inverse": self.inverse.state_dict()}

    @classmethod
    def restore(cls, problem: Problem, state: Json) -> "WholeBatch":
        point = problem.weights.point
        search = cls(problem, InverseHessian.restore(problem.weights, state["inverse"]), point)
        for name in _VECTORS:
            require(state[name] is None or state[name].shape == point.shape, f"its {name} has the wrong shape")
            setattr(search, name, snapshot(state[name], point.device))
        search.primal = state["primal"]
        search.length = state["length"]
        return search
