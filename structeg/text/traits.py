"""What the kernels that cut sentences and find mentions need to know of a word."""

from collections.abc import Callable
from itertools import chain

import numpy as np
import regex

from structeg.arrays import Array
from structeg.text.numbering import Encoded, Memo

LENGTH, FLAGS, LOWER = range(3)  # the columns of a word's row. The last is a hash of the word in lower case.

CAPITALISED = 1 << 0
TITLE = 1 << 1
UPPER = 1 << 2
NOT_UPPER = 1 << 3  # It has a letter that capitals would change.
IS_LOWER = 1 << 4  # It equals its lower case.
BEGINS_LOWER = 1 << 5
DANGLES = 1 << 6  # A line that ends in a short lower-case word, such as "of", goes on.
ABBREVIATION = 1 << 7  # A full stop after it ends nothing.
TERMINAL = 1 << 8
FULL_STOP = 1 << 9
ENDS_IN_ASCII = 1 << 10
CLOSING = 1 << 11
CONTINUING = 1 << 12
# These mark a stop that is part of a learned abbreviation: together with the word before it, or by itself.
EXCUSED = 1 << 13
EXCUSED_ALONE = 1 << 14

_FUNCTION_WORD = 3  # letters
_OF_MARKS: dict[int, Callable[[str], object]] = {  # The classes are those of UAX #29.
    TERMINAL: regex.compile(r"[\p{SB=STerm}\p{SB=ATerm}]+").fullmatch,
    FULL_STOP: ".".__eq__,
    ENDS_IN_ASCII: lambda word: word[-1:].isascii(),
    CLOSING: regex.compile(r"(?V1)[\p{SB=Close}--[\p{Ps}\p{Pi}]]+").fullmatch,
    CONTINUING: regex.compile(r"[\p{SB=SContinue}\p{SB=STerm}\p{SB=ATerm}]").match,
}
_ABBREVIATION = regex.compile(
    r"\p{Lu}|(\p{L}{1,2}\.)+\p{L}{1,2}|Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|Gen|Gov|Sen|Rep|Lt|Col|Sgt|Rev|Inc|Corp|Co|Ltd|No|vs"
)
_LONGEST_TITLE = 4  # letters of an abbreviation that has no stop inside
_MEMO = Memo(np.zeros((1, 3), np.int64))


def traits_of(words: Encoded) -> Array:
    """Return a row for each word."""
    numbers, rows = _MEMO.look_up(words.strings, _describe)
    return rows.take(numbers[words.numbers], 0)


def _describe(words: list[str]) -> Array:
    return np.fromiter(chain.from_iterable(map(_row, words)), np.int64, 3 * len(words)).reshape(-1, 3)


def _row(word: str) -> tuple[int, int, int]:
    lower = word.lower()
    flags = IS_LOWER if word == lower else 0
    if word[:1].islower():
        flags |= BEGINS_LOWER | NOT_UPPER
    else:
        flags |= CAPITALISED * word[:1].isupper() | TITLE * word.istitle() | UPPER * word.isupper()
        flags |= 0 if (word + "A").isupper() else NOT_UPPER
    if len(word) <= _FUNCTION_WORD and word.islower():
        flags |= DANGLES
    if (len(word) <= _LONGEST_TITLE or "." in word) and _ABBREVIATION.fullmatch(word):
        flags |= ABBREVIATION
    if not word.isalnum():
        flags |= sum(flag for flag, has in _OF_MARKS.items() if has(word))
    return len(word), flags, hash(lower)
