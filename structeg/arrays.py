"""NumPy arrays that hold runs of unequal length, one after the other."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Frame = Any  # a DataFrame or a Series of pandas, which is imported only by those who give one


def starts_of(counts: Sequence[int] | Array) -> Array:
    """Return where each of several runs of these lengths begins, and where the last one ends."""
    starts = np.zeros(len(counts) + 1, np.int64)
    starts[1:] = counts
    return np.add.accumulate(starts, out=starts)


def ranges(begins: Array, counts: Array) -> Array:
    """Concatenate arange(begin, begin + count) for each begin and its count."""
    starts = starts_of(counts)
    return np.arange(starts[-1]) + (begins - starts[:-1]).repeat(counts)


def cell_numbers(cells: Array) -> Array:
    """Number the true cells of each matrix in the bools [B,N,N], from 0. The other cells get 0."""
    return (cells.reshape(len(cells), -1).cumsum(1) - 1).reshape(cells.shape) * cells


def unmasked(values: Any) -> Array:
    """Return the values as a plain array, with NaN wherever a masked array hides one."""
    first = values[0] if isinstance(values, list | tuple) and values else values
    if not hasattr(first, "filled"):
        return np.asarray(values)
    return np.ma.filled(np.ma.asarray(values).astype(np.float64), np.nan)


def in_batches(ids: Array, size: int) -> list[Array]:
    return [ids[first : first + size] for first in range(0, len(ids), size)]
