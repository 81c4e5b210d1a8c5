"""The strategy for problems on which EG's steps cannot be small: L-BFGS, with one evaluation in each pass.

At any w, the duals θ = (ℓ + s)/τ are feasible, and Rw − w(α) is the gradient of the smoothed primal. So the evaluation
that a step needs is also its certificate.
"""

import math

import torch
from torch import Tensor

from structeg.errors import InputError
from structeg.io.state import Json, require
from structeg.optim.certificate import CHANGED
from structeg.optim.moments import Moments, Table
from structeg.optim.problem.problem import Problem
from structeg.optim.problem.weights import Weights, snapshot
from structeg.optim.route import Measurement, Route
from structeg.optim.strategies.base import COLDEST, FIRST_TEMPERATURE, FinishedPass, Strategy

_COOL_AT = 5e-4  # τ halves once the next step promises less than this share of what smoothing adds to the gap.
_FIRST_SCALE = 0.25  # times C/τ: an indicator's variance is at most this.
_RETREAT = 0.5
_VECTORS = "trial", "base", "gradient", "warmer"
_ALIKE = 0.2  # the share by which second moments may change under the same history
_SAME_FEATURES = 1e-4  # a change that rounding may explain
_LONG = 1000  # gold parts of an example; a chain has two for each position
_WEIGHTS_A_PART = 4  # With more, most weights are an example's own, and EG's steps solve for those at once.
_MOST_PAIRS = 400  # A cold hinge needs a long memory.
_FEWEST_PAIRS = 6
_TIMID, _RASH = 0.1, -0.5  # A step that leaves more of the slope fell short, and one that leaves less overshot.
_BOLDER = 1.15
_BOLDEST = 32.0
_SOFTEN_BELOW = 0.5
_MOST_ENTRIES = 2**23  # of the steps, and again of the gradient's changes


def may_suit_whole_batch(problem: Problem, example_parts: float) -> bool:
    """Tell whether the examples are few and long, with few weights. On indicators, EG is the faster."""
    has_few_weights = len(problem.weights.point) <= _WEIGHTS_A_PART * example_parts
    is_long = example_parts >= max(_LONG, 2 * len(problem.duals))
    return is_long and has_few_weights and not (problem.weights.l1 or problem.well_scaled)


def can_precondition(moments: Moments) -> bool:
    """Tell whether full tables of moments cover half of the weights. With less, L-BFGS is slower than EG."""
    return sum(table.places.numel() for table in moments.tables) >= len(moments.counts) / 2


class WholeBatch(Strategy):
    """Takes one quasi-Newton step on the smoothed primal in each pass, in place of EG's steps."""

    method = "L-BFGS"
    takes_steps = False

    def __init__(self, problem: Problem, inverse: "InverseHessian", start: Tensor) -> None:
        super().__init__(problem)
        self.inverse = inverse
        self.trial = start  # the weights to evaluate next
        problem.single_precision = False  # The line search compares values that are close.
        self.forget()

    @classmethod
    def begin(cls, problem: Problem, moments: Moments) -> "WholeBatch":
        """Reset τ and start from w = 0. EG's weights suit the example that it visited last, and are a worse start."""
        problem.temperature = problem.objective.temperature or FIRST_TEMPERATURE
        inverse = InverseHessian(problem.weights, moments, _FIRST_SCALE * problem.C / problem.temperature)
        return cls(problem, inverse, torch.zeros_like(problem.weights.point))

    def start_from(self, route: Route, weights: Tensor) -> bool:
        """Go on from weights that suited other data if they beat w = 0, and tell whether they do."""
        problem = self.problem
        saved = route.losses(problem, torch.zeros_like(weights)) - route.losses(problem, weights)
        (gain,) = problem.ranks.totals(problem.C * saved @ problem.duals.sample_weights)
        is_better = gain > problem.weights.penalty(weights)
        if is_better:
            self.trial = weights.clone()
        return is_better

    def refresh(self, route: Route, best: Tensor | None, seed: int) -> Strategy:
        """Go on after the inputs have changed. The history stays if their moments have changed little."""
        problem = self.problem
        moments = route.moments(problem, True, seed)
        start = problem.weights.point if best is None else best
        if not torch.allclose(moments.counts, self.inverse.moments.counts, rtol=_ALIKE):
            search = WholeBatch.begin(problem, moments)
            search.start_from(route, start)
        else:
            search = self if self.start_from(route, start) else WholeBatch.begin(problem, moments)
        problem.weights.place(search.trial, route.implied(problem))
        return search

    def forget_progress(self) -> None:
        self.base: Tensor | None = None  # the last weights that were accepted
        self.gradient: Tensor | None = None
        self.warmer: Tensor | None = None  # the optimum at twice this τ
        self.primal = math.inf
        self.length = 1.0  # of the next step, as a share of the quasi-Newton one

    def change_C(self, ratio: float, best: Tensor | None) -> None:
        self.trial = self.trial if self.base is None else self.base
        self.inverse.scale_losses(ratio)
        super().change_C(ratio, best)

    def settle(self, route: Route) -> Measurement:
        """Evaluate the trial weights, and make the duals those that respond to them."""
        problem = self.problem
        measured, implied = route.respond(problem, self.trial)
        if measured.inputs_changed:
            self._check_features(route)
        problem.weights.place(self.trial, problem.ranks.add_up(implied))
        return measured

    def advance(self, finished: FinishedPass) -> Strategy:
        """Accept the trial weights or shorten the step, and choose the next trial."""
        problem = self.problem
        progress = finished.bounds.progress
        gradient = problem.weights.decays() * self.trial - progress.implied
        accepted = True
        if self.base is not None and self.gradient is not None:
            step = self.trial - self.base
            change = gradient - self.gradient
            self.inverse.soften(step, change, -self.length * float(step @ self.gradient))
            self.inverse.learn(step, change)
            if slope := float(step @ self.gradient):
                self.inverse.adapt_boldness(float(step @ gradient) / slope)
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
        smoothing_matters = progress.example_gap > finished.tol * progress.smooth_primal / 2
        if accepted and smoothing_matters and promise < _COOL_AT * progress.example_gap:
            self._cool()
        return self

    def _cool(self) -> None:
        """Halve τ. The optimum moves about in proportion to τ, and the curvature grows as 1/τ."""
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
        """Refuse changed features, which outdate the history and the moments. New offsets and labels do not."""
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
        search = {"primal": self.primal, "length": self.length, "inverse": self.inverse.state_dict()}
        return {"whole_batch": vectors | search}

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


class InverseHessian:
    """L-BFGS's estimate of the inverse Hessian. It starts from (R + cG)⁻¹, where G is the features' moments."""

    def __init__(self, weights: Weights, moments: Moments, scale: float) -> None:
        self.weights = weights
        self.moments = moments
        self.scale = scale  # c
        self.boldness = 1.0  # by which c is divided for a step
        self.steps = self.changes = weights.point.new_zeros(0, len(weights.point))

    def scale_losses(self, ratio: float) -> None:
        self._scale_pairs(ratio)
        self.scale *= ratio

    def soften(self, step: Tensor, change: Tensor, predicted: float) -> None:
        """Scale the history down if a step met far less curvature than `predicted`. BFGS is slow to unlearn."""
        penalty = float(step.square() @ self.weights.decays())
        found = float(step @ change) - penalty
        expected = _SOFTEN_BELOW * (predicted - penalty)
        if expected > max(found, 0.0):
            self._scale_pairs(max(found / expected, 0.5))

    def adapt_boldness(self, slope_left: float) -> None:
        """Grow bolder while steps end with much of their slope left, and less so once they overshoot.

        On real signals the curvature along a new direction is far below that along the last steps, which sets c.
        """
        factor = _BOLDER if slope_left > _TIMID else 1 / _BOLDER if slope_left < _RASH else 1.0
        self.boldness = min(max(self.boldness * factor, 1.0), _BOLDEST)

    def learn(self, step: Tensor, change: Tensor) -> None:
        """Add a step, and the change of the gradient along it, to the history."""
        if not step @ change > 0:  # The objective is strictly convex, so this is rounding.
            return
        kept = min(max(_MOST_ENTRIES // len(step), _FEWEST_PAIRS), _MOST_PAIRS) - 1
        self.steps = torch.cat([self.steps[-kept:], step[None]])
        self.changes = torch.cat([self.changes[-kept:], change[None]])
        # c moves toward the value at which the first estimate has the right size along this pair.
        self.scale *= min(max(float(change @ self._first_estimate(change, self.scale) / (step @ change)), 0.1), 10.0)

    def times(self, gradient: Tensor) -> Tensor:
        """Multiply a gradient by the estimate. L-BFGS's two loops are done as triangular solves."""
        products = self.steps @ self.changes.T
        first = torch.linalg.solve_triangular(products, self.steps @ gradient[:, None], upper=True)[:, 0]
        scaled = self._first_estimate(gradient - first @ self.changes, self.scale / self.boldness)
        residual = products.diagonal() * first - self.changes @ scaled
        return scaled + torch.linalg.solve_triangular(products.T, residual[:, None], upper=False)[:, 0] @ self.steps

    def _scale_pairs(self, ratio: float) -> None:
        """Scale the losses' share of each remembered change of the gradient."""
        self.changes = torch.lerp(self.steps * self.weights.decays(), self.changes, ratio)

    def _first_estimate(self, vector: Tensor, scale: float) -> Tensor:
        decays = self.weights.decays()
        solved = vector / (decays + scale * self.moments.counts)
        for places, gram in self.moments.tables:
            matrix = scale * gram
            matrix.diagonal().mul_(1 + 1e-11).add_(decays[places[:, 0]])  # Rounding must not make it indefinite.
            solved[places] = torch.cholesky_solve(vector[places], torch.linalg.cholesky(matrix))
        return solved

    def state_dict(self) -> Json:
        tables = [[places.cpu(), gram.cpu()] for places, gram in self.moments.tables]
        vectors = {"counts": self.moments.counts.cpu(), "steps": self.steps.cpu(), "changes": self.changes.cpu()}
        return vectors | {"tables": tables, "scale": self.scale, "boldness": self.boldness}

    @classmethod
    def restore(cls, weights: Weights, state: Json) -> "InverseHessian":
        point = weights.point
        tables = [Table(places.to(point.device), gram.to(point)) for places, gram in state["tables"]]
        inverse = cls(weights, Moments(state["counts"].to(point), tables), state["scale"])
        inverse.boldness = state["boldness"]
        inverse.steps = state["steps"].to(point)
        inverse.changes = state["changes"].to(point)
        fits = all(
            gram.shape == (len(places),) * 2 and 0 <= places.min() <= places.max() < len(point)
            for places, gram in tables
        )
        shapes = inverse.steps.shape, inverse.changes.shape, (len(inverse.steps), *state["counts"].shape)
        require(fits and set(shapes) == {(len(inverse.steps), len(point))}, "its history has the wrong shape")
        return inverse
