"""A grammar in Chomsky normal form, read off a treebank, with its relative frequencies."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from structeg.arrays import Array
from structeg.io.state import ModelState, require
from structeg.linear.matrix import FeatureMatrix
from structeg.models.parsers.base import Tagged
from structeg.structures.grammar.corpus import Forests
from structeg.text.trees import Chain, Tree, binarised


class Symbol(NamedTuple):
    """A unary chain of labels: over a tag if it is a preterminal, and empty for the rest of a constituent."""

    preterminal: bool
    chain: Chain
    detail: tuple[str, ...] = ()  # the tag; or the constituent's label, and those of the children just before

    def __str__(self) -> str:
        return "+".join(self.chain + self.detail) if self.chain or self.preterminal else "@" + "|".join(self.detail)


Node = tuple[int, int, Symbol]


def derivation(tree: Tree, memory: int) -> list[Node]:
    """List the binarised tree's nodes in preorder. The rest of a constituent remembers `memory` children."""
    spans = binarised(tree.spans(), len(tree.words))
    nodes: list[Node] = []
    parents: list[int] = []
    for first, last in sorted(spans, key=lambda span: (span[0], -span[1])):
        while parents and nodes[parents[-1]][1] < first:
            parents.pop()
        symbol = Symbol(first == last, spans[first, last], (tree.tags[first],) if first == last else ())
        if first < last and not symbol.chain and parents:
            parent = nodes[parents[-1]][2]
            sibling = nodes[parents[-1] + 1][2]
            label, *before = parent.chain[-1:] or parent.detail or ("",)
            before.append((sibling.chain + sibling.detail)[0])
            symbol = symbol._replace(detail=(label, *before[max(len(before) - memory, 0) :]))
        parents.append(len(nodes))
        nodes.append((first, last, symbol))
    return nodes


class Grammar:
    """A PCFG. `symbols` are the nonterminals and then the preterminals, and scores are log-probabilities."""

    def __init__(self, symbols: list[Symbol], rules: Array, rule_scores: Array, root_scores: Array) -> None:
        self.symbols = symbols
        self.rules = rules
        self.rule_scores = rule_scores
        self.root_scores = root_scores
        self.nonterminals = sum(not symbol.preterminal for symbol in symbols)
        tags = [symbol.detail[0] for symbol in symbols[self.nonterminals :]]
        self._over = {tag: np.where([tag == other for other in tags], 0.0, -np.inf) for tag in set(tags)}
        self._any = np.where([not symbol.chain for symbol in symbols[self.nonterminals :]], 0.0, -np.inf)

    @classmethod
    def read_off(cls, derivations: Sequence[list[Node]]) -> tuple[Self, list[Array]]:
        """Count the grammar. Return it, and the derivations as rows of (first word, last word, symbol number)."""
        symbols = sorted({symbol for nodes in derivations for _, _, symbol in nodes})
        numbers = {symbol: number for number, symbol in enumerate(symbols)}
        numbered = [[(first, last, numbers[symbol]) for first, last, symbol in nodes] for nodes in derivations]
        counts = Counter(rule for nodes in numbered for rule in _rules(nodes))
        rules = np.array(sorted(counts), np.int64).reshape(-1, 3)
        uses = np.array([counts[rule] for rule in sorted(counts)], np.float64)
        roots = np.bincount([nodes[0][2] for nodes in numbered], minlength=len(symbols)) / len(numbered)
        root_scores = np.log(roots, out=np.full(len(symbols), -np.inf), where=roots > 0)
        rule_scores = np.log(uses / np.bincount(rules[:, 0], uses)[rules[:, 0]])
        return cls(symbols, rules, rule_scores, root_scores), list(map(np.array, numbered))

    def terminals(self, tags: Sequence[str]) -> Array:
        """Return scores [words, preterminals], with 0 for those over each word's tag and −inf for the rest."""
        return np.array([self._over.get(tag, self._any) for tag in tags])

    def arrays(self) -> dict[str, Array]:
        return {"rules": self.rules, "rule_scores": self.rule_scores, "root_scores": self.root_scores}

    @classmethod
    def restore(cls, state: ModelState) -> Self:
        symbols: list[Symbol] = state.setting("symbols", list[Symbol])
        count = sum(not symbol.preterminal for symbol in symbols)
        tagged = all(symbol.preterminal and symbol.detail for symbol in symbols[count:])
        require(
            tagged and 0 < count < len(symbols), "its symbols must be nonterminals, and then preterminals with tags"
        )
        rules = state.array("rules", np.int64, None, 3)
        require(
            ((rules >= 0) & (rules < [count, len(symbols), len(symbols)])).all(), "its rules do not fit its symbols"
        )
        rule_scores = state.array("rule_scores", np.float64, len(rules))
        root_scores = state.array("root_scores", np.float64, len(symbols))
        require((rule_scores <= 0).all() and (root_scores <= 0).all(), "its scores are no log-probabilities")
        return cls(symbols, rules.copy(), rule_scores.copy(), root_scores.copy())


def _rules(nodes: list[tuple[int, int, int]]) -> Iterable[tuple[int, int, int]]:
    """Give a derivation's rules. In preorder, the right child comes after the left one's 2n − 1 nodes."""
    for number, (first, last, parent) in enumerate(nodes):
        if first < last:
            _, split, left = nodes[number + 1]
            yield parent, left, nodes[number + 2 * (split - first + 1)][2]


class Pruned(NamedTuple):
    """The sentences' charts. The arrays say what the feature matrix's items are."""

    sentences: Sequence[Tagged]
    matrix: FeatureMatrix
    corpus: Forests
    nodes: Array  # first word, last word, symbol
    rules: Array
    splits: Array  # the word before it, the parent
