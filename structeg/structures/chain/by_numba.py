"""The CPU kernels of chains. A short batch takes microseconds, so these are leaner than those of `OnCpu`."""

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.kernels.semirings import LOG, MAX
from structeg.kernels.simd import LANES
from structeg.kernels.threads import spread
from structeg.structures.backends.on_cpu import CpuCall, OnCpu
from structeg.structures.chain import cpu_batch
from structeg.structures.chain.structure import LinearChain, check_shapes
from structeg.structures.common.objectives import Objective
from structeg.structures.common.parts import as_array, present, refill
from structeg.structures.dispatch.results import Best, Marginals, Scores, needs_gradient
from structeg.structures.dispatch.table import register

_NO_GOLD = np.empty((0, 0), np.int64)


def value(chain: LinearChain) -> Tensor:
    return torch.from_numpy(_sums(chain, LOG, _NO_GOLD, 0)[0])


def marginals(chain: LinearChain) -> Marginals:
    values, parts = _sums(chain, LOG, _NO_GOLD, len(chain))
    return Marginals(torch.from_numpy(values), parts)


def loss(chain: LinearChain, labels: Tensor, objective: Objective, cost: Tensor | None) -> Marginals | None:
    semiring = LOG if objective.temperature else MAX
    rows = len(chain) if needs_gradient(chain._scores) else 0
    scored = chain._with_costs(labels, cost) if objective.has_cost else chain
    losses, gradients = _sums(scored, semiring, as_array(labels, torch.long), rows)
    return Marginals(torch.from_numpy(losses), gradients) if np.isfinite(losses).all() else None


def best(chain: LinearChain) -> Best:
    potentials, mask = _arrays(chain)
    batch, width, count = potentials[0].shape
    values = np.empty(batch, potentials[0].dtype)
    paths = np.empty((batch, width), np.int64)
    seconds = batch * width * (20 + count * count * 0.07) * 1e-9
    spread(cpu_batch.best_paths, batch, seconds, torch.get_num_threads(), potentials, mask, values, paths)
    return Best(torch.from_numpy(values), torch.from_numpy(paths))


def covariance(chain: LinearChain, direction: Scores) -> Scores:
    potentials, mask = _arrays(chain)
    along, _ = _arrays(chain.with_potentials(refill(chain._scores, present(direction))))
    batch = len(mask)
    out = tuple([np.zeros((batch, *array.shape[1:]), array.dtype) for array in potentials])
    seconds = 2 * batch * _seconds(potentials)
    spread(cpu_batch.covariances, batch, seconds, torch.get_num_threads(), potentials, mask, along, out)
    return present(_tensors(chain, out))


def _for_samples(chain: LinearChain) -> CpuCall:
    potentials, mask = _arrays(chain)
    return CpuCall(cpu_batch, (mask,), potentials, _seconds(potentials), mask.shape[1])


def _arrays(chain: LinearChain) -> tuple[cpu_batch.Potentials, Array]:
    check_shapes(chain)
    scores = chain._scores
    dtype = chain._dtype
    emissions = as_array(scores.emissions, dtype)
    batch, width, count = emissions.shape
    transitions = as_array(scores.transitions, dtype)
    if transitions.ndim < 4:
        transitions = transitions.reshape(-1, 1, count, count)
    start, end = [
        np.zeros((1, count), emissions.dtype) if part is None else as_array(part, dtype).reshape(-1, count)
        for part in scores[2:]
    ]
    kept = np.ones((batch, width), np.bool_) if chain._mask is None else as_array(chain._mask, torch.bool)
    return (emissions, transitions, start, end), kept


def _sums(chain: LinearChain, semiring: int, gold: Array, rows: int) -> tuple[Array, Scores]:
    """Return the values, and so many rows of their gradients."""
    potentials, mask = _arrays(chain)
    batch = len(mask)
    values = np.empty(batch, potentials[0].dtype)
    out = tuple([np.zeros((rows, *array.shape[1:]), values.dtype) for array in potentials])
    seconds = batch * _seconds(potentials)
    spread(cpu_batch.marginals, batch, seconds, torch.get_num_threads(), potentials, mask, semiring, gold, values, out)
    return values, _tensors(chain, out)


def _seconds(potentials: cpu_batch.Potentials) -> float:
    """Estimate the time that one row's marginals take."""
    _, width, count = potentials[0].shape
    exponentials = potentials[1].shape[1] * count * (count + LANES) * 3
    return (width * (80 + count * count * 0.25) + exponentials) * 1e-9


def _tensors(chain: LinearChain, out: tuple[Array, ...]) -> list[Tensor | None]:
    emissions, transitions, start, end = out
    if chain._scores.transitions.dim() < 4:
        transitions = transitions[:, 0]
    marginals = zip(chain._scores, (emissions, transitions, start, end))
    return [None if part is None else torch.from_numpy(array) for part, array in marginals]


register(LinearChain, "numba", value=value, marginals=marginals, best=best, loss=loss, covariance=covariance)
register(LinearChain, "numba", sample=OnCpu(_for_samples).sample)
