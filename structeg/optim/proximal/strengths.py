"""A strength of the proximal term for each weight, where steps are large and some features far commoner than others.

Positions that share a feature push its weight together. So what a step loses grows with the square of its size, and
what it gains only with its size.
"""

import math
from typing import NamedTuple

from torch import Tensor

from structeg.optim.problem.problem import Problem

_JOINT = 16  # examples of a step
_LONG = 1000  # gold parts of a step; a chain has two for each position
_FEW_WEIGHTS = 1024  # So few can follow the whole curvature, which beats any strengths.
_UNEQUAL = 3.0  # Strengths pay if a typical occurrence's is this many times the median weight's.
_UNIT_STEP = 4000  # gold parts of a step for which κ starts at C times the root of a typical count


class Strengths(NamedTuple):
    by_weight: Tensor  # 1 from a typical occurrence's count on; more would hold the commonest weights back
    kappa: float  # to start from. Too stiff a term costs a pass, and too weak a one several.


def may_need_strengths(problem: Problem, step_examples: float, step_parts: float) -> bool:
    """Within one example rare features come in bursts, which counts do not show. Only the hinge gains even so."""
    is_long_hinge = step_parts >= _LONG and not problem.objective.temperature
    return (step_examples >= _JOINT or is_long_hinge) and len(problem.weights.point) > _FEW_WEIGHTS


def strengths_for(problem: Problem, counts: Tensor, step_parts: float) -> Strengths | None:
    """They grow with the root of how often a feature occurs. None if the features are about equally frequent."""
    if problem.weights.scales is not None:
        counts = counts / problem.weights.scales
    roots = counts.sqrt()
    typical = float(counts @ roots / counts.sum())
    if not typical > _UNEQUAL * float(roots.median()):
        return None
    return Strengths((roots / typical).clamp(max=1.0), problem.C * typical * math.sqrt(step_parts / _UNIT_STEP))
