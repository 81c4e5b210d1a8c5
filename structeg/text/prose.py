"""Cuts running text into tokens and sentences, a block at a time and as it arrives.

The classes of characters are those of Unicode's sentence boundaries (UAX #29). Two rules differ, because a boundary
inside a name loses the entity: a full stop after an initial or a title ends nothing, and nor does a wrapped line.
"""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import inline, kernel
from structeg.limits import LONGEST_CONTEXT
from structeg.text import traits
from structeg.text.numbering import Encoded
from structeg.text.tokens import SPACES, Cutting, Token, with_plain_quotes
from structeg.text.traits import FLAGS, LENGTH

BLOCK = 1 << 17  # characters, whose arrays stay in the cache
# Why a sentence begins at a token. A cause from 0 up is the index of the stop that ended the one before.
GOES_ON, TEXT, PARAGRAPH, LINE, TOO_LONG = range(-1, -6, -1)
_WRAPPED = 50, 100  # the least and the most characters of a line that an editor has wrapped
_SPACE, _BREAK, _PARAGRAPH_BREAK = 1, 2, 3
_GAPS = np.zeros(1 << 16, np.uint8)
_GAPS[list(map(ord, SPACES))] = _SPACE
_GAPS[list(map(ord, "\n\r\f\x85\u2028"))] = _BREAK
_GAPS[0x2029] = _PARAGRAPH_BREAK
_CR, _LF = map(ord, "\r\n")
_BETWEEN_WORDS = re.compile(r"\s")
_ONE_TEXT = np.array([0, sys.maxsize])
# The rows of what is known of each token:
_START, _END, _CAUSE, _LINE_START = range(4)
_FIRSTS, _DOCUMENTS, _ROWS = range(4, 7)  # Two more rows have room for those of `Prose`.


class LineOpener(str):
    """A word that follows a line break within its sentence. It equals the plain word."""

    __slots__ = ()


class Attached(str):
    """A word that follows the one before it with no space. It equals the plain word."""

    __slots__ = ()


def spelled_out(words: Sequence[str]) -> tuple[str, list[Token]]:
    """Join words into a text, and give their places in it. There is a space before each, unless its type says more."""
    pieces: list[str] = []
    tokens = []
    end = 0
    for word in words:
        gap = "" if isinstance(word, Attached) or not pieces else "\n" if isinstance(word, LineOpener) else " "
        pieces += gap, word
        end += len(gap) + len(word)
        tokens.append(Token(word, end - len(word), end))
    return "".join(pieces), tokens


class Prose(NamedTuple):
    """Whole sentences. The `text` runs from the end of the one before them, and the tokens' places count from there."""

    text: str
    offset: int  # of that place
    words: Encoded
    traits: Array
    starts: Array  # of the tokens
    ends: Array
    opens_line: Array | None  # within a sentence; None if a line break is no more than a space there
    firsts: Array  # each sentence's first token, and then the number of tokens
    documents: Array  # each document's first sentence, and then the number of sentences
    causes: Array  # for each token, why a sentence begins there, or `GOES_ON`. It extends past the last token.

    def listed(self) -> list[str]:
        words = self.words.decoded()
        touches = (self.starts[1:] == self.ends[:-1]) & (self.causes[1 : len(words)] == GOES_ON)
        for t in touches.nonzero()[0].tolist():
            words[t + 1] = Attached(words[t + 1])
        if self.opens_line is not None:
            for t in self.opens_line.nonzero()[0].tolist():
                words[t] = LineOpener(words[t])
        return words

    def between(self, starts: Array, ends: Array) -> Iterator[str]:
        return map(self.text.__getitem__, map(slice, starts.tolist(), ends.tolist()))

    def cause_of(self, sentence: int) -> str | int:
        """Return why a sentence begins: a constant, or the stop with the word before it."""
        if (stop := int(self.causes[self.firsts[sentence]])) < 0:
            return stop
        strings, numbers = self.words
        return "".join(strings[number] for number in numbers[max(stop - 1, self.firsts[sentence - 1]) : stop + 1])


def in_blocks(text: str) -> Iterator[str]:
    """Divide a text between words."""
    begin = 0
    while space := _BETWEEN_WORDS.search(text, begin + BLOCK):
        yield text[begin : space.start()]
        begin = space.start()
    yield text[begin:]


def cut_prose(blocks: Iterable[str], cutting: Cutting, in_documents: bool, edges: Array = _ONE_TEXT) -> Iterator[Prose]:
    """Cut the text that these blocks add up to. None may end inside a word.

    A sentence, or `in_documents` a document, is held back until the next begins. `edges` has the places at which
    separate texts begin, and then where all end. A long text is several documents.
    """
    text = ""
    written = None  # its tokens
    offset = line_start = 0
    for block in chain(blocks, [None]):
        text += block or ""
        written = _extended(written, cutting.written(block or ""))
        words, rows = _as_read(written, cutting, is_ascii=text.isascii())
        codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
        tokens = np.empty((_ROWS, len(rows) + 2), np.int64)
        rules = cutting.ends_at_stops, cutting.ends_at_lines, cutting.ends_at_paragraphs, cutting.joins_wrapped
        _cut(codes, _GAPS, rows, *rules, cutting.longest, edges, offset, line_start, tokens)
        is_last = block is None or offset + len(text) >= edges[-1]
        sentences, documents = _group(tokens, is_last, in_documents)
        end = int(tokens[_FIRSTS, sentences])
        size = int(tokens[_END, end - 1]) if end else 0
        if end:
            starts, causes = tokens[_START, :end], tokens[_CAUSE]
            opens_line = (
                None if cutting.ends_at_lines else (tokens[_LINE_START, :end] == starts) & (causes[:end] == GOES_ON)
            )
            of_tokens = Encoded(words, written.numbers[:end]), rows[:end], starts, tokens[_END, :end], opens_line
            yield Prose(
                text[:size],
                offset,
                *of_tokens,
                tokens[_FIRSTS, : sentences + 1],
                tokens[_DOCUMENTS, : documents + 1],
                causes,
            )
        if is_last:
            return
        text = text[size:]
        written = Encoded(written.strings, written.numbers[end:])
        offset += size
        line_start = int(tokens[_LINE_START, end]) - size if end else line_start


def _extended(held: Encoded | None, words: Encoded) -> Encoded:
    if held is None:
        return words
    held = Encoded.of(held.decoded())
    return Encoded([*held.strings, *words.strings], np.concatenate([held.numbers, words.numbers + len(held.strings)]))


def _as_read(written: Encoded, cutting: Cutting, is_ascii: bool) -> tuple[Sequence[str], Array]:
    """Return the strings as a model reads them, and each token's traits."""
    strings, numbers = written
    rows = traits.traits_of(written)
    if cutting.plain_quotes and not is_ascii:
        strings = list(map(with_plain_quotes, strings))
    if known := cutting.known_abbreviations:
        (stops,) = (rows[:, FLAGS] & traits.TERMINAL).nonzero()
        for t, before, stop in zip(stops.tolist(), numbers[stops - 1].tolist(), numbers[stops].tolist()):
            if strings[before] + strings[stop] in known:
                rows[t, FLAGS] |= traits.EXCUSED
            if strings[stop] in known:
                rows[t, FLAGS] |= traits.EXCUSED_ALONE
    return strings, rows


@kernel
def _cut(
    codes: Array,
    gaps: Array,
    rows: Array,
    at_stops: bool,
    at_lines: bool,
    at_paragraphs: bool,
    joins_wrapped: bool,
    longest: int,
    edges: Array,
    offset: int,
    line_start: int,
    tokens: Array,
) -> None:
    """Find each token's place in the characters' `codes`, and whether a sentence begins there."""
    end = first = 0
    edge = _first_from(edges, offset)
    stop = -1  # the mark that the sentence has so far ended with
    for t in range(len(rows)):
        start, breaks = _past_gap(codes, gaps, end)
        flags = rows[t, FLAGS]
        opens_text = t == 0
        while edges[edge] - offset <= start:
            opens_text = True
            line_start = edges[edge] - offset
            breaks = _past_gap(codes, gaps, line_start)[1]
            edge += 1
        closes = stop >= 0 and start == end and flags & traits.CLOSING != 0
        if opens_text:
            cause = TEXT
        elif at_paragraphs and breaks > 1:
            cause = PARAGRAPH
        elif breaks and at_lines and not (joins_wrapped and _is_wrapped(rows[t - 1, FLAGS], end - line_start, flags)):
            cause = LINE
        elif stop >= 0 and not closes and (breaks or begins_sentence(rows[stop, FLAGS], start > end, flags)):
            cause = stop
        else:
            cause = TOO_LONG if t - first >= longest else GOES_ON
        if cause != GOES_ON:
            first = t
        if not closes:
            stop = t if at_stops and is_stop(rows[t - 1, FLAGS] if t > first else -1, start > end, flags) else -1
        elif cause != GOES_ON:
            stop = -1
        if breaks:
            line_start = start
        end = start + rows[t, LENGTH]
        tokens[_START, t] = start
        tokens[_END, t] = end
        tokens[_CAUSE, t] = cause
        tokens[_LINE_START, t] = line_start
    tokens[_CAUSE, len(rows)] = TEXT


@inline
def _past_gap(codes: Array, gaps: Array, place: int) -> tuple[int, int]:
    """Return where the next token begins, and the line breaks on the way. A paragraph's mark counts as two."""
    breaks = 0
    while codes[place] < len(gaps) and gaps[codes[place]]:
        if not (codes[place] == _CR and codes[place + 1] == _LF):
            breaks += gaps[codes[place]] - _SPACE
        place += 1
    return place, breaks


@inline
def _is_wrapped(last: int, length: int, following: int) -> bool:
    """Tell whether the sentence seems to go on after a line of this length, given the flags of the words around."""
    return last & traits.DANGLES != 0 or following & traits.BEGINS_LOWER != 0 or _WRAPPED[0] <= length <= _WRAPPED[1]


@inline
def is_stop(before: int, has_gap: bool, mark: int) -> bool:
    """Tell by its flags whether a mark may end a sentence. Those of the word `before` are −1 if there is none."""
    if not mark & traits.TERMINAL or mark & (traits.EXCUSED if before >= 0 else traits.EXCUSED_ALONE):
        return False
    return has_gap or before < 0 or not (mark & traits.FULL_STOP and before & traits.ABBREVIATION)


@inline
def begins_sentence(stop: int, has_gap: bool, word: int) -> bool:
    """Tell by its flags whether a word begins a sentence after this stop. Only scripts without spaces need no gap."""
    return (has_gap or not stop & traits.ENDS_IN_ASCII) and not word & (traits.BEGINS_LOWER | traits.CONTINUING)


@inline
def _first_from(edges: Array, offset: int) -> int:
    """Find the first edge that is not before the offset."""
    low, high = 0, len(edges) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if edges[middle] < offset else (low, middle)
    return low


@kernel
def _group(tokens: Array, is_last: bool, in_documents: bool) -> tuple[int, int]:
    """List the sentences and the documents, and count those that are ready.

    A document opens with each text, and with each sentence that would make one too long.
    """
    sentences = documents = -1
    for t in range(tokens.shape[1] - 1):
        if tokens[_CAUSE, t] == GOES_ON:
            continue
        if (
            t
            and tokens[_DOCUMENTS, documents] < sentences
            and t - tokens[_FIRSTS, tokens[_DOCUMENTS, documents]] > LONGEST_CONTEXT
        ):
            documents += 1
            tokens[_DOCUMENTS, documents] = sentences
        sentences += 1
        tokens[_FIRSTS, sentences] = t
        if tokens[_CAUSE, t] == TEXT or not in_documents:
            documents += 1
            tokens[_DOCUMENTS, documents] = sentences
    documents = documents if is_last else max(documents - 1, 0)
    return tokens[_DOCUMENTS, documents], documents
