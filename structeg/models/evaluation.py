"""Scores a model on labelled sentences, and shows its mistakes."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from structeg.errors import InputError
from structeg.io import files, pages
from structeg.io.files import PathLike
from structeg.io.sentences import Sentence
from structeg.models.base import Model
from structeg.models.ruling import broken_by_text, unlabelled_under, warn_of_broken
from structeg.text import mistakes
from structeg.text.metrics import Confusion, Scores
from structeg.text.rules import Rules


class Evaluation:
    def __init__(self, model: Model, sentences: Sequence[Sentence], strict: bool, rules: Rules) -> None:
        if not sentences:
            raise InputError("no sentence is within max_length")
        self.model = model
        self.sentences = sentences
        self.strict = strict
        ruled = unlabelled_under(rules, sentences, model.reads_documents) if rules else None
        self.predictions = model.predict([sentence.inputs for sentence in sentences], ruled)
        self.scores: Scores = {"sentences": len(sentences)} | model.score(sentences, self.predictions, strict)
        if unknown := sum(map(model.count_unknown, sentences)):
            self.scores["unknown_tokens"] = unknown
        if ruled:
            broken = broken_by_text(ruled, (model.as_prediction(one).spans for one in self.predictions))
            warn_of_broken((text.place, names) for text, names in broken.items())
            self.scores["broken_texts"] = sum(map(bool, broken.values()))

    def result(self, errors: bool, confusion: bool) -> Scores:
        result = dict(self.scores)
        if confusion:
            result["confusion"] = mistakes.confusion(self._compared)
            if self._matrix is not None:
                result["confusion_matrix"] = self._matrix
        if errors:
            result["errors"] = mistakes.listed(self._compared)
        return result

    def write_page(self, path: PathLike, source: str) -> None:
        """Write the scores and the mistakes as a page of HTML. A signal's plain labels get only their matrix."""
        compared = None if self.model.kind == "signal" and self._matrix else self._compared
        page = pages.mistakes_page(f"Errors on {source}", self.scores, compared, self._matrix, self.model.units)
        files.write(Path(path), page, pages.PAGES)

    @cached_property
    def _matrix(self) -> Confusion | None:
        return self.model.confusion_matrix(self.sentences, self.predictions)

    @cached_property
    def _compared(self) -> list[mistakes.ComparedSentence]:
        return [self.model.compare(*pair, self.strict) for pair in zip(self.sentences, self.predictions)]
