"""Scores a model on labelled sentences: its mistakes, how sure the scores are, and the scores at each confidence."""

from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from itertools import chain, islice, pairwise
from numbers import Real
from pathlib import Path

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.errors import InputError
from structeg.io import files, pages
from structeg.io.files import PathLike
from structeg.io.sentences import Sentence
from structeg.io.state import Json
from structeg.models import statistics
from structeg.models.base import Known, Model
from structeg.models.checksums import is_same_data
from structeg.models.explanation import Asked, Explanations
from structeg.models.ruling import texts_of, unlabelled_under, verdicts_by_text
from structeg.models.suspects import suspects
from structeg.models.tagger.tokens import TokenModel
from structeg.text import mistakes
from structeg.text.metrics import Confusion, Scores, as_ratio, rates
from structeg.text.rules import Rules

_MOST_GROUPS = 200  # of documents, which are scored one by one for an interval
_SHOWN = 25  # suspects and explanations on a page
LEAST_CONFIDENCE = 1e-4
_SHOWN_CONFIDENCES = 0.01, 0.05, 0.1, 0.3, 0.5, 0.7, 0.9, 0.95, 0.99
_EXCLUSIVE = 0.5  # Parts that are likelier than this cannot overlap or exclude each other.
_TRIED = 2000  # confidences, at most
_RISK = 0.05  # Half of the promised one in ten is left for the choice among so many confidences.


class Evaluation:
    def __init__(self, model: Model, sentences: Sequence[Sentence], strict: bool, rules: Rules) -> None:
        if not sentences:
            raise InputError("no sentence is within max_length")
        self.model = model
        self.sentences = sentences
        self.strict = strict
        self.ruled = ruled = unlabelled_under(rules, sentences, model.reads_documents) if rules else None
        self.predictions = model.predict([sentence.inputs for sentence in sentences], ruled)
        self.scores: Scores = {"sentences": len(sentences)} | model.score(sentences, self.predictions, strict)
        if unknown := sum(map(model.count_unknown, sentences)):
            self.scores["unknown_tokens"] = unknown
        if ruled:
            verdicts = verdicts_by_text(ruled, (model.as_prediction(one).spans for one in self.predictions))
            self.scores["broken_texts"] = sum(bool(verdict.broken) for verdict in verdicts.values())
        if len(self._edges) > 2 and find_spec("scipy"):  # A server may lack it.
            self.scores[f"{model.main_score}_interval"] = statistics.interval(*self._tallies)

    def compare_with(self, other: "Evaluation") -> None:
        """Add to the scores how far the main one is above another model's on the same data."""
        name = self.model.main_score
        if other.model.main_score != name:
            raise InputError(f"the model is scored by {name}, and the one to compare with by {other.model.main_score}")
        if len(other._units) != len(self._units):
            raise InputError("the two models cut this data into different sentences; give several texts")
        self.scores["difference"] = difference = self.scores[name] - other.scores[name]
        if len(self._edges) > 2:
            self.scores["difference_interval"] = statistics.difference_interval(
                self._tallies, other._tallies, difference
            )

    def threshold(self, measure: str, wanted: float) -> float:
        """Return the confidence at which this precision or recall holds on new data."""
        if is_same_data(self.model.checksums, self.sentences):
            raise InputError(
                "this data trained the model, so a threshold from it would fail on new text; "
                "give labelled data that was kept out of training"
            )
        return self.curve.threshold(measure, wanted)

    @cached_property
    def curve(self) -> "Curve":
        sizes = np.diff(self._edges)
        return Curve(self.model, self.sentences, np.arange(len(sizes)).repeat(sizes), self.ruled)

    def result(self, errors: bool, confusion: bool, thresholds: bool | Sequence[float]) -> Scores:
        result = dict(self.scores)
        if np.any(thresholds):
            listed = _SHOWN_CONFIDENCES if thresholds is True else np.unique(thresholds).tolist()
            result["thresholds"] = self.curve.table([as_share("a threshold", least) for least in listed])
        if confusion:
            result["confusion"] = mistakes.confusion(self._compared)
            if self._matrix is not None:
                result["confusion_matrix"] = self._matrix
        if errors:
            result["errors"] = mistakes.listed(self._compared)
        return result

    def write_page(self, path: PathLike, source: str) -> None:
        """Write the scores and the mistakes as a page of HTML. A signal's plain labels get only their matrix."""
        model = self.model
        compared = None if model.kind == "signal" and self._matrix else self._compared
        rows = pages.threshold_rows(self.curve.table(_SHOWN_CONFIDENCES))
        chapters = {"Precision and recall by confidence": pages.table(pages.THRESHOLD_HEADER, rows)}
        if model.kind != "signal":
            doubted = Explanations(one for one in suspects(model, self.sentences, _SHOWN) if one.doubt > 0)
            chapters["Labels that may be wrong"] = doubted._repr_html_()
            chapters["Why the first mistakes were made"] = self._explained_mistakes()._repr_html_()
        title = f"Errors on {source}"
        page = pages.mistakes_page(title, self.scores, compared, self._matrix, model.units, chapters)
        files.write(Path(path), page, pages.PAGES)

    def _explained_mistakes(self) -> Explanations:
        """Explain each wrong span, or else the one that was missed."""
        assert isinstance(self.model, TokenModel)
        asked: list[list[Asked]] = [[] for _ in self.sentences]
        matches = ((n, match) for n, sentence in enumerate(self._compared) for match in sentence.matches)
        spans = ((n, match.spans[-1]) for n, match in matches if match.outcome != mistakes.CORRECT)
        possible = (
            (n, span) for n, span in spans if span[2] in self.model.types and span[1] <= self.sentences[n].length
        )
        for n, (begin, end, kind) in islice(possible, _SHOWN):
            asked[n].append((begin, end, kind))
        inputs = [sentence.inputs for sentence in self.sentences]
        return Explanations(chain.from_iterable(self.model.explained_in_batches(inputs, asked, self.ruled)))

    @cached_property
    def _units(self) -> Array:
        """Where the documents begin, and then where they end. One document alone counts by sentences."""
        edges = starts_of(list(map(len, texts_of(self.sentences, reads_documents=False))))
        return edges if len(edges) > 2 else np.arange(len(self.sentences) + 1)

    @cached_property
    def _edges(self) -> list[int]:
        """The same for at most `_MOST_GROUPS` groups of those units."""
        count = len(self._units)
        return self._units[np.linspace(0, count - 1, min(count, _MOST_GROUPS + 1)).round().astype(int)].tolist()

    @cached_property
    def _tallies(self) -> tuple[Array, Array]:
        """The numerator and the denominator of the main score, for each group of documents."""
        groups = (slice(*edges) for edges in pairwise(self._edges))
        scores = (self.model.score(self.sentences[group], self.predictions[group], self.strict) for group in groups)
        right, total = np.transpose([as_ratio(one, self.model.main_score) for one in scores])
        return right, total

    @cached_property
    def _matrix(self) -> Confusion | None:
        return self.model.confusion_matrix(self.sentences, self.predictions)

    @cached_property
    def _compared(self) -> list[mistakes.ComparedSentence]:
        return [self.model.compare(*pair, self.strict) for pair in zip(self.sentences, self.predictions)]


class Curve:
    """Every entity, constituent or arc that a model finds at all likely, with its confidence and whether it is right.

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

    def table(self, thresholds: Sequence[float]) -> list[Json]:
        right, found = (counts.sum(0).astype(int).tolist() for counts in self._counts(np.array(thresholds)))
        gold = int(self.gold.sum())
        return [
            {"min_confidence": least} | rates(correct, count, gold)
            for least, correct, count in zip(thresholds, right, found)
        ]

    def threshold(self, measure: str, wanted: float) -> float:
        """Return the confidence that gives the most of the other measure, while this one holds."""
        if len(self.gold) < 2 or not len(self.confidences):
            raise InputError("a threshold needs several labelled texts, in which the model finds something")
        ordered = np.sort(self.confidences[self.are_right > 0] if self.are_right.any() else self.confidences)
        tried = np.unique(ordered[:: len(ordered) // _TRIED + 1])
        if measure == "precision":
            tried = np.unique(tried.clip(_EXCLUSIVE))
        right, found = self._counts(tried)
        total = found if measure == "precision" else np.broadcast_to(self.gold[:, None], found.shape)
        bounds = statistics.lower_bound(right, total, _RISK, samples=2)
        if not len(enough := np.flatnonzero(bounds >= wanted)):
            most = np.floor(1000 * bounds.max()) / 1000
            is_reached = (right.sum(0) >= wanted * total.sum(0).clip(1)).any()
            cause = "it is reached here, but perhaps by luck, so label more" if is_reached else "the model is too weak"
            raise InputError(
                f"this data cannot support a {measure} of {wanted:g}; the most that it can is {most:g}, "
                f"at a confidence of {tried[bounds.argmax()]:.4g}; {cause}"
            )
        return float(tried[enough[0 if measure == "precision" else -1]])

    def _counts(self, thresholds: Array) -> tuple[Array, Array]:
        """Count the right parts and all parts at or above each threshold, as [documents, thresholds]."""
        shape = len(self.gold), len(thresholds) + 1
        cells = np.ravel_multi_index(
            [self.documents.astype(int), thresholds.searchsorted(self.confidences, "right")], shape
        )
        right = np.bincount(cells, self.are_right, shape[0] * shape[1]).reshape(shape)
        found = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)
        return right[:, :0:-1].cumsum(1)[:, ::-1], found[:, :0:-1].cumsum(1)[:, ::-1]


def wanted_measure(precision: object, recall: object) -> tuple[str, float]:
    if (precision is None) == (recall is None):
        raise InputError("a threshold needs either a precision or a recall, such as 0.95, and not both")
    measure, wanted = ("recall", recall) if precision is None else ("precision", precision)
    return measure, as_share(measure, wanted)


def as_share(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not LEAST_CONFIDENCE <= float(value) <= 1:
        raise InputError(f"{name} must be a number from {LEAST_CONFIDENCE:g} to 1, got {value!r:.40}")
    return float(value)
