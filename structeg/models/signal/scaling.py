"""Turns a signal's own units into its model's inputs: standard scores, and their means and spreads over windows.

A step has up to three windows, of which the widest is about as long as a label usually lasts. A window skips missing
values, and never reaches into another sequence. There are none if labels last under four steps. From 67 features on
there are fewer, and from 201 none.

Wild readings, such as a sensor's 65535, do not set a feature's scale, and their effect is damped. If there are over
five, they may be the true readings of a rare state, so the model also gets that feature at its whole scale.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np

from structeg.arrays import Array
from structeg.io.state import ModelState, require
from structeg.kernels.jit import kernel
from structeg.kernels.simd import LANES, above, load, load_some, maximum, minimum, store, where
from structeg.kernels.vectors import aligned, first, load_scores, log, padded, store_scores
from structeg.linear.outliers import FARTHEST, FEW_OUTLIERS, usual_range

_STEPS = 2048  # at a time, which stay in the cache
_SAMPLE = 100_000  # steps, which show each feature's usual range
_NO_WINDOWS = np.zeros((0, 2), np.int64)
_LEAST_DEVIATION = 0.1  # of a window's input. One that hardly varies is not magnified further.
WIDEST = 4096  # steps
MEASURES = "mean", "spread"
_NARROWEST = 4
_FACTOR = 4  # between one width and the next
_COUNT = 3
_MOST_INPUTS = 400  # that windows may add. Many features get the wider windows alone.
_LEAST_VARIANCE = 1e-4  # as a share of the feature's whole variance


class Scaling(NamedTuple):
    """The inputs are each feature's standard score; some of their squares; marks of what is missing; a 1; and windows.

    With the squares, the model covers a Gaussian HMM whose labels differ in their variance. Outliers have no part in a
    feature's centre and scale. A feature with many of them is repeated at its whole scale, which tells them apart.
    """

    centre: Array
    scale: Array
    squared: Array  # the numbers of the features that have more than two values
    gappy: Array  # and of those that training saw missing
    reach: Array  # the standard score beyond which a feature's grows only by its logarithm
    repeated: Array  # the features that come again after the others; the arrays above cover them too
    reaches: Array = _NO_WINDOWS  # how many steps each window looks back and ahead
    window_centre: Array = np.zeros(0, np.float32)  # of the windows' inputs
    window_factor: Array = np.zeros(0, np.float32)

    @classmethod
    def learn(cls, sequences: Sequence[Array], with_squares: bool, withstands_outliers: bool) -> Self:
        """Find each feature's centre, scale and reach, and which get a square, a mark of gaps or a repeat."""
        steps = sum(map(len, sequences))
        sample = np.concatenate([sequence[:: steps // _SAMPLE + 1] for sequence in sequences])
        least, most = np.transpose(
            [usual_range(feature) if withstands_outliers else (-np.inf, np.inf) for feature in sample.T]
        )
        repeated = np.flatnonzero(((sample < least) | (sample > most)).sum(0) > FEW_OUTLIERS)
        least = np.append(least, np.full(len(repeated), -np.inf))
        most = np.append(most, np.full(len(repeated), np.inf))

        def usual_chunks() -> Iterator[tuple[Array, Array]]:
            """Give the steps with NaN for the outliers, and which values those are."""
            for sequence in sequences:
                for given in in_chunks(sequence):
                    chunk = _with_repeats(given, repeated)
                    is_outlier = (chunk < least) | (chunk > most)
                    yield np.where(is_outlier, np.nan, chunk.astype(np.float64)), is_outlier

        lows, highs = zip(*((np.fmin.reduce(chunk), np.fmax.reduce(chunk)) for chunk, _ in usual_chunks()))
        low = np.nan_to_num(np.fmin.reduce(lows))
        high = np.nan_to_num(np.fmax.reduce(highs))
        half = np.where(high > low, high / 2 - low / 2, 1.0)
        middle = low / 2 + high / 2
        sums = np.zeros((5, len(low)))
        for chunk, is_outlier in usual_chunks():
            is_known = chunk == chunk
            within = np.where(is_known, (chunk - middle) / half, 0.0)  # Its squares cannot overflow.
            is_inner = (chunk > low) & (chunk < high)
            sums += [is_known.sum(0), within.sum(0), (within**2).sum(0), is_inner.sum(0), is_outlier.sum(0)]
        count, first, second, inner, outliers = sums
        mean = first / count.clip(min=1)
        deviation = np.sqrt((second / count.clip(min=1) - mean**2).clip(min=1e-12))
        scale = np.where(high > low, half * deviation, np.finfo(np.float64).max)  # A constant is worth nothing.
        squared = np.flatnonzero((inner > 0) & with_squares)
        gappy = np.flatnonzero(count + outliers < steps)
        reach = np.where(outliers > 0, (1 + np.abs(mean)) / deviation, FARTHEST).clip(max=FARTHEST)
        return cls(middle + half * mean, scale, squared, gappy, reach, repeated)

    def with_windows(self, sequences: Sequence[Array], widths: Sequence[int], looks_ahead: bool) -> Self:
        """Add windows of these widths, whose inputs are standardised on the sequences."""
        ahead = np.array(widths, np.int64) // 2 * looks_ahead
        count = len(widths) * len(MEASURES) * self.width
        raw = self._replace(
            reaches=np.column_stack([np.array(widths, np.int64) - 1 - ahead, ahead]),
            window_centre=np.zeros(count, np.float32),
            window_factor=np.ones(count, np.float32),
        )
        chunks = [(steps, begin) for steps in sequences for begin in range(0, len(steps), self._chunk)]
        spread = chunks[:: sum(map(len, sequences)) // _SAMPLE + 1]
        sample = np.concatenate([raw._inputs_from(*chunk)[:, self.size :] for chunk in spread])
        deviation = sample.std(0, dtype=np.float64).clip(min=_LEAST_DEVIATION)
        return raw._replace(
            window_centre=sample.mean(0, np.float64).astype(np.float32),
            window_factor=(1 / deviation).astype(np.float32),
        )

    @property
    def widths(self) -> list[int]:
        return (self.reaches.sum(1) + 1).tolist()

    @property
    def width(self) -> int:
        """The number of features that a step must have."""
        return len(self.centre) - len(self.repeated)

    @property
    def size(self) -> int:
        return len(self.centre) + len(self.squared) + len(self.gappy) + 1 + len(self.window_centre)

    def names(self, features: Sequence[str]) -> list[str]:
        windows = [
            f"{name}: {measure} over {width}" for width in self.widths for measure in MEASURES for name in features
        ]
        features = [*features, *(f"{features[n]} at its whole scale" for n in self.repeated)]
        squares = [f"{features[n]} squared" for n in self.squared]
        return [*features, *squares, *(f"{features[n]} missing" for n in self.gappy), "bias", *windows]

    def inputs(self, steps: Array) -> Iterator[Array]:
        """Give a sequence's inputs [T, size] in float32, a chunk at a time. A missing value counts as the mean."""
        return (self._inputs_from(steps, begin) for begin in range(0, len(steps), self._chunk))

    def state(self) -> ModelState:
        return ModelState({}, self._asdict())

    @classmethod
    def restore(cls, state: ModelState) -> Self:
        centre = state.array("centre", np.float64, None)
        scale = state.array("scale", np.float64, len(centre))
        reach = state.array("reach", np.float64, len(centre))
        squared, gappy, repeated = (state.array(name, np.int64, None) for name in ("squared", "gappy", "repeated"))
        are_inside = all(((numbers >= 0) & (numbers < len(centre))).all() for numbers in (squared, gappy))
        are_inside &= bool(((repeated >= 0) & (repeated < len(centre) - len(repeated))).all())
        are_positive = (scale > 0).all() and (reach > 0).all()
        require(are_inside and are_positive and np.isfinite(centre).all(), "its scaling is out of range")
        reaches = state.array("reaches", np.int64, None, 2)
        count = len(reaches) * len(MEASURES) * (len(centre) - len(repeated))
        standards = [state.array(name, np.float32, count) for name in ("window_centre", "window_factor")]
        require(
            ((reaches >= 0) & (reaches < WIDEST) & (reaches.sum(1, keepdims=True) > 1)).all()
            and np.isfinite(standards).all(),
            "its windows are out of range",
        )
        return cls(centre, scale, squared, gappy, reach, repeated, reaches, *standards)

    @property
    def _chunk(self) -> int:
        return max(_STEPS, 4 * max(self.widths, default=0))

    def _inputs_from(self, steps: Array, begin: int) -> Array:
        """Return the inputs of one chunk of a sequence. Its windows read the steps around it too."""
        back, ahead = self.reaches.max(0, initial=0).tolist()
        first = max(begin - back, 0)
        given = steps[first : begin + self._chunk + ahead]
        out = np.empty((len(given), self.size), np.float32)
        chunk = np.ascontiguousarray(_with_repeats(given, self.repeated), np.float64)
        standardise(chunk, self.centre, 1 / self.scale, self.squared, self.gappy, self.reach, out)
        inputs = out[begin - first :][: self._chunk]
        if len(self.reaches):
            scores = np.where(np.isnan(chunk[:, : self.width]), np.float32(np.nan), out[:, : self.width])
            windows = np.empty((len(inputs), len(self.reaches), len(MEASURES), self.width), np.float32)
            centre, factor = (one.reshape(windows.shape[1:]) for one in (self.window_centre, self.window_factor))
            fill_windows(scores, begin - first, self.reaches, centre, factor, windows)
            inputs[:, -len(self.window_centre) :] = windows.reshape(len(inputs), -1)
        return inputs


def in_chunks(steps: Array) -> Iterator[Array]:
    return (steps[begin : begin + _STEPS] for begin in range(0, len(steps), _STEPS))


def _with_repeats(steps: Array, repeated: Array) -> Array:
    return np.hstack([steps, steps[:, repeated]]) if len(repeated) else steps


@kernel
def standardise(
    steps: Array, centre: Array, factor: Array, squared: Array, gappy: Array, reach: Array, out: Array
) -> None:
    """Write the inputs that `Scaling` describes to `out`, but for the windows."""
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
        row[count + len(squared) + len(gappy)] = 1.0


def widths_for(labels: Sequence[Sequence[str | None]], features: int) -> list[int]:
    """Choose the widths by how long a label usually lasts. Where it changes every few steps, there are none."""
    runs = [length for sequence in labels for length in _run_lengths(sequence)]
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
