"""Finds the nested entities that the training data fails to mark."""

from collections.abc import Sequence
from dataclasses import replace

from structeg.io.formats.base import Sentence
from structeg.models.nested.model import NestedTagger, SpanInputs
from structeg.models.training_set import TrainingSet
from structeg.text import nesting
from structeg.text.tags import Span


class Finder:
    """It decodes the training sentences with a bonus for each span, and keeps those that fit beside the marked ones."""

    def __init__(self, training_set: TrainingSet, sentences: Sequence[Sentence]) -> None:
        assert isinstance(training_set.model, NestedTagger)
        self.model = training_set.model
        self.sentences = sentences
        self.gold = [sentence.labels for sentence in training_set.sentences]
        texts = training_set.scorer.corpus
        self.prepared = SpanInputs(
            training_set.scorer.matrix, texts._replace(labels=texts.labels.copy(), annotated=False)
        )

    def marked(self) -> int:
        return sum(map(len, self.gold))

    def count(self, bonus: float) -> int:
        return self.marked() + sum(map(len, self._further(bonus)))

    def completed(self, bonus: float) -> list[Sentence]:
        pairs = zip(self.sentences, self._further(bonus))
        return [replace(sentence, untagged=[*sentence.untagged, *spans]) for sentence, spans in pairs]

    def _further(self, bonus: float) -> list[list[Span]]:
        model = self.model
        weights = model.weights
        model.weights = weights.copy()
        model.weights[model.width_rows] += bonus
        found = model.decode(self.prepared)
        model.weights = weights
        is_flat = model.scores.depth == 1
        return [
            [span for span in spans if not any(nesting.clash(span, other, is_flat) for other in gold)]
            for spans, gold in zip(found, self.gold)
        ]
