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
from structeg.kernels.simd import LANES, Vector, above, load, maximum, splat, store, where
from structeg.kernels.vectors import NEGLIGIBLE, NEVER, aligned, exp, finite, first, log, padded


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
    stack: Array


@allocating
def new_charts(length: int) -> Charts:
    width = padded(length) + LANES
    block = aligned(9 * length, width).reshape((9, length, width))
    stack = np.zeros((2 * length + 1, 3), np.int64)
    return Charts(block[0], block[1], block[2], block[3], block[4], block[5], block[6], block[7], block[8], stack)


@inline
def _either(a: Vector, b: Vector, summed: bool) -> Vector:
    top = maximum(a, b)
    if not summed or not above(b, NEVER):
        return top
    return finite(top) + log(exp(a - finite(top)) + exp(b - finite(top)))


@inline
def _split(charts: Charts, w: int, a: int, i: int) -> Vector:
    return load(charts.left, (a, i)) + load(charts.right, (w - a - 1, i + a + 1))


@helper
def _inside(n: int, charts: Charts, summed: bool) -> float:
    for w in range(n):
        for i in range(0, n - w, LANES):
            lanes = first(n - w - i)
            inner = splat(NEVER if w else 0.0)
            for a in range(w):
                inner = maximum(_split(charts, w, a, i), inner)
            if summed and w > 1:
                top = where(lanes, finite(inner), math.inf)
                mass = splat(0.0)
                for a in range(w):
                    term = _split(charts, w, a, i) - top
                    if above(term, NEGLIGIBLE):
                        mass += exp(term)
                inner = top + log(mass)
            inner = where(lanes, inner, NEVER)
            solid = load(charts.top, (w, i))
            solid = where(lanes, solid + log(load(charts.mass, (w, i))) if summed else solid, NEVER)
            right = inner + _either(solid, where(lanes, load(charts.empty, (w, i)), NEVER), summed)
            store(charts.solid, (w, i), solid)
            store(charts.inner, (w, i), inner)
            store(charts.right, (w, i), right)
            store(charts.left, (w, i), inner + solid if w else right)
    return charts.right[n - 1, 0]


@helper
def _outside(n: int, charts: Charts) -> None:
    """Until a span's turn, `solid_use` holds its marginal as a left child and `empty_use` that as a right child."""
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
            inner = where(lanes, inner, math.inf)
            for a in range(w if lanes else 0):
                term = _split(charts, w, a, i) - inner
                if above(term, NEGLIGIBLE):
                    share = used * exp(term)
                    place = (w - a - 1, i + a + 1)
                    store(charts.solid_use, (a, i), load(charts.solid_use, (a, i)) + share)
                    store(charts.empty_use, place, load(charts.empty_use, place) + share)


@helper
def _trace(n: int, charts: Charts) -> None:
    """Mark the best tree. The empty label wins a tie, and so does the earlier split."""
    stack = charts.stack
    depth = 1
    stack[0, 0] = n - 1
    stack[0, 1] = 0
    stack[0, 2] = 0
    while depth:
        depth -= 1
        w = stack[depth, 0]
        i = stack[depth, 1]
        is_left = stack[depth, 2]
        if charts.empty[w, i] >= charts.solid[w, i] and not (is_left and w):
            charts.empty_use[w, i] = 1.0
        else:
            charts.solid_use[w, i] = 1.0
        for a in range(w):
            if charts.left[a, i] + charts.right[w - a - 1, i + a + 1] == charts.inner[w, i]:
                stack[depth, 0] = a
                stack[depth, 1] = i
                stack[depth, 2] = 1
                stack[depth + 1, 0] = w - a - 1
                stack[depth + 1, 1] = i + a + 1
                stack[depth + 1, 2] = 0
                depth += 2
                break


@helper
def infer(n: int, charts: Charts, summed: bool, wanted: bool) -> float:
    """The log-partition if `summed`, else the best score; and `solid_use` and `empty_use`, if they are `wanted`.

    The caller fills `empty`, `top` with the best real label's score and, if `summed`, `mass` with Σ exp(score − top).
    """
    value = _inside(n, charts, summed)
    if wanted:
        for w in range(n):
            for i in range(0, n - w + LANES, LANES):
                store(charts.solid_use, (w, i), splat(0.0))
                store(charts.empty_use, (w, i), splat(0.0))
        if value > NEVER and summed:
            _outside(n, charts)
        elif value > NEVER:
            _trace(n, charts)
    return value
