"""Turns what is known of a sentence, and its rules, into scores that are added to those of its spans."""

import math
from collections.abc import Sequence

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.io.sentences import Sentence
from structeg.models.ruling import as_text
from structeg.models.tagger.tokens import marked_spans
from structeg.structures.evidence import REQUIRED
from structeg.text import nesting
from structeg.text.rules import Rules
from structeg.text.tags import Span, Tagging


def evidence_of(sentence: Sentence, tagging: Tagging, labels: Sequence[str], widest: int, is_flat: bool) -> Array:
    """Return what a sentence's known labels add to the scores [spans, K]."""
    spans = marked_spans(sentence, tagging) if sentence.labels else []
    for number, span in enumerate(spans):
        if span[2] not in labels:
            raise sentence.error(f"the model has no type {span[2]!r}")
        if span[1] - span[0] > widest:
            raise sentence.error(f"a known span has over {widest} tokens, the model's max_width")
        if any(nesting.clash(span, other, is_flat) for other in spans[:number]):
            raise sentence.error("two known spans overlap in a way that this model's entities cannot")
    if sentence.labels:
        return span_scores(sentence, spans, tagging, labels, widest)
    return np.zeros((_first_spans(sentence, widest)[-1], len(labels)))


def ruled_out(rules: Rules, sentence: Sentence, evidence: Array, labels: Sequence[str], widest: int) -> Array:
    """Return what rules add to a sentence's scores [spans, K]. They spare the spans that its evidence requires."""
    firsts = _first_spans(sentence, widest)
    scores = np.zeros_like(evidence)
    for rule in rules:
        label = labels.index(rule.kind)
        is_allowed = evidence[:, label] == REQUIRED
        allowed = rule.allowed_spans(*as_text(sentence), widest)
        is_allowed[[firsts[begin] + end - begin - 1 for begin, end in allowed]] = True
        scores[~is_allowed, label] = -math.inf
    return scores


def _first_spans(sentence: Sentence, widest: int) -> Array:
    """Return where each word's spans begin among all, and then their number."""
    return starts_of(np.minimum(np.arange(sentence.length, 0, -1), widest))


def span_scores(
    sentence: Sentence, spans: Sequence[Span], tagging: Tagging, labels: Sequence[str], widest: int
) -> Array:
    """Return the evidence [spans, K], by first word and then width. The given `spans` are required.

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
    blank = starts_of(np.isin(np.arange(length), sentence.hints.blank))
    is_open = (is_near & (outside[ends] == outside[begins]) & (blank[ends] == blank[begins]))[..., None]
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
