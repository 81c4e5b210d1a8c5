"""Fused sweeps: EG updates and the certificate's sums for many examples, one after the other, in one call."""

import math
from typing import Any

from structeg.kernels.cpu.examples import Corpus, workspace
from structeg.kernels.cpu.jit import Array, helper, kernel
from structeg.kernels.cpu.linear import Design, Room, count_rows, push, room
from structeg.kernels.cpu.rules import MOST_TRIALS, RETREAT, acceptable, adapted, stronger
from structeg.kernels.cpu.simd import LANES, load, minimum, store
from structeg.kernels.cpu.vectors import combine, dot, fill
from structeg.kernels.cpu.visit import (
    Setting,
    Sheets,
    State,
    anticipate,
    begin,
    cut,
    distribution,
    keep,
    most_rows,
    paper,
    read,
    smooth_maximum,
    stored,
    write,
)


@helper
def _propose(s: Sheets, step_size: float, temperature: float, bonus: float) -> None:
    """trial = (1 − ρτ)θ + ρ(ℓ + s) + β·min(gold, 1)."""
    for row in range(len(s.trial)):
        for k in range(0, s.trial.shape[1], LANES):
            value = load(s.theta, (row, k)) * (1 - step_size * temperature) + load(s.target, (row, k)) * step_size
            store(s.trial, (row, k), value + minimum(load(s.gold, (row, k)), 1.0) * bonus)


@helper
def _step(
    design: Design, corpus: Corpus, i: int, weights: Array, state: State, to: Setting, space: Room, s: Sheets, work: Any
) -> None:
    """One example's update. Each trial moves the weights at once, since most are accepted and q comes with the move."""
    fresh, adaptive, weight = not state.visited[i], math.isnan(to.fixed_step), state.sample_weights[i]
    entropy = stored(design, corpus, i, state, s, work)
    if fresh:
        fill(s.theta, 0, len(s.theta), 0.0)
        step_size, bonus = 1 / to.temperature if adaptive else 0.0, to.first_bonus
    else:
        read(design, i, state.theta, state.offsets[i], s.theta)
        step_size, bonus = state.step_sizes[i] if adaptive else to.fixed_step, 0.0
    combine(s.marginals, 1.0, s.marginals, 0.0, s.pushed)  # The marginals that the weights answer to.
    scale, growth = to.reach * weight, 0.0
    for _ in range(MOST_TRIALS):
        _propose(s, step_size, to.temperature, bonus)
        new_entropy = distribution(corpus, i, s.trial, s, work, s.new_marginals)
        combine(s.new_marginals, 1.0, s.pushed, -1.0, s.spare)
        growth += push(design, i, s.spare, -scale, weights, to.threshold, space) if scale else 0.0
        combine(s.new_marginals, 1.0, s.marginals, -1.0, s.spare)
        lin = dot(s.spare, s.target) + to.temperature * (new_entropy - entropy)
        q = growth / scale + 2 * dot(s.spare, s.scores) if scale else 0.0
        if not adaptive or acceptable(weight * lin, weight * q):
            write(design, i, s.trial, state.theta, state.offsets[i])
            keep(design, i, s.new_marginals, new_entropy, state)
            state.visited[i] = True
            if adaptive:
                state.step_sizes[i] = step_size if fresh else adapted(step_size, lin, q, to.aim, to.temperature)
            return
        combine(s.new_marginals, 1.0, s.new_marginals, 0.0, s.pushed)
        if fresh:
            bonus = stronger(bonus)
        else:
            step_size *= RETREAT
    combine(s.marginals, 1.0, s.pushed, -1.0, s.spare)
    push(design, i, s.spare, -scale, weights, to.threshold, space)


@kernel
def update(design: Design, corpus: Corpus, ids: Array, weights: Array, state: State, to: Setting) -> None:
    rows = most_rows(design, ids)
    space, sheets, work = room(design, rows), paper(design, rows), workspace(corpus, rows)
    for n, i in enumerate(ids):
        s = cut(sheets, count_rows(design, i))
        begin(design, corpus, i, weights, to.threshold, to.has_cost, space, s)
        anticipate(design, ids[min(n + 1, len(ids) - 1)], state)
        _step(design, corpus, i, weights, state, to, space, s, work)


@kernel
def measure(
    first: int,
    last: int,
    design: Design,
    corpus: Corpus,
    ids: Array,
    weights: Array,
    state: State,
    to: Setting,
    table: Array,
    implied: Array,
) -> None:
    """For `ids[first:last]`, fill the rows that `table` has of `optim.problem.Measurement`.

    Unless `implied` is empty, add Σ sample weight × Φ_iᵀ(gold_i − μ_i) to it instead.
    """
    rows = most_rows(design, ids[first:last])
    space, sheets, work = room(design, rows), paper(design, rows), workspace(corpus, rows)
    for i in ids[first:last]:
        s = cut(sheets, count_rows(design, i))
        begin(design, corpus, i, weights, 0.0, to.has_cost, space, s)
        if len(implied):
            stored(design, corpus, i, state, s, work)
            combine(s.gold, 1.0, s.marginals, -1.0, s.spare)
            push(design, i, s.spare, state.sample_weights[i], implied, 0.0, space)
            continue
        gold = dot(s.gold, s.target)
        table[0, i] = smooth_maximum(corpus, i, to.final_temperature, s, work) - gold
        if len(table) > 1:
            cooling = to.temperature != to.final_temperature
            table[1, i] = smooth_maximum(corpus, i, to.temperature, s, work) - gold if cooling else table[0, i]
            table[3, i] = stored(design, corpus, i, state, s, work)
            table[2, i] = dot(s.marginals, s.target) - gold
