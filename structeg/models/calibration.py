"""Finds the factor on a model's scores at which its probabilities best predict held-out labels."""

import math
from collections.abc import Callable, Sequence

_USUAL = math.log(4.0)  # for the hinge, on every corpus that we tried. It decides where the examples are very few.


def best_sharpness(surprise: Callable[[float], float]) -> float:
    """`surprise(sharpness)` is the labels' negative log-probability."""
    from scipy.optimize import minimize_scalar

    def loss(log_sharpness: float) -> float:
        return surprise(math.exp(log_sharpness)) + (log_sharpness - _USUAL) ** 2

    return math.exp(minimize_scalar(loss, bounds=(-3, 4), options={"xatol": 0.02}).x)


def best_sharpness_and_offset(surprise: Callable[[float, float], float]) -> tuple[float, float]:
    """The same with an offset on every part's score."""
    from scipy.optimize import minimize

    def loss(point: Sequence[float]) -> float:
        return surprise(math.exp(point[0]), point[1]) + (point[0] - _USUAL) ** 2 + point[1] ** 2 / 4

    simplex = [[_USUAL / 2, 0.0], [0.0, 0.0], [_USUAL / 2, -2.0]]
    options = {"initial_simplex": simplex, "xatol": 0.05, "fatol": 0.5}
    found = minimize(loss, simplex[0], method="Nelder-Mead", bounds=[(-3, 4), (-30, 30)], options=options).x
    return math.exp(found[0]), float(found[1])
