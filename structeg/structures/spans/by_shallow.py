"""Inside-outside and CKY in plain PyTorch, a diagonal at a time. They serve accelerators where Triton does not.

A span's labels are summed out before the charts, and get their shares after. Charts are [B, first word, last word]. A
diagonal's children are strided views of them, [B, first word, split].
"""

import math

import torch
from torch import Tensor

from structeg.semirings import LOG, MAX, Semiring
from structeg.structures.common.checks import IGNORED, check_shape
from structeg.structures.contract.inference import nan_where_unsound
from structeg.structures.dispatch.results import Best, Marginals, with_nan_rows
from structeg.structures.dispatch.table import register
from structeg.structures.spans.structure import SpanTree, span_mask


def _charts(as_left: Tensor, as_right: Tensor, lengths: Tensor, semiring: Semiring, wanted: bool) -> tuple[Tensor, ...]:
    """Run the inside pass from each span's score as either child, and the outside pass if it is `wanted`.

    Return the values, and each span's marginal as a left child and as a right child or the root.
    """
    width = as_left.shape[1]
    lefts = as_left.clone()
    rights = as_right.clone()
    splits = []  # for each diagonal: the scores of its splits, or the best split
    for w in range(1, width):
        terms = _left_children(lefts, w) + _right_children(rights, w)
        if semiring is LOG:
            inner = terms.logsumexp(2)
        else:
            inner, terms = terms.max(2)
        splits.append(terms if wanted else inner)
        lefts.diagonal(w, 1, 2).add_(inner)
        rights.diagonal(w, 1, 2).add_(inner)
    root = (lengths - 1).clamp_(min=0)[:, None]
    values = rights[:, 0].gather(1, root)[:, 0].masked_fill_(lengths == 0, 0.0)
    if not wanted:
        return values, values, values
    left_uses = torch.zeros_like(rights)
    right_uses = torch.zeros_like(rights)
    right_uses[:, 0].scatter_(1, root, ((values > -math.inf) & (lengths > 0)).to(rights.dtype)[:, None])
    for w in range(width - 1, 0, -1):
        used = (left_uses.diagonal(w, 1, 2) + right_uses.diagonal(w, 1, 2))[..., None]
        children = _left_children(left_uses, w), _right_children(right_uses, w)
        terms = splits.pop()
        if semiring is LOG:
            shares = terms.softmax(2).nan_to_num_(0.0)  # NaN where no split is allowed
            for child in children:
                child.addcmul_(shares, used)
        else:
            for child in children:
                child.scatter_add_(2, terms[..., None], used)
    return values, left_uses, right_uses


def _left_children(chart: Tensor, w: int) -> Tensor:
    """Return chart[b, i, i + a], for the spans from i to i + w."""
    batch, width, _ = chart.shape
    return chart.as_strided((batch, width - w, w), (width * width, width + 1, 1))


def _right_children(chart: Tensor, w: int) -> Tensor:
    """Return chart[b, i + a + 1, i + w]."""
    batch, width, _ = chart.shape
    return chart.as_strided((batch, width - w, w), (width * width, width + 1, width), width + w)


def _solve(tree: SpanTree, semiring: Semiring, wanted: bool) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """Return the values, and the spans' scores with their uses: as right children, then as left if those differ."""
    spans = tree._round(tree._like.detach())
    batch, width, _, count = spans.shape
    fewest = 1 if tree.empty_label is None else tree.empty_label + 1
    check_shape("spans", spans.shape, (batch, width, width, max(count, fewest)))
    check_shape("lengths", tree.lengths.shape, (batch,))
    lengths = tree.lengths.clamp(0, width)  # To look at them would wait for the GPU.
    choices = [spans.where(span_mask(lengths, width)[..., None], 0.0)]
    if tree.empty_label is not None:
        several_words = ~torch.eye(width, dtype=torch.bool, device=spans.device)[..., None]
        choices.append(choices[0].masked_fill(several_words & tree._is_empty(), -math.inf))
    summed = [(scores.logsumexp(3) if semiring is LOG else scores.amax(3)).contiguous() for scores in choices]
    values, left, right = _charts(summed[-1], summed[0], lengths, semiring, wanted)
    values = nan_where_unsound(tree, values.masked_fill(lengths != tree.lengths, math.nan))
    return values, list(zip(choices, [left + right] if tree.empty_label is None else [right, left]))


def value(tree: SpanTree) -> Tensor | None:
    return _solve(tree, LOG, False)[0] if tree._like.numel() else None


def marginals(tree: SpanTree) -> Marginals | None:
    if not tree._like.numel():
        return None
    values, children = _solve(tree, LOG, True)
    out = torch.zeros_like(children[0][0])
    for scores, used in children:
        out.addcmul_(scores.softmax(3).masked_fill_(used[..., None] == 0, 0.0), used[..., None])
    return with_nan_rows(values, [out])


def best(tree: SpanTree) -> Best | None:
    if not tree._like.numel():
        return None
    values, children = _solve(tree, MAX, True)
    labels = tree.lengths.new_full(tree._label_shape, IGNORED)
    for scores, used in children:
        labels = scores.argmax(3).where((used > 0) & (values > -math.inf)[:, None, None], labels)
    return Best(values, labels)


register(SpanTree, "shallow", value=value, marginals=marginals, best=best)
