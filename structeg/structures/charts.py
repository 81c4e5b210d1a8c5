"""The step that CKY and Eisner's algorithm share: a span joins two children, split after any of its words.

    join(w, i) = ⊕_a left[a, i] ⊗ right[w − 1 − a, i + a + 1]

A chart is [last − first, first], so one vector holds 16 spans of one width. A vector of zeros follows each row's spans.
A span's *use* is its marginal. For a product with the covariance, its *mean* is the expected sum of the direction over
the parts below it, and its *change* is the derivative of its use.
"""

from structeg.arrays import Array
from structeg.kernels.jit import helper, inline
from structeg.kernels.semirings import LOG, REAL, choose, divisor, fraction, times, zero
from structeg.kernels.simd import Vector, above, load, maximum, splat, store, where
from structeg.kernels.vectors import NEGLIGIBLE, NEVER, add_to, exp, finite, first, log

Children = tuple[Array, Array]  # the charts of the left child and of the right


@inline
def _left(charts: Children, w: int, i: int, a: int) -> Vector:
    return load(charts[0], (a, i))


@inline
def _right(charts: Children, w: int, i: int, a: int) -> Vector:
    return load(charts[1], (w - 1 - a, i + a + 1))


@inline
def _both(charts: Children, w: int, i: int, a: int) -> Vector:
    return _left(charts, w, i, a) + _right(charts, w, i, a)


@inline
def _term(semiring: int, charts: Children, w: int, i: int, a: int) -> Vector:
    return times(semiring, _left(charts, w, i, a), _right(charts, w, i, a))


@inline
def _add_to_both(charts: Children, w: int, i: int, a: int, amount: Vector) -> None:
    add_to(charts[0], (a, i), amount)
    add_to(charts[1], (w - 1 - a, i + a + 1), amount)


@inline
def enter(semiring: int, chart: Array, row: int, i: int, value: Vector, count: int) -> None:
    """Store the first `count` lanes, and zeros after them."""
    store(chart, (row, i), where(first(count), value, zero(semiring)))
    store(chart, (row, i + count), splat(zero(semiring)))


@helper
def join(semiring: int, inside: Children, w: int, i: int) -> Vector:
    if semiring == REAL:
        mass = splat(0.0)
        for a in range(w):
            mass += _left(inside, w, i, a) * _right(inside, w, i, a)
        return mass
    top = splat(NEVER)
    for a in range(w):
        top = maximum(_both(inside, w, i, a), top)
    if semiring != LOG or w == 1:
        return top
    top = finite(top)
    mass = splat(0.0)
    for a in range(w):
        term = _both(inside, w, i, a) - top
        if above(term, NEGLIGIBLE):
            mass += exp(term)
    return top + log(mass)


@helper
def share(semiring: int, inside: Children, w: int, i: int, joined: Vector, used: Vector, uses: Children) -> None:
    """Hand the spans' use on to their children."""
    by = divisor(semiring, joined)
    if semiring == REAL:
        by *= used
        for a in range(w):
            _add_to_both(uses, w, i, a, _left(inside, w, i, a) * _right(inside, w, i, a) * by)
    elif above(used, 1e-18):
        for a in range(w):
            term = _both(inside, w, i, a) - by
            if above(term, NEGLIGIBLE):
                _add_to_both(uses, w, i, a, exp(term) * used)


@helper
def join_means(semiring: int, inside: Children, w: int, i: int, joined: Vector, means: Children) -> Vector:
    by = divisor(semiring, joined)
    mean = splat(0.0)
    for a in range(w):
        mean += fraction(semiring, _term(semiring, inside, w, i, a), by) * _both(means, w, i, a)
    return mean


@helper
def share_changes(
    semiring: int,
    inside: Children,
    w: int,
    i: int,
    joined: Vector,
    used: Vector,
    surplus: Vector,
    means: Children,
    changes: Children,
) -> None:
    """Differentiate `share`. `surplus` is the spans' change, less their use times the result of `join_means`."""
    by = divisor(semiring, joined)
    for a in range(w):
        chance = fraction(semiring, _term(semiring, inside, w, i, a), by)
        _add_to_both(changes, w, i, a, chance * (surplus + used * _both(means, w, i, a)))


@helper
def split(semiring: int, inside: Children, w: int, i: int, terms: Array, uniform: float) -> int:
    """Return one span's best split a, or one drawn by its share. `terms` is room to work in."""
    for a in range(w):
        terms[a] = times(semiring, inside[0][a, i], inside[1][w - 1 - a, i + a + 1])
    return choose(semiring, terms[:w], uniform)


@inline
def push(stack: Array, depth: int, w: int, i: int, kind: int) -> int:
    """Put a span of some kind on a walk's stack, and return the new depth."""
    stack[depth, 0] = w
    stack[depth, 1] = i
    stack[depth, 2] = kind
    return depth + 1
