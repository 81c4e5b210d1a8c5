"""The dense inputs' part of Φ and of its transpose.

Labels are too few to fill a vector, so these products run along the inputs, on a transposed copy of the dense weights.
It has a row for each *output* of an item: its `height` × K parts.
"""

from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline
from structeg.kernels.simd import LANES, Vector, like, load, load_some, prefetch, store, total, where
from structeg.kernels.vectors import first, on_cache_line, padded, shrunk
from structeg.linear.matrix import FIXED_POINT_STEP, FeatureMatrix

_TILE = 3  # Three by three sums fill the registers.
Three = tuple[Vector, Vector, Vector]
Places = tuple[tuple[int, int], ...]


class DenseMap(NamedTuple):
    """A dense map leads from each row of `inputs` to `height` × `columns` outputs."""

    inputs: Array
    starts: Array  # [examples + 1]: where each example's rows begin
    height: int
    columns: int
    unit: float  # what an input of 1 is worth


class DenseWeights(NamedTuple):
    """The weights and their changes are [outputs, D] in the matrix's precision, padded with zeros to whole tiles."""

    values: Array
    changes: Array  # since the copy was made. They are added up apart, since `values` would round them coarsely.


@allocating
def dense_map(matrix: FeatureMatrix, columns: int) -> DenseMap:
    unit = FIXED_POINT_STEP if matrix.dense.itemsize == 2 else 1.0
    return DenseMap(matrix.dense, matrix.dense_starts, matrix.heights[0], columns, unit)


@allocating
def transposed(linear: DenseMap, weights: Array, precision: Array) -> DenseWeights:
    """Return a copy of the last D × outputs weights, in the dtype of `precision`."""
    inputs = linear.inputs.shape[1]
    rows = _whole_tiles(_count_outputs(linear)) if inputs else 0
    width = _whole_tiles(padded(inputs) // LANES) * LANES
    both = on_cache_line(np.zeros(2 * rows * width + LANES, precision.dtype), 2 * rows, width)
    for d in range(inputs):
        for output in range(_count_outputs(linear)):
            both[output, d] = weights[_weight_place(linear, weights, d, output)]
    return DenseWeights(both[:rows], both[rows:])


@helper
def write_back(linear: DenseMap, copy: DenseWeights, weights: Array) -> None:
    for d in range(linear.inputs.shape[1]):
        for output in range(_count_outputs(linear)):
            weights[_weight_place(linear, weights, d, output)] += copy.changes[output, d]


@helper
def add_scores(linear: DenseMap, i: int, upcoming: int, weights: Array, threshold: float, out: Array) -> None:
    """Add inputs @ S(weights)ᵀ to `out`. Meanwhile fetch the upcoming example's inputs, which takes as long."""
    fetched = linear.starts[upcoming] * linear.inputs.shape[1]
    fetch_end = linear.starts[upcoming + 1] * linear.inputs.shape[1]
    begin = linear.starts[i]
    end = linear.starts[i + 1]
    height = linear.height
    zero = like(weights, 0.0)
    for output in range(0, len(weights), _TILE):
        places = _places(linear, output)
        count = _count_outputs(linear) - output
        if linear.inputs.shape[1] <= LANES and not threshold:  # Tiles would only spill the registers.
            w = _weight(weights, output, 0), _weight(weights, output + 1, 0), _weight(weights, output + 2, 0)
            for item in range(begin, end):
                x = _inputs(linear, item, 0)
                _add_totals((w[0] * x, w[1] * x, w[2] * x), linear.unit, count, out, (item - begin) * height, places)
            continue
        for item in range(begin, end, _TILE):
            second = min(item + 1, end - 1)
            third = min(item + 2, end - 1)
            a = b = c = zero, zero, zero
            for d in range(0, linear.inputs.shape[1], LANES):
                prefetch(linear.inputs, (0, fetched))
                fetched = min(fetched + LANES, fetch_end)
                w = _weight(weights, output, d), _weight(weights, output + 1, d), _weight(weights, output + 2, d)
                if threshold:
                    w = shrunk(w[0], threshold), shrunk(w[1], threshold), shrunk(w[2], threshold)
                a = _plus_product(a, w, _inputs(linear, item, d))
                b = _plus_product(b, w, _inputs(linear, second, d))
                c = _plus_product(c, w, _inputs(linear, third, d))
            _add_totals(a, linear.unit, count, out, (item - begin) * height, places)
            if second > item:
                _add_totals(b, linear.unit, count, out, (second - begin) * height, places)
            if third > second:
                _add_totals(c, linear.unit, count, out, (third - begin) * height, places)
    for place in range(fetched, fetch_end, LANES):
        prefetch(linear.inputs, (0, place))


@helper
def add_usage(linear: DenseMap, i: int, usage: Array, scale: float, weights: DenseWeights, threshold: float) -> float:
    """Add scale · usageᵀ @ inputs to the weights, and return the growth of ‖S(weights)‖²."""
    values = weights.values
    begin, end = linear.starts[i], linear.starts[i + 1]
    scale *= linear.unit
    zero = growth = like(values, 0.0)
    for output in range(0, len(values), _TILE):
        places = _places(linear, output)
        count = _count_outputs(linear) - output
        scales = scale, scale * (count > 1), scale * (count > 2)  # 0 past the last output, without a branch
        for d in range(0, values.shape[1], _TILE * LANES):
            lanes = _lanes(linear, d), _lanes(linear, d + LANES), _lanes(linear, d + 2 * LANES)
            if not lanes[1]:  # One block's sums stay in the registers of any processor.
                a = zero, zero, zero
                for item in range(begin, end):
                    a = _plus_product(
                        a, _usages(values, usage, (item - begin) * linear.height, places), _inputs(linear, item, d)
                    )
                growth += _add_changes(a, lanes[0], scales, weights, output, d, threshold)
                continue
            a = b = c = zero, zero, zero
            for item in range(begin, end):
                used = _usages(values, usage, (item - begin) * linear.height, places)
                a = _plus_product(a, used, _inputs(linear, item, d))
                b = _plus_product(b, used, _inputs(linear, item, d + LANES))
                c = _plus_product(c, used, _inputs(linear, item, d + 2 * LANES))
            growth += _add_changes(a, lanes[0], scales, weights, output, d, threshold)
            growth += _add_changes(b, lanes[1], scales, weights, output, d + LANES, threshold)
            growth += _add_changes(c, lanes[2], scales, weights, output, d + 2 * LANES, threshold)
    return total(growth)


@inline
def _whole_tiles(count: int) -> int:
    return (count + _TILE - 1) // _TILE * _TILE


@inline
def _count_outputs(linear: DenseMap) -> int:
    return linear.height * linear.columns


@inline
def _weight_place(linear: DenseMap, weights: Array, d: int, output: int) -> tuple[int, int]:
    return divmod(weights.size - (linear.inputs.shape[1] - d) * _count_outputs(linear) + output, weights.shape[1])


@inline
def _lanes(linear: DenseMap, d: int) -> int:
    return first(max(linear.inputs.shape[1] - d, 0))


@inline
def _inputs(linear: DenseMap, item: int, d: int) -> Vector:
    """Load an item's inputs from d on. Lanes past its last may hold the next item's, since a mask is slow."""
    place = item * linear.inputs.shape[1] + d
    if place + LANES <= linear.inputs.size:
        return load(linear.inputs, (item, d))
    return load_some(linear.inputs, (item, d), _lanes(linear, d))


@inline
def _places(linear: DenseMap, output: int) -> Places:
    """Return the row and column of a tile's outputs among an item's parts. Past the end, the last is repeated."""
    last = _count_outputs(linear) - 1
    columns = linear.columns
    return divmod(output, columns), divmod(min(output + 1, last), columns), divmod(min(output + 2, last), columns)


@inline
def _weight(weights: Array, output: int, d: int) -> Vector:
    return like(weights, load(weights, (output, d)))


@inline
def _usage(weights: Array, usage: Array, row: int, k: int) -> Vector:
    return like(weights, usage[np.uint64(row), np.uint64(k)])  # Unsigned, an index needs no test for wrapping.


@inline
def _usages(weights: Array, usage: Array, row: int, places: Places) -> Three:
    (r0, k0), (r1, k1), (r2, k2) = places
    return (
        _usage(weights, usage, row + r0, k0),
        _usage(weights, usage, row + r1, k1),
        _usage(weights, usage, row + r2, k2),
    )


@inline
def _plus_product(sums: Three, factors: Three, x: Vector) -> Three:
    return sums[0] + factors[0] * x, sums[1] + factors[1] * x, sums[2] + factors[2] * x


@inline
def _add_totals(sums: Three, unit: float, count: int, out: Array, row: int, places: Places) -> None:
    """Add the totals of the first `count` sums to their places in `out`."""
    out[row + places[0][0], places[0][1]] += unit * total(sums[0])
    if count > 1:
        out[row + places[1][0], places[1][1]] += unit * total(sums[1])
    if count > 2:
        out[row + places[2][0], places[2][1]] += unit * total(sums[2])


@inline
def _add_changes(
    sums: Three,
    lanes: int,
    scales: tuple[float, float, float],
    weights: DenseWeights,
    output: int,
    d: int,
    threshold: float,
) -> Vector:
    growth = _add_change(where(lanes, sums[0] * scales[0], 0.0), weights, output, d, threshold)
    growth += _add_change(where(lanes, sums[1] * scales[1], 0.0), weights, output + 1, d, threshold)
    return growth + _add_change(where(lanes, sums[2] * scales[2], 0.0), weights, output + 2, d, threshold)


@inline
def _add_change(change: Vector, weights: DenseWeights, output: int, d: int, threshold: float) -> Vector:
    old = _weight(weights.values, output, d)
    new = old + change
    store(weights.values, (output, d), new)
    store(weights.changes, (output, d), _weight(weights.changes, output, d) + change)
    if threshold:
        old = shrunk(old, threshold)
        new = shrunk(new, threshold)
        change = new - old
    return change * (new + old)
