"""A linear classifier over named attributes. An example is a sentence of one token."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from structeg.data.attributes import Named
from structeg.data.design import Block, Items, assemble, pad_columns
from structeg.data.features import Numbering
from structeg.data.formats.base import Sentence
from structeg.data.metrics import score_tags
from structeg.errors import InputError
from structeg.kernels.cpu.class_examples import Classes
from structeg.kernels.cpu.jit import Array
from structeg.kernels.cpu.linear import Design
from structeg.models.base import Model, in_use, largest
from structeg.models.storage import State
from structeg.tags import Tagging


def class_design(items: Items, count: int) -> Design:
    """With two classes there is one weight vector, and the scores are (0, ⟨w, x⟩)."""
    sizes = np.ones(len(items.counts), np.int64)
    if count > 2:
        return assemble([Block(sizes, items)], count)
    return assemble(
        [Block(2 * sizes, items._replace(counts=np.stack([0 * items.counts, items.counts], 1).ravel()))], None
    )


def classes(labels: Array, count: int) -> Classes:
    return Classes(labels.astype(np.int64), pad_columns(1 - np.eye(count), 0.0))


class Classifier(Model):
    kind = "classifier"
    formats = ("libsvm",)
    metric = "accuracy"

    def __init__(self, labels: list[str], features: Named) -> None:
        self.labels, self.features = labels, features

    @property
    def shape(self) -> tuple[int, int]:
        return max(len(self.features), 1), len(self.labels) if len(self.labels) > 2 else 1

    def checked(self, sentence: Any) -> Any:
        if not isinstance(sentence, Mapping):
            raise InputError(f"a classifier takes each example as a dict from index to value, got {sentence!r:.60}")
        return [sentence]

    def predict(self, sentences: Any) -> list[Any]:
        return [label for (label,) in super().predict(sentences)]

    def prepare(self, inputs: Sequence[Any]) -> Design:
        return class_design(self.features.look_up(tokens[0] if tokens else {} for tokens in inputs), len(self.labels))

    def decode(self, prepared: Design) -> list[list[str]]:
        found = classes(np.zeros(prepared.items.shape[1] - 1), len(self.labels))
        self._best(prepared, found)
        return [[self.labels[label]] for label in found.labels.tolist()]

    def score(self, sentences: Sequence[Sentence], predictions: Sequence[Any], strict: bool = False) -> dict[str, Any]:
        return score_tags([sentence.labels for sentence in sentences], predictions, Tagging(None))

    def unseen_labels(self, sentences: Sequence[Sentence]) -> list[str]:
        return sorted({sentence.labels[0] for sentence in sentences} - {None, *self.labels})

    def strongest(self, count: int) -> dict[str, list[tuple[str, str, float]]]:
        weights = self.weights if len(self.labels) > 2 else self.weights * [-1, 1]
        rows, columns = largest(weights, count)
        return {
            "features": [
                (name, self.labels[k], weights[r, k]) for name, r, k in zip(self.features.names(rows), rows, columns)
            ]
        }

    def _state(self) -> tuple[State, Array]:
        kept = in_use(self.weights, 0, len(self.weights))
        kept[0] = True
        return ({}, {"attributes": self.features.packed(kept)}), kept

    @classmethod
    def _restore(cls, state: State) -> Self:
        return cls(state[0]["labels"], Named(Numbering.unpack(state[1]["attributes"])))
