"""Φ, the linear map from weights to the scores of an example's parts, and its transpose.

The weights are a table of K columns. An example is a run of *items* in each of a few blocks, and an item owns
`heights[block]` rows of parts. An attribute is a row number: an item's r-th row of scores is the sum, over its
attributes a, of value × weights[a + r]. A chain, for one, has tokens of height 1 and steps of height K.

Items of the first block may also have D dense inputs, whose weights are the last D × height rows.
In a *packed* feature matrix the weights have one column, and 16 items share each row of parts. Its dense inputs
belong to words, and `bilinear.py` says how they score the items.
"""

from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline, optional_allocating, optional_helper
from structeg.kernels.simd import (
    HALF,
    LANES,
    Vector,
    above,
    like,
    load,
    load_halves,
    load_some,
    prefetch,
    splat,
    store,
    store_halves,
    store_some,
    total,
    where,
)
from structeg.kernels.vectors import aligned, fill, first, padded, shrunk
from structeg.linear import bilinear, dense
from structeg.linear.dense import DenseMap, DenseWeights
from structeg.linear.matrix import FeatureMatrix

_AHEAD = 48  # attributes, whose weights are on their way from memory while this one's are added


class DenseTable(NamedTuple):
    """This holds the dense weights. What `push` adds to them reaches the table's rows at `close_table`."""

    linear: DenseMap
    weights: DenseWeights
    outputs: Array  # room for those of one example's words, in a packed matrix


class Table(NamedTuple):
    """A table is the weights as a kernel holds them."""

    rows: Array
    dense: DenseTable  # None if there are no dense inputs


@inline
def is_packed(matrix: FeatureMatrix) -> bool:
    return matrix.packed is not None


@optional_allocating
def _open_dense(precision: Array, matrix: FeatureMatrix, weights: Array) -> DenseTable:
    columns = matrix.dense.shape[1] + 2 * bilinear.OFFSETS if is_packed(matrix) else matrix.columns
    longest = 0
    if is_packed(matrix):
        for i in range(len(matrix.dense_starts) - 1):
            longest = max(longest, matrix.dense_starts[i + 1] - matrix.dense_starts[i])
    linear = dense.dense_map(matrix, columns)
    return DenseTable(linear, dense.transposed(linear, weights, precision), aligned(longest, padded(columns)))


@allocating
def open_table(matrix: FeatureMatrix, weights: Array) -> Table:
    return Table(weights, _open_dense(matrix.precision, matrix, weights))  # type: ignore[arg-type]


@optional_helper
def _close_dense(table: DenseTable, rows: Array) -> float:
    dense.write_back(table.linear, table.weights, rows)
    return 0.0


@inline
def close_table(matrix: FeatureMatrix, table: Table) -> None:
    _close_dense(table.dense, table.rows)


@inline
def count_parts(matrix: FeatureMatrix, i: int) -> int:
    count = 0
    for block in range(len(matrix.heights)):
        count += (matrix.items[block, i + 1] - matrix.items[block, i]) * matrix.heights[block]
    return count if is_packed(matrix) else count * matrix.columns


@inline
def count_rows(matrix: FeatureMatrix, i: int) -> int:
    return (count_parts(matrix, i) + matrix.columns - 1) // matrix.columns


@inline
def _lanes(matrix: FeatureMatrix, row: int, k: int) -> int:
    return matrix.support[row, k // LANES] & 0xFFFF if len(matrix.support) else first(matrix.columns - k)


@inline
def _shrunk_scalar(value: float, threshold: float) -> float:
    return value - min(max(value, -threshold), threshold)


@inline
def _value(matrix: FeatureMatrix, place: int) -> float:
    return matrix.values[place] if len(matrix.values) else 1.0


@inline
def _prefetch_ahead(matrix: FeatureMatrix, place: int, weights: Array, r: int, k: int) -> None:
    later = min(np.uint64(place) + np.uint64(_AHEAD), np.uint64(len(matrix.attributes) - 1))
    row = np.uint32(matrix.attributes[later]) + r
    prefetch(weights, (row, k))
    prefetch(weights, (row, k + HALF))


@inline
def _halves_at(columns: int, k: int) -> tuple[int, int]:
    """Return the start of block k's first half and the offset of its second, moved left to stay within the row."""
    begin = min(k, columns - HALF)
    return begin, min(k + HALF, columns - HALF) - begin


@inline
def _summed(
    matrix: FeatureMatrix, item: int, weights: Array, r: int, begin: int, shift: int, precision: Array
) -> Vector:
    """Add up the halves of the weights of an item's attributes, in the precision of an array."""
    found = like(precision, 0.0)
    for place in range(np.uint64(matrix.pointers[item]), np.uint64(matrix.pointers[item + 1])):
        _prefetch_ahead(matrix, place, weights, r, begin)
        weight = like(precision, load_halves(weights, (np.uint32(matrix.attributes[place]) + r, begin), shift))
        found += weight * matrix.values[place] if len(matrix.values) else weight
    return splat(found)


@inline
def _score_plainly(matrix: FeatureMatrix, item: int, weights: Array, r: int, k: int, out: Array, row: int) -> None:
    """Write one block of an item's scores, with no shrinking."""
    begin, shift = _halves_at(matrix.columns, k)
    if matrix.sums_in_weights_dtype:
        found = _summed(matrix, item, weights, r, begin, shift, weights)
    else:
        found = _summed(matrix, item, weights, r, begin, shift, out)
    store(out, (row, k), 0.0)
    store_halves(out, (row, begin), shift, found)


@inline
def _over_stiffness(matrix: FeatureMatrix, row: int | np.uint32, value: float) -> float:
    return value / matrix.stiffness[row] if len(matrix.stiffness) else value


@inline
def _add(matrix: FeatureMatrix, weights: Array, row: int, k: int, change: Vector, threshold: float) -> Vector:
    """Add to one vector of weights. Returns how much their squares grew, after shrinking, times the stiffness."""
    lanes = _lanes(matrix, row, k)
    stiffness = 1.0
    if len(matrix.stiffness):
        stiffness = matrix.stiffness[row]
        change = change * (1 / stiffness)
        threshold /= stiffness
    old = load_some(weights, (row, k), lanes)
    store_some(weights, (row, k), old + change, lanes)
    new = shrunk(where(lanes, old + change, 0.0), threshold)
    old = shrunk(old, threshold)
    return (new - old) * (new + old) * stiffness


@inline
def _push_plainly(
    matrix: FeatureMatrix, item: int, weights: Array, r: int, k: int, usage: Array, row: int, scale: float
) -> Vector:
    """Add to the weights of all of an item's attributes, with no shrinking, support or stiffness."""
    begin, shift = _halves_at(matrix.columns, k)
    low = first(HALF) & ~first(k - begin)  # The lanes before k belong to the block before.
    high = (first(HALF) & ~first(max(k - begin - shift, 0))) << HALF
    change = where(low | high, load_halves(usage, (row, begin), shift) * scale, 0.0)
    added = like(weights, change)
    before = like(weights, 0.0)  # Σ value × the old weights
    squares = 0.0 if len(matrix.values) else float(matrix.pointers[item + 1] - matrix.pointers[item])
    for place in range(np.uint64(matrix.pointers[item]), np.uint64(matrix.pointers[item + 1])):
        at = np.uint32(matrix.attributes[place]) + r, begin
        old = load_halves(weights, at, shift)
        if len(matrix.values):
            store_halves(weights, at, shift, old + added * matrix.values[place])
            before += old * matrix.values[place]
            squares += matrix.values[place] ** 2
        else:
            store_halves(weights, at, shift, old + added)
            before += old
    return where(first(HALF) | ~first(LANES - shift), change * (splat(before) * 2.0 + change * squares), 0.0)


@optional_helper
def _score_packed(
    packed: bool | None, matrix: FeatureMatrix, i: int, weights: Array, threshold: float, out: Array
) -> float:
    fill(out, max(len(out) - 1, 0), len(out), 0.0)
    flat = weights[:, 0]
    part = 0
    for block in range(len(matrix.heights)):
        for item in range(matrix.items[block, i], matrix.items[block, i + 1]):
            places = range(np.uint64(matrix.pointers[item]), np.uint64(matrix.pointers[item + 1]))
            found = 0.0
            if threshold or len(matrix.values):
                for place in places:
                    row = np.uint32(matrix.attributes[place])
                    of_row = _over_stiffness(matrix, row, threshold) if threshold else 0.0
                    found += _shrunk_scalar(weights[row, 0], of_row) * _value(matrix, place)
            else:
                for place in places:
                    found += flat[np.uint32(matrix.attributes[place])]
            out[part // LANES, part % LANES] = found
            part += 1
    return 0.0


@optional_helper
def _push_packed(
    packed: bool | None, matrix: FeatureMatrix, i: int, usage: Array, scale: float, weights: Array, threshold: float
) -> float:
    least = matrix.least_usage
    is_plain = not (threshold or len(matrix.values) or len(matrix.stiffness))
    part = 0
    growth = 0.0
    for block in range(len(matrix.heights)):
        for item in range(matrix.items[block, i], matrix.items[block, i + 1]):
            used = usage[part // LANES, part % LANES]
            part += 1
            if abs(used) > least and is_plain:
                before = 0.0
                for place in range(np.uint64(matrix.pointers[item]), np.uint64(matrix.pointers[item + 1])):
                    before += weights[np.uint32(matrix.attributes[place]), 0]
                    weights[np.uint32(matrix.attributes[place]), 0] += used * scale
                growth += (
                    used * scale * (2 * before + used * scale * (matrix.pointers[item + 1] - matrix.pointers[item]))
                )
            elif abs(used) > least:
                for place in range(matrix.pointers[item], matrix.pointers[item + 1]):
                    row = matrix.attributes[place]
                    ease = _over_stiffness(matrix, row, 1.0)
                    old = weights[row, 0]
                    new = weights[row, 0] = old + used * scale * _value(matrix, place) * ease
                    old = _shrunk_scalar(old, threshold * ease)
                    new = _shrunk_scalar(new, threshold * ease)
                    growth += (new - old) * (new + old) / ease
    return growth


@optional_helper
def _score_bilinear(
    packed: bool | None, table: DenseTable, i: int, upcoming: int, threshold: float, out: Array
) -> float:
    fill(table.outputs, 0, table.linear.starts[i + 1] - table.linear.starts[i], 0.0)
    dense.add_scores(table.linear, i, upcoming, table.weights.values, threshold, table.outputs)
    bilinear.add_scores(table.linear, i, table.outputs, out)
    return 0.0


@optional_helper
def _score_dense(
    table: DenseTable, matrix: FeatureMatrix, i: int, upcoming: int, threshold: float, out: Array
) -> float:
    if is_packed(matrix):
        return _score_bilinear(matrix.packed, table, i, upcoming, threshold, out)
    dense.add_scores(table.linear, i, upcoming, table.weights.values, threshold, out)
    return 0.0


@optional_helper
def _use_bilinear(packed: bool | None, table: DenseTable, i: int, usage: Array, least: float) -> float:
    """Turn the arcs' usage into that of the words' outputs. Return 0 if there is none."""
    fill(table.outputs, 0, table.linear.starts[i + 1] - table.linear.starts[i], 0.0)
    return 1.0 if bilinear.add_usage(table.linear, i, usage, least, table.outputs) else 0.0


@optional_helper
def _push_dense(
    table: DenseTable, matrix: FeatureMatrix, i: int, usage: Array, scale: float, threshold: float
) -> float:
    if not is_packed(matrix):
        return dense.add_usage(table.linear, i, usage, scale, table.weights, threshold)
    if not _use_bilinear(matrix.packed, table, i, usage, matrix.least_usage):
        return 0.0
    return dense.add_usage(table.linear, i, table.outputs, scale, table.weights, threshold)


@helper
def score(matrix: FeatureMatrix, i: int, upcoming: int, table: Table, threshold: float, out: Array) -> None:
    """Set out = Φ_i S(weights), where S shrinks weights toward 0 by `threshold`. Example `upcoming` comes next."""
    weights = table.rows
    if is_packed(matrix):
        _score_packed(matrix.packed, matrix, i, weights, threshold, out)
        _score_dense(table.dense, matrix, i, upcoming, threshold, out)
        return
    row = 0
    for block in range(len(matrix.heights)):
        for item in range(matrix.items[block, i], matrix.items[block, i + 1]):
            for r in range(matrix.heights[block]):
                for k in range(0, matrix.columns, LANES):
                    if not threshold and matrix.columns >= HALF:
                        _score_plainly(matrix, item, weights, r, k, out, row)
                        continue
                    found = splat(0.0)
                    lanes = first(matrix.columns - k)
                    for place in range(np.uint64(matrix.pointers[item]), np.uint64(matrix.pointers[item + 1])):
                        _prefetch_ahead(matrix, place, weights, r, k)
                        weight_row = np.uint32(matrix.attributes[place]) + r
                        weight = load_some(weights, (weight_row, k), lanes)
                        if threshold:
                            weight = shrunk(weight, _over_stiffness(matrix, weight_row, threshold))
                        found += weight * _value(matrix, place)
                    store(out, (row, k), found)
                row += 1
    _score_dense(table.dense, matrix, i, upcoming, threshold, out)


@helper
def push(matrix: FeatureMatrix, i: int, usage: Array, scale: float, table: Table, threshold: float) -> float:
    """Add scale · Φ_iᵀ usage to the weights, and return the growth of ‖S(weights)‖²."""
    weights = table.rows
    of_dense = _push_dense(table.dense, matrix, i, usage, scale, threshold)
    if is_packed(matrix):
        return _push_packed(matrix.packed, matrix, i, usage, scale, weights, threshold) + of_dense
    row = 0
    growth = splat(0.0)
    least = matrix.least_usage**2
    is_plain = matrix.columns >= HALF and not (threshold or len(matrix.support) or len(matrix.stiffness))
    for block in range(len(matrix.heights)):
        for item in range(matrix.items[block, i], matrix.items[block, i + 1]):
            for r in range(matrix.heights[block]):
                for k in range(0, matrix.columns, LANES):
                    used = load(usage, (row, k))
                    if not above(used * used, least):
                        continue
                    if is_plain:
                        growth += _push_plainly(matrix, item, weights, r, k, usage, row, scale)
                    else:
                        for place in range(matrix.pointers[item], matrix.pointers[item + 1]):
                            change = used * (scale * _value(matrix, place))
                            growth += _add(matrix, weights, matrix.attributes[place] + r, k, change, threshold)
                row += 1
    return total(growth) + of_dense


@inline
def most_rows(matrix: FeatureMatrix, ids: Array) -> int:
    """Return the most rows of parts that any of these examples has."""
    most = 0
    for n in range(len(ids)):
        most = max(most, count_rows(matrix, ids[n]))
    return most
