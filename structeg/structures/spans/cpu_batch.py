"""The tree kernels on a padded batch of span scores [B,N,N,L], as `dispatch/on_cpu.py` describes them."""

import math
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import helper, inline, kernel
from structeg.kernels.semirings import LOG, choose
from structeg.kernels.simd import LANES, Vector, above, largest, load, maximum, splat, store, total, where
from structeg.kernels.vectors import NEVER, aligned, exp, finite, is_sound, load_scores, padded, store_scores
from structeg.structures.spans import cpu_covariance
from structeg.structures.spans.cpu import Charts, infer, new_charts, walk

Spans = tuple[Array]


class Trees(NamedTuple):
    lengths: Array
    empty: int  # the empty label, or −1


@inline
def _real(spans: Array, i: int, j: int, k: int, empty: int) -> Vector:
    """Return one block of a span's scores, with −inf for padding and the empty label."""
    scores = load_scores(spans, (i, j, k), spans.shape[2] - k)
    return where(1 << (empty - k), NEVER, scores) if 0 <= empty - k < LANES else scores


@inline
def _row(i: int, j: int) -> int:
    """Return a span's row in a matrix of shares."""
    return j * (j + 1) // 2 + i


@helper
def _sum_labels(spans: Array, n: int, empty: int, semiring: int, charts: Charts, shares: Array) -> bool:
    """Fill the charts' inputs. Unless it is empty, `shares` gets exp(score − top). False for NaN or +inf."""
    labels = spans.shape[2]
    sound = True
    for i in range(n):
        for j in range(i, n):
            best = splat(NEVER)
            for k in range(0, labels, LANES):
                value = _real(spans, i, j, k, empty)
                sound &= is_sound(value)
                best = maximum(value, best)
            charts.top[j - i, i] = largest(best)
            charts.empty[j - i, i] = spans[i, j, empty] if empty >= 0 else NEVER
            sound &= charts.empty[j - i, i] < math.inf
        if semiring == LOG:
            for j in range(i, n):
                top = charts.top[j - i, i] if charts.top[j - i, i] > NEVER else 0.0
                mass = splat(0.0)
                for k in range(0, labels, LANES):
                    value = exp(_real(spans, i, j, k, empty) - top)
                    mass += value
                    if len(shares):
                        store(shares, (_row(i, j), k), value)
                charts.mass[j - i, i] = total(mass)
    return sound


@kernel
def marginals(begin: int, end: int, trees: Trees, scores: Spans, values: Array, out: Spans) -> None:
    _, width, _, labels = scores[0].shape
    wanted = len(out[0]) > 0
    charts = new_charts(width)
    shares = aligned(_row(0, width) if wanted else 0, padded(labels))
    for b in range(begin, end):
        n = trees.lengths[b]
        if not _sum_labels(scores[0][b % len(scores[0])], n, trees.empty, LOG, charts, shares):
            values[b] = math.nan
            charts = new_charts(width)
            continue
        values[b] = infer(n, charts, LOG, wanted) if n else 0.0
        if wanted:
            for i in range(n):
                for j in range(i, n):
                    used = charts.solid_use[j - i, i]
                    if used:
                        for k in range(0, labels, LANES):
                            value = load(shares, (_row(i, j), k)) * (used / charts.mass[j - i, i])
                            store_scores(out[0], (b, i, j, k), where(above(value, 1e-30), value, 0.0), labels - k)
                    if trees.empty >= 0:
                        out[0][b, i, j, trees.empty] = charts.empty_use[j - i, i]


@kernel
def walks(
    begin: int, end: int, trees: Trees, scores: Spans, semiring: int, uniforms: Array, values: Array, labels: Array
) -> None:
    """Find the best trees or draw samples. The last 2N of a sample's 6N uniform numbers choose its real labels."""
    _, width, _, count = scores[0].shape
    charts = new_charts(width)
    terms = np.empty(padded(count))
    no_shares = aligned(0, 0)
    for b in range(begin, end):
        n = trees.lengths[b]
        spans = scores[0][b % len(scores[0])]
        if not _sum_labels(spans, n, trees.empty, semiring, charts, no_shares):
            values[b] = math.nan
            charts = new_charts(width)
            continue
        value = values[b] = infer(n, charts, semiring, False) if n else 0.0
        if n and value > NEVER:
            for s in range(labels.shape[1]):
                walk(semiring, n, charts, uniforms[b, s])
                draw = 4 * width
                for w in range(n):
                    for i in range(n - w):
                        if charts.solid_use[w, i]:
                            for k in range(0, count, LANES):
                                store(terms, (k,), _real(spans, i, i + w, k, trees.empty))
                            labels[b, s, i, i + w] = choose(semiring, terms[:count], uniforms[b, s, draw])
                            draw += 1
                        elif charts.empty_use[w, i]:
                            labels[b, s, i, i + w] = trees.empty


@kernel
def covariances(begin: int, end: int, trees: Trees, scores: Spans, direction: Spans, values: Array, out: Spans) -> None:
    _, width, _, labels = scores[0].shape
    charts = new_charts(width)
    shares = aligned(_row(0, width), padded(labels))
    empty = trees.empty
    for b in range(begin, end):
        n = trees.lengths[b]
        along = direction[0][b]
        if not _sum_labels(scores[0][b % len(scores[0])], n, empty, LOG, charts, shares):
            values[b] = math.nan
            charts = new_charts(width)
            continue
        if not (n and infer(n, charts, LOG, False) > NEVER):
            continue
        tangents = cpu_covariance.new_tangents(n)
        for i in range(n):
            for j in range(i, n):
                mean = splat(0.0)
                for k in range(0, labels, LANES):
                    mean += load(shares, (_row(i, j), k)) * finite(_real(along, i, j, k, empty))
                tangents.solid_mean[j - i, i] = total(mean) / max(charts.mass[j - i, i], 1.0)
                tangents.empty_mean[j - i, i] = along[i, j, empty] if charts.empty[j - i, i] > NEVER else 0.0
        cpu_covariance.derive(n, charts, tangents)
        for i in range(n):
            for j in range(i, n):
                at = (j - i, i)
                used = tangents.solid_use[at]
                surplus = tangents.solid_change[at] - used * tangents.solid_mean[at]
                for k in range(0, labels, LANES):
                    chances = load(shares, (_row(i, j), k)) * (1 / max(charts.mass[at], 1.0))
                    changes = chances * (finite(_real(along, i, j, k, empty)) * used + surplus)
                    store_scores(out[0], (b, i, j, k), changes, labels - k)
                if empty >= 0:
                    out[0][b, i, j, empty] = tangents.empty_change[at]
