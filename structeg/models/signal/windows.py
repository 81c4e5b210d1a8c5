"""What a signal does around each step: its features' means and spreads over a few widths."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import kernel
from structeg.kernels.simd import LANES, above, load, load_some, maximum, minimum, store, where
from structeg.kernels.vectors import aligned, first, load_scores, log, padded, store_scores

WIDEST = 4096  # steps
MEASURES = "mean", "spread"
_NARROWEST = 4
_FACTOR = 4  # between one width and the next
_COUNT = 3
_MOST_INPUTS = 400  # that windows may add. Many features get the wider windows alone.
_LEAST_VARIANCE = 1e-4  # as a share of the feature's whole variance


def widths_for(labels: Sequence[Sequence[str | None]], features: int) -> list[int]:
    """Choose the widths by how long a label usually lasts. Where it changes every few steps, there are none."""
    runs = [length for own in labels for length in _run_lengths(own)]
    widest = min(2 ** int(np.log2(np.median(runs))), WIDEST) if runs else 0
    widths = [widest // _FACTOR**number for number in range(min(_COUNT, _MOST_INPUTS // (len(MEASURES) * features)))]
    return [width for width in reversed(widths) if width >= _NARROWEST]


def _run_lengths(labels: Sequence[str | None]) -> Iterator[int]:
    """Give how long each label lasts. Unknown steps between two of one label count toward it."""
    known = (t for t, label in enumerate(labels) if label is not None)
    for _, run in groupby(known, labels.__getitem__):
        steps = list(run)
        yield steps[-1] - steps[0] + 1


@kernel
def fill_windows(scores: Array, begin: int, reaches: Array, centre: Array, factor: Array, out: Array) -> None:
    """Write the means and the logs of the variances of `scores`, which may hold NaN, for the steps from `begin` on.

    A window reaches so many steps back and ahead, as far as there are any. `out` is [steps, windows, 2, features],
    standardised by `centre` and `factor`. Where under half of a window is known, its spread shrinks toward 0.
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
            low = max(begin + t - reaches[window, 0], 0)
            high = min(begin + t + reaches[window, 1] + 1, length)
            half = (reaches[window, 0] + reaches[window, 1] + 1) / 2
            for d in range(0, count, LANES):
                known = load(sums, (high, d)) - load(sums, (low, d))
                share = 1.0 / maximum(known, 1.0)
                mean = (load(sums, (high, size + d)) - load(sums, (low, size + d))) * share
                square = (load(sums, (high, 2 * size + d)) - load(sums, (low, 2 * size + d))) * share
                spread = log(maximum(square - mean * mean, 0.0) + _LEAST_VARIANCE)
                trusts = minimum(known, 1.0), minimum(maximum(known - 1.0, 0.0) * (1 / (half - 1)), 1.0)
                for measure in range(2):
                    place = window, measure, d
                    centred = (spread if measure else mean) - load_some(centre, place, first(count - d))
                    standard = centred * load_some(factor, place, first(count - d))
                    store_scores(
                        out, (t, window, measure, d), standard * (trusts[1] if measure else trusts[0]), count - d
                    )
