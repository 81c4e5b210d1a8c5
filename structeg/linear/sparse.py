"""Weights of which few are not 0, as a tagger with hundreds of labels has them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from structeg.arrays import Array, ranges
from structeg.io.state import ModelState


class Rows(NamedTuple):
    """These compressed rows are the form that kernels read."""

    starts: Array
    columns: Array  # uint16
    values: Array


@dataclass(frozen=True)
class SparseWeights:
    shape: tuple[int, int]
    places: Array  # in the flat table, rising
    values: Array

    @classmethod
    def of(cls, weights: "Array | SparseWeights") -> "SparseWeights":
        if isinstance(weights, SparseWeights):
            return weights
        places = np.flatnonzero(weights)
        return cls(weights.shape, places, weights.ravel()[places])

    @cached_property
    def rows(self) -> Rows:
        firsts = np.arange(self.shape[0] + 1) * self.shape[1]
        starts = self.places.searchsorted(firsts)
        return Rows(starts, (self.places - firsts[:-1].repeat(np.diff(starts))).astype(np.uint16), self.values)

    def dense(self, begin: int, end: int) -> Array:
        """Return the rows from `begin` to `end` as a dense table."""
        width = self.shape[1]
        entries = slice(*np.searchsorted(self.places, [begin * width, end * width]))
        table = np.zeros((end - begin) * width)
        table[self.places[entries] - begin * width] = self.values[entries]
        return table.reshape(-1, width)

    def __getitem__(self, kept: Array) -> "SparseWeights":
        """Return the rows for which `kept` is true."""
        starts, columns, values = self.rows
        counts = np.diff(starts)[kept]
        entries = ranges(starts[:-1][kept], counts)
        places = np.arange(len(counts)).repeat(counts) * self.shape[1] + columns[entries]
        return SparseWeights((len(counts), self.shape[1]), places, values[entries])

    def packed(self, dtype: DTypeLike) -> dict[str, Array]:
        """Return the arrays that a saved model holds, as `pack_weights` does for a dense table."""
        rounded = self.values.astype(dtype)
        places = self.places[rounded != 0]
        present = np.zeros((self.shape[0] * self.shape[1] + 7) // 8, np.uint8)
        np.bitwise_or.at(present, places >> 3, (128 >> (places & 7)).astype(np.uint8))
        return {"weights": rounded[rounded != 0], "present": present}

    @classmethod
    def restore(cls, state: ModelState, rows: int, columns: int) -> Self:
        present, values = state.packed_weights(rows, columns)
        used = np.flatnonzero(present)
        bits = np.flatnonzero(np.unpackbits(present[used]))
        return cls((rows, columns), used[bits >> 3] * 8 + (bits & 7), values.astype(np.float64))
