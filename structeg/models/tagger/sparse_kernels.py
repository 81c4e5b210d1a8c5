"""Viterbi over all labels from sparse weights, for prediction and for the certificate of the active route."""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from structeg.arrays import Array, ranges
from structeg.kernels.jit import allocating, helper, inline, kernel
from structeg.kernels.simd import LANES, above, largest, load, maximum, prefetch, splat, store, where
from structeg.kernels.vectors import NEVER, add_to, aligned, fill, first, peak
from structeg.linear.matrix import FeatureMatrix, pad_columns
from structeg.linear.sparse import Rows, SparseWeights
from structeg.structures.chain.lattices import Lattices

_FULL_SHARE = 1 / 6
_MOST_FULL_ENTRIES = 2**20
_AHEAD = 32  # attributes


class SparseChains(NamedTuple):
    weights: Rows
    full_places: Array  # each row's place in `full_rows`, or −1
    full_rows: Array  # [rows, padded K]: the fullest rows again, since vectors add those up faster
    moves: Array  # [K + 2, padded K]: the transitions, start and end, with −inf for what is illegal and for padding
    entering: Array  # [K + 1, padded K]: the transitions by the label that they enter, and then a row of zeros
    tops: Array  # [padded K]: each label's largest move
    bottoms: Array  # and its least

    @classmethod
    def of(cls, weights: SparseWeights, moves: Array) -> "SparseChains":
        rows = weights.rows
        count = weights.shape[1]
        sizes = np.diff(rows.starts)
        full = np.flatnonzero(sizes > count * _FULL_SHARE)
        full = full[np.argsort(-sizes[full], kind="stable")[: _MOST_FULL_ENTRIES // count]]
        places = np.full(len(sizes), -1, np.int32)
        places[full] = np.arange(len(full))
        table = np.zeros((len(full), moves.shape[1]))
        entries = ranges(rows.starts[full], sizes[full])
        table[places[full].repeat(sizes[full]), rows.columns[entries]] = rows.values[entries]
        entering = pad_columns(np.vstack([moves[:count, :count].T, np.zeros(count)]), NEVER)
        tops = pad_columns(moves[None, :count].max(2), NEVER)[0]
        return cls(rows, places, table, moves, entering, tops, moves[:, :count].min(1))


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
def _emissions(matrix: FeatureMatrix, chains: SparseChains, i: int, out: Array) -> int:
    """Write sentence i's scores of each label to `out`, and return its length."""
    starts, columns, weights = chains.weights
    begin = matrix.items[0, i]
    length = matrix.items[0, i + 1] - begin
    fill(out, 0, length, 0.0)
    for t in range(length):
        scores = out[t]
        for place in range(matrix.pointers[begin + t], matrix.pointers[begin + t + 1]):
            later = matrix.attributes[min(place + _AHEAD, len(matrix.attributes) - 1)]
            prefetch(starts, (later,))
            prefetch(chains.full_places, (later,))
            row = matrix.attributes[place]
            value = matrix.values[place] if len(matrix.values) else 1.0
            if chains.full_places[row] >= 0:
                for k in range(0, len(scores), LANES):
                    add_to(scores, (k,), load(chains.full_rows, (chains.full_places[row], k)) * value)
            else:
                for entry in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
                    scores[columns[entry]] += weights[entry] * value
    return length


@inline
def _first_largest(scores: Array, added: Array) -> int:
    """Return the first label at which the sum of two padded rows is largest."""
    best = splat(NEVER)
    for k in range(0, len(scores), LANES):
        best = maximum(load(scores, k) + load(added, k), best)
    top = largest(best)
    for k in range(0, len(scores), LANES):
        lanes = first(LANES) & ~above(top, load(scores, k) + load(added, k))
        if lanes:
            return k + trailing_zeros(lanes)
    return 0


@inline
def _list_above(scores: Array, added: Array, floor: float, labels: Array) -> int:
    """List the labels at which the sum of two padded rows is above the floor, and count them."""
    count = 0
    for k in range(0, len(scores), LANES):
        lanes = above(load(scores, k) + load(added, k), floor)
        while lanes:
            labels[count] = k + trailing_zeros(lanes)
            count += 1
            lanes &= lanes - 1
    return count


@helper
def _step(chains: SparseChains, t: int, work: Scratch) -> None:
    """Add the best way into each label to `forward[t]`. A label is skipped if the leading one beats all its moves."""
    forward = work.forward
    moves = chains.moves
    count = len(moves) - 2
    leader = _first_largest(forward[t - 1], chains.entering[count])
    sources = _list_above(forward[t - 1], chains.tops, chains.bottoms[leader] + forward[t - 1, leader], work.sources)
    for k in range(0, count, LANES):
        best = load(moves, (leader, k)) + forward[t - 1, leader]
        for n in range(sources):
            i = work.sources[n]
            best = maximum(load(moves, (i, k)) + forward[t - 1, i], best)
        add_to(forward, (t, k), best)


@inline
def _next_label(chains: SparseChains, length: int, t: int, work: Scratch) -> int:
    """Return the row of `entering` that leads on from position t along the path."""
    return work.path[t + 1] if t < length - 1 else len(chains.entering) - 1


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
        work.path[t] = _first_largest(work.forward[t], chains.entering[_next_label(chains, length, t, work)])
    return peak(work.forward, length - 1, length)


@kernel
def best(matrix: FeatureMatrix, chains: SparseChains, labels: Array) -> None:
    """Decode every sentence into `labels`."""
    work = _scratch(matrix, chains)
    for i in range(matrix.items.shape[1] - 1):
        length = _emissions(matrix, chains, i, work.forward)
        if length:
            _viterbi(chains, length, work)
        for t in range(length):
            labels[matrix.items[0, i] + t] = work.path[t]


@kernel
def potentials(matrix: FeatureMatrix, chains: SparseChains, i: int) -> Array:
    """Return the scores of sentence i's parts, with −inf for those that are forbidden."""
    moves = chains.moves
    parts = np.empty((matrix.items[0, i + 1] - matrix.items[0, i] + len(moves), moves.shape[1]))
    length = _emissions(matrix, chains, i, parts)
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
    scores, onward = work.forward[t], chains.entering[_next_label(chains, length, t, work)]
    to_beat = NEVER
    for label in active:
        to_beat = max(to_beat, scores[label] + onward[label])
        scores[label] = NEVER
    violators = _list_above(scores, onward, to_beat, work.sources)
    for k in range(0, len(scores), LANES):
        store(work.gains, k, load(scores, k) + load(onward, k) - to_beat)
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
    """Write each sentence's loss over all labels, and each token's nominees if there is room for them."""
    work = _scratch(matrix, chains)
    count = len(chains.moves) - 2
    for i in range(begin, end):
        length = _emissions(matrix, chains, i, work.forward)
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
        if not len(nominees.path):
            continue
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
