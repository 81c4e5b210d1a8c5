"""Inside-outside and CKY over the spans of one sentence, once each span's labels are summed.

A chart is [width − 1, first word], so one vector holds 16 spans of one width. A span has two scores: `solid` for its
real labels together, and `empty` for the empty label. An empty span of several words is never a left child, which
leaves a tree one derivation.
"""

import math
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline
from structeg.kernels.semirings import LOG, MAX, REAL, choose, divisor, log_plus
from structeg.kernels.simd import LANES, Vector, above, largest, load, maximum, splat, store, total, where
from structeg.kernels.vectors import NEVER, aligned, exp, finite, first, log, padded
from structeg.structures.charts import enter, join, share, split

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


@inline
def _push(stack: Array, depth: int, w: int, i: int, is_left: bool) -> int:
    stack[depth, 0] = w
    stack[depth, 1] = i
    stack[depth, 2] = is_left
    return depth + 1


@helper
def walk(semiring: int, n: int, charts: Charts, uniforms: Array) -> None:
    """Mark a sample in the uses, by 4n `uniforms`; or in `MAX` the best tree.

    The empty label wins a tie, and so does the earlier split.
    """
    _clear_uses(n, charts)
    stack = charts.stack
    depth = _push(stack, 0, n - 1, 0, False)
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
            depth = _push(stack, depth, a, i, True)
            depth = _push(stack, depth, w - a - 1, i + a + 1, False)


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
