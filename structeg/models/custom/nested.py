"""A model of nested entities whose spans' scores come from a user's network."""

from collections.abc import Sequence
from itertools import repeat
from typing import Self

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.io.sentences import Entity, Inputs, Sentence, words_in
from structeg.io.state import Json, ModelState
from structeg.models.base import Known, Model
from structeg.models.custom.examples import Gold, TextExamples
from structeg.models.custom.model import OwnModel, best_labels
from structeg.models.nested.model import LEAST_MARGINAL, NestedTagger, SpanTable
from structeg.models.tagger.tokens import NamedTokens, marked_spans
from structeg.models.training_set import MatrixSet
from structeg.structures.contract.base import Structure, most_probable
from structeg.structures.nested.corpus import FACTORS
from structeg.structures.nested.structure import NestedSpans
from structeg.text import nesting
from structeg.text.tags import Span


class OwnNestedTagger(OwnModel[list[Span]], NestedTagger):  # type: ignore[misc]
    structures = NestedSpans
    wanted = "NestedSpans"
    calibrated_words = 8000

    @classmethod
    def of(cls, training_set: MatrixSet) -> tuple[Self, Gold]:
        """Take the features and the labels of the built-in model's training set."""
        built = training_set.model
        assert isinstance(built, NestedTagger)
        model = cls(built.labels, built.tagging, built.features, built.scores, built.resources)
        model.layout = built.layout
        model.rules = built.rules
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

    def predict(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[Span]]:
        if known is None:
            return Model.predict(self, inputs)
        found = (spans for batch in self.batches(inputs, known) for spans in self._given_known(*batch))
        return [[] if spans is None else self._spans(spans.argmax()[0].numpy()) for spans in found]

    def entities(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[Entity]]:
        return [
            [] if spans is None else self._entities_of(words_in(one), spans)
            for one, spans in zip(inputs, self._given_known(inputs, known))
        ]

    def marginals(self, inputs: Sequence[Inputs], known: Known = None) -> list[dict[Span, float]]:
        def likely(chances: Array) -> dict[Span, float]:
            places = np.argwhere(chances > LEAST_MARGINAL).tolist()
            return {(i, i + extent + 1, self.labels[k]): float(chances[i, extent, k]) for i, extent, k in places}

        return [{} if spans is None else likely(_chances(spans)) for spans in self._given_known(inputs, known)]

    def nbest(self, inputs: Sequence[Inputs], count: int, known: Known = None) -> list[list[tuple[list[Span], float]]]:
        def ranked(spans: Structure) -> list[tuple[list[Span], float]]:
            return [(self._spans(labels.numpy()), p) for labels, p in most_probable(spans, count) if p]

        return [[([], 1.0)] if spans is None else ranked(spans) for spans in self._given_known(inputs, known)]

    def named_tokens(self, inputs: Sequence[Inputs]) -> NamedTokens:
        return NamedTokens(list(map(self.words_for_display, inputs)), None, {}, "network")

    def span_tables(self, inputs: Sequence[Inputs], known: Known) -> list[SpanTable | None]:
        def table(spans: Structure, length: int) -> SpanTable:
            assert isinstance(spans, NestedSpans)
            return SpanTable(spans.potentials.spans[:, :length].double().contiguous().numpy(), spans.flat)

        pairs = zip(self._given_known(inputs, known), map(self.count_tokens, inputs))
        return [None if spans is None else table(spans, length) for spans, length in pairs]

    def _given_known(self, inputs: Sequence[Inputs], known: Known) -> list[Structure | None]:
        """Return each input's distribution given what is known of it, or None if it has no words."""
        return [
            spans if spans is None or sentence is None else self._conditioned(spans, sentence)
            for spans, sentence in zip(self.distributions(self.prepare(inputs)), known or repeat(None))
        ]

    def _entities_of(self, words: Sequence[str], spans: Structure) -> list[Entity]:
        best = self._spans(best_labels(spans)[0])
        confidences = _chances(spans)[tuple(self._places_of(best).T)].tolist() if best else []
        return [Entity(" ".join(words[a:b]), kind, a, b, p) for (a, b, kind), p in zip(best, confidences)]

    def _kind_state(self) -> tuple[ModelState, Array]:
        self.weights = np.broadcast_to(np.int8(1), self.shape)  # So every attribute counts as used, and is saved.
        return super()._kind_state()


def _chances(spans: Structure) -> Array:
    return spans.marginals().spans[0].numpy().clip(max=1.0)
