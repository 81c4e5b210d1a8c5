"""Sketches the curvature on the fused route."""

import math

from structeg.arrays import Array
from structeg.kernels.jit import inline, kernel
from structeg.kernels.simd import Vector
from structeg.kernels.vectors import aligned, combine, dot, padded
from structeg.linear.matrix import FeatureMatrix
from structeg.linear.product import close_table, count_rows, most_rows, open_table, push
from structeg.optim.routes.visit import (
    DualArrays,
    buffer_memory,
    buffers_in,
    distribution,
    load_marginals,
    unpack,
)
from structeg.structures.corpus import Corpus, constrain, workspace

NUDGE = 1e-4  # the size of the change to θ that shows an example's curvature


@inline
def least_variance(whole: Vector) -> Vector:
    """A direction with less is rounding. `whole` is the variance before the earlier directions are taken out."""
    return 1e-7 + 1e-3 * whole


@inline
def last_share(variance: Vector) -> Vector:
    """An example's last direction stands for all that are left, each of which has a variance of at most about ½."""
    return 1.0 + 2.0 * variance


@kernel
def sketch(
    matrix: FeatureMatrix,
    corpus: Corpus,
    duals: DualArrays,
    ids: Array,
    noise: Array,
    noise_starts: Array,
    out: Array,
) -> int:
    """Add the examples' directions (see `problem/curvature.py`) to the tables of `out` in turn. Counts them.

    The n-th example's z in a round is `noise` from `noise_starts[n, round]` on.
    """
    most = most_rows(matrix, ids)
    rounds = noise_starts.shape[1]
    memory = buffer_memory(matrix, most)
    work = workspace(corpus, most)
    found = aligned(rounds * most, padded(matrix.columns))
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
