"""A constituency parser that scores labelled spans. `structures.spans.corpus` describes its factored scores.

A chain of unary brackets is one label. The labels that cover 99.8% of the constituents are kept, and a rarer chain
trains as its longest known part. A wrong constituent and a missed one each cost 1.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np

from structeg.arrays import Array, ranges, starts_of
from structeg.io.sentences import Inputs
from structeg.io.state import ModelState, require
from structeg.kernels.simd import LANES
from structeg.linear.features import Anchors, Features
from structeg.linear.matrix import Block, FeatureMatrix, Items, assemble
from structeg.linear.templates import parse
from structeg.models.base import Known, Weight, in_use, largest
from structeg.models.parsers.base import SPAN_TEMPLATES, Stretches, Tagged, TreeParser
from structeg.structures.spans.corpus import SpanTrees
from structeg.text.trees import Chain, Tree, restored

if TYPE_CHECKING:
    from structeg.structures.contract.base import Structure


MOST_CHAINS = 7 * LANES  # They are numbered in int8.
# `word@1` is the tag.
WORD_TEMPLATES = """
    bias lower[0] lower[-1] lower[1] suffix3[0] shape[0] word@1[0] word@1[-1] word@1[1]
    word@1[-1]|word@1[0] word@1[0]|word@1[1] word@1[-1]|word@1[0]|word@1[1]
    word@1[-2]|word@1[-1]|word@1[0] word@1[0]|word@1[1]|word@1[2]
    lower[0]|word@1[1] word@1[-1]|lower[0] lower[-1]|word@1[0] word@1[0]|lower[1]
"""


class SpanInputs(NamedTuple):
    sentences: Sequence[Tagged]
    matrix: FeatureMatrix
    corpus: SpanTrees


def span_features(built_in: bool) -> Features:
    words, spans = (WORD_TEMPLATES, SPAN_TEMPLATES) if built_in else ("bias", "number[n]")
    return Features({"words": parse(words), "spans": parse(spans, "ijnc")})


def all_spans(lengths: Array) -> tuple[Array, Array]:
    """Return the first and last words of all spans, in the matrix's order and numbered through all sentences."""
    words = np.arange(lengths.sum())
    counts = np.cumsum(lengths).repeat(lengths) - words
    return words.repeat(counts), ranges(words, counts)


class SpanParser(TreeParser[SpanInputs]):
    """The weights' rows are: 2G for each word attribute, one for each span attribute, 2G for each dense input.

    `chains` are its labels, each a unary chain of the treebank's. The first is the empty one.
    """

    kind = "parser"
    anchors: ClassVar = {"words": Anchors(places=1), "spans": Anchors(places=2, numbers=2)}

    def __init__(self, chains: list[Chain], root: str | None) -> None:
        self.chains = chains
        self.root = root
        self.labels = ["+".join(chain) for chain in chains[1:]]
        self.groups = -(-len(chains) // LANES)  # G

    @property
    def shape(self) -> tuple[int, int]:
        words, spans = self.features.tables.values()
        inputs = self.encoder.size if self.encoder else 0
        return (len(words) + inputs) * 2 * self.groups + len(spans), LANES

    def prepare_tagged(
        self, sentences: Sequence[Tagged], gold: Array | None = None, min_count: int = 1, dense: Array | None = None
    ) -> SpanInputs:
        """Featurise words and spans. With `gold`, each span's label or −1, the attributes are learned first."""
        text = self.features.read(sentences, grow=gold is not None)
        words, spans = self.features.tables.values()
        span_counts = text.lengths * (text.lengths + 1) // 2
        starts = starts_of(span_counts)
        anchors = Stretches(text, sentences).anchors(*all_spans(text.lengths))
        gold_counts = np.zeros(len(span_counts), np.int64)
        if gold is not None:
            words.learn(text, text.places(), min_count)
            spans.learn(text, anchors[gold >= 0], min_count)
            gold_counts = np.add.reduceat(gold > 0, starts[:-1], dtype=np.int64)
        if self.encoder is not None and dense is None:
            dense = self.encoder.vectors([sentence[0] for sentence in sentences])
        blocks = [
            Block(text.lengths, words.look_up(text, text.places()), height=2 * self.groups),
            Block(span_counts, spans.look_up(text, anchors), base=len(words) * 2 * self.groups),
            Block(gold_counts, Items.none(gold_counts.sum()), height=self.groups),
        ]
        labels = np.empty(starts[-1], np.int8) if gold is None else gold
        corpus = SpanTrees(starts, labels, len(self.chains), annotated=gold is not None)
        return SpanInputs(sentences, assemble(blocks, LANES, dense), corpus)

    def decode(self, prepared: SpanInputs) -> list[Tree]:
        sentences, matrix, corpus = prepared
        self._decode_into(matrix, corpus)
        chosen = np.flatnonzero(corpus.labels > 0)
        edges = np.searchsorted(chosen, corpus.starts)
        word_starts = matrix.items[0]
        base = word_starts[:-1].repeat(np.diff(edges))
        firsts, lasts = all_spans(np.diff(word_starts))
        spans = list(zip((firsts[chosen] - base).tolist(), (lasts[chosen] - base).tolist()))
        chains = [self.chains[label] for label in corpus.labels[chosen].tolist()]
        return [
            restored(words, tags, dict(zip(spans[begin:end], chains[begin:end])), self.root)
            for (words, tags), (begin, end) in zip(sentences, pairwise(edges.tolist()))
        ]

    def nbest(self, inputs: Sequence[Inputs], count: int, known: Known = None) -> list[list[tuple[Tree, float]]]:
        from structeg.structures.contract.base import most_probable

        prepared = self.prepare(inputs)
        return [
            [(Tree([], [], []), 1.0)]
            if tree is None
            else [(self._tree_of(tagged, labels.numpy()), p) for labels, p in most_probable(tree, count)]
            for tagged, tree in zip(prepared.sentences, self._distributions(prepared, self.sharpness))
        ]

    def strongest(self, count: int) -> dict[str, list[Weight]]:
        words = len(self.features.tables["words"])
        names = ["(none)", *self.labels]
        sides = self.weights[: words * 2 * self.groups].reshape(words, 2, self.groups * LANES)[..., : len(names)]
        found = {}
        for side, title in enumerate(["first words", "last words"]):
            rows, columns = largest(sides[:, side], count)
            named = zip(self.features.names("words", rows), rows, columns)
            found[title] = [Weight(name, names[k], sides[row, side, k]) for name, row, k in named]
        return found

    @property
    def _chart_chains(self) -> list[Chain]:
        return self.chains

    def _tree_of(self, tagged: Tagged, labels: Array) -> Tree:
        """Build a sentence's tree from a `SpanTree`'s labels [N,N]."""
        spans = {(i, j): self.chains[labels[i, j]] for i, j in np.argwhere(labels > 0).tolist()}
        return restored(tagged[0], tagged[1], spans, self.root)

    def _distributions(self, prepared: SpanInputs, sharpness: float) -> Iterator["Structure | None"]:
        from structeg.models.parsers.scorers import SpanScorer

        scorer = SpanScorer(prepared.matrix, prepared.corpus, self.weights)
        for i, (words, _) in enumerate(prepared.sentences):
            yield scorer.example(i, sharpness) if words else None

    def _chart_of(self, tree: "Structure") -> Array:
        return tree.marginals().spans[0].numpy()

    def _kind_state(self) -> tuple[ModelState, Array]:
        words, spans = map(len, self.features.tables.values())
        height = 2 * self.groups
        kept = {"words": in_use(self.weights, 0, words, height), "spans": in_use(self.weights, words * height, spans)}
        dense = np.ones(len(self.weights) - words * height - spans, bool)
        rows = np.concatenate([kept["words"].repeat(height), kept["spans"], dense])
        return self._state_with_helpers({"chains": self.chains, "root": self.root}, kept), rows

    @classmethod
    def _from_kind_state(cls, state: ModelState) -> Self:
        chains: list[Chain] = state.setting("chains", list[Chain])
        require(0 < len(chains) <= MOST_CHAINS and not chains[0], "its chains must begin with the empty one")
        parser = cls(chains, state.setting("root", str | None))
        parser._restore_helpers(state)
        return parser

    def _check_encoder(self) -> None:
        """Check nothing, since the weights' shape follows from whether it has an encoder."""
