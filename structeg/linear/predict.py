"""Prediction with a linear model whose inputs are a `FeatureMatrix`."""

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import kernel
from structeg.kernels.vectors import aligned, combine, padded
from structeg.linear.matrix import FeatureMatrix
from structeg.linear.product import count_rows, dense_buffers, most_rows, score
from structeg.structures.corpus import Corpus, constrain, decode, workspace


@kernel
def best(matrix: FeatureMatrix, corpus: Corpus, weights: Array, ids: Array) -> None:
    """Decode these examples into `corpus.labels`."""
    most = most_rows(matrix, ids)
    buffers = dense_buffers(matrix, most)
    work = workspace(corpus, most)
    parts = aligned(most, padded(matrix.columns))
    constraints = aligned(most, padded(matrix.columns))
    for i in ids:
        rows = count_rows(matrix, i)
        score(matrix, i, weights, 0.0, buffers, parts[:rows])
        constrain(corpus, i, constraints[:rows])
        combine(parts, 1.0, constraints, 1.0, parts[:rows])
        decode(corpus, i, parts[:rows], work)


@kernel
def potentials(matrix: FeatureMatrix, corpus: Corpus, i: int, weights: Array) -> Array:
    """The scores of example i's parts, with −inf for those that are forbidden."""
    rows = count_rows(matrix, i)
    parts = np.empty((rows, padded(matrix.columns)))
    constraints = np.empty((rows, padded(matrix.columns)))
    score(matrix, i, weights, 0.0, dense_buffers(matrix, rows), parts)
    constrain(corpus, i, constraints)
    combine(parts, 1.0, constraints, 1.0, parts)
    return parts
