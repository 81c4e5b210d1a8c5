"""A layout says where a file keeps its tokens and its labels, and how they are written."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace

from structeg.errors import InputError, option
from structeg.limits import MOST_LABELS
from structeg.text.tokens import Cutting, always_cutting, never_cutting

UNKNOWN = "?"
# Texts are cut around the training spans, at every sentence, at every line break too, or nowhere.
CUTS = "auto", "sentences", "lines", "never"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]*")
_SPACED_TYPE = re.compile(r"^([BIESLUM][-_])\s+")
_LEARNED = ("width", "counting", "controls", "cutting", "inner_columns", "header", "has_text_labels")
TOKEN_HEADS = {"token", "tokens", "word", "words", "form", "text"}
SENTENCE_HEAD = re.compile(r"sent(ence)?[ _.-]*(#|id|idx|index|no|nr|num|number)?")
_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " "}
FENCE = "```"  # around a table that was pasted from Markdown
_MOST_TITLES = 5
_LABEL_HEADS = {"label", "labels", "tag", "tags", "ner", "ner_tag", "ner_tags"}
_SYNTAX_HEADS = {"chunk", "pos", "upos"}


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
        """List the columns that a model reads beside the tokens."""
        return [
            *self.feature_columns,
            *(column for column in self.numeric_columns if column not in self.feature_columns),
        ]


LAYOUT_OPTIONS = tuple(entry.name for entry in fields(Layout) if entry.name not in _LEARNED)  # those that users give


def in_format(layout: Layout, name: str | None) -> Layout:
    """Return what of a layout holds in another format."""
    if {name, layout.format} <= {"table", "npz"}:
        return replace(layout, format=name)
    kept = "unknown_label", "label_names", "scheme", "cutting", "cut", "counting", "allow_nan", "has_text_labels"
    return Layout(name, **{setting: getattr(layout, setting) for setting in kept})


def with_cutting(layout: Layout, cutting: Cutting) -> Layout:
    """Return the layout with this cutting, as far as its option `cut` allows."""
    if layout.cut not in CUTS:
        raise InputError(f"cut must be one of {', '.join(CUTS)}, got {layout.cut!r}")
    if layout.cut == "never":
        cutting = never_cutting(cutting)
    elif layout.cut == "sentences":
        cutting = always_cutting(cutting)
    elif layout.cut == "lines":
        cutting = replace(cutting, ends_at_lines=True, joins_wrapped=False)
    return replace(layout, cutting=cutting)


@functools.lru_cache(4 * MOST_LABELS)
def tidy_label(label: str) -> str:
    """Strip the white space around a label and its type, so that such a slip makes no new label."""
    return _SPACED_TYPE.sub(r"\1", label.strip()) or label


def are_numbered(labels: Iterable[str], layout: Layout) -> bool:
    """Tell whether the labels go back to the user as whole numbers, which they do unless they came as strings."""
    return not layout.has_text_labels and all(map(_WHOLE_NUMBER.fullmatch, labels))


def place_among(names: Sequence[str], column: int | str) -> int:
    """Return the index, from 0, of a column that is given by its name or by its number."""
    if isinstance(column, int) and 0 < abs(column) <= len(names):
        return column - 1 if column > 0 else len(names) + column
    for spelled in (list(names), [name.lower() for name in names]):
        if (wanted := column if column in names else str(column).lower()) in spelled:
            return spelled.index(str(wanted))
    raise InputError(f"there is no column {column!r}, only {', '.join(names)[:300]}")


def named_separator(layout: Layout) -> str | None:
    """Return the character that the option `separator` stands for."""
    separator = _SEPARATORS.get(layout.separator or "", layout.separator)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise InputError(f"{option('data.separator')} must be tab, space or one character, got {layout.separator!r}")
    return separator


def is_header(cells: Sequence[str], layout: Layout) -> bool:
    """Tell whether these cells name a token and a label, or a column that an option or the training file named."""
    names = {cell.lower() for cell in cells}
    if names & TOKEN_HEADS and names & (_LABEL_HEADS | _SYNTAX_HEADS):
        return True
    given = [layout.token_column, layout.label_column, layout.sentence_column, *layout.input_columns]
    wanted = {column.lower() for column in given if isinstance(column, str)}
    return bool(names & wanted) and (not layout.header or set(cells) <= set(layout.header) or len(names & wanted) > 1)


def find_header(head: Sequence[str], separator: str | None) -> tuple[list[str], str] | None:
    """Look for a header among a file's first lines. Return the titles above it and its separator, or None."""
    for n, line in enumerate(head[:_MOST_TITLES]):
        for candidate in [separator] if separator else "\t,;":
            cells = line.split(candidate)
            titles = [title.rstrip(" \t") for title in head[:n] if title[0] != "#"]
            are_titles = all(title.rstrip(candidate).count(candidate) + 1 != len(cells) for title in titles)
            if are_titles and is_header([cell.strip(' "') for cell in cells], Layout()):
                return titles, candidate
    return None


def usual_token(header: Sequence[str]) -> int | None:
    return next((number for number, name in enumerate(header, 1) if name.lower() in TOKEN_HEADS), None)


def usual_sentence(header: Sequence[str]) -> int | None:
    return next((number for number, name in enumerate(header, 1) if SENTENCE_HEAD.fullmatch(name.lower())), None)


def usual_label(header: Sequence[str]) -> int:
    """Return the number of the labels' column: the last, unless the header names another and not that one."""
    found = [number for number, name in enumerate(header, 1) if name.lower() in _LABEL_HEADS]
    if len(found) > 1 and found[-1] != len(header):
        names = " or ".join(header[number - 1] for number in found)
        raise InputError(f"the label could be {names}; choose one with {option('data.label_column')}")
    return found[-1] if found and header[-1].lower() not in _SYNTAX_HEADS else -1


def named_label(header: Sequence[str]) -> int | None:
    """Return the number of the last column that is named like labels."""
    return max((number for number, name in enumerate(header, 1) if name.lower() in _LABEL_HEADS), default=None)
