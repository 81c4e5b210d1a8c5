"""Φ, the linear map from weights to the scores of an example's parts, and its transpose.

The weights are a table of K columns. An example is a run of *items* in each of a few blocks, and an item owns
`heights[block]` rows of parts. An attribute is a row number: an item's r-th row of scores is the sum, over its
attributes a, of value × weights[a + r]. A chain, for one, has tokens of height 1 and steps of height K.

Items of the first block may also have D dense inputs, whose weights are the last D × height rows.
In a *packed* feature matrix the weights have one column, and 16 items share each row of parts.
"""

from typing import NamedTuple

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline
from structeg.kernels.simd import (
    LANES,
    Vector,
    above,
    load,
    load_some,
    maximum,
    minimum,
    splat,
    store,
    store_some,
    total,
    where,
)
from structeg.kernels.vectors import aligned, fill, first, multiply, padded
from structeg.linear.matrix import FeatureMatrix

_STILL = 1e-11  # A row of marginals that moves less than this leaves the weights alone.


class DenseBuffers(NamedTuple):
    """For the dense products."""

    inputs: Array
    weights: Array
    parts: Array


@allocating
def dense_buffers(matrix: FeatureMatrix, rows: int) -> DenseBuffers:
    inputs = matrix.dense.shape[1]
    width = padded(matrix.columns)
    rows = rows if inputs else 0
    return DenseBuffers(aligned(rows, padded(inputs)), aligned(inputs, width), aligned(rows, width))


@inline
def count_parts(matrix: FeatureMatrix, i: int) -> int:
    count = 0
    for block in range(len(matrix.heights)):
        count += (matrix.items[block, i + 1] - matrix.items[block, i]) * matrix.heights[block]
    return count if matrix.packed else count * matrix.columns


@inline
def count_rows(matrix: FeatureMatrix, i: int) -> int:
    return (count_parts(matrix, i) + matrix.columns - 1) // matrix.columns


@inline
def _lanes(matrix: FeatureMatrix, row: int, k: int) -> int:
    return matrix.support[row, k // LANES] & 0xFFFF if len(matrix.support) else first(matrix.columns - k)


@inline
def _shrunk(values: Vector, threshold: float) -> Vector:
    return values - minimum(maximum(values, -threshold), threshold) if threshold else values


@inline
def _shrunk_scalar(value: float, threshold: float) -> float:
    return value - min(max(value, -threshold), threshold)


@inline
def _value(matrix: FeatureMatrix, place: int) -> float:
    return matrix.values[place] if len(matrix.values) else 1.0


@inline
def _add(matrix: FeatureMatrix, weights: Array, row: int, k: int, change: Vector, threshold: float) -> Vector:
    """Add to one vector of weights. Returns how much their squares grew, after shrinking."""
    lanes = _lanes(matrix, row, k)
    old = load_some(weights, (row, k), lanes)
    store_some(weights, (row, k), old + change, lanes)
    old, new = _shrunk(old, threshold), _shrunk(where(lanes, old + change, 0.0), threshold)
    return (new - old) * (new + old)


@helper
def _widen(matrix: FeatureMatrix, i: int, buffers: DenseBuffers) -> None:
    """Copy the example's dense inputs to `buffers.inputs`, in float64."""
    begin = matrix.items[0, i]
    end = matrix.items[0, i + 1]
    inputs = matrix.dense.shape[1]
    for item in range(begin, end):
        for d in range(0, inputs, LANES):
            store(buffers.inputs, (item - begin, d), load_some(matrix.dense, (item, d), first(inputs - d)))


@helper
def _score_dense(
    matrix: FeatureMatrix, i: int, weights: Array, threshold: float, buffers: DenseBuffers, out: Array
) -> None:
    _widen(matrix, i, buffers)
    height = matrix.heights[0]
    inputs = buffers.inputs[: matrix.items[0, i + 1] - matrix.items[0, i], : matrix.dense.shape[1]]
    base = len(weights) - inputs.shape[1] * height
    for r in range(height):
        for d in range(inputs.shape[1]):
            for k in range(0, matrix.columns, LANES):
                found = load_some(weights, (base + d * height + r, k), first(matrix.columns - k))
                store(buffers.weights, (d, k), _shrunk(found, threshold))
        multiply(inputs, buffers.weights, buffers.parts)
        for item in range(len(inputs)):
            for k in range(0, matrix.columns, LANES):
                store(out, (item * height + r, k), load(out, (item * height + r, k)) + load(buffers.parts, (item, k)))


@helper
def _push_dense(
    matrix: FeatureMatrix, i: int, usage: Array, scale: float, weights: Array, threshold: float, buffers: DenseBuffers
) -> float:
    height = matrix.heights[0]
    growth = splat(0.0)
    inputs = buffers.inputs[: matrix.items[0, i + 1] - matrix.items[0, i], : matrix.dense.shape[1]]
    base = len(weights) - inputs.shape[1] * height
    for r in range(height):
        for item in range(len(inputs)):
            for k in range(0, matrix.columns, LANES):
                store(buffers.parts, (item, k), load(usage, (item * height + r, k)) * scale)
        multiply(inputs.T, buffers.parts, buffers.weights)
        for d in range(inputs.shape[1]):
            for k in range(0, matrix.columns, LANES):
                growth += _add(matrix, weights, base + d * height + r, k, load(buffers.weights, (d, k)), threshold)
    return total(growth)


@helper
def _score_packed(matrix: FeatureMatrix, i: int, weights: Array, threshold: float, out: Array) -> None:
    fill(out, max(len(out) - 1, 0), len(out), 0.0)
    part = 0
    for block in range(len(matrix.heights)):
        for item in range(matrix.items[block, i], matrix.items[block, i + 1]):
            found = 0.0
            for place in range(matrix.pointers[item], matrix.pointers[item + 1]):
                found += _shrunk_scalar(weights[matrix.attributes[place], 0], threshold) * _value(matrix, place)
            out[part // LANES, part % LANES] = found
            part += 1


@helper
def _push_packed(matrix: FeatureMatrix, i: int, usage: Array, scale: float, weights: Array, threshold: float) -> float:
    part = 0
    growth = 0.0
    for block in range(len(matrix.heights)):
        for item in range(matrix.items[block, i], matrix.items[block, i + 1]):
            used = usage[part // LANES, part % LANES]
            part += 1
            if abs(used) > _STILL:
                for place in range(matrix.pointers[item], matrix.pointers[item + 1]):
                    old = weights[matrix.attributes[place], 0]
                    new = weights[matrix.attributes[place], 0] = old + used * scale * _value(matrix, place)
                    old = _shrunk_scalar(old, threshold)
                    new = _shrunk_scalar(new, threshold)
                    growth += (new - old) * (new + old)
    return growth


@helper
def score(matrix: FeatureMatrix, i: int, weights: Array, threshold: float, buffers: DenseBuffers, out: Array) -> None:
    """out = Φ_i S(weights), where S shrinks each weight toward 0 by `threshold`."""
    if matrix.packed:
        _score_packed(matrix, i, weights, threshold, out)
        return
    row = 0
    for block in range(len(matrix.heights)):
        for item in range(matrix.items[block, i], matrix.items[block, i + 1]):
            for r in range(matrix.heights[block]):
                for k in range(0, matrix.columns, LANES):
                    found = splat(0.0)
                    lanes = first(matrix.columns - k)
                    for place in range(matrix.pointers[item], matrix.pointers[item + 1]):
                        weight = _shrunk(load_some(weights, (matrix.attributes[place] + r, k), lanes), threshold)
                        found += weight * _value(matrix, place)
                    store(out, (row, k), found)
                row += 1
    if matrix.dense.shape[1]:
        _score_dense(matrix, i, weights, threshold, buffers, out)


@helper
def push(
    matrix: FeatureMatrix, i: int, usage: Array, scale: float, weights: Array, threshold: float, buffers: DenseBuffers
) -> float:
    """weights += scale · Φ_iᵀ usage. Returns the growth of ‖S(weights)‖². `score` must have seen example i last."""
    if matrix.packed:
        return _push_packed(matrix, i, usage, scale, weights, threshold)
    row = 0
    growth = splat(0.0)
    for block in range(len(matrix.heights)):
        for item in range(matrix.items[block, i], matrix.items[block, i + 1]):
            for r in range(matrix.heights[block]):
                for k in range(0, matrix.columns, LANES):
                    used = load(usage, (row, k))
                    if above(used * used, _STILL * _STILL):
                        for place in range(matrix.pointers[item], matrix.pointers[item + 1]):
                            change = used * (scale * _value(matrix, place))
                            growth += _add(matrix, weights, matrix.attributes[place] + r, k, change, threshold)
                row += 1
    if matrix.dense.shape[1]:
        return total(growth) + _push_dense(matrix, i, usage, scale, weights, threshold, buffers)
    return total(growth)


@inline
def most_rows(matrix: FeatureMatrix, ids: Array) -> int:
    """Of the parts of any of these examples."""
    most = 0
    for n in range(len(ids)):
        most = max(most, count_rows(matrix, ids[n]))
    return most
