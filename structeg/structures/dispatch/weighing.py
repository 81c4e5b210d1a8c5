"""The backward pass of a Triton loss, in one launch: each example's gradients times its upstream."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from structeg.devices import launch
from structeg.kernels.tiles import INFINITE, kernel
from structeg.structures.contract.deferred import run_ready_checks
from structeg.structures.dispatch.results import Scores

_SIDE = tl.constexpr(32)  # of a tile


@triton.jit
def _factors(
    losses: tl.tensor, upstream: tl.tensor, stride: tl.tensor, rows: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    loss = tl.load(losses + rows, inside, 0.0)
    factor = tl.where(loss == INFINITE, 0.0, tl.load(upstream + rows * stride, inside, 0.0))
    return tl.where(loss == loss, factor, loss)


@kernel
def _weigh(losses: tl.tensor, upstream: tl.tensor, stride: int, batch: int, fields: tl.tuple) -> None:
    """A field's gradient is `rows` × `size`, and each of its `sums` adds up equally many of the rows."""
    for number in tl.static_range(len(fields)):
        gradient, out, rows, sums, size = fields[number]
        if rows == sums:
            places = tl.program_id(0).to(tl.int64) * _SIDE * _SIDE + tl.arange(0, _SIDE * _SIDE)
            inside = places // size < rows
            factors = _factors(losses, upstream, stride, places // size, inside)
            tl.store(out + places, tl.load(gradient + places, inside) * factors, inside)
        elif tl.program_id(0) < sums * tl.cdiv(size, _SIDE):
            own = (tl.program_id(0) % sums).to(tl.int64)
            columns = tl.program_id(0) // sums * _SIDE + tl.arange(0, _SIDE)
            found = tl.zeros([_SIDE, _SIDE], gradient.dtype.element_ty)
            for first in range(0, rows // sums, _SIDE):
                steps = first + tl.arange(0, _SIDE)[:, None]
                row = own * (rows // sums) + steps
                terms = tl.load(gradient + row * size + columns, (steps < rows // sums) & (columns < size), 0.0)
                found += terms * _factors(losses, upstream, stride, row // (rows // batch), steps < rows // sums)
            tl.store(out + own * size + columns, tl.sum(found, 0), columns < size)


def weigh(
    losses: Tensor, gradients: Scores, upstream: Tensor, scores: Scores, needed: Sequence[bool]
) -> list[Tensor | None]:
    """A gradient is [B, ...]. Its first dimension may also be a multiple of B, if each example's comes in blocks."""
    run_ready_checks()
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
