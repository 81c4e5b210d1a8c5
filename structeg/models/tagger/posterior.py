"""What a tagger believes about one sentence: probabilities and runners-up. It needs no torch.

A sentence's `parts` are laid out as `structures.chain.cpu` says.
"""

import math
from functools import cached_property

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import kernel
from structeg.kernels.semirings import LOG, MAX
from structeg.kernels.vectors import aligned
from structeg.structures.chain.cpu import forward_backward, log_forward, path_score, scratch, step_row, viterbi
from structeg.structures.derivations import Edges, best_derivations, only


class Posterior:
    """The distribution over the labellings of a sentence, which must have tokens. All is linear in its length."""

    def __init__(self, parts: Array, length: int, labels: int) -> None:
        self.parts = parts
        self.length = length
        self.labels = labels

    @property
    def log_partition(self) -> float:
        return self._inferred[0]

    @property
    def marginals(self) -> Array:
        return self._inferred[1]

    def given(self, evidence: Array) -> "Posterior":
        """Return the distribution with this log-evidence [T,K] added to the scores."""
        parts = self.parts.copy()
        parts[: self.length, : self.labels] += evidence
        return Posterior(parts, self.length, self.labels)

    def sharpened(self, sharpness: float) -> "Posterior":
        """Return the distribution under the scores times `sharpness`."""
        return Posterior(self.parts * sharpness, self.length, self.labels)

    def best_path(self) -> Array:
        return _best_path(self.parts, self.length, self.labels)

    def surprise(self, path: Array) -> float:
        """Return −log of the path's probability."""
        return max(self.log_partition - _score_of(self.parts, self.labels, path), 0.0)

    def span_probability(self, path: Array, begin: int, end: int, before: Array, after: Array) -> float:
        """Return the chance that these tokens have the path's labels, and neighbours in `before` and `after`."""
        return _span_probability(self.parts, *self._forward, self.marginals, path, begin, end, before, after)

    def best(self, count: int) -> list[tuple[list[int], float]]:
        """Return up to `count` labellings with their probabilities, the best first."""
        top, alphas, _ = _forward(self.parts, self.length, self.labels, MAX)
        if top == -math.inf:
            return []
        labels = self.labels
        steps = self.parts[self.length : -2, :labels].reshape(-1, labels, labels)

        def edges_of(node: int) -> Edges:
            """A node is position × K + label. The root lies past the last position."""
            t, label = divmod(node, labels)
            if t == 0:
                return only()
            moves = steps[(t - 1) % len(steps), :, label] if t < self.length else 0.0
            return Edges(alphas[t - 1, :labels] + moves, lambda before: [(t - 1) * labels + before])

        return [
            ([node % labels for node in nodes[:0:-1]], math.exp(top - loss - self.log_partition))
            for loss, nodes in best_derivations(self.length * labels, edges_of, count)
        ]

    @cached_property
    def _inferred(self) -> tuple[float, Array]:
        return _marginals(self.parts, self.length, self.labels)

    @cached_property
    def _forward(self) -> tuple[Array, Array]:
        _, alphas, entries = _forward(self.parts, self.length, self.labels, LOG)
        return alphas, entries


@kernel
def best_chain(counts: Array, attributes: Array, values: Array, weights: Array, legal: Array) -> Array:
    """Decode one chain with shared transitions, which are the last weights but for start and end.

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
        if t == 0:
            for k in range(count):
                forward[t, k] = moves[count, k]
        else:
            for i in range(count):
                before = forward[t - 1, i]
                for k in range(count):
                    forward[t, k] = max(forward[t, k], before + moves[i, k])
        for _ in range(counts[t]):
            if attributes[place] >= 0:
                for k in range(count):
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
def _marginals(parts: Array, length: int, labels: int) -> tuple[float, Array]:
    """Return the log-partition, and the probabilities [T,K] of the labels."""
    out = aligned(len(parts), parts.shape[1])
    log_partition = forward_backward(parts, length, labels, scratch(len(parts), length, labels), out, True)
    return log_partition, out[:length, :labels].copy()


@kernel
def _best_path(parts: Array, length: int, labels: int) -> Array:
    work = scratch(0, length, labels)
    viterbi(parts, length, labels, work)
    return work.path[:length]


@kernel
def _score_of(parts: Array, labels: int, path: Array) -> float:
    return path_score(parts, len(path), labels, path)


@kernel
def _forward(parts: Array, length: int, labels: int, semiring: int) -> tuple[float, Array, Array]:
    """Return the forward pass's value and tables: α_t, and the share of it that entered from position t − 1."""
    work = scratch(0, length, labels)
    return log_forward(parts, length, labels, work, semiring), work.forward, work.backward


@kernel
def _span_probability(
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
    """Return the chance that a span has `path`'s labels, and neighbours among `before` and `after` [K].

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
