"""Attributes of items, and their assembly into the `Design` that the kernels read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from structeg.kernels.cpu.jit import Array
from structeg.kernels.cpu.linear import Design
from structeg.kernels.cpu.simd import LANES
from structeg.kernels.cpu.vectors import padded

_NO_VALUES, _NO_DENSE, _NO_SUPPORT = np.empty(0), np.empty((0, 0), np.float32), np.empty((0, 0), np.uint16)


def starts_of(counts: Sequence[int] | Array) -> Array:
    """Where each of several runs begins, and where the last ends."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=starts[1:])
    return starts


def ranges(begins: Array, counts: Array) -> Array:
    """The concatenation of arange(begin, begin + count)."""
    starts = starts_of(counts)
    return np.arange(starts[-1]) + (begins - starts[:-1]).repeat(counts)


class Items(NamedTuple):
    counts: Array  # of each item's attributes
    attributes: Array  # int32
    values: Array | None = None

    @classmethod
    def constant(cls, count: int, present: bool) -> "Items":
        """Items that all have attribute 0 alone, or nothing."""
        return cls(np.full(count, present, np.int32), np.zeros(count * present, np.int32))

    def renumbered(self, kept: Array) -> "Items":
        """Only the attributes for which `kept` is true, numbered in order."""
        found = kept[self.attributes]
        counts = np.diff(starts_of(found)[starts_of(self.counts)])
        numbers = (np.cumsum(kept) - 1).astype(np.int32)
        return Items(counts, numbers[self.attributes[found]], None if self.values is None else self.values[found])

    @classmethod
    def none(cls, count: int) -> "Items":
        return cls.constant(count, False)

    def frequent(self, min_count: float) -> Array:
        return np.bincount(self.attributes) >= min_count


class Block(NamedTuple):
    """Attribute a of an item has the `height` rows of weights from `base + a * height` on."""

    sizes: Array  # how many items each example has
    items: Items
    base: int = 0
    height: int = 1


def assemble(blocks: Sequence[Block], columns: int | None, dense: Array | None = None) -> Design:
    """The design with these blocks. It is packed if `columns` is None."""
    items = starts_of(np.concatenate([block.sizes for block in blocks]))
    count = len(blocks[0].sizes)
    attributes = np.concatenate([block.items.attributes for block in blocks])
    begin = 0
    for block in blocks:
        rows = attributes[begin : (begin := begin + len(block.items.attributes))]
        if block.base or block.height > 1:
            rows *= block.height
            rows += block.base
    values = _NO_VALUES
    if any(block.items.values is not None for block in blocks):
        values = np.concatenate(
            [np.ones(len(b.items.attributes)) if b.items.values is None else b.items.values for b in blocks]
        )
    return Design(
        np.array([block.height for block in blocks]),
        np.array([items[number * count : (number + 1) * count + 1] for number in range(len(blocks))]),
        starts_of(np.concatenate([block.items.counts for block in blocks])),
        attributes,
        values,
        _NO_DENSE if dense is None else np.asarray(dense),
        _NO_SUPPORT,
        LANES if columns is None else columns,
        columns is None,
    )


def with_support(design: Design, trainable: Array) -> Design:
    """The design in which only the true entries of `trainable`, shaped like the weights, may differ from 0."""
    bits = np.packbits(pad_columns(trainable, False), axis=1, bitorder="little")
    return design._replace(support=bits.view(np.uint16))


def pad_columns(matrix: Array, value: float) -> Array:
    """The matrix with rows of a whole number of vectors."""
    wide = np.full((len(matrix), padded(matrix.shape[1])), value, matrix.dtype)
    wide[:, : matrix.shape[1]] = matrix
    return wide


def part_counts(design: Design) -> Array:
    """The size of each example's θ."""
    return design.heights @ np.diff(design.items) * (1 if design.packed else design.columns)
