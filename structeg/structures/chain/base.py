"""What dense and sparse chains share: masks, labels, costs, and the scores other than the transitions."""

import math
from abc import abstractmethod
from collections.abc import Callable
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
    as_mask,
    check_cost,
    check_labels,
    check_tensor,
)
from structeg.structures.common.parts import forbidden_only, labels_of, map_parts, zeros_like
from structeg.structures.contract.base import Structure


class ChainParts(NamedTuple):
    emissions: Tensor
    transitions: Tensor
    start: Tensor | None = None
    end: Tensor | None = None


def check_emissions(emissions: Tensor) -> None:
    if not (isinstance(emissions, Tensor) and emissions.dim() == 3 and emissions.is_floating_point()):
        check_tensor("emissions", emissions, "floating-point", None, ("B", "T", "K"))  # The test above is quicker.
    if emissions.size(2) == 0:
        raise InputError(f"emissions must have at least one label, got shape {list(emissions.shape)}")


class Chain(Structure[ChainParts]):
    def __init__(self, scores: ChainParts, mask: Tensor | None, lengths: Lengths, backend: str | None) -> None:
        emissions = scores.emissions
        batch, width, count = emissions.shape
        for name, ends in (("start", scores.start), ("end", scores.end)):
            if ends is not None:
                check_tensor(name, ends, "floating-point", emissions, (count,), (batch, count))
        if mask is not None and lengths is not None:
            raise InputError("give mask or lengths, not both")
        if lengths is not None:
            mask = torch.arange(width, device=emissions.device) < as_lengths(lengths, emissions)[:, None]
        self._mask = None if mask is None else as_mask(mask, emissions)
        super().__init__(scores, backend)

    def __len__(self) -> int:
        return self._scores.emissions.size(0)

    @property
    def mask(self) -> Tensor:
        """This mask [B,T] is true at the positions that take a label."""
        return torch.ones_like(self._like[..., 0], dtype=torch.bool) if self._mask is None else self._mask

    def reduce(self, semiring: Semiring) -> Tensor:
        """Sum α_t(j) = emissions_t(j) ⊗ ⊕_i α_{t−1}(i) ⊗ transitions_t(i, j) from α = start, then ⊕_j α(j) ⊗ end(j)."""
        emissions, transitions, start, end = self._unpadded()
        lift = semiring.lift
        times = semiring.times
        mask = self.mask
        joined = self._joined()
        move = self._mover(semiring, transitions)
        zeros = emissions.sum(1) * 0 if emissions.shape[1] == 0 else torch.zeros_like(emissions[:, 0])
        scale = one = lift(zeros[:, 0])
        alpha = lift(zeros if start is None else start)
        for t, scores in enumerate(emissions.unbind(1)):
            if t:
                alpha = torch.where(joined[:, t, None], move(alpha, t), alpha)
            alpha, factor = factor_out(semiring, times(alpha, lift(scores)))
            scale = times(scale, factor)
        total = times(scale, semiring.sum(times(alpha, lift(zeros if end is None else end)), -1))
        return torch.where(mask.any(1), total, one)

    def indicator(self, labels: Tensor) -> ChainParts:
        return self._indicator_within(self._checked(labels), self.mask)

    def decode(self, indicator: ChainParts) -> Tensor:
        return labels_of(indicator.emissions)

    def cost(self, labels: Tensor, matrix: Tensor | None = None) -> ChainParts:
        costs = self._costs(self._checked(labels), matrix) * self.mask[..., None]
        return zeros_like(self.potentials, costs.dtype)._replace(emissions=costs)

    def condition(self, allowed: Tensor) -> Self:
        """Keep the sequences that agree with `allowed`: bools [B,T,K], or labels [B,T] with −100 for any."""
        emissions = self._like
        if isinstance(allowed, Tensor) and allowed.dtype != torch.bool and allowed.dim() == 2:
            check_tensor("allowed", allowed, "integer", emissions, emissions.shape[:2])
            allowed = allowed.long()
            check_labels(allowed, self.mask & (allowed != IGNORED), emissions.shape[2])
            pinned = allowed[..., None]
            allowed = (pinned == IGNORED) | (pinned == torch.arange(emissions.shape[2], device=emissions.device))
        check_tensor("allowed", allowed, "bool", emissions, emissions.shape)
        return self.with_potentials(self._scores._replace(emissions=emissions.masked_fill(~allowed, -math.inf)))

    def min_risk(self, cost: Tensor | None = None) -> Tensor:
        """Return the allowed sequence of least expected `cost` [gold label, predicted label], by default Hamming's."""
        marginals = self._detached().marginals().emissions
        risks = 1 - marginals if cost is None else marginals @ check_cost(cost, marginals.shape[2], marginals)
        allowed = map_parts(lambda part: forbidden_only(part.detach()), self._scores)
        return self.with_potentials(allowed._replace(emissions=allowed.emissions - risks)).argmax()

    @abstractmethod
    def _mover(self, semiring: Semiring, transitions: Tensor) -> Callable[[Tensor, int], Tensor]:
        """Return the function from α_{t−1} and t to ⊕_i α_{t−1}(i) ⊗ transitions_t(i, j)."""

    @abstractmethod
    def _moves(self, before: Tensor, after: Tensor, joined: Tensor) -> Tensor:
        """Return the transitions' indicator, from the labels `before` and `after` them where `joined`, all [B,T]."""

    @property
    def _label_shape(self) -> tuple[int, ...]:
        return self._like.shape[:2]

    def _with_costs(self, labels: Tensor, matrix: Tensor | None) -> Self:
        """Add the costs to the emissions. Whoever takes the gold score checks the labels."""
        costs = self._costs(labels.long().clamp(0, self._like.shape[2] - 1), matrix)
        return self.with_potentials(self._scores._replace(emissions=self._like + costs))

    def _indicator(self, labels: Tensor) -> ChainParts:
        return self._indicator_within(labels.clamp(min=0), labels >= 0)

    def _indicator_within(self, labels: Tensor, mask: Tensor) -> ChainParts:
        """Return the indicator of labels that are in range. `mask` is the chain's, but may leave out whole rows."""
        place = mask.cumsum(1)
        every_label = torch.arange(self._like.shape[2], device=labels.device)
        emissions = ((labels[..., None] == every_label) & mask[..., None]).to(self._dtype)
        return ChainParts(
            emissions,
            self._moves(self._previous(labels), labels, mask & (place > 1)),
            None if self._scores.start is None else (emissions * (place == 1)[..., None]).sum(1),
            None if self._scores.end is None else (emissions * (place == place[:, -1:])[..., None]).sum(1),
        )

    def _joined(self) -> Tensor:
        """Return a mask [B,T] of the positions that a transition enters."""
        return self.mask & (self.mask.cumsum(1) > 1)

    def _previous(self, labels: Tensor) -> Tensor:
        """Return the label [B,T] at the last unmasked position before each one."""
        positions = torch.arange(labels.shape[1], device=labels.device)
        return labels.gather(1, (positions * self.mask).cummax(1).values.roll(1, 1))

    def _checked(self, labels: Tensor) -> Tensor:
        check_tensor("labels", labels, "integer", self._like, self._like.shape[:2])
        check_labels(labels, self.mask, self._like.shape[2])
        return as_index(labels.long().masked_fill(~self.mask, 0), self._like.shape[2])

    def _costs(self, labels: Tensor, matrix: Tensor | None) -> Tensor:
        """Return each label's cost, [B,T,K]. By default no matrix is made, since states may be thousands."""
        count = self._like.shape[2]
        if matrix is None:
            return self._round(labels[..., None] != torch.arange(count, device=labels.device))
        return check_cost(matrix, count, self._like.new_empty(0, dtype=self._dtype))[labels]
