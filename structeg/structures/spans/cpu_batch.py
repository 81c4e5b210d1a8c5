"""The tree kernels on a padded batch of span scores [B,N,N,L], as `SpanTree` holds it."""

import math

from structeg.arrays import Array
from structeg.kernels.jit import helper, inline, kernel
from structeg.kernels.simd import LANES, Vector, above, largest, load_some, maximum, splat, store_some, total, where
from structeg.kernels.vectors import NEVER, exp, first
from structeg.structures.spans.cpu import Charts, infer, new_charts


@inline
def _real(spans: Array, i: int, j: int, k: int, empty: int) -> Vector:
    """One block of a span's scores, with −inf for padding and the empty label."""
    lanes = first(spans.shape[2] - k)
    lanes &= ~(1 << (empty - k)) if 0 <= empty - k < LANES else -1
    return where(lanes, load_some(spans, (i, j, k), lanes), NEVER)


@helper
def _sum_labels(spans: Array, n: int, empty: int, summed: bool, charts: Charts, out: Array) -> bool:
    """Fill the charts' inputs. Unless it is empty, `out` gets exp(score − top). False for NaN or +inf."""
    labels = spans.shape[2]
    sound = True
    for i in range(n):
        for j in range(i, n):
            best = splat(NEVER)
            mass = splat(0.0)
            for k in range(0, labels, LANES):
                value = _real(spans, i, j, k, empty)
                sound &= above(math.inf, value) == first(LANES)
                best = maximum(value, best)
            top = charts.top[j - i, i] = largest(best)
            charts.empty[j - i, i] = spans[i, j, empty] if empty >= 0 else NEVER
            sound &= charts.empty[j - i, i] < math.inf
            for k in range(0, labels if summed and top > NEVER else 0, LANES):
                value = exp(_real(spans, i, j, k, empty) - top)
                mass += value
                if len(out):
                    store_some(out, (i, j, k), value, first(labels - k))
            charts.mass[j - i, i] = total(mass)
    return sound


@inline
def _best_label(spans: Array, i: int, j: int, empty: int, top: float) -> int:
    label = 0
    while label == empty or spans[i, j, label] != top:
        label += 1
    return label


@helper
def _share_labels(spans: Array, n: int, empty: int, summed: bool, charts: Charts, out: Array) -> None:
    labels = spans.shape[2]
    for i in range(n):
        for j in range(i, n):
            used = charts.solid_use[j - i, i]
            if summed:
                share = used / charts.mass[j - i, i] if used else 0.0
                for k in range(0, labels, LANES):
                    lanes = first(labels - k)
                    value = load_some(out, (i, j, k), lanes) * share
                    store_some(out, (i, j, k), where(above(value, 1e-30), value, 0.0), lanes)
            elif used:
                out[i, j, _best_label(spans, i, j, empty, charts.top[j - i, i])] = 1.0
            if empty >= 0:
                out[i, j, empty] = charts.empty_use[j - i, i]


@kernel
def marginals(
    begin: int, end: int, spans: Array, lengths: Array, empty: int, summed: bool, values: Array, out: Array, best: Array
) -> None:
    """Log-partitions, or best scores if not `summed`, into `values`. `empty` is the empty label or −1.

    Unless their rows are empty, the zeroed `out` gets the marginals, and `best` [B,N,N] the best trees' labels.
    """
    charts = new_charts(spans.shape[1])
    for b in range(begin, end):
        n = lengths[b]
        values[b] = 0.0
        if n == 0:
            continue
        if not _sum_labels(spans[b], n, empty, summed, charts, out[b]):
            values[b] = out[b] = math.nan
            charts = new_charts(spans.shape[1])
            continue
        values[b] = infer(n, charts, summed, out.shape[1] + best.shape[1] > 0)
        if out.shape[1]:
            _share_labels(spans[b], n, empty, summed, charts, out[b])
        for w in range(n if best.shape[1] else 0):
            for i in range(n - w):
                if charts.solid_use[w, i]:
                    best[b, i, i + w] = _best_label(spans[b], i, i + w, empty, charts.top[w, i])
                elif charts.empty_use[w, i]:
                    best[b, i, i + w] = empty
