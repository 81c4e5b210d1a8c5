"""Cuts running text into sentences, as it arrives.

The classes of characters are those of Unicode's sentence boundaries (UAX #29). Two rules differ, because a boundary
inside a name loses the entity: a full stop after an initial or a title ends nothing, and nor does a wrapped line.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import regex

from structeg.text.tokens import Cutting, Token

_TERMINAL = regex.compile(r"[\p{SB=STerm}\p{SB=ATerm}]+")
_CLOSING = regex.compile(r"(?V1)[\p{SB=Close}--[\p{Ps}\p{Pi}]]+")
_CONTINUING = regex.compile(r"[\p{SB=SContinue}\p{SB=STerm}\p{SB=ATerm}]")
_ABBREVIATION = regex.compile(
    r"\p{Lu}|(\p{L}{1,2}\.)+\p{L}{1,2}|Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|Gen|Gov|Sen|Rep|Lt|Col|Sgt|Rev|Inc|Corp|Co|Ltd|No|vs"
)
_LINE_BREAK = regex.compile("\r\n|[\n\r\f\x85\u2028\u2029]")
_WRAPPED = range(50, 101)  # the lengths of a line that an editor has wrapped
_FUNCTION_WORD = 3  # A line that ends in a lower-case word of up to so many letters, such as "of", goes on.
_MOST_TOKENS = 500  # Text without punctuation is cut after so many.


class Passage(NamedTuple):
    """A sentence. Its tokens' places are in the whole text."""

    tokens: list[Token]
    text: str
    gap: str  # what lies between it and the sentence before

    def between(self, start: int, end: int) -> str:
        first = self.tokens[0].start
        return self.text[start - first : end - first]


def passages(parts: Iterable[str], cutting: Cutting) -> Iterator[Passage]:
    """`parts` add up to the text, and none ends inside a word. Lines with their endings will do."""
    tokens: list[Token] = []
    strings: list[str] = []  # each token's gap, and then the token as it is written
    terminal = ""  # the mark that the sentence has so far ended with
    line_start = 0
    for gap, written, token in _tokens_and_gaps(parts, cutting):
        breaks = len(_LINE_BREAK.findall(gap)) if gap not in ("", " ") else 0
        closes = bool(terminal and not gap and _CLOSING.fullmatch(written))
        if not tokens or closes:
            ends = False
        elif breaks:
            dangles = tokens[-1].text.islower() and len(tokens[-1].text) <= _FUNCTION_WORD
            wrapped = dangles or written[0].islower() or tokens[-1].end - line_start in _WRAPPED
            ends = breaks > 1 or "\u2029" in gap or bool(terminal) or not wrapped
        else:
            ends = bool(terminal) and _begins_sentence(terminal, gap, written)
        if ends or len(tokens) == _MOST_TOKENS:
            yield Passage(tokens, "".join(strings[1:]), strings[0])
            tokens = []
            strings = []
        if not closes:
            abbreviates = written == "." and not gap and tokens and _ABBREVIATION.fullmatch(tokens[-1].text)
            terminal = written if not (written.isalnum() or abbreviates) and _TERMINAL.fullmatch(written) else ""
        if breaks:
            line_start = token.start
        tokens.append(token)
        strings += gap, written
    if tokens:
        yield Passage(tokens, "".join(strings[1:]), strings[0])


def _begins_sentence(terminal: str, gap: str, word: str) -> bool:
    """Only the marks of scripts without spaces need no gap after them."""
    return bool(gap or not terminal.isascii()) and not word[0].islower() and not _CONTINUING.match(word)


def _tokens_and_gaps(parts: Iterable[str], cutting: Cutting) -> Iterator[tuple[str, str, Token]]:
    offset = 0
    gaps: list[str] = []
    for part in parts:
        done = 0
        for token in cutting.tokens(part, offset):
            gaps.append(part[done : token.start - offset])
            done = token.end - offset
            yield "".join(gaps), part[token.start - offset : done], token
            gaps.clear()
        gaps.append(part[done:])
        offset += len(part)
