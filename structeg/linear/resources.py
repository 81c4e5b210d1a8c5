"""What a user brings beside the data: lists of names, patterns, and the word vectors of GloVe, word2vec or fastText."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter
from pathlib import PurePath
from typing import Self

import numpy as np

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.lines import Lines
from structeg.io.state import ModelState, pack_strings, require
from structeg.linear.features import saved_numbering
from structeg.text.numbering import Numbering
from structeg.text.prose import spelled_out
from structeg.text.rules import Pattern

_NORM = 3.0  # about half that of a token's sparse features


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


class WordVectors:
    """Word vectors are a `table` of float16 [words + 1, D]. Its last row, of zeros, serves unknown words."""

    def __init__(self, words: Numbering, table: Array) -> None:
        self.words = words
        self.table = table
        self.size: int = table.shape[1]

    @classmethod
    def read(cls, lines: Lines) -> Self:
        """Read the vectors, centred and brought to one length. Of a word that comes twice, the first counts."""
        rows = (fields for line in lines if (fields := line.replace("\t", " ").rstrip(" ").split(" ")) != [""])
        first = next(rows, [])
        has_header = len(first) == 2 and all(field.isdecimal() for field in first)
        size = int(first[1]) if has_header else len(first) - 1
        words = Numbering()
        vectors: list[Array] = []
        count = 0
        for fields in rows if has_header or not first else chain([first], rows):
            vector = _vector(lines, fields, size)
            count += 1
            if words[" ".join(fields[:-size])] == len(vectors):
                vectors.append(vector)
        if not vectors:
            raise InputError(f"{lines.name}: the file has no word vectors")
        if has_header and count != int(first[0]):
            raise lines.error(f"the header promises {int(first[0]):,} vectors, but the file has {count:,}", 1)
        table = np.array(vectors)
        if len(table) > size:  # Among fewer, the mean is no common direction but a part of each.
            table -= table.mean(0)
        table *= _NORM / np.linalg.norm(table, axis=1, keepdims=True).clip(min=1e-30)
        return cls(words, np.concatenate([table, np.zeros_like(table[:1])], dtype=np.float16))

    def vectors(self, words: Iterable[str]) -> Array:
        """Return the words' vectors in float32 [words, D]. A word that is missing is looked for in lower case."""
        number = self.words.get
        return self.table[[number(word, number(word.lower(), -1)) for word in words]].astype(np.float32)

    def state(self) -> ModelState:
        return ModelState({}, {"words": pack_strings(self.words), "table": self.table})

    @classmethod
    def restore(cls, state: ModelState) -> Self:
        words = saved_numbering(state, "words")
        table = state.array("table", np.float16, len(words) + 1, None)
        require(np.isfinite(table).all(), "its word vectors are not finite numbers")
        return cls(words, table)


def _vector(lines: Lines, fields: list[str], size: int) -> Array:
    """Parse a line's vector. Its word may hold spaces, but then must not end in a number."""
    too_many = len(fields) > size + 1 and fields[-size - 1].lstrip("-").replace(".", "", 1).isdecimal()
    try:
        vector = np.array(fields[-size:] if size else [], np.float32)
    except ValueError:
        vector = np.empty(0, np.float32)
    if too_many or len(fields) <= size or not len(vector) or not np.isfinite(vector).all():
        raise lines.error(
            f"expected a word and {size if size else 'its'} numbers, as in GloVe's or word2vec's text format"
        )
    return vector
