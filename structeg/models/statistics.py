"""Intervals for ratios of counts, where the counts within a document are not independent.

The counts come as arrays [documents, ...]. How much documents differ gives an effective number of trials, for which the
interval is that of Clopper and Pearson. This is the method of Korn and Graubard (1998).
"""

from types import ModuleType

import numpy as np

from structeg.arrays import Array
from structeg.errors import InputError

LEVEL = 0.95
_TAIL = (1 - LEVEL) / 2


def interval(right: Array, total: Array) -> list[float]:
    """Return the interval of `right.sum() / total.sum()`."""
    return [float(lower_bound(right, total, _TAIL)), 1 - float(lower_bound(total - right, total, _TAIL))]


def lower_bound(right: Array, total: Array, risk: float, samples: int = 1) -> Array:
    """Return a bound that the true ratio is below with this risk.

    With 2 `samples`, it is one for the ratio in another sample of this size, which has its own luck.
    """
    special = _special()
    count = np.maximum(total.sum(0), 1)
    ratio = right.sum(0) / count
    independent = ratio * (1 - ratio) / count
    design_effect = np.maximum(_variance(_influences(right, total)) / np.maximum(independent, 1e-300), 1.0)
    few_documents = (special.ndtri(risk) / special.stdtrit(len(total) - 1, risk)) ** 2
    trials = total.sum(0) * few_documents / design_effect / samples
    successes = ratio * trials
    return np.where(successes > 0, special.betaincinv(successes, trials - successes + 1, risk), 0.0)


def difference_interval(ours: tuple[Array, Array], theirs: tuple[Array, Array], difference: float) -> list[float]:
    """Return the interval of the difference of two ratios on the same documents."""
    error = np.sqrt(_variance(_influences(*ours) - _influences(*theirs)))
    reach = float(_special().stdtrit(len(ours[0]) - 1, 1 - _TAIL) * error)
    return [max(difference - reach, -1.0), min(difference + reach, 1.0)]


def _special() -> ModuleType:
    """Import SciPy's functions. `scipy.stats` has them too, and takes longer to import than most evaluations."""
    try:
        from scipy import special
    except ImportError:
        raise InputError("thresholds and comparisons need SciPy: pip install scipy") from None
    return special


def _influences(right: Array, total: Array) -> Array:
    """Return how far the ratio falls if each document is left out."""
    ratio = right.sum(0) / np.maximum(total.sum(0), 1)
    return (right - ratio * total) / np.maximum(total.sum(0) - total, 1)


def _variance(influences: Array) -> Array:
    """Return the jackknife's estimate of the variance."""
    return np.square(influences).sum(0) * (len(influences) - 1) / len(influences)
