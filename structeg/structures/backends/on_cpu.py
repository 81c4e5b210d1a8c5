"""Carries any structure's tensors to its CPU kernels and back.

A kernel works on the rows from `begin` to `end`. `layout` is the structure's own tuple of lengths and settings, and
`scores` has an array for each field of the potentials, with one row where the batch shares it. A row whose scores hold
NaN or +inf gets the value NaN, and no other output.

    marginals(begin, end, layout, scores, values, out)
        Log-partitions into `values` and, unless it has no rows, marginals into the zeroed `out`.
    walks(begin, end, layout, scores, semiring, uniforms, values, labels)
        Walks back through the chart, writing labels [B,S,...] over −100. In `LOG`, each of the S walks is a sample,
        which `uniforms` [B,S,draws] decide. In `MAX` the walk is the best one, and `values` gets its score.
    covariances(begin, end, layout, scores, direction, values, out)
        The parts' covariance times `direction`, into the zeroed `out`.
"""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.devices import widest
from structeg.kernels.semirings import LOG, MAX
from structeg.kernels.threads import spread
from structeg.structures.common.checks import IGNORED, check_lengths, check_shape
from structeg.structures.common.parts import as_array, present
from structeg.structures.contract.base import Kind, Structure
from structeg.structures.dispatch.results import Best, Marginals, Scores
from structeg.structures.dispatch.table import register


class CpuCall(NamedTuple):
    kernels: ModuleType
    layout: tuple[object, ...]
    scores: tuple[Array, ...]
    seconds: float  # about, for the marginals of one row
    draws: int  # the uniform numbers that one sample takes


class OnCpu(Generic[Kind]):
    """This makes a structure's operations from `prepare`, which builds its `CpuCall` and checks every index."""

    def __init__(self, prepare: Callable[[Kind], CpuCall]) -> None:
        self.prepare = prepare

    def register(self, kind: type[Kind], *backends: str) -> None:
        """Enter the operations. The backend `host` runs the same kernels for tensors on any device, by copying."""
        operations = {name: getattr(self, name) for name in ("value", "marginals", "best", "sample", "covariance")}
        for backend in backends:
            register(kind, backend, **operations)

    def value(self, structure: Kind) -> Tensor:
        call = self.prepare(structure)
        return run_rows(structure, call, call.kernels.marginals, 0).values

    def marginals(self, structure: Kind) -> Marginals:
        call = self.prepare(structure)
        return run_rows(structure, call, call.kernels.marginals, len(structure))

    def best(self, structure: Kind) -> Best:
        call = self.prepare(structure)
        scores, labels = _walk(structure, call, MAX, np.zeros((len(structure), 1, call.draws)))
        return Best(_tensor(structure, scores), _tensor(structure, labels[:, 0]))

    def sample(self, structure: Kind, count: int, generator: torch.Generator | None) -> Tensor:
        return self.values_and_samples(structure, count, generator)[1]

    def values_and_samples(
        self, structure: Kind, count: int, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        call = self.prepare(structure)
        device = structure._like.device
        drawn = torch.rand(len(structure), count, call.draws, generator=generator, dtype=widest(device), device=device)
        values, labels = _walk(structure, call, LOG, as_array(drawn, torch.float64))
        return _tensor(structure, values), _tensor(structure, np.ascontiguousarray(labels.swapaxes(0, 1)))

    def covariance(self, structure: Kind, direction: Scores) -> Scores | None:
        call = self.prepare(structure)
        if not hasattr(call.kernels, "covariances"):
            return None
        arrays = tuple([as_array(part, structure._dtype) for part in present(direction)])
        return run_rows(structure, call, call.kernels.covariances, len(structure), arrays).parts


def scores_array(structure: Structure, name: str, scores: Tensor, shape: Sequence[int]) -> Array:
    """Return the scores as an array [B, *shape], or [1, *shape] where the batch shares them."""
    check_shape(name, scores.shape, (len(structure), *shape), tuple(shape))
    if scores.dim() == len(shape):
        scores = scores[None]
    return as_array(scores[:1] if scores.stride(0) == 0 else scores, structure._dtype)


def lengths_array(structure: Structure, lengths: Tensor, width: int) -> Array:
    check_shape("lengths", lengths.shape, (len(structure),))
    array = as_array(lengths, torch.long)
    check_lengths(array, width)
    return array


def run_rows(structure: Structure, call: CpuCall, kernel: Callable[..., None], rows: int, *more: object) -> Marginals:
    """Run a kernel over the batch, with so many `rows` in its `out`."""
    batch = len(structure)
    values = np.zeros(batch, call.scores[0].dtype)
    out = tuple([np.zeros((rows, *array.shape[1:]), values.dtype) for array in call.scores])
    spread(kernel, batch, batch * call.seconds, torch.get_num_threads(), call.layout, call.scores, *more, values, out)
    if rows and (spoiled := np.isnan(values)).any():
        for array in out:
            array[spoiled] = math.nan
    return Marginals(_tensor(structure, values), [_tensor(structure, array) for array in out])


def _walk(structure: Structure, call: CpuCall, semiring: int, uniforms: Array) -> tuple[Array, Array]:
    """Return the values, and the labels [B,S,...]."""
    batch, *shape = structure._label_shape
    values = np.zeros(batch, call.scores[0].dtype)
    labels = np.full((*uniforms.shape[:2], *shape), IGNORED)
    arguments = call.layout, call.scores, semiring, uniforms, values, labels
    spread(call.kernels.walks, batch, batch * call.seconds / 3, torch.get_num_threads(), *arguments)
    return values, labels


def _tensor(structure: Structure, array: Array) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if structure._like.is_cpu else tensor.to(structure._like.device, non_blocking=True)
