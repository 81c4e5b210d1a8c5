"""Cuts a string into tokens."""

from itertools import accumulate
from typing import NamedTuple


class Token(NamedTuple):
    text: str
    start: int
    end: int  # one past its last character


def tokenize(text: str) -> list[Token]:
    """The pieces between Unicode's word boundaries (UAX #29), without those that are white space."""
    import regex

    pieces = regex.split(r"(?V1w)\b", text)
    ends = accumulate(map(len, pieces))
    return [Token(piece, end - len(piece), end) for piece, end in zip(pieces, ends) if piece.strip()]


def is_unspaced(text: str) -> bool:
    """Whether it has a letter of a script that is written without spaces."""
    import regex

    return bool(regex.search(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]", text))
