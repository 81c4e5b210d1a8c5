"""Forward-backward and Viterbi over a list of transitions, as `backends/on_cpu.py` describes the kernels.

α stays in log space. A step exponentiates it once, and sums products. A state whose sum is so small that underflow
could matter is summed again in log space.
"""

import math
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.kernels.jit import allocating, helper, inline, kernel
from structeg.kernels.semirings import LOG, MAX, choose, log_total
from structeg.kernels.simd import LANES, above, load, splat, store, where
from structeg.kernels.vectors import (
    NEVER,
    aligned,
    exp,
    fill,
    first,
    is_sound,
    load_scores,
    log,
    padded,
    peak,
    store_scores,
)
from structeg.structures.chain.cpu_batch import Potentials, kept_positions

_LEAST = 1e-200


class Graph(NamedTuple):
    """A graph lists the transitions by the state that they enter. Unsigned indices spare a test of their sign."""

    starts: Array  # [K + 1]
    sources: Array
    numbers: Array  # in the caller's list
    mask: Array  # [B,T]


def graph(index: Array, count: int, mask: Array) -> Graph:
    order = np.argsort(index[:, 1], kind="stable")
    starts = starts_of(np.bincount(index[:, 1], minlength=count))
    return Graph(starts.astype(np.uint64), index[order, 0].astype(np.uint32), order, mask)


class Workspace(NamedTuple):
    moves: Array  # [2, R]: the transitions' scores less their largest, and the exponentials of those
    forward: Array  # [T,K]: α, less its largest
    sums: Array  # [T,K]: Σ exp(α_{t−1} + moves)
    factors: Array  # exp(α) of one position
    terms: Array
    positions: Array


@allocating
def _workspace(width: int, count: int, transitions: int) -> Workspace:
    size = padded(count)
    return Workspace(
        aligned(2, padded(transitions)),
        aligned(width, size),
        aligned(width, size),
        aligned(1, size)[0],
        np.empty(count),
        np.empty(width, np.int64),
    )


@helper
def _read_moves(edges: Graph, scores: Array, moves: Array) -> float:
    """Read the transitions. Return the largest score, 0 if that is −inf, or NaN if one is not sound."""
    fill(moves, 0, 1, NEVER)
    for r in range(len(scores)):
        moves[0, r] = scores[edges.numbers[r]]
        if not moves[0, r] < math.inf:
            return math.nan
    top = peak(moves, 0, 1)
    top = top if top > NEVER else 0.0
    for r in range(0, len(scores), LANES):
        store(moves, (0, r), load(moves, (0, r)) - top)
        store(moves, (1, r), exp(load(moves, (0, r))))
    return top


@inline
def _exponentiate(work: Workspace, t: int) -> None:
    for k in range(0, len(work.factors), LANES):
        store(work.factors, (k,), exp(load(work.forward, (t, k))))


@inline
def _terms(edges: Graph, work: Workspace, t: int, state: int) -> int:
    """Write the log terms of the transitions that enter the state at t, and return their number."""
    begin = np.int64(edges.starts[state])
    count = np.int64(edges.starts[state + 1]) - begin
    for r in range(count):
        work.terms[r] = work.forward[t - 1, edges.sources[begin + r]] + work.moves[0, begin + r]
    return int(count)


@helper
def _enter(edges: Graph, work: Workspace, t: int, semiring: int) -> None:
    """Set `work.forward[t]` to ⊕_i α_{t−1}(i) ⊗ moves(i, j)."""
    count = len(work.terms)
    if semiring == MAX:
        for state in range(count):
            best = NEVER
            for r in range(edges.starts[state], edges.starts[state + 1]):
                best = max(best, work.forward[t - 1, edges.sources[r]] + work.moves[0, r])
            work.forward[t, state] = best
        return
    _exponentiate(work, t - 1)
    for state in range(count):
        mass = 0.0
        for r in range(edges.starts[state], edges.starts[state + 1]):
            mass += work.factors[edges.sources[r]] * work.moves[1, r]
        work.sums[t, state] = mass
    for k in range(0, count, LANES):
        sums = load(work.sums, (t, k))
        exact = above(sums, _LEAST)
        store(work.forward, (t, k), log(where(exact, sums, 0.0)))
        if exact != first(count - k):
            for state in range(k, min(k + LANES, count)):
                if not work.sums[t, state] > _LEAST:
                    work.forward[t, state] = log_total(work.terms[: _terms(edges, work, t, state)], LOG)


@helper
def _forward(edges: Graph, scores: Potentials, b: int, length: int, semiring: int, work: Workspace) -> float:
    emissions, transitions, start, end = scores
    count = len(work.terms)
    value = _read_moves(edges, transitions[b % len(transitions)], work.moves) * (length - 1)
    for t in range(length):
        if t:
            _enter(edges, work, t, semiring)
        for k in range(0, count, LANES):
            alpha = load_scores(emissions, (b % len(emissions), work.positions[t], k), count - k)
            alpha += load(work.forward, (t, k)) if t else load_scores(start, (b % len(start), k), count - k)
            alpha += load_scores(end, (b % len(end), k), count - k) if t == length - 1 else splat(0.0)
            if not is_sound(alpha):
                return math.nan
            store(work.forward, (t, k), alpha)
        top = peak(work.forward, t, t + 1)
        value += top
        if top > NEVER:
            for k in range(0, count, LANES):
                store(work.forward, (t, k), load(work.forward, (t, k)) - top)
    return value + log_total(work.forward[length - 1, :count], semiring)


@helper
def _leave(edges: Graph, work: Workspace, t: int, uses: Array, earlier: Array, pairs: Array) -> None:
    """Hand the marginals at t back to the transitions and to the states at t − 1."""
    _exponentiate(work, t - 1)
    for k in range(0, len(earlier), LANES):
        store(earlier, (k,), splat(0.0))
    for state in range(len(work.terms)):
        if uses[state] < 1e-100:
            continue
        if work.sums[t, state] > _LEAST:
            scale = uses[state] / work.sums[t, state]
            for r in range(edges.starts[state], edges.starts[state + 1]):
                pair = work.factors[edges.sources[r]] * work.moves[1, r] * scale
                pairs[r] += pair
                earlier[edges.sources[r]] += pair
        else:
            count = _terms(edges, work, t, state)
            whole = log_total(work.terms[:count], LOG)
            begin = np.int64(edges.starts[state])
            for n in range(count):
                pair = uses[state] * math.exp(work.terms[n] - whole)
                pairs[begin + n] += pair
                earlier[edges.sources[begin + n]] += pair


@kernel
def marginals(begin: int, end: int, edges: Graph, scores: Potentials, values: Array, out: Potentials) -> None:
    _, width, count = scores[0].shape
    work = _workspace(width, count, len(edges.sources))
    uses = aligned(2, padded(count))  # by the position's parity
    pairs = np.empty(len(edges.sources))
    for b in range(begin, end):
        length = kept_positions(edges.mask[b], work.positions)
        value = values[b] = _forward(edges, scores, b, length, LOG, work) if length else 0.0
        if not (length and len(out[0]) and value > NEVER):
            continue
        pairs[:] = 0.0
        last = length - 1
        whole = log_total(work.forward[last, :count], LOG)
        for k in range(0, count, LANES):
            store(uses, (last % 2, k), exp(load(work.forward, (last, k)) - whole))
            store_scores(out[3], (b, k), load(uses, (last % 2, k)), count - k)
        for t in range(last, -1, -1):
            for k in range(0, count, LANES):
                store_scores(out[0], (b, work.positions[t], k), load(uses, (t % 2, k)), count - k)
            if t:
                _leave(edges, work, t, uses[t % 2], uses[1 - t % 2], pairs)
        for state in range(count):
            out[2][b, state] = uses[0, state]
        for r in range(len(pairs)):
            out[1][b, edges.numbers[r]] = pairs[r]


@kernel
def walks(
    begin: int, end: int, edges: Graph, scores: Potentials, semiring: int, uniforms: Array, values: Array, labels: Array
) -> None:
    _, width, count = scores[0].shape
    work = _workspace(width, count, len(edges.sources))
    for b in range(begin, end):
        length = kept_positions(edges.mask[b], work.positions)
        value = values[b] = _forward(edges, scores, b, length, semiring, work) if length else 0.0
        if length and value > NEVER:
            for s in range(labels.shape[1]):
                for state in range(count):
                    work.terms[state] = work.forward[length - 1, state]
                state = choose(semiring, work.terms, uniforms[b, s, 0])
                for t in range(length - 1, -1, -1):
                    labels[b, s, work.positions[t]] = state
                    if t:
                        chosen = choose(semiring, work.terms[: _terms(edges, work, t, state)], uniforms[b, s, t])
                        state = int(np.int64(edges.sources[np.int64(edges.starts[state]) + chosen]))
