"""Precision and recall by confidence, and the confidence at which a wanted one will hold on new text."""

from collections.abc import Sequence
from numbers import Real

import numpy as np

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.sentences import Sentence
from structeg.io.state import Json
from structeg.models import statistics
from structeg.models.base import Known, Model
from structeg.text.metrics import rates

LEAST_CONFIDENCE = 1e-4
_SHOWN = 0.01, 0.05, 0.1, 0.3, 0.5, 0.7, 0.9, 0.95, 0.99
_TRIED = 2000  # confidences, at most
_RISK = 0.05  # Half of the promised one in ten is left for the choice among so many confidences.


class Curve:
    """This has every part that a model finds possible in labelled sentences, and whether it is right.

    `documents` has the number of each sentence's document.
    """

    def __init__(self, model: Model, sentences: Sequence[Sentence], documents: Array, known: Known) -> None:
        batches = model.batches([sentence.inputs for sentence in sentences], known)
        found = (chances for inputs, held in batches for chances in model.likely_parts(inputs, LEAST_CONFIDENCE, held))
        self.gold = np.zeros(documents[-1] + 1)
        rows: list[tuple[int, float, bool]] = []
        for sentence, chances, document in zip(sentences, found, documents.tolist()):
            gold, judged = model.judged_parts(sentence, list(chances))
            self.gold[document] += len(gold)
            wanted = set(gold)
            rows += [(document, chances[part], part in wanted) for part in judged]
        self.documents, self.confidences, self.are_right = np.array(rows).reshape(-1, 3).T

    def table(self) -> list[Json]:
        right, found = (counts.sum(0).astype(int).tolist() for counts in self._counts(np.array(_SHOWN)))
        gold = int(self.gold.sum())
        return [
            {"min_confidence": least} | rates(correct, count, gold)
            for least, correct, count in zip(_SHOWN, right, found)
        ]

    def threshold(self, measure: str, wanted: float) -> float:
        """Return the confidence that gives the most of the other measure, while this one holds."""
        if len(self.gold) < 2 or not len(self.confidences):
            raise InputError("a threshold needs several labelled texts, in which the model finds something")
        ordered = np.sort(self.confidences[self.are_right > 0] if self.are_right.any() else self.confidences)
        tried = np.unique(ordered[:: len(ordered) // _TRIED + 1])
        right, found = self._counts(tried)
        total = found if measure == "precision" else np.broadcast_to(self.gold[:, None], found.shape)
        bounds = statistics.lower_bound(right, total, _RISK, samples=2)
        if not len(enough := np.flatnonzero(bounds >= wanted)):
            most = np.floor(1000 * bounds.max()) / 1000
            raise InputError(
                f"this data cannot support a {measure} of {wanted:g}; the most that it can is {most:g}, "
                f"at a confidence of {tried[bounds.argmax()]:.4g}"
            )
        return float(tried[enough[0 if measure == "precision" else -1]])

    def _counts(self, thresholds: Array) -> tuple[Array, Array]:
        """Count the right parts and all parts at or above each threshold, as [documents, thresholds]."""
        shape = len(self.gold), len(thresholds) + 1
        cells = np.ravel_multi_index(
            [self.documents.astype(int), thresholds.searchsorted(self.confidences, "right")], shape
        )
        right, found = (np.bincount(cells, own, shape[0] * shape[1]).reshape(shape) for own in (self.are_right, None))
        return right[:, :0:-1].cumsum(1)[:, ::-1], found[:, :0:-1].cumsum(1)[:, ::-1]


def wanted_measure(precision: object, recall: object) -> tuple[str, float]:
    if (precision is None) == (recall is None):
        raise InputError("a threshold needs either a precision or a recall, such as 0.95")
    measure, wanted = ("recall", recall) if precision is None else ("precision", precision)
    return measure, as_share(measure, wanted)


def as_share(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not LEAST_CONFIDENCE <= float(value) <= 1:
        raise InputError(f"{name} must be a number from {LEAST_CONFIDENCE:g} to 1, got {value!r:.40}")
    return float(value)
