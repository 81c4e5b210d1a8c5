"""The rules of one EG update. The general route calls them from Python, and the fused route compiles them in.

ρ is an example's step size ηC and τ the temperature. A step raises the dual by C·(lin − q/2): `lin` is what it gains
with the weights held still, and q/2 is what the weights' answer takes back.
"""

from typing import TypeVar

from torch import Tensor

from structeg.kernels.jit import inline
from structeg.kernels.simd import Vector

MOST_TRIALS = 40
RETREAT = 0.4  # What a rejected step's ρ is multiplied by, before it is tried again.
ROUNDING = 1e-9
NUDGE = 1e-4  # the size of the change to θ that shows an example's curvature
Number = TypeVar("Number", float, Tensor)  # a float in the kernels, and a tensor on the general route


@inline
def proposed(theta: Vector, augmented: Vector, step_size: Vector, temperature: float) -> Vector:
    """Return the trial θ, (1 − ρτ)θ + ρ(ℓ + s), on a kernel's vectors or on tensors."""
    return theta * (1 - step_size * temperature) + augmented * step_size


@inline
def favouring_gold(theta: Vector, is_gold: Vector, bonus: Vector) -> Vector:
    """Give a first visit's θ a bonus β for the gold parts over the others.

    The ½ matters only where structures differ in size: one that holds the gold parts and more must lose too.
    """
    return theta + (is_gold - 0.5) * bonus


@inline
def acceptable(lin: Number, q: Number) -> Vector:
    """Tell whether a step leaves the dual no lower, apart from rounding."""
    return lin - q / 2 >= -ROUNDING


@inline
def stronger(bonus: Number) -> Number:
    """Return the next bonus β on the gold parts, after a first visit was rejected."""
    return 1.5 * bonus + 1.0


@inline
def adapted(step_size: float, lin: float, q: float, aim: float, temperature: float) -> float:
    """Return ρ after an accepted step. On a quadratic the best is lin/q times this one; `aim` scales that."""
    factor = 2.0 if lin <= ROUNDING or q <= 0 else min(max(aim * lin / q, 0.5), 2.0)
    return min(step_size * factor, 1 / temperature)


@inline
def least_variance(whole: Vector) -> Vector:
    """Return the variance below which a sketched direction is rounding, given the `whole` that it began with."""
    return 1e-7 + 1e-3 * whole


@inline
def last_share(variance: Vector) -> Vector:
    """Return the weight of an example's last direction. It stands for all others, each of variance about ½."""
    return 1.0 + 2.0 * variance
