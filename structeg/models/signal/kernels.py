"""Kernels for long sequences of vectors."""

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import kernel
from structeg.linear.outliers import FARTHEST


@kernel
def standardise(
    steps: Array, centre: Array, factor: Array, squared: Array, gappy: Array, reach: Array, out: Array
) -> None:
    """Write the inputs that `Scaling` describes to `out`."""
    count = steps.shape[1]
    for t in range(len(steps)):
        row = out[t]
        for d in range(count):
            value = (steps[t, d] - centre[d]) * factor[d]
            if abs(value) > reach[d]:
                value = np.sign(value) * (reach[d] + np.log1p(abs(value) - reach[d]))
            row[d] = min(max(value, -FARTHEST), FARTHEST) if value == value else 0.0
        for n in range(len(squared)):
            row[count + n] = (row[np.uint64(squared[n])] ** 2 - np.float32(1)) / np.float32(2)
        for n in range(len(gappy)):
            row[count + len(squared) + n] = np.isnan(steps[t, gappy[n]])
        row[-1] = 1.0


@kernel
def advance(emissions: Array, moves: Array, is_first: bool, best: Array, origins: Array) -> None:
    """Viterbi over these steps. `best` [K] is carried on, and `origins` gets each label's best predecessor.

    `moves` is [K + 2, K]: the transitions, start and end.
    """
    count = len(best)
    following = np.empty(count)
    for t in range(len(emissions)):
        for k in range(count):
            top = best[0] + moves[0, k]
            origin = 0
            for j in range(1, count):
                value = best[j] + moves[j, k]
                origin = j if value > top else origin
                top = max(top, value)
            following[k] = (moves[count, k] if is_first and not t else top) + emissions[t, k]
            origins[t, k] = origin
        for k in range(count):
            best[k] = following[k]


@kernel
def trace(origins: Array, last: int) -> Array:
    path = np.empty(len(origins), np.int64)
    for t in range(len(origins) - 1, -1, -1):
        path[t] = last
        last = origins[t, last]
    return path
