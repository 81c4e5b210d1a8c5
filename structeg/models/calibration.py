"""Finds the factor on a model's scores at which its probabilities best predict held-out labels."""

import math
from collections.abc import Callable

_USUAL = math.log(4.0)  # for the hinge, on every corpus that we tried. It decides where the examples are very few.


def best_sharpness(surprise: Callable[[float], float]) -> float:
    """`surprise(sharpness)` is the labels' negative log-probability."""
    from scipy.optimize import minimize_scalar

    def loss(log_sharpness: float) -> float:
        return surprise(math.exp(log_sharpness)) + (log_sharpness - _USUAL) ** 2

    return math.exp(minimize_scalar(loss, bounds=(-3, 4), options={"xatol": 0.02}).x)
