"""What the kernels on tensors share: a span's labels are summed out before the charts, and get their shares after."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from structeg.structures.brackets import span_mask


class SpanUses(NamedTuple):
    values: Tensor  # [B]
    left: Tensor  # [B,N,N], each span's marginal as a left child
    right: Tensor  # the same as a right child or the root

    @classmethod
    def at_root(cls, rights: Tensor, lengths: Tensor, wanted: bool) -> "SpanUses":
        """From the inside chart. Only the root has its marginal so far."""
        root = (lengths - 1).clamp_(min=0)[:, None]
        values = rights[:, 0].gather(1, root)[:, 0].masked_fill_(lengths == 0, 0.0)
        if not wanted:
            return cls(values, values, values)
        right = torch.zeros_like(rights)
        right[:, 0].scatter_(1, root, ((values > -math.inf) & (lengths > 0)).to(rights.dtype)[:, None])
        return cls(values, torch.zeros_like(rights), right)


Charts = Callable[[Tensor, Tensor, Tensor, bool, bool], SpanUses]


def marginals(
    charts: Charts, spans: Tensor, lengths: Tensor, empty: int | None, summed: bool, wanted: bool
) -> tuple[Tensor, list[Tensor]]:
    """Log-partitions, or best scores if not `summed`, and their gradients."""
    _, width, _, count = spans.shape
    device = spans.device
    # The labels of a right child, and then of a left child if they differ.
    choices = [spans.where(span_mask(lengths, width)[..., None], 0.0)]
    if empty is not None:
        several_words = ~torch.eye(width, dtype=torch.bool, device=device)[..., None]
        choices.append(choices[0].masked_fill(several_words & (torch.arange(count, device=device) == empty), -math.inf))
    own = [(scores.logsumexp(3) if summed else scores.amax(3)).contiguous() for scores in choices]
    values, left, right = charts(own[-1], own[0], lengths, summed, wanted)
    if not wanted:
        return values, [values]
    out = torch.zeros_like(choices[0])
    for scores, used in zip(choices, [left + right] if empty is None else [right, left]):
        if summed:
            out.addcmul_(scores.softmax(3).masked_fill_(used[..., None] == 0, 0.0), used[..., None])
        else:
            out.scatter_add_(3, scores.argmax(3, keepdim=True), used[..., None])
    return values, [out]
