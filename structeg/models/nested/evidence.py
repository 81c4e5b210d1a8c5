"""From a sentence's incomplete labels to the evidence for each of its labelled spans."""

import math
from collections.abc import Sequence

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.io.formats.base import Sentence
from structeg.structures.evidence import REQUIRED
from structeg.text.metrics import known_spans
from structeg.text.tags import Span, Tagging


def marked_spans(sentence: Sentence, tagging: Tagging, strict: bool = False) -> list[Span]:
    """Those that are known in full."""
    read = tagging.strict_spans if strict else tagging.spans
    tagged = read([tag or tagging.outside for tag in sentence.labels])
    return [*known_spans(tagged, sentence.labels, tagging, sentence.hints), *sentence.untagged]


def span_scores(
    sentence: Sentence, spans: Sequence[Span], tagging: Tagging, labels: Sequence[str], widest: int
) -> Array:
    """[spans, K], by first word and then width. The `spans` are required.

    Another span is open if its type was not marked, or if it touches an unknown token and covers none that is outside.
    """
    if sentence.hints.choices:
        raise sentence.error("lists and probabilities of tags are for the config tagger, and not for nested entities")
    length = sentence.length
    begins, extents = np.indices((length, widest))
    ends = np.minimum(begins + extents + 1, length)
    unknown = starts_of(np.array([label is None for label in sentence.labels]))
    outside = starts_of(np.array([label == tagging.outside for label in sentence.labels]))
    is_near = unknown[np.minimum(ends + 1, length)] > unknown[np.maximum(begins - 1, 0)]
    if sentence.hints.exact:  # Within a given span, nothing is known about further ones.
        is_near = np.full_like(is_near, tagging.outside not in sentence.labels) | is_near
    is_open = (is_near & (outside[ends] == outside[begins]))[..., None]
    types = sentence.hints.types
    is_open = is_open | np.array([types is not None and label not in types for label in labels])
    scores = np.where(is_open, 0.0, -math.inf)
    for begin, end, kind in sentence.hints.rejected:
        if kind in labels and end - begin <= widest:
            scores[begin, end - begin - 1, labels.index(kind)] = -math.inf
    for begin, end, kind in spans:
        scores[begin, end - begin - 1] = -math.inf
        scores[begin, end - begin - 1, labels.index(kind)] = REQUIRED
    return scores[begins + extents < length]
