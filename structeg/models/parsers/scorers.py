"""Gives each parser's scores as a structure of PyTorch's.

The constituency parsers' factors and pruned charts are spread out, so their duals are larger than the fused route's.
"""

import math

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array, cell_numbers, ranges
from structeg.linear import bilinear
from structeg.linear.scorer import Scorer
from structeg.models.parsers.grammar import Grammar, Pruned
from structeg.structures.arcs.corpus import Arcs
from structeg.structures.arcs.structure import DependencyTree
from structeg.structures.common.checks import IGNORED
from structeg.structures.grammar.corpus import Forests
from structeg.structures.grammar.structure import WCFG
from structeg.structures.spanning.corpus import CrossingArcs
from structeg.structures.spanning.structure import SpanningTree
from structeg.structures.spans.corpus import SpanTrees
from structeg.structures.spans.structure import SpanTree


class SpanScorer(Scorer[SpanTrees]):
    def structure(self, ids: Array, blocks: list[Tensor]) -> SpanTree:
        starts, ends = blocks[0].unflatten(2, (2, -1)).unbind(2)
        inner = blocks[1][self.tensor(np.arange(len(ids)))[:, None, None], self.tensor(cell_numbers(self._cells(ids)))]
        spans = (starts[:, :, None] + ends[:, None] + inner).flatten(3)[..., : self.corpus.choices]
        return SpanTree(spans, self.tensor(self.sizes(0, ids)), empty_label=0, backend=self.backend)

    def gold(self, ids: Array) -> Tensor:
        cells = self._cells(ids)
        found = self.corpus.labels[ranges(self.corpus.starts[ids], self.sizes(1, ids))]
        labels = np.full(cells.shape, IGNORED)
        labels[cells] = np.where(found > 0, found, IGNORED)
        return self.tensor(labels)

    def dual_sizes(self) -> Array:
        return np.diff(self.corpus.starts) * self.corpus.choices

    def _cells(self, ids: Array) -> Array:
        words = np.arange(self.sizes(0, ids).max())
        return (words[:, None] <= words) & (words < self.sizes(0, ids)[:, None, None])


class GrammarScorer(Scorer[Forests]):
    """Gives a `WCFG`, in which what pruning removed scores −inf."""

    def __init__(self, pruned: Pruned, grammar: Grammar, weights: Array) -> None:
        super().__init__(pruned.matrix, pruned.corpus, weights)
        self.pruned = pruned
        self.grammar = grammar
        self.lengths = np.array([len(words) for words, _ in pruned.sentences])

    def structure(self, ids: Array, blocks: list[Tensor]) -> WCFG:
        pruned = self.pruned
        grammar = self.grammar
        width = self.lengths[ids].max()
        count = grammar.nonterminals
        symbols = len(grammar.symbols)

        def spread(block: int, places: Array, shape: tuple[int, ...], rest: float) -> Tensor:
            rows, _ = self._items(block, ids)
            scores = blocks[block].flatten(1)[self.tensor(rows), self.tensor(ranges(0 * ids, self.sizes(block, ids)))]
            return scores.new_full((len(ids), *shape), rest).index_put(tuple(map(self.tensor, (rows, *places))), scores)

        chart = spread(0, pruned.nodes[self._items(0, ids)[1]].T, (width, width, symbols), -math.inf)
        rules = spread(1, pruned.rules[None, self._items(1, ids)[1]], (len(grammar.rules),), 0.0)
        splits = spread(2, pruned.splits[self._items(2, ids)[1]].T, (width, count), 0.0)
        rows, items = self._items(3, ids)
        roots = spread(
            3, pruned.nodes[None, self.corpus.starts[0, ids[rows]] + self.corpus.roots[items], 2], (symbols,), -math.inf
        )
        terminals = chart.diagonal(0, 1, 2).mT[..., count:]
        lengths = self.tensor(self.lengths[ids])
        return WCFG(terminals, rules, roots, lengths, chart[..., :count], splits, self.tensor(grammar.rules))

    def gold(self, ids: Array) -> Tensor:
        rows, items = self._items(0, ids)
        chosen = self.corpus.labels[items]
        width = self.lengths[ids].max()
        labels = np.full((len(ids), width, width), IGNORED)
        first, last, symbol = self.pruned.nodes[items[chosen]].T
        labels[rows[chosen], first, last] = symbol
        return self.tensor(labels)

    def dual_sizes(self) -> Array:
        n = self.lengths
        count = self.grammar.nonterminals
        symbols = len(self.grammar.symbols)
        return n * (symbols - count) + len(self.grammar.rules) + symbols + (n + 2) * (n - 1) // 2 * count

    def _items(self, block: int, ids: Array) -> tuple[Array, Array]:
        """Return the row of each of the batch's items in a block, and its number in the corpus."""
        sizes = self.sizes(block, ids)
        return np.arange(len(ids)).repeat(sizes), ranges(self.corpus.starts[block, ids], sizes)


class ArcScorer(Scorer[Arcs | CrossingArcs]):
    def structure(self, ids: Array, blocks: list[Tensor]) -> DependencyTree | SpanningTree:
        lengths = np.diff(self.corpus.starts)[ids]
        inside = np.arange(lengths.max()) < lengths[:, None]
        slots = self.tensor(cell_numbers(inside[:, None] & inside[..., None]))
        kind = DependencyTree if isinstance(self.corpus, Arcs) else SpanningTree
        return kind(blocks[0].flatten(1).gather(1, slots.flatten(1)).view(slots.shape), self.tensor(lengths))

    def dense_scores(self, ids: Array, inputs: Tensor) -> Tensor:
        """Return what the words' vectors add to each arc, as `linear.bilinear` defines it."""
        size = inputs.shape[1]
        lengths = np.diff(self.corpus.starts)[ids]
        places = np.arange(lengths.max())
        inside = places < lengths[:, None]
        outputs = inputs @ self.dense_weights(size + 2 * bilinear.OFFSETS)
        by_sentence = self.tensor((inside.cumsum() - 1).reshape(inside.shape))
        products, as_head, as_dependent = outputs[by_sentence].split([size, bilinear.OFFSETS, bilinear.OFFSETS], 2)
        offsets = (places - places[:, None]).clip(-bilinear.FARTHEST, bilinear.FARTHEST)
        buckets = self.tensor(bilinear.BUCKETS[bilinear.FARTHEST + offsets]).expand(len(ids), -1, -1)
        scores = bilinear.PRODUCT_SCALE * (products @ inputs[by_sentence].mT) * self.tensor(offsets != 0)
        scores = scores + bilinear.OFFSET_SCALE * (as_head.gather(2, buckets) + as_dependent.gather(2, buckets.mT).mT)
        return scores.flatten()[self.tensor(np.flatnonzero(inside[:, None] & inside[..., None]))]

    def gold(self, ids: Array) -> Tensor:
        heads = self.padded(self.corpus.labels, self.corpus.starts, ids)
        return torch.where(heads < 0, heads, (heads + 1) * (heads != torch.arange(heads.shape[1], device=heads.device)))
