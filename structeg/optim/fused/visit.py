"""What every fused kernel does when it visits an example: score it, and fetch and store its duals."""

import math
from typing import NamedTuple

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline
from structeg.kernels.semirings import LOG
from structeg.kernels.simd import LANES, above, load, load_some, prefetch, store, where
from structeg.kernels.vectors import NEVER, aligned, combine, copy, dot, fill, first, padded, store_scores
from structeg.linear.matrix import FeatureMatrix
from structeg.linear.product import Table, count_parts, most_rows, open_table, score
from structeg.optim.problem.problem import Targets
from structeg.structures.corpus import Corpus, Workspace, annotate, constrain, infer, workspace

_LINE = 64  # bytes in a line of the cache
_PREFETCHED_PARTS = 512  # The processor finds the rest by itself.


class DualArrays(NamedTuple):
    """The arrays of `duals.Duals`, and a cache of what follows from θ."""

    theta: Array
    offsets: Array
    visited: Array
    step_sizes: Array
    sample_weights: Array
    marginals: Array  # μ, laid out like θ; empty if it is derived at each visit
    entropies: Array  # NaN where `marginals` is stale


class Constants(NamedTuple):
    """What `problem.Problem` says beside the weights and the duals."""

    temperature: float  # τ of the updates
    final_temperature: float  # the objective's
    has_cost: bool
    weight_step: float
    threshold: float  # of the L1 term
    targets: Targets


class FusedProblem(NamedTuple):
    """The first argument of every fused kernel."""

    matrix: FeatureMatrix
    corpus: Corpus
    weights: Array
    duals: DualArrays
    constants: Constants


class Buffers(NamedTuple):
    """Matrices in the shape of one example's parts."""

    constraints: Array  # 0 or −inf
    gold: Array
    scores: Array  # s
    augmented: Array  # ℓ + s
    theta: Array
    marginals: Array  # μ, before the visit
    trial: Array  # a proposed θ
    new_marginals: Array
    pushed: Array  # the marginals that the weights answer to
    spare: Array


@allocating
def buffer_memory(matrix: FeatureMatrix, rows: int) -> Array:
    """Allocate the memory for `Buffers` of up to so many rows."""
    return aligned(10 * rows, padded(matrix.columns))


@allocating
def buffers_in(memory: Array, rows: int) -> Buffers:
    """Lay the buffers out side by side in this memory, so that a short example stays in the cache."""
    return Buffers(
        memory[:rows],
        memory[rows : 2 * rows],
        memory[2 * rows : 3 * rows],
        memory[3 * rows : 4 * rows],
        memory[4 * rows : 5 * rows],
        memory[5 * rows : 6 * rows],
        memory[6 * rows : 7 * rows],
        memory[7 * rows : 8 * rows],
        memory[8 * rows : 9 * rows],
        memory[9 * rows : 10 * rows],
    )


@allocating
def open_visits(fused: FusedProblem, ids: Array) -> tuple[Table, Array, Workspace]:
    """Return what visits to these examples need: the weights' table, memory for `Buffers`, and room for inference."""
    rows = most_rows(fused.matrix, ids)
    return (
        open_table(fused.matrix, fused.weights),
        buffer_memory(fused.matrix, rows),
        workspace(fused.corpus, rows),
    )


@helper
def score_example(
    matrix: FeatureMatrix,
    corpus: Corpus,
    i: int,
    upcoming: int,
    table: Table,
    constants: Constants,
    buffers: Buffers,
) -> None:
    """Fill `constraints`, `gold`, `scores` and `augmented`. The example `upcoming` is visited next."""
    augmented = buffers.augmented
    score(matrix, i, upcoming, table, constants.threshold, buffers.scores)
    constrain(corpus, i, buffers.constraints)
    targets = constants.targets
    if len(targets.offsets) and targets.offsets[i] >= 0:
        unpack(matrix, i, targets.gold, targets.offsets[i], buffers.gold)
        unpack(matrix, i, targets.costs, targets.offsets[i], augmented)
    else:
        fill(buffers.gold, 0, len(augmented), 0.0)
        fill(augmented, 0, len(augmented), 0.0)
        annotate(corpus, i, buffers.gold, augmented)
    cost_weight = 1.0 if constants.has_cost else 0.0
    for place in range(0, augmented.size, LANES):
        value = load(buffers.scores, place) + load(augmented, place) * cost_weight
        allowed = above(load(buffers.constraints, place), NEVER)
        store(augmented, place, where(allowed, value, 0.0))


@inline
def following(ids: Array, n: int) -> int:
    """Return the id after the n-th, or the last one again."""
    return ids[min(n + 1, len(ids) - 1)]


@inline
def prefetch_attributes(matrix: FeatureMatrix, i: int) -> None:
    """Start to fetch the attributes of example i's first block."""
    for place in range(matrix.pointers[matrix.items[0, i]], matrix.pointers[matrix.items[0, i + 1]], _LINE // 4):
        prefetch(matrix.attributes, (place,))


@inline
def prefetch_places(matrix: FeatureMatrix, i: int, duals: DualArrays) -> None:
    """Start to fetch where example i lies, which `prefetch_example` will need."""
    for block in range(len(matrix.heights)):
        prefetch(matrix.items, (block, i))
    prefetch(duals.offsets, (i,))


@helper
def prefetch_example(matrix: FeatureMatrix, i: int, duals: DualArrays) -> None:
    """Start to fetch what a later visit to example i reads in sequence. Visits come in random order."""
    prefetch_attributes(matrix, i)
    prefetch(duals.step_sizes, (i,))
    prefetch(duals.entropies, (i,))
    prefetch(duals.sample_weights, (i,))
    for place in range(duals.offsets[i], duals.offsets[i] + min(count_parts(matrix, i), _PREFETCHED_PARTS), _LINE // 8):
        prefetch(duals.theta, (place,))
        if len(duals.marginals):
            prefetch(duals.marginals, (place,))


@helper
def unpack(matrix: FeatureMatrix, i: int, flat: Array, offset: int, out: Array) -> None:
    """Copy example i's parts from a vector without padding. Only the last rows need a masked load, which is slower."""
    size = count_parts(matrix, i)
    columns = matrix.columns
    for k in range(0, columns, LANES):
        lanes = first(columns - k)
        for row in range(len(out)):
            place = row * columns + k
            if place + LANES <= size:
                store(out, (row, k), where(lanes, load(flat, offset + place), 0.0))
            else:
                store(out, (row, k), load_some(flat, (offset + place,), lanes & first(size - place)))


@helper
def pack(matrix: FeatureMatrix, i: int, parts: Array, flat: Array, offset: int) -> None:
    """Do the reverse. Each row overwrites the padding of the one before."""
    size = count_parts(matrix, i)
    for row in range(len(parts)):
        for k in range(0, matrix.columns, LANES):
            place = row * matrix.columns + k
            store_scores(flat, (offset + place,), load(parts, (row, k)), size - place)


@helper
def distribution(corpus: Corpus, i: int, theta: Array, buffers: Buffers, work: Workspace, out: Array) -> float:
    """Write the marginals of the Gibbs distribution with potentials θ to `out`, and return its entropy."""
    combine(theta, 1.0, buffers.constraints, 1.0, buffers.spare)
    log_partition = infer(corpus, i, buffers.spare, work, out, LOG, True)
    return log_partition - dot(out, theta)


@helper
def load_marginals(
    matrix: FeatureMatrix, corpus: Corpus, i: int, duals: DualArrays, buffers: Buffers, work: Workspace
) -> float:
    """Fill `marginals` from example i's duals. Returns their entropy."""
    if not duals.visited[i]:
        copy(buffers.gold, buffers.marginals)
        return 0.0
    if not math.isnan(duals.entropies[i]):
        unpack(matrix, i, duals.marginals, duals.offsets[i], buffers.marginals)
        return duals.entropies[i]
    unpack(matrix, i, duals.theta, duals.offsets[i], buffers.theta)
    entropy = distribution(corpus, i, buffers.theta, buffers, work, buffers.marginals)
    _cache_marginals(matrix, i, buffers.marginals, entropy, duals)
    return entropy


@helper
def store_trial(matrix: FeatureMatrix, i: int, buffers: Buffers, entropy: float, duals: DualArrays) -> None:
    """Make `trial`, whose marginals are `new_marginals`, example i's θ."""
    pack(matrix, i, buffers.trial, duals.theta, duals.offsets[i])
    _cache_marginals(matrix, i, buffers.new_marginals, entropy, duals)
    duals.visited[i] = True


@helper
def _cache_marginals(matrix: FeatureMatrix, i: int, marginals: Array, entropy: float, duals: DualArrays) -> None:
    if len(duals.marginals):
        pack(matrix, i, marginals, duals.marginals, duals.offsets[i])
        duals.entropies[i] = entropy
