"""Reduces the examples' losses to the loss of a batch."""

from collections.abc import Callable

from torch import Tensor

from structeg.errors import InputError
from structeg.structures.common.checks import check_tensor, refuse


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
