"""What the formats share."""

import ast
import functools
import logging
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import chain
from numbers import Real
from typing import Any, ClassVar

from structeg.errors import InputError
from structeg.io.lines import Lines, Origin
from structeg.limits import LONGEST_SENTENCE, MOST_LABELS
from structeg.text import nesting
from structeg.text.hints import NO_HINTS, Hints, as_types, split_choices
from structeg.text.schemes import tagging_of_names
from structeg.text.sentences import always_cutting, never_cutting, stops_inside, without_cuts
from structeg.text.splitting import Written
from structeg.text.tags import IOB2, OUTSIDE, Span
from structeg.text.tokens import Cutting

UNKNOWN = "?"
CUTS = "auto", "sentences", "never"  # where texts are cut: around the training spans, at every sentence, or nowhere

NUMERIC_SHARE = 0.9  # of the tokens. If more of them are numbers, they train as words only on request.
NOTE = re.compile(r"# *[\w.: -]+=|# +(sent_id|newdoc|newpar)\b")  # as in "# sent_id = 3"
NEW_DOCUMENT = re.compile(r"-DOCSTART-|# *newdoc\b|#begin document")
_SETTING = re.compile(r"# *(weight|types) *= *(.*)")
_CHOICE = re.compile(r"""^[\[{]["'].+[\]}]$""", re.MULTILINE)
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]*")
_SPACED_TYPE = re.compile(r"^([BIESLUM][-_])\s+")


@dataclass(frozen=True)
class Layout:
    """Where a file keeps what. Columns count from 1, or from the end if negative; in JSON Lines they are keys."""

    format: str | None = None
    token_column: int | str | None = None
    label_column: int | str | None = None
    feature_columns: Sequence[int | str] = ()
    separator: str | None = None
    unknown_label: str = UNKNOWN
    label_names: Sequence[str] = ()
    width: int | None = None  # the number of columns in the training file
    numeric_columns: Sequence[int | str] = ()  # Those that are not among the feature columns come after them.
    scheme: str | None = None  # as the user named it
    sentence_column: int | str | None = None
    offsets: str | None = None  # a name from `text.offsets`
    counting: str | None = None  # the same, for how the training data's spans showed that they count
    controls: Sequence[str] = ()  # Label Studio's `from_name` and `to_name`, or WebAnno's layer and feature
    cutting: Cutting = field(default_factory=Cutting)  # how to cut raw text as the training data was cut
    inner_columns: Sequence[int | str] = ()  # the rest of a list of label columns, one for each depth of nesting
    header: Sequence[str] = ()  # the training file's, which places named columns in a file that has none
    allow_nan: bool = False
    cut: str = "auto"  # one of `CUTS`
    has_text_labels: bool = False  # whether labels such as "1" were given as strings, and so come back as strings

    @property
    def input_columns(self) -> list[int | str]:
        """Beside the tokens."""
        return [
            *self.feature_columns,
            *(column for column in self.numeric_columns if column not in self.feature_columns),
        ]


_LEARNED = ("width", "counting", "controls", "cutting", "inner_columns", "header", "has_text_labels")
LAYOUT_OPTIONS = tuple(option.name for option in fields(Layout) if option.name not in _LEARNED)  # those that users give

# These two differ by the kind of model.
Inputs = Any  # columns of strings, tokens first; or a dict of attributes for each token; or an array [T,D]
Labels = Any  # a tag for each token, which is None where unknown; or a tree; or an arc for each word


@dataclass(slots=True)
class Sentence:
    inputs: Inputs
    labels: Labels  # None if they were not asked for
    line: int  # or the example's number
    length: int
    source: Any = None  # what the format needs to write the sentence back
    origin: Origin | None = None  # of a labelled sentence, for messages
    opens_document: bool = False
    closes_document: bool = False  # where that is known before the next one opens
    stands_alone: bool = False  # whether it is in no document, whatever came before it
    weight: float = 1.0  # of its loss
    untagged: Sequence[Span] = ()  # gold spans that tags cannot hold, as they overlap another or cut a token
    hints: Hints = NO_HINTS
    written: Written | None = None  # for a parser to learn how text is split

    @property
    def is_incomplete(self) -> bool:
        """Of a sentence with tags."""
        return None in self.labels or self.hints.types is not None

    @property
    def is_unlabelled(self) -> bool:
        """Whether its labels say nothing."""
        if not isinstance(self.labels, list) or self.hints.choices or self.hints.rejected or self.untagged:
            return False
        nothing = (None, OUTSIDE) if self.hints.types == () else (None,)
        return all(label in nothing or label == (None, None, "_") for label in self.labels)

    @property
    def place(self) -> str:
        assert self.origin is not None
        return self.origin.place(self.line)

    def error(self, message: str) -> InputError:
        return InputError(f"{self.place}: {message}")


class Format(ABC):
    """Reads one file, and writes its sentences back with predictions."""

    has_attributes = False
    has_vectors = False
    has_columns: ClassVar[bool] = True  # whether a token can come with feature columns
    takes_notes: ClassVar[bool] = False  # whether `write` has a place for a note on each token
    has_depths: ClassVar[bool] = False  # whether it reads `inner_columns`
    makes_tags: ClassVar[bool] = False  # whether it holds spans, which it gives as IOB2
    output_suffix = ""  # if `write` gives another format

    def __init__(self, lines: Lines, layout: Layout) -> None:
        self.lines = lines
        self.layout = layout
        self._has_left_out = False
        if layout.inner_columns and not self.has_depths:
            raise InputError(f"the format {layout.format} has one label_column, and no list of them")

    @abstractmethod
    def read(self, labelled: bool) -> Iterator[Sentence]:
        """Every line belongs to a sentence, so some may have no tokens."""

    @abstractmethod
    def write(self, sentence: Sentence, labels: Labels, notes: Sequence[str] | None = None) -> str: ...

    def write_nested(self, sentence: Sentence, spans: Sequence[Span], depth: int) -> str:
        """`depth` is the number of columns, for a format that needs the same in every sentence."""
        raise InputError(f"the format {self.layout.format} has no place for nested entities; add --json")

    def ending(self) -> str:
        """What is written after the last sentence."""
        return ""

    @classmethod
    def has_signature(cls, lines: Lines, layout: Layout) -> bool:
        """Whether the file's beginning shows that it is in this format, whatever its name."""
        return False

    @classmethod
    def takes(cls, item: object, layout: Layout) -> bool:
        """The same for a JSON file's first item."""
        return False

    @classmethod
    def resembles(cls, head: Sequence[str], layout: Layout, labels: Sequence[str]) -> bool:
        """Whether a file to label, which begins with these lines, is in this format and not plain text.

        `layout` and `labels` are the model's. A format with a signature is known by that alone.
        """
        return False

    def read_all(self) -> list[Sentence]:
        """The labelled sentences. Only a file of spans may have none, as its text may be empty or left out."""
        sentences = [sentence for sentence in self.read(labelled=True) if sentence.length]
        if not sentences and not self.makes_tags:
            self.lines.notices.log()  # They say why, if its rows were left out.
            raise InputError(f"{self.lines.name}: the file has no sentences")
        for sentence in sentences:
            sentence.origin = self.lines
            sentence.closes_document = sentence is sentences[-1]
        return sentences

    def learned_layout(self, sentences: Sequence[Sentence]) -> Layout:
        """The layout to keep with a model that is trained on these sentences. Raises if it is plainly wrong."""
        return self.layout

    @classmethod
    def with_habits(cls, layout: Layout, sentences: list[Sentence]) -> tuple[Layout, list[Sentence]]:
        """Learn from all the training sentences how to cut raw text. The sentences come back cut in that way."""
        if cls.has_attributes or cls.has_vectors:
            return layout, sentences
        cutting = Cutting.learn(sentence.inputs[0] for sentence in sentences)
        if layout.cut == "auto" and isinstance(sentences[0].labels, list):
            cutting = without_cuts(cutting, *_stops_in_entities(sentences))
        return with_cutting(layout, cutting), sentences

    def _columns_of(self, sentence: Sentence, spans: Sequence[Span], depth: int) -> list[list[str]]:
        """Exactly so many."""
        columns = depth_tags(spans, sentence.length, depth)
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
        """A cell may hold a list or a dict, as JSON or Python writes it. Comments may give the weight and the types."""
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


def in_format(layout: Layout, name: str | None) -> Layout:
    """Return what of a layout holds in another format."""
    if {name, layout.format} <= {"table", "npz"}:
        return replace(layout, format=name)
    kept = "unknown_label", "label_names", "scheme", "cutting", "cut", "counting", "allow_nan", "has_text_labels"
    return Layout(name, **{option: getattr(layout, option) for option in kept})


def with_cutting(layout: Layout, cutting: Cutting) -> Layout:
    """Return the layout with this cutting, as far as its option `cut` allows."""
    if layout.cut not in CUTS:
        raise InputError(f"cut must be one of {', '.join(CUTS)}, got {layout.cut!r}")
    if layout.cut == "never":
        cutting = never_cutting(cutting)
    elif layout.cut == "sentences":
        cutting = always_cutting(cutting)
    return replace(layout, cutting=cutting)


def _stops_in_entities(sentences: Sequence[Sentence]) -> tuple[Counter[str], int]:
    """Count the stops that lie inside an entity, by the word that they follow, and count all entities."""
    labels = set(chain.from_iterable(sentence.labels for sentence in sentences))
    tagging = tagging_of_names(label for label in labels if isinstance(label, str))
    stops: Counter[str] = Counter()
    if tagging.scheme is None:
        return stops, 0
    for sentence in sentences:
        for place, stop in stops_inside(sentence.inputs[0]):
            before, after = sentence.labels[place - 1 : place + 1]
            if before and after and tagging.joins(before, after):
                stops[stop] += 1
    if not stops:
        return stops, 0
    return stops, sum(len(tagging.spans([tag or OUTSIDE for tag in sentence.labels])) for sentence in sentences)


def _literal(cell: str, always: bool = False) -> object:
    try:
        return ast.literal_eval(cell) if always or _CHOICE.match(cell) else cell
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(f"{cell!r:.60} is no {'number' if always else 'list or dict of tags'}") from None


def as_weight(weight: object) -> float:
    if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 <= weight < 1e100:  # type: ignore[operator]
        raise InputError(f"weight must be a finite number of at least 0, got {weight!r:.40}")
    return float(weight)


@functools.lru_cache(4 * MOST_LABELS)
def tidy_label(label: str) -> str:
    """White space around a label or its type is a slip, and makes no new label."""
    return _SPACED_TYPE.sub(r"\1", label.strip()) or label


def are_numbered(labels: Iterable[str], layout: Layout) -> bool:
    """Tell whether the labels go back to the user as whole numbers, which they do unless they came as strings."""
    return not layout.has_text_labels and all(map(_WHOLE_NUMBER.fullmatch, labels))


def place_among(names: Sequence[str], column: int | str) -> int:
    """From 0, of a column that is given by its name or by its number."""
    if isinstance(column, int) and 0 < abs(column) <= len(names):
        return column - 1 if column > 0 else len(names) + column
    for spelled in (list(names), [name.lower() for name in names]):
        if (wanted := column if column in names else str(column).lower()) in spelled:
            return spelled.index(str(wanted))
    raise InputError(f"there is no column {column!r}, only {', '.join(names)[:300]}")


def set_spans(sentence: Sentence, spans: Sequence[Span], is_open: bool) -> None:
    """As IOB2, and the spans that tags cannot hold. If it `is_open`, all else is unknown."""
    outer, *deeper = nesting.layers(dict.fromkeys(spans)) or [[]]
    tags = IOB2.of_spans(outer, sentence.length)
    sentence.labels = [None if is_open and tag == OUTSIDE else tag for tag in tags]
    sentence.untagged = [span for layer in deeper for span in layer]
    sentence.hints = Hints(exact=True) if is_open else NO_HINTS


def depth_tags(spans: Sequence[Span], length: int, least: int) -> list[list[str]]:
    """IOB2 tags for each depth of nesting, the outermost first."""
    layers = nesting.layers(spans)
    return [IOB2.of_spans(layer, length) for layer in layers + [[]] * (least - len(layers))]


def inner_spans(outer: Sequence[str | None], columns: Sequence[Sequence[str | None]]) -> list[Span]:
    """Those that the `inner_columns` add to the label column's."""
    spans: list[Span] = []
    for column in columns:
        tags = [OUTSIDE if cell in ("_", "-") else tidy_label(cell or UNKNOWN) for cell in column]
        if wrong := [tag for tag in tags if not IOB2.role(tag)[0]]:
            raise InputError(f"each further label_column must hold O and tags such as B-PER, got {wrong[0]!r:.40}")
        spans += IOB2.spans(tags)
    given = IOB2.spans([tag or OUTSIDE for tag in outer]) if spans else []
    return [span for span in dict.fromkeys(spans) if span not in given]


def unread_tags(column: str, prefix: str) -> str:
    """Word the notice for a column that holds tags and does not train the model."""
    return f"{column} holds tags too, and is not read; {prefix}label_column takes it alone, or in a list of depths"


def check_length(origin: Origin, length: int) -> None:
    if length > LONGEST_SENTENCE:
        raise origin.error(f"the sentence has over {LONGEST_SENTENCE:,} tokens, which is the limit")
