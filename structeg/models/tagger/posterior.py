"""What a tagger believes about sentences: probabilities and runners-up. It needs no torch.

A sentence's `parts` are laid out as `structures.chain.cpu` says.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.kernels.jit import allocating, helper, kernel
from structeg.kernels.semirings import MAX
from structeg.kernels.vectors import aligned
from structeg.structures.chain.cpu import Scratch, label_marginals, log_forward, path_score, scratch, step_row, viterbi
from structeg.structures.derivations import Edges, best_derivations, only


class Posteriors(NamedTuple):
    """The distributions of some sentences, whose parts lie one after the other. So do their tokens in all results."""

    parts: Array
    rows: Array  # where each sentence's parts begin
    starts: Array  # and its tokens
    labels: int

    @classmethod
    def of_one(cls, parts: Array, length: int, labels: int) -> "Posteriors":
        return cls(parts, np.array([0, len(parts)]), np.array([0, length]), labels)

    @classmethod
    def joined(cls, groups: Sequence["Posteriors"]) -> "Posteriors":
        """Join groups of one sentence each."""
        if len(groups) == 1:
            return groups[0]
        rows = starts_of([len(group.parts) for group in groups])
        starts = starts_of([group.starts[-1] for group in groups])
        return cls(np.concatenate([group.parts for group in groups]), rows, starts, groups[0].labels)

    def each(self) -> Iterator["Posteriors"]:
        """Give each sentence as a group of its own."""
        for (begin, end), length in zip(pairwise(self.rows.tolist()), np.diff(self.starts).tolist()):
            yield self.of_one(self.parts[begin:end], length, self.labels)

    def sharpened(self, sharpness: float) -> "Posteriors":
        """Return the distributions under the scores times `sharpness`."""
        return self if sharpness == 1 else Posteriors(self.parts * sharpness, *self[1:])

    def best_paths(self) -> Array:
        paths = np.zeros(self.starts[-1], np.int64)
        _best_paths(self, paths)
        return paths

    def inferred(self) -> tuple[Array, Array]:
        """Return each sentence's log-partition, and each token's probabilities [T,K]."""
        found = np.zeros(len(self.starts) - 1), np.empty((self.starts[-1], self.labels))
        _marginals(self, *found)
        return found

    def masked(self, allowed: Mapping[int, Array]) -> "Posteriors":
        """Return the distributions in which these tokens have only the labels that are true for them."""
        parts = self.parts.copy()
        for t, labels in allowed.items():
            sentence = self.starts.searchsorted(t, "right") - 1
            parts[self.rows[sentence] + t - self.starts[sentence], : self.labels][~labels] = -math.inf
        return self._replace(parts=parts)

    def score(self, paths: Array) -> float:
        """Return the total score of a path through each sentence."""
        sentences = zip(pairwise(self.rows.tolist()), pairwise(self.starts.tolist()))
        return sum(_score_of(self.parts[a:b], self.labels, paths[c:d]) for (a, b), (c, d) in sentences if d > c)

    def surprise(self, paths: Array) -> float:
        """Return −log of the probability of all these paths."""
        return max(float(self.inferred()[0].sum()) - self.score(paths), 0.0)

    def token_marginals(self) -> Array:
        return self.inferred()[1]

    def ranked(self, count: int) -> Iterator[list[tuple[Array, float]]]:
        """Give up to `count` paths of each sentence with their probabilities, the best first."""
        for sentence, log_partition in zip(self.each(), self.inferred()[0].tolist()):
            best = _ranked_paths(sentence.parts, int(sentence.starts[-1]), self.labels, count)
            yield [(np.array(path, np.int64), math.exp(score - log_partition)) for path, score in best]

    def span_probabilities(self, paths: Array, begins: Array, ends: Array, separate: Array) -> Array:
        """Return for spans in order the chance of the paths' labels, with neighbours that are `separate` [K,K]."""
        found = np.empty(len(begins))
        _span_probabilities(self, paths, begins, ends, separate, found)
        return found

    def given(self, evidence: Array) -> "Posteriors":
        """Add log-evidence [T,K] to the scores of a group of one sentence."""
        parts = self.parts.copy()
        parts[: len(evidence), : self.labels] += evidence
        return self._replace(parts=parts)

    def transition(self, t: int, before: int, after: int) -> float:
        """Return the score of entering token t in a group of one sentence. Token 0 has the start's, and T the end's."""
        length = int(self.starts[-1])
        if t in (0, length):
            return self.parts[-2, after] if t == 0 else self.parts[-1, before]
        return self.parts[step_row(self.parts, length, self.labels, t) + before, after]


def _ranked_paths(parts: Array, length: int, labels: int, count: int) -> list[tuple[list[int], float]]:
    """Return up to `count` paths of one sentence with their scores, the best first."""
    if not length:
        return [([], 0.0)]
    top, alphas = _best_prefixes(parts, length, labels)
    if top == -math.inf:
        return []
    steps = parts[length:-2, :labels].reshape(-1, labels, labels)

    def edges_of(node: int) -> Edges:
        """A node is position × K + label. The root lies past the last position."""
        t, label = divmod(node, labels)
        if t == 0:
            return only()
        moves = steps[(t - 1) % len(steps), :, label] if t < length else 0.0
        return Edges(alphas[t - 1, :labels] + moves, lambda before: [(t - 1) * labels + before])

    best = best_derivations(length * labels, edges_of, count)
    return [([node % labels for node in nodes[:0:-1]], top - loss) for loss, nodes in best]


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


@allocating
def _room(group: Posteriors) -> tuple[Scratch, Array]:
    """Allocate what inference on any of the sentences needs, and room for its marginals."""
    rows = length = 0
    for i in range(len(group.starts) - 1):
        rows = max(rows, group.rows[i + 1] - group.rows[i])
        length = max(length, group.starts[i + 1] - group.starts[i])
    return scratch(rows, length, group.labels), aligned(rows, group.parts.shape[1])


@kernel
def _marginals(group: Posteriors, log_partitions: Array, marginals: Array) -> None:
    parts, rows, starts, labels = group
    work, out = _room(group)
    for i in range(len(starts) - 1):
        length = starts[i + 1] - starts[i]
        if length:
            log_partitions[i] = label_marginals(parts[rows[i] : rows[i + 1]], length, labels, work, out, True)[0]
        for t in range(length):
            for k in range(labels):
                marginals[starts[i] + t, k] = out[t, k]


@kernel
def _best_paths(group: Posteriors, paths: Array) -> None:
    parts, rows, starts, labels = group
    work = _room(group)[0]
    for i in range(len(starts) - 1):
        length = starts[i + 1] - starts[i]
        if length and viterbi(parts[rows[i] : rows[i + 1]], length, labels, work) > -math.inf:
            for t in range(length):
                paths[starts[i] + t] = work.path[t]


@kernel
def _score_of(parts: Array, labels: int, path: Array) -> float:
    return path_score(parts, len(path), labels, path)


@kernel
def _best_prefixes(parts: Array, length: int, labels: int) -> tuple[float, Array]:
    """Return the best score, and that of the best way to each label at each position, less the position's best."""
    work = scratch(0, length, labels)
    return log_forward(parts, length, labels, work, MAX), work.forward


@kernel
def _span_probabilities(
    group: Posteriors, paths: Array, begins: Array, ends: Array, separate: Array, found: Array
) -> None:
    """Follow each span from right to left, from the marginals of the token after it."""
    _, rows, starts, labels = group
    work, marginals = _room(group)
    n = 0
    for i in range(len(starts) - 1):
        if n == len(begins) or begins[n] >= starts[i + 1]:
            continue
        parts, path = group.parts[rows[i] : rows[i + 1]], paths[starts[i] : starts[i + 1]]
        length = len(path)
        is_rescaled = label_marginals(parts, length, labels, work, marginals, True)[1]
        while n < len(begins) and begins[n] < starts[i + 1]:
            begin, end = begins[n] - starts[i], ends[n] - starts[i]
            probability = marginals[end - 1, path[end - 1]]
            if probability and end < length:
                probability = 0.0
                for j in range(labels):
                    if separate[path[end - 1], j] and marginals[end, j] > 0:
                        _fill_sources(parts, length, labels, work, is_rescaled, end, j)
                        probability += marginals[end, j] * work.flipped[0, path[end - 1]]
            for t in range(end - 1, max(begin - 1, 0), -1):
                if not probability:
                    break
                _fill_sources(parts, length, labels, work, is_rescaled, t, path[t])
                share = 0.0
                for k in range(labels):
                    share += work.flipped[0, k] * (separate[k, path[t]] if t == begin else k == path[t - 1])
                probability *= share
            found[n] = min(probability, 1.0)
            n += 1


@helper
def _fill_sources(parts: Array, length: int, labels: int, work: Scratch, is_rescaled: bool, t: int, j: int) -> None:
    """Write p(y_{t−1} | y_t = j) to the first row of `work.flipped`, from the forward pass's tables."""
    row = step_row(parts, length, labels, t)
    mass = 0.0
    for k in range(labels):
        if is_rescaled:
            work.flipped[0, k] = work.forward[t - 1, k] * work.factors[row + k, j]
        else:
            work.flipped[0, k] = math.exp(work.forward[t - 1, k] + parts[row + k, j] - work.backward[t, j])
        mass += work.flipped[0, k]
    for k in range(labels):
        work.flipped[0, k] *= 1 / mass if mass else 0.0
