"""Inside-outside, its derivative along a direction, and CKY over a sentence's spans, once their labels are summed.

A chart is [width − 1, first word], so one vector holds 16 spans of one width. A span has two scores: `solid` for its
real labels together, and `empty` for the empty label. An empty span of several words is never a left child, which
leaves a tree one derivation. The kernels take a padded batch [B,N,N,L], as `backends/on_cpu.py` describes them.
"""

import math
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline, kernel
from structeg.kernels.semirings import LOG, MAX, REAL, choose, divisor, fraction, log_plus
from structeg.kernels.simd import LANES, Vector, above, largest, load, maximum, splat, store, total, where
from structeg.kernels.vectors import (
    NEVER,
    aligned,
    exp,
    finite,
    first,
    is_sound,
    load_scores,
    log,
    padded,
    store_scores,
)
from structeg.structures.charts import enter, join, join_means, push, share, share_changes, split

# No factor passes 2, so a span is worth less than e³ⁿ. Underflow takes at most e⁻⁶⁶⁰ from it.
_LEAST_LOG = -610.0


class Charts(NamedTuple):
    solid: Array
    empty: Array
    inner: Array  # the span's subtrees, without its own label
    left: Array  # the same with its label, as a left child
    right: Array
    solid_use: Array  # the marginals of `solid`
    empty_use: Array
    top: Array  # for the caller, which sums the labels
    mass: Array
    solid_factor: Array
    empty_factor: Array
    stack: Array
    terms: Array
    no_draws: Array  # zeros, for the walk that draws nothing


@allocating
def new_charts(length: int) -> Charts:
    width = padded(length) + LANES
    block = aligned(11 * length, width).reshape((11, length, width))
    stack = np.zeros((2 * length + 1, 3), np.int64)
    return Charts(
        block[0],
        block[1],
        block[2],
        block[3],
        block[4],
        block[5],
        block[6],
        block[7],
        block[8],
        block[9],
        block[10],
        stack,
        np.zeros(length + 2),
        np.zeros(4 * length),
    )


@inline
def _either(a: Vector, b: Vector, semiring: int) -> Vector:
    return log_plus(a, b) if semiring == LOG and above(b, NEVER) else maximum(a, b)


@helper
def _inside(n: int, charts: Charts, semiring: int) -> float:
    for w in range(n):
        for i in range(0, n - w, LANES):
            lanes = first(n - w - i)
            inner = join(semiring, (charts.left, charts.right), w, i) if w else splat(0.0)
            inner = where(lanes, inner, NEVER)
            solid = load(charts.top, (w, i))
            solid = where(lanes, solid + log(load(charts.mass, (w, i))) if semiring == LOG else solid, NEVER)
            right = inner + _either(solid, where(lanes, load(charts.empty, (w, i)), NEVER), semiring)
            store(charts.solid, (w, i), solid)
            store(charts.inner, (w, i), inner)
            store(charts.right, (w, i), right)
            store(charts.left, (w, i), inner + solid if w else right)
    return charts.right[n - 1, 0]


@helper
def _clear_uses(n: int, charts: Charts) -> None:
    for w in range(n):
        for i in range(0, n - w + LANES, LANES):
            store(charts.solid_use, (w, i), splat(0.0))
            store(charts.empty_use, (w, i), splat(0.0))


@helper
def _outside(n: int, charts: Charts) -> None:
    """Find the uses. Until a span's turn, `solid_use` and `empty_use` hold its marginals as left and right child."""
    charts.empty_use[n - 1, 0] = 1.0
    for w in range(n - 1, -1, -1):
        for i in range(0, n - w, LANES):
            as_right = load(charts.empty_use, (w, i))
            used = load(charts.solid_use, (w, i)) + as_right
            lanes = above(used, 1e-18) & first(n - w - i)
            inner = load(charts.inner, (w, i))
            free = as_right if w else used
            whole = load(charts.right, (w, i)) - inner
            empty = where(lanes, free * exp(load(charts.empty, (w, i)) - whole), 0.0)
            solid = where(lanes, free * exp(load(charts.solid, (w, i)) - whole), 0.0)
            store(charts.empty_use, (w, i), empty)
            store(charts.solid_use, (w, i), where(lanes, load(charts.solid_use, (w, i)), 0.0) + solid if w else solid)
            if lanes and w:
                uses = (charts.solid_use, charts.empty_use)
                share(LOG, (charts.left, charts.right), w, i, where(lanes, inner, NEVER), where(lanes, used, 0.0), uses)


@helper
def _rescaled_inside(n: int, charts: Charts) -> float:
    """Run `_inside` on exponentials, or return NaN if underflow could matter. Only `solid` stays in log space.

    Every tree has each word, and n − 1 wider spans. So each word's scores get a shift, and the others share one.
    """
    highest = splat(NEVER)
    for w in range(n):
        for i in range(0, n - w, LANES):
            lanes = first(n - w - i)
            solid = where(lanes, load(charts.top, (w, i)) + log(load(charts.mass, (w, i))), NEVER)
            store(charts.solid, (w, i), solid)
            highest = maximum(highest, where(lanes if w else 0, maximum(solid, load(charts.empty, (w, i))), NEVER))
    common = largest(highest)
    value = common * (n - 1) if n > 1 else 0.0
    for w in range(n):
        for i in range(0, n - w, LANES):
            lanes = first(n - w - i)
            solid = load(charts.solid, (w, i))
            empty = where(lanes, load(charts.empty, (w, i)), NEVER)
            shift = finite(splat(common) if w else maximum(solid, empty))
            value += 0.0 if w else total(shift)
            solid = exp(solid - shift)
            empty = exp(empty - shift) if above(empty, NEVER) else splat(0.0)
            inner = join(REAL, (charts.left, charts.right), w, i) if w else splat(1.0)
            store(charts.solid_factor, (w, i), solid)
            store(charts.empty_factor, (w, i), empty)
            enter(REAL, charts.inner, w, i, inner, n - w - i)
            enter(REAL, charts.right, w, i, inner * (solid + empty), n - w - i)
            enter(REAL, charts.left, w, i, inner * (solid if w else solid + empty), n - w - i)
    rest = math.log(charts.right[n - 1, 0])
    return value + rest if _LEAST_LOG + 3 * n < rest < math.inf else math.nan


@helper
def _rescaled_outside(n: int, charts: Charts) -> None:
    """Find the uses as `_outside` does, after `_rescaled_inside`."""
    charts.empty_use[n - 1, 0] = 1.0
    for w in range(n - 1, -1, -1):
        for i in range(0, n - w, LANES):
            at = (w, i)
            as_left = load(charts.solid_use, at)
            as_right = load(charts.empty_use, at)
            solid = load(charts.solid_factor, at)
            empty = load(charts.empty_factor, at)
            free = (as_right if w else as_left + as_right) * divisor(REAL, solid + empty)
            store(charts.empty_use, at, _noticeable(free * empty))
            store(charts.solid_use, at, _noticeable(as_left + free * solid if w else free * solid))
            uses = (charts.solid_use, charts.empty_use)
            share(REAL, (charts.left, charts.right), w, i, load(charts.inner, at), as_left + as_right, uses)


@inline
def _noticeable(use: Vector) -> Vector:
    """Round a negligible use to 0, so that callers skip its span."""
    return where(above(use, 1e-30), use, 0.0)


@helper
def walk(semiring: int, n: int, charts: Charts, uniforms: Array) -> None:
    """Mark a sample in the uses, by 4n `uniforms`; or in `MAX` the best tree.

    The empty label wins a tie, and so does the earlier split.
    """
    _clear_uses(n, charts)
    stack = charts.stack
    depth = push(stack, 0, n - 1, 0, False)
    for node in range(2 * n - 1):
        depth -= 1
        w = stack[depth, 0]
        i = stack[depth, 1]
        is_left = stack[depth, 2]
        charts.terms[0] = NEVER if is_left and w else charts.empty[w, i]
        charts.terms[1] = charts.solid[w, i]
        if choose(semiring, charts.terms[:2], uniforms[2 * node]):
            charts.solid_use[w, i] = 1.0
        else:
            charts.empty_use[w, i] = 1.0
        if w:
            a = split(semiring, (charts.left, charts.right), w, i, charts.terms, uniforms[2 * node + 1])
            depth = push(stack, depth, a, i, True)
            depth = push(stack, depth, w - a - 1, i + a + 1, False)


@helper
def infer(n: int, charts: Charts, semiring: int, wanted: bool) -> float:
    """Return the log-partition in `LOG`, else the best score. Fill `solid_use` and `empty_use` if `wanted`.

    The caller fills `empty`, `top` with the best real label's score and, in `LOG`, `mass` with Σ exp(score − top).
    Unless the uses are wanted, the charts are left in log space.
    """
    if semiring == LOG and wanted:
        value = _rescaled_inside(n, charts)
        if not math.isnan(value):
            _clear_uses(n, charts)
            _rescaled_outside(n, charts)
            return value
    value = _inside(n, charts, semiring)
    if wanted and value > NEVER and semiring == MAX:
        walk(MAX, n, charts, charts.no_draws)
    elif wanted:
        _clear_uses(n, charts)
        if value > NEVER:
            _outside(n, charts)
    return value


class Tangents(NamedTuple):
    """These charts hold derivatives. The caller fills the first two, and reads the last three."""

    solid_mean: Array
    empty_mean: Array
    inner_mean: Array
    means: tuple[Array, Array]  # as a left child and as a right child
    uses: tuple[Array, Array]
    changes: tuple[Array, Array]
    solid_chance: Array  # where the span may be empty
    empty_chance: Array
    solid_use: Array
    solid_change: Array
    empty_change: Array


@allocating
def _new_tangents(n: int) -> Tangents:
    width = padded(n) + LANES
    x = aligned(14 * n, width).reshape((14, n, width))
    return Tangents(x[0], x[1], x[2], (x[3], x[4]), (x[5], x[6]), (x[7], x[8]), x[9], x[10], x[11], x[12], x[13])


@inline
def _within(chart: Array, n: int, w: int, i: int) -> Vector:
    return where(first(n - w - i), load(chart, (w, i)), NEVER)


@inline
def _label_mean(tangents: Tangents, at: tuple[int, int]) -> Vector:
    solid = load(tangents.solid_chance, at) * load(tangents.solid_mean, at)
    return solid + load(tangents.empty_chance, at) * load(tangents.empty_mean, at)


@helper
def _means(n: int, charts: Charts, tangents: Tangents) -> None:
    for w in range(n):
        for i in range(0, n - w, LANES):
            at = (w, i)
            solid = _within(charts.solid, n, w, i)
            empty = _within(charts.empty, n, w, i)
            by = divisor(LOG, log_plus(solid, empty))
            store(tangents.solid_chance, at, fraction(LOG, solid, by))
            store(tangents.empty_chance, at, fraction(LOG, empty, by))
            inner = join_means(LOG, (charts.left, charts.right), w, i, _within(charts.inner, n, w, i), tangents.means)
            store(tangents.inner_mean, at, inner)
            store(tangents.means[0], at, inner + (load(tangents.solid_mean, at) if w else _label_mean(tangents, at)))
            store(tangents.means[1], at, inner + _label_mean(tangents, at))


@helper
def _derive(n: int, charts: Charts, tangents: Tangents) -> None:
    """Differentiate the marginals along the direction, after an inside pass whose total is finite."""
    _means(n, charts, tangents)
    children = (charts.left, charts.right)
    uses = tangents.uses
    changes = tangents.changes
    uses[1][n - 1, 0] = 1.0
    for w in range(n - 1, -1, -1):
        for i in range(0, n - w, LANES):
            at = (w, i)
            used = load(uses[0], at) + load(uses[1], at)
            change = load(changes[0], at) + load(changes[1], at)
            # A left child of several words is bound to be solid, and any other span is free to choose.
            bound = load(uses[0], at) if w else splat(0.0)
            bound_change = load(changes[0], at) if w else splat(0.0)
            free = load(uses[1], at) if w else used
            surplus = (load(changes[1], at) if w else change) - free * _label_mean(tangents, at)
            solid = load(tangents.solid_chance, at)
            store(tangents.solid_use, at, bound + solid * free)
            store(tangents.solid_change, at, bound_change + solid * (surplus + free * load(tangents.solid_mean, at)))
            store(
                tangents.empty_change,
                at,
                load(tangents.empty_chance, at) * (surplus + free * load(tangents.empty_mean, at)),
            )
            inner = _within(charts.inner, n, w, i)
            share(LOG, children, w, i, inner, used, uses)
            surplus = change - used * load(tangents.inner_mean, at)
            share_changes(LOG, children, w, i, inner, used, surplus, tangents.means, changes)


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
        tangents = _new_tangents(n)
        for i in range(n):
            for j in range(i, n):
                mean = splat(0.0)
                for k in range(0, labels, LANES):
                    mean += load(shares, (_row(i, j), k)) * finite(_real(along, i, j, k, empty))
                tangents.solid_mean[j - i, i] = total(mean) / max(charts.mass[j - i, i], 1.0)
                tangents.empty_mean[j - i, i] = along[i, j, empty] if charts.empty[j - i, i] > NEVER else 0.0
        _derive(n, charts, tangents)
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
