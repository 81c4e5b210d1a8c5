"""The parser of Bartlett et al. (2004): a grammar that is read off the treebank, with features of anchored rules.

A labelled span that the gold tree lacks costs 1. An anchored rule stays in the chart if the PCFG's best tree through it
is within a beam of its best tree. In training the gold tree always stays.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.io.sentences import Inputs
from structeg.io.state import ModelState, require
from structeg.kernels.threads import in_order
from structeg.linear import predict
from structeg.linear.features import Anchors, Features
from structeg.linear.matrix import Block, Items, assemble
from structeg.linear.templates import Template, parse
from structeg.models.base import Known, Weight, in_use, largest
from structeg.models.parsers.base import SPAN_TEMPLATES, Stretches, Tagged, TreeParser
from structeg.models.parsers.grammar import Grammar, Pruned
from structeg.structures.derivations import Edges, best_derivations, only
from structeg.structures.grammar.corpus import Forests
from structeg.structures.grammar.cpu import Rules, sorted_rules
from structeg.structures.grammar.pruning import prune
from structeg.text.trees import Chain, Tree, restored

if TYPE_CHECKING:
    from structeg.structures.contract.base import Structure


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
_CHARTS_A_TURN = 16  # of one thread
_NO_GOLD = np.empty((0, 3), np.int64)
_TOP = -1  # the node above the roots


def grammar_features(built_in: bool) -> Features:
    def by_symbol(templates: str, anchors: str) -> list[Template]:
        return parse(" ".join(f"number[s]|{name}" for name in templates.split() if built_in), anchors)

    return Features({"nodes": by_symbol(_NODES, "ijncs"), "splits": by_symbol(_SPLITS, "is")})


class _Chart(NamedTuple):
    """What `pruning.prune` gives for a sentence, or the same for many, joined."""

    nodes: Array
    edges: Array
    rules: Array
    splits: Array


class GrammarParser(TreeParser[Pruned]):
    """The weights are those of the rules, the roots, the node attributes and the split attributes."""

    kind = "wcfg"
    anchors: ClassVar = {"nodes": Anchors(places=2, numbers=3), "splits": Anchors(places=1, numbers=1)}
    grammar: Grammar

    def __init__(self, root: str | None, beam: float) -> None:
        self.root = root
        self.beam = beam

    @property
    def labels(self) -> list[str]:  # type: ignore[override]
        return sorted({label for symbol in self.grammar.symbols for label in symbol.chain})

    @property
    def shape(self) -> tuple[int, int]:
        return self._first_attribute + sum(map(len, self.features.tables.values())), 1

    def prepare_tagged(
        self, sentences: Sequence[Tagged], gold: Sequence[Array] | None = None, min_count: int = 1
    ) -> Pruned:
        """Prune and featurise the charts. Any `gold` nodes survive, and their attributes are learned first."""
        text = self.features.read(sentences, grow=gold is not None)
        chart, sizes = self._joined_charts(sentences, gold)
        first, last, symbol, edges_so_far, is_gold = chart.nodes.T
        is_gold = is_gold > 0
        owners = np.arange(len(sentences)).repeat(sizes.nodes)  # each node's sentence
        spans_all = (first == 0) & (last == text.lengths[owners] - 1)
        roots = np.flatnonzero(spans_all & np.isfinite(self.grammar.root_scores)[symbol])
        root_counts = np.bincount(owners[roots], minlength=len(sentences))
        forests = Forests(
            starts=np.array([starts_of(counts) for counts in (sizes.nodes, sizes.rules, sizes.splits, root_counts)]),
            pointers=np.concatenate([[0], edges_so_far + starts_of(sizes.edges)[owners]]),
            edges=chart.edges,
            roots=roots - starts_of(sizes.nodes)[owners[roots]],
            labels=is_gold,
        )
        stretches = Stretches(text, sentences)
        node_anchors = stretches.anchors(first + stretches.starts[owners], last + stretches.starts[owners], symbol)
        split_anchors = np.stack([chart.splits[:, 0] + text.firsts.repeat(sizes.splits), chart.splits[:, 1]], 1)
        node_table, split_table = self.features.tables.values()
        if gold is not None:
            node_table.learn(text, node_anchors[is_gold], min_count)
            split_table.learn(text, _gold_splits(gold, text.firsts), min_count)
        rules = chart.rules[:, 0]
        blocks = [
            Block(sizes.nodes, node_table.look_up(text, node_anchors), base=self._first_attribute),
            Block(sizes.rules, Items(np.ones(len(rules), np.int32), rules)),
            Block(sizes.splits, split_table.look_up(text, split_anchors), base=self._first_attribute + len(node_table)),
            Block(root_counts, Items(np.ones(len(roots), np.int32), symbol[roots]), base=len(self.grammar.rules)),
        ]
        return Pruned(sentences, assemble(blocks, None), forests, chart.nodes[:, :3].copy(), rules, chart.splits)

    def decode(self, prepared: Pruned) -> list[Tree]:
        self._decode_into(prepared.matrix, prepared.corpus)
        chosen = np.flatnonzero(prepared.corpus.labels)
        edges = np.searchsorted(chosen, prepared.corpus.starts[0])
        return [
            self._tree(tagged, prepared.nodes[chosen[begin:end]])
            for tagged, (begin, end) in zip(prepared.sentences, pairwise(edges.tolist()))
        ]

    def nbest(self, inputs: Sequence[Inputs], count: int, known: Known = None) -> list[list[tuple[Tree, float]]]:
        found = []
        pruned = self.prepare(inputs)
        for i, (tagged, grammar) in enumerate(zip(pruned.sentences, self._distributions(pruned, self.sharpness))):
            nodes = pruned.nodes[slice(*pruned.corpus.starts[0, i : i + 2])]
            if grammar is None:
                found.append([(self._tree(tagged, nodes[:0]), 1.0)])
                continue
            log_partition = float(grammar.log_partition())
            parts = predict.potentials(pruned.matrix, pruned.corpus, i, i + 1, self.weights).ravel() * self.sharpness
            best = best_in_forest(pruned.corpus, i, parts, count)
            found.append(
                [(self._tree(tagged, nodes[chosen]), math.exp(score - log_partition)) for score, chosen in best]
            )
        return found

    def strongest(self, count: int) -> dict[str, list[Weight]]:
        names = list(map(str, self.grammar.symbols))
        rules = self.grammar.rules
        table = self.features.tables["nodes"]
        weights = self.weights[self._first_attribute :][: len(table)]
        rows, _ = largest(weights, count)
        order = np.argsort(-self.weights[: len(rules), 0], kind="stable")[:count]
        named = zip(self.features.names("nodes", rows), rows)
        return {
            "rules": [
                Weight(names[parent], f"{names[left]} {names[right]}", self.weights[r, 0])
                for r, (parent, left, right) in zip(order, rules[order])
            ],
            "spans": [Weight(name, names[table.keys[row, 1]], weights[row, 0]) for name, row in named],
        }

    def _kind_state(self) -> tuple[ModelState, Array]:
        first = self._first_attribute
        nodes, splits = map(len, self.features.tables.values())
        kept = {"nodes": in_use(self.weights, first, nodes), "splits": in_use(self.weights, first + nodes, splits)}
        state = self._state_with_helpers({"symbols": self.grammar.symbols, "root": self.root, "beam": self.beam}, kept)
        state.arrays.update(self.grammar.arrays())
        return state, np.concatenate([np.ones(first, bool), *kept.values()])

    @classmethod
    def _from_kind_state(cls, state: ModelState) -> Self:
        parser = cls(state.setting("root", str | None), state.setting("beam", float))
        require(0 < parser.beam < math.inf, "its beam must be above 0")
        parser.grammar = Grammar.restore(state)
        parser._restore_helpers(state)
        symbols = parser.features.tables["nodes"].keys[:, 1:2]  # Each template begins with the symbol.
        require((symbols < len(parser.grammar.symbols)).all(), "its features do not fit its symbols")
        return parser

    @property
    def _first_attribute(self) -> int:
        """The row after the weights of the rules and the roots."""
        return len(self.grammar.rules) + len(self.grammar.symbols)

    @cached_property
    def _rules(self) -> Rules:
        return sorted_rules(self.grammar.rules, self.grammar.nonterminals)

    def _joined_charts(self, sentences: Sequence[Tagged], gold: Sequence[Array] | None) -> tuple[_Chart, _Chart]:
        """Return the sentences' charts as one, and for each of its fields how many rows each sentence has."""

        def charts_from(first: int) -> list[_Chart]:
            numbers = range(first, min(first + _CHARTS_A_TURN, len(sentences)))
            return [self._chart(sentences[n][1], _NO_GOLD if gold is None else gold[n]) for n in numbers]

        charts = chain.from_iterable(in_order(charts_from, range(0, len(sentences), _CHARTS_A_TURN)))
        by_field = list(zip(*charts))
        return _Chart(*map(np.concatenate, by_field)), _Chart(*(np.array(list(map(len, field))) for field in by_field))

    def _chart(self, tags: list[str], gold: Array) -> _Chart:
        if not tags:
            return _Chart(*(np.empty((0, width), np.int32) for width in (5, 4, 1, 2)))
        grammar = self.grammar
        return _Chart(
            *prune(self._rules, grammar.rule_scores, grammar.root_scores, grammar.terminals(tags), gold, self.beam)
        )

    def _tree(self, tagged: Tagged, nodes: Array) -> Tree:
        """Make a tree of these nodes. Without any, it is flat under the grammar's commonest root."""
        words, tags = tagged
        rows = nodes.tolist() or [(0, len(words) - 1, self.grammar.root_scores.argmax())]
        return restored(words, tags, {(i, j): self.grammar.symbols[symbol].chain for i, j, symbol in rows}, self.root)

    @property
    def _chart_chains(self) -> list[Chain]:
        return [symbol.chain for symbol in self.grammar.symbols]

    def _chart_of(self, tree: "Structure") -> Array:
        parts = tree.marginals()
        terminals = parts.terminals[0].numpy()
        return np.dstack([parts.spans[0].numpy(), np.eye(len(terminals))[:, :, None] * terminals])

    def _distributions(self, prepared: Pruned, sharpness: float) -> Iterator["Structure | None"]:
        from structeg.models.parsers.scorers import GrammarScorer

        scorer = GrammarScorer(prepared, self.grammar, self.weights)
        for i, root_count in enumerate(np.diff(prepared.corpus.starts[3])):
            yield scorer.example(i, sharpness) if root_count else None


def _gold_splits(gold: Sequence[Array], firsts: Array) -> Array:
    """Return anchors of the gold trees' splits. Nodes come in preorder, so a node's left child is the next."""
    nodes = np.concatenate(gold)
    places = firsts.repeat([len(tree) for tree in gold])
    parents = np.flatnonzero(nodes[:, 0] < nodes[:, 1])
    return np.stack([nodes[parents + 1, 1] + places[parents], nodes[parents, 2]], 1)


def best_in_forest(forests: Forests, i: int, parts: Array, count: int) -> Iterator[tuple[float, list[int]]]:
    """Give up to `count` scores with their nodes, the best first. `parts` are sentence i's scores, flat."""
    first_node, last_node = forests.starts[0, i : i + 2]
    edges = [forests.edges[begin:end] for begin, end in pairwise(forests.pointers[first_node : last_node + 1])]
    inside = parts[: len(edges)].copy()
    first_root = int((forests.starts[:3, i + 1] - forests.starts[:3, i]).sum())  # among the parts
    roots = forests.roots[forests.starts[3, i] : forests.starts[3, i + 1]]

    def edges_of(node: int) -> Edges:
        if node == _TOP:
            return Edges(inside[roots] + parts[first_root : first_root + len(roots)], lambda root: [int(roots[root])])
        if not len(chosen := edges[node]):
            return only()
        left, right, rule, split = chosen.T
        return Edges(inside[left] + inside[right] + parts[rule] + parts[split], lambda edge: chosen[edge, :2].tolist())

    for node in range(len(edges)):  # Children come before their parents.
        inside[node] += edges_of(node).scores.max()
    best = float(np.max(edges_of(_TOP).scores))
    return ((best - loss, nodes[1:]) for loss, nodes in best_derivations(_TOP, edges_of, count))
