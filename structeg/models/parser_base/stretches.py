"""What the parsers' templates know of a stretch of words, beyond its edges."""

from collections.abc import Sequence

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.limits import LONGEST_PARSE
from structeg.linear.features import Text

Tagged = list[list[str]]  # one sentence: its words and its tags
_LANDMARKS = (("V", "MD", "AUX"), (",", ":", "PUNCT"), ("CC",), ("IN", "TO", "ADP"), ("-LRB-",), ("-RRB-",))
_BUCKETS = np.searchsorted([1, 2, 3, 4, 5, 7, 10, 15, 20], np.arange(LONGEST_PARSE + 1))

# `word@1` is the tag. A span runs from i to j; n is its length and c its landmarks.
SPAN_TEMPLATES = """
    number[n]|number[c] word@1[i]|word@1[j]|number[n] word@1[i]|word@1[j]|number[c]
    word@1[i-1]|word@1[j+1]|number[n] word@1[i-1]|word@1[i]|number[c] word@1[j]|word@1[j+1]|number[c]
    word@1[i-1]|word@1[i]|word@1[j] word@1[i]|word@1[j]|word@1[j+1] word@1[i-1]|word@1[i]|word@1[j+1]
    word@1[i-1]|word@1[i]|word@1[j]|word@1[j+1] word@1[i]|word@1[i+1]|word@1[j] word@1[i]|word@1[j-1]|word@1[j]
    lower[i]|number[n] lower[j]|number[n] lower[i]|word@1[j+1] lower[i-1]|word@1[j+1] word@1[i-1]|lower[j+1]
    word@1[i]|lower[j+1] lower[i-1]|number[c] lower[i]|number[c] lower[i]|lower[j]
"""


class Stretches:
    """Anchors for templates over stretches of words. Words are numbered through all the sentences."""

    def __init__(self, text: Text, sentences: Sequence[Tagged]) -> None:
        tags = [tag for _, sentence in sentences for tag in sentence]
        kinds = {tag: [tag.startswith(prefixes) for prefixes in _LANDMARKS] for tag in set(tags)}
        self._before = np.zeros((len(_LANDMARKS), len(tags) + 1), np.int32)
        self._before[:, 1:] = np.array([kinds[tag] for tag in tags], np.int32).reshape(-1, len(_LANDMARKS)).cumsum(0).T
        self.places = text.places()[:, 0].astype(np.int32)
        self.starts = starts_of(text.lengths)

    def anchors(self, first: Array, last: Array, *more: Array) -> Array:
        """Columns: the first word, the last, the length's bucket, the landmarks inside, and `more`."""
        return np.stack(
            [self.places[first], self.places[last], _BUCKETS[last - first + 1], self.landmarks(first, last + 1), *more],
            1,
            dtype=np.int32,
        )

    def landmarks(self, begin: Array, end: Array) -> Array:
        """A bit each for a verb, a comma, a conjunction, a preposition and unbalanced brackets among these words."""
        bits = np.zeros(len(begin), np.int32)
        for bit, before in enumerate([*self._before[:-2], self._before[-2] - self._before[-1]]):
            bits |= (before[end] != before[begin]) << bit
        return bits
