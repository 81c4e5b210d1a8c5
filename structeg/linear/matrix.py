"""Attributes of items, and their assembly into the `FeatureMatrix` that the kernels read."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from structeg.arrays import Array, ranges, starts_of
from structeg.kernels.simd import LANES
from structeg.kernels.vectors import padded

MANY_INPUTS = 2**22  # dense ones, from which kernels for narrower types are worth compiling
FIXED_POINT_STEP = 2.0**-10  # of dense inputs in int16, which reach ±32
_NEGLIGIBLE = 1e-11
_SAMPLE = 1000
_LARGE = 10.0  # Values up to this size are as good as indicators.
_NO_VALUES = np.empty(0)
_NO_DENSE = np.empty((0, 0), np.float32)
_NO_SUPPORT = np.empty((0, 0), np.uint16)


class FeatureMatrix(NamedTuple):
    """A feature matrix is Φ for a whole corpus. `product.py` says how it maps weights to scores."""

    heights: Array  # [blocks]
    items: Array  # [blocks, examples + 1]: where each example's items begin
    pointers: Array  # [items + 1]: where each item's attributes begin
    attributes: Array  # int32
    values: Array  # float64; empty if all are 1
    dense: Array  # [rows, D]: float32, or int16 in steps of `FIXED_POINT_STEP`
    dense_starts: Array  # [examples + 1]: where each example's rows of `dense` begin
    support: Array  # uint16 [rows, ⌈K/16⌉], the lanes that have a weight; empty if all do
    columns: int  # of the parts: K, or 16 if packed
    packed: Literal[True] | None  # None, and not False, so that kernels leave the code for it out
    least_usage: float  # A row of parts that is used less than this leaves the weights alone.
    stiffness: Array = _NO_VALUES  # [rows], by which `push` divides a row's change and threshold; empty if all are 1
    precision: Array | None = None  # empty, with the dtype of the products with `dense`; None if that has no columns
    sums_in_weights_dtype: bool = False  # whether scores are added up in the weights' own precision, as a step allows


class Items(NamedTuple):
    counts: Array  # of each item's attributes
    attributes: Array  # int32
    values: Array | None = None

    @classmethod
    def constant(cls, count: int, present: bool) -> "Items":
        """Return items that all have attribute 0 alone, or nothing."""
        return cls(np.full(count, present, np.int32), np.zeros(count if present else 0, np.int32))

    @classmethod
    def joined(cls, pieces: Sequence["Items"]) -> "Items":
        if len(pieces) <= 1:
            return pieces[0] if pieces else cls.none(0)
        counts, attributes = (np.concatenate([piece[n] for piece in pieces]) for n in range(2))
        if all(piece.values is None for piece in pieces):
            return cls(counts, attributes)
        return cls(counts, attributes, np.concatenate([piece.all_values() for piece in pieces]))

    def all_values(self) -> Array:
        return np.ones(len(self.attributes)) if self.values is None else self.values

    def only(self, found: Array) -> "Items":
        """Keep the entries for which `found` is true."""
        (kept,) = found.nonzero()
        counts = np.diff(kept.searchsorted(starts_of(self.counts))).astype(np.int32)
        return Items(counts, self.attributes[kept], None if self.values is None else self.values[kept])

    def renumbered(self, kept: Array) -> "Items":
        """Keep only the attributes for which `kept` is true, numbered in order."""
        items = self.only(kept[self.attributes])
        return items._replace(attributes=(np.cumsum(kept) - 1).astype(np.int32)[items.attributes])

    @classmethod
    def none(cls, count: int) -> "Items":
        return cls.constant(count, False)

    def frequent(self, min_count: float) -> Array:
        return np.bincount(self.attributes) >= min_count


class Block(NamedTuple):
    """In a block, attribute a of an item has the `height` rows of weights from `base + a * height` on."""

    sizes: Array  # how many items each example has
    items: Items
    base: int = 0
    height: int = 1

    @property
    def rows(self) -> Array:
        """The first row of weights of each of the items' attributes."""
        attributes = self.items.attributes
        return attributes * np.int32(self.height) + np.int32(self.base) if self.base or self.height > 1 else attributes


def assemble(
    blocks: Sequence[Block], columns: int | None, dense: Array | None = None, dense_sizes: Array | None = None
) -> FeatureMatrix:
    """Build the feature matrix with these blocks. It is packed if `columns` is None.

    An example has `dense_sizes` rows of `dense`; by default one for each item of the first block.
    """
    examples = len(blocks[0].sizes)
    item_starts = starts_of(np.concatenate([block.sizes for block in blocks]))
    items = np.array([item_starts[n * examples : (n + 1) * examples + 1] for n in range(len(blocks))])
    attributes = blocks[0].rows if len(blocks) == 1 else np.concatenate([block.rows for block in blocks])
    values = _NO_VALUES
    if any(block.items.values is not None for block in blocks):
        values = np.concatenate([block.items.all_values() for block in blocks])
    return FeatureMatrix(
        heights=np.array([block.height for block in blocks]),
        items=items,
        pointers=starts_of(np.concatenate([block.items.counts for block in blocks])),
        attributes=attributes,
        values=values,
        dense=_NO_DENSE if dense is None else np.ascontiguousarray(dense),
        dense_starts=items[0].copy() if dense_sizes is None else starts_of(dense_sizes),
        support=_NO_SUPPORT,
        columns=LANES if columns is None else columns,
        packed=True if columns is None else None,
        precision=None if dense is None or not dense.shape[1] else _NO_VALUES,
        least_usage=_NEGLIGIBLE / np.abs(values).max(initial=1.0) if len(values) else _NEGLIGIBLE,
    )


def without_dense(matrix: FeatureMatrix) -> FeatureMatrix:
    return matrix._replace(dense=_NO_DENSE, precision=None)


def as_stored(inputs: Array, dtype: np.dtype) -> Array:
    """Convert dense inputs to one of the types that a feature matrix holds."""
    if dtype != np.int16:
        return inputs
    return np.rint(inputs / FIXED_POINT_STEP).clip(-32767, 32767).astype(np.int16)


def as_floats(stored: Array) -> Array:
    return stored * np.float32(FIXED_POINT_STEP) if stored.dtype == np.int16 else stored


def with_support(matrix: FeatureMatrix, trainable: Array) -> FeatureMatrix:
    """Return the matrix in which only the weights that are true in `trainable` may differ from 0."""
    bits = np.packbits(pad_columns(trainable, False), axis=1, bitorder="little")
    return matrix._replace(support=bits.view(np.uint16))


def with_rows_of(matrix: FeatureMatrix, ids: Array, rows: int) -> tuple[FeatureMatrix, Array]:
    """Return a matrix for these examples alone, over the rows of weights that they use; and which rows those are."""
    used = np.arange(rows) >= matrix.attributes.max(initial=0)  # The dense inputs' rows come last.
    places = []
    for items, height in zip(matrix.items, matrix.heights):
        begins = matrix.pointers[items[ids]]
        places.append(ranges(begins, matrix.pointers[items[ids + 1]] - begins))
        is_first = np.zeros(rows, np.bool_)
        is_first[matrix.attributes[places[-1]]] = True
        used[is_first.nonzero()[0][:, None] + np.arange(height)] = True
    numbers = (np.cumsum(used) - used).astype(np.int32)
    attributes = np.zeros(len(matrix.attributes), np.int32)  # The other examples' pages are never touched.
    for of_block in places:
        attributes[of_block] = numbers[matrix.attributes[of_block]]
    support = matrix.support[used] if len(matrix.support) else matrix.support
    return matrix._replace(attributes=attributes, support=support), used


def pad_columns(matrix: Array, value: float) -> Array:
    """Return the matrix with rows of a whole number of vectors."""
    wide = np.full((len(matrix), padded(matrix.shape[1])), value, matrix.dtype)
    wide[:, : matrix.shape[1]] = matrix
    return wide


def part_counts(matrix: FeatureMatrix) -> Array:
    """Return the size of each example's θ."""
    return matrix.heights @ np.diff(matrix.items) * (1 if matrix.packed else matrix.columns)


def count_examples(matrix: FeatureMatrix) -> int:
    return matrix.items.shape[1] - 1


def attribute_stiffness(matrix: FeatureMatrix, rows: int) -> Array | None:
    """Return each weight row's mean square of its attribute's values where those are large; None if none is."""
    if np.abs(matrix.values).max(initial=0.0) <= _LARGE:
        return None
    stiffness = np.ones(rows)
    for items, height in zip(matrix.items, matrix.heights):
        places = slice(*matrix.pointers[items[[0, -1]]])
        counts = np.bincount(matrix.attributes[places], minlength=rows)
        squares = np.bincount(matrix.attributes[places], matrix.values[places] ** 2, rows) / np.maximum(counts, 1)
        large = np.flatnonzero(squares > _LARGE**2)
        stiffness[large[:, None] + np.arange(height)] = squares[large, None]
    return stiffness if stiffness.max() > 1 else None


def dense_square(matrix: FeatureMatrix) -> float:
    """Return the mean ‖x‖² of a sample of the dense inputs; 0 if their items have attributes besides a bias."""
    items = len(matrix.dense)
    if not matrix.dense.size or matrix.pointers[items] > items:
        return 0.0
    return float(np.square(as_floats(matrix.dense[:: items // _SAMPLE + 1]), dtype=np.float64).sum(1).mean())
