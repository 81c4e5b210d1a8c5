"""The certificate's sums on the fused route."""

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import helper, kernel
from structeg.kernels.semirings import LOG, MAX
from structeg.kernels.vectors import combine, copy, dot, fill
from structeg.linear.matrix import FeatureMatrix
from structeg.linear.product import close_table, count_rows, most_rows, open_table, push
from structeg.optim.routes.visit import (
    Buffers,
    FusedProblem,
    buffer_memory,
    buffers_in,
    distribution,
    following,
    load_marginals,
    pack,
    score_example,
    store_trial,
)
from structeg.structures.corpus import Corpus, Workspace, annotate, constrain, infer, workspace

# What `evaluate` does. One kernel serves all four, since each would compile the whole of inference again.
LOSSES = 0  # out[0, i] is example i's loss.
MEASUREMENT = 1  # out[:, i] is its `Measurement`.
IMPLIED = 2  # Its sample weight × Φ_iᵀ(gold_i − μ_i) is added to `implied`, which is shaped like the weights.
RESPONSE = 3  # Its θ becomes (ℓ + s)/τ, and then both of those follow.


@kernel
def evaluate(begin: int, end: int, fused: FusedProblem, all_ids: Array, mode: int, out: Array, implied: Array) -> None:
    """For the examples `all_ids[begin:end]`."""
    matrix, corpus, weights, duals, constants = fused
    temperature = constants.temperature
    ids = all_ids[begin:end]
    rows = most_rows(matrix, ids)
    table = open_table(matrix, weights)
    memory = buffer_memory(matrix, rows)
    work = workspace(corpus, rows)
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
    """Every part's gold indicator, and its cost or −inf, laid out like θ."""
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
    """smax_τ(ℓ + s)."""
    scale = temperature if temperature else 1.0
    combine(buffers.augmented, 1 / scale, buffers.constraints, 1.0, buffers.spare)
    return scale * infer(corpus, i, buffers.spare, work, buffers.new_marginals, LOG if temperature else MAX, False)
