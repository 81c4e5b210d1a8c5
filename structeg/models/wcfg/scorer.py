"""The grammar parser's scores as a `WCFG`. What pruning removed scores −inf.

It spreads the pruned charts out, so its duals are larger than the fused route's.
"""

import math

import numpy as np
from torch import Tensor

from structeg.arrays import Array, ranges
from structeg.linear.scorer import Scorer
from structeg.models.wcfg.grammar import Grammar, Pruned
from structeg.structures.contract.checks import IGNORED
from structeg.structures.grammar.corpus import Forests
from structeg.structures.grammar.structure import WCFG


class GrammarScorer(Scorer[Forests]):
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
        """The row of each of the batch's items in a block, and its number in the corpus."""
        sizes = self.sizes(block, ids)
        return np.arange(len(ids)).repeat(sizes), ranges(self.corpus.starts[block, ids], sizes)
