"""Explains nested entities. Each reading is the best set of spans, with one span required or forbidden."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from structeg.arrays import Array
from structeg.io.sentences import Entity, Inputs
from structeg.models.base import Known
from structeg.models.explanation import Asked, Explanation, Picture, entity_at, summed
from structeg.models.tagger.tokens import NamedTokens
from structeg.structures.evidence import REQUIRED
from structeg.text.tags import Span

if TYPE_CHECKING:
    from structeg.models.nested.model import NestedTagger, SpanTable


def explanations(
    model: "NestedTagger", inputs: Sequence[Inputs], asked: Sequence[Sequence[Asked]], known: Known
) -> list[list[Explanation]]:
    tokens = model.named_tokens(inputs)
    sentences = zip(model.span_tables(inputs, known), model.marginals(inputs, known), asked)
    return [
        [_explained(model, table, chances, tokens, i, span) for span in spans if table is not None]
        for i, (table, chances, spans) in enumerate(sentences)
    ]


def _explained(
    model: "NestedTagger", table: "SpanTable", chances: dict[Span, float], tokens: NamedTokens, i: int, asked: Asked
) -> Explanation:
    begin, end, kind = asked
    words = tokens.words[i]

    def score_of(span: Span) -> float:
        return float(table.scores[0, span[0], span[1] - span[0] - 1, model.labels.index(span[2])])

    def best_with(span: Span, change: float) -> list[Span]:
        scores = table.scores.copy()
        scores[0, begin, end - begin - 1, model.labels.index(span[2])] += change
        return model.best_spans(table._replace(scores=scores))

    def entity_of(span: Span) -> Entity:
        return entity_at(words, span, chances.get(span, 0.0))

    span = begin, end, kind or ""
    fits = end - begin <= table.scores.shape[2]
    if fits and kind is None:  # What lies in a span or beside it does not depend on its type.
        span = begin, end, model.labels[table.scores[0, begin, end - begin - 1].argmax()]
    reading = best_with(span, REQUIRED / 2) if fits else []
    rival = best_with(span, -math.inf) if fits else model.best_spans(table)
    signs = dict.fromkeys(set(reading) - set(rival), 1) | dict.fromkeys(set(rival) - set(reading), -1)
    if span not in reading or score_of(span) > REQUIRED / 2:  # It cannot be, or it is known.
        margin, features = math.inf if span in reading else -math.inf, []
    else:
        margin = sum(sign * score_of(differing) for differing, sign in signs.items())
        features = summed(
            (name, sign * value)
            for differing, sign in sorted(signs.items())
            for name, value in tokens.with_rest(list(_contributions(model, tokens, i, differing)), score_of(differing))
        )
    picture = Picture(words, reading, rival)
    return Explanation(entity_of(span), list(map(entity_of, rival)), margin, features, picture, [0] * len(rival))


def _contributions(model: "NestedTagger", tokens: NamedTokens, i: int, span: Span) -> Iterator[tuple[str, float]]:
    """Give the named parts of a span's score."""
    if tokens.matrix is None:
        return
    begin, end, kind = span
    weights: Array = np.asarray(model.weights[:, model.labels.index(kind)])
    roles = [(begin, 0, "first", 1.0), (end - 1, 1, "last", 1.0)]
    roles += [(t, 2, "inside", model.scores.inside) for t in range(begin, end)]
    for t, factor, role, share in roles:
        for name, value, row in tokens.attributes(i, t):
            yield f"{name} ({role})", model.sharpness * share * value * weights[row + factor]
    yield f"width {end - begin} of {kind}", model.sharpness * weights[model.width_rows][end - begin - 1]
