"""The fused kernel of EG as printed."""

from structeg.arrays import Array
from structeg.kernels.jit import helper, kernel
from structeg.kernels.simd import LANES, load, minimum, store
from structeg.kernels.vectors import combine
from structeg.linear.product import close_table, count_rows, most_rows, open_table, push
from structeg.optim.routes.visit import (
    Buffers,
    FusedProblem,
    buffer_memory,
    buffers_in,
    distribution,
    following,
    load_marginals,
    prefetch_example,
    score_example,
    store_trial,
    unpack,
)
from structeg.structures.corpus import workspace


@kernel
def update(fused: FusedProblem, ids: Array, step_size: float, start: float) -> None:
    """A step of fixed size for each example, taken whether or not the dual rises. A first visit only sets θ."""
    matrix, corpus, weights, duals, constants = fused
    rows = most_rows(matrix, ids)
    table = open_table(matrix, weights)
    memory = buffer_memory(matrix, rows)
    work = workspace(corpus, rows)
    for n, i in enumerate(ids):
        buffers = buffers_in(memory, count_rows(matrix, i))
        score_example(matrix, corpus, i, following(ids, n), table, constants, buffers)
        prefetch_example(matrix, following(ids, n), duals)
        load_marginals(matrix, corpus, i, duals, buffers, work)
        if duals.visited[i]:
            unpack(matrix, i, duals.theta, duals.offsets[i], buffers.theta)
            combine(buffers.theta, 1 - step_size * constants.temperature, buffers.augmented, step_size, buffers.trial)
        else:
            _start(buffers, start)
        entropy = distribution(corpus, i, buffers.trial, buffers, work, buffers.new_marginals)
        store_trial(matrix, i, buffers, entropy, duals)
        if constants.weight_step:
            combine(buffers.new_marginals, 1.0, buffers.marginals, -1.0, buffers.spare)
            push(matrix, i, buffers.spare, -constants.weight_step * duals.sample_weights[i], table, 0.0)
    close_table(matrix, table)


@helper
def _start(buffers: Buffers, start: float) -> None:
    for row in range(len(buffers.trial)):
        for k in range(0, buffers.trial.shape[1], LANES):
            store(buffers.trial, (row, k), minimum(load(buffers.gold, (row, k)), 1.0) * start)
