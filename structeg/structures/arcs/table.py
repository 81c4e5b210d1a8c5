"""What the kernels of both kinds of dependency tree share: one sentence's arcs as a table.

A table is [dependent, head], where words count from 1 and the root is 0. Its rows are padded by −inf.
"""

import math
from typing import NamedTuple

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper
from structeg.kernels.simd import LANES, largest, load, maximum, splat, store
from structeg.kernels.vectors import NEVER, aligned, exp, padded


class Sentences(NamedTuple):
    lengths: Array
    multiroot: bool


@allocating
def new_table(n: int) -> Array:
    return aligned(n + 1, padded(n + 1) + LANES)


@helper
def pack(arcs: Array, stride: int, n: int, table: Array) -> bool:
    """Fill a table from contiguous arcs [head, dependent], roots on the diagonal. False means NaN or +inf."""
    sound = True
    for d in range(n):
        for h in range(n):
            table[d + 1, h + 1] = arcs.flat[h * stride + d]
            sound &= arcs.flat[h * stride + d] < math.inf
        table[d + 1, 0] = table[d + 1, d + 1]
        table[d + 1, d + 1] = NEVER
        store(table, (d + 1, n + 1), splat(NEVER))
    return sound


@helper
def unpack(table: Array, n: int, arcs: Array, stride: int) -> None:
    for h in range(n):
        for d in range(n):
            arcs.flat[h * stride + d] = table[d + 1, h + 1]
        arcs.flat[h * stride + h] = table[h + 1, 0]


@helper
def lower(table: Array, n: int, exponentiate: bool, out: Array) -> float:
    """Subtract each row's largest score, which changes every tree alike. Returns the sum of those."""
    shift = 0.0
    for d in range(1, n + 1):
        best = splat(NEVER)
        for h in range(0, n + 1, LANES):
            best = maximum(best, load(table, (d, h)))
        top = largest(best)
        top = top if top > NEVER else 0.0
        shift += top
        for h in range(0, n + 1, LANES):
            lowered = load(table, (d, h)) - top
            store(out, (d, h), exp(lowered) if exponentiate else lowered)
    return shift
