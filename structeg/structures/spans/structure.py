"""Binary trees of labelled spans, and the checks of brackets that grammars share with them.

The labels of both are [B,N,N] by first and last word, with −100 where there is no span.
"""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from structeg.errors import InputError
from structeg.semirings import Semiring
from structeg.structures.common.checks import (
    IGNORED,
    Lengths,
    as_index,
    as_lengths,
    check_cost,
    check_labels,
    check_tensor,
    refuse,
)
from structeg.structures.common.parts import labels_of
from structeg.structures.contract.base import Structure


class TreeParts(NamedTuple):
    spans: Tensor


class SpanTree(Structure[TreeParts]):
    """Binary trees over n words, with a label on each of their 2n − 1 spans. A tree scores the sum of its spans.

    Args:
        spans: [B,N,N,L], by first word, last word and label. Entries below the diagonal are not read.
        lengths: [B].
        empty_label: the label of spans that are no constituent. With it, the structures are trees of any branching,
            each with one binarisation: an empty span of several words is never a left child.
        backend: forces "reference", "numba", "shallow" or "triton".

    Labels are [B,N,N], with −100 where there is no span. With an empty label, gold labels need only hold the real
    constituents. The cost is 1 for each labelled span that the gold tree lacks; with an empty label, 1 for each wrong
    constituent and 1 for each missed one.

    >>> SpanTree(torch.zeros(1, 4, 4, 1)).count()
    tensor([5.], dtype=torch.float64)
    """

    _operator = "SpanTree"

    def __init__(
        self, spans: Tensor, lengths: Lengths = None, empty_label: int | None = None, *, backend: str | None = None
    ) -> None:
        check_tensor("spans", spans, "floating-point", None, ("B", "N", "N", "L"))
        _, width, other, count = spans.shape
        if width != other or count == 0:
            raise InputError(f"spans must have shape [B, N, N, L] with at least one label, got {list(spans.shape)}")
        if empty_label is not None and not (isinstance(empty_label, int | np.integer) and 0 <= empty_label < count):
            raise InputError(f"empty_label must be None or from 0 to {count - 1}, got {empty_label!r}")
        self.lengths = as_lengths(lengths, spans)
        self.empty_label = empty_label
        super().__init__(TreeParts(spans), backend)

    def reduce(self, semiring: Semiring) -> Tensor:
        """Sum β(i, j) = (⊕_l spans(i, j, l)) ⊗ ⊕_k β(i, k) ⊗ β(k + 1, j), a width at a time."""
        spans = self._unpadded().spans
        times = semiring.times
        width = spans.shape[1]
        total = semiring.lift(spans[..., :0].sum((1, 2, 3)))
        any_label = real_label = semiring.sum(semiring.lift(spans), -1)
        if self.empty_label is not None:
            real_label = semiring.sum(semiring.lift(spans.masked_fill(self._is_empty(), -math.inf)), -1)
        # `lefts` is [first word, width] and `rights` [last word, width reversed], so a span's splits line up.
        lefts = rights = right = any_label.diagonal(0, -2, -1)[..., None]
        for w in range(width):
            if w:
                lefts = lefts[..., :-1, :]
                rights = rights[..., 1:, :]
                inner = semiring.sum(times(lefts, rights), -1)
                left, right = (
                    times(inner, summed.diagonal(w, -2, -1))[..., None] for summed in (real_label, any_label)
                )
                lefts = torch.cat([lefts, left], -1)
                rights = torch.cat([right, rights], -1)
            total = torch.where(self.lengths == w + 1, right[..., 0, 0], total)
        return total

    def indicator(self, labels: Tensor) -> TreeParts:
        return self._indicator(self._checked(labels))

    def decode(self, indicator: TreeParts) -> Tensor:
        return labels_of(indicator.spans)

    def cost(self, labels: Tensor, matrix: Tensor | None = None) -> TreeParts:
        labels = self._checked(labels)
        count = self._like.shape[3]
        table = check_cost(matrix, count, self._like.new_empty(0, dtype=self._dtype))
        if self.empty_label is None:
            table = torch.cat([table, torch.ones_like(table[:1])])
        else:
            real = ~self._is_empty()
            table = table * (1 + (real & real[:, None])) if matrix is None else table
            table = table - table[:, self.empty_label, None]  # A span that a tree lacks is as good as an empty one.
        absent = count if self.empty_label is None else self.empty_label
        return TreeParts(
            table[as_index(labels.masked_fill(labels == IGNORED, absent), len(table))] * self.part_mask()[0]
        )

    def part_mask(self) -> tuple[Tensor]:
        return (span_mask(self.lengths, self._like.shape[1])[..., None],)

    def condition(self, allowed: Tensor) -> Self:
        """Keep the trees that agree with `allowed`.

        That is bools [B,N,N,L], the labelled spans that may be used; or bools [B,N,N], brackets that must be
        constituents; or labels [B,N,N], spans that must be there with that label, and −100 elsewhere.
        """
        spans = self._like
        if isinstance(allowed, Tensor) and allowed.dim() == 3:
            kind = "bool" if allowed.dtype == torch.bool else "integer"
            check_tensor("allowed", allowed, kind, spans, spans.shape[:3])
            if kind == "bool":
                brackets = allowed
                fitting = ~self._is_empty()
            else:
                brackets = allowed != IGNORED
                fitting = allowed[..., None] == torch.arange(spans.shape[3], device=spans.device)
                check_labels(allowed, brackets, spans.shape[3])
            check_nested(brackets, self.part_mask()[0][..., 0])
            # A binary tree has every span that none of its own crosses.
            allowed = ~crossing(brackets)[..., None] & (fitting | ~brackets[..., None])
        check_tensor("allowed", allowed, "bool", spans, spans.shape)
        return self.with_potentials(TreeParts(spans.masked_fill(~allowed, -math.inf)))

    def _risks(self, marginals: TreeParts) -> TreeParts:
        if self.empty_label is None:
            return TreeParts(-marginals.spans)
        return TreeParts((1 - 2 * marginals.spans).masked_fill(self._is_empty(), 0.0))

    @property
    def _label_shape(self) -> tuple[int, ...]:
        return self._like.shape[:3]

    def _indicator(self, labels: Tensor) -> TreeParts:
        return TreeParts(self._round(labels[..., None] == torch.arange(self._like.shape[3], device=labels.device)))

    def _check_comparable(self, other: Self) -> None:
        super()._check_comparable(other)
        if other.empty_label not in (None, self.empty_label):
            raise InputError(f"other must have no empty_label or the same, {self.empty_label}, got {other.empty_label}")

    def _settings(self) -> dict[str, object]:
        empty_label = None if self.empty_label is None else int(self.empty_label)
        return {"lengths": self.lengths, "empty_label": empty_label, "backend": self._backend}

    def _locate(self, labels: Tensor, row: int) -> str:
        forbidden = ((self.indicator(labels).spans[row] > 0) & (self._like[row] == -math.inf)).nonzero().tolist()
        return f": span {tuple(forbidden[0][:2])} cannot have label {forbidden[0][2]}" if forbidden else ""

    def _is_empty(self) -> Tensor:
        """Return a mask [L] of the empty label."""
        labels = torch.arange(self._like.shape[3], device=self._like.device)
        return labels == (-1 if self.empty_label is None else self.empty_label)

    def _checked(self, labels: Tensor) -> Tensor:
        """Check the labels, and return those of whole binary trees."""
        check_tensor("labels", labels, "integer", self._like, self._like.shape[:3])
        labels = labels.long()
        inside = self.part_mask()[0][..., 0]
        check_labels(labels, labels != IGNORED, self._like.shape[3])
        brackets = labels != IGNORED
        if self.empty_label is None:
            check_nested(brackets, inside)
            check_binary(brackets, self.lengths)
            return labels
        brackets = brackets & (labels != self.empty_label)
        check_nested(brackets, inside)
        if not labels.shape[1]:
            return labels
        # Binarising adds the words, and each span that crosses nothing and runs to the end of its parent.
        positions = torch.arange(labels.shape[1], device=labels.device)
        ends = (brackets.cumsum(1) > 0) | (positions == self.lengths[:, None, None] - 1)
        added = inside & ~crossing(brackets) & (ends | (positions[:, None] == positions))
        return torch.where(brackets, labels, torch.where(added, self.empty_label, IGNORED))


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
