"""Tensors as the NumPy arrays that CPU kernels take."""

import numpy as np
import torch
from torch import Tensor

from structeg.kernels.cpu.jit import Array

NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64}


def as_array(tensor: Tensor, dtype: torch.dtype) -> Array:
    """A contiguous view, or a copy if there can be none."""
    return np.ascontiguousarray((tensor if tensor.dtype == dtype else tensor.to(dtype)).numpy(force=True))
