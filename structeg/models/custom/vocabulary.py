"""Numbers the words and the characters that a user's network reads."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Self

import numpy as np

from structeg.arrays import Array
from structeg.io.state import ModelState, pack_strings, require
from structeg.linear.word_vectors import Vectors

PADDING = 0
UNKNOWN = 1
_FIRST = 2  # the number of the first word, and of the first character
_LEAST_COUNT = 2  # A word or character that is seen once counts as unknown, so that the unknown embedding trains.
_ENDS = 12  # A longer word is spelled by so many characters from each of its ends.


@dataclass
class Vocabulary:
    """It holds the words and the characters that have a number of their own."""

    words: dict[str, int]
    characters: dict[str, int]
    vectors: Array | None = None  # pretrained, [num_words, D]

    @classmethod
    def learn(cls, sentences: Iterable[Sequence[str]], pretrained: Vectors | None) -> Self:
        """Keep the words and the characters that come twice, and every word that has a pretrained vector."""
        words = Counter(chain.from_iterable(sentences))
        characters = Counter("".join(word * min(uses, _LEAST_COUNT) for word, uses in words.items()))
        kept = dict.fromkeys(chain(_frequent(words), () if pretrained is None else pretrained.known_words))
        vocabulary = cls(_numbered(kept), _numbered(_frequent(characters)))
        if pretrained is not None:
            vocabulary.vectors = np.pad(pretrained.vectors(kept), ((_FIRST, 0), (0, 0)))
        return vocabulary

    @property
    def num_words(self) -> int:
        return _FIRST + len(self.words)

    @property
    def num_characters(self) -> int:
        return _FIRST + len(self.characters)

    def numbers(self, words: Iterable[str]) -> Array:
        """Return the words' numbers. A word that has none is looked for in lower case."""
        number = self.words.get
        return np.array([number(word) or number(word.lower(), UNKNOWN) for word in words], np.int64)

    def spellings(self, words: Iterable[str]) -> Array:
        """Return the numbers [words, L] of the words' characters, with padding after each word."""
        cut = [word if len(word) <= 2 * _ENDS else word[:_ENDS] + word[-_ENDS:] for word in words]
        lengths = np.array(list(map(len, cut)), np.int64)
        table = np.full((len(cut), lengths.max(initial=1)), PADDING, np.int32)
        number = self.characters.get
        table[np.arange(table.shape[1]) < lengths[:, None]] = [number(one, UNKNOWN) for one in "".join(cut)]
        return table

    def state(self) -> ModelState:
        """Return the saved state. The pretrained vectors are left to the network, which holds them as weights."""
        arrays = {"words": pack_strings(self.words), "characters": pack_strings(self.characters)}
        return ModelState({"vector_size": 0 if self.vectors is None else self.vectors.shape[1]}, arrays)

    @classmethod
    def restore(cls, state: ModelState) -> Self:
        """Make the vocabulary from a saved state. Zeros stand for its vectors, until the network's weights load."""
        vocabulary = cls(_numbered(state.strings("words")), _numbered(state.strings("characters")))
        size: int = state.setting("vector_size", int)
        require(0 <= size < 2**16, "its word vectors have no such size")
        if size:
            vocabulary.vectors = np.zeros((vocabulary.num_words, size), np.float32)
        return vocabulary


def _frequent(counts: Counter[str]) -> list[str]:
    return [key for key, uses in counts.items() if uses >= _LEAST_COUNT]


def _numbered(keys: Iterable[str]) -> dict[str, int]:
    return dict(zip(keys, count(_FIRST)))
