"""What a user brings beside the data: lists of names, and patterns."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from operator import attrgetter
from pathlib import PurePath
from typing import Self

from structeg.errors import InputError
from structeg.io.lines import Lines
from structeg.text.prose import spelled_out
from structeg.text.rules import Pattern


def _folded(text: str) -> str:
    """Remove case and spaces, so that it does not matter how a name was cut into tokens."""
    return "".join(unicodedata.normalize("NFC", text).casefold().split())


class Lexicon:
    def __init__(self, title: str, keys: Iterable[str]) -> None:
        self.title = title
        self.keys = sorted(set(keys) - {""})

    @classmethod
    def of(cls, title: str | None, names: Lines | Sequence[str]) -> Self:
        """Take a list of names, or one from each line of a file. There, what follows a tab is left out."""
        source = names.name if isinstance(names, Lines) else str(title)
        listed = (line.strip().partition("\t")[0] for line in names) if isinstance(names, Lines) else names
        lexicon = cls(PurePath(source).stem if title is None else title, map(_folded, listed))
        if not lexicon.keys:
            raise InputError(f"{source}: the lexicon has no names")
        return lexicon

    def column(self, words: Sequence[str]) -> list[str]:
        """Mark each word's place in a name as B, I, E or S, and O outside. From the left, the longest name wins."""
        folded = list(map(_folded, words))
        places: list[str] = []
        while len(places) < len(words):
            places += _places(self._longest(folded, len(places))) or "O"
        return [f"{self.title}:{place}" for place in places]

    def _longest(self, folded: list[str], begin: int) -> int:
        longest = 0
        text = ""
        for end in range(begin, len(folded)):
            text += folded[end]
            nearest = bisect_left(self.keys, text)
            if not folded[end] or nearest == len(self.keys) or not self.keys[nearest].startswith(text):
                break
            if self.keys[nearest] == text:
                longest = end + 1 - begin
        return longest


class PatternMarks:
    """Marks the words in which a regular expression matches, as a lexicon marks a name's."""

    def __init__(self, title: str, source: str) -> None:
        self.title = title
        self.pattern = Pattern(title, source)

    def column(self, words: Sequence[str]) -> list[str]:
        text, tokens = spelled_out(words)
        places = ["O"] * len(words)
        for start, end in self.pattern.places_in(text):
            first = bisect_right(tokens, start, key=attrgetter("end"))
            last = bisect_left(tokens, end, key=attrgetter("start"))
            places[first:last] = _places(last - first)
        return [f"{self.title}:{place}" for place in places]


def _places(length: int) -> str:
    return "S" * length if length < 2 else "B" + "I" * (length - 2) + "E"
