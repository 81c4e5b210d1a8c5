"""Recognises a model's training data by the checksums of a few sentences that occur once in it.

In other data from the same source, such a sentence occurs exactly once with a chance of 1/e at most.
"""

import random
import zlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from structeg.io.sentences import Sentence

_SEARCHED = 1024  # sentences
_KEPT = 32
_ENOUGH = 12  # checksums, where the data repeats itself
_MOSTLY = 0.75
_FIRST_STEPS = 200


def rare_checksums(sentences: Sequence[Sentence]) -> list[int]:
    """Return the checksums that a model keeps of its training sentences."""
    searched = random.Random(0).sample(sentences, min(len(sentences), _SEARCHED))
    rare = sorted(checksum for checksum, count in Counter(map(_checksum, searched)).items() if count == 1)
    return rare[:_KEPT] if len(rare) >= min(_ENOUGH, len(searched)) else []


def is_same_data(checksums: Sequence[int], sentences: Sequence[Sentence]) -> bool:
    """Tell whether these sentences include most of the data that gave the checksums."""
    counts = Counter(map(_checksum, sentences))
    return sum(counts[checksum] == 1 for checksum in checksums) > _MOSTLY * len(checksums)


def _checksum(sentence: Sentence) -> int:
    """Return a checksum of a sentence's words, however they are cut, or else of its first steps."""
    first = sentence.inputs[:_FIRST_STEPS]
    if isinstance(first, np.ndarray):
        return zlib.crc32(first.astype(np.float32).tobytes())
    return zlib.crc32(ascii("".join(first[0]) if first and isinstance(first[0], list) else first).encode())
