"""Finds the scale of a model's scores at which its confidences are truest on labels that it has not seen.

The measure is the same for every kind of model. It is the log loss of the confidences in what the model predicts: its
tags, heads, constituents or entities. The model gives that loss as a function of the scale.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.io.sentences import Sentence

_USUAL = {"log": 0.0, "softmax_margin": math.log(4.0), "hinge": math.log(4.0)}  # It decides where examples are few.
_LEAST_PROBABILITY = 1e-6
_CLEAR_GAIN = 0.05  # of the loss
_LEAST_GAIN = 10.0  # nats, which chance would seldom give


class Calibration(NamedTuple):
    """Probabilities come from the scores times `sharpness`. A span's score also gets the `offset`."""

    sharpness: float = 1.0
    offset: float = 0.0


LogLoss = Callable[[Calibration], float]


def best_calibration(losses: Sequence[LogLoss], objective: str, with_offset: bool) -> Calibration:
    """Minimise the sum of these losses, with a slight pull toward what is usual for the objective.

    The objective `log` has probabilities of its own, which stay unless they are clearly off.
    """
    from scipy.optimize import minimize, minimize_scalar

    usual = _USUAL[objective]

    def total(log_sharpness: float, offset: float = 0.0) -> float:
        tried = Calibration(math.exp(log_sharpness), float(offset))
        return sum(loss(tried) for loss in losses) + (log_sharpness - usual) ** 2 + offset**2 / 4

    if with_offset:
        simplex = [[0.7, 0.0], [0.0, 0.0], [0.7, -2.0]]
        options = {"initial_simplex": simplex, "xatol": 0.05, "fatol": 0.5}
        bounds = [(-3, 4), (-30, 30)]
        best = minimize(lambda point: total(*point), simplex[0], method="Nelder-Mead", bounds=bounds, options=options)
    else:
        best = minimize_scalar(total, bounds=(-3, 4), options={"xatol": 0.02})
    if objective == "log" and total(0.0) - best.fun < max(_CLEAR_GAIN * best.fun, _LEAST_GAIN):
        return Calibration()
    log_sharpness, *offset = np.atleast_1d(best.x).tolist()
    return Calibration(math.exp(log_sharpness), *offset)


def binary_surprise(confidences: Array, right: Array) -> float:
    """Return the log loss of predictions with these confidences. `right` is 1 or 0 for each, or a probability."""
    chances = np.clip(confidences, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    return float(-(right * np.log(chances) + (1 - right) * np.log1p(-chances)).sum())


def evenly_spread(sentences: Sequence[Sentence], most_tokens: float) -> Sequence[Sentence]:
    """Take every n-th sentence, so that about so many tokens remain."""
    return sentences[:: max(math.ceil(sum(sentence.length for sentence in sentences) / most_tokens), 1)]
