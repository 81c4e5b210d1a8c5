"""The rules of one EG update. The general route calls them from Python, and fused sweeps compile them in.

ρ is an example's step size ηC and τ the temperature. A step raises the dual by C·(lin − q/2): `lin` is what it gains
with the weights held still, and q/2 is what the weights' answer takes back.
"""

from structeg.kernels.cpu.jit import inline

MOST_TRIALS = 40
RETREAT = 0.4  # What a rejected step's ρ is multiplied by.
PAIRS_A_VISIT = 4  # SMO's steps on one example before it moves on.
SUPPORTED = 1e-12  # A marginal below this counts as 0.
_ROUNDING = 1e-9


@inline
def acceptable(lin: float, q: float) -> bool:
    return lin - q / 2 >= -_ROUNDING


@inline
def stronger(bonus: float) -> float:
    """The next bonus β on the gold parts, after a first visit was rejected."""
    return 1.5 * bonus + 1.0


@inline
def adapted(step_size: float, lin: float, q: float, aim: float, temperature: float) -> float:
    """ρ after an accepted step. On a quadratic the best step is lin/q times this one; `aim` scales that."""
    factor = 2.0 if lin <= _ROUNDING or q <= 0 else min(max(aim * lin / q, 0.5), 2.0)
    return min(step_size * factor, 1 / temperature)


@inline
def line_search(lin: float, q: float, most: float) -> float:
    """The γ from 0 to `most` that maximises γ·lin − γ²·q/2."""
    return 0.0 if lin <= 0 else most if q * most <= lin else lin / q
