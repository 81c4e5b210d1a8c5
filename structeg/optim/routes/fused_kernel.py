"""The certificate's sums on the fused route."""

from structeg.arrays import Array
from structeg.kernels.jit import helper, kernel
from structeg.kernels.semirings import LOG, MAX
from structeg.kernels.vectors import combine, dot
from structeg.linear.product import close_table, count_rows, most_rows, open_table, push
from structeg.optim.routes.visit import (
    Buffers,
    FusedProblem,
    buffer_memory,
    buffers_in,
    following,
    load_marginals,
    score_example,
)
from structeg.structures.corpus import Corpus, Workspace, infer, workspace

# What `evaluate` writes. One kernel serves all three, since each would compile the whole of inference again.
LOSSES = 0  # out[0, i] is example i's loss.
MEASUREMENT = 1  # out[:, i] is its `route.Measurement`.
IMPLIED = 2  # Its sample weight × Φ_iᵀ(gold_i − μ_i) is added to `out`, which is shaped like the weights.


@kernel
def evaluate(begin: int, end: int, fused: FusedProblem, all_ids: Array, mode: int, out: Array) -> None:
    """For the examples `all_ids[begin:end]`."""
    matrix, corpus, weights, duals, constants = fused
    ids = all_ids[begin:end]
    rows = most_rows(matrix, ids)
    table = open_table(matrix, weights)
    memory = buffer_memory(matrix, rows)
    work = workspace(corpus, rows)
    implied = open_table(matrix, out if mode == IMPLIED else weights)
    for n, i in enumerate(ids):
        buffers = buffers_in(memory, count_rows(matrix, i))
        score_example(matrix, corpus, i, following(ids, n), table, constants, buffers)
        if mode == IMPLIED:
            load_marginals(matrix, corpus, i, duals, buffers, work)
            combine(buffers.gold, 1.0, buffers.marginals, -1.0, buffers.spare)
            push(matrix, i, buffers.spare, duals.sample_weights[i], implied, 0.0)
            continue
        gold_score = dot(buffers.gold, buffers.augmented)
        loss = _smooth_maximum(corpus, i, constants.final_temperature, buffers, work) - gold_score
        out[0, i] = loss
        if mode == MEASUREMENT:
            cooling = constants.temperature != constants.final_temperature
            smooth_loss = loss
            if cooling:
                smooth_loss = _smooth_maximum(corpus, i, constants.temperature, buffers, work) - gold_score
            entropy = load_marginals(matrix, corpus, i, duals, buffers, work)
            linear = dot(buffers.marginals, buffers.augmented) - gold_score
            out[1, i] = smooth_loss
            out[2, i] = linear
            out[3, i] = entropy
    if mode == IMPLIED:
        close_table(matrix, implied)


@helper
def _smooth_maximum(corpus: Corpus, i: int, temperature: float, buffers: Buffers, work: Workspace) -> float:
    """smax_τ(ℓ + s)."""
    scale = temperature if temperature else 1.0
    combine(buffers.augmented, 1 / scale, buffers.constraints, 1.0, buffers.spare)
    return scale * infer(corpus, i, buffers.spare, work, buffers.new_marginals, LOG if temperature else MAX, False)
