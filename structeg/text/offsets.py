"""The ways in which tools count places in a text."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from structeg.errors import InputError

_UNUSUAL = re.compile("[\U00010000-\U0010ffff]|\r(?=\n)")


class Counting(NamedTuple):
    utf16: bool  # whether a character beyond U+FFFF, as most emoji are, counts as two, as in JavaScript
    lf: bool  # whether a CRLF counts as one

    def size(self, text: str) -> int:
        if not any(self):
            return len(text)
        return len(text) + sum(map(self._excess, _UNUSUAL.findall(text)))

    def counted(self, text: str, places: Sequence[int]) -> list[int]:
        """Convert Python's indices into offsets in this way of counting."""
        ends, excess = self._shifts(text)
        return [place + excess[bisect_right(ends, place)] for place in places]

    def indices(self, text: str, places: Sequence[int]) -> list[int]:
        """Convert offsets in this way of counting into Python's indices. One inside a character gives −1."""
        ends, excess = self._shifts(text)
        counted_ends = [end + shift + (text[end - 1] == "\r") for end, shift in zip(ends, excess[1:])]
        found = [place - excess[bisect_right(counted_ends, place)] for place in places]
        return [
            index if again == place else -1 for index, place, again in zip(found, places, self.counted(text, found))
        ]

    def _shifts(self, text: str) -> tuple[list[int], list[int]]:
        """Return where each unusual character ends, and how far the count has run ahead of the index there."""
        found = [match for match in _UNUSUAL.finditer(text) if self._excess(match[0])]
        return [match.end() for match in found], [0, *accumulate(self._excess(match[0]) for match in found)]

    def _excess(self, character: str) -> int:
        return -self.lf if character == "\r" else int(self.utf16)


CHARACTERS = Counting(utf16=False, lf=False)
COUNTINGS = {
    "characters": CHARACTERS,
    "utf16": Counting(utf16=True, lf=False),
    "characters_lf": Counting(utf16=False, lf=True),
    "utf16_lf": Counting(utf16=True, lf=True),
}


def counting_named(name: str) -> Counting:
    if name not in COUNTINGS:
        raise InputError(f"offsets must be one of {', '.join(COUNTINGS)}, got {name!r}")
    return COUNTINGS[name]


def counting_matters(text: str) -> bool:
    return bool(_UNUSUAL.search(text))
