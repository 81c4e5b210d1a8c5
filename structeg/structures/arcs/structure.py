"""Projective dependency trees."""

import torch
from torch import Tensor

from structeg.semirings import Semiring
from structeg.structures.arcs.base import ArcStructure


class DependencyTree(ArcStructure):
    """Projective trees over N words, in torch-struct's layout.

    Args:
        arcs: [B,N,N] by head and then dependent, or [B,N,N,L] with relations. Roots are on the diagonal.
        lengths: [B].
        multiroot: whether several words may hang from the root.
        backend: forces "reference", "numba", "host" or "triton".

    Labels are heads [B,N], where words count from 1 and the root is 0; with L relations, [B,N,2] of head and relation.
    The cost is 1 for each word with a wrong arc. A tree with crossing arcs has the log-probability −inf.

    >>> DependencyTree(torch.zeros(1, 3, 3)).count()
    tensor([7.], dtype=torch.float64)
    """

    _operator = "DependencyTree"

    def reduce(self, semiring: Semiring) -> Tensor:
        """Run Eisner's recursion, a width at a time. A span hangs from its first word (right) or its last (left)."""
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

    def _outside_the_support(self, heads: Tensor) -> list[tuple[Tensor, str]]:
        inside = self._inside()
        low = torch.minimum(heads, self._words())[..., None]
        high = torch.maximum(heads, self._words())[..., None]
        crossing = (low < low.mT) & (low.mT < high) & (high < high.mT) & inside[:, None] & inside[..., None]
        return [
            (crossing.flatten(1).any(1), "crossing arcs, which SpanningTree allows"),
            *super()._outside_the_support(heads),
        ]
