"""What kernels return. A row whose scores hold NaN or +inf has the value NaN, NaN marginals and labels of −100."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from structeg.structures.contract.parts import blank_rows

if TYPE_CHECKING:
    from structeg.structures.contract.inference import Inference

Scores = Sequence[Tensor | None]  # a tensor for each field of the potentials


class Marginals(NamedTuple):
    values: Tensor  # [B]
    parts: Scores  # each value's gradient, with the batch first also where the scores are shared


class Losses(NamedTuple):
    """These are `Marginals` that bring their own backward pass."""

    values: Tensor
    parts: Scores
    weigh: Callable[..., list[Tensor | None]]  # of the parts, the upstream, the scores and which of them need it


class Best(NamedTuple):
    scores: Tensor  # [B]
    labels: Tensor


def nan_where_unsound(structure: "Inference", values: Tensor) -> Tensor:
    """Make the value NaN for rows with a score of NaN or +inf, which a kernel's comparisons may pass over."""
    unsound = torch.zeros_like(values, dtype=torch.bool)
    for part, mask in zip(structure._detached().potentials, structure.part_mask()):
        if part is not None and part.numel():
            part = part[:1] if part.stride(0) == 0 else part  # Shared scores are looked at once.
            kept = part if mask is None else part.where(mask, 0.0)
            unsound |= ~(kept.unsqueeze(-1).flatten(1).amax(1) < math.inf)
    return values.masked_fill(unsound, math.nan)


def with_nan_rows(values: Tensor, parts: Scores) -> Marginals:
    """Make the marginals NaN where the value is."""
    spoiled = values.isnan()
    if values.is_cpu and not spoiled.any():
        return Marginals(values, parts)
    return Marginals(values, [None if part is None else blank_rows(part, spoiled, math.nan) for part in parts])
