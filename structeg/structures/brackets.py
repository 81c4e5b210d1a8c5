"""What the two kinds of tree share: labels [B,N,N] by first and last word, with −100 where there is no span."""

import torch
from torch import Tensor

from structeg.structures.contract.checks import refuse


def span_mask(lengths: Tensor, width: int) -> Tensor:
    """Return a mask [B,N,N] of the spans inside each sentence."""
    positions = torch.arange(width, device=lengths.device)
    return (positions[:, None] <= positions) & (positions < lengths[:, None, None])


def crossing(brackets: Tensor) -> Tensor:
    """Return a mask [B,N,N] of the spans that overlap one of `brackets` [B,N,N] without nesting."""
    positions = torch.arange(brackets.shape[1], device=brackets.device)
    first = positions[:, None]
    last = positions
    if not len(positions):
        return brackets
    # A bracket crosses if it begins inside the span and ends after it, or ends inside and begins before.
    latest_end = torch.where(brackets, last, -1).amax(2)
    earliest_start = torch.where(brackets, first, len(positions)).amin(1)
    after = torch.where(last > first, latest_end[:, None, :], -1).cummax(2).values > last
    ends = torch.where(first < last, earliest_start[:, :, None], len(positions))
    return after | (ends.flip(1).cummin(1).values.flip(1) < first)


def check_nested(brackets: Tensor, inside: Tensor) -> None:
    refuse(
        brackets & ~inside,
        lambda index: f"labels must be -100 outside the sentence, but row {index[0]} has span {tuple(index[1:])}",
    )
    refuse(
        brackets & crossing(brackets),
        lambda index: f"labels must form a tree, but in row {index[0]} span {tuple(index[1:])} crosses another",
    )


def check_binary(brackets: Tensor, lengths: Tensor) -> None:
    """Check that nested spans form a whole binary tree, as they do exactly if there are 2n − 1."""
    counts = brackets.sum((1, 2))
    wanted = (2 * lengths - 1).clamp(min=0)
    refuse(
        counts != wanted,
        lambda index: (
            f"labels must form a binary tree over all words, with {int(wanted[index[0]])} spans, "
            f"but row {index[0]} has {int(counts[index[0]])}"
        ),
    )
