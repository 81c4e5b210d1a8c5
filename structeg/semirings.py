"""Semirings: one recursion over a structure computes a different quantity in each.

A value is a tensor shaped like the scores that it was lifted from. A semiring may add dimensions of its own in
front, so recursions count dimensions from the back. Zero is `lift(-inf)` and one is `lift(0)`.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from structeg.devices import widest

__all__ = ["Log", "Max", "Semiring"]


class Semiring(ABC):
    """Subclass this and pass an instance to `Structure.reduce`. Only `sum` has no default."""

    def lift(self, scores: Tensor) -> Tensor:
        """Turn scores, which are log-potentials and may be −inf, into values."""
        return scores

    def times(self, a: Tensor, b: Tensor) -> Tensor:
        """Return a ⊗ b, with broadcasting."""
        return a + b

    @abstractmethod
    def sum(self, values: Tensor, dim: int) -> Tensor:
        """Return ⊕ along the negative dimension `dim`."""


def _shift(values: Tensor, dim: int) -> Tensor:
    return values.detach().amax(dim, keepdim=True).nan_to_num(0.0, 0.0, 0.0)


class Log(Semiring):
    """⊕ is logsumexp and ⊗ is +. The total is the log-partition, and its gradient the marginals."""

    def sum(self, values: Tensor, dim: int) -> Tensor:
        # torch.logsumexp has a NaN gradient where every term is −inf.
        shift = _shift(values, dim)
        mass = (values - shift).exp().sum(dim)
        empty = mass == 0
        return (mass.masked_fill(empty, 1.0).log() + shift.squeeze(dim)).masked_fill(empty, -math.inf)


class Max(Semiring):
    """⊕ is max and ⊗ is +. The total is the best score, and its gradient the indicator of one best structure."""

    def sum(self, values: Tensor, dim: int) -> Tensor:
        return values.max(dim).values  # amax would share the gradient among ties.


LOG = Log()
MAX = Max()


def gumbel_like(values: Tensor, generator: torch.Generator | None) -> Tensor:
    uniform = torch.rand(values.shape, generator=generator, dtype=widest(values.device), device=values.device)
    return -(-uniform.clamp_min(torch.finfo(uniform.dtype).tiny).log()).log()


class Sampling(Log):
    """`Log`, but each ⊕ sends its gradient to one term, drawn by its share. The gradient is an exact sample."""

    def __init__(self, generator: torch.Generator | None) -> None:
        self.generator = generator

    def sum(self, values: Tensor, dim: int) -> Tensor:
        gumbel = gumbel_like(values, self.generator)
        drawn = values.gather(dim, (values.detach() + gumbel).argmax(dim, keepdim=True)).squeeze(dim)
        drawn = drawn.masked_fill(drawn == -math.inf, 0.0)
        return super().sum(values.detach(), dim) + (drawn - drawn.detach())


def factor_out(semiring: Semiring, values: Tensor) -> tuple[Tensor, Tensor]:
    """Split values into (rest, a factor common to the last dimension), to keep long products precise."""
    if not isinstance(semiring, Log):
        return values, semiring.lift(values.new_zeros(1))
    shift = _shift(values, -1)
    return values - shift, shift.squeeze(-1)
