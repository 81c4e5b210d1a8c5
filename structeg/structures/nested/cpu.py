"""The recursion of `NestedSpans.reduce` on the CPU, in log space, for 16 first words at a time.

Charts are [width less 1, first word]. A caller sums over the labels into `spans`, and shares `uses` out among them.
The kernels at the end do so for batches, as `backends/on_cpu.py` describes them.
"""

import math
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline, kernel
from structeg.kernels.semirings import LOG, choose, log_total
from structeg.kernels.simd import LANES, Vector, above, largest, load, maximum, splat, store, total, where
from structeg.kernels.vectors import (
    NEGLIGIBLE,
    NEVER,
    add_to,
    aligned,
    exp,
    first,
    is_sound,
    load_scores,
    log,
    padded,
    store_scores,
)
from structeg.structures.charts import push

DRAWS = 6  # the uniform numbers that a walk takes for each word: at most two pieces, of three choices each


class Charts(NamedTuple):
    spans: Array
    below: Array
    within: Array
    pieces: Array
    uses: Array  # the probability of each span; while `outside` runs, of each piece
    within_uses: Array
    prefixes: Array  # [2, words + 1]: the sets before each word, and their marginals
    terms: Array
    stack: Array
    flat: bool


@allocating
def new_charts(length: int, widest: int, flat: bool) -> Charts:
    size = padded(length) + LANES
    charts = aligned(6 * widest, size).reshape((6, widest, size))
    prefixes = np.zeros((2, length + 1))
    stack = np.zeros((widest + 2, 3), np.int64)
    return Charts(
        charts[0], charts[1], charts[2], charts[3], charts[4], charts[5], prefixes, np.zeros(widest + 1), stack, flat
    )


@inline
def _count_splits(charts: Charts, extent: int) -> int:
    return 0 if charts.flat else extent


@inline
def _split(charts: Charts, extent: int, i: int, last: int) -> Vector:
    """Return the term of `below` whose last piece has the extent `last`."""
    return load(charts.within, (extent - 1 - last, i)) + load(charts.pieces, (last, i + extent - last))


@inline
def _below(charts: Charts, extent: int, i: int, lanes: int, semiring: int) -> Vector:
    top = splat(0.0)
    for last in range(_count_splits(charts, extent)):
        top = maximum(_split(charts, extent, i, last), top)
    if semiring != LOG or not _count_splits(charts, extent):
        return top
    mass = splat(0.0)
    for last in range(extent):
        shifted = _split(charts, extent, i, last) - top
        if above(shifted, NEGLIGIBLE) & lanes:
            mass += exp(shifted)
    return top + log(mass) if above(mass, 1.0) & lanes else top


@inline
def _last_pieces(charts: Charts, end: int) -> int:
    """Write the `terms` of the sets before word `end`, by the extent of their last piece. Returns their number."""
    count = min(len(charts.spans), end)
    for extent in range(count):
        charts.terms[extent] = charts.prefixes[0, end - 1 - extent] + charts.pieces[extent, end - 1 - extent]
    return count


@helper
def inside(length: int, charts: Charts, semiring: int) -> float:
    for extent in range(min(len(charts.spans), length)):
        for i in range(0, length - extent, LANES):
            lanes = first(length - extent - i)
            span = where(lanes, load(charts.spans, (extent, i)), NEVER)
            below = where(lanes, _below(charts, extent, i, lanes, semiring), 0.0)
            optional = maximum(span, 0.0)
            if semiring == LOG and above(span, NEGLIGIBLE):
                optional += log(exp(span - optional * 2.0) + 1.0)
            store(charts.below, (extent, i), below)
            store(charts.within, (extent, i), below + optional)
            store(charts.pieces, (extent, i), below + span if extent else optional)
    for end in range(1, length + 1):
        charts.prefixes[0, end] = log_total(charts.terms[: _last_pieces(charts, end)], semiring)
    return charts.prefixes[0, length]


@helper
def _clear_uses(length: int, charts: Charts) -> None:
    for extent in range(min(len(charts.spans), length)):
        for i in range(0, length + LANES, LANES):
            store(charts.uses, (extent, i), splat(0.0))
            store(charts.within_uses, (extent, i), splat(0.0))


@helper
def outside(length: int, charts: Charts) -> None:
    """Write each span's probability into `uses`, after `inside` in `LOG`."""
    _clear_uses(length, charts)
    for end in range(length + 1):
        charts.prefixes[1, end] = end == length
    for end in range(length, 0, -1):
        for extent in range(_last_pieces(charts, end)):
            shifted = charts.terms[extent] - charts.prefixes[0, end]
            if shifted > NEGLIGIBLE:
                share = charts.prefixes[1, end] * math.exp(shifted)
                charts.prefixes[1, end - 1 - extent] += share
                charts.uses[extent, end - 1 - extent] = share
    for extent in range(min(len(charts.spans), length) - 1, -1, -1):
        for i in range(0, length - extent, LANES):
            as_piece = load(charts.uses, (extent, i))
            as_within = load(charts.within_uses, (extent, i))
            lanes = above(as_piece + as_within, 0.0)
            if not lanes:
                continue
            below = load(charts.below, (extent, i))
            present = exp(
                where(lanes, load(charts.spans, (extent, i)) + below - load(charts.within, (extent, i)), NEVER)
            )
            store(charts.uses, (extent, i), as_within * present + (as_piece if extent else as_piece * present))
            for last in range(_count_splits(charts, extent)):
                split = where(lanes, _split(charts, extent, i, last) - below, NEVER)
                if above(split, NEGLIGIBLE):
                    shares = (as_piece + as_within) * exp(split)
                    add_to(charts.within_uses, (extent - 1 - last, i), shares)
                    add_to(charts.uses, (last, i + extent - last), shares)


@helper
def walk(length: int, charts: Charts, semiring: int, uniforms: Array) -> int:
    """Set `uses` to the best set or to a sample, after `inside`. Return how many of the uniforms it took."""
    _clear_uses(length, charts)
    drawn = 0
    end = length
    while end:
        extent = choose(semiring, charts.terms[: _last_pieces(charts, end)], uniforms[drawn % len(uniforms)])
        end -= extent + 1
        drawn = _walk_piece(end, extent, charts, semiring, uniforms, drawn + 1)
    return drawn


@helper
def _walk_piece(begin: int, widest: int, charts: Charts, semiring: int, uniforms: Array, drawn: int) -> int:
    terms = charts.terms
    stack = charts.stack
    size = push(stack, 0, widest, begin, widest > 0)
    while size:
        size -= 1
        extent = stack[size, 0]
        i = stack[size, 1]
        is_present = stack[size, 2]
        if not is_present:
            terms[0] = 0.0
            terms[1] = charts.spans[extent, i]
            is_present = choose(semiring, terms[:2], uniforms[drawn % len(uniforms)])
            drawn += 1
        charts.uses[extent, i] = is_present
        if _count_splits(charts, extent):
            for last in range(extent):
                terms[last] = charts.within[extent - 1 - last, i] + charts.pieces[last, i + extent - last]
            last = choose(semiring, terms[:extent], uniforms[drawn % len(uniforms)])
            drawn += 1
            size = push(stack, size, extent - 1 - last, i, False)
            size = push(stack, size, last, i + extent - last, last > 0)
    return drawn


Layout = tuple[Array, bool]  # the lengths, and whether the sets are flat


@helper
def _solve(spans: Array, length: int, charts: Charts, semiring: int) -> float:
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
    return inside(length, charts, semiring)


@kernel
def marginals(begin: int, end: int, layout: Layout, scores: tuple[Array], values: Array, out: tuple[Array]) -> None:
    _, width, widest, count = scores[0].shape
    charts = new_charts(width, widest, layout[1])
    for b in range(begin, end):
        length = layout[0][b]
        spans = scores[0][b % len(scores[0])]
        value = values[b] = _solve(spans, length, charts, LOG)
        if not (len(out[0]) and value > NEVER):
            continue
        outside(length, charts)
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
    charts = new_charts(width, widest, layout[1])
    terms = np.empty(count)
    for b in range(begin, end):
        length = layout[0][b]
        spans = scores[0][b % len(scores[0])]
        value = values[b] = _solve(spans, length, charts, semiring)
        if value > NEVER:
            for s in range(labels.shape[1]):
                drawn = walk(length, charts, semiring, uniforms[b, s])
                for i in range(length):
                    for extent in range(min(widest, length - i)):
                        if charts.uses[extent, i]:
                            for k in range(count):
                                terms[k] = spans[i, extent, k]
                            labels[b, s, i, extent] = choose(semiring, terms, uniforms[b, s, drawn])
                            drawn += 1
