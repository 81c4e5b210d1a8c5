"""From some of a sentence's heads to the evidence for each of its arcs. Heads count from 1, and None is unknown."""

import math
from collections.abc import Sequence

import numpy as np

from structeg.arrays import Array
from structeg.io.formats.base import Sentence

Heads = Sequence[int | None]


def arc_scores(heads: Heads) -> Array:
    """[head, dependent], with roots on the diagonal."""
    scores = np.zeros((len(heads), len(heads)))
    for word, head in enumerate(heads):
        if head is not None:
            scores[:, word] = -math.inf
            scores[head - 1 if head else word, word] = 0.0
    return scores


def nearest_tree(heads: Heads, projective: bool) -> list[int]:
    """A tree with one root that has as many of these heads as any."""
    import torch

    from structeg.structures.arcs.structure import DependencyTree
    from structeg.structures.spanning.structure import SpanningTree

    agreement = torch.from_numpy(arc_scores(heads).clip(min=-1.0))[None]
    return (DependencyTree if projective else SpanningTree)(agreement).argmax()[0].tolist()


def check_acyclic(sentence: Sentence, heads: Heads) -> None:
    for first in range(1, len(heads) + 1):
        word: int | None = first
        for _ in heads:
            word = word and heads[word - 1]
        if word:
            raise sentence.error("the heads of this sentence form a cycle")
