"""What Triton kernels share: named types, and a semiring's sum over a long axis, a tile at a time, with its derivative.

Sums are float64, so that long structures and huge scores lose nothing. Only the differences between terms are
exponentiated, and for those float32 is enough unless the scores are float64.

A recursion names its terms by a function `TERMS(given, row, column, TASK)`, which is −inf outside their range.
`total` sums them over the rows. `divide` hands a sum's marginal, its *use*, to `GIVE(given, row, column, share, TASK)`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor  # An array's address. The host passes a torch tensor for it.
Tile: TypeAlias = tl.tensor  # A block of numbers that a program holds in registers.
Scalar: TypeAlias = tl.tensor  # One number of a program, such as a size.

NEVER = tl.constexpr(-math.inf)
INFINITE = tl.constexpr(math.inf)
IGNORED = tl.constexpr(-100)


class Task(NamedTuple):
    """A task says what a kernel is compiled for."""

    summed: bool = True  # whether ⊕ is logsumexp, or else max
    gradient: bool = False  # whether it writes the marginals
    decode: bool = False  # whether it writes the best labels
    loss: bool = False  # whether it reads gold labels, and subtracts their score and indicator
    cost: bool = False  # whether it adds the structure's usual cost
    double: bool = False  # whether the scores are float64
    stepwise: bool = False  # whether a chain has transitions for each step
    rows: int = 32  # of a tile
    columns: int = 64


def kernel(function: Callable[..., None]) -> triton.JITFunction:
    """Compile with `triton.jit`, so that one compilation serves all values of the `int` arguments."""
    sizes = [name for name, kind in function.__annotations__.items() if kind in (int, tl.int64)]
    return triton.jit(function, do_not_specialize=sizes)


@triton.jit
def flag(condition: Tile) -> Tile:
    """Let a scalar condition meet a vector. The interpreter broadcasts a comparison in its operands' type."""
    return tl.where(condition, True, False)


@triton.jit
def nan_if(condition: Tile, x: Tile) -> Tile:
    """Put NaN where the condition holds. Triton refuses a global NaN, which never equals its compiled value."""
    return tl.where(condition, float("nan"), x)


@triton.jit
def finite(x: Tile) -> Tile:
    return tl.where(x > NEVER, x, 0.0)


@triton.jit
def narrowed(x: Tile, TASK: tl.constexpr) -> Tile:
    return x.to(tl.float64 if TASK.double else tl.float32)


@triton.jit
def exp(x: Tile, TASK: tl.constexpr) -> Tile:
    return tl.exp(narrowed(x, TASK))


@triton.jit
def log(x: Tile) -> Tile:
    """Return the logarithm of a mass beside a maximum. Where the mass is 0, that maximum is −inf already."""
    return tl.log(tl.where(x > 0, x, 1.0))


@triton.jit
def load_scores(pointers: Pointer, inside: Tile, TASK: tl.constexpr) -> Tile:
    """Load scores of any floating-point type, with −inf for those that are not `inside`."""
    return tl.where(inside, narrowed(tl.load(pointers, inside, 0.0), TASK), NEVER)


@triton.jit
def add(pointers: Pointer, amounts: Tile) -> None:
    """Add atomically. Lanes that add 0 may point anywhere."""
    pointers, amounts = tl.broadcast(pointers, amounts)
    tl.atomic_add(pointers, amounts.to(pointers.dtype.element_ty), amounts != 0, sem="relaxed")


@triton.jit
def plus(a: Tile, b: Tile, TASK: tl.constexpr) -> Tile:
    top = tl.maximum(a, b)
    if TASK.summed:
        top += tl.log(1 + exp(tl.minimum(a, b) - finite(top), TASK))
    return top


@triton.jit
def total(
    TERMS: tl.constexpr, given: tl.tuple, count: Scalar, columns: Tile, ROWS: tl.constexpr, TASK: tl.constexpr
) -> Tile:
    """Return each column's ⊕ over `count` rows."""
    top = tl.full(columns.shape, NEVER, tl.float64)
    mass = narrowed(tl.zeros(columns.shape, tl.float32), TASK)
    for first in range(0, count, ROWS):
        terms = TERMS(given, first + tl.arange(0, ROWS)[:, None], columns[None, :], TASK)
        higher = tl.maximum(top, tl.max(terms, 0))
        if TASK.summed:
            shift = finite(higher)
            mass = mass * exp(top - shift, TASK) + tl.sum(exp(terms - shift[None, :], TASK), 0)
        top = higher
    return top + log(mass) if TASK.summed else top


@triton.jit
def divide(
    TERMS: tl.constexpr,
    GIVE: tl.constexpr,
    given: tl.tuple,
    count: Scalar,
    columns: Tile,
    whole: Tile,
    used: Tile,
    ROWS: tl.constexpr,
    TASK: tl.constexpr,
) -> None:
    """Share each column's use among its terms, whose `total` is `whole`. Under max, the first best gets all."""
    used = narrowed(used, TASK)
    for first in range(0, count, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        terms = TERMS(given, rows, columns[None, :], TASK)
        if TASK.summed:
            shares = used[None, :] * exp(tl.where(used[None, :] > 0, terms - finite(whole)[None, :], NEVER), TASK)
        else:
            best = tl.min(tl.where(terms == whole[None, :], rows, count), 0)
            shares = tl.where((rows == best[None, :]) & (rows < count), used[None, :], 0.0)
            used = tl.where(best < count, 0.0, used)
        GIVE(given, rows, columns[None, :], shares, TASK)


@triton.jit
def fill(pointer: Pointer, size: Scalar, value: Scalar) -> None:
    for first in range(0, size, 1024):
        places = first + tl.arange(0, 1024)
        tl.store(pointer + places, value, places < size)
