"""Adds up what the scorer's backward pass gives, dense or sparse."""

from collections.abc import Iterator
from types import EllipsisType
from typing import NamedTuple

import torch
from torch import Tensor

from structeg.optim.problem.weights import Weights
from structeg.optim.routes.batch import Batch

Gradients = list[Tensor | None]  # for each parameter


class Piece(NamedTuple):
    parameter: int  # its number
    place: tuple[Tensor, ...] | EllipsisType
    values: Tensor


def pieces_of(gradients: Gradients) -> Iterator[Piece]:
    """In float64. Of a sparse gradient, only its rows are touched."""
    for number, gradient in enumerate(gradients):
        if gradient is not None and gradient.is_sparse and gradient.is_cpu:  # On a GPU, `coalesce` would wait.
            gradient = gradient.double().coalesce()
            yield Piece(number, tuple(gradient.indices()), gradient.values())
        elif gradient is not None:
            yield Piece(number, ..., gradient.double().to_dense())


def flat_gradient(weights: Weights, gradients: Gradients) -> Tensor:
    """Like the weights."""
    pairs = zip(weights.parameters, gradients)
    dense = [torch.zeros_like(parameter) if found is None else found.to_dense() for parameter, found in pairs]
    return torch.cat([gradient.flatten() for gradient in dense]).double()


def add_gradients(weights: Weights, gradients: Gradients, scale: float, total: Tensor) -> None:
    """`total` is a flat vector like the weights."""
    targets = weights.split(total)
    for number, place, values in pieces_of(gradients):
        targets[number][place] += values * scale


def add_implied(batch: Batch, usage: Tensor, total: Tensor) -> None:
    """Add Σ C_i Φ_iᵀ usage_i to `total`."""
    problem = batch.problem
    add_gradients(problem.weights, batch.transposed(usage * batch.column(batch.sample_weights)), problem.C, total)
