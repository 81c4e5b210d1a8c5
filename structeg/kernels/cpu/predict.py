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
def best_chain(ends: Array, attributes: Array, values: Array, weights: Array, legal: Array) -> Array:
    """`best` for one chain with shared transitions, which are the last weights but for start and end.

    Token t's attributes end at `ends[t]`, and −1 is none. Plain arrays are much cheaper to make than a `Design`. The
    loops are plain too: a short burst of AVX-512 slows the caller's Python by more than it saves.
    """
    length, count = len(ends), weights.shape[1]
    moves = weights[-count - 2 :] + legal[1:, :count]
    forward, path, place = np.full((length, count), -np.inf), np.zeros(length, np.int64), 0
    for t in range(length):
        for i in range(count if t else 1):
            before, row = (forward[t - 1, i], i) if t else (0.0, count)
            for k in range(count):
                forward[t, k] = max(forward[t, k], before + moves[row, k])
        while place < ends[t]:
            for k in range(count if attributes[place] >= 0 else 0):
                forward[t, k] += values[place] * weights[attributes[place], k]
            place += 1
    for t in range(length - 1, -1, -1):
        top = -np.inf
        for i in range(count):
            value = forward[t, i] + (moves[i, path[t + 1]] if t < length - 1 else moves[count + 1, i])
            if value > top:
                top, path[t] = value, i
    return path


@kernel
def potentials(design: Design, corpus: Corpus, i: int, weights: Array) -> Array:
    """The scores of example i's parts, with −inf for those that are forbidden."""
    rows = count_rows(design, i)
    parts, fixed = np.empty((rows, padded(design.columns))), np.empty((rows, padded(design.columns)))
    score(design, i, weights, 0.0, room(design, rows), parts)
    constrain(corpus, i, fixed)
    combine(parts, 1.0, fixed, 1.0, parts)
    return parts
