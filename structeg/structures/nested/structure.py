"""Sets of labelled spans in which no two cross."""

import math
from numbers import Real
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from structeg.errors import InputError
from structeg.semirings import Semiring
from structeg.structures.common.checks import IGNORED, Lengths, as_lengths, check_labels, check_tensor, refuse
from structeg.structures.common.parts import labels_of
from structeg.structures.contract.base import Structure


class NestedParts(NamedTuple):
    spans: Tensor


class NestedSpans(Structure[NestedParts]):
    """Sets of labelled spans in which no two cross, as entities nest. A span has at most one label.

    A set scores the sum of its spans, so the empty set scores 0. Time grows as T·W·(W + K).

    Args:
        spans: [B,T,W,K], by first word, width less 1, and label. Spans past a row's end are not read.
        lengths: [B].
        flat: whether no span may lie in another either.
        missed_cost: what `hinge` and `softmax_margin` charge for a gold span that a set lacks. Nearly all spans are no
            entity, so this should be the higher price.
        wrong_cost: what they charge for a span that the gold set lacks. A wrong label costs both prices.
        backend: forces "reference", "numba", "host" or "triton".

    Labels are [B,T,W], with −100 where there is no span.

    >>> NestedSpans(torch.zeros(2, 3, 3, 1), [3, 2]).count()
    tensor([48.,  8.], dtype=torch.float64)
    """

    _operator = "NestedSpans"

    def __init__(
        self,
        spans: Tensor,
        lengths: Lengths = None,
        *,
        flat: bool = False,
        missed_cost: float = 3.0,
        wrong_cost: float = 1.0,
        backend: str | None = None,
    ) -> None:
        check_tensor("spans", spans, "floating-point", None, ("B", "T", "W", "K"))
        if not all(spans.shape[1:]):
            raise InputError(f"spans must have shape [B, T, W, K] with T, W and K above 0, got {list(spans.shape)}")
        for name, price in (("missed_cost", missed_cost), ("wrong_cost", wrong_cost)):
            if not (isinstance(price, Real) and 0 <= price < math.inf):
                raise InputError(f"{name} must be a finite number of at least 0, got {price!r}")
        self.lengths = as_lengths(lengths, spans)
        self.flat = bool(flat)
        self.missed_cost = float(missed_cost)
        self.wrong_cost = float(wrong_cost)
        super().__init__(NestedParts(spans), backend)

    def reduce(self, semiring: Semiring) -> Tensor:
        """Sum over the sets, each by its one derivation. A *piece* is a span with all in it, or a word in no span.

        below(i, j) = ⊕_{m > i} within(i, m − 1) ⊗ piece(m, j)     the sets within i to j, without that span itself
        within(i, j) = (1 ⊕ span(i, j)) ⊗ below(i, j)               piece(i, j) = span(i, j) ⊗ below(i, j)

        The whole text is a row of pieces.
        """
        spans = self._unpadded().spans
        times = semiring.times
        _, length, widest, _ = spans.shape
        present = semiring.sum(semiring.lift(spans), -1)
        optional = semiring.sum(semiring.lift(pad(spans, (1, 0))), -1)
        # `within` is [first word, width] and `pieces` [last word, width reversed], so a span's splits line up.
        within = pieces = optional[..., :1]
        by_last = [optional[..., 0].unbind(-1)]
        for extent in range(1, min(widest, length)):
            if self.flat:
                by_last.append(present[..., :-extent, extent].unbind(-1))
                continue
            within = within[..., :-1, :]
            pieces = pieces[..., 1:, :]
            below = semiring.sum(times(within, pieces), -1)
            piece = times(below, present[..., :-extent, extent])
            within = torch.cat([within, times(below, optional[..., :-extent, extent])[..., None]], -1)
            pieces = torch.cat([piece[..., None], pieces], -1)
            by_last.append(piece.unbind(-1))
        total = semiring.lift(spans[..., :0].sum((1, 2, 3)))
        prefixes = total[..., None]  # the latest first
        for last in range(length):
            ending = torch.stack([of_extent[last - extent] for extent, of_extent in enumerate(by_last[: last + 1])], -1)
            prefix = semiring.sum(times(prefixes, ending), -1)
            total = torch.where(self.lengths == last + 1, prefix, total)
            prefixes = torch.cat([prefix[..., None], prefixes[..., : len(by_last) - 1]], -1)
        return total

    def indicator(self, labels: Tensor) -> NestedParts:
        check_tensor("labels", labels, "integer", self._like, self._label_shape)
        labels = labels.long()
        marked = labels != IGNORED
        check_labels(labels, marked, self._like.shape[3])
        refuse(
            marked & ~self.part_mask()[0][..., 0],
            lambda index: f"labels must be -100 past the sentence's end, but row {index[0]} has {_named(*index[1:])}",
        )
        refuse(
            marked & _is_crossed(marked),
            lambda index: f"labels must nest, but in row {index[0]} {_named(*index[1:])} crosses another",
        )
        if self.flat:
            refuse(
                marked & _is_holding(marked),
                lambda index: f"labels must be flat, but in row {index[0]} {_named(*index[1:])} holds another",
            )
        return self._indicator(labels)

    def decode(self, indicator: NestedParts) -> Tensor:
        return labels_of(indicator.spans)

    def cost(self, labels: Tensor, matrix: Tensor | None = None) -> NestedParts:
        if matrix is not None:
            raise InputError("cost must be None for nested spans, which take missed_cost and wrong_cost")
        return NestedParts(self._risks(self.indicator(labels)).spans * self.part_mask()[0])

    def part_mask(self) -> tuple[Tensor]:
        _, length, widest, _ = self._like.shape
        device = self._like.device
        lasts = torch.arange(length, device=device)[:, None] + torch.arange(widest, device=device)
        return ((lasts < self.lengths[:, None, None])[..., None],)

    def condition(self, allowed: Tensor) -> "NestedSpans":
        """Keep the sets that agree with `allowed`: bools like the spans, or labels that must be there, and else −100.

        Sets that must have some spans are computed by the reference, whatever the backend.
        """
        if not isinstance(allowed, Tensor) or allowed.dtype == torch.bool:
            return super().condition(allowed)
        given = self.indicator(allowed).spans > 0
        marked = given.any(3)
        clashes = _is_crossed(marked) | _mirrored(_is_crossed(_mirrored(marked)))
        if self.flat:
            is_covered = _mirrored(marked.flip(2).cumsum(2).flip(2) > 0).any(2).flip(1)
            clashes |= is_covered[..., None] | _is_holding(marked)
        spans = self._like.masked_fill((clashes | marked)[..., None] & ~given, -math.inf)
        known = _WithSpans(spans, **self._settings() | {"backend": None})  # type: ignore[arg-type]
        known.required = marked | getattr(self, "required", False)
        return known

    @property
    def _label_shape(self) -> tuple[int, ...]:
        return self._like.shape[:3]

    def _indicator(self, labels: Tensor) -> NestedParts:
        return NestedParts(self._round(labels[..., None] == torch.arange(self._like.shape[3], device=labels.device)))

    def _risks(self, marginals: NestedParts) -> NestedParts:
        return NestedParts(self.wrong_cost * (1 - marginals.spans) - self.missed_cost * marginals.spans)

    def _check_comparable(self, other: Self) -> None:
        super()._check_comparable(other)
        if other.flat and not self.flat:
            raise InputError("other must not be flat, unless this is flat too")

    def _settings(self) -> dict[str, object]:
        prices = {"missed_cost": self.missed_cost, "wrong_cost": self.wrong_cost}
        return {"lengths": self.lengths, "flat": self.flat, **prices, "backend": self._backend}

    def _locate(self, labels: Tensor, row: int) -> str:
        forbidden = ((self.indicator(labels).spans[row] > 0) & (self._like[row] == -math.inf)).nonzero().tolist()
        return f": {_named(*forbidden[0][:2])} cannot have label {forbidden[0][2]}" if forbidden else ""


class _WithSpans(NestedSpans):
    """These sets have a span at each `required` place [B,T,W]. All spans that clash with those are forbidden."""

    required: Tensor

    def reduce(self, semiring: Semiring) -> Tensor:
        """Multiply the required spans by the rest, from which they are apart since nothing crosses them."""
        spans = self._unpadded().spans
        rest = self.with_potentials(NestedParts(spans.masked_fill(self.required[..., None], -math.inf)))
        total = NestedSpans.reduce(rest, semiring)
        places = self.required.flatten(1)
        summed = semiring.sum(semiring.lift(spans.flatten(1, 2)), -1)
        for place in places.any(0).nonzero()[:, 0].tolist():
            total = torch.where(places[:, place], semiring.times(total, summed[..., place]), total)
        return total

    def _expect(self, usage: NestedParts) -> Tensor:
        lacks_one = (self.required & (usage.spans.sum(3) < 1 - 1e-4)).flatten(1).any(1)
        return super()._expect(usage).masked_fill(lacks_one, -math.inf)


def _named(first: int, extent: int) -> str:
    return f"the span of width {extent + 1} at word {first}"


def _mirrored(marked: Tensor) -> Tensor:
    """Return the same spans [B,T,W] in the text read backwards."""
    _, length, widest = marked.shape
    extents = torch.arange(widest, device=marked.device)
    firsts = length - 1 - torch.arange(length, device=marked.device)[:, None] - extents
    return marked[:, firsts.clamp(min=0), extents] & (firsts >= 0)


def _is_holding(marked: Tensor) -> Tensor:
    """Return a mask [B,T,W] of where one of these spans begins inside a span or is narrower and begins with it."""
    widest = marked.shape[2]
    later = pad(marked.any(2)[:, 1:], (0, widest)).unfold(1, widest, 1)
    return pad((marked | later).cumsum(2)[..., :-1], (1, 0)) > 0


def _is_crossed(marked: Tensor) -> Tensor:
    """Return a mask [B,T,W] of where one of these spans begins inside a span and ends after it."""
    widest = marked.shape[2]
    extents = torch.arange(widest, device=marked.device)
    reaches = pad((marked * extents).amax(2), (0, widest - 1)).unfold(1, widest, 1) + extents
    return (reaches * (extents > 0)).cummax(2).values > extents
