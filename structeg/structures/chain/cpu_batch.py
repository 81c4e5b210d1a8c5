"""The chain kernels on padded batches, as `LinearChain` holds them.

    emissions [B,T,K]    transitions [1 or B, 1 or T−1, K, K]    start, end [1 or B, K]    mask [B,T]

A row with NaN or +inf among its scores gets the value NaN.
"""

import math

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import helper, inline, kernel
from structeg.kernels.simd import LANES, load, store
from structeg.kernels.vectors import NEVER, aligned, is_sound, load_scores, padded, store_scores
from structeg.structures.chain.cpu import add_path, infer, path_score, scratch, viterbi

Potentials = tuple[Array, Array, Array, Array]
IGNORED = -100


@inline
def _copy_in(source: Array, row: int, parts: Array, target: int) -> bool:
    labels = source.shape[1]
    sound = True
    for k in range(0, labels, LANES):
        value = load_scores(source, (row, k), labels - k)
        sound &= is_sound(value)
        store(parts, (target, k), value)
    return sound


@inline
def _copy_out(parts: Array, row: int, out: Array, target: int) -> None:
    labels = out.shape[1]
    for k in range(0, labels, LANES):
        store_scores(out, (target, k), load(parts, (row, k)), labels - k)


@helper
def kept_positions(mask: Array, positions: Array) -> int:
    length = 0
    for t in range(len(mask)):
        positions[length] = t
        length += mask[t]  # without a branch, since a mask may have holes anywhere
    return length


@inline
def step_count(transitions: Array, length: int) -> int:
    return max(min(transitions.shape[1], length - 1), 0)


@helper
def pack(potentials: Potentials, b: int, positions: Array, length: int, parts: Array) -> bool:
    """Lay one row's unmasked scores out as parts. False if one is NaN or +inf."""
    emissions, transitions, start, end = potentials
    labels = emissions.shape[2]
    sound = True
    for t in range(length):
        sound &= _copy_in(emissions[b], positions[t], parts, t)
    for step in range(step_count(transitions, length)):
        matrix = transitions[b % len(transitions), 0 if transitions.shape[1] == 1 else positions[step + 1] - 1]
        for i in range(labels):
            sound &= _copy_in(matrix, i, parts, length + step * labels + i)
    sound &= _copy_in(start, b % len(start), parts, len(parts) - 2)
    return sound & _copy_in(end, b % len(end), parts, len(parts) - 1)


@helper
def unpack(parts: Array, b: int, positions: Array, length: int, out: Potentials) -> None:
    emissions, transitions, start, end = out
    labels = emissions.shape[2]
    for t in range(length):
        _copy_out(parts, t, emissions[b], positions[t])
    for step in range(step_count(transitions, length)):
        matrix = transitions[b, 0 if transitions.shape[1] == 1 else positions[step + 1] - 1]
        for i in range(labels):
            _copy_out(parts, length + step * labels + i, matrix, i)
    _copy_out(parts, len(parts) - 2, start, b)
    _copy_out(parts, len(parts) - 1, end, b)


@kernel
def marginals(
    begin: int,
    end: int,
    potentials: Potentials,
    mask: Array,
    semiring: int,
    gold: Array,
    values: Array,
    out: Potentials,
) -> None:
    """Write log-partitions into `values` and, unless it is empty, each row's marginals into the zeroed `out`.

    In `MAX`, they are the best score and the best path's indicator.
    Unless `gold` [B,T] is empty, its score and its indicator are subtracted, which gives a loss and its gradient.
    A gold label out of range gives NaN.
    """
    _, width, labels = potentials[0].shape
    most = width + step_count(potentials[1], width) * labels + 2
    work = scratch(most, width, labels)
    parts = aligned(most, padded(labels))
    found = aligned(most, padded(labels))
    positions = np.empty(width, np.int64)
    path = np.empty(width, np.int64)
    wanted = len(out[0]) > 0
    for b in range(begin, end):
        length = kept_positions(mask[b], positions)
        rows = length + step_count(potentials[1], length) * labels + 2
        values[b] = 0.0
        if length == 0:
            continue
        sound = pack(potentials, b, positions, length, parts[:rows])
        if len(gold):
            for t in range(length):
                path[t] = gold[b, positions[t]]
                sound &= 0 <= path[t] < labels
        if not sound:
            values[b] = found[:rows] = math.nan
        else:
            value = infer(parts[:rows], length, labels, work, found[:rows], semiring, wanted)
            if len(gold):
                value -= path_score(parts[:rows], length, labels, path)
                add_path(found[:rows], length, labels, path, -1.0)
            values[b] = value
        if wanted:
            unpack(found[:rows], b, positions, length, out)


@kernel
def best_paths(begin: int, end: int, potentials: Potentials, mask: Array, values: Array, paths: Array) -> None:
    """Write the best scores into `values` and their labels into `paths`, which has −100 where there is none."""
    _, width, labels = potentials[0].shape
    most = width + step_count(potentials[1], width) * labels + 2
    work = scratch(0, width, labels)
    parts = aligned(most, padded(labels))
    positions = np.empty(width, np.int64)
    for b in range(begin, end):
        length = kept_positions(mask[b], positions)
        rows = length + step_count(potentials[1], length) * labels + 2
        values[b] = 0.0
        for t in range(width):
            paths[b, t] = IGNORED
        if length == 0:
            continue
        if not pack(potentials, b, positions, length, parts[:rows]):
            values[b] = math.nan
            continue
        score = values[b] = viterbi(parts[:rows], length, labels, work)
        if score > NEVER:
            for t in range(length):
                paths[b, positions[t]] = work.path[t]
