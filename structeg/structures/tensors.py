"""Converts between tensors and the NumPy arrays that CPU kernels take."""

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array


def as_array(tensor: Tensor, dtype: torch.dtype) -> Array:
    """Return a contiguous view, or a copy if there can be none."""
    if tensor.dtype != dtype:
        tensor = tensor.to(dtype)
    if tensor.is_neg() or not tensor.is_cpu:
        return np.ascontiguousarray(tensor.numpy(force=True))  # Forcing is slow.
    is_tracked = tensor.requires_grad and torch.is_grad_enabled()
    return np.ascontiguousarray((tensor.data if is_tracked else tensor).numpy())


def long_zeros(size: int, device: torch.device | str) -> Tensor:
    """Return float64 zeros. NumPy asks for huge pages and torch does not, which makes access faster."""
    if torch.device(device).type == "cpu":
        return torch.from_numpy(np.zeros(size))
    return torch.zeros(size, dtype=torch.float64, device=device)
