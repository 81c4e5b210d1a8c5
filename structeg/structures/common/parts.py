"""Operations on parts: the named tuples of tensors that hold potentials, marginals, indicators and costs."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.structures.common.checks import IGNORED

Parts = TypeVar("Parts", bound=tuple[Tensor | None, ...])
Masks = tuple[Tensor | None, ...]  # an entry for each field of the parts


def map_parts(function: Callable[..., Tensor | None], parts: Parts, *others: Iterable[Tensor | None]) -> Parts:
    """Apply a function field by field. Fields that are None in `parts` stay None."""
    kind: Callable[..., Parts] = type(parts)
    return kind(*[None if fields[0] is None else function(*fields) for fields in zip(parts, *others)])


def present(parts: Iterable[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple(part for part in parts if part is not None)


def refill(parts: Parts, tensors: Sequence[Tensor]) -> Parts:
    """Put these tensors in the fields that are not None, which undoes `present`."""
    rest = iter(tensors)
    return map_parts(lambda _: next(rest), parts)


def forbidden_only(scores: Tensor) -> Tensor:
    """Return −inf where the scores are −inf, and 0 elsewhere."""
    return torch.zeros_like(scores).masked_fill(scores == -math.inf, -math.inf)


def row_sums(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(-1).flatten(1).sum(1)


def blank_rows(tensor: Tensor, rows: Tensor, value: float) -> Tensor:
    return tensor.masked_fill(rows.view(-1, *[1] * (tensor.dim() - 1)), value)


def labels_of(indicator: Tensor) -> Tensor:
    """Return the label that is on along the last dimension, or −100."""
    on, labels = indicator.max(-1)
    return labels.masked_fill(~(on > 0.5), IGNORED)


def zeros_like(parts: Parts, dtype: torch.dtype) -> Parts:
    """Return zeros shaped like the parts, as views that take no memory."""
    return map_parts(lambda part: part.new_zeros((), dtype=dtype).expand(part.shape), parts)


def as_array(tensor: Tensor, dtype: torch.dtype) -> Array:
    """Return a contiguous view, or a copy if there can be none."""
    if tensor.dtype != dtype:
        tensor = tensor.to(dtype)
    if tensor.is_neg() or not tensor.is_cpu:
        return np.ascontiguousarray(tensor.numpy(force=True))  # Forcing is slow.
    is_tracked = tensor.requires_grad and torch.is_grad_enabled()
    return np.ascontiguousarray((tensor.data if is_tracked else tensor).numpy())


def long_zeros(size: int, device: torch.device | str, dtype: torch.dtype = torch.float64) -> Tensor:
    """Return zeros. NumPy asks for huge pages and torch does not, which makes access faster."""
    if torch.device(device).type == "cpu":
        return torch.from_numpy(np.zeros(size, f"f{dtype.itemsize}"))
    return torch.zeros(size, dtype=dtype, device=device)
