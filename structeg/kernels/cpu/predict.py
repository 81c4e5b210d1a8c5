"""Prediction with a linear model whose inputs are a `Design`."""

import numpy as np

from structeg.kernels.cpu.examples import Corpus, constrain, decode, workspace
from structeg.kernels.cpu.jit import Array, kernel
from structeg.kernels.cpu.linear import Design, count_rows, room, score
from structeg.kernels.cpu.vectors import aligned, combine, padded


@kernel
def best(first: int, last: int, design: Design, corpus: Corpus, weights: Array, values: Array) -> None:
    """Decode examples `first` to `last` into `corpus.labels`, and their scores into `values`."""
    most = 0
    for i in range(first, last):
        most = max(most, count_rows(design, i))
    space, work = room(design, most), workspace(corpus, most)
    parts, fixed = aligned(most, padded(design.columns)), aligned(most, padded(design.columns))
    for i in range(first, last):
        rows = count_rows(design, i)
        score(design, i, weights, 0.0, space, parts[:rows])
        constrain(corpus, i, fixed[:rows])
        combine(parts, 1.0, fixed, 1.0, parts[:rows])
        values[i] = decode(corpus, i, parts[:rows], work)


@kernel
def potentials(design: Design, corpus: Corpus, i: int, weights: Array) -> Array:
    """The scores of example i's parts, with −inf for those that are forbidden."""
    rows = count_rows(design, i)
    parts, fixed = np.empty((rows, padded(design.columns))), np.empty((rows, padded(design.columns)))
    score(design, i, weights, 0.0, room(design, rows), parts)
    constrain(corpus, i, fixed)
    combine(parts, 1.0, fixed, 1.0, parts)
    return parts
