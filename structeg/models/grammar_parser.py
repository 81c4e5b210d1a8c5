"""A constituency parser over a grammar that is read off the treebank, with features of anchored rules."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from structeg.data.design import Block, Items, assemble, starts_of
from structeg.data.features import Features
from structeg.data.grammar import Grammar
from structeg.data.templates import parse
from structeg.data.trees import Tree, restored
from structeg.kernels.cpu.forest_examples import Forests
from structeg.kernels.cpu.grammar import Rules, sorted_rules
from structeg.kernels.cpu.jit import Array
from structeg.kernels.cpu.linear import Design
from structeg.kernels.cpu.pruning import prune
from structeg.models.base import in_use, largest
from structeg.models.parser import Stretches, Tagged, TreeParser
from structeg.models.span_parser import SPAN_TEMPLATES
from structeg.models.storage import State

# `word@1` is the tag, and s the symbol. A split follows word i.
_NODES = (
    SPAN_TEMPLATES
    + """
    lower[i] lower[j] lower[i-1] lower[j+1] word@1[i-1]|word@1[i] word@1[j]|word@1[j+1] number[n]
"""
)
_SPLITS = """
    lower[i] lower[i+1] word@1[i]|word@1[i+1] lower[i]|word@1[i+1] word@1[i]|lower[i+1] lower[i]|lower[i+1]
    word@1[i-1]|word@1[i]|word@1[i+1] word@1[i]|word@1[i+1]|word@1[i+2] suffix3[i]|lower[i+1]
"""
_NO_GOLD = np.empty((0, 3), np.int64)


def grammar_features(built_in: bool) -> Features:
    def by_symbol(templates: str, anchors: str) -> Any:
        return parse(" ".join(f"number[s]|{name}" for name in templates.split() if built_in), anchors)

    return Features({"nodes": by_symbol(_NODES, "ijncs"), "splits": by_symbol(_SPLITS, "is")})


class Pruned(NamedTuple):
    """The sentences' charts. The arrays say what the design's items are."""

    sentences: Sequence[Tagged]
    design: Design
    corpus: Forests
    nodes: Array  # first word, last word, symbol
    rules: Array
    splits: Array  # the word before it, the parent


class GrammarParser(TreeParser):
    """The weights are those of the rules, the roots, the node attributes and the split attributes."""

    kind = "wcfg"
    grammar: Grammar

    def __init__(self, root: str | None, beam: float) -> None:
        self.root, self.beam = root, beam

    @property
    def labels(self) -> list[str]:  # type: ignore[override]
        return sorted({label for symbol in self.grammar.symbols for label in symbol.chain})

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.grammar.rules) + len(self.grammar.symbols) + sum(map(len, self.features.tables.values())), 1

    def prepare_tagged(
        self, sentences: Sequence[Tagged], gold: Sequence[Array] | None = None, min_count: int = 1
    ) -> Pruned:
        """With the `gold` nodes of each sentence, those survive pruning and their attributes are learned first."""
        grammar, text = self.grammar, self.features.read(sentences, grow=gold is not None)
        charts = [self._pruned(tags, _NO_GOLD if gold is None else gold[n]) for n, (_, tags) in enumerate(sentences)]
        sizes = np.array([[len(array) for array in chart] for chart in charts]).T
        nodes, edges, rules, splits = map(np.concatenate, zip(*charts))
        del charts
        stretches, owners, node_starts = (
            Stretches(text, sentences),
            np.arange(len(sentences)).repeat(sizes[0]),
            starts_of(sizes[0]),
        )
        is_root = (
            (nodes[:, 0] == 0)
            & (nodes[:, 1] == text.lengths[owners] - 1)
            & np.isfinite(grammar.root_scores)[nodes[:, 2]]
        )
        roots, labels = np.flatnonzero(is_root), nodes[:, 4] > 0
        counts = sizes[0], sizes[2], sizes[3], np.bincount(owners[roots], minlength=len(sentences))
        pointers = np.concatenate([[0], nodes[:, 3] + starts_of(sizes[1])[owners]])
        forests = Forests(
            np.array(list(map(starts_of, counts))), pointers, edges, roots - node_starts[owners[roots]], labels
        )
        base, (node_table, split_table) = stretches.starts[owners], self.features.tables.values()
        at_nodes = stretches.anchors(nodes[:, 0] + base, nodes[:, 1] + base, nodes[:, 2])
        at_splits = np.stack([splits[:, 0] + text.firsts.repeat(sizes[3]), splits[:, 1]], 1)
        if gold is not None:
            node_table.learn(text, at_nodes[labels], min_count)
            split_table.learn(text, _gold_splits(gold, text.firsts), min_count)
        fixed = len(grammar.rules) + len(grammar.symbols)
        blocks = [
            Block(counts[0], node_table.look_up(text, at_nodes), fixed),
            Block(counts[1], Items(np.ones(len(rules), np.int32), rules[:, 0])),
            Block(counts[2], split_table.look_up(text, at_splits), fixed + len(node_table)),
            Block(counts[3], Items(np.ones(len(roots), np.int32), nodes[roots, 2]), len(grammar.rules)),
        ]
        return Pruned(sentences, assemble(blocks, None), forests, nodes[:, :3].copy(), rules[:, 0], splits)

    def decode(self, prepared: Pruned) -> list[Tree]:
        self._best(prepared.design, prepared.corpus)
        chosen, symbols, trees = np.flatnonzero(prepared.corpus.labels), self.grammar.symbols, []
        nodes, edges = prepared.nodes[chosen].tolist(), np.searchsorted(chosen, prepared.corpus.starts[0])
        for (words, tags), (begin, end) in zip(prepared.sentences, pairwise(edges.tolist())):
            # Tags that the grammar cannot derive get a flat tree under its commonest root.
            spans = {
                (i, j): symbols[s].chain
                for i, j, s in nodes[begin:end] or [(0, len(words) - 1, self.grammar.root_scores.argmax())]
            }
            trees.append(restored(words, tags, spans, self.root) if words else Tree([], [], []))
        return trees

    def strongest(self, count: int) -> dict[str, list[tuple[str, str, float]]]:
        names, rules = list(map(str, self.grammar.symbols)), self.grammar.rules
        order = np.argsort(-self.weights[: len(rules), 0], kind="stable")[:count]
        base, table = len(rules) + len(names), self.features.tables["nodes"]
        rows = largest(self.weights[base : base + len(table)], count)[0]
        return {
            "rules": [
                (names[rules[r, 0]], f"{names[rules[r, 1]]} {names[rules[r, 2]]}", self.weights[r, 0]) for r in order
            ],
            "spans": [
                (name, names[table.keys[r, 1]], self.weights[base + r, 0])
                for name, r in zip(self.features.names("nodes", rows), rows)
            ],
        }

    def _state(self) -> tuple[State, Array]:
        fixed, (nodes, splits) = (
            len(self.grammar.rules) + len(self.grammar.symbols),
            map(len, self.features.tables.values()),
        )
        kept = {"nodes": in_use(self.weights, fixed, nodes), "splits": in_use(self.weights, fixed + nodes, splits)}
        state = self._with_helpers({"symbols": self.grammar.symbols, "root": self.root, "beam": self.beam}, kept)
        state[1].update(self.grammar.arrays())
        return state, np.concatenate([np.ones(fixed, bool), *kept.values()])

    @classmethod
    def _restore(cls, state: State) -> Self:
        parser = cls(state[0]["root"], state[0]["beam"])
        parser.grammar = Grammar.restore(state[0]["symbols"], state[1])
        parser._restore_helpers(state)
        return parser

    @cached_property
    def _rules(self) -> Rules:
        return sorted_rules(self.grammar.rules, self.grammar.nonterminals)

    def _pruned(self, tags: list[str], gold: Array) -> Any:
        if not tags:
            return [np.empty((0, width), np.int32) for width in (5, 4, 1, 2)]
        grammar = self.grammar
        return prune(self._rules, grammar.rule_scores, grammar.root_scores, grammar.terminals(tags), gold, self.beam)


def _gold_splits(gold: Sequence[Array], firsts: Array) -> Array:
    """Anchors of the gold trees' splits. Their nodes come in preorder, so a node's left child is the next."""
    nodes, places = np.concatenate(gold), firsts.repeat([len(tree) for tree in gold])
    parents = np.flatnonzero(nodes[:, 0] < nodes[:, 1])
    return np.stack([nodes[parents + 1, 1] + places[parents], nodes[parents, 2]], 1)
