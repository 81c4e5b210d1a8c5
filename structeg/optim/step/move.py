"""A change to the weights on the general route."""

import torch
from torch import Tensor

from structeg.optim.problem.weights import Weights, shrunk
from structeg.optim.routes.gradients import Gradients, Piece, flat_gradient, pieces_of


class Move:
    """How the weights answer a change of `-scale * gradients` to w(α).

    `q` is twice the amount by which the dual's quadratic term outgrows its tangent, over the scale.
    """

    def __init__(self, weights: Weights, gradients: Gradients, scale: float) -> None:
        self.weights = weights
        self.pieces: list[Piece] = []
        self.is_flat = weights.curvature is not None or not weights.point.is_cpu  # One piece takes fewer launches.
        self.points = self._split(weights.point)
        shares = []
        for piece in [Piece(0, ..., flat_gradient(weights, gradients))] if self.is_flat else pieces_of(gradients):
            if weights.curvature is None:
                change = piece.values * (-scale / self._stiffness(piece))
            else:
                change = weights.curvature.solve(piece.values) * -scale
            self.pieces.append(piece._replace(values=change))
            if weights.l1:
                shares.append((self._excess_growth(piece, change) * self._stiffness(piece)).sum() / scale)
            else:
                shares.append(-(change.flatten() @ piece.values.flatten()))
        self.q = sum(shares[1:], shares[0]) if shares else weights.point.new_zeros(())

    def add_to(self, vector: Tensor, share: float = 1.0) -> None:
        targets = self._split(vector)
        for number, place, change in self.pieces:
            if place is ...:
                targets[number].add_(change, alpha=share)
            else:
                targets[number][place] += change if share == 1 else change * share

    def preview(self) -> None:
        """Move the parameters alone."""
        for piece in self.pieces:
            self._set_parameter(piece, self._point(piece) + piece.values)
        self.weights.parameters_are_iterate = False

    def keep_if(self, accepted: Tensor) -> None:
        """Otherwise it becomes no change, even if it holds NaN."""
        self.pieces = [piece._replace(values=piece.values.where(accepted, 0.0)) for piece in self.pieces]

    def commit(self, share: float = 1.0) -> None:
        """The parameters must be the iterate, or its preview."""
        self.add_to(self.weights.point, share)
        for piece in self.pieces:
            self._set_parameter(piece, self._point(piece))
        self.weights.parameters_are_iterate = True

    @torch.no_grad()
    def _set_parameter(self, piece: Piece, point: Tensor) -> None:
        if self.is_flat:
            self.weights.set_parameters(self._shrunk(piece, point))
        else:
            parameter = self.weights.parameters[piece.parameter]
            parameter[piece.place] = self._shrunk(piece, point).to(parameter.dtype)

    def _split(self, vector: Tensor) -> list[Tensor]:
        return [vector] if self.is_flat else self.weights.split(vector)

    def _excess_growth(self, piece: Piece, change: Tensor) -> Tensor:
        old = self._shrunk(piece, self._point(piece))
        new = self._shrunk(piece, self._point(piece) + change)
        return (new - old) * (new + old) - 2 * old * change

    def _point(self, piece: Piece) -> Tensor:
        return self.points[piece.parameter][piece.place]

    def _stiffness(self, piece: Piece) -> Tensor | float:
        stiffness = self.weights.stiffness
        return 1.0 if stiffness is None else self._split(stiffness)[piece.parameter][piece.place]

    def _shrunk(self, piece: Piece, values: Tensor) -> Tensor:
        return shrunk(values, self.weights.threshold / self._stiffness(piece)) if self.weights.l1 else values
