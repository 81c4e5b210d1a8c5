"""Keeps a few wild readings, such as a sensor's 65535, from setting a feature's scale or outweighing the rest."""

import numpy as np

from structeg.arrays import Array

FARTHEST = 1e4  # standard deviations, the reach of a feature that had no outlier in training
FEW_OUTLIERS = 5  # More may be a rare state's true readings, so the feature then comes again at its whole scale.
_SPREADS = 10  # An outlier lies further from the median than so many spreads, each 2.6 deviations of a Gaussian.
_SAMPLE = 100_000


def usual_range(values: Array) -> tuple[float, float]:
    """Return the bounds beyond which a value of this feature is an outlier. NaN plays no part."""
    sample = values[:: len(values) // _SAMPLE + 1].astype(np.float64)
    halves = sample[~np.isnan(sample)] / 2  # Their differences cannot overflow.
    if not len(halves):
        return -np.inf, np.inf
    low, median, high = np.quantile(halves, [0.1, 0.5, 0.9], method="nearest").tolist()
    spread = high - low
    if not spread:  # Most are one value, so the others give the spread.
        others = np.abs(halves[halves != median] - median)
        spread = float(np.quantile(others, 0.5, method="lower")) if len(others) else np.inf
    return 2 * (median - _SPREADS * spread), 2 * (median + _SPREADS * spread)


def damped(scores: Array, reach: float) -> Array:
    """Let standard scores grow only by their logarithm beyond `reach`, which keeps their order."""
    beyond = np.maximum(np.abs(scores) - reach, 0.0)
    return np.where(beyond > 0, np.sign(scores) * (reach + np.log1p(beyond)), scores)
