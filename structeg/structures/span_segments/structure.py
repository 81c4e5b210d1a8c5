"""Semi-Markov chains with scores for spans and for transitions. `SemiMarkov.from_spans` makes them."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from structeg.errors import InputError
from structeg.semirings import Semiring, factor_out
from structeg.structures.common.checks import (
    IGNORED,
    Lengths,
    as_index,
    as_lengths,
    check_labels,
    check_tensor,
    refuse,
)
from structeg.structures.common.parts import labels_of, zeros_like
from structeg.structures.contract.base import Structure


class SpanParts(NamedTuple):
    spans: Tensor
    transitions: Tensor


class SpanSegments(Structure[SpanParts]):
    _operator = "SpanSegments"

    def __init__(
        self, spans: Tensor, transitions: Tensor, lengths: Lengths = None, *, backend: str | None = None
    ) -> None:
        check_tensor("spans", spans, "floating-point", None, ("B", "T", "W", "K"))
        batch, width, widest, count = spans.shape
        if not (width and widest and count):
            raise InputError(f"spans must have shape [B, T, W, K] with T, W and K above 0, got {list(spans.shape)}")
        check_tensor("transitions", transitions, "floating-point", spans, (count, count), (batch, count, count))
        self.lengths = as_lengths(lengths, spans)
        super().__init__(SpanParts(spans, transitions), backend)

    @property
    def potentials(self) -> SpanParts:
        spans, transitions = self._scores
        return SpanParts(spans, transitions.expand(spans.shape[0], -1, -1))

    def reduce(self, semiring: Semiring) -> Tensor:
        """Sum α_e(j) = ⊕_w entry_{e−w}(j) ⊗ spans(e − w, w, j), and entry_{e+1}(j) = ⊕_i α_e(i) ⊗ transitions(i, j)."""
        spans, transitions = self._unpadded()
        times = semiring.times
        positions, extents = self._positions_and_extents()
        by_last = spans[:, (positions[:, None] - extents).clamp(min=0), extents]
        moves = semiring.lift(transitions)
        entries = semiring.lift(torch.zeros_like(spans[:, 0, :1]))  # [B, the latest first, K]
        total = scale = entries[..., 0, 0]
        for last, ending in enumerate(by_last.unbind(1)):
            alpha = semiring.sum(times(entries, semiring.lift(ending[:, : last + 1])), -2)
            total = torch.where(self.lengths == last + 1, times(scale, semiring.sum(alpha, -1)), total)
            entry = semiring.sum(times(alpha[..., None], moves), -2)
            entries = torch.cat([entry[..., None, :], entries[..., : len(extents) - 1, :]], -2)
            flat, factor = factor_out(semiring, entries.flatten(-2))
            entries = flat.view_as(entries)
            scale = times(scale, factor)
        return total

    def indicator(self, labels: Tensor) -> SpanParts:
        check_tensor("labels", labels, "integer", self._like, self._label_shape)
        _, _, widest, count = self._like.shape
        positions, _ = self._positions_and_extents()
        labels = labels.long().masked_fill(positions >= self.lengths[:, None], IGNORED)
        refuse(
            (labels[:, 0] == IGNORED) & (self.lengths > 0),
            lambda index: f"labels must begin with a segment's label, but row {index[0]} begins with -100",
        )
        check_labels(labels, labels != IGNORED, count)
        refuse(
            (labels >= 0) & (self._room(labels >= 0) > widest),
            lambda index: (
                f"labels must have segments of at most {widest} positions, but row {index[0]} has a longer one from "
                f"position {index[1]}"
            ),
        )
        return self._indicator(labels)

    def decode(self, indicator: SpanParts) -> Tensor:
        return labels_of(indicator.spans.sum(2))

    def cost(self, labels: Tensor, matrix: Tensor | None = None) -> SpanParts:
        if matrix is not None:
            raise InputError("cost must be None for a semi-Markov chain")
        costs = self._risks(self.indicator(labels))
        return costs._replace(spans=costs.spans * self.part_mask()[0])

    def part_mask(self) -> tuple[Tensor, None]:
        positions, extents = self._positions_and_extents()
        return (positions[:, None] + extents < self.lengths[:, None, None])[..., None], None

    def condition(self, allowed: Tensor) -> Self:
        """Keep the cuts that agree with `allowed`: bools like the spans, or labels that begin a segment, else −100."""
        if not isinstance(allowed, Tensor) or allowed.dtype == torch.bool:
            return super().condition(allowed)
        check_tensor("allowed", allowed, "integer", self._like, self._label_shape)
        allowed = allowed.long()
        positions, extents = self._positions_and_extents()
        known = (allowed != IGNORED) & (positions < self.lengths[:, None])
        count = self._like.shape[3]
        check_labels(allowed, known, count)
        fits = ~known[..., None] | (allowed[..., None] == torch.arange(count, device=allowed.device))
        return super().condition((extents < self._room(known)[..., None])[..., None] & fits[:, :, None])

    @property
    def _label_shape(self) -> tuple[int, ...]:
        return self._like.shape[:2]

    def _positions_and_extents(self) -> tuple[Tensor, Tensor]:
        """Return the positions [T] and the extents [W]. An extent is a width less 1."""
        _, width, widest, _ = self._like.shape
        return torch.arange(width, device=self._like.device), torch.arange(widest, device=self._like.device)

    def _room(self, starts: Tensor) -> Tensor:
        """Return the distance [B,T] from each position to the next of these starts, or to the end."""
        positions, _ = self._positions_and_extents()
        ends = self.lengths[:, None]
        following = torch.cat([torch.where(starts, positions, ends)[:, 1:], ends], 1)
        return following.flip(1).cummin(1).values.flip(1) - positions

    def _indicator(self, labels: Tensor) -> SpanParts:
        batch, _, _, count = self._like.shape
        positions, extents = self._positions_and_extents()
        starts = labels >= 0
        named = labels[..., None] == torch.arange(count, device=labels.device)
        spans = (self._room(starts)[..., None] == extents + 1)[..., None] & named[:, :, None]
        before = labels.gather(1, (positions * starts).cummax(1).values[:, :-1])
        amounts = self._round(starts[:, 1:])
        pairs = as_index((before * count + labels[:, 1:]) * starts[:, 1:], count * count)
        moves = amounts.new_zeros(batch, count * count).scatter_add(1, pairs, amounts)
        return SpanParts(self._round(spans), moves.view(batch, count, count))

    def _risks(self, marginals: SpanParts) -> SpanParts:
        widths = self._positions_and_extents()[1][:, None] + 1
        return zeros_like(marginals, self._dtype)._replace(spans=(1 - marginals.spans) * widths)

    def _settings(self) -> dict[str, object]:
        return {"lengths": self.lengths, "backend": self._backend}
