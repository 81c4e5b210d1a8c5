"""Derives the certificate's bounds from the data."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.optim.certificate.best import Averages, Certificate
from structeg.optim.certificate.bundle import Bundle
from structeg.optim.problem.problem import Problem
from structeg.optim.problem.weights import lengthened
from structeg.optim.routes.base import Measurement, Route

_FEW_WEIGHTS = 8192  # With so few, a bundle costs next to nothing, and saves the hinge some passes.
_BUNDLED = 32  # passes
_BUNDLED_RESPONSES = 128  # Duals that respond to w alone, as in whole-batch steps, err in more directions.
_DEEPEST = 4  # averages of averages, where steps are large and w(α) swings
_TRY_ZERO_EVERY = 8  # passes. The optimum may be w = 0, which EG only approaches.
_NUDGES = 1 - 2**-22, 1.0, 1 + 2**-22
CHANGED = (
    "the inputs changed during training (EG.refresh allows for that), an example's scores depend on its batch or its "
    "padding, or the scorer is not linear"
)


class Progress(NamedTuple):
    """Where a pass has ended. The smooth values are those of the problem at the updates' temperature.

    Where the proximal term is not uniform, the gaps measure the distance between w and w(α) as `Weights.lag` does.
    """

    iterate: Tensor
    implied: Tensor
    gap: float
    smooth_primal: float
    smooth_dual: float
    example_gap: float  # the part of `gap` that is not the distance between w and w(α)
    proximal_gap: float  # the same of the smooth gap. The rest of that is the centre's lag.


class PassBounds(NamedTuple):
    """The bounds at the present weights and duals."""

    progress: Progress
    dual: float
    dual_linear: float  # the dual, without the norm of w(α)
    example_gaps: Array  # each example's share of the gap, which is 0 once its duals fit its scores
    inputs_changed: bool
    gold_parts: float  # of this process's examples


class Bounds:
    """Offers what it measures to the `certificate`."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.certificate = Certificate(problem.weights)
        self.averages = Averages()
        self.bundle = Bundle(problem.weights)
        self.noise = 0.0  # the most by which rounding has been seen to move the primal
        self._exact = problem.is_exact
        self._rounding = 1e-8 if self._exact else 1e-4

    def forget(self) -> None:
        self.certificate.forget()
        self.noise = 0.0
        self.averages.forget()
        self.bundle.forget()

    def forget_duals(self) -> None:
        """Unlike the primal, which has its weights, the earlier passes' duals cannot be measured again."""
        self.certificate.dual = -math.inf
        self.averages.forget_duals()
        self.bundle.forget()

    def lengthen(self) -> None:
        """After the weights have."""
        weights = self.problem.weights
        self.certificate.best = weights.lengthened(self.certificate.best)
        self.averages.weights = weights.lengthened(self.averages.weights)
        self.averages.implied = [lengthened(vector, len(weights.point)) for vector in self.averages.implied]
        self.bundle.forget()

    def certify(
        self,
        route: Route,
        tol: float,
        passes: int,
        mean_weights: Callable[[Tensor], Tensor | None],
        known: Measurement | None,
    ) -> PassBounds:
        """Measure this pass unless that is `known`, and averages over passes. A gap within `tol` is then confirmed."""
        weights = self.problem.weights
        measured = self.evaluate(route, known)
        hinge = self.problem.objective.temperature == 0
        if hinge or weights.kappa or not weights.is_uniform:
            self._offer_mean_dual(measured, known is not None)
        if (
            hinge
            and known is None
            and self.certificate.gap > tol
            and (mean := mean_weights(measured.progress.iterate)) is not None
        ):
            try_zero = self.certificate.dual <= 0 and passes % _TRY_ZERO_EVERY == 0
            self.offer_weights(route, torch.zeros_like(mean) if try_zero else mean)
        self.confirm(route, measured, tol)
        return measured

    def confirm(self, route: Route, measured: PassBounds, tol: float) -> None:
        if self.certificate.gap <= tol:
            self._allow_for_rounding(route)
        self._check_order()
        if self.certificate.gap <= tol:
            self._allow_for_drift(route, measured)

    def evaluate(self, route: Route, known: Measurement | None = None) -> PassBounds:
        problem = self.problem
        iterate = problem.weights.iterate()
        implied = problem.weights.implied()
        measured = known or route.measure(problem, iterate)
        if measured.inputs_changed:
            self.forget()
            self.rebuilt(route, implied, CHANGED)  # A new offset leaves w(α) as it is, and new features do not.
        loss, smooth_loss, linear, entropy = self._totals(
            measured.loss, measured.smooth_loss, measured.linear, measured.entropy
        )
        if not math.isfinite(smooth_loss + linear):
            raise InputError("the objective overflows; lower C, or scale the inputs down")
        primal = self.certificate.offer_primal(iterate, loss)
        # Σ C_i⟨μ_i − gold_i, Φ_i w⟩ is −⟨w(α), w⟩, so a fixed offset in the scores need never be known.
        overlap = float(iterate @ implied)
        # Near the optimum the overlap is at most 2P. Far above that, it cancels with `linear` and leaves rounding.
        allowance = self._rounding * max(abs(overlap) - 2 * self.certificate.primal, 0.0)
        dual_linear = linear + problem.objective.temperature * entropy + overlap - allowance
        dual = self.certificate.offer_dual(implied, dual_linear)
        progress = Progress(
            iterate=iterate,
            implied=implied,
            gap=primal - dual,
            smooth_primal=primal - loss + smooth_loss,
            smooth_dual=dual + (problem.temperature - problem.objective.temperature) * entropy,
            example_gap=loss - linear - problem.objective.temperature * entropy,
            proximal_gap=smooth_loss - linear - problem.temperature * entropy,
        )
        if not problem.weights.is_uniform:
            lag = problem.weights.lag(implied)
            smooth_dual = progress.smooth_primal - progress.proximal_gap - lag
            progress = progress._replace(gap=progress.example_gap + lag, smooth_dual=smooth_dual)
        gaps = np.maximum(measured.smooth_loss - measured.linear - problem.temperature * measured.entropy, 0)
        gaps *= problem.C * problem.duals.sample_weights
        return PassBounds(progress, dual, dual_linear, gaps, measured.inputs_changed, measured.gold_parts)

    def _offer_mean_dual(self, evaluation: PassBounds, is_response: bool) -> None:
        certificate = self.certificate
        latest = evaluation.progress.implied, evaluation.dual_linear
        weights = self.problem.weights
        is_smooth = self.problem.objective.temperature and not is_response
        if weights.is_uniform and (is_smooth or len(weights.point) > _FEW_WEIGHTS):
            for mean in self.averages.of_duals(*latest, 1 if weights.strengths is None else _DEEPEST):
                certificate.offer_dual(*mean)
        elif certificate.best is not None:
            passes = _BUNDLED_RESPONSES if is_response else _BUNDLED
            mixed = self.bundle.mix(*latest, certificate.primal, certificate.best, passes)
            certificate.dual = max(certificate.dual, mixed)

    def offer_weights(self, route: Route, weights: Tensor) -> None:
        (loss,) = self._totals(route.losses(self.problem, weights))
        self.certificate.offer_primal(weights, loss)

    def measure_primal_again(self, route: Route) -> bool:
        """Replace the primal by what its weights score now. Returns whether the two agree."""
        certificate = self.certificate
        claimed = certificate.primal
        certificate.primal = math.inf
        if claimed < math.inf and certificate.best is not None:
            self.offer_weights(route, certificate.best)
        return math.isclose(certificate.primal, claimed, rel_tol=self._rounding)

    def _check_order(self) -> None:
        certificate = self.certificate
        if certificate.dual - certificate.primal > self._rounding * max(certificate.primal, self.problem.C):
            raise InputError(f"the dual {certificate.dual:.8g} is above the primal {certificate.primal:.8g}: {CHANGED}")

    def rebuilt(self, route: Route, implied: Tensor, cause: str) -> Tensor:
        """w(α) from the duals alone. It must agree with `implied`, which the updates have kept."""
        problem = self.problem
        rebuilt = problem.ranks.add_up(route.rebuild(problem))
        drift = float(torch.dist(rebuilt, implied)) / max(float(implied.norm()), 1e-3 * problem.C)
        if not drift <= (1e-5 if self._exact else 2e-3):
            raise InputError(f"the weights differ by {drift:.2%} from those that the duals imply: {cause}")
        return rebuilt

    def _allow_for_drift(self, route: Route, evaluation: PassBounds) -> None:
        """Before convergence is reported: lower the dual by what the rounding of all the updates may have added."""
        iterate, implied, *_ = evaluation.progress
        rebuilt = self.rebuilt(route, implied, CHANGED)
        overlap_change = float(iterate @ rebuilt) - float(iterate @ implied)
        corrected = evaluation.dual_linear + overlap_change - self.problem.weights.conjugate(rebuilt)
        # The best duals' w(α) is within √(2·gap) of w, which can be far nearer than this pass's.
        drift = self.problem.weights.distance(rebuilt, implied)
        distance = math.sqrt(2 * max(self.certificate.primal - self.certificate.dual, 0.0))
        self.certificate.dual -= min(abs(corrected - evaluation.dual), drift * (distance + drift / 2))

    def _allow_for_rounding(self, route: Route) -> None:
        """Lower the dual by what float32 scores may be off. Nudged by a few last digits, the weights round anew."""
        certificate = self.certificate
        if self.problem.is_exact or certificate.best is None:
            return
        losses = [self._totals(route.losses(self.problem, certificate.best * factor))[0] for factor in _NUDGES]
        self.noise = max(self.noise, max(losses) - min(losses))
        certificate.dual -= 3 * self.noise  # Either bound is the luckiest of many.

    def _totals(self, *columns: Array) -> list[float]:
        """Σ C_i x_i over the examples of all processes."""
        scales = self.problem.C * self.problem.duals.sample_weights
        with np.errstate(over="ignore"):  # `evaluate` says so in its own words.
            return self.problem.ranks.totals(*((scales * column).sum() for column in columns))
