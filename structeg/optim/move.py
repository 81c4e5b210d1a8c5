"""A change to the weights on the general route."""

from types import EllipsisType
from typing import NamedTuple

import torch
from torch import Tensor

from structeg.optim.batch import Batch
from structeg.optim.weights import Weights


class _Piece(NamedTuple):
    parameter: int  # its number
    place: tuple[Tensor, ...] | EllipsisType
    change: Tensor


class Move:
    """The change `-scale * gradients` to the weights. Of a sparse gradient, only its rows are touched."""

    def __init__(self, weights: Weights, gradients: list[Tensor | None], scale: float) -> None:
        self.weights = weights
        self.scale = scale
        self.points = weights.split(weights.point)
        self.pieces: list[_Piece] = []
        for number, gradient in enumerate(gradients):
            if gradient is not None and gradient.is_sparse and gradient.is_cpu:  # On a GPU, `coalesce` would wait.
                gradient = gradient.double().coalesce()
                self.pieces.append(_Piece(number, tuple(gradient.indices()), gradient.values() * -scale))
            elif gradient is not None:
                self.pieces.append(_Piece(number, ..., gradient.double().to_dense() * -scale))

    def curvature(self) -> Tensor:
        """q: twice the amount by which ½‖w‖² outgrows its tangent, over the scale."""
        total = self.weights.point.new_zeros(())
        for number, place, change in self.pieces:
            if self.weights.l1:
                point = self.points[number]
                old = self.weights.shrunk(point[place])
                new = self.weights.shrunk(point[place] + change)
                total += ((new - old) * (new + old) - 2 * old * change).sum()
            else:
                total += change.square().sum()
        return total / self.scale

    def add_to(self, vector: Tensor, share: float = 1.0) -> None:
        targets = self.weights.split(vector)
        for number, place, change in self.pieces:
            targets[number][place] += change if share == 1 else change * share

    @torch.no_grad()
    def commit(self, share: float = 1.0) -> None:
        self.add_to(self.weights.point, share)
        for number, place, _ in self.pieces:
            parameter = self.weights.parameters[number]
            parameter[place] = self.weights.shrunk(self.points[number][place]).to(parameter.dtype)


def add_implied(batch: Batch, usage: Tensor, total: Tensor) -> None:
    """Add Σ C_i Φ_iᵀ usage_i to `total`."""
    problem = batch.problem
    gradients = batch.transposed(usage * batch.column(batch.sample_weights))
    Move(problem.weights, gradients, -problem.C).add_to(total)
