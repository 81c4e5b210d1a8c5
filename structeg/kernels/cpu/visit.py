"""What every sweep does when it visits an example: score it, and fetch and store its duals."""

import math
from typing import Any, NamedTuple

from structeg.kernels.cpu.examples import Corpus, annotate, constrain, infer
from structeg.kernels.cpu.jit import Array, allocating, helper
from structeg.kernels.cpu.linear import Design, Room, count_parts, count_rows, score
from structeg.kernels.cpu.simd import LANES, above, load, load_some, prefetch, store, store_some, where
from structeg.kernels.cpu.vectors import NEVER, aligned, combine, dot, fill, first, padded


class State(NamedTuple):
    """The duals, as arrays. See `optim.duals.Duals`."""

    theta: Array
    offsets: Array
    visited: Array
    step_sizes: Array
    sample_weights: Array
    marginals: Array  # μ, laid out like θ; empty if it is derived at each visit
    entropies: Array  # NaN where `marginals` is stale


class Setting(NamedTuple):
    """See `optim.problem.Problem`."""

    temperature: float
    final_temperature: float  # the objective's
    has_cost: bool
    reach: float
    threshold: float
    aim: float
    fixed_step: float  # NaN if the steps adapt
    first_bonus: float


class Sheets(NamedTuple):
    """Matrices in the shape of one example's parts."""

    fixed: Array  # 0 or −inf
    gold: Array
    scores: Array
    target: Array  # ℓ + s
    theta: Array
    marginals: Array
    trial: Array
    new_marginals: Array
    pushed: Array
    spare: Array


@allocating
def most_rows(design: Design, ids: Array) -> int:
    most = 0
    for i in ids:
        most = max(most, count_rows(design, i))
    return most


@allocating
def paper(design: Design, rows: int) -> Array:
    """Room for `Sheets` of up to so many rows."""
    return aligned(10 * rows, padded(design.columns))


@allocating
def cut(p: Array, n: int) -> Sheets:
    """Sheets of n rows, side by side so that a short example stays in the cache."""
    return Sheets(
        p[:n], p[n : 2 * n], p[2 * n : 3 * n], p[3 * n : 4 * n], p[4 * n : 5 * n],
        p[5 * n : 6 * n], p[6 * n : 7 * n], p[7 * n : 8 * n], p[8 * n : 9 * n], p[9 * n : 10 * n],
    )  # fmt: skip


@helper
def begin(
    design: Design, corpus: Corpus, i: int, weights: Array, threshold: float, has_cost: bool, space: Room, s: Sheets
) -> None:
    """Fill `fixed`, `gold`, `scores` and `target`."""
    score(design, i, weights, threshold, space, s.scores)
    constrain(corpus, i, s.fixed)
    fill(s.gold, 0, len(s.gold), 0.0)
    fill(s.target, 0, len(s.target), 0.0)
    annotate(corpus, i, s.gold, s.target)
    for row in range(len(s.target)):
        for k in range(0, design.columns, LANES):
            value = load(s.scores, (row, k)) + load(s.target, (row, k)) * (1.0 if has_cost else 0.0)
            store(s.target, (row, k), where(above(load(s.fixed, (row, k)), NEVER), value, 0.0))


@helper
def anticipate(design: Design, i: int, state: State) -> None:
    """Start to fetch what a later visit to example i reads in sequence. Visits come in random order."""
    for place in range(design.pointers[design.items[0, i]], design.pointers[design.items[0, i + 1]], 16):
        prefetch(design.attributes, (place,))
    for place in range(state.offsets[i], state.offsets[i] + min(count_parts(design, i), 512), 8):
        prefetch(state.theta, (place,))
        if len(state.marginals):
            prefetch(state.marginals, (place,))


@helper
def read(design: Design, i: int, flat: Array, offset: int, out: Array) -> None:
    columns, size = design.columns, count_parts(design, i)
    for row in range(len(out)):
        for k in range(0, columns, LANES):
            place = row * columns + k
            store(out, (row, k), load_some(flat, (offset + place,), first(min(columns - k, size - place))))


@helper
def write(design: Design, i: int, parts: Array, flat: Array, offset: int) -> None:
    columns, size = design.columns, count_parts(design, i)
    for row in range(len(parts)):
        for k in range(0, columns, LANES):
            place = row * columns + k
            store_some(flat, (offset + place,), load(parts, (row, k)), first(min(columns - k, size - place)))


@helper
def distribution(corpus: Corpus, i: int, theta: Array, s: Sheets, work: Any, out: Array) -> float:
    """The entropy of the Gibbs distribution with potentials θ. `out` gets its marginals."""
    combine(theta, 1.0, s.fixed, 1.0, s.spare)
    return infer(corpus, i, s.spare, work, out, True, True) - dot(out, theta)


@helper
def keep(design: Design, i: int, marginals: Array, entropy: float, state: State) -> None:
    if len(state.marginals):
        write(design, i, marginals, state.marginals, state.offsets[i])
        state.entropies[i] = entropy


@helper
def stored(design: Design, corpus: Corpus, i: int, state: State, s: Sheets, work: Any) -> float:
    """The duals' entropy. `s.marginals` gets their marginals."""
    if not state.visited[i]:
        combine(s.gold, 1.0, s.gold, 0.0, s.marginals)
        return 0.0
    if not math.isnan(state.entropies[i]):
        read(design, i, state.marginals, state.offsets[i], s.marginals)
        return state.entropies[i]
    read(design, i, state.theta, state.offsets[i], s.theta)
    entropy = distribution(corpus, i, s.theta, s, work, s.marginals)
    keep(design, i, s.marginals, entropy, state)
    return entropy


@helper
def smooth_maximum(corpus: Corpus, i: int, temperature: float, s: Sheets, work: Any) -> float:
    """smax_τ(ℓ + s)."""
    scale = temperature if temperature else 1.0
    combine(s.target, 1 / scale, s.fixed, 1.0, s.spare)
    return scale * infer(corpus, i, s.spare, work, s.new_marginals, temperature > 0, False)
