"""One label for each example."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from structeg.errors import InputError
from structeg.semirings import Semiring
from structeg.structures.common.checks import IGNORED, as_index, check_cost, check_labels, check_tensor
from structeg.structures.common.parts import Masks, labels_of
from structeg.structures.contract.base import Structure


class ClassParts(NamedTuple):
    scores: Tensor


class Multiclass(Structure[ClassParts]):
    """A choice among K classes, with `scores` [B,K]. Labels are [B], and a wrong one costs 1.

    >>> Multiclass(torch.tensor([[0.0, 2.0, 1.0]])).argmax()
    tensor([1])
    """

    def __init__(self, scores: Tensor) -> None:
        check_tensor("scores", scores, "floating-point", None, ("B", "K"))
        if scores.shape[1] == 0:
            raise InputError(f"scores must have at least one class, got shape {list(scores.shape)}")
        super().__init__(ClassParts(scores))

    def reduce(self, semiring: Semiring) -> Tensor:
        return semiring.sum(semiring.lift(self._round(self._like)), -1)

    def indicator(self, labels: Tensor) -> ClassParts:
        return self._indicator(self._checked(labels))

    def decode(self, indicator: ClassParts) -> Tensor:
        return labels_of(indicator.scores)

    def cost(self, labels: Tensor, matrix: Tensor | None = None) -> ClassParts:
        return ClassParts(check_cost(matrix, self._like.shape[1], self._round(self._like))[self._checked(labels)])

    def part_mask(self) -> Masks:
        return (None,)

    def condition(self, allowed: Tensor) -> Self:
        """Keep the classes for which `allowed` [B,K] is true; or labels [B], with −100 for any."""
        if isinstance(allowed, Tensor) and allowed.dim() == 1 and allowed.dtype != torch.bool:
            free = allowed == IGNORED
            allowed = free[:, None] | (self.indicator(allowed.masked_fill(free, 0)).scores > 0)
        check_tensor("allowed", allowed, "bool", self._like, self._like.shape)
        return self.with_potentials(ClassParts(self._like.masked_fill(~allowed, -math.inf)))

    def min_risk(self, cost: Tensor | None = None) -> Tensor:
        """Return the allowed class of least expected cost. `cost` is [gold label, predicted label]."""
        marginals = self._detached().marginals().scores
        return self._least(ClassParts(marginals @ check_cost(cost, marginals.shape[1], marginals)))

    @property
    def _label_shape(self) -> tuple[int, ...]:
        return self._like.shape[:1]

    def _best_by_reference(self) -> Tensor:
        top, labels = self._like.detach().max(1)
        return labels.masked_fill(~(top > -math.inf), IGNORED)

    def _indicator(self, labels: Tensor) -> ClassParts:
        return ClassParts(self._round(labels[:, None] == torch.arange(self._like.shape[1], device=labels.device)))

    def _checked(self, labels: Tensor) -> Tensor:
        check_tensor("labels", labels, "integer", self._like, self._like.shape[:1])
        check_labels(labels, torch.ones_like(labels, dtype=torch.bool), self._like.shape[1])
        return as_index(labels.long(), self._like.shape[1])
