"""The three training objectives, and how the examples' losses make a batch's."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from structeg.errors import InputError
from structeg.structures.common.checks import check_tensor, refuse


class Objective(NamedTuple):
    """An objective is smax_τ(cost + score) − gold score, where smax_0 is max and smax_1 is logsumexp."""

    temperature: float
    has_cost: bool

    @property
    def name(self) -> str:
        return next(name for name, objective in _OBJECTIVES.items() if objective == self)


_OBJECTIVES = {"hinge": Objective(0.0, True), "log": Objective(1.0, False), "softmax_margin": Objective(1.0, True)}


def objective_named(name: str, cost: object = None) -> Objective:
    if not isinstance(name, str) or name not in _OBJECTIVES:
        raise InputError(f"objective must be hinge, log or softmax_margin, got {name!r}")
    if cost is not None and not _OBJECTIVES[name].has_cost:
        raise InputError("cost has no part in the log objective; use softmax_margin or hinge")
    return _OBJECTIVES[name]


def reduced(losses: Tensor, reduction: str, sample_weight: Tensor | None, tokens: Callable[[], Tensor]) -> Tensor:
    """Reduce the weighted losses. The means divide by the number of examples or tokens, whatever the weights."""
    if sample_weight is not None:
        check_tensor("sample_weight", sample_weight, "numeric", losses, losses.shape)
        refuse(
            ~(sample_weight >= 0) | sample_weight.isinf(),
            lambda index: f"sample_weight must be finite and not negative, but that of row {index[0]} is not",
        )
        losses = losses * sample_weight
    if reduction == "mean":
        return losses.mean() if losses.shape[0] else losses.sum()
    if reduction == "sum":
        return losses.sum()
    if reduction == "token_mean":
        return losses.sum() / tokens().sum().clamp(min=1)
    if reduction != "none":
        raise InputError(f"reduction must be none, sum, mean or token_mean, got {reduction!r}")
    return losses
