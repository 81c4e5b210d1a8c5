"""Makes any structure's operations from its Triton kernel, and launches those that `programs.py` describes.

The backward pass of a loss is one more launch, which multiplies each example's gradients by its upstream.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from structeg.arrays import Array
from structeg.devices import LaunchError, launch, warn_of_failure
from structeg.errors import InputError
from structeg.kernels.tiles import INFINITE, Pointer, Scalar, Task, Tile, kernel
from structeg.structures.backends.programs import FLAGS, Call
from structeg.structures.backends.self_check import Example, SelfCheck
from structeg.structures.common.checks import IGNORED, check_shape, readable
from structeg.structures.common.deferred import check_later, is_capturing, run_ready_checks
from structeg.structures.common.objectives import Objective
from structeg.structures.common.parts import present, refill
from structeg.structures.contract.base import Kind, Structure
from structeg.structures.dispatch import table
from structeg.structures.dispatch.results import Best, Losses, Marginals, Scores, needs_gradient

_WARPS = 8
MOST_PLACES = 2**31 - 2**16  # Within an example, offsets are int32.
_SIDE = tl.constexpr(32)  # of a tile
_FAILED: set[torch.device] = set()


class Found(NamedTuple):
    values: Tensor
    parts: Scores  # the marginals, if the task has a gradient
    labels: Tensor | None  # the best ones, if it decodes


# From a structure, a task and gold labels. It may decline.
Solve = Callable[[Kind, Task, Tensor | None], Found | None]


def register(
    kind: type[Kind],
    solve: Solve[Kind],
    example: Example[Kind],
    variant: Callable[[Kind], Hashable] = lambda _: None,
    suits: Callable[[Kind], bool] | None = None,
) -> None:
    """Enter a Triton kernel. `example` makes the case for the self-check, which repeats for each `variant`."""
    checked = SelfCheck(kind, example, variant)
    operations: dict[str, Callable[..., object]] = {
        "value": _value,
        "marginals": _marginals,
        "best": _best,
        "loss": _loss,
    }
    table.register(kind, "triton", suits, **{name: checked(name, partial(f, solve)) for name, f in operations.items()})


def _solved(solve: Solve, structure: Structure, task: Task, labels: Tensor | None = None) -> Found | None:
    if not structure._like.numel():
        return None
    return solve(structure, task._replace(double=structure._dtype == torch.float64), labels)


def _value(solve: Solve, structure: Structure) -> Tensor | None:
    found = _solved(solve, structure, Task())
    return None if found is None else found.values


def _marginals(solve: Solve, structure: Structure) -> Marginals | None:
    found = _solved(solve, structure, Task(gradient=True))
    return None if found is None else Marginals(found.values, found.parts)


def _best(solve: Solve, structure: Structure) -> Best | None:
    found = _solved(solve, structure, Task(summed=False, decode=True))
    return None if found is None or found.labels is None else Best(found.values, found.labels)


def _loss(
    solve: Solve, structure: Structure, labels: Tensor, objective: Objective, cost: Tensor | None
) -> Losses | None:
    """Return the losses. Wrong labels get +inf and no gradient, so no weight is harmed before their error comes."""
    task = Task(bool(objective.temperature), needs_gradient(structure._scores), loss=True, cost=objective.has_cost)
    detached = scored = structure._detached()
    if cost is not None:
        scored = detached._with_costs(labels, cost)
        task = task._replace(cost=False)
    if (found := _solved(solve, scored, task, labels.long().contiguous())) is None:
        return None

    def check(losses: Array) -> None:
        if len(rows := np.flatnonzero(losses == math.inf)):
            general = detached.with_potentials(detached._scores)
            general._backend = "reference"
            if general._loss(labels, objective.name, cost)[rows[0]] != math.inf:  # The inputs have changed since.
                raise InputError(f"the gold labels of row {rows[0]} form no structure, or a forbidden one")

    if readable(labels):
        check_later(check, found.values)
    return Losses(found.values, found.parts, partial(_weigh_losses, found.values.detach()))


def rows_of(structure: Structure, name: str, scores: Tensor, shape: Sequence[int]) -> tuple[Tensor, int]:
    """Return scores [B, *shape] with contiguous rows, and their stride, which is 0 where the batch shares them."""
    check_shape(name, scores.shape, (len(structure), *shape), tuple(shape))
    if scores.dim() > len(shape) and scores.stride(0) == 0:
        scores = scores[0]
    if scores.dim() == len(shape):
        return scores.detach().contiguous(), 0
    scores = scores.detach() if scores[0].is_contiguous() else scores.detach().contiguous()
    return scores, scores.stride(0)


def contiguous_rows(structure: Structure, name: str, tensor: Tensor, shape: Sequence[int] = ()) -> Tensor:
    """Check that a tensor is [B, *shape], and return it detached and contiguous."""
    check_shape(name, tensor.shape, (len(structure), *shape))
    return tensor.detach().contiguous()


def label_tile(count: int, task: Task) -> dict[str, int]:
    """Choose the tile for sums over so many labels, with as many places as fill it."""
    labels = min(1 << (count - 1).bit_length(), task.rows)
    return {"LABELS": labels, "PLACES": min(task.rows * task.columns // labels, 512)}


def run_programs(
    kernel: triton.JITFunction,
    structure: Structure,
    task: Task,
    labels: Tensor | None,
    size: int,
    *arguments: object,
    **constants: int,
) -> Found | None:
    """Launch `kernel(call, out, size, *arguments, TASK)`, whose programs each take a workspace of `size` numbers."""
    like = structure._like
    batch = len(structure)
    shapes = [part.shape for part in present(structure.potentials)]
    if max(size, *[math.prod(shape[1:]) for shape in shapes]) > MOST_PLACES:
        return None
    programs = 2 if task.loss else 1  # for each example
    sizes = [4 * batch if task.loss else 0] + [math.prod(shape) if task.gradient else 0 for shape in shapes]
    padded = [-(-count // 4) * 4 for count in sizes]  # Triton compiles again for a pointer that is not aligned.
    zeros = like.new_zeros(sum(padded), dtype=structure._dtype) if any(sizes) else None
    values = like.new_empty(batch, dtype=structure._dtype)
    totals, *out = [values] * len(sizes) if zeros is None else zeros.split(padded)
    if task.decode:
        labels = like.new_full(structure._label_shape, IGNORED, dtype=torch.long)
    workspaces = like.new_empty(batch, programs, size + FLAGS.value, dtype=torch.float64)
    call = Call(
        like.new_empty(1, dtype=torch.long) if labels is None else labels,
        values,
        totals.view(torch.float64) if task.loss else None,
        workspaces,
    )
    pointers = tuple(out) if task.gradient else (values,) * len(out)
    launch(kernel, (batch, programs), _WARPS, values, call, pointers, size, *arguments, TASK=task, **constants)
    if not task.gradient:
        return Found(values, [], labels)
    parts = [flat[:count].view(shape) for flat, count, shape in zip(out, sizes[1:], shapes)]
    return Found(values, refill(structure._scores, parts), labels)


@triton.jit
def _factors(losses: Pointer, upstream: Pointer, stride: Scalar, rows: Tile, inside: Tile) -> Tile:
    loss = tl.load(losses + rows, inside, 0.0)
    factor = tl.where(loss == INFINITE, 0.0, tl.load(upstream + rows * stride, inside, 0.0))
    return tl.where(loss == loss, factor, loss)


@kernel
def _weigh(losses: Pointer, upstream: Pointer, stride: int, batch: int, fields: tl.tuple) -> None:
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


def _weigh_losses(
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
