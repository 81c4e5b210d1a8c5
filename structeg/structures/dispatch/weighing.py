"""The backward pass of a Triton loss, in one launch: each example's gradients times its upstream."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from structeg.devices import LaunchError, launch, warn_of_failure
from structeg.kernels.tiles import INFINITE, kernel
from structeg.structures.contract.deferred import is_capturing, run_ready_checks
from structeg.structures.dispatch.results import Scores

_SIDE = tl.constexpr(32)  # of a tile
_FAILED: set[torch.device] = set()


@triton.jit
def _factors(
    losses: tl.tensor, upstream: tl.tensor, stride: tl.tensor, rows: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    loss = tl.load(losses + rows, inside, 0.0)
    factor = tl.where(loss == INFINITE, 0.0, tl.load(upstream + rows * stride, inside, 0.0))
    return tl.where(loss == loss, factor, loss)


@kernel
def _weigh(losses: tl.tensor, upstream: tl.tensor, stride: int, batch: int, fields: tl.tuple) -> None:
    """Weigh the gradients. A field's is `rows` × `size`, and each of its `sums` adds equally many rows."""
    for number in tl.static_range(len(fields)):
        gradient, out, rows, sums, size = fields[number]
        if rows == sums:
            places = tl.program_id(0).to(tl.int64) * _SIDE * _SIDE + tl.arange(0, _SIDE * _SIDE)
            inside = places // size < rows
            factors = _factors(losses, upstream, stride, places // size, inside)
            tl.store(out + places, tl.load(gradient + places, inside) * factors, inside)
        elif tl.program_id(0) < sums * tl.cdiv(size, _SIDE):
            target = (tl.program_id(0) % sums).to(tl.int64)
            columns = tl.program_id(0) // sums * _SIDE + tl.arange(0, _SIDE)
            found = tl.zeros([_SIDE, _SIDE], gradient.dtype.element_ty)
            for first in range(0, rows // sums, _SIDE):
                steps = first + tl.arange(0, _SIDE)[:, None]
                row = target * (rows // sums) + steps
                terms = tl.load(gradient + row * size + columns, (steps < rows // sums) & (columns < size), 0.0)
                found += terms * _factors(losses, upstream, stride, row // (rows // batch), steps < rows // sums)
            tl.store(out + target * size + columns, tl.sum(found, 0), columns < size)


def weigh(
    losses: Tensor, gradients: Scores, upstream: Tensor, scores: Scores, needed: Sequence[bool]
) -> list[Tensor | None]:
    """Weigh each gradient [B, ...]. Its first dimension is a multiple of B if an example's comes in blocks."""
    if not is_capturing(losses):  # Asking an event would end the capture.
        run_ready_checks()
    if losses.device not in _FAILED:
        try:
            return _in_one_launch(losses, gradients, upstream, scores, needed)
        except LaunchError as error:
            _FAILED.add(losses.device)
            warn_of_failure("the Triton kernel of the backward pass", losses.device, error)
    factors = upstream.where(losses != math.inf, 0.0).where(losses == losses, losses)
    return [
        _weighed(gradient, factors, part) if gradient is not None and part is not None and is_needed else None
        for gradient, part, is_needed in zip(gradients, scores, needed)
    ]


def _weighed(gradient: Tensor, factors: Tensor, part: Tensor) -> Tensor:
    """Do in plain PyTorch what the kernel does for one part."""
    if not part.numel():
        return torch.zeros_like(part)
    sums = 1 if gradient.dim() > part.dim() else len(factors)
    terms = gradient.reshape(len(factors), -1) * factors[:, None]
    return terms.view(sums, -1, part.numel() // sums).sum(1).view(part.shape).to(part.dtype)


def _in_one_launch(
    losses: Tensor, gradients: Scores, upstream: Tensor, scores: Scores, needed: Sequence[bool]
) -> list[Tensor | None]:
    results: list[Tensor | None] = []
    fields = []
    programs = 0
    for gradient, part, is_needed in zip(gradients, scores, needed):
        if gradient is None or part is None or not is_needed:
            results.append(None)
            continue
        results.append(out := torch.empty_like(part, memory_format=torch.contiguous_format))
        if out.numel():
            sums = 1 if gradient.dim() > part.dim() else len(losses)
            size = out.numel() // sums
            rows = gradient.numel() // size
            fields.append((gradient, out, rows, sums, size))
            tiles = triton.cdiv(out.numel(), _SIDE.value**2) if rows == sums else sums * triton.cdiv(size, _SIDE.value)
            programs = max(programs, tiles)
    if fields:
        launch(_weigh, (programs,), 4, losses, losses, upstream, upstream.stride(0), len(losses), tuple(fields))
    return results
