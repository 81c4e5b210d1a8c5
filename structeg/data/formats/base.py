"""What the formats share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from structeg.data.text import Lines
from structeg.errors import InputError
from structeg.limits import LONGEST_SENTENCE

NOTE = re.compile(r"# *[\w.: -]+=|# +(sent_id|newdoc|newpar)\b")  # as in "# sent_id = 3"


@dataclass(frozen=True)
class Layout:
    """Where a file keeps what. Columns count from 1, or from the end if negative; in JSON Lines they are keys."""

    format: str | None = None
    token_column: int | str | None = None
    label_column: int | str | None = None
    feature_columns: Sequence[int | str] = ()
    separator: str | None = None
    unknown_label: str = "?"
    label_names: Sequence[str] = ()
    width: int | None = None  # the number of columns in the training file


@dataclass(slots=True)
class Sentence:
    inputs: Any  # columns of strings, tokens first; or, in a format of attributes, a dict for each token
    labels: Any  # a string for each token, or None where it is unknown; None if labels were not asked for
    line: int
    length: int
    source: Any = None  # what the format needs to write the sentence back


class Format(ABC):
    """Reads one file, and writes its sentences back with predictions."""

    has_attributes: ClassVar[bool] = False
    takes_notes: ClassVar[bool] = False  # whether `write` has a place for a note on each token

    def __init__(self, lines: Lines, layout: Layout) -> None:
        self.lines, self.layout = lines, layout

    @abstractmethod
    def read(self, labelled: bool) -> Iterator[Sentence]:
        """Every line belongs to a sentence, so some may have no tokens."""

    @abstractmethod
    def write(self, sentence: Sentence, labels: Sequence[str], notes: Sequence[str] | None = None) -> str: ...

    @classmethod
    def resembles(cls, head: Sequence[str], layout: Layout, labels: Sequence[str]) -> bool:
        """Whether a file to label, which begins with these lines, is in this format and not plain text.

        `layout` and `labels` are the model's.
        """
        return True

    def read_all(self) -> list[Sentence]:
        """The labelled sentences, of which there must be some."""
        sentences = [sentence for sentence in self.read(labelled=True) if sentence.length]
        if not sentences:
            raise InputError(f"{self.lines.name}: the file has no sentences")
        return sentences

    def learned_layout(self, sentences: Sequence[Sentence]) -> Layout:
        """The layout to keep with a model that is trained on these sentences. Raises if it is plainly wrong."""
        return self.layout

    def _known(self, labels: list[str]) -> Sequence[str | None]:
        unknown = self.layout.unknown_label
        return [None if label == unknown else label for label in labels] if unknown in labels else labels

    def _check_length(self, length: int) -> None:
        if length > LONGEST_SENTENCE:
            raise self.lines.error(f"the sentence has over {LONGEST_SENTENCE:,} tokens, which is the limit")
