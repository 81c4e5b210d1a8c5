"""A corpus of nested spans with factored scores, for the fused kernels.

The parts have K columns. A labelled span scores the sum of these rows at its label:

    its first word's first row      its last word's second row      `inside` times each of its words' third rows
    its width's row
    a multiple of its own mark if it is gold, and else of the sentence's one mark for wrong spans

So the feature matrix's blocks are the words, the widths that fit, and the marks: the one for wrong spans, and then the
gold spans' by first word and width. Marks have no weights, and let θ hold the cost. Their multiple is large enough that
a first visit's bonus on the gold parts favours the gold set, whatever other spans share its rows.
"""

import math
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline
from structeg.kernels.semirings import LOG, MAX
from structeg.kernels.simd import LANES, Vector, above, largest, load, maximum, splat, store, total, where
from structeg.kernels.vectors import NEGLIGIBLE, NEVER, add_to, aligned, exp, fill, first, padded
from structeg.structures.corpus import register
from structeg.structures.nested import cpu

FACTORS = 3  # rows for each word


class NestedTexts(NamedTuple):
    starts: Array  # [sentences + 1]: each one's first word
    labels: Array  # int16 [words, W]: the gold sets with −100 for no span, or where decoding writes
    choices: int  # K
    annotated: bool  # whether `labels` are gold
    flat: bool
    inside: float
    missed_cost: float  # A wrong span costs 1.


class Workspace(NamedTuple):
    charts: cpu.Charts
    openings: Array  # With `closings`, a span's score from its words: each has the running sum of the third rows.
    closings: Array
    uniforms: Array


@allocating
def workspace(texts: NestedTexts, rows: int) -> Workspace:
    length = rows // FACTORS
    size = padded(texts.choices)
    charts = cpu.new_charts(length, texts.labels.shape[1], texts.flat)
    return Workspace(charts, aligned(length, size), aligned(length, size), np.zeros(1))


@inline
def _shape(texts: NestedTexts, i: int) -> tuple[int, int, int]:
    """Return the sentence's length, its greatest width, and the row of its mark for wrong spans."""
    length = texts.starts[i + 1] - texts.starts[i]
    widest = min(texts.labels.shape[1], length)
    return length, widest, FACTORS * length + widest


@inline
def _multiple(texts: NestedTexts) -> float:
    return 4.0 + texts.inside * texts.labels.shape[1]


@inline
def _gold_label(texts: NestedTexts, i: int, begin: int, extent: int) -> int:
    return texts.labels[texts.starts[i] + begin, extent] if texts.annotated else -1


@helper
def constrain(texts: NestedTexts, i: int, out: Array) -> None:
    for row in range(len(out)):
        for k in range(0, texts.choices, LANES):
            store(out, (row, k), where(first(texts.choices - k), 0.0, NEVER))


@helper
def annotate(texts: NestedTexts, i: int, gold: Array, cost: Array) -> None:
    length, widest, wrong = _shape(texts, i)
    for label in range(texts.choices):
        cost[wrong, label] = 1 / _multiple(texts)
    mark = wrong
    for begin in range(length):
        for extent in range(min(widest, length - begin)):
            label = _gold_label(texts, i, begin, extent)
            if label >= 0:
                mark += 1
                cost[mark, label] = -texts.missed_cost / _multiple(texts)
                gold[mark, label] = _multiple(texts)
                gold[FACTORS * begin, label] += 1.0
                gold[FACTORS * (begin + extent) + 1, label] += 1.0
                gold[FACTORS * length + extent, label] += 1.0
                for word in range(begin, begin + extent + 1):
                    gold[FACTORS * word + 2, label] += texts.inside


Span = tuple[int, int, int, int, int]  # first word, extent, the row of its width, gold label or a negative, latest mark


@inline
def _gold_lanes(span: Span, k: int) -> int:
    return 1 << span[3] - k if k <= span[3] < k + LANES else 0


@inline
def _scores(texts: NestedTexts, parts: Array, work: Workspace, span: Span, wrong: int, k: int) -> Vector:
    begin, extent, width_row, label, mark = span
    marks = load(parts, (wrong, k))
    if label >= 0:
        marks = where(_gold_lanes(span, k), load(parts, (mark, k)), marks)
    from_words = load(work.openings, (begin, k)) + load(work.closings, (begin + extent, k))
    return where(first(texts.choices - k), from_words + load(parts, (width_row, k)) + marks * _multiple(texts), NEVER)


@helper
def _solve(texts: NestedTexts, i: int, parts: Array, work: Workspace, semiring: int) -> float:
    length, widest, wrong = _shape(texts, i)
    for k in range(0, texts.choices, LANES):
        running = splat(0.0)
        for word in range(length):
            store(work.openings, (word, k), load(parts, (FACTORS * word, k)) - running)
            running += load(parts, (FACTORS * word + 2, k)) * texts.inside
            store(work.closings, (word, k), load(parts, (FACTORS * word + 1, k)) + running)
    mark = wrong
    for begin in range(length):
        for extent in range(min(widest, length - begin)):
            label = _gold_label(texts, i, begin, extent)
            if label >= 0:
                mark += 1
            span = begin, extent, FACTORS * length + extent, label, mark
            best = splat(NEVER)
            for k in range(0, texts.choices, LANES):
                best = maximum(_scores(texts, parts, work, span, wrong, k), best)
            top = largest(best) if above(best, NEGLIGIBLE) else NEVER  # A set can always do without the span.
            if semiring == LOG and top > NEVER:
                mass = splat(0.0)
                for k in range(0, texts.choices, LANES):
                    mass += exp(_scores(texts, parts, work, span, wrong, k) - top)
                top += math.log(total(mass))
            work.charts.spans[extent, begin] = top
    return cpu.inside(length, work.charts, semiring)


@inline
def _best_label(texts: NestedTexts, parts: Array, work: Workspace, span: Span, wrong: int) -> int:
    best = 0
    top = NEVER
    for label in range(texts.choices):
        score = largest(where(1 << label % LANES, _scores(texts, parts, work, span, wrong, label & -LANES), NEVER))
        if score > top:
            best = label
            top = score
    return best


@helper
def infer(texts: NestedTexts, i: int, parts: Array, work: Workspace, out: Array, semiring: int, wanted: bool) -> float:
    value = _solve(texts, i, parts, work, semiring)
    if not wanted:
        return value
    length, widest, wrong = _shape(texts, i)
    if semiring == LOG:
        cpu.outside(length, work.charts)
    else:
        cpu.walk(length, work.charts, MAX, work.uniforms)
    fill(out, 0, len(parts), 0.0)
    mark = wrong
    for begin in range(length):
        for extent in range(min(widest, length - begin)):
            label = _gold_label(texts, i, begin, extent)
            if label >= 0:
                mark += 1
            used = work.charts.uses[extent, begin]
            if used < 1e-18:
                continue
            span = begin, extent, FACTORS * length + extent, label, mark
            best = _best_label(texts, parts, work, span, wrong) if semiring == MAX else 0
            for k in range(0, texts.choices, LANES):
                if semiring == MAX:
                    shares = where(1 << best - k if k <= best < k + LANES else 0, 1.0, 0.0)
                else:
                    shares = exp(_scores(texts, parts, work, span, wrong, k) - work.charts.spans[extent, begin]) * used
                add_to(out, (FACTORS * begin, k), shares)
                add_to(out, (FACTORS * (begin + extent) + 1, k), shares)
                add_to(out, (span[2], k), shares)
                add_to(out, (wrong, k), where(_gold_lanes(span, k), 0.0, shares * _multiple(texts)))
                if label >= 0:
                    store(out, (mark, k), where(_gold_lanes(span, k), shares * _multiple(texts), 0.0))
    for k in range(0, texts.choices, LANES):
        covering = splat(0.0)
        for word in range(length):
            covering += load(out, (FACTORS * word, k))
            store(out, (FACTORS * word + 2, k), covering * texts.inside)
            covering -= load(out, (FACTORS * word + 1, k))
    return value


@helper
def decode(texts: NestedTexts, i: int, parts: Array, work: Workspace) -> float:
    """Write the best set into `labels`, which must hold −100, and return its score."""
    value = _solve(texts, i, parts, work, MAX)
    length, widest, wrong = _shape(texts, i)
    cpu.walk(length, work.charts, MAX, work.uniforms)
    for begin in range(length):
        for extent in range(min(widest, length - begin)):
            if work.charts.uses[extent, begin]:
                span = begin, extent, FACTORS * length + extent, -1, wrong
                texts.labels[texts.starts[i] + begin, extent] = _best_label(texts, parts, work, span, wrong)
    return value


@helper
def probabilities(texts: NestedTexts, i: int, parts: Array, work: Workspace, spans: Array, out: Array) -> None:
    """Write the probabilities of `spans` [count, (first word, extent, label)]. The corpus is not annotated."""
    _solve(texts, i, parts, work, LOG)
    length, _, wrong = _shape(texts, i)
    cpu.outside(length, work.charts)
    for n in range(len(spans)):
        begin, extent, label = spans[n, 0], spans[n, 1], spans[n, 2]
        scores = _scores(
            texts, parts, work, (begin, extent, FACTORS * length + extent, -1, wrong), wrong, label & -LANES
        )
        score = largest(where(1 << label % LANES, scores, NEVER))
        used = work.charts.uses[extent, begin]
        out[n] = min(used * math.exp(score - work.charts.spans[extent, begin]), 1.0) if used else 0.0


register(NestedTexts, workspace=workspace, constrain=constrain, annotate=annotate, infer=infer, decode=decode)
