"""What the kernels on tensors share: a span's labels are summed out before the charts, and get their shares after."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from structeg.semirings import LOG, MAX, Semiring
from structeg.structures.brackets import span_mask
from structeg.structures.contract.checks import IGNORED, check_shape
from structeg.structures.dispatch import table
from structeg.structures.dispatch.results import Best, Marginals, nan_where_unsound, with_nan_rows
from structeg.structures.spans.structure import SpanTree


class SpanUses(NamedTuple):
    values: Tensor  # [B]
    left: Tensor  # [B,N,N], each span's marginal as a left child
    right: Tensor  # the same as a right child or the root

    @classmethod
    def at_root(cls, rights: Tensor, lengths: Tensor, wanted: bool) -> "SpanUses":
        """Start from the inside chart, with a marginal for the root alone."""
        root = (lengths - 1).clamp_(min=0)[:, None]
        values = rights[:, 0].gather(1, root)[:, 0].masked_fill_(lengths == 0, 0.0)
        if not wanted:
            return cls(values, values, values)
        right = torch.zeros_like(rights)
        right[:, 0].scatter_(1, root, ((values > -math.inf) & (lengths > 0)).to(rights.dtype)[:, None])
        return cls(values, torch.zeros_like(rights), right)


# From each span's own score as either child, the lengths, the semiring, and whether to go on to the outside pass
Charts = Callable[[Tensor, Tensor, Tensor, Semiring, bool], SpanUses]


def register(backend: str, charts: Charts) -> None:
    def value(tree: SpanTree) -> Tensor | None:
        return _solve(charts, tree, LOG, False)[0] if tree._like.numel() else None

    def marginals(tree: SpanTree) -> Marginals | None:
        if not tree._like.numel():
            return None
        values, children = _solve(charts, tree, LOG, True)
        out = torch.zeros_like(children[0][0])
        for scores, used in children:
            out.addcmul_(scores.softmax(3).masked_fill_(used[..., None] == 0, 0.0), used[..., None])
        return with_nan_rows(values, [out])

    def best(tree: SpanTree) -> Best | None:
        if not tree._like.numel():
            return None
        values, children = _solve(charts, tree, MAX, True)
        labels = tree.lengths.new_full(tree._label_shape, IGNORED)
        for scores, used in children:
            labels = scores.argmax(3).where((used > 0) & (values > -math.inf)[:, None, None], labels)
        return Best(values, labels)

    table.register(SpanTree, backend, value=value, marginals=marginals, best=best)


def _solve(
    charts: Charts, tree: SpanTree, semiring: Semiring, wanted: bool
) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """Return the values, and the spans' scores with their uses: as right children, then as left if those differ."""
    spans = tree._round(tree._like.detach())
    batch, width, _, count = spans.shape
    check_shape(
        "spans", spans.shape, (batch, width, width, max(count, 1 if tree.empty_label is None else tree.empty_label + 1))
    )
    check_shape("lengths", tree.lengths.shape, (batch,))
    lengths = tree.lengths.clamp(0, width)  # To look at them would wait for the GPU.
    choices = [spans.where(span_mask(lengths, width)[..., None], 0.0)]
    if tree.empty_label is not None:
        several_words = ~torch.eye(width, dtype=torch.bool, device=spans.device)[..., None]
        choices.append(choices[0].masked_fill(several_words & tree._is_empty(), -math.inf))
    summed = [(scores.logsumexp(3) if semiring is LOG else scores.amax(3)).contiguous() for scores in choices]
    values, left, right = charts(summed[-1], summed[0], lengths, semiring, wanted)
    values = nan_where_unsound(tree, values.masked_fill(lengths != tree.lengths, math.nan))
    return values, list(zip(choices, [left + right] if tree.empty_label is None else [right, left]))
