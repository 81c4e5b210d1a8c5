"""Viterbi over all labels from sparse weights, for prediction and for the certificate of the active route."""

from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline, kernel
from structeg.kernels.simd import LANES, largest, load, maximum, splat, store, where
from structeg.kernels.vectors import NEVER, add_to, aligned, fill, first, peak
from structeg.linear.matrix import FeatureMatrix
from structeg.linear.sparse import Rows
from structeg.structures.lattice.corpus import Lattices


class SparseChains(NamedTuple):
    weights: Rows
    moves: Array  # [K + 2, padded K]: the transitions, start and end, with −inf for what is illegal and for padding
    tops: Array  # each row's largest


class Nominees(NamedTuple):
    """A few labels to make active for each token, the best first."""

    labels: Array  # −1 for none
    gains: Array  # by how much each beats the token's active labels
    path: Array  # [tokens]: the best path's label


class Scratch(NamedTuple):
    forward: Array
    sources: Array  # the labels before a position that are worth following
    path: Array
    gains: Array


@allocating
def _scratch(matrix: FeatureMatrix, chains: SparseChains) -> Scratch:
    longest = 0
    for i in range(matrix.items.shape[1] - 1):
        longest = max(longest, matrix.items[0, i + 1] - matrix.items[0, i])
    width = chains.moves.shape[1]
    return Scratch(aligned(longest, width), np.empty(width, np.int64), np.empty(longest, np.int64), np.empty(width))


@helper
def _emissions(matrix: FeatureMatrix, weights: Rows, i: int, out: Array) -> int:
    """Write sentence i's scores of each label to `out`, and return its length."""
    begin = matrix.items[0, i]
    length = matrix.items[0, i + 1] - begin
    fill(out, 0, length, 0.0)
    for t in range(length):
        for place in range(matrix.pointers[begin + t], matrix.pointers[begin + t + 1]):
            row = matrix.attributes[place]
            value = matrix.values[place] if len(matrix.values) else 1.0
            for entry in range(np.uint64(weights.starts[row]), np.uint64(weights.starts[row + 1])):
                out[t, weights.columns[entry]] += weights.values[entry] * value
    return length


@helper
def _step(chains: SparseChains, t: int, work: Scratch) -> None:
    """Add the best way into each label to `forward[t]`. A label is skipped if the leading one beats all its moves."""
    forward = work.forward
    moves = chains.moves
    count = len(moves) - 2
    leader = 0
    for i in range(count):
        leader = i if forward[t - 1, i] > forward[t - 1, leader] else leader
    sources = 0
    floor = _least(moves, leader, count) + forward[t - 1, leader]
    for i in range(count):
        work.sources[sources] = i
        sources += forward[t - 1, i] + chains.tops[i] > floor
    for k in range(0, count, LANES):
        best = load(moves, (leader, k)) + forward[t - 1, leader]
        for n in range(sources):
            i = work.sources[n]
            best = maximum(load(moves, (i, k)) + forward[t - 1, i], best)
        add_to(forward, (t, k), best)


@inline
def _least(moves: Array, row: int, count: int) -> float:
    lowest = splat(NEVER)
    for k in range(0, count, LANES):
        lowest = maximum(lowest, where(first(count - k), 0.0 - load(moves, (row, k)), NEVER))
    return -largest(lowest)


@inline
def _through(chains: SparseChains, length: int, t: int, label: int, work: Scratch) -> float:
    """Return the best score up to this label at t, with its move to the path's next label."""
    return work.forward[t, label] + (chains.moves[label, work.path[t + 1]] if t < length - 1 else 0.0)


@helper
def _viterbi(chains: SparseChains, length: int, work: Scratch) -> float:
    """Decode the emissions in `work.forward`, and return the best score. Ties go to the lower label."""
    count = len(chains.moves) - 2
    for k in range(0, count, LANES):
        add_to(work.forward, (0, k), load(chains.moves, (count, k)))
        add_to(work.forward, (length - 1, k), load(chains.moves, (count + 1, k)))
    for t in range(1, length):
        _step(chains, t, work)
    for t in range(length - 1, -1, -1):
        best = NEVER
        work.path[t] = 0
        for label in range(count):
            if _through(chains, length, t, label, work) > best:
                best = _through(chains, length, t, label, work)
                work.path[t] = label
    return peak(work.forward, length - 1, length)


@kernel
def best(matrix: FeatureMatrix, chains: SparseChains, labels: Array) -> None:
    """Decode every sentence into `labels`."""
    work = _scratch(matrix, chains)
    for i in range(matrix.items.shape[1] - 1):
        length = _emissions(matrix, chains.weights, i, work.forward)
        if length:
            _viterbi(chains, length, work)
        for t in range(length):
            labels[matrix.items[0, i] + t] = work.path[t]


@kernel
def potentials(matrix: FeatureMatrix, chains: SparseChains, i: int) -> Array:
    """Return the scores of sentence i's parts, with −inf for those that are forbidden."""
    moves = chains.moves
    parts = np.empty((matrix.items[0, i + 1] - matrix.items[0, i] + len(moves), moves.shape[1]))
    length = _emissions(matrix, chains.weights, i, parts)
    for row in range(len(parts)):
        for k in range(0, moves.shape[1], LANES):
            scores = load(parts, (row, k)) if row < length else load(moves, (row - length, k))
            store(parts, (row, k), where(first(matrix.columns - k), scores, NEVER))
    return parts


@helper
def _nominate(
    chains: SparseChains, length: int, t: int, active: Array, noise: Array, work: Scratch, labels: Array, gains: Array
) -> None:
    """Nominate the path's label unless it is active, and then others that beat the active ones, with noise.

    Many labels are nearly tied. Without noise all tokens would choose the same few, and the others a pass later.
    """
    count = len(chains.moves) - 2
    to_beat = NEVER
    for n in range(len(active)):
        to_beat = max(to_beat, _through(chains, length, t, active[n], work))
        work.forward[t, active[n]] = NEVER
    violators = 0
    for label in range(count):
        work.gains[label] = _through(chains, length, t, label, work) - to_beat
        work.sources[violators] = label
        violators += work.gains[label] > 0
    for n in range(len(labels)):
        chosen = -1
        if n == 0 and work.gains[work.path[t]] > NEVER:
            chosen = work.path[t]
        else:
            best = NEVER
            for label in work.sources[:violators]:
                if work.gains[label] + noise[label] > best:
                    best = work.gains[label] + noise[label]
                    chosen = label
        labels[n] = chosen
        if chosen >= 0:
            gains[n] = work.gains[chosen]
            work.gains[chosen] = NEVER


@kernel
def hinge_losses(
    begin: int,
    end: int,
    matrix: FeatureMatrix,
    chains: SparseChains,
    lattices: Lattices,
    noise: Array,
    losses: Array,
    nominees: Nominees,
) -> None:
    """Write each sentence's loss over all labels, and each token's nominees."""
    work = _scratch(matrix, chains)
    count = len(chains.moves) - 2
    for i in range(begin, end):
        length = _emissions(matrix, chains.weights, i, work.forward)
        token = matrix.items[0, i]
        gold_score = 0.0
        before = count  # the row of the start scores
        for t in range(length):
            gold = int(lattices.labels[lattices.nodes[token + t]])
            gold_score += work.forward[t, gold] + chains.moves[before, gold]
            work.forward[t, gold] -= 1.0  # Every other label costs 1.
            before = gold
        gold_score += chains.moves[count + 1, before]
        losses[i] = max(_viterbi(chains, length, work) + length - gold_score, 0.0)
        for t in range(length):
            nominees.path[token + t] = work.path[t]
            active = lattices.labels[lattices.nodes[token + t] : lattices.nodes[token + t + 1]]
            _nominate(
                chains,
                length,
                t,
                active,
                noise[(token + t) * 7919 % (len(noise) - count) :],
                work,
                nominees.labels[token + t],
                nominees.gains[token + t],
            )
