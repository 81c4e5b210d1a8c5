"""The fused route's kernels that sum over the examples, for the certificate and for the curvature."""

import math

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import helper, kernel
from structeg.kernels.semirings import LOG, MAX
from structeg.kernels.vectors import aligned, combine, copy, dot, fill, padded
from structeg.linear.matrix import FeatureMatrix
from structeg.linear.product import close_table, count_rows, most_rows, open_table, push
from structeg.optim.fused.visit import (
    Buffers,
    FusedProblem,
    buffer_memory,
    buffers_in,
    distribution,
    following,
    load_marginals,
    open_visits,
    pack,
    score_example,
    store_trial,
    unpack,
)
from structeg.optim.rules import NUDGE, last_share, least_variance
from structeg.structures.corpus import Corpus, Workspace, annotate, constrain, infer

# What `evaluate` does. One kernel serves all four, since each would compile the whole of inference again.
LOSSES = 0  # out[0, i] is example i's loss.
MEASUREMENT = 1  # out[:, i] is its `Measurement`.
IMPLIED = 2  # Its sample weight × Φ_iᵀ(gold_i − μ_i) is added to `implied`, which is shaped like the weights.
RESPONSE = 3  # Its θ becomes (ℓ + s)/τ, and then both of those follow.


@kernel
def evaluate(begin: int, end: int, fused: FusedProblem, all_ids: Array, mode: int, out: Array, implied: Array) -> None:
    """Measure the examples `all_ids[begin:end]`, as the `mode` says."""
    matrix, corpus, _, duals, constants = fused
    temperature = constants.temperature
    ids = all_ids[begin:end]
    table, memory, work = open_visits(fused, ids)
    sums = open_table(matrix, implied)
    for n, i in enumerate(ids):
        buffers = buffers_in(memory, count_rows(matrix, i))
        score_example(matrix, corpus, i, following(ids, n), table, constants, buffers)
        gold_score = dot(buffers.gold, buffers.augmented)
        if mode == LOSSES:
            out[0, i] = _smooth_maximum(corpus, i, constants.final_temperature, buffers, work) - gold_score
            continue
        if mode == RESPONSE:
            combine(buffers.augmented, 1 / temperature, buffers.augmented, 0.0, buffers.trial)
            entropy = distribution(corpus, i, buffers.trial, buffers, work, buffers.new_marginals)
            store_trial(matrix, i, buffers, entropy, duals)
            copy(buffers.new_marginals, buffers.marginals)
        else:
            entropy = load_marginals(matrix, corpus, i, duals, buffers, work)
        if mode != MEASUREMENT:
            combine(buffers.gold, 1.0, buffers.marginals, -1.0, buffers.spare)
            push(matrix, i, buffers.spare, duals.sample_weights[i], sums, 0.0)
        if mode == IMPLIED:
            continue
        out[2, i] = dot(buffers.marginals, buffers.augmented) - gold_score
        out[3, i] = entropy
        if mode == RESPONSE:
            out[0, i] = out[1, i] = out[2, i] + temperature * entropy
        else:
            out[0, i] = out[1, i] = _smooth_maximum(corpus, i, temperature, buffers, work) - gold_score
        if temperature != constants.final_temperature:
            out[0, i] = _smooth_maximum(corpus, i, constants.final_temperature, buffers, work) - gold_score
    if mode >= IMPLIED:
        close_table(matrix, sums)


@kernel
def annotate_all(
    matrix: FeatureMatrix, corpus: Corpus, has_cost: bool, offsets: Array, gold: Array, costs: Array
) -> None:
    """Write every part's gold indicator, and its cost or −inf, laid out like θ."""
    memory = buffer_memory(matrix, most_rows(matrix, np.arange(len(offsets))))
    for i in range(len(offsets)):
        buffers = buffers_in(memory, count_rows(matrix, i))
        fill(buffers.gold, 0, len(buffers.gold), 0.0)
        fill(buffers.spare, 0, len(buffers.gold), 0.0)
        constrain(corpus, i, buffers.constraints)
        annotate(corpus, i, buffers.gold, buffers.spare)
        combine(buffers.spare, 1.0 if has_cost else 0.0, buffers.constraints, 1.0, buffers.augmented)
        pack(matrix, i, buffers.gold, gold, offsets[i])
        pack(matrix, i, buffers.augmented, costs, offsets[i])


@helper
def _smooth_maximum(corpus: Corpus, i: int, temperature: float, buffers: Buffers, work: Workspace) -> float:
    """Return example i's smax(ℓ + s) at this temperature."""
    scale = temperature if temperature else 1.0
    combine(buffers.augmented, 1 / scale, buffers.constraints, 1.0, buffers.spare)
    return scale * infer(corpus, i, buffers.spare, work, buffers.new_marginals, LOG if temperature else MAX, False)


@kernel
def sketch(fused: FusedProblem, ids: Array, noise: Array, noise_starts: Array, out: Array) -> int:
    """Add the examples' directions (see `problem/curvature.py`) to the tables of `out` in turn. Counts them.

    The n-th example's z in a round is `noise` from `noise_starts[n, round]` on.
    """
    matrix, corpus, _, duals, _ = fused
    memory, work = open_visits(fused, ids)[1:]
    rounds = noise_starts.shape[1]
    found = aligned(rounds * most_rows(matrix, ids), padded(matrix.columns))
    count = 0
    for n, i in enumerate(ids):
        rows = count_rows(matrix, i)
        buffers = buffers_in(memory, rows)
        constrain(corpus, i, buffers.constraints)
        load_marginals(matrix, corpus, i, duals, buffers, work)
        unpack(matrix, i, duals.theta, duals.offsets[i], buffers.theta)
        z = buffers.augmented
        for number in range(rounds):
            unpack(matrix, i, noise, noise_starts[n, number], z)
            combine(buffers.theta, 1.0, z, NUDGE, buffers.trial)
            distribution(corpus, i, buffers.trial, buffers, work, buffers.new_marginals)
            u = found[number * rows : (number + 1) * rows]
            combine(buffers.new_marginals, 1 / NUDGE, buffers.marginals, -1 / NUDGE, u)
            whole = dot(u, z)
            for before in range(number):
                earlier = found[before * rows : (before + 1) * rows]
                combine(u, 1.0, earlier, -dot(earlier, z), u)
            variance = dot(u, z)
            if not variance > least_variance(whole):
                break
            combine(u, 1 / math.sqrt(variance), u, 0.0, u)
            share = duals.sample_weights[i] * (last_share(variance) if number == rounds - 1 else 1.0)
            row = open_table(matrix, out[count % len(out)])
            push(matrix, i, u, math.sqrt(share), row, 0.0)
            close_table(matrix, row)
            count += 1
    return count
