"""Cuts running text into sentences, as it arrives.

The classes of characters are those of Unicode's sentence boundaries (UAX #29). Two rules differ, because a boundary
inside a name loses the entity: a full stop after an initial or a title ends nothing, and nor does a wrapped line.
For the same reason a model gives up each kind of boundary that one of its training spans runs over.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import regex

from structeg.limits import LONGEST_SENTENCE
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
_PARAGRAPH, _LINE, _LENGTH = "paragraph", "line", "length"  # the causes of a cut, beside a word with its stop
_MOST_NEW_ABBREVIATIONS = 0.005  # for each span. With more that training saw just once, no list would cover new text.


class Passage(NamedTuple):
    """A sentence. Its tokens' places are in the whole text."""

    tokens: list[Token]
    text: str
    gap: str  # what lies between it and the sentence before
    cause: str  # of the cut before it

    def between(self, start: int, end: int) -> str:
        first = self.tokens[0].start
        return self.text[start - first : end - first]


class LineOpener(str):
    """A word that follows a line break within its sentence. It equals the plain word."""

    __slots__ = ()


def passages(parts: Iterable[str], cutting: Cutting) -> Iterator[Passage]:
    """Cut a text into sentences. `parts` add up to it, and none ends inside a word. Lines with their endings do."""
    tokens: list[Token] = []
    strings: list[str] = []  # each token's gap, and then the token as it is written
    stop = ""  # the mark that the sentence has so far ended with, after the word before it
    opening_cause = ""
    line_start = 0
    for gap, written, token in _tokens_and_gaps(parts, cutting):
        breaks = len(_LINE_BREAK.findall(gap)) if gap not in ("", " ") else 0
        closes = bool(stop and not gap and _CLOSING.fullmatch(written))
        if not tokens:
            cause = ""
        elif cutting.ends_at_paragraphs and (breaks > 1 or "\u2029" in gap):
            cause = _PARAGRAPH
        elif breaks and cutting.ends_at_lines and not _is_wrapped(tokens[-1], line_start, written):
            cause = _LINE
        elif stop and not closes and (breaks or _begins_sentence(stop[-1], gap, written)):
            cause = stop
        else:
            cause = _LENGTH if len(tokens) >= cutting.longest else ""
        if cause:
            yield Passage(tokens, "".join(strings[1:]), strings[0], opening_cause)
            tokens = []
            strings = []
            opening_cause = cause
        if not closes:
            stop = "" if written.isalnum() else _stop(tokens[-1].text if tokens else "", gap, written, cutting)
        if breaks:
            line_start = token.start
            if tokens and not cutting.ends_at_lines:
                token = token._replace(text=LineOpener(token.text))
        tokens.append(token)
        strings += gap, written
    if tokens:
        yield Passage(tokens, "".join(strings[1:]), strings[0], opening_cause)


def count_line_breaks(text: str) -> int:
    """Count them as a file's lines are numbered."""
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def never_cutting(cutting: Cutting) -> Cutting:
    """Return the cutting under which a text is one sentence, up to the limit on its length."""
    return replace(
        cutting, ends_at_stops=False, ends_at_lines=False, ends_at_paragraphs=False, longest=LONGEST_SENTENCE
    )


def always_cutting(cutting: Cutting) -> Cutting:
    """Return the cutting under which every kind of boundary ends a sentence."""
    ending = replace(cutting, ends_at_stops=True, ends_at_lines=True, ends_at_paragraphs=True)
    return replace(ending, abbreviations=(), longest=Cutting.longest)


def cutting_around(cutting: Cutting, texts: Sequence[tuple[str, Sequence[tuple[int, int]]]], total: int) -> Cutting:
    """Give up cuts until none lies inside a span of these texts. The data has `total` spans in all."""
    while True:
        causes = Counter(
            passage.cause
            for text, spans in texts
            for passage in passages([text], cutting)
            if any(start < passage.tokens[0].start < end for start, end in spans)
        )
        sparing = without_cuts(cutting, causes, total)
        if sparing == cutting:
            return cutting
        cutting = sparing


def stops_inside(words: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Find the stops at which raw text with these tokens would be cut. Each comes with the next token's place."""
    for t in range(1, len(words) - 1):
        stop = "" if words[t].isalnum() else _stop(words[t - 1], "", words[t], Cutting())
        if stop and words[t + 1] and _begins_sentence(stop[-1], " ", words[t + 1]):
            yield t + 1, stop


def without_cuts(cutting: Cutting, causes: Counter[str], total: int) -> Cutting:
    """Return the cutting that has none of these cuts. They are counted inside the `total` spans of some data."""
    stops = causes.keys() - {_PARAGRAPH, _LINE, _LENGTH}
    seen_once = sum(causes[stop] == 1 for stop in stops)
    if seen_once > max(_MOST_NEW_ABBREVIATIONS * total, 1):
        cutting = replace(cutting, ends_at_stops=False)
    elif stops:
        cutting = replace(cutting, abbreviations=sorted(stops.union(cutting.abbreviations)))
    if _PARAGRAPH in causes:
        cutting = replace(cutting, ends_at_paragraphs=False, ends_at_lines=False)
    if _LINE in causes:
        cutting = replace(cutting, ends_at_lines=False)
    if _LENGTH in causes or not (cutting.ends_at_stops and cutting.ends_at_lines):
        cutting = replace(cutting, longest=LONGEST_SENTENCE)
    return cutting


def _stop(before: str, gap: str, mark: str, cutting: Cutting) -> str:
    """Return the word before with this mark, if the mark may end a sentence, and else the empty string."""
    if not (cutting.ends_at_stops and _TERMINAL.fullmatch(mark)) or before + mark in cutting.abbreviations:
        return ""
    return "" if mark == "." and not gap and _ABBREVIATION.fullmatch(before) else before + mark


def _is_wrapped(last: Token, line_start: int, following: str) -> bool:
    """Tell whether the sentence seems to go on after the line that ends with this token."""
    dangles = last.text.islower() and len(last.text) <= _FUNCTION_WORD
    return dangles or following[0].islower() or last.end - line_start in _WRAPPED


def _begins_sentence(terminal: str, gap: str, word: str) -> bool:
    """Tell whether a word begins a sentence after this stop. Only scripts without spaces need no gap."""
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
