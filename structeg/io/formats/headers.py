"""What the first row of a column file may say."""

import re
from collections.abc import Sequence

from structeg.errors import InputError
from structeg.io.formats.base import Layout

TOKEN_HEADS = {"token", "tokens", "word", "words", "form", "text"}
SENTENCE_HEAD = re.compile(r"sent(ence)?[ _.-]*(#|id|idx|index|no|nr|num|number)?")
SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " "}
_LABEL_HEADS = {"label", "labels", "tag", "tags", "ner", "ner_tag", "ner_tags"}
_SYNTAX_HEADS = {"chunk", "pos", "upos"}  # These are the label only where no other column is.


def is_header(cells: Sequence[str], layout: Layout) -> bool:
    """It names a token and a label, or a column that an option or the training file has named."""
    names = {cell.lower() for cell in cells}
    if names & TOKEN_HEADS and names & (_LABEL_HEADS | _SYNTAX_HEADS):
        return True
    given = [layout.token_column, layout.label_column, layout.sentence_column, *layout.input_columns]
    wanted = {column.lower() for column in given if isinstance(column, str)}
    return bool(names & wanted) and (not layout.header or set(cells) <= set(layout.header) or len(names & wanted) > 1)


def usual_token(header: Sequence[str]) -> int | None:
    return next((number for number, name in enumerate(header, 1) if name.lower() in TOKEN_HEADS), None)


def usual_sentence(header: Sequence[str]) -> int | None:
    return next((number for number, name in enumerate(header, 1) if SENTENCE_HEAD.fullmatch(name.lower())), None)


def usual_label(header: Sequence[str], prefix: str) -> int:
    """The last column, unless the header names another and not that one."""
    for heads in (_LABEL_HEADS, _SYNTAX_HEADS):
        found = [number for number, name in enumerate(header, 1) if name.lower() in heads]
        if len(found) > 1 and found[-1] != len(header):
            names = " or ".join(header[number - 1] for number in found)
            raise InputError(f"the label could be {names}; choose one with {prefix}label_column")
        if found:
            return found[-1]
    return -1
