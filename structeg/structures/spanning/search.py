"""The best trees and samples. No recursion gives these, so every backend takes them from the CPU's kernels."""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from structeg.structures.arcs.base import ArcParts, ArcStructure
from structeg.structures.arcs.relations import WithRelations
from structeg.structures.spanning import cpu_batch

ON_CPU = WithRelations(cpu_batch)


def ranked(kind: type[ArcStructure], arcs: Tensor, multiroot: bool) -> Iterator[Tensor]:
    """Yield one sentence's trees, best first, by Lawler's method.

    The trees after a best one fall into n sets: those that first differ from it at each of the words.
    """
    size = len(arcs)
    words = torch.arange(size, device="cpu").view(size, *[1] * (arcs.dim() - 2))
    ranks = torch.arange(size, device="cpu").view(size, *[1] * arcs.dim())
    queue: list[tuple[float, int, Tensor, Any]] = []
    serial = itertools.count()

    def subset(scores: Tensor, used: Tensor, rank: Tensor) -> Tensor:
        return scores.masked_fill(torch.where(used, words == rank, words < rank), -math.inf)

    def enqueue(sets: Tensor, parent: tuple[Tensor, Tensor] | None, set_ranks: Tensor) -> None:
        scores, labels = ON_CPU.best(kind(sets, None, multiroot))
        for rank, score in enumerate(scores.tolist()):
            if score > -math.inf:
                origin = None if parent is None else (*parent, set_ranks[rank])
                heapq.heappush(queue, (-score, next(serial), labels[rank], origin))

    enqueue(arcs[None], None, ranks)
    while queue:
        _, _, tree, origin = heapq.heappop(queue)
        yield tree
        scores = arcs if origin is None else subset(*origin)
        used = kind(scores[None])._indicator(tree[None]).arcs[0] > 0
        for chunk in ranks.split(max(1, 2**24 // scores.numel())):
            enqueue(subset(scores, used, chunk), (scores, used), chunk)


class BestTree(torch.autograd.Function):
    """This gives the kernel's labels. As an autograd function, it gets plain tensors under `torch.func` too."""

    @staticmethod
    def forward(arcs: Tensor, lengths: Tensor, like: ArcStructure) -> Tensor:
        if arcs.is_meta:
            return arcs.new_empty(like._label_shape, dtype=torch.long)
        plain = like.with_potentials(ArcParts(arcs))
        plain.lengths = lengths
        return ON_CPU.best(plain).labels

    @staticmethod
    def setup_context(ctx: Any, inputs: object, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(
        info: Any, dims: tuple[int | None, ...], arcs: Tensor, lengths: Tensor, like: ArcStructure
    ) -> tuple[Tensor, int]:
        columns = [
            [part] * info.batch_size if dim is None else part.unbind(dim) for part, dim in zip((arcs, lengths), dims)
        ]
        return torch.stack([BestTree.apply(*pair, like) for pair in zip(*columns)]), 0
