"""Estimates the gold of incomplete examples on the fused route. `completion.py` does the same for the general one."""

from structeg.arrays import Array
from structeg.kernels.jit import helper, kernel
from structeg.kernels.semirings import LOG, MAX
from structeg.kernels.vectors import combine, copy, dot
from structeg.linear.product import close_table, count_rows, most_rows, open_table, push
from structeg.optim.routes.visit import (
    Buffers,
    FusedProblem,
    buffer_memory,
    buffers_in,
    following,
    pack,
    score_example,
    unpack,
)
from structeg.optim.step.kernel import visit
from structeg.structures.corpus import Workspace, infer, workspace


@kernel
def complete_and_update(fused: FusedProblem, ids: Array, aim: float) -> None:
    """As `kernel.update`, but a pending example first gets a new gold, and the weights follow it."""
    matrix, corpus, weights, duals, constants = fused
    rows = most_rows(matrix, ids)
    table = open_table(matrix, weights)
    memory = buffer_memory(matrix, rows)
    work = workspace(corpus, rows)
    for n, i in enumerate(ids):
        buffers = buffers_in(memory, count_rows(matrix, i))
        score_example(matrix, corpus, i, following(ids, n), table, constants, buffers)
        if constants.targets.pending[i]:
            _complete(fused, i, buffers, work)
            combine(buffers.new_marginals, 1.0, buffers.gold, -1.0, buffers.spare)
            copy(buffers.new_marginals, buffers.gold)
            if duals.visited[i]:
                push(
                    matrix,
                    i,
                    buffers.spare,
                    constants.weight_step * duals.sample_weights[i],
                    table,
                    constants.threshold,
                )
                score_example(matrix, corpus, i, following(ids, n), table, constants, buffers)
        visit(matrix, corpus, table, duals, constants, i, aim, buffers, work)
    close_table(matrix, table)


@kernel
def survey(fused: FusedProblem, ids: Array, completes: bool, slacks: Array) -> None:
    """Write smax(s + e) − ⟨gold, s⟩ of these incomplete examples; or else give them a new gold."""
    matrix, corpus, weights, _, constants = fused
    rows = most_rows(matrix, ids)
    table = open_table(matrix, weights)
    memory = buffer_memory(matrix, rows)
    work = workspace(corpus, rows)
    for n, i in enumerate(ids):
        buffers = buffers_in(memory, count_rows(matrix, i))
        score_example(matrix, corpus, i, following(ids, n), table, constants, buffers)
        if completes:
            _complete(fused, i, buffers, work)
        elif not constants.targets.is_fixed[i]:
            _condition(fused, i, buffers.scores, 1.0, buffers)
            semiring = LOG if constants.final_temperature else MAX
            total = infer(corpus, i, buffers.spare, work, buffers.new_marginals, semiring, False)
            slacks[i] = total - dot(buffers.gold, buffers.scores)


@helper
def _complete(fused: FusedProblem, i: int, buffers: Buffers, work: Workspace) -> None:
    """The new gold goes to the targets and to `new_marginals`. A first visit needs one whole structure."""
    targets = fused.constants.targets
    temperature = fused.constants.temperature
    if fused.duals.visited[i]:
        unpack(fused.matrix, i, fused.duals.theta, fused.duals.offsets[i], buffers.theta)
    else:
        combine(buffers.scores, 1 / temperature, buffers.scores, 0.0, buffers.theta)
    _condition(fused, i, buffers.theta, temperature, buffers)
    infer(fused.corpus, i, buffers.spare, work, buffers.new_marginals, LOG if fused.duals.visited[i] else MAX, True)
    pack(fused.matrix, i, buffers.new_marginals, targets.gold, targets.offsets[i])
    targets.pending[i] = False


@helper
def _condition(fused: FusedProblem, i: int, potentials: Array, temperature: float, buffers: Buffers) -> None:
    """Fill `spare` with the potentials plus e/τ, or for a fixed gold with e."""
    targets = fused.constants.targets
    unpack(fused.matrix, i, targets.evidence, targets.offsets[i], buffers.spare)
    if not targets.is_fixed[i]:
        combine(buffers.spare, 1 / temperature, potentials, 1.0, buffers.spare)
    combine(buffers.spare, 1.0, buffers.constraints, 1.0, buffers.spare)
