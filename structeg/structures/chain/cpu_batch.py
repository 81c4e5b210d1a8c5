"""The chain kernels on padded batches, as `LinearChain` holds them.

    emissions [B,T,K]    transitions [1 or B, 1 or T−1, K, K]    start, end [1 or B, K]    mask [B,T]

A row with NaN or +inf among its scores gets the value NaN.

Samples and products with the covariance follow from the forward vectors, through p(i at t − 1 | j at t) ∝ α_{t−1}(i) ·
transitions(i, j). A label's *mean* is the expected sum of the direction up to it, and its *change* is the derivative of
its marginal.
"""

import math
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import helper, inline, kernel
from structeg.kernels.semirings import LOG, REAL, choose, divisor, fraction, times
from structeg.kernels.simd import LANES, Vector, load, splat, store, total
from structeg.kernels.vectors import (
    NEVER,
    add_to,
    aligned,
    exp,
    fill,
    finite,
    is_sound,
    load_scores,
    padded,
    store_scores,
)
from structeg.structures.chain.cpu import Scratch, add_path, forward_pass, infer, path_score, scratch, step_row, viterbi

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


class Forward(NamedTuple):
    semiring: int
    parts: Array  # in that semiring
    vectors: Array  # α
    length: int
    label_count: int


@inline
def _term(chain: Forward, t: int, i: int, k: int) -> Vector:
    row = step_row(chain.parts, chain.length, chain.label_count, t)
    return times(chain.semiring, load(chain.parts, (row + i, k)), chain.vectors[t - 1, i])


@helper
def _sample(chain: Forward, uniforms: Array, terms: Array, positions: Array, labels: Array) -> None:
    semiring, parts, vectors, length, count = chain
    label = 0
    for t in range(length - 1, -1, -1):
        row = step_row(parts, length, count, t + 1)
        for i in range(count):
            terms[i] = vectors[t, i] if t == length - 1 else times(semiring, vectors[t, i], parts[row + i, label])
        label = labels[positions[t]] = choose(semiring, terms, uniforms[t])


@helper
def _means(chain: Forward, direction: Array, work: Scratch, means: Array, entering: Array) -> None:
    """Fill `means`. `entering` gets them without the position's parts, and `work.backward` the terms' divisors."""
    semiring, parts, _, length, count = chain
    rows = len(parts)
    for t in range(length):
        row = step_row(parts, length, count, t)
        for k in range(0, count, LANES):
            mean = finite(load(direction, (rows - 2, k)))
            if t:
                whole = splat(0.0) if semiring == REAL else load(work.backward, (t, k))
                if semiring == REAL:
                    for i in range(count):
                        whole += _term(chain, t, i, k)
                by = divisor(semiring, whole)
                store(work.backward, (t, k), by)
                mean = splat(0.0)
                for i in range(count):
                    below = finite(load(direction, (row + i, k))) + means[t - 1, i]
                    mean += fraction(semiring, _term(chain, t, i, k), by) * below
            store(entering, (t, k), mean)
            mean += finite(load(direction, (t, k)))
            store(means, (t, k), mean + finite(load(direction, (rows - 1, k))) if t == length - 1 else mean)


@helper
def _changes(
    chain: Forward, direction: Array, work: Scratch, means: Array, entering: Array, uses: Array, out: Array
) -> None:
    """Write the marginals' derivatives into `out`. In `REAL`, `uses` must hold the emissions' marginals."""
    semiring, parts, vectors, length, count = chain
    rows = len(parts)
    last = length - 1
    fill(out, 0, rows, 0.0)
    if semiring == LOG:
        fill(uses, 0, length, 0.0)
    overall = splat(0.0)
    for k in range(0, count, LANES):
        if semiring == LOG:
            store(uses, (last, k), exp(load(vectors, (last, k))) / work.scales[0])
        overall += load(uses, (last, k)) * load(means, (last, k))
    for k in range(0, count, LANES):
        store(out, (last, k), load(uses, (last, k)) * (load(means, (last, k)) - total(overall)))
    for t in range(last, 0, -1):
        row = step_row(parts, length, count, t)
        for k in range(0, count, LANES):
            used = load(uses, (t, k))
            surplus = load(out, (t, k)) - used * load(entering, (t, k))
            for i in range(count):
                chance = fraction(semiring, _term(chain, t, i, k), load(work.backward, (t, k)))
                change = chance * (surplus + used * (finite(load(direction, (row + i, k))) + means[t - 1, i]))
                add_to(out, (row + i, k), change)
                out[t - 1, i] += total(change)
                if semiring == LOG:
                    uses[t - 1, i] += total(chance * used)
    for k in range(0, count, LANES):
        store(out, (rows - 2, k), load(out, (0, k)))
        store(out, (rows - 1, k), load(out, (last, k)))


@kernel
def walks(
    begin: int,
    end: int,
    layout: tuple[Array],
    potentials: Potentials,
    semiring: int,
    uniforms: Array,
    values: Array,
    labels: Array,
) -> None:
    """Draw samples, as `backends/on_cpu.py` describes it, in `LOG` only. `layout` holds the mask."""
    _, width, count = potentials[0].shape
    most = width + step_count(potentials[1], width) * count + 2
    work = scratch(most, width, count)
    parts = aligned(most, padded(count))
    uses = aligned(width, padded(count))
    positions = np.empty(width, np.int64)
    terms = np.empty(count)
    for b in range(begin, end):
        length = kept_positions(layout[0][b], positions)
        rows = length + step_count(potentials[1], length) * count + 2
        if length == 0 or not pack(potentials, b, positions, length, parts[:rows]):
            continue
        value, is_rescaled = forward_pass(parts[:rows], length, count, work, uses, True)
        values[b] = value
        scores = work.factors if is_rescaled else parts
        chain = Forward(REAL if is_rescaled else LOG, scores[:rows], work.forward, length, count)
        if value > NEVER:
            for s in range(labels.shape[1]):
                _sample(chain, uniforms[b, s], terms, positions, labels[b, s])


@kernel
def covariances(
    begin: int, end: int, potentials: Potentials, mask: Array, direction: Potentials, out: Potentials
) -> None:
    """Write the parts' covariance times the direction into the zeroed `out`."""
    _, width, count = potentials[0].shape
    most = width + step_count(potentials[1], width) * count + 2
    work = scratch(most, width, count)
    parts = aligned(most, padded(count))
    along = aligned(most, padded(count))
    found = aligned(most, padded(count))
    uses = aligned(width, padded(count))
    means = aligned(width, padded(count))
    entering = aligned(width, padded(count))
    positions = np.empty(width, np.int64)
    for b in range(begin, end):
        length = kept_positions(mask[b], positions)
        rows = length + step_count(potentials[1], length) * count + 2
        if length == 0:
            continue
        if pack(potentials, b, positions, length, parts[:rows]):
            value, is_rescaled = forward_pass(parts[:rows], length, count, work, uses, True)
            if value == NEVER:
                continue
            scores = work.factors if is_rescaled else parts
            chain = Forward(REAL if is_rescaled else LOG, scores[:rows], work.forward, length, count)
            pack(direction, b, positions, length, along[:rows])
            _means(chain, along[:rows], work, means, entering)
            _changes(chain, along[:rows], work, means, entering, uses, found[:rows])
        else:
            fill(found, 0, rows, math.nan)
        unpack(found[:rows], b, positions, length, out)
