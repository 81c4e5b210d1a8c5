"""Does the arithmetic of `step.update` in Triton kernels, in which one program serves one row of a step.

The device route's kernels call the same rules.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from structeg.devices import launch
from structeg.kernels.tiles import INFINITE, NEVER, Pointer, finite, flag, kernel
from structeg.optim import rules
from structeg.optim.batch import Batch, Closure
from structeg.optim.general.step import CAUTION, DROPPED, EASING, FACTORS, Move
from structeg.optim.problem.duals import PerExample
from structeg.optim.route import JointSteps

_ROUNDING = tl.constexpr(rules.ROUNDING)
_CAUTION = tl.constexpr(CAUTION)
_LEAST_FACTOR = tl.constexpr(FACTORS[0])
_MOST_FACTOR = tl.constexpr(FACTORS[1])
_DROPPED = tl.constexpr(DROPPED)
_EASING = tl.constexpr(EASING)
_SUMMED_ROWS = tl.constexpr(512)
_BLOCK = tl.constexpr(1024)
_WARPS = 4


class Step(NamedTuple):
    """What the kernels of one step share. All fields but the first two have a float64 for each row."""

    settings: Pointer  # τ, the aim, and the weight step. As arguments, Triton would round them to float32.
    bonus: Pointer
    weights: Pointer  # the sample weights; 0 for a row that does not count
    is_first: Pointer
    gains: Pointer
    shares: Pointer  # of q


@triton.jit
def begin_visit(step: Step, examples: PerExample, i: tl.tensor) -> tl.tuple:
    """Return whether it is the example's first visit, its ρ and its bonus. An idle row has the id −1."""
    is_first = tl.load(examples.visited + i, i >= 0, 1) == 0
    tl.store(step.is_first + tl.program_id(0), is_first.to(tl.float64))
    step_size = tl.where(is_first, 1 / tl.load(step.settings), tl.load(examples.step_sizes + i, i >= 0, 0.0))
    return is_first, step_size, tl.where(is_first, tl.load(step.bonus), 0.0)


@triton.jit
def proposed(
    step: Step, theta: tl.tensor, augmented: tl.tensor, gold: tl.tensor, step_size: tl.tensor, bonus: tl.tensor
) -> tl.tensor:
    stepped = theta * (1 - step_size * tl.load(step.settings)) + augmented * step_size
    return stepped + (tl.minimum(gold.to(tl.float64), 1.0) - 0.5) * bonus


@triton.jit
def weighted_sums(step: Step, column: tl.tensor) -> tl.tuple:
    """Sum a weighted column over all rows, and over the first visits. Every program gets the same."""
    every = tl.zeros([_SUMMED_ROWS], tl.float64)
    firsts = tl.zeros([_SUMMED_ROWS], tl.float64)
    for first in range(0, tl.num_programs(0), _SUMMED_ROWS):
        row = first + tl.arange(0, _SUMMED_ROWS)
        weight = tl.load(step.weights + row, row < tl.num_programs(0), 0.0)
        term = weight * tl.load(column + row, weight > 0, 0.0)
        every += term
        firsts += term * tl.load(step.is_first + row, weight > 0, 0.0)
    return tl.sum(every, 0), tl.sum(firsts, 0)


@triton.jit
def acceptable(lin: tl.tensor, q: tl.tensor) -> tl.tensor:
    return lin - q / 2 >= -_ROUNDING


@triton.jit
def end_visit(step: Step, examples: PerExample, i: tl.tensor, share: tl.tensor, accepted: tl.tensor) -> None:
    """Adapt the example's ρ."""
    gain = tl.load(step.gains + tl.program_id(0))
    is_first = tl.load(step.is_first + tl.program_id(0)) > 0
    factor = _CAUTION * tl.load(step.settings + 1) * gain / share
    factor = tl.where((gain <= _ROUNDING) | (share <= 0), _MOST_FACTOR, tl.where(factor == factor, factor, 0.0))
    factor = tl.minimum(tl.maximum(factor, _LEAST_FACTOR), _MOST_FACTOR)
    factor = tl.where(accepted, factor, tl.minimum(factor, 1.0) * _DROPPED)
    most = 1 / tl.load(step.settings)
    adapted = tl.minimum(tl.load(examples.step_sizes + i) * factor, most)
    tl.debug_barrier()
    tl.store(examples.step_sizes + i, tl.where(is_first, most, adapted))
    tl.store(examples.visited + i, 1, accepted)


@triton.jit
def adapt_bonus(step: Step, lin: tl.tensor, q: tl.tensor) -> None:
    """Adapt the first visits' bonus to their shares of the step, which are 0 if it had none."""
    if tl.program_id(0) == 0:
        bonus = tl.load(step.bonus)
        eased = tl.where(lin == 0, bonus, tl.where(q > lin, bonus / _EASING, bonus * _EASING))
        tl.debug_barrier()
        tl.store(step.bonus, tl.where(acceptable(lin, q), eased, 1.5 * bonus + 1))


class _Rows(NamedTuple):
    """A batch's matrices [B,P], and its ids [B]."""

    ids: Pointer  # as float64, with −1 for a row that does not count
    mask: Pointer
    scores: Pointer  # with −inf, and anything for padding
    gold: Pointer | None  # None if no visit is a first one
    augmented: Pointer
    old: Pointer  # θ, with −inf; later, Δμ
    trial: Pointer


@triton.jit
def _block(first: tl.tensor, P: tl.tensor) -> tl.tuple:
    """Return the places of a run of this program's row, and which of them exist."""
    column = first + tl.arange(0, _BLOCK)
    return tl.program_id(0).to(tl.int64) * P + column, column < P


@triton.jit
def _in_theta(rows: _Rows, place: tl.tensor, inside: tl.tensor, before: tl.tensor) -> tl.tuple:
    """Return which of these places are parts, their numbers in the example, and the count of parts so far."""
    is_part = tl.load(rows.mask + place, inside, 0) != 0
    return is_part, before + tl.cumsum(is_part.to(tl.int32), 0) - 1, before + tl.sum(is_part.to(tl.int32), 0)


@kernel
def _propose(
    rows: _Rows, step: Step, examples: PerExample, theta: tl.tensor, costs: tl.tensor, misfits: tl.tensor, P: int
) -> None:
    """Write ℓ + s, the old θ and the trial θ, and note in `misfits` if the example's size has changed."""
    i = tl.load(rows.ids + tl.program_id(0)).to(tl.int64)
    is_first, step_size, bonus = begin_visit(step, examples, i)
    example = theta + tl.load(examples.offsets + i, i >= 0, 0)
    size = tl.load(examples.sizes + i, i >= 0, 0)
    count = 0
    for first in range(0, P, _BLOCK):
        place, inside = _block(first, P)
        is_part, number, count = _in_theta(rows, place, inside, count)
        scores = tl.load(rows.scores + place, is_part, 0.0)
        is_used = is_part & (scores != NEVER)
        augmented = tl.where(is_used, scores, 0.0)
        if costs is not None:
            augmented += tl.load(costs + place, is_used, 0.0)
        gold = augmented if rows.gold is None else tl.load(rows.gold + place, inside, 0.0)
        old = tl.load(example + number, is_used & (number < size) & flag(~is_first), 0.0)
        trial = proposed(step, old, augmented, gold, step_size, bonus)
        tl.store(rows.augmented + place, augmented, inside)
        tl.store(rows.old + place, tl.where(scores == NEVER, NEVER, old), inside)
        tl.store(rows.trial + place, tl.where(scores == NEVER, NEVER, trial), inside)
    tl.store(misfits + tl.program_id(0), ((i >= 0) & (count != size)).to(tl.float64))


@kernel
def _gain(rows: _Rows, step: Step, olds: tl.tuple, news: tl.tuple, usage: tl.tensor, P: int) -> None:
    """Write the row's lin, from its inference before and after. `usage` gets Δμ times the sample weight."""
    b = tl.program_id(0)
    is_first = tl.load(step.is_first + b) > 0
    temperature = tl.load(step.settings)
    weight = tl.load(step.weights + b)
    terms = tl.zeros([_BLOCK], tl.float64)
    for first in range(0, P, _BLOCK):
        place, inside = _block(first, P)
        old = tl.load(olds[1] + place, inside, 0.0)
        new = tl.load(news[1] + place, inside, 0.0)
        terms += temperature * tl.where(is_first, 0.0, old * finite(tl.load(rows.old + place, inside, 0.0)))
        terms -= temperature * new * finite(tl.load(rows.trial + place, inside, 0.0))
        if rows.gold is not None:
            old = tl.where(is_first, tl.load(rows.gold + place, inside, 0.0), old)
        terms += (new - old) * tl.load(rows.augmented + place, inside, 0.0)
        tl.debug_barrier()
        tl.store(rows.old + place, new - old, inside)
        tl.store(usage + place, (new - old) * weight, inside)
    values = tl.load(news[0] + b) - tl.where(is_first, 0.0, tl.load(olds[0] + b))
    tl.store(step.gains + b, tl.sum(terms, 0) + temperature * values)


@kernel
def _share(rows: _Rows, step: Step, rescored: tl.tensor, P: int) -> None:
    """Write the example's share of q, which is how much the move lowers the scores that it raised."""
    terms = tl.zeros([_BLOCK], tl.float64)
    for first in range(0, P, _BLOCK):
        place, inside = _block(first, P)
        change = tl.load(rows.old + place, inside, 0.0)
        before = tl.load(rows.scores + place, change != 0, 0.0)
        terms += change * (before - tl.load(rescored + place, change != 0, 0.0))
    tl.store(step.shares + tl.program_id(0), tl.sum(terms, 0))


@kernel
def _commit(
    rows: _Rows,
    step: Step,
    examples: PerExample,
    theta: tl.tensor,
    misfits: tl.tensor,
    q: tl.tensor,
    verdicts: tl.tuple,
    P: int,
    SHARED: tl.constexpr,
) -> None:
    """Keep the trial θ if the step is accepted. `verdicts` get whether it is, and whether all were sound."""
    b = tl.program_id(0)
    i = tl.load(rows.ids + b).to(tl.int64)
    lin, first_lin = weighted_sums(step, step.gains)
    q = tl.load(q)
    if SHARED:
        share = tl.load(step.shares + b)
        _, first_q = weighted_sums(step, step.shares)
    else:
        share = q / tl.load(step.weights + b)
        first_q = q
    misfit, _ = weighted_sums(step, misfits)  # An example's size has changed. The certificate names it.
    accepted = acceptable(lin, q) & (misfit == 0)
    tl.store(verdicts[0], accepted, b == 0)
    tl.store(verdicts[1], 0, (b == 0) & (tl.abs(lin) < INFINITE) & ~(tl.abs(q) < INFINITE))
    if rows.gold is not None:
        adapt_bonus(step, first_lin, first_q)
    if i >= 0:
        end_visit(step, examples, i, share, accepted)
        example = theta + tl.load(examples.offsets + i)
        size = tl.load(examples.sizes + i)
        count = 0
        for first in range(0, tl.where(accepted, P, 0), _BLOCK):
            place, inside = _block(first, P)
            is_part, number, count = _in_theta(rows, place, inside, count)
            tl.store(example + number, finite(tl.load(rows.trial + place, inside, 0.0)), is_part & (number < size))


def update(joint: JointSteps, batch: Batch, closure: Closure) -> None:
    """Take one joint step for the batch, in three or four launches beside the structure's own."""
    problem = batch.problem
    duals = problem.duals
    scores = batch.given_scores
    count, width = scores.shape
    examples = batch.reserve()
    sent = np.concatenate(
        [[problem.temperature, problem.aim], batch.sample_weights, np.where(batch.rows, batch.ids, -1)]
    )
    settings, weights, ids = torch.from_numpy(sent).to(scores.device, non_blocking=True).split([2, count, count])
    is_first, gains, shares, misfits = (scores.new_empty(count) for _ in range(4))
    step = Step(settings, joint.bonus, weights, is_first, gains, shares)
    gold = batch.gold if duals.may_be_unvisited(batch.ids) else None
    rows = _Rows(ids, batch.mask, scores, gold, *(torch.empty_like(scores) for _ in range(3)))

    def run(function: triton.JITFunction, *arguments: object, **constants: object) -> None:
        launch(function, (count,), _WARPS, scores, rows, step, *arguments, width, **constants)

    run(_propose, examples, duals.theta, batch.costs, misfits)
    usage = torch.empty_like(scores, dtype=batch.scores_dtype)
    run(_gain, batch.inferred(rows.old), batch.inferred(rows.trial), usage)
    move = Move(problem.weights, batch.transposed(usage), problem.weight_step)
    if is_shared := bool(duals.visited[batch.ids].any() and batch.rows.sum() > 1):
        move.preview()
        with torch.no_grad():
            run(_share, batch.flat_scores(closure()))
    accepted = torch.empty_like(joint.is_sound)
    run(_commit, examples, duals.theta, misfits, move.q, (accepted, joint.is_sound), SHARED=is_shared)
    move.keep_if(accepted)
    move.commit()
    duals.note_steps(batch.ids[batch.rows])
    duals.edits += 1
    joint.largest = max(joint.largest, int(batch.rows.sum()))
