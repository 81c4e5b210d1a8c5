"""Projective dependency trees, in torch-struct's layout."""

from typing import NamedTuple

import torch
from torch import Tensor

from structeg.errors import InputError
from structeg.semirings import Semiring
from structeg.structures.base import Structure, labels_of
from structeg.structures.checks import IGNORED, Lengths, as_lengths, check_labels, check_tensor, first_true


class ArcParts(NamedTuple):
    arcs: Tensor


class DependencyTree(Structure[ArcParts]):
    """Projective trees over N words. `arcs[b, head, dependent]` is [B,N,N] or [B,N,N,L], with roots on the diagonal.

    Labels are heads [B,N], where words count from 1 and the root is 0; with L relations, [B,N,2] of head and relation.
    The cost is 1 for each word with a wrong arc. Unless `multiroot`, exactly one word hangs from the root.
    """

    def __init__(self, arcs: Tensor, lengths: Lengths = None, multiroot: bool = False) -> None:
        check_tensor("arcs", arcs, "floating-point", None, ("B", "N", "N"), ("B", "N", "N", "L"))
        if arcs.shape[1] != arcs.shape[2] or 0 in arcs.shape[1:]:
            raise InputError(
                f"arcs must have shape [B, N, N] or [B, N, N, L] with N, L above 0, got {list(arcs.shape)}"
            )
        self.lengths = as_lengths(lengths, arcs)
        self.multiroot = multiroot
        self._label_dims = arcs.dim() - 1  # type: ignore[misc]
        super().__init__(ArcParts(arcs))

    def reduce(self, semiring: Semiring) -> Tensor:
        """Eisner's recursion, a width at a time. A span hangs from its first word (right) or its last word (left)."""
        scores = self._unpadded().arcs
        times = semiring.times
        arcs = semiring.lift(scores) if scores.dim() == 3 else semiring.sum(semiring.lift(scores), -1)
        width = scores.shape[1]
        one = semiring.lift(scores.new_zeros(*scores.shape[:2], 1))

        def joined(a: Tensor, b: Tensor) -> Tensor:
            return semiring.sum(times(a, b), -1)[..., None]

        # `*_from` is [first word, width] and `*_to` [last word, width reversed], so a span's splits line up.
        left_from = left_to = right_from = right_to = one
        open_right = open_left = one[..., :0]
        lefts = [one[..., 0, :]]
        rights = [one[..., 0, :]]  # For each word, the complete spans that end there.
        for w in range(1, width):
            left_from, right_from, open_right = (chart[..., :-1, :] for chart in (left_from, right_from, open_right))
            left_to, right_to, open_left = (chart[..., 1:, :] for chart in (left_to, right_to, open_left))
            between = joined(right_from, left_to)
            open_right = torch.cat([open_right, times(between, arcs.diagonal(w, -2, -1)[..., None])], -1)
            open_left = torch.cat([times(between, arcs.diagonal(-w, -2, -1)[..., None]), open_left], -1)
            left = joined(left_from, open_left)
            right = joined(open_right, right_to)
            left_from = torch.cat([left_from, left], -1)
            right_from = torch.cat([right_from, right], -1)
            left_to = torch.cat([left, left_to], -1)
            right_to = torch.cat([right, right_to], -1)
            lefts.append(left_to[..., 0, :])
            rights.append(right_to[..., 0, :])
        # `before[i]` covers the first i words with whole trees, and `rooted[r]` goes on to root r's left side.
        before = one[..., 0, :]
        rooted = one[..., 0, :0]
        total = one[..., 0, 0]
        for r in range(width):
            side = joined(before, lefts[r]) if self.multiroot else lefts[r][..., :1]
            rooted = torch.cat([rooted, times(side, arcs[..., r, r, None])], -1)
            before = torch.cat([before, joined(rooted, rights[r])], -1)
            total = torch.where(self.lengths == r + 1, before[..., -1], total)
        return total

    def indicator(self, labels: Tensor) -> ArcParts:
        arcs = self._like
        check_tensor("labels", labels, "integer", arcs, arcs.shape[:2] if arcs.dim() == 3 else (*arcs.shape[:2], 2))
        words = torch.arange(1, arcs.shape[1] + 1, device=arcs.device)
        inside = words <= self.lengths[:, None]
        heads = (labels if arcs.dim() == 3 else labels[..., 0]).masked_fill(~inside, 0)
        self._check_tree(heads.long(), words, inside)
        used = (torch.where(heads == 0, words, heads)[:, None] == words[:, None]) & inside[:, None]
        if arcs.dim() == 4:
            check_labels(labels[..., 1], inside, arcs.shape[3])
            used = used[..., None] & (labels[:, None, :, 1:] == torch.arange(arcs.shape[3], device=arcs.device))
        return ArcParts(self._round(used))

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
        inside = torch.arange(self._like.shape[1], device=self._like.device) < self.lengths[:, None]
        pairs = inside[:, None] & inside[..., None]
        return (pairs if self._like.dim() == 3 else pairs[..., None],)

    def _check_tree(self, heads: Tensor, words: Tensor, inside: Tensor) -> None:
        def refuse(wrong: Tensor, problem: str) -> None:
            if (index := first_true(wrong)) is not None:
                raise InputError(f"labels must form a projective tree, but row {index[0]} has {problem}")

        refuse((heads < 0) | (heads > self.lengths[:, None]), "a head outside the sentence")
        ancestors = torch.nn.functional.pad(heads, (1, 0))
        for _ in range(len(words).bit_length()):
            ancestors = ancestors.gather(1, ancestors)
        refuse(ancestors != 0, "a cycle")
        low = torch.minimum(heads, words)[..., None]
        high = torch.maximum(heads, words)[..., None]
        refuse(
            (low < low.mT) & (low.mT < high) & (high < high.mT) & inside[:, None] & inside[..., None], "crossing arcs"
        )
        if not self.multiroot:
            refuse(((heads == 0) & inside).sum(1) > 1, "several roots")
