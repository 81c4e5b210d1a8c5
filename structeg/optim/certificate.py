"""Bounds the optimum from both sides. Nothing here changes the weights, the duals or the strategy.

    P(w) = ½‖w‖² + λ‖w‖₁ + Σ C_i loss_i(w)        D(α) = Σ C_i (⟨μ_i, ℓ_i⟩ + τH_i) − ½‖S(w(α))‖²

Any w and α give D ≤ optimum ≤ P, so the best of each is kept for as long as the inputs stay the same.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.state import Json, require
from structeg.optim.problem.curvature import MOST_WEIGHTS
from structeg.optim.problem.problem import Problem
from structeg.optim.problem.weights import Weights, assign, distance, inner, lengthened, snapshot
from structeg.optim.route import Measurement, Route
from structeg.report import Report

_NEWEST = 0.3  # The weight of the latest pass in an average.
_SMALLEST = 1e-9  # No relative gap closes on an optimum of 0, so a smaller primal counts as this.
_FEW_WEIGHTS = 8192  # With so few, a bundle costs next to nothing, and saves the hinge some passes.
_BUNDLED = 32  # passes
_BUNDLED_RESPONSES = 128  # Duals that respond to w alone, as in whole-batch steps, err in more directions.
_DEEPEST = 4  # averages of averages, where steps are large and w(α) swings
_TRY_ZERO_EVERY = 8  # passes. The optimum may be w = 0, which EG only approaches.
MOST_DRIFT = 1e-3  # Weights in float32 may leave w(α) so far from the duals' own. Every dual bound allows for it.
_REFUSED_DRIFT = 0.02  # Beyond this, rounding is not the cause.
_NUDGES = 1 - 2**-22, 1.0, 1 + 2**-22
CHANGED = (
    "the inputs changed during training (EG.refresh allows for that), an example's scores depend on its batch or its "
    "padding, or the scorer is not linear"
)


class Certificate:
    """The least primal so far, with its weights, and the greatest dual."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.best: Tensor | None = None
        self.forget()

    def forget(self) -> None:
        """Drop the bounds, because the problem has changed."""
        self.primal = float("inf")
        self.dual = -float("inf")

    def offer_primal(self, vector: Tensor, losses: float) -> float:
        """Return the primal of weights with these total losses, and keep them if it is the least so far."""
        primal = self.weights.penalty(vector) + losses
        if primal < self.primal:
            self.primal = primal
            self.best = assign(self.best, vector)
        return primal

    def offer_dual(self, implied: Tensor, linear: float) -> float:
        """Return D, and keep it if it is the greatest so far. `linear` is D without the norm of w(α)."""
        dual = linear - self.weights.conjugate(implied)
        self.dual = max(self.dual, dual)
        return dual

    @property
    def gap(self) -> float:
        return max(self.primal - max(self.dual, 0.0), 0.0) / max(self.primal, _SMALLEST)

    def report(self, passes: int, tol: float, seconds: float, method: str) -> Report:
        dual = min(max(self.dual, 0.0), self.primal)  # No loss is negative.
        return Report(self.primal, dual, self.gap, passes, self.gap <= tol, seconds, method)

    def state_dict(self) -> Json:
        return {"primal": self.primal, "dual": self.dual, "best": snapshot(self.best)}

    def load_state_dict(self, state: Json) -> None:
        self.primal = state["primal"]
        self.dual = state["dual"]
        self.best = self.weights.copy_of(state["best"])


class Averages:
    """Keeps running averages over passes, which often certify better than the latest pass."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.weights: Tensor | None = None
        self.forget_duals()

    def forget_duals(self) -> None:
        self.implied: list[Tensor] = []  # the average of w(α), the average of that, and so on
        self.linear: list[float] = []  # the same of the rest of D

    def of_weights(self, weights: Tensor) -> Tensor | None:
        """Add w to its running average, and return that. At first it would equal w, and the result is None."""
        if self.weights is None:
            self.weights = assign(None, weights)
            return None
        return self.weights.lerp_(weights, _NEWEST)

    def of_duals(self, implied: Tensor, linear: float, depth: int) -> list[tuple[Tensor, float]]:
        """Add w(α) and the rest of D to their running averages, and return those.

        Entropy is concave, so they bound D at the mean α. An average of averages cancels more swings, and lags more.
        """
        for level in range(depth):
            if level == len(self.implied):
                self.implied.append(assign(None, implied))
                self.linear.append(linear)
            else:
                self.implied[level].lerp_(implied, _NEWEST)
                self.linear[level] += _NEWEST * (linear - self.linear[level])
            implied, linear = self.implied[level], self.linear[level]
        return list(zip(self.implied, self.linear))

    def state_dict(self) -> Json:
        implied = [snapshot(vector) for vector in self.implied]
        return {"weights": snapshot(self.weights), "implied": implied, "linear": list(self.linear)}

    def load_state_dict(self, state: Json, weights: Weights) -> None:
        self.weights = weights.copy_of(state["weights"])
        self.implied = [vector.to(weights.point, copy=True) for vector in state["implied"]]
        self.linear = list(state["linear"])


class Bundle:
    """Finds the best mixture of the last passes' duals.

    Under a stiff proximal term, w is near the optimum long before w(α) is near w: along a feature of size 1e9, the last
    digits of the marginals decide w(α). But it errs in few directions, and to either side, so a mixture can cancel what
    no single pass avoids. Entropy is concave, so the mixture's D is at least that of the mixed terms. Of many weights
    only the stiff ones are held, and the others' norm is bounded by convexity.
    """

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.forget()

    def forget(self) -> None:
        self.implied: list[Tensor] = []  # at `_places`. The first is the best mixture so far.
        self.rest: list[float] = []  # the terms of D besides the norm at those places

    def mix(self, implied: Tensor, linear: float, primal: float, best: Tensor, most_passes: int) -> float:
        """Add a pass's duals, and give the best mixture's D. `best` are weights whose objective is `primal`."""
        weights = self.weights
        places = self._places()
        others = implied.clone()
        others[places] = 0.0
        kept = slice(-most_passes + 1, None)
        self.implied = [*self.implied[:1], *self.implied[1:][kept], implied[places].clone()]
        self.rest = [*self.rest[:1], *self.rest[1:][kept], linear - weights.conjugate(others)]
        stacked = torch.stack(self.implied)
        rest = stacked.new_tensor(self.rest)
        shares = _best_shares(stacked, rest, best[places], weights.decays()[places], weights.l1, primal)
        mixture = stacked.T @ shares
        mixed_rest = float(shares @ rest)
        begin = 1 if len(self.rest) > 1 else 0
        self.implied = [mixture, *self.implied[begin:]]
        self.rest = [mixed_rest, *self.rest[begin:]]
        others.zero_()[places] = mixture
        return mixed_rest - weights.conjugate(others)

    def state_dict(self) -> Json:
        return {"implied": [vector.to("cpu", copy=True) for vector in self.implied], "rest": list(self.rest)}

    def load_state_dict(self, state: Json) -> None:
        point = self.weights.point
        shapes = [vector.shape for vector in state["implied"]]
        require(shapes == [point[self._places()].shape] * len(state["rest"]), "its bundle has the wrong shape")
        self.implied = [vector.to(point, copy=True) for vector in state["implied"]]
        self.rest = list(state["rest"])

    def _places(self) -> Tensor | slice:
        stiffness = self.weights.scales
        if stiffness is None or len(stiffness) <= MOST_WEIGHTS:
            return slice(None)
        places = (stiffness > self.weights.decays()).nonzero()[:, 0]
        return places[stiffness[places].argsort(descending=True, stable=True)[:MOST_WEIGHTS]]


def _best_shares(implied: Tensor, rest: Tensor, best: Tensor, decay: Tensor, l1: float, primal: float) -> Tensor:
    """Find shares x ≥ 0 of sum 1 that nearly minimise P − D = ⟨errors, x⟩ + ½‖xᵀ residuals‖².

    The residuals can be 1e10 times their best mixture, which their Gram matrix would lose. So this is solved as least
    squares, with ⟨errors, x⟩ replaced by a parabola that touches it at the last solution.
    """
    from scipy.optimize import nnls

    target = decay * best + l1 * best.sign()  # the w(α) that would imply `best`
    residuals = (implied - target) / decay.sqrt()
    penalty = (decay * best) @ best / 2 + l1 * best.abs().sum()
    errors = (primal - penalty - rest + implied @ best).clamp(min=0.0).cpu().numpy()
    triangle = torch.linalg.qr(residuals.T, mode="r").R.cpu().numpy()
    floor = 1e-15 * primal + 1e-300
    level = max(float(errors.min()), floor)
    for _ in range(3):
        rows = np.vstack([triangle / level**0.5, errors / level, np.ones_like(errors)])
        norms = np.linalg.norm(rows, axis=0)
        shares = nnls(rows / norms, np.eye(len(rows))[-1], maxiter=1000)[0] / norms
        if not shares.any():
            shares[-1] = 1.0
        shares /= shares.sum()
        level = max(float(errors @ shares), floor)
    return rest.new_tensor(shares)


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
    """Measures the primal and the dual on the data, and offers them to the `certificate`."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.certificate = Certificate(problem.weights)
        self.averages = Averages()
        self.bundle = Bundle(problem.weights)
        self.noise = 0.0  # the most by which rounding has been seen to move the primal
        self.drift = 0.0  # the share by which the steps' w(α) was off, when it was last rebuilt
        self._exact = problem.is_exact
        self._rounding = 1e-8 if self._exact else 1e-4

    def forget(self) -> None:
        self.certificate.forget()
        self.noise = 0.0
        self.averages.forget()
        self.bundle.forget()

    def forget_duals(self) -> None:
        """Drop the dual bound and what it came from. Unlike the primal, it cannot be measured again."""
        self.certificate.dual = -math.inf
        self.averages.forget_duals()
        self.bundle.forget()

    def lengthen(self) -> None:
        """Pad the kept vectors with zeros, after the weights have grown in number."""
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
        """Lower a dual that claims convergence by all that rounding may have added to it."""
        if self.certificate.gap <= tol:
            self._allow_for_rounding(route)
        self._check_order()
        if self.certificate.gap <= tol:
            self._allow_for_drift(route, measured)

    def evaluate(self, route: Route, known: Measurement | None = None) -> PassBounds:
        """Measure the primal and the dual at the present weights and duals, unless `known` has the sums."""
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
        overlap = inner(iterate, implied)
        # Near the optimum the overlap is at most 2P. Far above that, it cancels with `linear` and leaves rounding.
        allowance = self._rounding * max(abs(overlap) - 2 * self.certificate.primal, 0.0)
        allowance += _most_drift_in_dual(iterate, implied, overlap) if problem.weights.is_float32 else 0.0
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
        """Offer the dual of an average or a mixture of the last passes, whichever suits the problem."""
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
        """Derive w(α) from the duals alone, note its `drift` from the steps' `implied`, and refuse a large one."""
        problem = self.problem
        rebuilt = route.implied(problem)
        weights = problem.weights
        self.drift = drift = distance(rebuilt, implied) / max(math.sqrt(inner(implied, implied)), 1e-3 * problem.C)
        is_rounded = weights.is_float32 or weights.needs_rebuilding
        of_arithmetic = 1e-5 if self._exact else 2e-3
        if not drift <= (_REFUSED_DRIFT if is_rounded else of_arithmetic):
            raise InputError(f"the weights differ by {drift:.2%} from those that the duals imply: {cause}")
        return rebuilt

    def _allow_for_drift(self, route: Route, evaluation: PassBounds) -> None:
        """Lower the dual by what the rounding of all the updates may have added to it."""
        iterate, implied, *_ = evaluation.progress
        rebuilt = self.rebuilt(route, implied, CHANGED)
        overlap_change = inner(iterate, rebuilt) - inner(iterate, implied)
        corrected = evaluation.dual_linear + overlap_change - self.problem.weights.conjugate(rebuilt)
        # The best duals' w(α) is within √(2·gap) of w, which can be far nearer than this pass's.
        drift = self.problem.weights.distance(rebuilt, implied)
        reach = math.sqrt(2 * max(self.certificate.primal - self.certificate.dual, 0.0))
        self.certificate.dual -= min(abs(corrected - evaluation.dual), drift * (reach + drift / 2))

    def _allow_for_rounding(self, route: Route) -> None:
        """Lower the dual by what float32 scores may be off. Nudged by a few last digits, the weights round anew."""
        certificate = self.certificate
        if self.problem.is_exact or certificate.best is None:
            return
        losses = [self._totals(route.losses(self.problem, certificate.best * factor))[0] for factor in _NUDGES]
        self.noise = max(self.noise, max(losses) - min(losses))
        certificate.dual -= 3 * self.noise  # Either bound is the luckiest of many.

    def _totals(self, *columns: Array) -> list[float]:
        """Return Σ C_i x_i of each column, over the examples of all processes."""
        scales = self.problem.C * self.problem.duals.sample_weights
        with np.errstate(over="ignore"):  # `evaluate` says so in its own words.
            return self.problem.ranks.totals(*((scales * column).sum() for column in columns))


def _most_drift_in_dual(iterate: Tensor, implied: Tensor, overlap: float) -> float:
    """Bound what an error δ in w(α) adds to D, which is ⟨w − w(α), δ⟩ + ½‖δ‖²."""
    square = overlap if implied is iterate else inner(implied, implied)
    lag = 0.0 if implied is iterate else math.sqrt(max(inner(iterate, iterate) - 2 * overlap + square, 0.0))
    drift = MOST_DRIFT * math.sqrt(square)
    return drift * (lag + drift / 2)
