"""The built-in parsers' scorers on the general route. Internal.

They spread the design's factored scores over a public structure, so their duals are larger than a sweep's.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from structeg.data.design import ranges
from structeg.kernels.cpu.arc_examples import Arcs
from structeg.kernels.cpu.forest_examples import Forests
from structeg.kernels.cpu.jit import Array
from structeg.kernels.cpu.span_examples import SpanTrees
from structeg.nn.scorers import Scorer
from structeg.structures.checks import IGNORED
from structeg.structures.dependency import DependencyTree
from structeg.structures.grammar import WCFG
from structeg.structures.tree import SpanTree


def _slots(cells: Array) -> Array:
    """For bools [B,N,N], each true cell's number within its row; 0 for the others."""
    return (cells.reshape(len(cells), -1).cumsum(1) - 1).reshape(cells.shape) * cells


class SpanScorer(Scorer):
    corpus: SpanTrees

    def structure(self, ids: Array, blocks: list[Tensor]) -> SpanTree:
        starts, ends = blocks[0].unflatten(2, (2, -1)).unbind(2)
        own = blocks[1][self.tensor(np.arange(len(ids)))[:, None, None], self.tensor(_slots(self._cells(ids)))]
        spans = (starts[:, :, None] + ends[:, None] + own).flatten(3)[..., : self.corpus.choices]
        return SpanTree(spans, self.tensor(self.sizes(0, ids)), empty_label=0)

    def gold(self, ids: Array) -> Tensor:
        cells, found = self._cells(ids), self.corpus.labels[ranges(self.corpus.starts[ids], self.sizes(1, ids))]
        labels = np.full(cells.shape, IGNORED)
        labels[cells] = np.where(found > 0, found, IGNORED)
        return self.tensor(labels)

    def dual_sizes(self) -> Array:
        return np.diff(self.corpus.starts) * self.corpus.choices

    def _cells(self, ids: Array) -> Array:
        words = np.arange(self.sizes(0, ids).max())
        return (words[:, None] <= words) & (words < self.sizes(0, ids)[:, None, None])


class ArcScorer(Scorer):
    corpus: Arcs

    def structure(self, ids: Array, blocks: list[Tensor]) -> DependencyTree:
        lengths = np.diff(self.corpus.starts)[ids]
        inside = np.arange(lengths.max()) < lengths[:, None]
        slots = self.tensor(_slots(inside[:, None] & inside[..., None]))
        return DependencyTree(blocks[0].flatten(1).gather(1, slots.flatten(1)).view(slots.shape), self.tensor(lengths))

    def gold(self, ids: Array) -> Tensor:
        heads = self.padded(self.corpus.labels, self.corpus.starts, ids)
        return torch.where(heads < 0, heads, (heads + 1) * (heads != torch.arange(heads.shape[1], device=heads.device)))


class GrammarScorer(Scorer):
    """`pruned` is a `models.grammar_parser.Pruned`. What pruning removed scores −inf."""

    corpus: Forests

    def __init__(self, pruned: Any, grammar: Any, rows: int) -> None:
        super().__init__(pruned.design, pruned.corpus, rows)
        self.pruned, self.grammar = pruned, grammar
        self.lengths = np.array([len(words) for words, _ in pruned.sentences])

    def structure(self, ids: Array, blocks: list[Tensor]) -> WCFG:
        pruned, grammar, width = self.pruned, self.grammar, self.lengths[ids].max()
        count, symbols = grammar.nonterminals, len(grammar.symbols)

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
        terminals, lengths = chart.diagonal(0, 1, 2).mT[..., count:], self.tensor(self.lengths[ids])
        return WCFG(terminals, rules, roots, lengths, chart[..., :count], splits, self.tensor(grammar.rules))

    def gold(self, ids: Array) -> Tensor:
        rows, items = self._items(0, ids)
        chosen, width = self.corpus.labels[items], self.lengths[ids].max()
        labels, (first, last, symbol) = np.full((len(ids), width, width), IGNORED), self.pruned.nodes[items[chosen]].T
        labels[rows[chosen], first, last] = symbol
        return self.tensor(labels)

    def dual_sizes(self) -> Array:
        n, count, symbols = self.lengths, self.grammar.nonterminals, len(self.grammar.symbols)
        return n * (symbols - count) + len(self.grammar.rules) + symbols + (n + 2) * (n - 1) // 2 * count

    def _items(self, block: int, ids: Array) -> tuple[Array, Array]:
        """The row of each of the batch's items in a block, and its number in the corpus."""
        sizes = self.sizes(block, ids)
        return np.arange(len(ids)).repeat(sizes), ranges(self.corpus.starts[block, ids], sizes)
