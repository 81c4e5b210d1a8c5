"""The semirings of the CPU kernels, as numbers that a recursion takes for an argument.

`REAL` holds exponentiated scores. It is the quick one, and its caller must test that underflow did not matter.
"""

import math

from structeg.arrays import Array
from structeg.kernels.jit import helper, inline
from structeg.kernels.simd import Vector, above, maximum, splat, where
from structeg.kernels.vectors import NEGLIGIBLE, NEVER, exp, finite, log

REAL = 0
LOG = 1
MAX = 2
_TINY = 1e-300


@inline
def zero(semiring: int) -> float:
    return 0.0 if semiring == REAL else NEVER


@inline
def one(semiring: int) -> float:
    return 1.0 if semiring == REAL else 0.0


@inline
def times(semiring: int, a: Vector, b: Vector) -> Vector:
    """Multiply two vectors, a vector and a number, or two numbers."""
    return a * b if semiring == REAL else a + b


@helper
def log_plus(a: Vector, b: Vector) -> Vector:
    top = finite(maximum(a, b))
    return top + log(exp(a - top) + exp(b - top))


@inline
def divisor(semiring: int, total: Vector) -> Vector:
    """Return the form of a total that `fraction` takes. Every fraction of a total of zero is 0."""
    if semiring == REAL:
        return where(above(total, _TINY), 1.0 / total, 0.0)
    return where(above(total, NEVER), total, math.inf)


@inline
def fraction(semiring: int, term: Vector, by: Vector) -> Vector:
    """Return a term's share of its total, as a plain number. `by` is the total's `divisor`."""
    if semiring == REAL:
        return term * by
    return exp(term - by) if above(term - by, -660.0) else splat(0.0)


@helper
def choose(semiring: int, terms: Array, uniform: float) -> int:
    """Return the first largest term in `MAX`, and else one drawn by its share. This overwrites the terms."""
    best = 0
    for k in range(len(terms)):
        if terms[k] > terms[best]:
            best = k
    if semiring == MAX:
        return best
    top = terms[best]
    mass = 0.0
    for k in range(len(terms)):
        if semiring == LOG:
            terms[k] = math.exp(terms[k] - top) if terms[k] - top > NEGLIGIBLE else 0.0
        mass += terms[k]
    mass *= uniform
    for k in range(len(terms)):
        mass -= terms[k]
        if mass < 0:
            return k
    return best


@helper
def log_total(terms: Array, semiring: int) -> float:
    """Return the terms' logsumexp in `LOG`, and the largest in `MAX`."""
    top = NEVER
    for k in range(len(terms)):
        top = max(top, terms[k])
    if semiring == MAX or top == NEVER:
        return top
    mass = 0.0
    for k in range(len(terms)):
        mass += math.exp(terms[k] - top) if terms[k] - top > -660.0 else 0.0
    return top + math.log(mass)
