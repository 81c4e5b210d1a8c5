"""Dependency trees on the CPU: a sentence's arcs as a table, Eisner's algorithm on it, and the kernels for batches.

A table is [dependent, head], where words count from 1 and the root is word 0. Its rows are padded by −inf. Spanning
trees share the tables and `batch_kernels`, whose kernels are as `backends/on_cpu.py` describes them.

A complete span hangs from its first word (`right`) or its last (`left`). An open span has an arc between the two.

    between = join(right, left)        open_right = between ⊗ arc(first → last)     right = join(open_right, right)
                                       open_left = between ⊗ arc(last → first)      left = join(left, open_left)

So that all three are the same `join`, the open charts lie one row lower, and `open_left` one column further.
"""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline, kernel
from structeg.kernels.semirings import LOG, MAX, REAL, one, times, zero
from structeg.kernels.simd import LANES, Vector, largest, load, maximum, splat, store
from structeg.kernels.vectors import NEVER, aligned, exp, finite, padded
from structeg.structures.charts import enter, join, join_means, push, share, share_changes, split

# No factor passes 1, so an item is worth at most the number of trees, below e²ⁿ. Underflow takes at most e⁻⁶⁶⁰ from it.
_LEAST_LOG = -610.0
_RIGHT, _LEFT, _BETWEEN = range(3)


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


class Charts(NamedTuple):
    between: Array
    open_right: Array
    open_left: Array
    right: Array
    left: Array


class Workspace(NamedTuple):
    factors: Array  # a table
    inside: Charts
    uses: Charts
    terms: Array
    stack: Array
    no_draws: Array  # zeros, for the walk that draws nothing


@allocating
def new_charts(n: int) -> Charts:
    width = padded(n + 2) + LANES
    block = aligned(5 * (n + 1), width).reshape((5, n + 1, width))
    return Charts(block[0], block[1], block[2], block[3], block[4])


@allocating
def workspace(n: int) -> Workspace:
    stack = np.zeros((n + 2, 3), np.int64)
    return Workspace(new_table(n), new_charts(n), new_charts(n), np.zeros(n + 1), stack, np.zeros(2 * n))


@helper
def _clear(charts: Charts, n: int) -> None:
    for w in range(n + 1):
        for i in range(0, n - w + 1 + LANES, LANES):
            for chart in charts:
                store(chart, (w, i), splat(0.0))


@helper
def _scatter(table: Array, n: int, to_root: float, charts: Charts) -> None:
    """Copy each arc's entry to its open span. `to_root` stands for the arcs that would enter the root."""
    for w in range(1, n + 1):
        charts.open_left[w - 1, 1] = to_root
        charts.open_right[w - 1, 0] = table[w, 0]
        for i in range(1, n + 1 - w):
            charts.open_right[w - 1, i] = table[i + w, i]
            charts.open_left[w - 1, i + 1] = table[i, i + w]


@helper
def _gather(charts: Charts, n: int, table: Array) -> None:
    for w in range(1, n + 1):
        table[w, 0] = charts.open_right[w - 1, 0]
        for i in range(1, n + 1 - w):
            table[i + w, i] = charts.open_right[w - 1, i]
            table[i, i + w] = charts.open_left[w - 1, i + 1]


@helper
def _inside(semiring: int, table: Array, n: int, multiroot: bool, charts: Charts) -> float:
    between, open_right, open_left, right, left = charts
    _scatter(table, n, zero(semiring), charts)
    for i in range(0, n + 1, LANES):
        enter(semiring, right, 0, i, splat(one(semiring)), n + 1 - i)
        enter(semiring, left, 0, i, splat(one(semiring)), n + 1 - i)
    for w in range(1, n + 1):
        for i in range(0, n + 1 - w, LANES):
            count = n + 1 - w - i
            joined = join(semiring, (right, left), w, i)
            enter(semiring, between, w, i, joined, count)
            enter(semiring, open_right, w - 1, i, times(semiring, joined, load(open_right, (w - 1, i))), count)
            enter(semiring, open_left, w - 1, i + 1, times(semiring, joined, load(open_left, (w - 1, i + 1))), count)
            enter(semiring, right, w, i, join(semiring, (open_right, right), w, i), count)
            enter(semiring, left, w, i, join(semiring, (left, open_left), w, i), count)
        if w < n and not multiroot:
            right[w, 0] = zero(semiring)
    return right[n, 0]


@helper
def _summed(table: Array, n: int, multiroot: bool, work: Workspace) -> tuple[float, int]:
    """Return the log-partition, and the semiring in which it leaves the inside charts."""
    shift = lower(table, n, True, work.factors)
    value = math.log(_inside(REAL, work.factors, n, multiroot, work.inside))
    if _LEAST_LOG + 2 * n < value < math.inf:
        return shift + value, REAL
    lower(table, n, False, work.factors)
    return shift + _inside(LOG, work.factors, n, multiroot, work.inside), LOG


@inline
def _of_both_arcs(charts: Charts, w: int, i: int) -> Vector:
    return load(charts.open_right, (w - 1, i)) + load(charts.open_left, (w - 1, i + 1))


@helper
def _outside(semiring: int, n: int, inside: Charts, uses: Charts) -> None:
    between, open_right, open_left, right, left = inside
    _clear(uses, n)
    uses.right[n, 0] = 1.0
    for w in range(n, 0, -1):
        for i in range(0, n + 1 - w, LANES):
            at = (w, i)
            share(
                semiring,
                (open_right, right),
                w,
                i,
                load(right, at),
                load(uses.right, at),
                (uses.open_right, uses.right),
            )
            share(semiring, (left, open_left), w, i, load(left, at), load(uses.left, at), (uses.left, uses.open_left))
            share(semiring, (right, left), w, i, load(between, at), _of_both_arcs(uses, w, i), (uses.right, uses.left))


@helper
def solve(table: Array, n: int, multiroot: bool, work: Workspace, out: Array, wanted: bool) -> float:
    """Return the log-partition. If it is finite, the table `out` gets the marginals if they are `wanted`."""
    value, semiring = _summed(table, n, multiroot, work)
    if wanted and value > NEVER:
        _outside(semiring, n, work.inside, work.uses)
        _gather(work.uses, n, out)
    return value


@helper
def _means(semiring: int, n: int, inside: Charts, direction: Array, means: Charts) -> None:
    between, open_right, open_left, right, left = inside
    _clear(means, n)
    _scatter(direction, n, 0.0, means)
    for w in range(1, n + 1):
        for i in range(0, n + 1 - w, LANES):
            at = (w, i)
            mean = join_means(semiring, (right, left), w, i, load(between, at), (means.right, means.left))
            store(means.between, at, mean)
            store(means.open_right, (w - 1, i), mean + finite(load(means.open_right, (w - 1, i))))
            store(means.open_left, (w - 1, i + 1), mean + finite(load(means.open_left, (w - 1, i + 1))))
            mean = join_means(semiring, (open_right, right), w, i, load(right, at), (means.open_right, means.right))
            store(means.right, at, mean)
            mean = join_means(semiring, (left, open_left), w, i, load(left, at), (means.left, means.open_left))
            store(means.left, at, mean)


@helper
def _changes(semiring: int, n: int, work: Workspace, means: Charts, changes: Charts) -> None:
    between, open_right, open_left, right, left = work.inside
    uses = work.uses
    _clear(changes, n)
    for w in range(n, 0, -1):
        for i in range(0, n + 1 - w, LANES):
            at = (w, i)
            used = load(uses.right, at)
            surplus = load(changes.right, at) - used * load(means.right, at)
            below = (means.open_right, means.right)
            targets = (changes.open_right, changes.right)
            share_changes(semiring, (open_right, right), w, i, load(right, at), used, surplus, below, targets)

            used = load(uses.left, at)
            surplus = load(changes.left, at) - used * load(means.left, at)
            below = (means.left, means.open_left)
            targets = (changes.left, changes.open_left)
            share_changes(semiring, (left, open_left), w, i, load(left, at), used, surplus, below, targets)

            used = _of_both_arcs(uses, w, i)
            surplus = _of_both_arcs(changes, w, i) - used * load(means.between, at)
            below = (means.right, means.left)
            targets = (changes.right, changes.left)
            share_changes(semiring, (right, left), w, i, load(between, at), used, surplus, below, targets)


@helper
def covariance(
    table: Array, n: int, multiroot: bool, work: Workspace, means: Charts, changes: Charts, direction: Array
) -> float:
    """Return the log-partition. If it is finite, multiply the table `direction` by the covariance in place."""
    value, semiring = _summed(table, n, multiroot, work)
    if value > NEVER:
        _outside(semiring, n, work.inside, work.uses)
        _means(semiring, n, work.inside, direction, means)
        _changes(semiring, n, work, means, changes)
        _gather(changes, n, direction)
    return value


@inline
def _push(stack: Array, depth: int, kind: int, w: int, i: int) -> int:
    return push(stack, depth, w, i, kind) if w > 0 else depth


@helper
def _walk(semiring: int, n: int, work: Workspace, uniforms: Array, heads: Array) -> None:
    _, open_right, open_left, right, left = work.inside
    stack = work.stack
    depth = _push(stack, 0, _RIGHT, n, 0)
    for draw in range(2 * n):  # Each arc has a complete span above it, and a pair of them below.
        depth -= 1
        w = stack[depth, 0]
        i = stack[depth, 1]
        kind = stack[depth, 2]
        if kind == _RIGHT:
            a = split(semiring, (open_right, right), w, i, work.terms, uniforms[draw])
            heads[i + a] = i
            depth = _push(stack, depth, _BETWEEN, a + 1, i)
            depth = _push(stack, depth, _RIGHT, w - 1 - a, i + a + 1)
        elif kind == _LEFT:
            a = split(semiring, (left, open_left), w, i, work.terms, uniforms[draw])
            heads[i + a - 1] = i + w
            depth = _push(stack, depth, _LEFT, a, i)
            depth = _push(stack, depth, _BETWEEN, w - a, i + a)
        else:
            a = split(semiring, (right, left), w, i, work.terms, uniforms[draw])
            depth = _push(stack, depth, _RIGHT, a, i)
            depth = _push(stack, depth, _LEFT, w - 1 - a, i + a + 1)


@helper
def best(table: Array, n: int, multiroot: bool, work: Workspace, heads: Array) -> float:
    """Return the best score. If it is finite, `heads` [n] gets its tree."""
    value = _inside(MAX, table, n, multiroot, work.inside)
    if value > NEVER:
        _walk(MAX, n, work, work.no_draws, heads)
    return value


@helper
def samples(table: Array, n: int, multiroot: bool, work: Workspace, uniforms: Array, heads: Array) -> float:
    """Return the log-partition. If it is finite, each row of `heads` gets a sample by that of `uniforms` [S,2n]."""
    value, semiring = _summed(table, n, multiroot, work)
    if value > NEVER:
        for s in range(len(heads)):
            _walk(semiring, n, work, uniforms[s], heads[s])
    return value


Arcs = tuple[Array]  # [B,N,N]


def batch_kernels(module: str) -> tuple[Callable[..., None], Callable[..., None]]:
    """Make the kernels `marginals` and `walks` of a module, from its functions for one table."""
    cpu = sys.modules[module]

    def marginals(begin: int, end: int, layout: Sentences, scores: Arcs, values: Array, out: Arcs) -> None:
        width = scores[0].shape[1]
        work = cpu.workspace(width)
        table = new_table(width)
        found = new_table(width)
        for b in range(begin, end):
            n = layout.lengths[b]
            if not pack(scores[0][b % len(scores[0])], width, n, table):
                values[b] = math.nan
            elif n:
                value = values[b] = cpu.solve(table, n, layout.multiroot, work, found, len(out[0]) > 0)
                if len(out[0]) and value > NEVER:
                    unpack(found, n, out[0][b], width)

    def walks(
        begin: int,
        end: int,
        layout: Sentences,
        scores: Arcs,
        semiring: int,
        uniforms: Array,
        values: Array,
        heads: Array,
    ) -> None:
        width = scores[0].shape[1]
        work = cpu.workspace(width)
        table = new_table(width)
        for b in range(begin, end):
            n = layout.lengths[b]
            if not pack(scores[0][b % len(scores[0])], width, n, table):
                values[b] = math.nan
            elif n and semiring == LOG:
                values[b] = cpu.samples(table, n, layout.multiroot, work, uniforms[b], heads[b])
            elif n:
                values[b] = cpu.best(table, n, layout.multiroot, work, heads[b, 0])

    marginals.__module__ = walks.__module__ = module
    return kernel(marginals), kernel(walks)


marginals, walks = batch_kernels(__name__)


@kernel
def covariances(
    begin: int, end: int, layout: Sentences, scores: Arcs, direction: Arcs, values: Array, out: Arcs
) -> None:
    width = scores[0].shape[1]
    work = workspace(width)
    means = new_charts(width)
    changes = new_charts(width)
    table = new_table(width)
    found = new_table(width)
    for b in range(begin, end):
        n = layout.lengths[b]
        if not pack(scores[0][b % len(scores[0])], width, n, table):
            values[b] = math.nan
        elif n:
            pack(direction[0][b], width, n, found)
            if covariance(table, n, layout.multiroot, work, means, changes, found) > NEVER:
                unpack(found, n, out[0][b], width)
