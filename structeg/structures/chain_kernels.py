"""Carries a chain's tensors to its kernels and back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from structeg.kernels.cpu import chain_batch
from structeg.kernels.cpu.jit import Array
from structeg.kernels.cpu.threads import spread
from structeg.kernels.matmul import chain as matmul
from structeg.structures.arrays import as_array
from structeg.structures.backends import Result

_NO_GOLD = np.empty((0, 0), np.int64)


def run(
    backend: str, scores: Any, mask: Tensor | None, dtype: torch.dtype, summed: bool, wanted: bool
) -> Result | None:
    """Values and marginals from the named backend, or None if only the reference can be exact."""
    if backend == "numba":
        values, marginals = _numba(scores, mask, dtype, summed, wanted, _NO_GOLD)
        return torch.from_numpy(values), marginals
    emissions = scores.emissions
    if emissions.numel() == 0:
        return None
    if mask is None:
        mask = torch.ones_like(emissions[..., 0], dtype=torch.bool)
    result: tuple[Tensor, list[Tensor]] | None
    parts = [emissions.new_zeros(emissions.shape[2]) if part is None else part.detach() for part in scores]
    arguments: Any = *parts, mask, dtype, summed, wanted
    with torch.no_grad():
        if backend == "triton":
            from structeg.kernels.gpu import chain as triton

            result = triton.marginals(*arguments)
        else:
            result = matmul.marginals(*arguments)
    if result is None:
        return run("numba", scores, mask, dtype, summed, wanted) if emissions.is_cpu else None
    return result[0], [None if part is None else found for part, found in zip(scores, result[1])]


def numba_loss(
    scores: Any, mask: Tensor | None, dtype: torch.dtype, summed: bool, wanted: bool, labels: Tensor
) -> Result | None:
    """Losses and their gradients, or None if a loss is not finite."""
    values, gradients = _numba(scores, mask, dtype, summed, wanted, as_array(labels, torch.long))
    return (torch.from_numpy(values), gradients) if np.isfinite(values).all() else None


def numba_argmax(scores: Any, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    arrays, kept = _arrays(scores, mask, dtype)
    batch, width, count = arrays[0].shape
    values, paths = np.empty(batch), np.empty((batch, width), np.int64)
    seconds = batch * width * (20 + count * count * 0.07) * 1e-9
    spread(chain_batch.best_paths, batch, seconds, torch.get_num_threads(), arrays, kept, values, paths)
    return torch.from_numpy(paths)


def _arrays(scores: Any, mask: Tensor | None, dtype: torch.dtype) -> tuple[tuple[Array, ...], Array]:
    emissions, transitions = as_array(scores.emissions, dtype), as_array(scores.transitions, dtype)
    batch, width, count = emissions.shape
    start, end = [
        np.zeros((1, count), emissions.dtype) if part is None else as_array(part, dtype).reshape(-1, count)
        for part in scores[2:]
    ]
    if transitions.ndim < 4:
        transitions = transitions.reshape(-1, 1, count, count)
    kept = np.ones((batch, width), np.bool_) if mask is None else as_array(mask, torch.bool)
    return (emissions, transitions, start, end), kept


def _numba(
    scores: Any, mask: Tensor | None, dtype: torch.dtype, summed: bool, wanted: bool, gold: Array
) -> tuple[Array, list[Tensor | None]]:
    arrays, kept = _arrays(scores, mask, dtype)
    batch, width, count = arrays[0].shape
    values = np.empty(batch, arrays[0].dtype)
    out = tuple([np.zeros((batch if wanted else 0, *array.shape[1:]), values.dtype) for array in arrays])
    seconds = batch * width * (60 + count * count * 0.25) * 1e-9
    spread(chain_batch.marginals, batch, seconds, torch.get_num_threads(), arrays, kept, summed, gold, values, out)
    found = out[0], out[1] if scores.transitions.dim() == 4 else out[1][:, 0], out[2], out[3]
    return values, [None if part is None else torch.from_numpy(array) for part, array in zip(scores, found)]
