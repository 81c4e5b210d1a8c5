"""What the kernels of a `LinearChain` share in reading it."""

import math

from torch import Tensor

from structeg.structures.chain.structure import LinearChain
from structeg.structures.contract.checks import check_shape, readable
from structeg.structures.contract.objectives import Objective
from structeg.structures.dispatch.results import Marginals


def check_shapes(chain: LinearChain) -> None:
    emissions, transitions, start, end = chain._scores
    batch, width, count = emissions.shape
    steps = max(width - 1, 0)
    check_shape("transitions", transitions.shape, (count, count), (batch, count, count), (batch, steps, count, count))
    if start is not None:
        check_shape("start", start.shape, (count,), (batch, count))
    if end is not None:
        check_shape("end", end.shape, (count,), (batch, count))
    if chain._mask is not None:
        check_shape("mask", chain._mask.shape, (batch, width))


def completed(chain: LinearChain) -> list[Tensor]:
    """Return all four scores, detached, with zeros for those that are not given; and the mask."""
    check_shapes(chain)
    count = chain._like.shape[2]
    return [*(chain._like.new_zeros(count) if part is None else part.detach() for part in chain._scores), chain.mask]


def with_costs(chain: LinearChain, labels: Tensor, objective: Objective, cost: Tensor | None) -> LinearChain:
    return chain._with_costs(labels, cost) if objective.has_cost else chain


def if_finite(losses: Marginals, labels: Tensor) -> Marginals | None:
    """Return the losses, or None if one is not finite. Unless the checks are off, this waits for the device."""
    return None if readable(labels) and not math.isfinite(losses.values.sum()) else losses
