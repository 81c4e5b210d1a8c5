"""The kernels of EG's steps on the fused route: one example at a time, with a new gold first, or in groups."""

from typing import NamedTuple

from structeg.arrays import Array
from structeg.kernels.jit import helper, kernel
from structeg.kernels.semirings import LOG, MAX
from structeg.kernels.simd import LANES, above, load, minimum, splat, store, total, where
from structeg.kernels.vectors import combine, copy, dot, fill
from structeg.linear.matrix import FeatureMatrix
from structeg.linear.product import Table, close_table, count_rows, most_rows, open_table, push, score
from structeg.optim import rules
from structeg.optim.fused.visit import (
    Buffers,
    Constants,
    DualArrays,
    FusedProblem,
    buffer_memory,
    buffers_in,
    distribution,
    following,
    load_marginals,
    open_visits,
    pack,
    prefetch_example,
    prefetch_places,
    score_example,
    store_trial,
    unpack,
)
from structeg.structures.corpus import Corpus, Workspace, infer

_FLOAT32_USAGE = 1e4  # For float32 weights, the least change that is pushed is this much larger, or it rounds away.


@kernel
def update(fused: FusedProblem, ids: Array, aim: float) -> None:
    """Visit the examples one after the other, each at the weights that the one before has left.

    `aim` is the share of the best step along its line that each example's step size is adapted toward.
    """
    matrix, corpus, _, duals, constants = fused
    table, memory, work = open_visits(fused, ids)
    for n, i in enumerate(ids):
        buffers = buffers_in(memory, count_rows(matrix, i))
        score_example(matrix, corpus, i, following(ids, n), table, constants, buffers)
        prefetch_example(matrix, following(ids, n), duals)
        prefetch_places(matrix, following(ids, n + 1), duals)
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
    """Take one example's step, shortened until the dual does not fall.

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
    overlap = 0.0  # ⟨Δμ, s⟩
    least = matrix.least_usage * (_FLOAT32_USAGE if table.rows.itemsize == 4 else 1.0)
    pushed = buffers.marginals
    for _ in range(rules.MOST_TRIALS):
        propose_theta(buffers, step_size, temperature, bonus)
        log_partition = infer(corpus, i, buffers.spare, work, buffers.new_marginals, LOG, True)
        energy, gain, more_overlap = _compare(buffers, pushed, least)
        overlap += more_overlap
        if scale:
            growth += push(matrix, i, buffers.spare, -scale, table, constants.threshold)
        new_entropy = log_partition - energy
        lin = gain + temperature * (new_entropy - entropy)
        q = growth / scale + 2 * overlap if scale else 0.0  # ‖w‖² has grown by scale · (q − 2⟨Δμ, s⟩).
        if rules.acceptable(sample_weight * lin, sample_weight * q):
            store_trial(matrix, i, buffers, new_entropy, duals)
            duals.step_sizes[i] = step_size if first_visit else rules.adapted(step_size, lin, q, aim, temperature)
            return
        pushed = buffers.pushed
        copy(buffers.new_marginals, pushed)
        if first_visit:
            bonus = rules.stronger(bonus)
        else:
            step_size *= rules.RETREAT
    # No trial was accepted, so the weights go back.
    combine(buffers.marginals, 1.0, buffers.pushed, -1.0, buffers.spare)
    push(matrix, i, buffers.spare, -scale, table, constants.threshold)


@helper
def propose_theta(buffers: Buffers, step_size: float, temperature: float, bonus: float) -> None:
    """Fill `trial`, and `spare` with that plus the constraints."""
    for place in range(0, buffers.trial.size, LANES):
        theta = rules.proposed(load(buffers.theta, place), load(buffers.augmented, place), step_size, temperature)
        if bonus:
            theta = rules.favouring_gold(theta, minimum(load(buffers.gold, place), 1.0), bonus)
        store(buffers.trial, place, theta)
        store(buffers.spare, place, theta + load(buffers.constraints, place))


@helper
def _compare(buffers: Buffers, pushed: Array, least: float) -> tuple[float, float, float]:
    """Write to `spare` the change of the marginals since the last push, with entries below `least` set to 0.

    Return ⟨μ, θ⟩ of the trial, ⟨Δμ, ℓ + s⟩, and ⟨those changes, s⟩.
    """
    energy = gain = overlap = splat(0.0)
    for place in range(0, pushed.size, LANES):
        new = load(buffers.new_marginals, place)
        change = new - load(pushed, place)
        change = where(above(change * change, least * least), change, 0.0)
        store(buffers.spare, place, change)
        energy += new * load(buffers.trial, place)
        gain += (new - load(buffers.marginals, place)) * load(buffers.augmented, place)
        overlap += change * load(buffers.scores, place)
    return total(energy), total(gain), total(overlap)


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
    matrix, corpus, _, duals, constants = fused
    gradients = open_table(matrix, gradient)
    table, memory, work = open_visits(fused, trial.ids)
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


@kernel
def complete_and_update(fused: FusedProblem, ids: Array, aim: float) -> None:
    """Visit the examples in turn. One that is pending first gets a new gold, and the weights follow that."""
    matrix, corpus, _, duals, constants = fused
    table, memory, work = open_visits(fused, ids)
    for n, i in enumerate(ids):
        buffers = buffers_in(memory, count_rows(matrix, i))
        score_example(matrix, corpus, i, following(ids, n), table, constants, buffers)
        if constants.targets.pending[i]:
            _complete(fused, i, buffers, work)
            combine(buffers.new_marginals, 1.0, buffers.gold, -1.0, buffers.spare)
            copy(buffers.new_marginals, buffers.gold)
            if duals.visited[i]:
                scale = constants.weight_step * duals.sample_weights[i]
                push(matrix, i, buffers.spare, scale, table, constants.threshold)
                score_example(matrix, corpus, i, following(ids, n), table, constants, buffers)
        visit(matrix, corpus, table, duals, constants, i, aim, buffers, work)
    close_table(matrix, table)


@kernel
def survey(fused: FusedProblem, ids: Array, completes: bool, slacks: Array) -> None:
    """Write smax(s + e) − ⟨gold, s⟩ of these incomplete examples; or else give them a new gold."""
    matrix, corpus, _, _, constants = fused
    table, memory, work = open_visits(fused, ids)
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
    """Estimate example i's gold into the targets and `new_marginals`. A first visit needs one whole structure."""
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
