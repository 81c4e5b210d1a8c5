"""Chains of up to 64 labels: one program for each chain, or for each block of a long one.

A long chain is parallel in time. One launch reduces each block of positions to a K × K matrix, a row a program. In the
next, every block's program solves the short chain of those matrices, and then sweeps its own positions.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from structeg.devices import launch
from structeg.kernels.tiles import INFINITE, NEVER, Task, finite, kernel, log, nan_if, narrowed
from structeg.structures.chain.by_triton import sweeps
from structeg.structures.chain.by_triton.sweeps import Parts, Row
from structeg.structures.chain.structure import LinearChain
from structeg.structures.dispatch.on_gpu import Found
from structeg.structures.dispatch.programs import example

MOST_LABELS = 64
LONG = 512  # positions
_MOST_ROWS = 512  # B · K. Blocks do K times the arithmetic, which pays while much of the GPU would be idle.
_MOST_BLOCKS = 256


class _Batch(NamedTuple):
    scores: Any  # `Parts`
    strides: Any  # of their rows
    mask: Any
    labels: Any
    notes: Any


@triton.jit
def _offset(parts: Parts, rows: tl.tuple, strides: tl.tuple) -> Parts:
    return Parts(
        parts.emissions + rows[0] * strides[0],
        parts.transitions + rows[1] * strides[1],
        parts.start + rows[0] * strides[2],
        parts.end + rows[0] * strides[3],
    )


@triton.jit
def _row(batch: _Batch, T: tl.tensor, K: tl.tensor, TASK: tl.constexpr) -> Row:
    b = example()
    scores = batch.scores
    parts = Parts(
        scores.emissions,
        scores.transitions,
        scores.emissions if scores.start is None else scores.start,
        scores.emissions if scores.end is None else scores.end,
    )
    return Row(
        _offset(parts, (b, b), batch.strides),
        batch.labels if batch.mask is None else batch.mask + b * T,
        batch.labels + b * T,
        batch.notes + b * T * sweeps.NOTES * TASK.rows,
        K,
        tl.full([], batch.mask is not None, tl.int1),
        tl.full([], scores.start is not None, tl.int1),
        tl.full([], scores.end is not None, tl.int1),
    )


@triton.jit
def _matrix(matrices: tl.tensor, block: tl.tensor, TASK: tl.constexpr) -> tl.tensor:
    """Return the address of a block's matrix [lanes, lanes], which its gold score follows."""
    return matrices + (example() * tl.num_programs(1) + block) * (TASK.rows * TASK.rows + 2)


@kernel
def _reduce_blocks(batch: _Batch, matrices: tl.tensor, T: int, K: int, size: int, TASK: tl.constexpr) -> None:
    """Reduce each block to a matrix. Row i is its last α, if the label before it is i."""
    row = _row(batch, T, K, TASK)
    first = tl.program_id(1) * size
    i = tl.program_id(2)
    before = sweeps.label_before(row, first, TASK)
    alpha, _, shift, gold = sweeps.forward(
        row, first, tl.minimum(first + size, T), sweeps.one_hot(i, TASK), before, False, TASK
    )
    matrix = _matrix(matrices, tl.program_id(1), TASK)
    tl.store(matrix + i * TASK.rows + tl.arange(0, TASK.rows), alpha + shift)
    tl.store(matrix + TASK.rows * TASK.rows, nan_if(shift != shift, gold), i == 0)


@triton.jit
def _paths(matrices: tl.tensor, block: tl.tensor, alpha: tl.tensor, K: tl.tensor, TASK: tl.constexpr) -> tl.tensor:
    k = tl.arange(0, TASK.rows)
    cells = _matrix(matrices, block, TASK) + k[:, None] * TASK.rows + k[None, :]
    return alpha[:, None] + tl.load(cells, (k < K)[:, None], NEVER)


@triton.jit
def _over_blocks(matrices: tl.tensor, alphas: tl.tensor, K: tl.tensor, TASK: tl.constexpr) -> tl.tuple:
    """Return the last α in float64, and the gold score. `alphas` gets the α before each block."""
    alpha = sweeps.one_hot(0, TASK).to(tl.float64)
    gold = tl.zeros([], tl.float64)
    for block in range(tl.num_programs(1)):
        tl.store(alphas + block * TASK.rows, alpha)
        paths = _paths(matrices, block, alpha, K, TASK)
        alpha = tl.max(paths, 0)
        if TASK.summed:
            alpha += log(tl.sum(tl.exp(narrowed(paths - finite(alpha)[None, :], TASK)), 0))
        gold += tl.load(_matrix(matrices, block, TASK) + TASK.rows * TASK.rows)
    tl.debug_barrier()
    return alpha, gold


@triton.jit
def _before_block(
    matrices: tl.tensor, alphas: tl.tensor, block: tl.tensor, used: tl.tensor, K: tl.tensor, TASK: tl.constexpr
) -> tl.tensor:
    """Return the marginals before a block, from those at its end."""
    k = tl.arange(0, TASK.rows)
    paths = _paths(matrices, block, tl.load(alphas + block * TASK.rows), K, TASK)
    top = tl.max(paths, 0)[None, :]
    if TASK.summed:
        shares = tl.exp(narrowed(paths - finite(top), TASK))
        shares /= tl.maximum(tl.sum(shares, 0), 1.0)[None, :]
    else:
        shares = (k[:, None] == tl.min(tl.where(paths == top, k[:, None], K), 0)[None, :]).to(used.dtype)
    return tl.sum(shares * used[None, :], 1)


@kernel
def _chains(
    batch: _Batch,
    out: Parts,
    values: tl.tensor,
    matrices: tl.tensor,
    alphas: tl.tensor,
    T: int,
    K: int,
    size: int,
    TASK: tl.constexpr,
) -> None:
    """Solve one block of a chain. Without `matrices` there is one block."""
    BACKWARD: tl.constexpr = TASK.gradient or TASK.decode
    row = _row(batch, T, K, TASK)
    block = tl.program_id(1)
    program = example() * tl.num_programs(1) + block
    first = block * size
    stop = tl.minimum(first + size, T)
    if matrices is None:
        alpha, last, shift, gold = sweeps.forward(row, first, stop, sweeps.one_hot(0, TASK), first - 1, BACKWARD, TASK)
    else:
        alphas += program * tl.num_programs(1) * TASK.rows + tl.arange(0, TASK.rows)
        final, gold = _over_blocks(matrices, alphas, K, TASK)
        shift = nan_if(gold != gold, tl.max(final, 0))
        alpha = narrowed(final - finite(shift), TASK)
        last = sweeps.label_before(row, T, TASK)
    value, closing, used = sweeps.close(row, alpha, shift, last, TASK)
    if TASK.loss:
        value = tl.where(gold + closing == NEVER, INFINITE, value - gold - closing)
    tl.store(values + example(), value, stop == T)

    if BACKWARD:
        marginals = _offset(out, (example(), example() * (T - 1) if TASK.stepwise else program), (T * K, K * K, K, K))
        if TASK.gradient:  # noqa: SIM102 (one is decided in compiling)
            if stop == T:
                sweeps.write_end(row, marginals, used, last, TASK)
        if matrices is not None:
            for back in range(tl.num_programs(1) - 1 - block):
                used = _before_block(matrices, alphas, tl.num_programs(1) - 1 - back, used, K, TASK)
            entering = tl.load(alphas + block * TASK.rows)
            if not TASK.summed:  # Among equal paths, neighbouring blocks must take the same.
                entering = tl.where(_before_block(matrices, alphas, block, used, K, TASK) > 0, 0.0, NEVER)
            entering = narrowed(entering - finite(tl.max(entering, 0)), TASK)
            sweeps.forward(row, first, stop, entering, sweeps.label_before(row, first, TASK), True, TASK)
        sweeps.backward(row, marginals, first, stop, used, TASK)


def lanes_for(count: int) -> int:
    return max(1 << (count - 1).bit_length(), 8)


def warps_for(lanes: int, is_double: bool) -> int:
    """Choose the warps. One needs no barrier between reductions, and more share a tile too large for one."""
    return 8 if lanes > 32 else 4 if lanes == 32 and is_double else 1


def is_long(chain: LinearChain) -> bool:
    batch, width, count = chain._like.shape
    return width >= LONG and batch * count <= _MOST_ROWS and count <= MOST_LABELS // 2


def solve(chain: LinearChain, scores: Parts, strides: tuple[int, ...], task: Task, labels: Tensor | None) -> Found:
    like = chain._like
    batch, width, count = like.shape
    lanes = lanes_for(count)
    task = task._replace(rows=lanes)
    size = max(math.isqrt(width), triton.cdiv(width, _MOST_BLOCKS)) if is_long(chain) else width
    blocks = triton.cdiv(width, size)

    def empty(*shape: int, dtype: torch.dtype = chain._dtype) -> Tensor:
        return like.new_empty(shape, dtype=dtype)

    values = empty(batch)
    if labels is None:
        labels = empty(batch, width if task.decode else 1, dtype=torch.long)
    notes = empty(batch, width, sweeps.NOTES.value, lanes) if task.gradient or task.decode else values
    mask = None if chain._mask is None else chain._mask.contiguous()
    given = _Batch(scores, strides, mask, labels, notes)
    out = Parts(values, values, values, values)
    if task.gradient:
        moves = empty(batch, width - 1, count, count) if task.stepwise else empty(batch * blocks, count, count)
        out = Parts(empty(*like.shape), moves, empty(batch, count), empty(batch, count))
    warps = warps_for(lanes, task.double)
    matrices = alphas = None
    if blocks > 1:
        matrices = empty(batch, blocks, lanes * lanes + 2, dtype=torch.float64)
        alphas = empty(batch, blocks, blocks, lanes, dtype=torch.float64)
        launch(_reduce_blocks, (batch, blocks, count), warps, like, given, matrices, width, count, size, TASK=task)
        warps = warps_for(lanes, True)
    launch(_chains, (batch, blocks), warps, like, given, out, values, matrices, alphas, width, count, size, TASK=task)
    if blocks > 1 and task.gradient and not (task.stepwise or task.loss):  # A loss's backward pass adds them up.
        out = out._replace(transitions=out.transitions.view(batch, blocks, count, count).sum(1))
    return Found(values, out, labels)
