"""From a signal's own units to the inputs of its model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from structeg.arrays import Array
from structeg.io.state import ModelState, require
from structeg.models.signal.kernels import standardise

_STEPS = 2048  # at a time, which stay in the cache
_FARTHEST = 1e4  # standard deviations


class Scaling(NamedTuple):
    """The inputs are each feature's standard score; some of their squares; marks of what is missing; and a 1.

    With the squares, the model covers a Gaussian HMM whose labels differ in their variance.
    """

    centre: Array
    scale: Array
    squared: Array  # the numbers of the features that have more than two values
    gappy: Array  # and of those that training saw missing

    @classmethod
    def learn(cls, sequences: Sequence[Array], with_squares: bool) -> Self:
        def chunks() -> Iterator[Array]:
            return (chunk.astype(np.float64) for sequence in sequences for chunk in in_chunks(sequence))

        low = np.nan_to_num(np.fmin.reduce([np.fmin.reduce(chunk) for chunk in chunks()]))
        high = np.nan_to_num(np.fmax.reduce([np.fmax.reduce(chunk) for chunk in chunks()]))
        half = np.where(high > low, high / 2 - low / 2, 1.0)
        middle = low / 2 + high / 2
        sums = np.zeros((4, len(low)))
        for chunk in chunks():
            is_known = chunk == chunk
            within = np.where(is_known, (chunk - middle) / half, 0.0)  # Its squares cannot overflow.
            sums += [is_known.sum(0), within.sum(0), (within**2).sum(0), ((chunk > low) & (chunk < high)).sum(0)]
        count, first, second, inner = sums
        mean = first / count.clip(min=1)
        deviation = np.sqrt((second / count.clip(min=1) - mean**2).clip(min=1e-12))
        scale = np.where(high > low, half * deviation, np.finfo(np.float64).max)  # A constant is worth nothing.
        gappy = np.flatnonzero(count < sum(map(len, sequences)))
        return cls(middle + half * mean, scale, np.flatnonzero(inner * with_squares), gappy)

    @property
    def size(self) -> int:
        return len(self.centre) + len(self.squared) + len(self.gappy) + 1

    def names(self, features: Sequence[str]) -> list[str]:
        squares = [f"{features[n]} squared" for n in self.squared]
        return [*features, *squares, *(f"{features[n]} missing" for n in self.gappy), "bias"]

    def inputs(self, steps: Array, out: Array | None = None) -> Array:
        """[T, size] in float32. A missing value counts as the mean."""
        out = np.empty((len(steps), self.size), np.float32) if out is None else out
        for begin in range(0, len(steps), _STEPS):
            chunk = np.ascontiguousarray(steps[begin : begin + _STEPS], np.float64)
            standardise(chunk, self.centre, 1 / self.scale, self.squared, self.gappy, _FARTHEST, out[begin:])
        return out

    def state(self) -> ModelState:
        return ModelState({}, self._asdict())

    @classmethod
    def restore(cls, state: ModelState) -> Self:
        centre = state.array("centre", np.float64, None)
        scale = state.array("scale", np.float64, len(centre))
        numbers = [state.array(name, np.int64, None) for name in ("squared", "gappy")]
        are_inside = all(((own >= 0) & (own < len(centre))).all() for own in numbers)
        require(are_inside and np.isfinite(centre).all() and (scale > 0).all(), "its scaling is out of range")
        return cls(centre, scale, *numbers)


def in_chunks(steps: Array) -> Iterator[Array]:
    return (steps[begin : begin + _STEPS] for begin in range(0, len(steps), _STEPS))
