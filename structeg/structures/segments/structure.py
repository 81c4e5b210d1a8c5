"""Semi-Markov chains, in torch-struct's layout."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from structeg.errors import InputError
from structeg.semirings import Semiring
from structeg.structures.common.checks import (
    IGNORED,
    Lengths,
    as_index,
    as_lengths,
    check_labels,
    check_tensor,
    refuse,
)
from structeg.structures.common.parts import labels_of
from structeg.structures.contract.base import Structure
from structeg.structures.span_segments.structure import SpanSegments


class SegmentParts(NamedTuple):
    edges: Tensor


class SemiMarkov(Structure[SegmentParts]):
    """Labelled boundaries among N positions; the first and the last position are always boundaries.

    `edges[b, n, k, to, from]`, of shape [B,N−1,K,C,C], scores the segment from boundary n to boundary n + k, for k from
    1 to K − 1. Labels are [B,N], with −100 inside segments. The cost is 1 for each edge that the gold labels lack. A
    row of fewer than two positions has no edge, and only the empty structure. `from_spans` needs far less memory.

    >>> SemiMarkov(torch.zeros(1, 3, 3, 1, 1)).count()
    tensor([3.], dtype=torch.float64)
    """

    _operator = "SemiMarkov"

    def __init__(self, edges: Tensor, lengths: Lengths = None, *, backend: str | None = None) -> None:
        check_tensor("edges", edges, "floating-point", None, ("B", "N-1", "K", "C", "C"))
        batch, steps, longest, count, other = edges.shape
        if count != other or not count or longest < 2 or not steps:
            raise InputError(
                f"edges must have shape [B, N-1, K, C, C] with N and K of 2 or more, got {list(edges.shape)}"
            )
        self.lengths = as_lengths(lengths, edges.new_empty(batch, steps + 1))
        super().__init__(SegmentParts(edges), backend)

    @staticmethod
    def from_spans(
        spans: Tensor, transitions: Tensor, lengths: Lengths = None, *, backend: str | None = None
    ) -> SpanSegments:
        """Build the cuts of T positions into labelled segments, scored by the segments and by neighbouring labels.

        Args:
            spans: [B,T,W,K], by first position, width − 1 and label. Those that pass the end are not read.
            transitions: [K,K] or [B,K,K], indexed [from, to].
            lengths: [B].
            backend: forces "reference", "numba", "host" or "triton".

        Labels are [B,T], with a segment's label at its first position and −100 elsewhere. The cost is 1 for each
        position in a segment that the gold labels lack.

        >>> SemiMarkov.from_spans(torch.tensor([[[[0.0], [1.0]]] * 4]), torch.zeros(1, 1)).argmax()
        tensor([[   0, -100,    0, -100]])
        """
        return SpanSegments(spans, transitions, lengths, backend=backend)

    def reduce(self, semiring: Semiring) -> Tensor:
        """Sum α(n, c) = ⊕_k ⊕_d α(n − k, d) ⊗ edges(n − k, k, c, d), from α(0) = 1."""
        edges = self._unpadded().edges
        alpha = semiring.lift(torch.zeros_like(edges[:, 0, 0, 0]))
        total = alpha[..., 0]
        arrivals = []
        for n, leaving in enumerate(edges.unbind(1), 1):
            arrivals.append(semiring.sum(semiring.times(semiring.lift(leaving), alpha[..., None, None, :]), -1))
            alpha = semiring.sum(
                torch.stack([arrivals[n - k][..., k, :] for k in range(1, min(n + 1, edges.shape[2]))], -1), -1
            )
            total = torch.where(self.lengths == n + 1, semiring.sum(alpha, -1), total)
        return total

    def indicator(self, labels: Tensor) -> SegmentParts:
        _, steps, longest, count, _ = self._like.shape
        check_tensor("labels", labels, "integer", self._like, self._label_shape)
        labels = labels.long()
        positions = torch.arange(steps + 1, device=labels.device)
        last = self.lengths[:, None] - 1
        inside = (positions <= last) & (last > 0)
        boundaries = inside & ((labels >= 0) | (positions == 0) | (positions == last))
        check_labels(labels, boundaries, count)
        sizes = positions[1:] - (positions * boundaries).cummax(1).values[:, :-1]
        refuse(
            boundaries[:, 1:] & (sizes >= longest),
            lambda index: (
                f"labels must have segments shorter than {longest}, "
                f"but row {index[0]} has a longer one before position {index[1] + 1}"
            ),
        )
        return self._indicator(labels.masked_fill(~boundaries, IGNORED))

    def decode(self, indicator: SegmentParts) -> Tensor:
        leaving = labels_of(indicator.edges.sum((2, 3)))
        starts, sizes = (torch.arange(size, device=leaving.device) for size in indicator.edges.shape[1:3])
        final = (starts[:, None] + sizes == self.lengths[:, None, None] - 1)[..., None]
        last = labels_of((indicator.edges.sum(4) * final).sum((1, 2)))
        labels = torch.nn.functional.pad(leaving, (0, 1), value=IGNORED)
        return torch.where(
            torch.arange(labels.shape[1], device=labels.device) == self.lengths[:, None] - 1, last[:, None], labels
        )

    def cost(self, labels: Tensor, matrix: Tensor | None = None) -> SegmentParts:
        if matrix is not None:
            raise InputError("cost must be None for a semi-Markov chain")
        return SegmentParts((1 - self.indicator(labels).edges) * self.part_mask()[0])

    def part_mask(self) -> tuple[Tensor]:
        starts, sizes = (torch.arange(size, device=self._like.device) for size in self._like.shape[1:3])
        return (((sizes > 0) & (starts[:, None] + sizes < self.lengths[:, None, None]))[..., None, None],)

    def condition(self, allowed: Tensor) -> Self:
        """Keep the cuts that agree with `allowed`: bools like the edges, or boundaries' labels with −100 for any."""
        if not isinstance(allowed, Tensor) or allowed.dtype == torch.bool:
            return super().condition(allowed)
        _, steps, longest, count, _ = self._like.shape
        check_tensor("allowed", allowed, "integer", self._like, self._label_shape)
        allowed = allowed.long()
        positions = torch.arange(steps + 1, device=allowed.device)
        known = (allowed != IGNORED) & (positions < self.lengths[:, None])
        check_labels(allowed, known, count)
        fits = ~known[..., None] | (allowed[..., None] == torch.arange(count, device=allowed.device))
        ends = (positions[:-1, None] + torch.arange(longest, device=allowed.device)).clamp(max=steps)
        passed = known.cumsum(1)
        is_clear = passed[:, (ends - 1).clamp(min=0)] == passed[:, :-1, None]
        return super().condition(is_clear[..., None, None] & fits[:, ends, :, None] & fits[:, :-1, None, None])

    @property
    def _label_shape(self) -> tuple[int, ...]:
        return self._like.shape[0], self._like.shape[1] + 1

    def _indicator(self, labels: Tensor) -> SegmentParts:
        edges = self._like
        _, steps, longest, count, _ = edges.shape
        positions = torch.arange(steps + 1, device=edges.device)
        starts = (positions * (labels >= 0)).cummax(1).values[:, :-1]
        sizes = positions[1:] - starts
        ends = labels[:, 1:] >= 0
        places = (((starts * longest + sizes) * count + labels[:, 1:]) * count + labels.gather(1, starts)) * ends
        flat = edges.new_zeros(len(edges), math.prod(edges.shape[1:]), dtype=self._dtype)
        return SegmentParts(flat.scatter_add(1, as_index(places, flat.shape[1]), self._round(ends)).view(edges.shape))

    def _risks(self, marginals: SegmentParts) -> SegmentParts:
        return SegmentParts(1 - marginals.edges)

    def _settings(self) -> dict[str, object]:
        return {"lengths": self.lengths, "backend": self._backend}
