"""Prediction with a linear model whose inputs are a `FeatureMatrix`."""

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import kernel
from structeg.kernels.vectors import aligned, combine, padded
from structeg.linear.matrix import FeatureMatrix
from structeg.linear.product import count_rows, most_rows, open_table, score
from structeg.structures.corpus import Corpus, constrain, decode, workspace


@kernel
def best(matrix: FeatureMatrix, corpus: Corpus, weights: Array, ids: Array) -> None:
    """Decode these examples into `corpus.labels`."""
    most = most_rows(matrix, ids)
    table = open_table(matrix, weights)
    work = workspace(corpus, most)
    parts = aligned(most, padded(matrix.columns))
    constraints = aligned(most, padded(matrix.columns))
    for n, i in enumerate(ids):
        rows = count_rows(matrix, i)
        score(matrix, i, ids[min(n + 1, len(ids) - 1)], table, 0.0, parts[:rows])
        constrain(corpus, i, constraints[:rows])
        combine(parts, 1.0, constraints, 1.0, parts[:rows])
        decode(corpus, i, parts[:rows], work)


@kernel
def potentials(matrix: FeatureMatrix, corpus: Corpus, begin: int, end: int, weights: Array) -> Array:
    """Return the scores of these examples' parts, one after the other, with −inf for those that are forbidden."""
    total = most = 0
    for i in range(begin, end):
        total += count_rows(matrix, i)
        most = max(most, count_rows(matrix, i))
    table = open_table(matrix, weights)
    parts = np.empty((total, padded(matrix.columns)))
    constraints = np.empty((most, padded(matrix.columns)))
    row = 0
    for i in range(begin, end):
        example = parts[row : row + count_rows(matrix, i)]
        score(matrix, i, min(i + 1, end - 1), table, 0.0, example)
        constrain(corpus, i, constraints[: len(example)])
        combine(example, 1.0, constraints, 1.0, example)
        row += len(example)
    return parts
