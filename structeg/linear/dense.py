"""The dense inputs' part of Φ and of its transpose.

Labels are too few to fill a vector, so these products run along the inputs, on a transposed copy of the dense weights.
It has a row for each *output* of an item: its `height` × K parts.
"""

from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline
from structeg.kernels.simd import LANES, Vector, like, load, load_some, prefetch, store, total
from structeg.kernels.vectors import first, on_cache_line, padded, shrunk
from structeg.linear.matrix import FeatureMatrix

_TILE = 3  # Three by three sums fill the registers.
Three = tuple[Vector, Vector, Vector]
Places = tuple[tuple[int, int], ...]


class DenseWeights(NamedTuple):
    """Both are [outputs, D] in the matrix's precision, padded with zeros to whole tiles."""

    values: Array
    changes: Array  # since the copy was made. They are added up apart, since `values` would round them coarsely.


@allocating
def transposed(matrix: FeatureMatrix, weights: Array) -> DenseWeights:
    inputs = matrix.dense.shape[1]
    rows = _whole_tiles(_count_outputs(matrix)) if inputs else 0
    width = _whole_tiles(padded(inputs) // LANES) * LANES
    both = on_cache_line(np.zeros(2 * rows * width + LANES, matrix.precision.dtype), 2 * rows, width)
    row = len(weights) - inputs * matrix.heights[0]
    for d in range(inputs):
        for r in range(matrix.heights[0]):
            for k in range(matrix.columns):
                both[r * matrix.columns + k, d] = weights[row, k]
            row += 1
    return DenseWeights(both[:rows], both[rows:])


@helper
def write_back(matrix: FeatureMatrix, copy: DenseWeights, weights: Array) -> None:
    inputs = matrix.dense.shape[1]
    row = len(weights) - inputs * matrix.heights[0]
    for d in range(inputs):
        for r in range(matrix.heights[0]):
            for k in range(matrix.columns):
                weights[row, k] += copy.changes[r * matrix.columns + k, d]
            row += 1


@helper
def add_scores(matrix: FeatureMatrix, i: int, upcoming: int, weights: Array, threshold: float, out: Array) -> None:
    """out += inputs @ S(weights)ᵀ. Meanwhile the upcoming example's inputs are fetched, which takes about as long."""
    fetched = matrix.items[0, upcoming] * matrix.dense.shape[1]
    fetch_end = matrix.items[0, upcoming + 1] * matrix.dense.shape[1]
    begin = matrix.items[0, i]
    end = matrix.items[0, i + 1]
    height = matrix.heights[0]
    zero = like(weights, 0.0)
    for output in range(0, len(weights), _TILE):
        places = _places(matrix, output)
        count = _count_outputs(matrix) - output
        for item in range(begin, end, _TILE):
            second = min(item + 1, end - 1)
            third = min(item + 2, end - 1)
            a = b = c = zero, zero, zero
            for d in range(0, matrix.dense.shape[1], LANES):
                prefetch(matrix.dense, (0, fetched))
                fetched = min(fetched + LANES, fetch_end)
                w = _weight(weights, output, d), _weight(weights, output + 1, d), _weight(weights, output + 2, d)
                if threshold:
                    w = shrunk(w[0], threshold), shrunk(w[1], threshold), shrunk(w[2], threshold)
                lanes = _lanes(matrix, d)
                a = _plus_product(a, w, load_some(matrix.dense, (item, d), lanes))
                b = _plus_product(b, w, load_some(matrix.dense, (second, d), lanes))
                c = _plus_product(c, w, load_some(matrix.dense, (third, d), lanes))
            _add_totals(a, count, out, (item - begin) * height, places)
            if second > item:
                _add_totals(b, count, out, (second - begin) * height, places)
            if third > second:
                _add_totals(c, count, out, (third - begin) * height, places)
    for place in range(fetched, fetch_end, LANES):
        prefetch(matrix.dense, (0, place))


@helper
def add_usage(
    matrix: FeatureMatrix, i: int, usage: Array, scale: float, weights: DenseWeights, threshold: float
) -> float:
    """weights += scale · usageᵀ @ inputs. Returns the growth of ‖S(weights)‖²."""
    values = weights.values
    zero = growth = like(values, 0.0)
    for output in range(0, len(values), _TILE):
        (r0, k0), (r1, k1), (r2, k2) = _places(matrix, output)
        count = _count_outputs(matrix) - output
        scales = scale, scale * (count > 1), scale * (count > 2)
        for d in range(0, values.shape[1], _TILE * LANES):
            lanes = _lanes(matrix, d), _lanes(matrix, d + LANES), _lanes(matrix, d + 2 * LANES)
            a = b = c = zero, zero, zero
            row = 0
            for item in range(matrix.items[0, i], matrix.items[0, i + 1]):
                used = (
                    _usage(values, usage, row + r0, k0),
                    _usage(values, usage, row + r1, k1),
                    _usage(values, usage, row + r2, k2),
                )
                a = _plus_product(a, used, load_some(matrix.dense, (item, d), lanes[0]))
                b = _plus_product(b, used, load_some(matrix.dense, (item, d + LANES), lanes[1]))
                c = _plus_product(c, used, load_some(matrix.dense, (item, d + 2 * LANES), lanes[2]))
                row += matrix.heights[0]
            growth += _add_changes(a, scales, weights, output, d, threshold)
            growth += _add_changes(b, scales, weights, output, d + LANES, threshold)
            growth += _add_changes(c, scales, weights, output, d + 2 * LANES, threshold)
    return total(growth)


@inline
def _whole_tiles(count: int) -> int:
    return (count + _TILE - 1) // _TILE * _TILE


@inline
def _count_outputs(matrix: FeatureMatrix) -> int:
    return matrix.heights[0] * matrix.columns


@inline
def _lanes(matrix: FeatureMatrix, d: int) -> int:
    return first(max(matrix.dense.shape[1] - d, 0))


@inline
def _places(matrix: FeatureMatrix, output: int) -> Places:
    """The row and column of a tile's outputs among an item's parts. Past the end, the last is repeated."""
    last = _count_outputs(matrix) - 1
    columns = matrix.columns
    return divmod(output, columns), divmod(min(output + 1, last), columns), divmod(min(output + 2, last), columns)


@inline
def _weight(weights: Array, output: int, d: int) -> Vector:
    return like(weights, load(weights, (output, d)))


@inline
def _usage(weights: Array, usage: Array, row: int, k: int) -> Vector:
    return like(weights, usage[np.uint64(row), np.uint64(k)])  # Unsigned, an index needs no test for wrapping.


@inline
def _plus_product(sums: Three, factors: Three, x: Vector) -> Three:
    return sums[0] + factors[0] * x, sums[1] + factors[1] * x, sums[2] + factors[2] * x


@inline
def _add_totals(sums: Three, count: int, out: Array, row: int, places: Places) -> None:
    """Of the first `count` sums."""
    out[row + places[0][0], places[0][1]] += total(sums[0])
    if count > 1:
        out[row + places[1][0], places[1][1]] += total(sums[1])
    if count > 2:
        out[row + places[2][0], places[2][1]] += total(sums[2])


@inline
def _add_changes(
    sums: Three, scales: tuple[float, float, float], weights: DenseWeights, output: int, d: int, threshold: float
) -> Vector:
    growth = _add_change(sums[0] * scales[0], weights, output, d, threshold)
    growth += _add_change(sums[1] * scales[1], weights, output + 1, d, threshold)
    return growth + _add_change(sums[2] * scales[2], weights, output + 2, d, threshold)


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
