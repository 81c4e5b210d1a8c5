"""Arithmetic on vectors, and on matrices whose rows are padded to a whole number of them."""

import math

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline
from structeg.kernels.simd import (
    LANES,
    Vector,
    above,
    exponent,
    largest,
    load,
    load_some,
    maximum,
    minimum,
    power_of_two,
    splat,
    store,
    store_some,
    total,
    where,
)

NEVER = -math.inf
NEGLIGIBLE = -40.0  # A term this far below the largest cannot change a float64 sum.
_ROUNDER = 1.5 * 2.0**52
_LN2_HIGH = 0.693147180369123816490
_LN2_LOW = 1.90821492927058770002e-10
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(12, -1, -1))
_ATANH_SERIES = tuple(2 / n for n in range(19, 0, -2))


@inline
def padded(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@allocating
def aligned(rows: int, width: int) -> Array:
    """Allocate a zeroed matrix on a cache line, so that no vector straddles more lines than it must."""
    return on_cache_line(np.zeros(rows * width + LANES), rows, width)


@allocating
def on_cache_line(flat: Array, rows: int, width: int) -> Array:
    """Return a matrix within `flat`, which has a vector to spare."""
    skip = -np.int64(flat.ctypes.data) % 64 // flat.itemsize
    return flat[skip : skip + rows * width].reshape((rows, width))


@inline
def first(count: int) -> int:
    """Return the set of the first `count` lanes, or all of them."""
    return (1 << min(count, LANES)) - 1


@inline
def finite(x: Vector) -> Vector:
    """Put 0 in place of −inf, for products in which 0·(−inf) is 0."""
    return where(above(x, NEVER), x, 0.0)


@inline
def shrunk(x: Vector, threshold: float) -> Vector:
    """Move each lane toward 0 by the threshold, and no further than to 0."""
    return x - minimum(maximum(x, -threshold), threshold) if threshold else x


@inline
def exp(x: Vector) -> Vector:
    """Return eˣ to within a few units in the last place, for x ≤ 700. Below −660 it is 0."""
    rounded = x * 1.4426950408889634 + _ROUNDER
    n = rounded - _ROUNDER
    rest = x - n * _LN2_HIGH - n * _LN2_LOW
    series = splat(0.0)
    for coefficient in _EXP_SERIES:
        series = series * rest + coefficient
    return where(above(-660.0, x), 0.0, series * power_of_two(rounded))


@inline
def log(x: Vector) -> Vector:
    """Return ln x, for x that is 0 or a normal number."""
    n = exponent(x * 1.4142135623730951) - 1023.0
    mantissa = x * power_of_two(_ROUNDER - n)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = splat(0.0)
    for coefficient in _ATANH_SERIES:
        series = series * square + coefficient
    return where(above(x, 0.0), n * 0.6931471805599453 + series * ratio, NEVER)


@inline
def peak(matrix: Array, begin: int, end: int) -> float:
    """Return the largest entry in rows `begin` to `end`."""
    best = splat(NEVER)
    for place in range(begin * matrix.shape[1], end * matrix.shape[1], LANES):
        best = maximum(best, load(matrix, place))
    return largest(best)


@helper
def fill(matrix: Array, begin: int, end: int, value: float) -> None:
    for place in range(begin * matrix.shape[1], end * matrix.shape[1], LANES):
        store(matrix, place, value)


@helper
def multiply(left: Array, right: Array, out: Array) -> None:
    """Set out = left @ right. `left` may have any strides; four of its rows share each load from `right`."""
    rows, inner = left.shape
    for k in range(0, right.shape[1], LANES):
        for r0 in range(0, rows, 4):
            r1 = min(r0 + 1, rows - 1)
            r2 = min(r0 + 2, rows - 1)
            r3 = min(r0 + 3, rows - 1)
            a = b = c = d = splat(0.0)
            for i in range(inner):
                shared = load(right, (i, k))
                a += shared * left[r0, i]
                b += shared * left[r1, i]
                c += shared * left[r2, i]
                d += shared * left[r3, i]
            store(out, (r0, k), a)
            store(out, (r1, k), b)
            store(out, (r2, k), c)
            store(out, (r3, k), d)


@helper
def combine(a: Array, times_a: float, b: Array, times_b: float, out: Array) -> None:
    """Set out = times_a · a + times_b · b."""
    for place in range(0, out.size, LANES):
        store(out, place, load(a, place) * times_a + load(b, place) * times_b)


@inline
def copy(source: Array, out: Array) -> None:
    combine(source, 1.0, source, 0.0, out)


@helper
def dot(a: Array, b: Array) -> float:
    found = splat(0.0)
    for place in range(0, a.size, LANES):
        found += load(a, place) * load(b, place)
    return total(found)


@inline
def add_to(array: Array, index: tuple[int, ...], x: Vector) -> None:
    store(array, index, load(array, index) + x)


@inline
def load_scores(array: Array, index: tuple[int, ...], count: int) -> Vector:
    """Load `count` values from an array without padding, with −inf in the lanes after them."""
    return load(array, index) if count >= LANES else where(first(count), load_some(array, index, first(count)), NEVER)


@inline
def store_scores(array: Array, index: tuple[int, ...], x: Vector, count: int) -> None:
    """Store the first `count` lanes into an array without padding."""
    if count >= LANES:
        store(array, index, x)
    else:
        store_some(array, index, x, first(count))


@inline
def is_sound(x: Vector) -> bool:
    """Return whether no lane is NaN or +inf."""
    return above(math.inf, x) == first(LANES)
