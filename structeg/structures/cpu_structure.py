"""Carries any structure's tensors to its CPU kernels and back.

A kernel works on the rows from `begin` to `end`. `layout` is the structure's own tuple of lengths and settings, and
`scores` has an array for each field of the potentials, with one row where the batch shares it. A row whose scores hold
NaN or +inf gets the value NaN, and no other output.

    marginals(begin, end, layout, scores, values, out)
        Log-partitions into `values` and, unless it has no rows, marginals into the zeroed `out`.
    walks(begin, end, layout, scores, summed, uniforms, values, labels)
        Walks back through the chart, writing labels [B,S,...] over −100. If `summed`, each of the S walks is a sample,
        which `uniforms` [B,S,draws] decide. If not, the walk is the best one, and `values` gets its score.
    covariances(begin, end, layout, scores, direction, values, out)
        The parts' covariance times `direction`, into the zeroed `out`.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.devices import widest
from structeg.kernels.threads import spread
from structeg.structures.backends import Result, Scores
from structeg.structures.base import Structure
from structeg.structures.checks import IGNORED, check_lengths, check_shape
from structeg.structures.inference import Kernel
from structeg.structures.parts import Parts, blank_rows, map_parts
from structeg.structures.tensors import as_array


class CpuKernels(NamedTuple):
    marginals: Callable[..., None] | None
    walks: Callable[..., None]
    covariances: Callable[..., None] | None = None


class CpuCall(NamedTuple):
    kernels: CpuKernels
    layout: tuple[object, ...]
    scores: tuple[Array, ...]
    seconds: float  # about, for the marginals of one row
    draws: int  # the uniform numbers that one sample takes


class CpuStructure(Structure[Parts]):
    """A structure with CPU kernels. The backend `host` runs them for tensors on any device, by copying."""

    @abstractmethod
    def _cpu_call(self) -> CpuCall:
        """It checks all that the kernels will use as an index."""

    def _by_numba(self, summed: bool, wanted: bool) -> Result:
        if not summed:
            best, labels = self._walk()
            if not wanted:
                return best, [best] * len(self._scores)
            return best, map_parts(lambda part: blank_rows(part, best.isnan(), math.nan), self._indicator(labels[0]))
        call = self._cpu_call()
        assert call.kernels.marginals is not None
        values, out = self._run(call, call.kernels.marginals, len(self) if wanted else 0)
        return values, [None if part is None else found for part, found in zip(self._scores, out)]

    _kernels: ClassVar[Mapping[str, Kernel]] = {"numba": _by_numba}

    def _best(self) -> Tensor:
        return self._walk()[1][0] if self._uses_cpu_kernels() else super()._best()

    def _draw(self, count: int, generator: torch.Generator | None) -> Tensor:
        return self._walk(count, generator)[1] if self._uses_cpu_kernels() else super()._draw(count, generator)

    def _covariance(self, direction: Scores) -> Scores | None:
        if not self._uses_cpu_kernels() or (call := self._cpu_call()).kernels.covariances is None:
            return None
        arrays = tuple([as_array(part, self._dtype) for part in direction if part is not None])
        return self._run(call, call.kernels.covariances, len(self), arrays)[1]

    def _walk(self, samples: int = 0, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Log-partitions and so many samples [S,B,...]; or with none, the best scores and their labels [1,B,...]."""
        call = self._cpu_call()
        batch, *shape = self._label_shape
        device = self._like.device
        if samples:
            drawn = torch.rand(batch, samples, call.draws, generator=generator, dtype=widest(device), device=device)
            uniforms = as_array(drawn, torch.float64)
        else:
            uniforms = np.zeros((batch, 1, call.draws))
        values = np.zeros(batch, call.scores[0].dtype)
        labels = np.full((*uniforms.shape[:2], *shape), IGNORED)
        arguments = call.layout, call.scores, samples > 0, uniforms, values, labels
        spread(call.kernels.walks, batch, batch * call.seconds / 3, torch.get_num_threads(), *arguments)
        return self._tensor(values), self._tensor(np.ascontiguousarray(labels.swapaxes(0, 1)))

    def _uses_cpu_kernels(self) -> bool:
        on_cpu = [name for name in ("numba", "host") if name in self._kernels]
        return not torch.compiler.is_compiling() and self._chosen(on_cpu) in on_cpu

    def _run(self, call: CpuCall, kernel: Callable[..., None], rows: int, *more: object) -> tuple[Tensor, list[Tensor]]:
        batch = len(self)
        values = np.zeros(batch, call.scores[0].dtype)
        out = tuple([np.zeros((rows, *array.shape[1:]), values.dtype) for array in call.scores])
        spread(
            kernel, batch, batch * call.seconds, torch.get_num_threads(), call.layout, call.scores, *more, values, out
        )
        if rows and (spoiled := np.isnan(values)).any():
            for array in out:
                array[spoiled] = math.nan
        return self._tensor(values), list(map(self._tensor, out))

    def _tensor(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._like.is_cpu else tensor.to(self._like.device, non_blocking=True)

    def _array(self, name: str, scores: Tensor, shape: Sequence[int]) -> Array:
        """[B, *shape], or [1, *shape] where the batch shares the scores."""
        check_shape(name, scores.shape, (len(self), *shape), tuple(shape))
        if scores.dim() == len(shape):
            scores = scores[None]
        return as_array(scores[:1] if scores.stride(0) == 0 else scores, self._dtype)

    def _lengths_array(self, lengths: Tensor, width: int) -> Array:
        check_shape("lengths", lengths.shape, (len(self),))
        array = as_array(lengths, torch.long)
        check_lengths(array, width)
        return array
