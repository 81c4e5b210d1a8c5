"""Carries a chain's tensors to its kernels and back."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.kernels.simd import LANES
from structeg.kernels.threads import spread
from structeg.structures.backends import Result, Scores
from structeg.structures.chain import cpu_batch, cpu_conditional, matmul
from structeg.structures.chain.base import ChainParts
from structeg.structures.chain.links import Links
from structeg.structures.checks import check_shape, readable
from structeg.structures.cpu_structure import CpuCall, CpuKernels
from structeg.structures.parts import present, refill
from structeg.structures.tensors import as_array

_NO_GOLD = np.empty((0, 0), np.int64)


class ChainInputs(NamedTuple):
    """All that a kernel needs of a `LinearChain`."""

    scores: ChainParts  # Shared ones lack the batch dimension.
    mask: Tensor | None
    dtype: torch.dtype


def numba_marginals(chain: ChainInputs, summed: bool, wanted: bool) -> Result:
    values, marginals = _numba(chain, summed, wanted, _NO_GOLD)
    return torch.from_numpy(values), marginals


def numba_loss(chain: ChainInputs, summed: bool, wanted: bool, labels: Tensor) -> Result | None:
    """Losses and their gradients, or None if a loss is not finite."""
    values, gradients = _numba(chain, summed, wanted, as_array(labels, torch.long))
    return (torch.from_numpy(values), gradients) if np.isfinite(values).all() else None


def triton_loss(chain: ChainInputs, summed: bool, wanted: bool, labels: Tensor) -> Result | None:
    """The same. Unless the checks are off, it waits for the device to learn whether the losses are finite."""
    from structeg.structures.chain import gpu

    return _tensor_loss(gpu.marginals, chain, summed, wanted, labels)


def matmul_loss(chain: ChainInputs, summed: bool, wanted: bool, labels: Tensor) -> Result | None:
    """The same. It is None too where `matmul.marginals` is."""
    return _tensor_loss(matmul.loss, chain, summed, wanted, labels)


def _tensor_loss(
    kernel: Callable[..., Result | None], chain: ChainInputs, summed: bool, wanted: bool, labels: Tensor
) -> Result | None:
    result = tensor_marginals(functools.partial(kernel, gold=labels.long()), chain, summed, wanted)
    return None if result is None or (readable(labels) and not math.isfinite(result[0].sum())) else result


LOSSES = {"numba": numba_loss, "matmul": matmul_loss, "triton": triton_loss}


def cpu_call(chain: ChainInputs) -> CpuCall:
    """For samples. Values, marginals and the best path have leaner ways of their own."""
    potentials, mask = _arrays(chain)
    width = potentials[0].shape[1]
    return CpuCall(CpuKernels(None, cpu_conditional.samples), (mask,), potentials, _seconds(potentials), width)


def numba_covariance(chain: ChainInputs, direction: Scores) -> Scores:
    potentials, mask = _arrays(chain)
    along, _ = _arrays(chain._replace(scores=refill(chain.scores, present(direction))))
    batch = len(mask)
    out = tuple([np.zeros((batch, *array.shape[1:]), array.dtype) for array in potentials])
    seconds = 2 * batch * _seconds(potentials)
    spread(cpu_conditional.covariances, batch, seconds, torch.get_num_threads(), potentials, mask, along, out)
    return [part for part in _tensors(chain, out) if part is not None]


def numba_argmax(chain: ChainInputs) -> Tensor:
    potentials, mask = _arrays(chain)
    batch, width, count = potentials[0].shape
    values = np.empty(batch)
    paths = np.empty((batch, width), np.int64)
    seconds = batch * width * (20 + count * count * 0.07) * 1e-9
    spread(cpu_batch.best_paths, batch, seconds, torch.get_num_threads(), potentials, mask, values, paths)
    return torch.from_numpy(paths)


@torch.no_grad()
def tensor_marginals(
    kernel: Callable[..., Result | None], chain: ChainInputs, summed: bool, wanted: bool
) -> Result | None:
    """From the `marginals` of `matmul.py` or `gpu.py`, which take all four scores and a mask."""
    if chain.scores.emissions.numel() == 0:
        return None
    parts, mask = _completed(chain)
    result = kernel(*parts, mask, chain.dtype, summed, wanted)
    if result is None:
        return None
    values, marginals = result
    return values, [None if part is None else found for part, found in zip(chain.scores, marginals)]


def links_of(chain: ChainInputs) -> Links:
    parts, mask = _completed(chain)
    emissions, transitions, start, end = (part.to(chain.dtype) for part in parts)
    return Links.of(emissions, transitions, start, end, mask)


def _completed(chain: ChainInputs) -> tuple[list[Tensor], Tensor]:
    """All four scores, detached, and a mask."""
    _check_shapes(chain)
    emissions = chain.scores.emissions
    mask = torch.ones_like(emissions[..., 0], dtype=torch.bool) if chain.mask is None else chain.mask
    return [emissions.new_zeros(emissions.shape[2]) if part is None else part.detach() for part in chain.scores], mask


def _check_shapes(chain: ChainInputs) -> None:
    emissions, transitions, start, end = chain.scores
    batch, width, count = emissions.shape
    steps = max(width - 1, 0)
    check_shape("transitions", transitions.shape, (count, count), (batch, count, count), (batch, steps, count, count))
    if start is not None:
        check_shape("start", start.shape, (count,), (batch, count))
    if end is not None:
        check_shape("end", end.shape, (count,), (batch, count))
    if chain.mask is not None:
        check_shape("mask", chain.mask.shape, (batch, width))


def _arrays(chain: ChainInputs) -> tuple[cpu_batch.Potentials, Array]:
    _check_shapes(chain)
    scores, mask, dtype = chain
    emissions = as_array(scores.emissions, dtype)
    batch, width, count = emissions.shape
    transitions = as_array(scores.transitions, dtype)
    if transitions.ndim < 4:
        transitions = transitions.reshape(-1, 1, count, count)
    start, end = [
        np.zeros((1, count), emissions.dtype) if part is None else as_array(part, dtype).reshape(-1, count)
        for part in scores[2:]
    ]
    kept = np.ones((batch, width), np.bool_) if mask is None else as_array(mask, torch.bool)
    return (emissions, transitions, start, end), kept


def _numba(chain: ChainInputs, summed: bool, wanted: bool, gold: Array) -> tuple[Array, list[Tensor | None]]:
    potentials, mask = _arrays(chain)
    batch = len(mask)
    values = np.empty(batch, potentials[0].dtype)
    out = tuple([np.zeros((batch if wanted else 0, *array.shape[1:]), values.dtype) for array in potentials])
    seconds = batch * _seconds(potentials)
    spread(cpu_batch.marginals, batch, seconds, torch.get_num_threads(), potentials, mask, summed, gold, values, out)
    return values, _tensors(chain, out)


def _seconds(potentials: cpu_batch.Potentials) -> float:
    """For one row's marginals."""
    _, width, count = potentials[0].shape
    exponentials = potentials[1].shape[1] * count * (count + LANES) * 3
    return (width * (80 + count * count * 0.25) + exponentials) * 1e-9


def _tensors(chain: ChainInputs, out: tuple[Array, ...]) -> list[Tensor | None]:
    emissions, transitions, start, end = out
    if chain.scores.transitions.dim() < 4:
        transitions = transitions[:, 0]
    marginals = zip(chain.scores, (emissions, transitions, start, end))
    return [None if part is None else torch.from_numpy(array) for part, array in marginals]
