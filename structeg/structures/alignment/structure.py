"""Monotone alignments, as paths through a grid."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from structeg.errors import InputError
from structeg.semirings import Semiring
from structeg.structures.alignment.cpu import ACROSS, DIAGONAL, DOWN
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


class AlignmentParts(NamedTuple):
    scores: Tensor


class Alignment(Structure[AlignmentParts]):
    """Paths through a grid of N × M cells, from the first cell to the last. A path scores the sum of its steps.

    Args:
        scores: [B,N,M,3], for entering cell (i, j) by step 0 from (i, j − 1), by step 1 from (i − 1, j − 1), or by step
            2 from (i − 1, j). The first cell is entered by step 1. [B,N,M] scores all three alike, as time warping
            does.
        lengths, other_lengths: [B], in place of N and of M. A grid with no cells has only the empty path.
        backend: forces "reference", "numba", "host" or "triton".

    Labels are [B,N,M], with the entering step in the path's cells and −100 elsewhere. The cost is 1 for each step that
    the gold path lacks. `with_gaps` makes the grid of an edit distance.

    >>> Alignment(torch.eye(2)[None] - 1).argmax()
    tensor([[[   1, -100],
             [-100,    1]]])
    """

    _operator = "Alignment"

    def __init__(
        self, scores: Tensor, lengths: Lengths = None, other_lengths: Lengths = None, *, backend: str | None = None
    ) -> None:
        check_tensor("scores", scores, "floating-point", None, ("B", "N", "M"), ("B", "N", "M", 3))
        if 0 in scores.shape[1:]:
            raise InputError(f"scores must have N and M above 0, got shape {list(scores.shape)}")
        self.lengths = as_lengths(lengths, scores)
        self.other_lengths = as_lengths(other_lengths, scores.transpose(1, 2), "other_lengths")
        super().__init__(
            AlignmentParts(scores[..., None].expand(-1, -1, -1, 3) if scores.dim() == 3 else scores), backend
        )

    @classmethod
    def with_gaps(
        cls,
        matches: Tensor,
        deletions: Tensor | float,
        insertions: Tensor | float,
        lengths: Lengths = None,
        other_lengths: Lengths = None,
        *,
        backend: str | None = None,
    ) -> Self:
        """Return alignments in which each item is matched once or skipped, as in edit distance and Needleman-Wunsch.

        `matches` is [B,N,M]. `deletions` [B,N] and `insertions` [B,M] score skipping an item of the first and of the
        second sequence, and may be single numbers. The grid gains a first row and column: step 1 into the cell
        (i + 1, j + 1) matches item i with item j.

        >>> same = torch.tensor([[a == b for b in "sitting"] for a in "kitten"])
        >>> -Alignment.with_gaps(same[None].float() - 1, -1, -1).max_score()
        tensor([3.])
        """
        check_tensor("matches", matches, "floating-point", None, ("B", "N", "M"))
        batch, rows, columns = matches.shape

        def gaps(name: str, scores: Tensor | float, size: int) -> Tensor:
            scores = matches.new_full((), scores) if isinstance(scores, int | float) else scores
            check_tensor(name, scores, "floating-point", matches, (batch, size), ())
            return pad(scores.expand(batch, size), (1, 0))

        across = gaps("insertions", insertions, columns)[:, None]
        down = gaps("deletions", deletions, rows)[:, :, None]
        steps = torch.stack(torch.broadcast_tensors(across, pad(matches, (1, 0, 1, 0)), down), -1)
        other_lengths = as_lengths(other_lengths, matches.transpose(1, 2), "other_lengths")
        return cls(steps, as_lengths(lengths, matches) + 1, other_lengths + 1, backend=backend)

    def reduce(self, semiring: Semiring) -> Tensor:
        """Sum α(i, j) = ⊕ over the steps of α(where it comes from) ⊗ its score, an antidiagonal at a time."""
        scores = self._unpadded().scores
        lift = semiring.lift
        _, rows, columns, _ = scores.shape
        i = torch.arange(rows, device=scores.device)
        j = torch.arange(rows + columns - 1, device=scores.device)[:, None] - i
        skewed = scores[:, i, j.clamp(0, columns - 1)].masked_fill(((j < 0) | (j >= columns))[..., None], -math.inf)
        # A vector holds an antidiagonal by row, from row −1 on. The path comes from cell (−1, −1).
        nowhere = torch.full_like(scores[:, 0, :1, 0], -math.inf)
        before = lift(pad(torch.zeros_like(nowhere), (0, rows), value=-math.inf))
        latest = final = lift(nowhere.expand(-1, rows + 1))
        for diagonal, steps in enumerate(skewed.unbind(1)):
            origins = torch.stack([latest[..., 1:], before[..., :-1], latest[..., :-1]], -1)
            before = latest
            latest = torch.cat([lift(nowhere), semiring.sum(semiring.times(origins, lift(steps)), -1)], -1)
            final = torch.where((self.lengths + self.other_lengths - 2 == diagonal)[:, None], latest, final)
        last_row = as_index(self.lengths, rows + 1)[:, None].expand(*final.shape[:-1], 1)
        is_empty = (self.lengths == 0) | (self.other_lengths == 0)
        return torch.where(is_empty, lift(torch.zeros_like(nowhere[:, 0])), final.gather(-1, last_row)[..., 0])

    def indicator(self, labels: Tensor) -> AlignmentParts:
        check_tensor("labels", labels, "integer", self._like, self._label_shape)
        labels = labels.long().masked_fill(~self._inside(), IGNORED)
        check_labels(labels, labels != IGNORED, 3, "cell")
        used = self._indicator(labels).scores
        leaving = pad(used[:, :, 1:, ACROSS], (0, 1)) + pad(used[:, 1:, :, DOWN], (0, 0, 0, 1))
        leaving = leaving + pad(used[:, 1:, 1:, DIAGONAL], (0, 1, 0, 1))
        i, j = self._cells()
        is_last = (i == self.lengths[:, None, None] - 1) & (j == self.other_lengths[:, None, None] - 1)
        broken = (leaving + is_last != used.sum(3)) | ((used > 0) & ~self.part_mask()[0]).any(3)
        refuse(
            broken,
            lambda index: (
                f"labels must form one path from the first cell to the last, but that of row {index[0]} breaks at "
                f"cell {tuple(index[1:])}"
            ),
        )
        return AlignmentParts(used)

    def decode(self, indicator: AlignmentParts) -> Tensor:
        return labels_of(indicator.scores)

    def cost(self, labels: Tensor, matrix: Tensor | None = None) -> AlignmentParts:
        if matrix is not None:
            raise InputError("cost must be None for an alignment")
        return AlignmentParts((1 - self.indicator(labels).scores) * self.part_mask()[0])

    def part_mask(self) -> tuple[Tensor]:
        i, j = self._cells()
        on_the_grid = torch.stack(torch.broadcast_tensors(j > 0, (i > 0) == (j > 0), i > 0), -1)
        return (self._inside()[..., None] & on_the_grid,)

    def condition(self, allowed: Tensor) -> Self:
        """Keep the paths that agree with `allowed`.

        That is bools [B,N,M,3], the steps that may be used; or bools [B,N,M], the cells that may be; or labels [B,N,M],
        cells that must be entered by that step, and −100 elsewhere.
        """
        if not isinstance(allowed, Tensor) or allowed.dim() != 3:
            return super().condition(allowed)
        check_tensor(
            "allowed", allowed, "bool" if allowed.dtype == torch.bool else "integer", self._like, self._label_shape
        )
        if allowed.dtype == torch.bool:
            return super().condition(allowed[..., None].expand(self._like.shape))
        allowed = allowed.long()
        known = (allowed != IGNORED) & self._inside()
        check_labels(allowed, known, 3, "cell")
        # A path misses a cell only by passing on one side of it, or by a diagonal step that cuts its corner.
        _, j = self._cells()
        rightmost = torch.where(known, j, -1).amax(2).cummax(1).values
        leftmost = torch.where(known, j, len(j)).amin(2).flip(1).cummin(1).values.flip(1)
        least = pad(rightmost[:, :-1], (1, 0), value=-1)[..., None]
        most = pad(leftmost[:, 1:], (0, 1), value=len(j))[..., None]
        cuts_a_corner = pad(known[:, :, :-1], (1, 0)) | pad(known[:, :-1], (0, 0, 1, 0))
        steps = torch.arange(3, device=allowed.device)
        fits = (~known[..., None] | (allowed[..., None] == steps)) & ~(cuts_a_corner[..., None] & (steps == DIAGONAL))
        return super().condition(fits & ((least <= j) & (j <= most))[..., None])

    @property
    def _label_shape(self) -> tuple[int, ...]:
        return self._like.shape[:3]

    def _cells(self) -> tuple[Tensor, Tensor]:
        """Return the rows' numbers [N,1] and the columns' [M]."""
        _, rows, columns, _ = self._like.shape
        return torch.arange(rows, device=self._like.device)[:, None], torch.arange(columns, device=self._like.device)

    def _inside(self) -> Tensor:
        i, j = self._cells()
        return (i < self.lengths[:, None, None]) & (j < self.other_lengths[:, None, None])

    def _indicator(self, labels: Tensor) -> AlignmentParts:
        return AlignmentParts(self._round(labels[..., None] == torch.arange(3, device=labels.device)))

    def _risks(self, marginals: AlignmentParts) -> AlignmentParts:
        return AlignmentParts(1 - marginals.scores)

    def _settings(self) -> dict[str, object]:
        return {"lengths": self.lengths, "other_lengths": self.other_lengths, "backend": self._backend}
