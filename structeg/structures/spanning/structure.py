"""Dependency trees whose arcs may cross. No recursion gives best trees or samples, so the reference calls numba."""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from structeg.devices import widest
from structeg.errors import InputError, as_whole
from structeg.semirings import Log, Max, Semiring
from structeg.structures.arcs.base import ArcParts, ArcStructure
from structeg.structures.arcs.relations import WithRelations
from structeg.structures.common.checks import IGNORED
from structeg.structures.common.parts import row_sums
from structeg.structures.spanning import cpu


class SpanningTree(ArcStructure):
    """Non-projective trees over N words, with the arguments, labels and cost of `DependencyTree`.

    Sums are by the matrix-tree theorem, and the best tree by Chu-Liu-Edmonds. Neither is a recursion in a semiring, so
    `reduce` takes only `Log` and `Max`. Samples and `topk` are computed on the CPU, whatever the device.

    >>> SpanningTree(torch.zeros(1, 3, 3)).count()
    tensor([9.], dtype=torch.float64)
    """

    _operator = "SpanningTree"

    def reduce(self, semiring: Semiring) -> Tensor:
        if type(semiring) is Log:
            return self._round(self._log_determinant())
        if type(semiring) is not Max:
            raise InputError(f"a SpanningTree reduces in Log and Max only, got {type(semiring).__name__}")
        return self._score_or_none(self._best_by_reference())

    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        k = as_whole("k", k)
        labels = torch.full((k, *self._label_shape), IGNORED, device="cpu")
        arcs = self._round(self._like.detach()).cpu()
        for row, length in enumerate(self.lengths.tolist()):
            if length:
                for rank, tree in zip(range(k), _ranked(arcs[row, :length, :length], self.multiroot)):
                    labels[rank, row, :length] = tree
        labels = labels.to(self._like.device)
        scores = torch.stack([self._score_or_none(one) for one in labels])
        has_one_tree = (self.lengths == 0) & (torch.arange(k, device=labels.device)[:, None] > 0)
        return scores.masked_fill(has_one_tree, -math.inf), labels

    def _best_by_reference(self) -> Tensor:
        return _BestTree.apply(self._like.detach(), self.lengths, self)

    def _sample_by_reference(self, count: int, generator: torch.Generator | None) -> Tensor:
        return ON_CPU.sample(self, count, generator)

    def _log_determinant(self) -> Tensor:
        """Run the elimination of `cpu.py`. The word with the strongest arc goes first, so no pivot is 0 unless Z is."""
        log = Log()
        arcs = self._with_padding_attached()
        batch, width, _ = arcs.shape
        total = arcs.new_zeros(batch)
        for size in range(width, 0, -1):
            words = torch.arange(size, device=arcs.device)
            arcs = arcs.masked_fill(words[:, None] + 1 == torch.arange(size + 1, device=arcs.device), -math.inf)
            if size > 1 and not self.multiroot:
                chosen = arcs.detach()[..., 1:].amax(2).argmax(1, keepdim=True)
                order = torch.where(words == size - 1, chosen, torch.where(words == chosen, size - 1, words))
                heads = torch.nn.functional.pad(order + 1, (1, 0))
                arcs = arcs.take_along_dim(order[..., None], 1).take_along_dim(heads[:, None], 2)
            incoming = arcs[:, -1, :-1]
            pivot = log.sum(incoming if self.multiroot or size == 1 else incoming[:, 1:], -1)
            total = total + pivot
            shares = incoming - pivot.masked_fill(pivot == -math.inf, 0.0)[:, None]
            arcs = log.sum(torch.stack([arcs[:, :-1, :-1], arcs[:, :-1, -1:] + shares[:, None]], -1), -1)
        return total

    def _with_padding_attached(self) -> Tensor:
        """Return arcs [B, dependent, 1 + head], the root first. Padding hangs from the first word at a score of 0."""
        scores = self._unpadded().arcs.to(widest(self._like.device))
        scores = Log().sum(scores, -1) if self._has_relations else scores
        arcs = torch.cat([scores.diagonal(0, 1, 2)[..., None], scores.mT], 2)
        words = self._words()[:, None]
        heads = torch.arange(len(words) + 1, device=arcs.device)
        lengths = self.lengths[:, None, None]
        allowed = torch.where(words <= lengths, heads <= lengths, heads == (words > 1).long())
        return arcs.masked_fill(words > lengths, 0.0).masked_fill(~allowed, -math.inf)

    def _score_or_none(self, labels: Tensor) -> Tensor:
        """Return the score of decoded labels. Where they are −100 it is NaN if a score is, and else −inf."""
        used = self._indicator(labels)
        spoiled = row_sums(~(self._unpadded().arcs < math.inf)) > 0
        missing = (row_sums(used.arcs) == 0) & (self.lengths > 0)
        return self._expect(used).masked_fill(missing, -math.inf).masked_fill(spoiled, math.nan)


ON_CPU = WithRelations(cpu)


def _ranked(arcs: Tensor, multiroot: bool) -> Iterator[Tensor]:
    """Yield one sentence's trees, best first, by Lawler's method.

    The trees after a best one fall into n sets: those that first differ from it at each of the words.
    """
    size = len(arcs)
    words = torch.arange(size, device="cpu").view(size, *[1] * (arcs.dim() - 2))
    ranks = torch.arange(size, device="cpu").view(size, *[1] * arcs.dim())
    queue: list[tuple[float, int, Tensor, tuple[Tensor, ...] | None]] = []
    serial = itertools.count()

    def subset(scores: Tensor, used: Tensor, rank: Tensor) -> Tensor:
        return scores.masked_fill(torch.where(used, words == rank, words < rank), -math.inf)

    def enqueue(sets: Tensor, parent: tuple[Tensor, Tensor] | None, set_ranks: Tensor) -> None:
        scores, labels = ON_CPU.best(SpanningTree(sets, None, multiroot))
        for rank, score in enumerate(scores.tolist()):
            if score > -math.inf:
                origin = None if parent is None else (*parent, set_ranks[rank])
                heapq.heappush(queue, (-score, next(serial), labels[rank], origin))

    enqueue(arcs[None], None, ranks)
    while queue:
        _, _, tree, origin = heapq.heappop(queue)
        yield tree
        scores = arcs if origin is None else subset(*origin)
        used = SpanningTree(scores[None])._indicator(tree[None]).arcs[0] > 0
        for chunk in ranks.split(max(1, 2**24 // scores.numel())):
            enqueue(subset(scores, used, chunk), (scores, used), chunk)


class _BestTree(torch.autograd.Function):
    """This gives the kernel's labels. As an autograd function, it gets plain tensors under `torch.func` too."""

    @staticmethod
    def forward(arcs: Tensor, lengths: Tensor, like: ArcStructure) -> Tensor:
        if arcs.is_meta:
            return arcs.new_empty(like._label_shape, dtype=torch.long)
        plain = like.with_potentials(ArcParts(arcs))
        plain.lengths = lengths
        return ON_CPU.best(plain).labels

    @staticmethod
    def setup_context(ctx: FunctionCtx, inputs: object, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(
        info: Any, dims: tuple[int | None, ...], arcs: Tensor, lengths: Tensor, like: ArcStructure
    ) -> tuple[Tensor, int]:
        columns = [
            [part] * info.batch_size if dim is None else part.unbind(dim) for part, dim in zip((arcs, lengths), dims)
        ]
        return torch.stack([_BestTree.apply(*pair, like) for pair in zip(*columns)]), 0
