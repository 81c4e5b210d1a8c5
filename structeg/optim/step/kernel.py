"""EG's step on the fused route, for one example after another."""

from structeg.arrays import Array
from structeg.kernels.jit import helper, kernel
from structeg.kernels.simd import LANES, load, minimum, store
from structeg.kernels.vectors import combine, copy, dot, fill
from structeg.linear.matrix import FeatureMatrix
from structeg.linear.product import Table, close_table, count_rows, most_rows, open_table, push
from structeg.optim.routes.visit import (
    Buffers,
    Constants,
    DualArrays,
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
from structeg.optim.step import rules
from structeg.structures.corpus import Corpus, Workspace, workspace


@kernel
def update(fused: FusedProblem, ids: Array, aim: float) -> None:
    """Visit the examples one after the other, each at the weights that the one before has left.

    `aim` is the share of the best step along its line that each example's step size is adapted toward.
    """
    matrix, corpus, weights, duals, constants = fused
    rows = most_rows(matrix, ids)
    table = open_table(matrix, weights)
    memory = buffer_memory(matrix, rows)
    work = workspace(corpus, rows)
    for n, i in enumerate(ids):
        buffers = buffers_in(memory, count_rows(matrix, i))
        score_example(matrix, corpus, i, following(ids, n), table, constants, buffers)
        prefetch_example(matrix, following(ids, n), duals)
        visit(matrix, corpus, table, duals, constants, i, aim, buffers, work)
    close_table(matrix, table)


@helper
def visit(
    matrix: FeatureMatrix,
    corpus: Corpus,
    table: Table,
    duals: DualArrays,
    constants: Constants,
    i: int,
    aim: float,
    buffers: Buffers,
    work: Workspace,
) -> None:
    """One example's step, shortened until the dual does not fall.

    Each trial moves the weights at once, since most are accepted and q comes with the move.
    """
    temperature = constants.temperature
    first_visit = not duals.visited[i]
    entropy = load_marginals(matrix, corpus, i, duals, buffers, work)
    if first_visit:
        fill(buffers.theta, 0, len(buffers.theta), 0.0)
        step_size = 1 / temperature
    else:
        unpack(matrix, i, duals.theta, duals.offsets[i], buffers.theta)
        step_size = duals.step_sizes[i]
    bonus = 0.0
    sample_weight = duals.sample_weights[i]
    scale = constants.weight_step * sample_weight
    growth = 0.0  # of ‖w‖²
    copy(buffers.marginals, buffers.pushed)
    for _ in range(rules.MOST_TRIALS):
        propose_theta(buffers, step_size, temperature, bonus)
        new_entropy = distribution(corpus, i, buffers.trial, buffers, work, buffers.new_marginals)
        change = buffers.spare
        combine(buffers.new_marginals, 1.0, buffers.pushed, -1.0, change)
        if scale:
            growth += push(matrix, i, change, -scale, table, constants.threshold)
        combine(buffers.new_marginals, 1.0, buffers.marginals, -1.0, change)
        lin = dot(change, buffers.augmented) + temperature * (new_entropy - entropy)
        # ‖w‖² has grown by scale · (q − 2⟨Δμ, s⟩).
        q = growth / scale + 2 * dot(change, buffers.scores) if scale else 0.0
        if rules.acceptable(sample_weight * lin, sample_weight * q):
            store_trial(matrix, i, buffers, new_entropy, duals)
            duals.step_sizes[i] = step_size if first_visit else rules.adapted(step_size, lin, q, aim, temperature)
            return
        copy(buffers.new_marginals, buffers.pushed)
        if first_visit:
            bonus = rules.stronger(bonus)
        else:
            step_size *= rules.RETREAT
    # No trial was accepted, so the weights go back.
    combine(buffers.marginals, 1.0, buffers.pushed, -1.0, buffers.spare)
    push(matrix, i, buffers.spare, -scale, table, constants.threshold)


@helper
def propose_theta(buffers: Buffers, step_size: float, temperature: float, bonus: float) -> None:
    """Fill `trial`."""
    for row in range(len(buffers.trial)):
        for k in range(0, buffers.trial.shape[1], LANES):
            place = row, k
            stepped = rules.proposed(load(buffers.theta, place), load(buffers.augmented, place), step_size, temperature)
            is_gold = minimum(load(buffers.gold, place), 1.0)
            store(buffers.trial, place, rules.favouring_gold(stepped, is_gold, bonus))
