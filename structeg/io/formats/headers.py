"""What the first row of a column file may say."""

import re
from collections.abc import Sequence

from structeg.errors import InputError
from structeg.io.formats.base import Layout

TOKEN_HEADS = {"token", "tokens", "word", "words", "form", "text"}
SENTENCE_HEAD = re.compile(r"sent(ence)?[ _.-]*(#|id|idx|index|no|nr|num|number)?")
_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " "}
FENCE = "```"  # around a table that was pasted from Markdown
_MOST_TITLES = 5
_LABEL_HEADS = {"label", "labels", "tag", "tags", "ner", "ner_tag", "ner_tags"}
_SYNTAX_HEADS = {"chunk", "pos", "upos"}


def named_separator(layout: Layout, prefix: str) -> str | None:
    """Return the character that the option `separator` stands for."""
    separator = _SEPARATORS.get(layout.separator or "", layout.separator)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise InputError(f"{prefix}separator must be tab, space or one character, got {layout.separator!r}")
    return separator


def is_header(cells: Sequence[str], layout: Layout) -> bool:
    """It names a token and a label, or a column that an option or the training file has named."""
    names = {cell.lower() for cell in cells}
    if names & TOKEN_HEADS and names & (_LABEL_HEADS | _SYNTAX_HEADS):
        return True
    given = [layout.token_column, layout.label_column, layout.sentence_column, *layout.input_columns]
    wanted = {column.lower() for column in given if isinstance(column, str)}
    return bool(names & wanted) and (not layout.header or set(cells) <= set(layout.header) or len(names & wanted) > 1)


def find_header(head: Sequence[str], separator: str | None) -> tuple[list[str], str] | None:
    """If one of a file's first lines names a token and a label: the titles above it, and its separator."""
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


def usual_label(header: Sequence[str], prefix: str) -> int:
    """The last column, unless the header names another and not that one."""
    found = [number for number, name in enumerate(header, 1) if name.lower() in _LABEL_HEADS]
    if len(found) > 1 and found[-1] != len(header):
        names = " or ".join(header[number - 1] for number in found)
        raise InputError(f"the label could be {names}; choose one with {prefix}label_column")
    return found[-1] if found and header[-1].lower() not in _SYNTAX_HEADS else -1


def named_label(header: Sequence[str]) -> int | None:
    """Return the number of the last column that is named like labels."""
    return max((number for number, name in enumerate(header, 1) if name.lower() in _LABEL_HEADS), default=None)
