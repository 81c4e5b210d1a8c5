"""What a signal does around each step: its features' means and spreads over a few widths."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import kernel
from structeg.kernels.simd import LANES, above, load, maximum, store, where
from structeg.kernels.vectors import aligned, load_scores, log, padded, store_scores

WIDEST = 4096  # steps
MEASURES = "mean", "spread"
_NARROWEST = 4
_FACTOR = 4  # between one width and the next
_COUNT = 3
_MOST_INPUTS = 400  # that windows may add. Many features get the wider windows alone.
_LEAST_VARIANCE = 1e-4  # as a share of the feature's whole variance


def widths_for(labels: Sequence[Sequence[str | None]], features: int) -> list[int]:
    """Choose the widths by how long a label usually lasts. Where it changes every few steps, there are none."""
    runs = [sum(1 for _ in run) for own in labels for label, run in groupby(filter(None, own))]
    widest = min(2 ** int(np.log2(np.median(runs))), WIDEST) if runs else 0
    widths = [widest // _FACTOR**number for number in range(min(_COUNT, _MOST_INPUTS // (len(MEASURES) * features)))]
    return [width for width in reversed(widths) if width >= _NARROWEST]


@kernel
def fill_windows(scores: Array, begin: int, reaches: Array, out: Array) -> None:
    """Write the means and the logs of the variances of `scores`, which may hold NaN, for the steps from `begin` on.

    A window reaches so many steps back and ahead, as far as there are any. `out` is [steps, windows, 2, features].
    """
    length, count = scores.shape
    size = padded(count)
    sums = aligned(length + 1, 3 * size)  # before each step: the known values' number, their sum, and their squares'
    for t in range(length):
        for d in range(0, count, LANES):
            value = load_scores(scores, (t, d), count - d)
            is_known = above(value, -np.inf)
            value = where(is_known, value, 0.0)
            store(sums, (t + 1, d), load(sums, (t, d)) + where(is_known, 1.0, 0.0))
            store(sums, (t + 1, size + d), load(sums, (t, size + d)) + value)
            store(sums, (t + 1, 2 * size + d), load(sums, (t, 2 * size + d)) + value * value)
    for t in range(len(out)):
        for window in range(len(reaches)):
            first = max(begin + t - reaches[window, 0], 0)
            last = min(begin + t + reaches[window, 1] + 1, length)
            for d in range(0, count, LANES):
                known = load(sums, (last, d)) - load(sums, (first, d))
                share = 1.0 / maximum(known, 1.0)
                mean = (load(sums, (last, size + d)) - load(sums, (first, size + d))) * share
                square = (load(sums, (last, 2 * size + d)) - load(sums, (first, 2 * size + d))) * share
                variance = where(above(known, 0.0), maximum(square - mean * mean, 0.0), 1.0)
                store_scores(out, (t, window, 0, d), mean, count - d)
                store_scores(out, (t, window, 1, d), log(variance + _LEAST_VARIANCE), count - d)
