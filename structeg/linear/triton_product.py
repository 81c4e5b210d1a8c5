"""A feature matrix's products on a GPU, for Triton kernels. An example's parts are rows of K, a tile at a time.

Φᵀ adds into whole numbers of a small unit. Unlike floats, those give the same sum in any order, so a run repeats and
resumes exactly.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from structeg.kernels.tiles import Pointer, Scalar, Tile
from structeg.linear.matrix import FIXED_POINT_STEP

_FIXED_POINT_STEP = tl.constexpr(FIXED_POINT_STEP)
_BLOCKS = tl.constexpr(3)
_SLOTS = tl.constexpr(8)  # attributes, or dense inputs, that a tile takes at once


class Matrix(NamedTuple):
    """This holds a `FeatureMatrix` of three blocks, with None for `amounts` and `dense` where it has none."""

    items: Pointer
    pointers: Pointer
    attributes: Pointer
    amounts: Pointer | None  # the attributes' values
    dense: Pointer | None
    dense_starts: Pointer
    heights: Pointer
    examples: Scalar
    K: Scalar
    D: Scalar
    first_dense_row: Scalar  # of the weights


class Rows(NamedTuple):
    """These are some rows of one example's parts. Each field is [rows, 1]."""

    begin: Tile  # of the item's attributes
    count: Tile
    level: Tile  # the row's place within its item
    dense_row: Tile  # or −1


@triton.jit
def count_items(matrix: Matrix, i: Scalar, block: tl.constexpr) -> Scalar:
    starts = matrix.items + block * (matrix.examples + 1) + i
    return (tl.load(starts + 1) - tl.load(starts)).to(tl.int32)


@triton.jit
def tile_at(matrix: Matrix, i: Scalar, rows: Tile) -> Rows:
    item = tl.full(rows.shape, -1, tl.int64)
    level = tl.zeros(rows.shape, tl.int32)
    dense_row = tl.where(rows < count_items(matrix, i, 0), tl.load(matrix.dense_starts + i) + rows, -1)
    for block in tl.static_range(_BLOCKS):
        height = tl.load(matrix.heights + block).to(tl.int32)
        size = count_items(matrix, i, block) * height
        inside = (rows >= 0) & (rows < size)
        item = tl.where(inside, tl.load(matrix.items + block * (matrix.examples + 1) + i) + rows // height, item)
        level = tl.where(inside, rows % height, level)
        rows -= size
    begin = tl.load(matrix.pointers + item, item >= 0, 0)
    return Rows(begin, (tl.load(matrix.pointers + item + 1, item >= 0, 0) - begin).to(tl.int32), level, dense_row)


@triton.jit
def _attributes(matrix: Matrix, tile: Rows, first: Scalar, LANES: tl.constexpr) -> tl.tuple:
    """Return the weights' places, which of them exist, and the values, all [rows, slots, lanes]."""
    slot = first + tl.arange(0, _SLOTS)[None, :]
    exists = slot < tile.count
    row = tl.load(matrix.attributes + tile.begin + slot, exists, 0) + tile.level
    if matrix.amounts is None:
        amounts = tl.full(exists.shape, 1.0, tl.float64)
    else:
        amounts = tl.load(matrix.amounts + tile.begin + slot, exists, 0.0)
    k = tl.arange(0, LANES)[None, None, :]
    return row[:, :, None] * matrix.K + k, exists[:, :, None] & (k < matrix.K), amounts[:, :, None]


@triton.jit
def dense_places(matrix: Matrix, first: Scalar, LANES: tl.constexpr) -> tl.tuple:
    """Return the places [slots, lanes] of these dense inputs' weights, and which of them exist."""
    d = first + tl.arange(0, _SLOTS)[:, None]
    k = tl.arange(0, LANES)[None, :]
    return (matrix.first_dense_row + d) * matrix.K + k, (d < matrix.D) & (k < matrix.K)


@triton.jit
def _inputs(matrix: Matrix, tile: Rows, first: Scalar) -> Tile:
    """Return the rows' dense inputs from `first` on, [rows, slots, 1]."""
    d = first + tl.arange(0, _SLOTS)[None, :]
    stored = tl.load(matrix.dense + tile.dense_row * matrix.D + d, (tile.dense_row >= 0) & (d < matrix.D), 0)
    return (stored.to(tl.float64) * (_FIXED_POINT_STEP if stored.dtype == tl.int16 else 1.0))[:, :, None]


@triton.jit
def _count_dense(matrix: Matrix, tile: Rows) -> Scalar:
    """Count the dense inputs that a tile reads: all, or none if no row has any. A loop over them needs no branch."""
    return tl.where(tl.max(tile.dense_row) >= 0, matrix.D, 0)


@triton.jit
def score(matrix: Matrix, tile: Rows, WEIGHTS: tl.constexpr, table: tl.tuple, LANES: tl.constexpr) -> Tile:
    """Return Φw, [rows, lanes]. `WEIGHTS(table, places, exist)` reads w."""
    terms = tl.zeros([tile.begin.shape[0], _SLOTS, LANES], tl.float64)
    for first in range(0, tl.max(tile.count), _SLOTS):
        places, exist, amounts = _attributes(matrix, tile, first, LANES)
        terms += WEIGHTS(table, places, exist) * amounts
    if matrix.dense is not None:
        for first in range(0, _count_dense(matrix, tile), _SLOTS):
            shared, is_weight = dense_places(matrix, first, LANES)
            terms += WEIGHTS(table, shared, is_weight)[None, :, :] * _inputs(matrix, tile, first)
    return tl.sum(terms, 1)


@triton.jit
def _add(sums: Pointer, amounts: Tile, exist: Tile) -> None:
    units = tl.floor(amounts + 0.5).to(tl.int64)
    tl.atomic_add(sums, units, exist & (units != 0), sem="relaxed")


@triton.jit
def push(matrix: Matrix, tile: Rows, usage: Tile, sums: Pointer, LANES: tl.constexpr) -> None:
    """Add Φᵀ·usage to the int64 `sums`. `usage` [rows, lanes] is in their units."""
    usage = usage[:, None, :]
    for first in range(0, tl.max(tile.count), _SLOTS):
        places, exist, amounts = _attributes(matrix, tile, first, LANES)
        _add(sums + places, usage * amounts, exist)
    if matrix.dense is not None:
        for first in range(0, _count_dense(matrix, tile), _SLOTS):
            shared, is_weight = dense_places(matrix, first, LANES)
            _add(sums + shared, tl.sum(usage * _inputs(matrix, tile, first), 0), is_weight)


@triton.jit
def visit_attributes(matrix: Matrix, tile: Rows, VISIT: tl.constexpr, given: tl.tuple, LANES: tl.constexpr) -> None:
    """Call `VISIT(given, places, exist)` for the weights of the tile's attributes."""
    for first in range(0, tl.max(tile.count), _SLOTS):
        places, exist, _ = _attributes(matrix, tile, first, LANES)
        VISIT(given, places, exist)


@triton.jit
def visit_dense(matrix: Matrix, VISIT: tl.constexpr, given: tl.tuple, LANES: tl.constexpr) -> None:
    """Call `VISIT(given, places, exist)` for this program's share of the dense inputs' weights."""
    for first in range(tl.program_id(0) * _SLOTS, matrix.D, tl.num_programs(0) * _SLOTS):
        places, exist = dense_places(matrix, first, LANES)
        VISIT(given, places, exist)
