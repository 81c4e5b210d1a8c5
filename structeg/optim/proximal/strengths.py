"""A strength of the proximal term for each weight, where steps are large and some features far commoner than others.

Positions that share a feature push its weight together. So what a step loses grows with the square of its size, and
what it gains only with its size. A batch of 512 sentences is as hard as one document of 10,000 tokens.
"""

from typing import NamedTuple

from torch import Tensor

from structeg.optim.problem.problem import Problem

_LARGE = 1000  # gold parts of a step; a chain has two for each position
_FEW_WEIGHTS = 1024  # So few can follow the whole curvature, which beats any strengths.
_UNEQUAL = 3.0  # Strengths pay if a typical occurrence's is this many times the median weight's.
_FIRST_KAPPA = 2.0


class Strengths(NamedTuple):
    by_weight: Tensor  # 1 for a typical occurrence of a feature
    kappa: float  # to start from. Too stiff a term costs a pass, and too weak a one several.


def may_need_strengths(problem: Problem, step_parts: float) -> bool:
    return step_parts >= _LARGE and len(problem.weights.point) > _FEW_WEIGHTS


def strengths_for(problem: Problem, counts: Tensor) -> Strengths | None:
    """They grow with the root of how often a feature occurs. None if the features are about equally frequent."""
    if problem.weights.scales is not None:
        counts = counts / problem.weights.scales
    roots = counts.sqrt()
    typical = float(counts @ roots / counts.sum())
    if not typical > _UNEQUAL * float(roots.median()):
        return None
    return Strengths(roots / typical, _FIRST_KAPPA * problem.C * typical)
