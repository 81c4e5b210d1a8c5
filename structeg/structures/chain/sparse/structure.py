"""Chains with a list of transitions. `LinearChain.from_sparse` makes them."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.semirings import Semiring
from structeg.structures.chain.base import Chain, ChainParts, check_emissions
from structeg.structures.common.checks import Lengths, as_index, check_tensor, readable, refuse
from structeg.structures.common.deferred import check_later
from structeg.structures.common.parts import Masks


class SparseChain(Chain):
    _operator = "SparseChain"
    _shared = ("index",)

    def __init__(
        self,
        emissions: Tensor,
        transitions: Tensor,
        index: Tensor,
        mask: Tensor | None = None,
        lengths: Lengths = None,
        start: Tensor | None = None,
        end: Tensor | None = None,
        *,
        backend: str | None = None,
    ) -> None:
        check_emissions(emissions)
        batch, _, count = emissions.shape
        check_tensor("index", index, "integer", emissions, ("R", 2))
        check_tensor("transitions", transitions, "floating-point", emissions, index.shape[:1], (batch, index.shape[0]))
        if not index.shape[0]:
            raise InputError("index must hold at least one transition")
        if readable(index):
            check_later(lambda moves: _check_index(moves, count), index.long())
        self.index = as_index(index.long(), count)
        super().__init__(ChainParts(emissions, transitions, start, end), mask, lengths, backend)

    @property
    def potentials(self) -> ChainParts:
        emissions, transitions, start, end = self._scores
        batch = emissions.shape[0]
        return ChainParts(
            emissions,
            transitions.expand(batch, -1),
            None if start is None else start.expand(batch, -1),
            None if end is None else end.expand(batch, -1),
        )

    def part_mask(self) -> Masks:
        return self.mask[..., None], None, None, None

    def indicator(self, labels: Tensor) -> ChainParts:
        def message(place: list[int]) -> str:
            return (
                f"the labels of row {place[0]} are forbidden: index lacks the transition into label "
                f"{int(labels[tuple(place)])} at position {place[1]}"
            )

        refuse(self._unlisted(labels), message)
        return super().indicator(labels)

    def score(self, labels: Tensor) -> Tensor:
        """Return the score of the given sequences, [B]; −inf where `index` lacks one of their transitions."""

        def of_one(labels: Tensor) -> Tensor:
            used = self._indicator_within(self._checked(labels), self.mask)
            return self._expect(used).masked_fill(self._unlisted(labels).any(1), -math.inf)

        return self._for_each(labels, of_one)

    def _loss(self, labels: Tensor, objective: str, cost: Tensor | None) -> Tensor:
        losses = super()._loss(labels, objective, cost)
        return losses if readable(labels) else losses.masked_fill(self._unlisted(labels).any(1), math.inf)

    def _unlisted(self, labels: Tensor) -> Tensor:
        """Return a mask [B,T] of the positions whose entering transition is not in the index."""
        labels = self._checked(labels)
        return self._joined() & (self._numbers(self._previous(labels), labels) < 0)

    def _numbers(self, before: Tensor, after: Tensor) -> Tensor:
        """Return these transitions' rows in the index, or −1."""
        count = self._like.shape[2]
        known, order = (self.index[:, 0] * count + self.index[:, 1]).sort()
        keys = before * count + after
        places = torch.searchsorted(known, keys.contiguous()).clamp(max=len(known) - 1)
        return order[places].masked_fill(known[places] != keys, -1)

    def _moves(self, before: Tensor, after: Tensor, joined: Tensor) -> Tensor:
        numbers = self._numbers(before, after)
        amounts = self._round(joined & (numbers >= 0))
        return amounts.new_zeros(len(amounts), len(self.index)).scatter_add(1, numbers.clamp(min=0), amounts)

    def _mover(self, semiring: Semiring, transitions: Tensor) -> Callable[[Tensor, int], Tensor]:
        """Return the step from α_{t−1}. Each state has as many slots as the one with the most predecessors."""
        count = self._like.shape[2]
        targets, order = self.index[:, 1].sort(stable=True)
        edges = torch.searchsorted(targets, torch.arange(count + 1, device=targets.device))
        most = count if edges.is_meta else int(edges.diff().max())
        slots = edges[:-1, None] + torch.arange(most, device=edges.device)
        numbers = order[slots.clamp(max=len(order) - 1)]
        scores = semiring.lift(transitions[:, numbers].masked_fill(slots >= edges[1:, None], -math.inf))
        sources = self.index[numbers, 0]
        return lambda alpha, t: semiring.sum(semiring.times(alpha[..., sources], scores), -1)

    def _check_comparable(self, other: "SparseChain") -> None:
        super()._check_comparable(other)
        refuse(other.index != self.index, lambda _: "other must have the same index")

    def _settings(self) -> dict[str, object]:
        return {"index": self.index, "mask": self._mask, "backend": self._backend}


def _check_index(index: Array, count: int) -> None:
    if len(wrong := index[((index < 0) | (index >= count)).any(1)]):
        raise InputError(f"index must hold states from 0 to {count - 1}, got {wrong[0].tolist()}")
    keys = np.sort(index[:, 0] * count + index[:, 1])
    if len(twice := keys[1:][keys[1:] == keys[:-1]]):
        raise InputError(f"index must not hold a transition twice, as it does {list(divmod(int(twice[0]), count))}")
