"""Φ, the linear map from weights to the scores of an example's parts, and its transpose.

The weights are one matrix of K columns. An example is a run of *items* in each of a few blocks, and an item owns
`heights[block]` rows of parts. An attribute is a row number: an item's r-th row of scores is the sum, over its
attributes a, of value × weights[a + r]. A chain, for one, has tokens of height 1 and steps of height K.

Items of the first block may also have D dense inputs, whose weights are the last D × height rows.
In a *packed* design the weights have one column, and 16 items share each row of parts.
"""

from typing import NamedTuple

from structeg.kernels.cpu.jit import Array, allocating, helper, inline
from structeg.kernels.cpu.simd import (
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
from structeg.kernels.cpu.vectors import aligned, fill, first, multiply, padded

_STILL = 1e-11  # A row of marginals that moves less than this leaves the weights alone.


class Design(NamedTuple):
    heights: Array  # [blocks]
    items: Array  # [blocks, examples + 1]: where each example's items begin
    pointers: Array  # [items + 1]: where each item's attributes begin
    attributes: Array  # int32
    values: Array  # float64; empty if all are 1
    dense: Array  # float32 [items of the first block, D]
    support: Array  # uint16 [rows, ⌈K/16⌉], the lanes that have a weight; empty if all do
    columns: int  # of the parts: K, or 16 if packed
    packed: bool


class Room(NamedTuple):
    """For the dense products."""

    inputs: Array
    weights: Array
    parts: Array


@allocating
def room(design: Design, rows: int) -> Room:
    inputs, width = design.dense.shape[1], padded(design.columns)
    rows = rows if inputs else 0
    return Room(aligned(rows, padded(inputs)), aligned(inputs, width), aligned(rows, width))


@inline
def count_parts(design: Design, i: int) -> int:
    count = 0
    for block in range(len(design.heights)):
        count += (design.items[block, i + 1] - design.items[block, i]) * design.heights[block]
    return count if design.packed else count * design.columns


@inline
def count_rows(design: Design, i: int) -> int:
    return (count_parts(design, i) + design.columns - 1) // design.columns


@inline
def _lanes(design: Design, row: int, k: int) -> int:
    return design.support[row, k // LANES] & 0xFFFF if len(design.support) else first(design.columns - k)


@inline
def _shrunk(values: Vector, threshold: float) -> Vector:
    return values - minimum(maximum(values, -threshold), threshold) if threshold else values


@inline
def _shrunk_scalar(value: float, threshold: float) -> float:
    return value - min(max(value, -threshold), threshold)


@inline
def _value(design: Design, place: int) -> float:
    return design.values[place] if len(design.values) else 1.0


@inline
def _add(design: Design, weights: Array, row: int, k: int, change: Vector, threshold: float) -> Vector:
    """Add to one vector of weights. Returns how much their squares grew, after shrinking."""
    lanes = _lanes(design, row, k)
    old = load_some(weights, (row, k), lanes)
    store_some(weights, (row, k), old + change, lanes)
    old, new = _shrunk(old, threshold), _shrunk(where(lanes, old + change, 0.0), threshold)
    return (new - old) * (new + old)


@helper
def _widen(design: Design, i: int, space: Room) -> None:
    """Copy the example's dense inputs to `space.inputs`, in float64."""
    begin, end, inputs = design.items[0, i], design.items[0, i + 1], design.dense.shape[1]
    for item in range(begin, end):
        for d in range(0, inputs, LANES):
            store(space.inputs, (item - begin, d), load_some(design.dense, (item, d), first(inputs - d)))


@helper
def _score_dense(design: Design, i: int, weights: Array, threshold: float, space: Room, out: Array) -> None:
    _widen(design, i, space)
    height = design.heights[0]
    inputs = space.inputs[: design.items[0, i + 1] - design.items[0, i], : design.dense.shape[1]]
    base = len(weights) - inputs.shape[1] * height
    for r in range(height):
        for d in range(inputs.shape[1]):
            for k in range(0, design.columns, LANES):
                found = load_some(weights, (base + d * height + r, k), first(design.columns - k))
                store(space.weights, (d, k), _shrunk(found, threshold))
        multiply(inputs, space.weights, space.parts)
        for item in range(len(inputs)):
            for k in range(0, design.columns, LANES):
                store(out, (item * height + r, k), load(out, (item * height + r, k)) + load(space.parts, (item, k)))


@helper
def _push_dense(
    design: Design, i: int, usage: Array, scale: float, weights: Array, threshold: float, space: Room
) -> float:
    height, growth = design.heights[0], splat(0.0)
    inputs = space.inputs[: design.items[0, i + 1] - design.items[0, i], : design.dense.shape[1]]
    base = len(weights) - inputs.shape[1] * height
    for r in range(height):
        for item in range(len(inputs)):
            for k in range(0, design.columns, LANES):
                store(space.parts, (item, k), load(usage, (item * height + r, k)) * scale)
        multiply(inputs.T, space.parts, space.weights)
        for d in range(inputs.shape[1]):
            for k in range(0, design.columns, LANES):
                growth += _add(design, weights, base + d * height + r, k, load(space.weights, (d, k)), threshold)
    return total(growth)


@helper
def _score_packed(design: Design, i: int, weights: Array, threshold: float, out: Array) -> None:
    fill(out, max(len(out) - 1, 0), len(out), 0.0)
    part = 0
    for block in range(len(design.heights)):
        for item in range(design.items[block, i], design.items[block, i + 1]):
            found = 0.0
            for place in range(design.pointers[item], design.pointers[item + 1]):
                found += _shrunk_scalar(weights[design.attributes[place], 0], threshold) * _value(design, place)
            out[part // LANES, part % LANES] = found
            part += 1


@helper
def _push_packed(design: Design, i: int, usage: Array, scale: float, weights: Array, threshold: float) -> float:
    part, growth = 0, 0.0
    for block in range(len(design.heights)):
        for item in range(design.items[block, i], design.items[block, i + 1]):
            used = usage[part // LANES, part % LANES]
            part += 1
            if abs(used) > _STILL:
                for place in range(design.pointers[item], design.pointers[item + 1]):
                    old = weights[design.attributes[place], 0]
                    new = weights[design.attributes[place], 0] = old + used * scale * _value(design, place)
                    old, new = _shrunk_scalar(old, threshold), _shrunk_scalar(new, threshold)
                    growth += (new - old) * (new + old)
    return growth


@helper
def score(design: Design, i: int, weights: Array, threshold: float, space: Room, out: Array) -> None:
    """out = Φ_i S(weights), where S shrinks each weight toward 0 by `threshold`."""
    if design.packed:
        _score_packed(design, i, weights, threshold, out)
        return
    row = 0
    for block in range(len(design.heights)):
        for item in range(design.items[block, i], design.items[block, i + 1]):
            for r in range(design.heights[block]):
                for k in range(0, design.columns, LANES):
                    found, lanes = splat(0.0), first(design.columns - k)
                    for place in range(design.pointers[item], design.pointers[item + 1]):
                        weight = _shrunk(load_some(weights, (design.attributes[place] + r, k), lanes), threshold)
                        found += weight * _value(design, place)
                    store(out, (row, k), found)
                row += 1
    if design.dense.shape[1]:
        _score_dense(design, i, weights, threshold, space, out)


@helper
def push(design: Design, i: int, usage: Array, scale: float, weights: Array, threshold: float, space: Room) -> float:
    """weights += scale · Φ_iᵀ usage. Returns the growth of ‖S(weights)‖². `score` must have seen example i last."""
    if design.packed:
        return _push_packed(design, i, usage, scale, weights, threshold)
    row, growth = 0, splat(0.0)
    for block in range(len(design.heights)):
        for item in range(design.items[block, i], design.items[block, i + 1]):
            for r in range(design.heights[block]):
                for k in range(0, design.columns, LANES):
                    used = load(usage, (row, k))
                    if above(used * used, _STILL * _STILL):
                        for place in range(design.pointers[item], design.pointers[item + 1]):
                            change = used * (scale * _value(design, place))
                            growth += _add(design, weights, design.attributes[place] + r, k, change, threshold)
                row += 1
    if design.dense.shape[1]:
        return total(growth) + _push_dense(design, i, usage, scale, weights, threshold, space)
    return total(growth)
