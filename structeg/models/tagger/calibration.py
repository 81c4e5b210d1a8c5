"""Finds the scale at which a tagger's marginals best predict held-out tags."""

import math
from collections.abc import Callable

import numpy as np

from structeg.arrays import Array

_MOST_SENTENCES = 1000
_MOST_PAIRS = 1e8  # sentences × K², which bounds the time where labels are many


def best_sharpness(marginals: Callable[[int, float], Array], gold: dict[int, Array], labels: int) -> float:
    """`marginals(i, sharpness)` is [T,K], and `gold[i]` has −1 for a label that the tagger lacks.

    It holds one sentence's scores at a time.
    """
    from scipy.optimize import minimize_scalar

    if not gold:
        return 1.0
    most = min(_MOST_SENTENCES, _MOST_PAIRS / labels**2)
    chosen = {
        i: (np.flatnonzero(gold[i] >= 0), gold[i][gold[i] >= 0]) for i in list(gold)[:: math.ceil(len(gold) / most)]
    }

    def loss(log_sharpness: float) -> float:
        chances = [marginals(i, math.exp(log_sharpness))[known] for i, known in chosen.items()]
        return -np.log(np.concatenate(chances) + 1e-6).sum()

    return math.exp(minimize_scalar(loss, bounds=(-3, 4), options={"xatol": 0.02}).x)
