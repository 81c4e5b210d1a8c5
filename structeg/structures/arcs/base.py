"""What projective and non-projective dependency trees share: torch-struct's layout, labels, costs and relations."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from structeg.errors import InputError
from structeg.structures.common.checks import (
    IGNORED,
    Lengths,
    as_index,
    as_lengths,
    check_labels,
    check_tensor,
    readable,
    refuse,
)
from structeg.structures.common.deferred import is_at_once
from structeg.structures.common.parts import labels_of
from structeg.structures.contract.base import Structure


class ArcParts(NamedTuple):
    arcs: Tensor


class ArcStructure(Structure[ArcParts]):
    def __init__(
        self, arcs: Tensor, lengths: Lengths = None, multiroot: bool = False, *, backend: str | None = None
    ) -> None:
        check_tensor("arcs", arcs, "floating-point", None, ("B", "N", "N"), ("B", "N", "N", "L"))
        if arcs.shape[1] != arcs.shape[2] or 0 in arcs.shape[1:]:
            raise InputError(
                f"arcs must have shape [B, N, N] or [B, N, N, L] with N, L above 0, got {list(arcs.shape)}"
            )
        self.lengths = as_lengths(lengths, arcs)
        self.multiroot = multiroot
        super().__init__(ArcParts(arcs), backend)

    def indicator(self, labels: Tensor) -> ArcParts:
        for wrong, problem in self._outside_the_support(self._checked_heads(labels)):
            _refuse(wrong, problem)
        return self._indicator(labels)

    def decode(self, indicator: ArcParts) -> Tensor:
        used = indicator.arcs
        heads = labels_of((used if used.dim() == 3 else used.sum(3)).mT)
        heads = torch.where(
            heads == IGNORED, heads, (heads + 1) * (heads != torch.arange(used.shape[1], device=used.device))
        )
        return heads if used.dim() == 3 else torch.stack([heads, labels_of(used.sum(1))], -1)

    def cost(self, labels: Tensor, matrix: Tensor | None = None) -> ArcParts:
        if matrix is not None:
            raise InputError("cost must be None for a dependency tree")
        return ArcParts((1 - self.indicator(labels).arcs) * self.part_mask()[0])

    def part_mask(self) -> tuple[Tensor]:
        inside = self._inside()
        pairs = inside[:, None] & inside[..., None]
        return (pairs[..., None] if self._has_relations else pairs,)

    def condition(self, allowed: Tensor) -> Self:
        """Keep the trees that agree with `allowed`: bools like the arcs, or labels with −100 for anything."""
        arcs = self._like
        if not isinstance(allowed, Tensor) or allowed.dtype == torch.bool:
            return super().condition(allowed)
        check_tensor("allowed", allowed, "integer", arcs, arcs.shape[:2], self._label_shape)
        heads = (allowed if allowed.dim() == 2 else allowed[..., 0]).long()
        known = self._inside() & (heads != IGNORED)
        _refuse(known & ((heads < 0) | (heads > self.lengths[:, None])), "a head outside the sentence")
        _refuse(known & (heads == self._words()), "a cycle")
        kept = self._arcs_of(heads) | ~known[:, None]
        if self._has_relations:
            kept = kept[..., None].expand(arcs.shape)
        if allowed.dim() == 3:
            relations = allowed[..., 1].long()
            check_labels(relations, self._inside() & (relations != IGNORED), arcs.shape[3])
            kept = kept & (self._relations_of(relations) | (relations == IGNORED)[:, None, :, None])
        return super().condition(kept)

    def score(self, labels: Tensor) -> Tensor:
        """Return the score of the given trees, [B]; −inf for a tree of a kind that this structure lacks."""

        def of_one(labels: Tensor) -> Tensor:
            reasons = self._outside_the_support(self._checked_heads(labels))
            score = self._expect(self._indicator(labels))
            for wrong, _ in reasons:
                score = score.masked_fill(wrong, -math.inf)
            return score

        return self._for_each(labels, of_one)

    def log_prob(self, labels: Tensor) -> Tensor:
        """Return log p(labels), [B]. A head or a relation of −100 within the sentence is unknown, and summed over."""
        has_shape = isinstance(labels, Tensor) and labels.shape[-len(self._label_shape) :] == self._label_shape
        if has_shape and self._may_be_partial(labels):
            return self._for_each(labels, self.partial_log_prob)
        return super().log_prob(labels)

    def loss(self, labels: Tensor, objective: str = "log", cost: Tensor | None = None) -> Tensor:
        """Return the gold trees' loss, [B]. Under `log`, a head or relation of −100 in the sentence is summed over."""
        return super().loss(labels, objective, cost)

    def _loss(self, labels: Tensor, objective: str, cost: Tensor | None) -> Tensor:
        check_tensor("labels", labels, "integer", self._like, self._label_shape)
        if objective != "log" or cost is not None or not self._may_be_partial(labels):
            return super()._loss(labels, objective, cost)
        losses = -self.partial_log_prob(labels)
        refuse(
            losses == math.inf,
            lambda index: f"the gold labels of row {index[0]} are forbidden: no tree agrees with them",
        )
        return losses

    # Labels.

    @property
    def _has_relations(self) -> bool:
        return self._like.dim() == 4

    @property
    def _label_shape(self) -> tuple[int, ...]:
        return (*self._like.shape[:2], 2) if self._has_relations else tuple(self._like.shape[:2])

    def _words(self) -> Tensor:
        return torch.arange(1, self._like.shape[1] + 1, device=self._like.device)

    def _inside(self) -> Tensor:
        return self._words() <= self.lengths[:, None]

    def _arcs_of(self, heads: Tensor) -> Tensor:
        words = self._words()
        return torch.where(heads == 0, words, heads)[:, None] == words[:, None]

    def _relations_of(self, relations: Tensor) -> Tensor:
        return relations[:, None, :, None] == torch.arange(self._like.shape[3], device=relations.device)

    def _indicator(self, labels: Tensor) -> ArcParts:
        used = self._arcs_of(labels[..., 0] if self._has_relations else labels) & self._inside()[:, None]
        return ArcParts(
            self._round(used[..., None] & self._relations_of(labels[..., 1]) if self._has_relations else used)
        )

    def _may_be_partial(self, labels: Tensor) -> bool:
        if not (readable(labels) and (labels.is_cpu or is_at_once())):
            return True
        inside = self._inside()[..., None] if self._has_relations else self._inside()
        return bool(((labels.long() == IGNORED) & inside).any())

    def _checked_heads(self, labels: Tensor) -> Tensor:
        """Check that the labels form a tree or a forest, and return their heads, with 0 for padding."""
        check_tensor("labels", labels, "integer", self._like, self._label_shape)
        inside = self._inside()
        heads = (labels[..., 0] if self._has_relations else labels).long().masked_fill(~inside, 0)
        _refuse(heads == IGNORED, "a head of -100, which only log_prob, the log loss and condition take for unknown")
        _refuse((heads < 0) | (heads > self.lengths[:, None]), "a head outside the sentence")
        ancestors = torch.nn.functional.pad(as_index(heads, heads.shape[1] + 1), (1, 0))
        if readable(heads):
            for _ in range(int(heads.shape[1]).bit_length()):
                ancestors = ancestors.gather(1, ancestors)
        _refuse(ancestors != 0, "a cycle")
        if self._has_relations:
            check_labels(labels[..., 1], inside, self._like.shape[3])
        return heads

    def _outside_the_support(self, heads: Tensor) -> list[tuple[Tensor, str]]:
        """List each reason why a tree may not belong to this structure, with the rows [B] to which it applies."""
        return [] if self.multiroot else [(((heads == 0) & self._inside()).sum(1) > 1, "several roots")]

    def _check_comparable(self, other: Self) -> None:
        super()._check_comparable(other)
        if self.multiroot and not other.multiroot:
            raise InputError("other must allow several roots, as this structure does")

    def _settings(self) -> dict[str, object]:
        return {"lengths": self.lengths, "multiroot": self.multiroot, "backend": self._backend}


def _refuse(wrong: Tensor, problem: str) -> None:
    refuse(wrong, lambda index: f"labels must form a tree of this structure, but row {index[0]} has {problem}")
