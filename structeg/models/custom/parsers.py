"""Parsers whose trees' scores come from a user's network. They keep the built-in parsers' tagger and splitter."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import ClassVar, Self, cast

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.io.sentences import Arc, Inputs, Sentence
from structeg.io.state import Json, ModelState
from structeg.models.base import Predicted, saved_labels
from structeg.models.custom.examples import Gold, TextExamples
from structeg.models.custom.model import NetworkModel, best_labels
from structeg.models.parsers.base import Parser, Tagged, trees_of
from structeg.models.parsers.build import (
    chain_numbers,
    check_acyclic,
    possible_tree,
    root_wrapper,
    tag_for_training,
    training_trees,
)
from structeg.models.parsers.dependency import DependencyParser, Heads, Parse, arc_scores
from structeg.models.parsers.spans import SpanParser
from structeg.models.training_set import BuildInputs, label_set
from structeg.structures.arcs.base import ArcStructure
from structeg.structures.common.checks import IGNORED
from structeg.structures.contract.base import Structure
from structeg.structures.evidence import Evidence
from structeg.structures.spans.structure import SpanTree
from structeg.text.numbering import Numbering
from structeg.text.trees import Chain, Tree, binarised

_NO_ROWS = np.zeros(0, bool)


class _NetworkParser(NetworkModel[Predicted], Parser[TextExamples, Predicted]):
    anchors: ClassVar = {}

    def sizes(self) -> Json:
        return {"labels": self.labels, "num_tags": 1 + len(self.tagger.labels)}

    def prepare_tagged(self, sentences: Sequence[Tagged]) -> TextExamples:
        """Make the examples of words with their parts of speech, whose numbers begin at 1."""
        examples = self.examples_of(sentences)
        tags = chain.from_iterable(tags for _, tags in sentences)
        examples.by_word["tags"] = 1 + Numbering.of(self.tagger.labels).numbers(tags, grow=False)
        return examples


class NetworkDependencyParser(_NetworkParser[Parse], DependencyParser):  # type: ignore[misc]
    structures = ArcStructure
    structure_name = "a DependencyTree or a SpanningTree of arcs [B,N,N,L]"

    def __init__(self, relations: list[str] | None = None) -> None:
        self._relations = relations or []

    @property
    def labels(self) -> list[str]:  # type: ignore[override]
        return self._relations

    @classmethod
    def build(cls, given: BuildInputs) -> tuple[Self, list[Tagged], Gold]:
        """Train the tagger and the splitter. Return the parser, and the sentences to train on with their trees."""
        parser = cls()
        sentences, tagged, trees, known = training_trees(given, parser)
        relations = [[relation for _, relation, _ in sentence.arcs] for sentence in sentences]
        parser._relations = label_set(relations, given.name)
        labels = [parser._labels_of(heads, names) for heads, names in zip(known, relations)]
        is_whole = np.array([row.min() >= 0 for row in labels])
        scores = {i: parser._evidence(labels[i]) for i in np.flatnonzero(~is_whole).tolist()}
        evidence = {i: Evidence(row, np.isinf(row) * 1.0) for i, row in scores.items()}
        joined = np.concatenate(labels)
        completed = np.column_stack([np.concatenate(trees), joined[:, 1].clip(min=0)])
        return parser, tagged, Gold(sentences, joined, is_whole, evidence, completed)

    def gold_of(self, sentences: Sequence[Sentence]) -> Gold:
        labels = []
        for sentence in sentences:
            heads: Heads = [head for head, _, _ in sentence.arcs]
            check_acyclic(sentence, heads)
            heads = heads if None in heads else possible_tree(heads, self.projective)
            labels.append(self._labels_of(heads, [relation for _, relation, _ in sentence.arcs]))
        return Gold(sentences, np.concatenate(labels), np.array([row.min() >= 0 for row in labels]))

    def read_off(self, structure: Structure, examples: TextExamples, rows: Array) -> list[Parse]:
        return [self._parse_of(examples.sentences[row], labels) for row, labels in zip(rows, best_labels(structure))]

    def _free_trees(self, inputs: Sequence[Inputs]) -> Iterator[tuple[Tagged, Structure | None]]:
        examples = self.prepare(inputs)
        return zip(cast(Sequence[Tagged], examples.sentences), self.distributions(examples))

    def _evidence_of(self, arcs: Sequence[Arc]) -> Array:
        heads, relations, _ = zip(*arcs)
        return self._evidence(self._labels_of(heads, relations))

    def _parses_of(self, tagged: Tagged, trees: Sequence[Array]) -> list[Parse]:
        return [self._parse_of(tagged, labels) for labels in trees]

    def _labels_of(self, heads: Heads, relations: Sequence[str | None]) -> Array:
        """Return a sentence's heads and its relations' numbers [n,2], with −100 for what is unknown."""
        numbers = {name: number for number, name in enumerate(self.labels)}
        pairs = zip(heads, relations)
        return np.array([(IGNORED if head is None else head, numbers.get(name or "", IGNORED)) for head, name in pairs])

    def _evidence(self, labels: Array) -> Array:
        """Return the evidence [head, dependent, relation] of a sentence's labels."""
        heads, relations = labels.T
        is_allowed = (relations[:, None] == IGNORED) | (relations[:, None] == np.arange(len(self.labels)))
        of_heads = arc_scores([None if head == IGNORED else head for head in heads.tolist()])
        return of_heads[..., None] + np.where(is_allowed, 0.0, -np.inf)

    def _parse_of(self, tagged: Tagged, labels: Array) -> Parse:
        return [(head, self.labels[relation], tag) for tag, (head, relation) in zip(tagged[1], labels.tolist())]

    def _kind_state(self) -> tuple[ModelState, Array]:
        return self._helpers_state({"projective": self.projective}), _NO_ROWS

    @classmethod
    def _from_kind_state(cls, state: ModelState) -> Self:
        parser = cls(saved_labels(state, least=1))
        parser.projective = state.setting("projective", bool)
        parser._restore_helpers(state)
        return parser


class NetworkSpanParser(_NetworkParser[Tree], SpanParser):  # type: ignore[misc]
    structures = SpanTree
    structure_name = "a SpanTree"

    @classmethod
    def build(cls, given: BuildInputs) -> tuple[Self, list[Tagged], Gold]:
        """Train the tagger. Return the parser, and the sentences to train on with their binarised trees."""
        tagger, sentences, tagged = tag_for_training(given, [tree.tags for tree in trees_of(given.sentences)])
        chains, numbers = chain_numbers([tree.spans() for tree in trees_of(sentences)])
        parser = cls(chains, root_wrapper(given.sentences))
        parser.tagger = tagger
        return parser, tagged, _charts(sentences, numbers)

    def sizes(self) -> Json:
        return super().sizes() | {"labels": ["", *self.labels]}

    def gold_of(self, sentences: Sequence[Sentence]) -> Gold:
        return _charts(sentences, {labels: number for number, labels in enumerate(self.chains)})

    def read_off(self, structure: Structure, examples: TextExamples, rows: Array) -> list[Tree]:
        return [self._tree_of(examples.sentences[row], labels) for row, labels in zip(rows, best_labels(structure))]

    def for_no_words(self) -> Tree:
        return Tree([], [], [])

    def _distributions(self, prepared: TextExamples, sharpness: float) -> Iterator[Structure | None]:  # type: ignore[override]
        return iter(self.distributions(prepared))

    def _kind_state(self) -> tuple[ModelState, Array]:
        return self._helpers_state({"chains": self.chains, "root": self.root}), _NO_ROWS


def _charts(sentences: Sequence[Sentence], numbers: Mapping[Chain, int]) -> Gold:
    """Lay the binarised trees out by first and last word. A chain of labels that has no number counts as empty."""
    lengths = [sentence.length for sentence in sentences]
    starts = starts_of(lengths)
    labels = np.full((starts[-1], max(lengths)), IGNORED, np.int8)
    for tree, start, length in zip(trees_of(sentences), starts.tolist(), lengths):
        spans = {span: names for span, names in tree.spans().items() if numbers.get(names)}
        for (first, last), names in binarised(spans, length).items():
            labels[start + first, last] = numbers[names]
    return Gold(sentences, labels, np.ones(len(sentences), bool), is_chart=True)
