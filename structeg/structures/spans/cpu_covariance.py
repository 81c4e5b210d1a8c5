"""The derivative of inside-outside along a direction, in the terms of `cpu.py`."""

from typing import NamedTuple

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline
from structeg.kernels.semirings import LOG, divisor, fraction, log_plus
from structeg.kernels.simd import LANES, Vector, load, splat, store, where
from structeg.kernels.vectors import NEVER, aligned, first, padded
from structeg.structures.charts import join_means, share, share_changes
from structeg.structures.spans.cpu import Charts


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
def new_tangents(n: int) -> Tangents:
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
def derive(n: int, charts: Charts, tangents: Tangents) -> None:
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
