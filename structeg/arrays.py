"""NumPy arrays that hold runs of unequal length, one after the other."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def starts_of(counts: Sequence[int] | Array) -> Array:
    """Where each of several runs begins, and where the last ends."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=starts[1:])
    return starts


def ranges(begins: Array, counts: Array) -> Array:
    """The concatenation of arange(begin, begin + count)."""
    starts = starts_of(counts)
    return np.arange(starts[-1]) + (begins - starts[:-1]).repeat(counts)


def cell_numbers(cells: Array) -> Array:
    """For bools [B,N,N], each true cell's number within its row; 0 for the others."""
    return (cells.reshape(len(cells), -1).cumsum(1) - 1).reshape(cells.shape) * cells


def unmasked(values: Any) -> Array:
    """Return the values as a plain array, with NaN wherever a masked array hides one."""
    first = values[0] if isinstance(values, list | tuple) and values else values
    if not hasattr(first, "filled"):
        return np.asarray(values)
    return np.ma.filled(np.ma.asarray(values).astype(np.float64), np.nan)
