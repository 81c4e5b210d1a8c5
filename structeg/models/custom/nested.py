"""A model of nested entities whose spans' scores come from a user's network."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.io.sentences import Entity, Inputs, Sentence
from structeg.io.state import Json
from structeg.models.base import Known
from structeg.models.custom.examples import Gold, TextExamples
from structeg.models.custom.model import NetworkTokenModel, best_labels, check_scores
from structeg.models.nested.model import NestedTagger, SpanTable
from structeg.models.tagger.tokens import marked_spans
from structeg.models.training_set import MatrixSet
from structeg.structures.contract.base import Structure
from structeg.structures.nested.corpus import FACTORS
from structeg.structures.nested.structure import NestedSpans
from structeg.text import nesting
from structeg.text.tags import Span


class NetworkNestedTagger(NetworkTokenModel[list[Span]], NestedTagger):  # type: ignore[misc]
    structures = NestedSpans
    structure_name = "NestedSpans"

    @classmethod
    def of(cls, training_set: MatrixSet) -> tuple[Self, Gold]:
        """Take the features and the labels of the built-in model's training set."""
        model = cls.like(training_set.model)
        is_whole = training_set.is_whole(range(len(training_set)))
        return model, Gold(training_set.sentences, training_set.scorer.corpus.labels, is_whole, training_set.evidence)

    def sizes(self) -> Json:
        return {"labels": self.labels, "num_attributes": max(self.token_attributes, 1), "max_width": self.scores.widest}

    def prepare(self, inputs: Sequence[Inputs]) -> TextExamples:  # type: ignore[override]
        examples = self.examples_of(inputs)
        if inputs:
            examples.add_attributes(NestedTagger.prepare(self, inputs).matrix, FACTORS)
        return examples

    def gold_of(self, sentences: Sequence[Sentence]) -> Gold:
        def possible(sentence: Sentence) -> list[Span]:
            spans = marked_spans(sentence, self.tagging)
            fitting = [span for span in spans if span[1] - span[0] <= self.scores.widest and span[2] in self.labels]
            return nesting.nested(fitting)[0]

        labels = self.span_labels(starts_of([sentence.length for sentence in sentences]), map(possible, sentences))
        return Gold(sentences, labels, np.array([not sentence.is_incomplete for sentence in sentences]))

    def read_off(self, structure: Structure, examples: TextExamples, rows: Array) -> list[list[Span]]:
        return list(map(self._spans, best_labels(structure)))

    def entities(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[Entity]]:
        return self._entities_by_tables(inputs, known)

    def _free_tables(self, inputs: Sequence[Inputs]) -> Iterator[SpanTable | None]:
        for spans, length in zip(self.distributions(self.prepare(inputs)), map(self.count_tokens, inputs)):
            if not isinstance(spans, NestedSpans):  # The sentence has no words.
                yield None
                continue
            check_scores(spans)
            yield SpanTable(spans.potentials.spans[:, :length].numpy().copy(), spans.flat)
