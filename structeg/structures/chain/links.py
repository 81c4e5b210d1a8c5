"""A chain as a product of matrices in a semiring, one for each position, for the kernels in plain PyTorch.

Link t scores label j at position t after label i. At the first position all its rows are alike, and at a masked one it
is the identity. Everything is in log space, so it is exact at any range of scores, and nothing asks the host.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Links(NamedTuple):
    emissions: Tensor  # [B,T,K]
    transitions: Tensor  # [B, 1 or T, K, K], by the position that they enter
    start: Tensor  # [B,K]
    end: Tensor  # [B,K]
    mask: Tensor  # [B,T]
    first: Tensor  # [B,T], true at a row's first position

    @classmethod
    def of(cls, emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, mask: Tensor) -> "Links":
        batch, _, count = emissions.shape
        if transitions.dim() == 4:
            transitions = torch.nn.functional.pad(transitions, (0, 0, 0, 0, 1, 0))
        else:
            transitions = transitions.expand(batch, count, count)[:, None]
        end = end.expand(batch, count).where(mask.any(1, keepdim=True), 0.0)
        return cls(emissions, transitions, start.expand(batch, count), end, mask, mask & (mask.cumsum(1) == 1))

    def rows(self, rows: slice) -> "Links":
        return Links(*(tensor[rows] for tensor in self))

    def matrices(self, positions: slice = slice(None)) -> Tensor:
        """Return the links at these positions, [B, positions, K, K]."""
        transitions = self.transitions if self.transitions.shape[1] == 1 else self.transitions[:, positions]
        entering = torch.where(self.first[:, positions, None, None], self.start[:, None, None], transitions)
        return torch.where(
            self.mask[:, positions, None, None], entering + self.emissions[:, positions, None], self.identity()
        )

    def identity(self) -> Tensor:
        count = self.emissions.shape[2]
        matrix = self.emissions.new_full((count, count), -math.inf)
        matrix.diagonal().zero_()
        return matrix


class Uses(NamedTuple):
    """These are the marginals of a run of links."""

    labels: Tensor  # [B, positions, K]; at a masked position, those of the label before
    transitions: Tensor  # [B, 1 or positions, K, K]


def marginals_of(links: Links, positions: slice, matrices: Tensor, before: Tensor, after: Tensor) -> Uses:
    """Return the marginals, from the forward vector before each link and the backward one after, at any scale."""
    pairs = (before[..., None] + after[..., None, :]).add_(matrices).flatten(2).softmax(2).view(matrices.shape)
    labels = pairs.sum(2)
    pairs *= (links.mask[:, positions] ^ links.first[:, positions])[..., None, None]
    return Uses(labels, pairs.sum(1, keepdim=True) if links.transitions.shape[1] == 1 else pairs)


def normalise(values: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Subtract the largest in place, and return it. A NaN or +inf turns all to NaN."""
    top = values.amax(dims, keepdim=True).clamp_(min=torch.finfo(values.dtype).min)
    values -= top
    return top.squeeze(dims)
