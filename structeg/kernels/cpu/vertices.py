"""Fused sweeps for the solvers whose duals are marginals: block-coordinate Frank-Wolfe and factored SMO."""

from typing import Any

from structeg.kernels.cpu.examples import Corpus, infer, workspace
from structeg.kernels.cpu.jit import Array, helper, kernel
from structeg.kernels.cpu.linear import Design, count_rows, push, room
from structeg.kernels.cpu.rules import PAIRS_A_VISIT, SUPPORTED, line_search
from structeg.kernels.cpu.simd import LANES, above, largest, load, maximum, splat, store, where
from structeg.kernels.cpu.vectors import NEVER, combine, dot
from structeg.kernels.cpu.visit import Setting, Sheets, State, anticipate, begin, cut, most_rows, paper, stored, write


@helper
def _worst_supported(corpus: Corpus, i: int, s: Sheets, work: Any) -> float:
    """`s.trial` gets the worst structure that the marginals support. Returns the most mass that it can give up."""
    for row in range(len(s.spare)):
        for k in range(0, s.spare.shape[1], LANES):
            store(
                s.spare,
                (row, k),
                where(above(load(s.marginals, (row, k)), SUPPORTED), 0.0 - load(s.target, (row, k)), NEVER),
            )
    if infer(corpus, i, s.spare, work, s.trial, False, True) == NEVER:
        return 0.0
    least = splat(-1.0)
    for row in range(len(s.spare)):
        for k in range(0, s.spare.shape[1], LANES):
            given_up = above(load(s.trial, (row, k)), load(s.new_marginals, (row, k)))
            least = maximum(where(given_up, 0.0 - load(s.marginals, (row, k)), NEVER), least)
    return -largest(least)


@kernel
def update(
    design: Design, corpus: Corpus, ids: Array, weights: Array, state: State, to: Setting, lag: Array, steps: int
) -> None:
    """Move mass to each example's best structure: from all others, or, if `lag` is empty, from the worst one.

    `lag` gathers Σ_k k(k − 1)/2 · Δw_k for the weighted average, where `steps` came before this call.
    """
    rows = most_rows(design, ids)
    space, sheets, work = room(design, rows), paper(design, rows), workspace(corpus, rows)
    for n, i in enumerate(ids):
        s, scale = cut(sheets, count_rows(design, i)), to.reach * state.sample_weights[i]
        anticipate(design, ids[min(n + 1, len(ids) - 1)], state)
        for _ in range(1 if len(lag) else PAIRS_A_VISIT):
            begin(design, corpus, i, weights, 0.0, True, space, s)
            stored(design, corpus, i, state, s, work)
            combine(s.target, 1.0, s.fixed, 1.0, s.spare)
            infer(corpus, i, s.spare, work, s.new_marginals, False, True)
            most = 1.0 if len(lag) else _worst_supported(corpus, i, s, work)
            combine(s.new_marginals, 1.0, s.marginals if len(lag) else s.trial, -1.0, s.spare)
            lin, share = dot(s.spare, s.target), 0.0
            if lin > SUPPORTED and most > 0 and scale > 0:  # The longest step is pushed first, since q comes with it.
                growth = push(design, i, s.spare, -scale * most, weights, 0.0, space)
                share = line_search(lin, (growth / (scale * most) + 2 * dot(s.spare, s.scores)) / most, most)
                if share < most:
                    push(design, i, s.spare, scale * (most - share), weights, 0.0, space)
                if len(lag):
                    push(design, i, s.spare, -scale * share * (steps + n) * (steps + n + 1) / 2, lag, 0.0, space)
            if share or not state.visited[i]:
                combine(s.marginals, 1.0, s.spare, share, s.marginals)
                write(design, i, s.marginals, state.theta, state.offsets[i])
                state.visited[i] = True
            if not share:
                break
