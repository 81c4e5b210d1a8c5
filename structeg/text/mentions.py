"""What the other sentences of a document say about a capitalised word.

`case` is how they write it: l in lower case, and T or U in title or upper case past their first word. The other columns
describe its use in the longest run of capitalised words that it has there. Headlines in capitals count for neither.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import helper, inline, kernel
from structeg.text.numbering import Encoded
from structeg.text.traits import CAPITALISED, FLAGS, IS_LOWER, LOWER, NOT_UPPER, TITLE, UPPER

NAMES = "case", "previous", "next", "before_run", "after_run", "place", "first", "last"
_CASES = ["".join(letters) for letters in product(("", "T"), ("", "U"), ("", "l"))]
_PLACES = [f"{before}{after}" for before in range(3) for after in range(3)]  # words of the run on either side, up to 2
CODES = [None, *_CASES, *_PLACES]  # A sentence's edge is the empty string, as is the first case.
_EDGE = 1
_FIRST_PLACE = 1 + len(_CASES)
_FIRST_WORD = len(CODES)
# What a document's table holds for each word in lower case:
_KEY = 0
_CASE = 1  # for l, U and T, the one sentence that has it, or `_SEVERAL`
_BEST = 4  # the token and the sentence of its first use in a longest run, and that run's beginning and end
_RIVAL = 8  # the same among the other sentences
_WIDTH = 12
_NONE = -1
_SEVERAL = -2


class Documents(NamedTuple):
    """The words of some documents, one after the other."""

    words: Encoded
    traits: Array
    starts: Array  # of the sentences, and then the number of words
    firsts: Array  # each document's first sentence, and then the number of sentences


def mentions_in(documents: Documents) -> Array:
    """Return each word's values of `NAMES`, as places in a list of the `CODES` and then the words' strings."""
    words, rows, starts, firsts = documents
    found = np.zeros((len(rows), len(NAMES)), np.int32)
    _describe(words.numbers, rows, starts, firsts, found)
    return found


@kernel
def _describe(numbers: Array, rows: Array, starts: Array, firsts: Array, found: Array) -> None:
    for document in range(len(firsts) - 1):
        sentences = starts[firsts[document] : firsts[document + 1] + 1]
        capitalised = 0
        for t in range(sentences[0], sentences[-1]):
            capitalised += rows[t, FLAGS] & CAPITALISED
        size = 1
        while size <= 2 * capitalised:
            size *= 2
        _describe_document(numbers, rows, sentences, np.empty((size, _WIDTH), np.int64), found)


@helper
def _describe_document(numbers: Array, rows: Array, starts: Array, table: Array, found: Array) -> None:
    for slot in range(len(table)):
        for column in range(_WIDTH):
            table[slot, column] = _NONE
    for t in range(starts[0], starts[-1]):
        if rows[t, FLAGS] & CAPITALISED:
            table[_slot(table, rows[t, LOWER]), _KEY] = rows[t, LOWER]
    for sentence in range(len(starts) - 1):
        _note_uses(rows, sentence, starts[sentence], starts[sentence + 1], table)
    for sentence in range(len(starts) - 1):
        for t in range(starts[sentence], starts[sentence + 1]):
            if rows[t, FLAGS] & CAPITALISED:
                _write(table[_slot(table, rows[t, LOWER])], sentence, numbers, starts, found[t])


@inline
def _slot(table: Array, key: int) -> int:
    """Find a word's row, or the empty one where it would go. No hash is −1."""
    slot = key & (len(table) - 1)
    while table[slot, _KEY] != key and table[slot, _KEY] != _NONE:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@helper
def _note_uses(rows: Array, sentence: int, begin: int, end: int, table: Array) -> None:
    letters = 0
    for t in range(begin, end):
        letters |= rows[t, FLAGS]
    is_headline = letters & (UPPER | NOT_UPPER) == UPPER
    run_begin = run_end = begin
    for t in range(begin, end):
        flags = rows[t, FLAGS]
        entry = table[_slot(table, rows[t, LOWER])]
        if flags & IS_LOWER and entry[_KEY] != _NONE:
            _note_case(entry, 0, sentence)
        if is_headline or not flags & CAPITALISED:
            continue
        if t > begin:
            _note_case(entry, 2 if flags & TITLE else 1, sentence)
        if t >= run_end:
            run_begin = run_end = t
            while run_end < end and rows[run_end, FLAGS] & CAPITALISED:
                run_end += 1
        _note_run(entry, t, sentence, run_begin, run_end)


@inline
def _note_case(entry: Array, case: int, sentence: int) -> None:
    earlier = entry[_CASE + case]
    entry[_CASE + case] = sentence if earlier in (_NONE, sentence) else _SEVERAL


@inline
def _note_run(entry: Array, t: int, sentence: int, begin: int, end: int) -> None:
    is_elsewhere = entry[_BEST + 1] != sentence
    if end - begin > entry[_BEST + 3] - entry[_BEST + 2]:
        use = _BEST
        if is_elsewhere:
            for n in range(4):
                entry[_RIVAL + n] = entry[_BEST + n]
    elif is_elsewhere and end - begin > entry[_RIVAL + 3] - entry[_RIVAL + 2]:
        use = _RIVAL
    else:
        return
    entry[use] = t
    entry[use + 1] = sentence
    entry[use + 2] = begin
    entry[use + 3] = end


@helper
def _write(entry: Array, sentence: int, numbers: Array, starts: Array, out: Array) -> None:
    out[0] = _EDGE
    for case in range(3):
        if entry[_CASE + case] != _NONE and entry[_CASE + case] != sentence:
            out[0] += 1 << case
    use = _RIVAL if entry[_BEST + 1] == sentence else _BEST
    t, source, begin, end = entry[use], entry[use + 1], entry[use + 2], entry[use + 3]
    if t == _NONE:
        return
    for column, place in enumerate((t - 1, t + 1, begin - 1, end)):
        out[1 + column] = _FIRST_WORD + numbers[place] if starts[source] <= place < starts[source + 1] else _EDGE
    out[5] = _FIRST_PLACE + 3 * min(t - begin, 2) + min(end - 1 - t, 2)
    out[6] = _FIRST_WORD + numbers[begin]
    out[7] = _FIRST_WORD + numbers[end - 1]
