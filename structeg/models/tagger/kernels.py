"""Kernels for one sentence at a time. Its `parts` are laid out as `structures.chain.cpu` says."""

import math

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import kernel
from structeg.kernels.vectors import aligned
from structeg.structures.chain.cpu import forward_backward, log_forward, path_score, scratch, step_row, viterbi


@kernel
def best_chain(counts: Array, attributes: Array, values: Array, weights: Array, legal: Array) -> Array:
    """`linear.predict.best` for one chain with shared transitions, the last weights but for start and end.

    Token t has `counts[t]` attributes, and −1 is none. Plain arrays are much cheaper to make than a
    `FeatureMatrix`. The loops are plain too: a short burst of AVX-512 slows the caller's Python by more than it saves.
    """
    length = len(counts)
    count = weights.shape[1]
    moves = weights[-count - 2 :] + legal[1:, :count]
    forward = np.full((length, count), -np.inf)
    path = np.zeros(length, np.int64)
    place = 0
    for t in range(length):
        for i in range(count if t else 1):
            before, row = (forward[t - 1, i], i) if t else (0.0, count)
            for k in range(count):
                forward[t, k] = max(forward[t, k], before + moves[row, k])
        for _ in range(counts[t]):
            for k in range(count if attributes[place] >= 0 else 0):
                forward[t, k] += values[place] * weights[attributes[place], k]
            place += 1
    for t in range(length - 1, -1, -1):
        top = -np.inf
        for i in range(count):
            value = forward[t, i] + (moves[i, path[t + 1]] if t < length - 1 else moves[count + 1, i])
            if value > top:
                top = value
                path[t] = i
    return path


@kernel
def marginals(parts: Array, length: int, labels: int) -> tuple[float, Array]:
    """The log-partition, and the probabilities [T,K] of the labels."""
    out = aligned(len(parts), parts.shape[1])
    log_partition = forward_backward(parts, length, labels, scratch(len(parts), length, labels), out, True)
    return log_partition, out[:length, :labels].copy()


@kernel
def best_path(parts: Array, length: int, labels: int) -> Array:
    work = scratch(0, length, labels)
    viterbi(parts, length, labels, work)
    return work.path[:length]


@kernel
def score_of(parts: Array, labels: int, path: Array) -> float:
    return path_score(parts, len(path), labels, path)


@kernel
def forward(parts: Array, length: int, labels: int, semiring: int) -> tuple[float, Array, Array]:
    """`log_forward`'s value, and its two tables: α_t, and the share of it that entered from position t − 1."""
    work = scratch(0, length, labels)
    return log_forward(parts, length, labels, work, semiring), work.forward, work.backward


@kernel
def span_probability(
    parts: Array,
    alphas: Array,
    entries: Array,
    marginals: Array,
    path: Array,
    begin: int,
    end: int,
    before: Array,
    after: Array,
) -> float:
    """That tokens `begin` to `end` − 1 have `path`'s labels, and their neighbours labels among `before` and `after`.

    Read from right to left, p(y_{t−1} = i | y_t = j) is exp(α_{t−1}(i) + transition(i, j) − entry_t(j)).
    """
    length, labels = marginals.shape

    def given(t: int, i: int, j: int) -> float:
        return math.exp(alphas[t - 1, i] + parts[step_row(parts, length, labels, t) + i, j] - entries[t, j])

    probability = marginals[end - 1, path[end - 1]]
    if probability == 0:
        return 0.0
    if end < length:
        probability = 0.0
        for j in range(labels):
            if after[j] and marginals[end, j] > 0:
                probability += marginals[end, j] * given(end, path[end - 1], j)
    for t in range(end - 1, begin, -1):
        probability *= given(t, path[t - 1], path[t])
    if begin:
        share = 0.0
        for i in range(labels):
            if before[i]:
                share += given(begin, i, path[begin])
        probability *= share
    return min(probability, 1.0)
