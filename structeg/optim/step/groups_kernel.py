"""The fused route's kernels under a proximal term that follows the curvature.

Solving with that term costs far more than a visit, so a group of examples shares one solve and takes a joint step.
"""

from typing import NamedTuple

from structeg.arrays import Array
from structeg.kernels.jit import kernel
from structeg.kernels.vectors import combine, dot
from structeg.linear.matrix import FeatureMatrix
from structeg.linear.product import close_table, count_rows, most_rows, open_table, push, score
from structeg.optim.routes.visit import (
    DualArrays,
    FusedProblem,
    buffer_memory,
    buffers_in,
    distribution,
    following,
    load_marginals,
    pack,
    score_example,
    store_trial,
    unpack,
)
from structeg.optim.step import rules
from structeg.optim.step.kernel import propose_theta
from structeg.structures.corpus import workspace


class Trial(NamedTuple):
    """A group's proposed step. The n-th example's parts begin at `starts[n]`."""

    ids: Array
    starts: Array
    step_sizes: Array
    theta: Array
    marginals: Array
    changes: Array  # Δμ
    entropies: Array
    gains: Array  # lin


@kernel
def propose(fused: FusedProblem, trial: Trial, gradient: Array) -> None:
    """Fill the trial from its step sizes, and add Σ sample weight × Φ_iᵀΔμ_i to `gradient`."""
    matrix, corpus, weights, duals, constants = fused
    gradients = open_table(matrix, gradient)
    rows = most_rows(matrix, trial.ids)
    table = open_table(matrix, weights)
    memory = buffer_memory(matrix, rows)
    work = workspace(corpus, rows)
    for n, i in enumerate(trial.ids):
        buffers = buffers_in(memory, count_rows(matrix, i))
        score_example(matrix, corpus, i, following(trial.ids, n), table, constants, buffers)
        entropy = load_marginals(matrix, corpus, i, duals, buffers, work)
        unpack(matrix, i, duals.theta, duals.offsets[i], buffers.theta)
        propose_theta(buffers, trial.step_sizes[n], constants.temperature, 0.0)
        trial.entropies[n] = distribution(corpus, i, buffers.trial, buffers, work, buffers.new_marginals)
        change = buffers.spare
        combine(buffers.new_marginals, 1.0, buffers.marginals, -1.0, change)
        trial.gains[n] = dot(change, buffers.augmented) + constants.temperature * (trial.entropies[n] - entropy)
        push(matrix, i, change, duals.sample_weights[i], gradients, 0.0)
        pack(matrix, i, buffers.trial, trial.theta, trial.starts[n])
        pack(matrix, i, buffers.new_marginals, trial.marginals, trial.starts[n])
        pack(matrix, i, change, trial.changes, trial.starts[n])
    close_table(matrix, gradients)


@kernel
def accept(matrix: FeatureMatrix, duals: DualArrays, trial: Trial, fall: Array, aim: float, temperature: float) -> None:
    """Store the trial, and adapt its step sizes. `fall` is what the weights lose by it."""
    rows = most_rows(matrix, trial.ids)
    table = open_table(matrix, fall)
    memory = buffer_memory(matrix, rows)
    for n, i in enumerate(trial.ids):
        buffers = buffers_in(memory, count_rows(matrix, i))
        unpack(matrix, i, trial.theta, trial.starts[n], buffers.trial)
        unpack(matrix, i, trial.marginals, trial.starts[n], buffers.new_marginals)
        store_trial(matrix, i, buffers, trial.entropies[n], duals)
        unpack(matrix, i, trial.changes, trial.starts[n], buffers.spare)
        score(matrix, i, following(trial.ids, n), table, 0.0, buffers.scores)
        q = dot(buffers.spare, buffers.scores)
        duals.step_sizes[i] = rules.adapted(trial.step_sizes[n], trial.gains[n], q, aim, temperature)
