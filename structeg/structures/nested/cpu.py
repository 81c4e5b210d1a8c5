"""Batches of nested spans, as `dispatch/on_cpu.py` describes the kernels."""

import math

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import helper, kernel
from structeg.kernels.semirings import LOG, choose
from structeg.kernels.simd import LANES, largest, maximum, splat, total
from structeg.kernels.vectors import NEVER, exp, is_sound, load_scores, store_scores
from structeg.structures.nested import chart

Layout = tuple[Array, bool]  # the lengths, and whether the sets are flat


@helper
def _solve(spans: Array, length: int, charts: chart.Charts, semiring: int) -> float:
    _, widest, count = spans.shape
    for i in range(length):
        for extent in range(min(widest, length - i)):
            best = splat(NEVER)
            for k in range(0, count, LANES):
                scores = load_scores(spans, (i, extent, k), count - k)
                if not is_sound(scores):
                    return math.nan
                best = maximum(scores, best)
            top = largest(best)
            if semiring == LOG and top > NEVER:
                mass = splat(0.0)
                for k in range(0, count, LANES):
                    mass += exp(load_scores(spans, (i, extent, k), count - k) - top)
                top += math.log(total(mass))
            charts.spans[extent, i] = top
    return chart.inside(length, charts, semiring)


@kernel
def marginals(begin: int, end: int, layout: Layout, scores: tuple[Array], values: Array, out: tuple[Array]) -> None:
    _, width, widest, count = scores[0].shape
    charts = chart.new_charts(width, widest, layout[1])
    for b in range(begin, end):
        length = layout[0][b]
        spans = scores[0][b % len(scores[0])]
        value = values[b] = _solve(spans, length, charts, LOG)
        if not (len(out[0]) and value > NEVER):
            continue
        chart.outside(length, charts)
        for i in range(length):
            for extent in range(min(widest, length - i)):
                used = charts.uses[extent, i]
                if used > 1e-30:
                    for k in range(0, count, LANES):
                        shares = exp(load_scores(spans, (i, extent, k), count - k) - charts.spans[extent, i])
                        store_scores(out[0], (b, i, extent, k), shares * used, count - k)


@kernel
def walks(
    begin: int,
    end: int,
    layout: Layout,
    scores: tuple[Array],
    semiring: int,
    uniforms: Array,
    values: Array,
    labels: Array,
) -> None:
    _, width, widest, count = scores[0].shape
    charts = chart.new_charts(width, widest, layout[1])
    terms = np.empty(count)
    for b in range(begin, end):
        length = layout[0][b]
        spans = scores[0][b % len(scores[0])]
        value = values[b] = _solve(spans, length, charts, semiring)
        if value > NEVER:
            for s in range(labels.shape[1]):
                drawn = chart.walk(length, charts, semiring, uniforms[b, s])
                for i in range(length):
                    for extent in range(min(widest, length - i)):
                        if charts.uses[extent, i]:
                            for k in range(count):
                                terms[k] = spans[i, extent, k]
                            labels[b, s, i, extent] = choose(semiring, terms, uniforms[b, s, drawn])
                            drawn += 1
