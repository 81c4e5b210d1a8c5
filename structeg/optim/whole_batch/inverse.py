"""L-BFGS's estimate of the inverse Hessian. It starts from (R + cG)⁻¹, where G is the features' second moments."""

import torch
from torch import Tensor

from structeg.io.state import Json, require
from structeg.optim.problem.weights import Weights
from structeg.optim.routes.moments import Moments, Table

_MOST_PAIRS = 400  # A cold hinge needs a long memory.
_FEWEST_PAIRS = 6
_SOFTEN_BELOW = 0.5
_MOST_ENTRIES = 2**23  # of the steps, and again of the gradient's changes


class InverseHessian:
    def __init__(self, weights: Weights, moments: Moments, scale: float) -> None:
        self.weights = weights
        self.moments = moments
        self.scale = scale  # c
        self.steps = self.changes = weights.point.new_zeros(0, len(weights.point))

    def scale_losses(self, ratio: float) -> None:
        self._scale_pairs(ratio)
        self.scale *= ratio

    def soften(self, step: Tensor, change: Tensor, predicted: float) -> None:
        """If a step has met far less curvature than was `predicted`. BFGS alone is slow to unlearn a large one."""
        penalty = float(step.square() @ self.weights.decays())
        found = float(step @ change) - penalty
        expected = _SOFTEN_BELOW * (predicted - penalty)
        if expected > max(found, 0.0):
            self._scale_pairs(max(found / expected, 0.5))

    def learn(self, step: Tensor, change: Tensor) -> None:
        """From a step, and the change of the gradient along it."""
        if not step @ change > 0:  # The objective is strictly convex, so this is rounding.
            return
        kept = min(max(_MOST_ENTRIES // len(step), _FEWEST_PAIRS), _MOST_PAIRS) - 1
        self.steps = torch.cat([self.steps[-kept:], step[None]])
        self.changes = torch.cat([self.changes[-kept:], change[None]])
        # c moves toward the value at which the first estimate has the right size along this pair.
        self.scale *= min(max(float(change @ self._first_estimate(change) / (step @ change)), 0.1), 10.0)

    def times(self, gradient: Tensor) -> Tensor:
        """The two loops, as triangular solves."""
        products = self.steps @ self.changes.T
        first = torch.linalg.solve_triangular(products, self.steps @ gradient[:, None], upper=True)[:, 0]
        scaled = self._first_estimate(gradient - first @ self.changes)
        residual = products.diagonal() * first - self.changes @ scaled
        return scaled + torch.linalg.solve_triangular(products.T, residual[:, None], upper=False)[:, 0] @ self.steps

    def _scale_pairs(self, ratio: float) -> None:
        """The losses' share of each change."""
        self.changes = torch.lerp(self.steps * self.weights.decays(), self.changes, ratio)

    def _first_estimate(self, vector: Tensor) -> Tensor:
        decays = self.weights.decays()
        solved = vector / (decays + self.scale * self.moments.counts)
        for places, gram in self.moments.tables:
            matrix = self.scale * gram
            matrix.diagonal().mul_(1 + 1e-11).add_(decays[places[:, 0]])  # Rounding must not make it indefinite.
            solved[places] = torch.cholesky_solve(vector[places], torch.linalg.cholesky(matrix))
        return solved

    def state_dict(self) -> Json:
        tables = [[places.cpu(), gram.cpu()] for places, gram in self.moments.tables]
        vectors = {"counts": self.moments.counts.cpu(), "steps": self.steps.cpu(), "changes": self.changes.cpu()}
        return vectors | {"tables": tables, "scale": self.scale}

    @classmethod
    def restore(cls, weights: Weights, state: Json) -> "InverseHessian":
        point = weights.point
        tables = [Table(places.to(point.device), gram.to(point)) for places, gram in state["tables"]]
        inverse = cls(weights, Moments(state["counts"].to(point), tables), state["scale"])
        inverse.steps = state["steps"].to(point)
        inverse.changes = state["changes"].to(point)
        fits = all(
            gram.shape == (len(places),) * 2 and 0 <= places.min() <= places.max() < len(point)
            for places, gram in tables
        )
        shapes = inverse.steps.shape, inverse.changes.shape, (len(inverse.steps), *state["counts"].shape)
        require(fits and set(shapes) == {(len(inverse.steps), len(point))}, "its history has the wrong shape")
        return inverse
