"""Helps a model to find its weights that are in use, and its largest."""

from typing import NamedTuple

import numpy as np

from structeg.arrays import Array


class Weight(NamedTuple):
    feature: str
    label: str
    value: float


def in_use(weights: Array, begin: int, count: int, height: int = 1) -> Array:
    """Tell which of `count` attributes, of `height` rows each from row `begin` on, have a weight that is not 0."""
    return np.asarray(weights[begin : begin + count * height].reshape(count, height * weights.shape[1]).any(1))


def largest(weights: Array, count: int) -> tuple[Array, Array]:
    """Return the rows and columns of the largest positive entries, in order."""
    flat = weights.ravel()
    top = np.argpartition(-flat, count)[:count] if count < len(flat) else np.arange(len(flat))
    top = top[np.argsort(-flat[top], kind="stable")]
    return np.divmod(top[flat[top] > 0], weights.shape[1])
