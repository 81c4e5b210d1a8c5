"""A linear classifier over named attributes. An example is a sentence of one token."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from structeg.arrays import Array
from structeg.io.examples import attributes_of
from structeg.io.sentences import Inputs, Prediction, Sentence
from structeg.io.state import ModelState
from structeg.linear import predict
from structeg.linear.attributes import NamedAttributes
from structeg.linear.matrix import Block, FeatureMatrix, Items, assemble, count_examples, pad_columns
from structeg.models.base import Known, Model, Weight, in_use, largest, saved_labels
from structeg.models.calibration import LogLoss, binary_surprise, evenly_spread
from structeg.structures.multiclass.corpus import Classes
from structeg.text.metrics import Scores, score_tags
from structeg.text.tags import Tagging

_MOST_CALIBRATED = 5000  # examples


def class_matrix(items: Items, count: int) -> FeatureMatrix:
    """Return the examples' feature matrix. With two classes there is one w, and the scores are (0, ⟨w, x⟩)."""
    sizes = np.ones(len(items.counts), np.int64)
    if count > 2:
        return assemble([Block(sizes, items)], count)
    interleaved = np.stack([np.zeros_like(items.counts), items.counts], 1).ravel()  # The first class has no attributes.
    return assemble([Block(2 * sizes, items._replace(counts=interleaved))], None)


def classes(labels: Array, count: int) -> Classes:
    return Classes(labels.astype(np.int64), pad_columns(1 - np.eye(count), 0.0))


class Classifier(Model[FeatureMatrix, list[str]]):
    kind = "classifier"

    def __init__(self, labels: list[str], features: NamedAttributes) -> None:
        self.labels = labels
        self.features = features

    @property
    def metric(self) -> str:
        return "accuracy"

    @property
    def shape(self) -> tuple[int, int]:
        return max(len(self.features), 1), len(self.labels) if len(self.labels) > 2 else 1

    def checked(self, sentence: object) -> Inputs:
        return [attributes_of(sentence, self.layout.width)]

    def prepare(self, inputs: Sequence[Inputs]) -> FeatureMatrix:
        return class_matrix(self.features.look_up(tokens[0] if tokens else {} for tokens in inputs), len(self.labels))

    def decode(self, prepared: FeatureMatrix) -> list[list[str]]:
        found = classes(np.zeros(count_examples(prepared)), len(self.labels))
        self._decode_into(prepared, found)
        return [[self.labels[label]] for label in found.labels.tolist()]

    def for_python(self, prediction: list[str]) -> str:
        return prediction[0]

    def as_prediction(self, predicted: list[str]) -> Prediction:
        return Prediction(predicted)

    def marginals(self, inputs: Sequence[Inputs], known: Known = None) -> list[dict[str, float]]:
        return [dict(zip(self.labels, row)) for row in _softmax(self._scores(inputs) * self.sharpness).tolist()]

    def log_loss(self, sentences: Sequence[Sentence]) -> LogLoss:
        sentences = evenly_spread([sentence for sentence in sentences if None not in sentence.labels], _MOST_CALIBRATED)
        scores = self._scores([sentence.inputs for sentence in sentences])
        right = np.array([sentence.labels[0] == self.labels[k] for sentence, k in zip(sentences, scores.argmax(1))])
        return lambda calibration: binary_surprise(_softmax(scores * calibration.sharpness).max(1), right)

    def nbest(self, inputs: Sequence[Inputs], count: int, known: Known = None) -> list[list[tuple[list[str], float]]]:
        return [
            [([label], chances[label]) for label in sorted(chances, key=chances.__getitem__, reverse=True)[:count]]
            for chances in self.marginals(inputs)
        ]

    def score(self, sentences: Sequence[Sentence], predictions: Sequence[list[str]], strict: bool = False) -> Scores:
        return score_tags([sentence.labels for sentence in sentences], predictions, Tagging(None))

    def unseen_labels(self, sentences: Sequence[Sentence]) -> list[str]:
        return sorted({label for sentence in sentences for label in sentence.labels if label} - set(self.labels))

    def strongest(self, count: int) -> dict[str, list[Weight]]:
        weights = self.weights[: len(self.features)]
        if len(self.labels) == 2:
            weights = weights * [-1, 1]
        rows, columns = largest(weights, count)
        named = zip(self.features.names(rows), rows, columns)
        return {"features": [Weight(name, self.labels[k], weights[row, k]) for name, row, k in named]}

    def _scores(self, inputs: Sequence[Inputs]) -> Array:
        matrix = self.prepare(inputs)
        corpus = classes(np.zeros(len(inputs)), len(self.labels))
        rows = [predict.potentials(matrix, corpus, i, i + 1, self.weights)[0] for i in range(len(inputs))]
        return np.array(rows)[:, : len(self.labels)]

    def _kind_state(self) -> tuple[ModelState, Array]:
        kept = in_use(self.weights, 0, len(self.weights))
        kept[0] = True
        return ModelState({}, {"attributes": self.features.packed(kept)}), kept

    @classmethod
    def _from_kind_state(cls, state: ModelState) -> Self:
        return cls(saved_labels(state, least=2), NamedAttributes.restore(state))


def _softmax(scores: Array) -> Array:
    return np.exp(scores - np.logaddexp.reduce(scores, 1, keepdims=True))
