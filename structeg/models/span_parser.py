"""A constituency parser that scores labelled spans. `kernels.cpu.span_examples` describes its factored scores."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np

from structeg.data.design import Block, Items, assemble, ranges, starts_of
from structeg.data.features import Features
from structeg.data.templates import parse
from structeg.data.trees import Chain, Tree, restored
from structeg.kernels.cpu.jit import Array
from structeg.kernels.cpu.simd import LANES
from structeg.kernels.cpu.span_examples import SpanTrees
from structeg.models.base import in_use, largest
from structeg.models.parser import Prepared, Stretches, Tagged, TreeParser
from structeg.models.storage import State

# `word@1` is the tag. A span runs from i to j; n is its length and c its landmarks.
WORD_TEMPLATES = """
    bias lower[0] lower[-1] lower[1] suffix3[0] shape[0] word@1[0] word@1[-1] word@1[1]
    word@1[-1]|word@1[0] word@1[0]|word@1[1] word@1[-1]|word@1[0]|word@1[1]
    word@1[-2]|word@1[-1]|word@1[0] word@1[0]|word@1[1]|word@1[2]
    lower[0]|word@1[1] word@1[-1]|lower[0] lower[-1]|word@1[0] word@1[0]|lower[1]
"""
SPAN_TEMPLATES = """
    number[n]|number[c] word@1[i]|word@1[j]|number[n] word@1[i]|word@1[j]|number[c]
    word@1[i-1]|word@1[j+1]|number[n] word@1[i-1]|word@1[i]|number[c] word@1[j]|word@1[j+1]|number[c]
    word@1[i-1]|word@1[i]|word@1[j] word@1[i]|word@1[j]|word@1[j+1] word@1[i-1]|word@1[i]|word@1[j+1]
    word@1[i-1]|word@1[i]|word@1[j]|word@1[j+1] word@1[i]|word@1[i+1]|word@1[j] word@1[i]|word@1[j-1]|word@1[j]
    lower[i]|number[n] lower[j]|number[n] lower[i]|word@1[j+1] lower[i-1]|word@1[j+1] word@1[i-1]|lower[j+1]
    word@1[i]|lower[j+1] lower[i-1]|number[c] lower[i]|number[c] lower[i]|lower[j]
"""


def span_features(built_in: bool) -> Features:
    words, spans = (WORD_TEMPLATES, SPAN_TEMPLATES) if built_in else ("bias", "number[n]")
    return Features({"words": parse(words), "spans": parse(spans, "ijnc")})


def all_spans(lengths: Array) -> tuple[Array, Array]:
    """The first and last words of all spans, in the design's order. Words are numbered through the sentences."""
    words = np.arange(lengths.sum())
    counts = np.cumsum(lengths).repeat(lengths) - words
    return words.repeat(counts), ranges(words, counts)


class SpanParser(TreeParser):
    """The weights' rows are: 2G for each word attribute, one for each span attribute, 2G for each dense input."""

    kind = "parser"

    def __init__(self, chains: list[Chain], root: str | None) -> None:
        self.chains, self.root = chains, root
        self.labels = ["+".join(chain) for chain in chains[1:]]
        self.groups = -(-len(chains) // LANES)  # G

    @property
    def shape(self) -> tuple[int, int]:
        words, spans = self.features.tables.values()
        return (len(words) + (self.encoder.size if self.encoder else 0)) * 2 * self.groups + len(spans), LANES

    def prepare_tagged(
        self, sentences: Sequence[Tagged], gold: Array | None = None, min_count: int = 1, dense: Array | None = None
    ) -> Prepared:
        """With `gold`, each span's label or −1, the attributes of the words and of the gold spans are learned first."""
        text, (words, spans) = self.features.read(sentences, grow=gold is not None), self.features.tables.values()
        counts = text.lengths * (text.lengths + 1) // 2
        starts, anchors = starts_of(counts), Stretches(text, sentences).anchors(*all_spans(text.lengths))
        marks = np.zeros(len(counts), np.int64)
        if gold is not None:
            words.learn(text, text.places(), min_count)
            spans.learn(text, anchors[gold >= 0], min_count)
            marks = np.add.reduceat(gold > 0, starts[:-1], dtype=np.int64)
        if self.encoder is not None and dense is None:
            dense = self.encoder.vectors([sentence[0] for sentence in sentences])
        blocks = [
            Block(text.lengths, words.look_up(text, text.places()), 0, 2 * self.groups),
            Block(counts, spans.look_up(text, anchors), len(words) * 2 * self.groups),
            Block(marks, Items.none(marks.sum()), 0, self.groups),
        ]
        labels = np.empty(starts[-1], np.int8) if gold is None else gold
        return Prepared(
            sentences, assemble(blocks, LANES, dense), SpanTrees(starts, labels, len(self.chains), gold is not None)
        )

    def decode(self, prepared: Prepared) -> list[Tree]:
        sentences, design, trees = prepared
        self._best(design, trees)
        chosen, lengths = np.flatnonzero(trees.labels > 0), np.diff(design.items[0])
        edges = np.searchsorted(chosen, trees.starts)
        base = design.items[0, :-1].repeat(np.diff(edges))
        spans = list(zip(*((words[chosen] - base).tolist() for words in all_spans(lengths))))
        chains = [self.chains[label] for label in trees.labels[chosen].tolist()]
        return [
            restored(words, tags, dict(zip(spans[begin:end], chains[begin:end])), self.root)
            if words
            else Tree([], [], [])
            for (words, tags), (begin, end) in zip(sentences, pairwise(edges.tolist()))
        ]

    def strongest(self, count: int) -> dict[str, list[tuple[str, str, float]]]:
        words, names = self.features.tables["words"], ["(none)", *self.labels]
        sides = self.weights[: len(words) * 2 * self.groups].reshape(len(words), 2, -1)[..., : len(names)]
        found = {}
        for side, title in enumerate(["first words", "last words"]):
            rows, columns = largest(sides[:, side], count)
            found[title] = [
                (name, names[k], sides[r, side, k])
                for name, r, k in zip(self.features.names("words", rows), rows, columns)
            ]
        return found

    def _state(self) -> tuple[State, Array]:
        (words, spans), height = map(len, self.features.tables.values()), 2 * self.groups
        kept = {"words": in_use(self.weights, 0, words, height), "spans": in_use(self.weights, words * height, spans)}
        rows = np.concatenate(
            [kept["words"].repeat(height), kept["spans"], np.ones(len(self.weights) - words * height - spans, bool)]
        )
        return self._with_helpers({"chains": self.chains, "root": self.root}, kept), rows

    @classmethod
    def _restore(cls, state: State) -> Self:
        parser: Any = cls(list(map(tuple, state[0]["chains"])), state[0]["root"])
        parser._restore_helpers(state)
        return parser
