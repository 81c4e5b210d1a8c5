"""Gives running text sentence by sentence, and learns from training data where a sentence may end.

A boundary inside a name loses the entity. So a model gives up each kind of boundary that a training span runs over.
If that is a line break or a blank line, each one becomes a feature of the next word instead. A span such as
`Ave. North` makes `Ave.` an abbreviation, and if such words are varied, the model gives up cutting at stops.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from structeg.limits import LONGEST_SENTENCE
from structeg.text.numbering import Encoded
from structeg.text.prose import LINE, PARAGRAPH, TEXT, TOO_LONG, begins_sentence, cut_prose, in_blocks, is_stop
from structeg.text.tokens import Cutting, Token
from structeg.text.traits import FLAGS, TERMINAL, traits_of

Cause = str | int  # of a cut: a word with its stop, or a constant of `prose`
_MOST_NEW_ABBREVIATIONS = 0.005  # for each span. With more that training saw just once, no list would cover new text.


class Passage(NamedTuple):
    """A sentence. Its tokens' places are in the whole text."""

    tokens: list[Token]
    text: str
    gap: str  # what lies between it and the sentence before
    cause: Cause  # of the cut before it


def passages(parts: Iterable[str], cutting: Cutting) -> Iterator[Passage]:
    """Cut a text into sentences. `parts` add up to it, and none ends inside a word. Lines with their endings do."""
    cause: Cause = TEXT
    for prose in cut_prose((block for part in parts for block in in_blocks(part)), cutting, in_documents=False):
        starts, ends = ((places + prose.offset).tolist() for places in (prose.starts, prose.ends))
        tokens = list(map(Token, prose.listed(), starts, ends))
        done = 0
        for number, (first, last) in enumerate(pairwise(prose.firsts.tolist()), 1):
            start, end = starts[first] - prose.offset, ends[last - 1] - prose.offset
            yield Passage(tokens[first:last], prose.text[start:end], prose.text[done:start], cause)
            done = end
            cause = prose.cause_of(number)


def count_line_breaks(text: str) -> int:
    """Count them as a file's lines are numbered."""
    return text.count("\n") + text.count("\r") - text.count("\r\n")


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


def stops_among(words: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Find the stops at which raw text with these tokens would be cut. Each comes with the next token's place."""
    flags = traits_of(Encoded.of(words))[:, FLAGS]
    places = (flags[1:-1] & TERMINAL).nonzero()[0] + 1
    for t, before, mark, after in zip(places.tolist(), *(flags[places + step].tolist() for step in (-1, 0, 1))):
        if words[t + 1] and is_stop(before, False, mark) and begins_sentence(mark, True, after):
            yield t + 1, words[t - 1] + words[t]


def without_cuts(cutting: Cutting, causes: Counter[Cause], total: int) -> Cutting:
    """Return the cutting that has none of these cuts. They are counted inside the `total` spans of some data."""
    stops = {cause for cause in causes if isinstance(cause, str)}
    seen_once = sum(causes[stop] == 1 for stop in stops)
    if seen_once > max(_MOST_NEW_ABBREVIATIONS * total, 1):
        cutting = replace(cutting, ends_at_stops=False)
    elif stops:
        cutting = replace(cutting, abbreviations=sorted(stops.union(cutting.abbreviations)))
    if PARAGRAPH in causes:
        cutting = replace(cutting, ends_at_paragraphs=False, ends_at_lines=False)
    if LINE in causes:
        cutting = replace(cutting, ends_at_lines=False)
    if TOO_LONG in causes or not (cutting.ends_at_stops and cutting.ends_at_lines):
        cutting = replace(cutting, longest=LONGEST_SENTENCE)
    return cutting
