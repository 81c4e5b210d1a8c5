"""The CPU kernels of dependency trees know no relations. Those are summed out before, and get their shares after."""

from types import ModuleType

import torch
from torch import Tensor

from structeg.semirings import gumbel_like
from structeg.structures.arcs.base import ArcParts, ArcStructure
from structeg.structures.arcs.cpu import Sentences
from structeg.structures.backends.on_cpu import CpuCall, OnCpu, lengths_array, scores_array
from structeg.structures.common.checks import IGNORED
from structeg.structures.dispatch.results import Best, Marginals, Scores


class WithRelations(OnCpu[ArcStructure]):
    def __init__(self, kernels: ModuleType) -> None:
        def prepare(tree: ArcStructure) -> CpuCall:
            width = tree._like.shape[1]
            layout = Sentences(lengths_array(tree, tree.lengths, width), bool(tree.multiroot))
            arcs = scores_array(tree, "arcs", tree._like, (width, width))
            return CpuCall(kernels, layout, (arcs,), width**2 * (30 + width) * 0.4e-9, 2 * width)

        super().__init__(prepare)

    def value(self, tree: ArcStructure) -> Tensor:
        return super().value(_summed_out(tree))

    def marginals(self, tree: ArcStructure) -> Marginals:
        found = super().marginals(_summed_out(tree))
        if not tree._has_relations:
            return found
        return Marginals(found.values, [_shares(tree).mul_(found.parts[0][..., None])])  # type: ignore[index]

    def best(self, tree: ArcStructure) -> Best:
        if not tree._has_relations:
            return super().best(tree)
        scores, heads = super().best(tree.with_potentials(ArcParts(tree._round(tree._like.detach()).amax(3))))
        return Best(scores, _with_relations(heads, _scores_under(tree, heads)))

    def sample(self, tree: ArcStructure, count: int, generator: torch.Generator | None) -> Tensor:
        heads = super().sample(_summed_out(tree), count, generator)
        if not tree._has_relations:
            return heads
        scores = _scores_under(tree, heads)
        return _with_relations(heads, scores + gumbel_like(scores, generator))

    def covariance(self, tree: ArcStructure, direction: Scores) -> Scores | None:
        if not tree._has_relations:
            return super().covariance(tree, direction)
        assert direction[0] is not None
        shares = _shares(tree)
        weighted = (direction[0] * shares).where(shares > 0, 0.0)
        mean = weighted.sum(3, keepdim=True)
        plain = _summed_out(tree)
        if (changes := super().covariance(plain, [mean[..., 0]])) is None:
            return None
        (used,) = super().marginals(plain).parts
        return [shares * changes[0][..., None] + used[..., None] * (weighted - shares * mean)]  # type: ignore[index]


def _summed_out(tree: ArcStructure) -> ArcStructure:
    return (
        tree.with_potentials(ArcParts(tree._round(tree._like.detach()).logsumexp(3))) if tree._has_relations else tree
    )


def _shares(tree: ArcStructure) -> Tensor:
    """Return each relation's probability, given its arc; 0 for forbidden arcs."""
    return tree._detached()._unpadded().arcs.softmax(3).nan_to_num_(0.0)


def _scores_under(tree: ArcStructure, heads: Tensor) -> Tensor:
    """Return the relations' scores [...,B,N,L] on these heads' arcs."""
    words = tree._words() - 1
    rows = torch.arange(len(tree), device=heads.device)[:, None]
    return tree._like.detach()[rows, torch.where(heads > 0, heads - 1, words), words]


def _with_relations(heads: Tensor, scores: Tensor) -> Tensor:
    return torch.stack([heads, scores.argmax(-1).masked_fill(heads == IGNORED, IGNORED)], -1)
