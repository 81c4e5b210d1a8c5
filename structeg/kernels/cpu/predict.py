"""Prediction with a linear model whose inputs are a `Design`."""

import numpy as np

from structeg.kernels.cpu.chain import scratch, viterbi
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
def best_chain(ends: Array, attributes: Array, values: Array, weights: Array, legal: Array) -> Array:
    """`best` for one chain with shared transitions, which are the last weights but for start and end.

    Token t's attributes end at `ends[t]`, and −1 is none. Plain arrays are much cheaper to make than a `Design`.
    """
    length, count = len(ends), weights.shape[1]
    parts, place = aligned(length + count + 2, padded(count)), 0
    for row in range(len(parts)):
        for k in range(parts.shape[1]):
            parts[row, k] = legal[max(row - length + 1, 0), k]
    for t in range(length):
        while place < ends[t]:
            for k in range(count if attributes[place] >= 0 else 0):
                parts[t, k] += values[place] * weights[attributes[place], k]
            place += 1
    for row in range(length, len(parts)):
        for k in range(count):
            parts[row, k] += weights[row - len(parts), k]
    work = scratch(len(parts), length, count)
    if length:
        viterbi(parts, length, count, work)
    return work.path[:length]


@kernel
def potentials(design: Design, corpus: Corpus, i: int, weights: Array) -> Array:
    """The scores of example i's parts, with −inf for those that are forbidden."""
    rows = count_rows(design, i)
    parts, fixed = np.empty((rows, padded(design.columns))), np.empty((rows, padded(design.columns)))
    score(design, i, weights, 0.0, room(design, rows), parts)
    constrain(corpus, i, fixed)
    combine(parts, 1.0, fixed, 1.0, parts)
    return parts
