"""Inside-outside and CKY over the spans of one sentence, once each span's labels are summed.

A chart is [width − 1, first word], so one vector holds 16 spans of one width. A span has two scores: `solid` for its
real labels together, and `empty` for the empty label. An empty span of several words is never a left child, which
leaves a tree one derivation.
"""

import math
from typing import NamedTuple

import numpy as np

from structeg.kernels.cpu.jit import Array, allocating, helper, inline
from structeg.kernels.cpu.simd import LANES, Vector, above, load, maximum, splat, store, where
from structeg.kernels.cpu.vectors import NEGLIGIBLE, NEVER, aligned, exp, finite, first, log, padded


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
def charts(length: int) -> Charts:
    n, c = length, aligned(9 * length, padded(length) + LANES)
    return Charts(
        c[:n], c[n : 2 * n], c[2 * n : 3 * n], c[3 * n : 4 * n], c[4 * n : 5 * n], c[5 * n : 6 * n],
        c[6 * n : 7 * n], c[7 * n : 8 * n], c[8 * n :], np.zeros((2 * n + 1, 3), np.int64),
    )  # fmt: skip


@inline
def _either(a: Vector, b: Vector, summed: bool) -> Vector:
    top = maximum(a, b)
    if not summed or not above(b, NEVER):
        return top
    return finite(top) + log(exp(a - finite(top)) + exp(b - finite(top)))


@inline
def _split(c: Charts, w: int, a: int, i: int) -> Vector:
    return load(c.left, (a, i)) + load(c.right, (w - a - 1, i + a + 1))


@helper
def _inside(n: int, c: Charts, summed: bool) -> float:
    for w in range(n):
        for i in range(0, n - w, LANES):
            lanes, inner = first(n - w - i), splat(NEVER if w else 0.0)
            for a in range(w):
                inner = maximum(_split(c, w, a, i), inner)
            if summed and w > 1:
                top, mass = where(lanes, finite(inner), math.inf), splat(0.0)
                for a in range(w):
                    term = _split(c, w, a, i) - top
                    if above(term, NEGLIGIBLE):
                        mass += exp(term)
                inner = top + log(mass)
            inner, solid = where(lanes, inner, NEVER), load(c.top, (w, i))
            solid = where(lanes, solid + log(load(c.mass, (w, i))) if summed else solid, NEVER)
            right = inner + _either(solid, where(lanes, load(c.empty, (w, i)), NEVER), summed)
            store(c.solid, (w, i), solid)
            store(c.inner, (w, i), inner)
            store(c.right, (w, i), right)
            store(c.left, (w, i), inner + solid if w else right)
    return c.right[n - 1, 0]


@helper
def _outside(n: int, c: Charts) -> None:
    """Until a span's turn, `solid_use` holds its marginal as a left child and `empty_use` that as a right child."""
    c.empty_use[n - 1, 0] = 1.0
    for w in range(n - 1, -1, -1):
        for i in range(0, n - w, LANES):
            as_right = load(c.empty_use, (w, i))
            used = load(c.solid_use, (w, i)) + as_right
            lanes = above(used, 1e-18) & first(n - w - i)
            inner, free = load(c.inner, (w, i)), as_right if w else used
            whole = load(c.right, (w, i)) - inner
            empty = where(lanes, free * exp(load(c.empty, (w, i)) - whole), 0.0)
            solid = where(lanes, free * exp(load(c.solid, (w, i)) - whole), 0.0)
            store(c.empty_use, (w, i), empty)
            store(c.solid_use, (w, i), where(lanes, load(c.solid_use, (w, i)), 0.0) + solid if w else solid)
            inner = where(lanes, inner, math.inf)
            for a in range(w if lanes else 0):
                term = _split(c, w, a, i) - inner
                if above(term, NEGLIGIBLE):
                    share, place = used * exp(term), (w - a - 1, i + a + 1)
                    store(c.solid_use, (a, i), load(c.solid_use, (a, i)) + share)
                    store(c.empty_use, place, load(c.empty_use, place) + share)


@helper
def _trace(n: int, c: Charts) -> None:
    """Mark the best tree. The empty label wins a tie, and so does the earlier split."""
    stack, depth = c.stack, 1
    stack[0, 0], stack[0, 1], stack[0, 2] = n - 1, 0, 0
    while depth:
        depth -= 1
        w, i, is_left = stack[depth, 0], stack[depth, 1], stack[depth, 2]
        if c.empty[w, i] >= c.solid[w, i] and not (is_left and w):
            c.empty_use[w, i] = 1.0
        else:
            c.solid_use[w, i] = 1.0
        for a in range(w):
            if c.left[a, i] + c.right[w - a - 1, i + a + 1] == c.inner[w, i]:
                stack[depth, 0], stack[depth, 1], stack[depth, 2] = a, i, 1
                stack[depth + 1, 0], stack[depth + 1, 1], stack[depth + 1, 2] = w - a - 1, i + a + 1, 0
                depth += 2
                break


@helper
def infer(n: int, c: Charts, summed: bool, wanted: bool) -> float:
    """The log-partition if `summed`, else the best score; and `solid_use` and `empty_use`, if they are `wanted`.

    The caller fills `empty`, `top` with the best real label's score and, if `summed`, `mass` with Σ exp(score − top).
    """
    value = _inside(n, c, summed)
    if wanted:
        for w in range(n):
            for i in range(0, n - w + LANES, LANES):
                store(c.solid_use, (w, i), splat(0.0))
                store(c.empty_use, (w, i), splat(0.0))
        if value > NEVER and summed:
            _outside(n, c)
        elif value > NEVER:
            _trace(n, c)
    return value
