"""The fused kernels of the solvers whose duals are marginals: block-coordinate Frank-Wolfe and factored SMO."""

from structeg.arrays import Array
from structeg.kernels.jit import helper, inline, kernel
from structeg.kernels.semirings import MAX
from structeg.kernels.simd import LANES, above, largest, load, maximum, splat, store, where
from structeg.kernels.vectors import NEVER, combine, dot
from structeg.linear.matrix import FeatureMatrix
from structeg.linear.product import Table, close_table, count_rows, open_table, push
from structeg.optim.fused.visit import (
    Buffers,
    Constants,
    DualArrays,
    FusedProblem,
    buffers_in,
    following,
    load_marginals,
    open_visits,
    pack,
    prefetch_example,
    score_example,
)
from structeg.structures.corpus import Corpus, Workspace, infer

PAIRS_A_VISIT = 4  # SMO's steps on one example before it moves on.
SUPPORTED = 1e-12  # A marginal below this counts as 0.


@inline
def line_search(lin: float, q: float, most: float) -> float:
    """Return the γ from 0 to `most` that maximises γ·lin − γ²·q/2."""
    return 0.0 if lin <= 0 else most if q * most <= lin else lin / q


@kernel
def frank_wolfe(fused: FusedProblem, ids: Array, lag: Array, steps: int) -> None:
    """Move mass to each example's best structure from all others.

    `lag` gathers Σ_k k(k − 1)/2 · Δw_k for the weighted average, where `steps` came before this call.
    """
    matrix, corpus, _, duals, constants = fused
    lags = open_table(matrix, lag)
    table, memory, work = open_visits(fused, ids)
    for n, i in enumerate(ids):
        buffers = buffers_in(memory, count_rows(matrix, i))
        prefetch_example(matrix, following(ids, n), duals)
        _find_best(matrix, corpus, table, duals, constants, i, buffers, work)
        combine(buffers.new_marginals, 1.0, buffers.marginals, -1.0, buffers.spare)
        scale = constants.weight_step * duals.sample_weights[i]
        share = _move_mass(matrix, table, duals, i, scale, 1.0, buffers)
        if share:
            push(matrix, i, buffers.spare, -scale * share * (steps + n) * (steps + n + 1) / 2, lags, 0.0)
    close_table(matrix, table)
    close_table(matrix, lags)


@kernel
def smo(fused: FusedProblem, ids: Array) -> None:
    """Move mass to each example's best structure from its worst supported one, a few times over."""
    matrix, corpus, _, duals, constants = fused
    table, memory, work = open_visits(fused, ids)
    for n, i in enumerate(ids):
        buffers = buffers_in(memory, count_rows(matrix, i))
        prefetch_example(matrix, following(ids, n), duals)
        scale = constants.weight_step * duals.sample_weights[i]
        for _ in range(PAIRS_A_VISIT):
            _find_best(matrix, corpus, table, duals, constants, i, buffers, work)
            most = _find_worst(corpus, i, buffers, work)
            combine(buffers.new_marginals, 1.0, buffers.trial, -1.0, buffers.spare)
            if not _move_mass(matrix, table, duals, i, scale, most, buffers):
                break
    close_table(matrix, table)


@helper
def _find_best(
    matrix: FeatureMatrix,
    corpus: Corpus,
    table: Table,
    duals: DualArrays,
    constants: Constants,
    i: int,
    buffers: Buffers,
    work: Workspace,
) -> None:
    """Write example i's duals to `marginals`, and its best structure under ℓ + s to `new_marginals`."""
    score_example(matrix, corpus, i, i, table, constants, buffers)
    load_marginals(matrix, corpus, i, duals, buffers, work)
    combine(buffers.augmented, 1.0, buffers.constraints, 1.0, buffers.spare)
    infer(corpus, i, buffers.spare, work, buffers.new_marginals, MAX, True)


@helper
def _find_worst(corpus: Corpus, i: int, buffers: Buffers, work: Workspace) -> float:
    """Write the worst structure that the marginals support to `trial`. Return the most mass that it has."""
    rows, width = buffers.spare.shape
    for row in range(rows):
        for k in range(0, width, LANES):
            supported = above(load(buffers.marginals, (row, k)), SUPPORTED)
            store(buffers.spare, (row, k), where(supported, 0.0 - load(buffers.augmented, (row, k)), NEVER))
    if infer(corpus, i, buffers.spare, work, buffers.trial, MAX, True) == NEVER:
        return 0.0
    negated_least = splat(-1.0)
    for row in range(rows):
        for k in range(0, width, LANES):
            given_up = above(load(buffers.trial, (row, k)), load(buffers.new_marginals, (row, k)))
            negated_least = maximum(where(given_up, 0.0 - load(buffers.marginals, (row, k)), NEVER), negated_least)
    return -largest(negated_least)


@helper
def _move_mass(
    matrix: FeatureMatrix,
    table: Table,
    duals: DualArrays,
    i: int,
    scale: float,
    most: float,
    buffers: Buffers,
) -> float:
    """Take the best step of at most `most` along the direction in `spare`, and return its length."""
    direction = buffers.spare
    lin = dot(direction, buffers.augmented)
    share = 0.0
    if lin > SUPPORTED and most > 0 and scale > 0:
        # The longest step is pushed first, since q comes with it.
        growth = push(matrix, i, direction, -scale * most, table, 0.0)
        q = (growth / (scale * most) + 2 * dot(direction, buffers.scores)) / most
        share = line_search(lin, q, most)
        if share < most:
            push(matrix, i, direction, scale * (most - share), table, 0.0)
    if share or not duals.visited[i]:
        combine(buffers.marginals, 1.0, direction, share, buffers.marginals)
        pack(matrix, i, buffers.marginals, duals.theta, duals.offsets[i])
        duals.visited[i] = True
    return share
