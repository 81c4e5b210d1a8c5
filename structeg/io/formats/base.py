"""What the formats share."""

import ast
import logging
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar, NamedTuple

from structeg.errors import InputError, option
from structeg.io.formats.json_items import entity_record
from structeg.io.layout import UNKNOWN, Layout, place_among, tidy_label, with_cutting
from structeg.io.lines import Lines, Origin
from structeg.io.sentences import Prediction, Purpose, Sentence
from structeg.io.state import Json
from structeg.limits import LONGEST_SENTENCE
from structeg.text import nesting
from structeg.text.hints import NO_HINTS, Hints, as_types, split_choices
from structeg.text.sentences import Cause, stops_among, without_cuts
from structeg.text.tags import IOB2, OUTSIDE, Span, tagging_of_names
from structeg.text.tokens import Cutting

NUMERIC_SHARE = 0.9  # of the tokens. If more of them are numbers, they train as words only on request.
NOTE = re.compile(r"# *[\w.: -]+=|# +(sent_id|newdoc|newpar)\b")  # as in "# sent_id = 3"
NEW_DOCUMENT = re.compile(r"-DOCSTART-|# *newdoc\b|#begin document")
_SETTING = re.compile(r"# *(weight|types) *= *(.*)")
_CHOICE = re.compile(r"""^[\[{]["'].+[\]}]$""", re.MULTILINE)


class Block(NamedTuple):
    """The `source` of a sentence that is a run of lines."""

    lines: list[str]
    rows: dict[int, list[str]]  # the tokens' cells, by their place among the lines
    is_closed: bool  # whether a blank line follows

    def with_lines(self, changed: Mapping[int, str]) -> str:
        """Return its text, with other lines at these places."""
        text = "".join(changed.get(n, line) + "\n" for n, line in enumerate(self.lines))
        return text + "\n" if self.is_closed else text


class Format(ABC):
    """Reads one file, and writes its sentences back with predictions."""

    has_attributes = False
    has_vectors = False
    has_columns: ClassVar[bool] = True  # whether a token can come with feature columns
    takes_notes: ClassVar[bool] = False  # whether `write` has a place for a note on each token
    has_depths: ClassVar[bool] = False  # whether it reads `inner_columns`
    makes_tags: ClassVar[bool] = False  # whether it holds spans, which it gives as IOB2
    answers_each_line: ClassVar[bool] = False  # whether an empty line gets a record in JSON too
    output_suffix = ""  # if `write` gives another format

    def __init__(self, lines: Lines, layout: Layout, purpose: Purpose) -> None:
        self.lines = lines
        self.layout = layout
        self.purpose = purpose
        self.labelled = purpose is not Purpose.LABEL
        self._has_left_out = False
        if layout.inner_columns and not self.has_depths:
            raise InputError(f"the format {layout.format} has one label_column, and no list of them")

    @abstractmethod
    def read(self) -> Iterator[Sentence]:
        """Give the file's sentences. Every line belongs to one, so some may have no tokens."""

    @abstractmethod
    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        """Return the sentence as it was read, with its prediction."""

    def as_json(self, sentence: Sentence, prediction: Prediction) -> Json | None:
        """Return the record that `label --json` writes for the sentence, or None if it writes none."""
        if not (sentence.length or self.answers_each_line):
            return None
        record = self._labelled_record(sentence, prediction)
        record["entities"] = [
            entity_record((start, end, label), text if self.has_words else None, confidence)
            for text, label, start, end, confidence in prediction.entities
        ]
        if prediction.confidences is not None:
            record["confidences"] = prediction.confidences.round(6).tolist()
        if prediction.nbest is not None:
            record["nbest"] = [_runner_up(*pair) for pair in prediction.nbest]
        return record

    @property
    def has_words(self) -> bool:
        return not (self.has_attributes or self.has_vectors)

    def ending(self) -> str:
        """Return the text that is written after the last sentence."""
        return ""

    @classmethod
    def has_signature(cls, lines: Lines, layout: Layout) -> bool:
        """Tell whether the file's beginning shows that it is in this format, whatever its name."""
        return False

    @classmethod
    def takes(cls, item: object, layout: Layout) -> bool:
        """Tell whether a JSON file that begins with this item is in this format."""
        return False

    @classmethod
    def read_row(cls, row: object, origin: Origin, layout: Layout, purpose: Purpose) -> Iterable[Sentence]:
        """Read one item of a format of JSON. Files and examples in memory both come this way."""
        raise NotImplementedError(f"{cls.__name__} is no format of JSON")

    @classmethod
    def resembles(cls, head: Sequence[str], layout: Layout, labels: Sequence[str]) -> bool:
        """Tell whether a file to label, which begins with these lines, is in this format and not plain text.

        `layout` and `labels` are the model's. A format with a signature is known by that alone.
        """
        return False

    def read_all(self) -> list[Sentence]:
        """Read all the labelled sentences. Only a file of spans may have none, as its text may be empty."""
        sentences = [sentence for sentence in self.read() if sentence.length]
        if not sentences and not self.makes_tags:
            self.lines.notices.log()  # They say why, if its rows were left out.
            raise InputError(f"{self.lines.name}: the file has no sentences")
        for sentence in sentences:
            sentence.origin = self.lines
            sentence.closes_document = sentence is sentences[-1]
        return sentences

    def learned_layout(self, sentences: Sequence[Sentence]) -> Layout:
        """Return the layout to keep with a model trained on these sentences, or raise if it is plainly wrong."""
        return self.layout

    @classmethod
    def with_habits(cls, layout: Layout, sentences: list[Sentence]) -> tuple[Layout, list[Sentence]]:
        """Learn from all the training sentences how to cut raw text. The sentences come back cut in that way."""
        if cls.has_attributes or cls.has_vectors:
            return layout, sentences
        cutting = Cutting.learn(sentence.words for sentence in sentences)
        if layout.cut == "auto":
            cutting = without_cuts(cutting, *_stops_in_entities(sentences))
        return with_cutting(layout, cutting), sentences

    def _labelled_record(self, sentence: Sentence, prediction: Prediction) -> Json:
        record = {"tokens": sentence.words} if self.has_words else {}
        return record if prediction.tags is None else record | {"tags": list(prediction.tags)}

    def _flat_tags(self, prediction: Prediction) -> Sequence[str]:
        """Return the tags, for a format that has one for each token."""
        if prediction.tags is None:
            raise InputError(f"the format {self.layout.format} has no place for nested entities; add --json")
        return prediction.tags

    def _tag_columns(self, sentence: Sentence, prediction: Prediction, depth: int) -> Sequence[Sequence[str]]:
        """Return one column of flat tags, or exactly `depth` columns of IOB2 for nested entities."""
        if prediction.tags is not None:
            return [prediction.tags]
        columns = depth_tags(prediction.spans, sentence.length, depth)
        if len(columns) > depth and not self._has_left_out:
            self._has_left_out = True
            message = "%s: an entity lies deeper than the %d columns go, and is left out; --json has them all"
            logging.getLogger("structeg").warning(message, self.lines.place(sentence.line), depth)
        return columns[:depth]

    def _place_among(self, names: Sequence[str], column: int | str) -> int:
        try:
            return place_among(names, column)
        except InputError as error:
            raise InputError(f"{self.lines.name}: {error}") from None

    def _add_labels(self, sentence: Sentence, cells: list[str], comments: Sequence[str] = ()) -> None:
        """Label a sentence from its cells, which may hold lists or dicts. Comments give its weight and types."""
        labels: list[Any] = list(map(tidy_label, cells))
        unknown = self.layout.unknown_label
        given = {found[1]: found[2] for found in map(_SETTING.fullmatch, comments) if found}
        try:
            if _CHOICE.search("\n".join(labels)):
                labels, choices = split_choices(list(map(_literal, labels)), lambda tag: tidy_label(str(tag)))
                sentence.hints = Hints(choices)
            if "types" in given:
                sentence.hints = replace(sentence.hints, types=as_types(given["types"].replace(",", " ").split()))
            if "weight" in given:
                sentence.weight = as_weight(_literal(given["weight"], always=True))
        except InputError as error:
            raise self.lines.error(str(error), sentence.line) from None
        sentence.labels = [None if label == unknown else label for label in labels] if unknown in labels else labels


def _runner_up(prediction: Prediction, probability: float) -> Json:
    if prediction.tags is not None:
        return {"tags": prediction.tags, "probability": probability}
    return {"entities": list(map(entity_record, prediction.spans)), "probability": probability}


def _stops_in_entities(sentences: Sequence[Sentence]) -> tuple[Counter[Cause], int]:
    """Count the stops that lie inside an entity, by the word that they follow, and count all entities."""
    labels = [label for sentence in sentences for label in (*sentence.labels, None)]
    tagging = tagging_of_names(label for label in set(labels) if isinstance(label, str))
    stops: Counter[Cause] = Counter()
    if tagging.scheme is None:
        return stops, 0
    words = [word for sentence in sentences for word in (*sentence.words, "")]  # An empty word ends each sentence.
    for place, stop in stops_among(words):
        before, after = labels[place - 1 : place + 1]
        if words[place - 2] and before and after and tagging.joins(before, after):
            stops[stop] += 1
    if not stops:
        return stops, 0
    return stops, len(tagging.spans([tag or OUTSIDE for tag in labels]))


def _literal(cell: str, always: bool = False) -> object:
    try:
        return ast.literal_eval(cell) if always or _CHOICE.match(cell) else cell
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(f"{cell!r:.60} is no {'number' if always else 'list or dict of tags'}") from None


def as_weight(weight: object) -> float:
    if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 <= weight < 1e100:  # type: ignore[operator]
        raise InputError(f"weight must be a finite number of at least 0, got {weight!r:.40}")
    return float(weight)


def set_spans(sentence: Sentence, spans: Sequence[Span], is_open: bool) -> None:
    """Label a sentence with IOB2 tags, and keep the spans that tags cannot hold. If `is_open`, the rest is unknown."""
    outer, *deeper = nesting.layers(dict.fromkeys(spans)) or [[]]
    tags = IOB2.of_spans(outer, sentence.length)
    sentence.labels = [None if is_open and tag == OUTSIDE else tag for tag in tags]
    sentence.untagged = [span for layer in deeper for span in layer]
    sentence.hints = Hints(exact=True) if is_open else NO_HINTS


def depth_tags(spans: Sequence[Span], length: int, least: int) -> list[list[str]]:
    """Write nested spans as IOB2 tags, with one list for each depth of nesting and the outermost first."""
    layers = nesting.layers(spans)
    return [IOB2.of_spans(layer, length) for layer in layers + [[]] * (least - len(layers))]


def inner_spans(outer: Sequence[str | None], columns: Sequence[Sequence[str | None]]) -> list[Span]:
    """Read the spans that the columns of deeper tags add to the `outer` spans of the label column."""
    spans: list[Span] = []
    for column in columns:
        tags = [OUTSIDE if cell in ("_", "-") else tidy_label(cell or UNKNOWN) for cell in column]
        if wrong := [tag for tag in tags if not IOB2.role(tag)[0]]:
            raise InputError(f"each further label_column must hold O and tags such as B-PER, got {wrong[0]!r:.40}")
        spans += IOB2.spans(tags)
    given = IOB2.spans([tag or OUTSIDE for tag in outer]) if spans else []
    return [span for span in dict.fromkeys(spans) if span not in given]


def unread_tags(column: str) -> str:
    """Word the notice for a column that holds tags and does not train the model."""
    remedy = f"{option('data.label_column')} takes it alone, or in a list of depths"
    return f"{column} holds tags too, and is not read; {remedy}"


def check_length(origin: Origin, length: int) -> None:
    if length > LONGEST_SENTENCE:
        raise origin.error(f"the sentence has over {LONGEST_SENTENCE:,} tokens, which is the limit")
