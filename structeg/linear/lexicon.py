"""A list of names, and where they occur in a sentence."""

import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Self

from structeg.errors import InputError
from structeg.io.lines import Lines


def _folded(text: str) -> str:
    """Without case and spaces, so that it does not matter how a name was cut into tokens."""
    return "".join(unicodedata.normalize("NFC", text).casefold().split())


class Lexicon:
    def __init__(self, title: str, keys: Iterable[str]) -> None:
        self.title = title
        self.keys = sorted(set(keys) - {""})

    @classmethod
    def read(cls, lines: Lines) -> Self:
        """A name on each line. What follows a tab, such as a count, is left out."""
        lexicon = cls(PurePath(lines.name).stem, (_folded(line.strip().partition("\t")[0]) for line in lines))
        if not lexicon.keys:
            raise InputError(f"{lines.name}: the lexicon has no names")
        return lexicon

    def column(self, words: Sequence[str]) -> list[str]:
        """Each word's place in a name: B, I, E or S, and O outside. From left to right, the longest name wins."""
        folded = list(map(_folded, words))
        places: list[str] = []
        while len(places) < len(words):
            length = self._longest(folded, len(places))
            places += "O" if length == 0 else "S" if length == 1 else "B" + "I" * (length - 2) + "E"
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
