"""The rule of `tensors.JointSteps` for Triton kernels, in which one program serves one row of a step."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from structeg.optim.problem.mirror import PerExample
from structeg.optim.step import rules, tensors

_ROUNDING = tl.constexpr(rules.ROUNDING)
_CAUTION = tl.constexpr(tensors.CAUTION)
_LEAST_FACTOR = tl.constexpr(tensors.FACTORS[0])
_MOST_FACTOR = tl.constexpr(tensors.FACTORS[1])
_DROPPED = tl.constexpr(tensors.DROPPED)
_EASING = tl.constexpr(tensors.EASING)
_BLOCK = tl.constexpr(512)


class Step(NamedTuple):
    """All but the first two have a float64 for each row."""

    settings: Any  # τ, the aim, and the weight step. As arguments, Triton would round them to float32.
    bonus: Any
    weights: Any  # the sample weights; 0 for a row that does not count
    is_first: Any
    gains: Any
    shares: Any  # of q


@triton.jit
def begin_visit(step: Step, examples: PerExample, i: tl.tensor) -> tl.tuple:
    """Whether it is the example's first visit, its ρ, and its bonus. A row that does not count has the id −1."""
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
    """Over all rows, and over the first visits. Every program gets the same."""
    every = tl.zeros([_BLOCK], tl.float64)
    firsts = tl.zeros([_BLOCK], tl.float64)
    for first in range(0, tl.num_programs(0), _BLOCK):
        row = first + tl.arange(0, _BLOCK)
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
    """From the first visits' shares of the step, which are 0 if it had none."""
    if tl.program_id(0) == 0:
        bonus = tl.load(step.bonus)
        eased = tl.where(lin == 0, bonus, tl.where(q > lin, bonus / _EASING, bonus * _EASING))
        tl.debug_barrier()
        tl.store(step.bonus, tl.where(acceptable(lin, q), eased, 1.5 * bonus + 1))
