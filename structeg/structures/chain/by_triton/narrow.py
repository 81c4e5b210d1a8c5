"""Chains of up to 64 labels: one program for each chain, or for each block of a long one.

    α_t(j) = emissions_t(j) ⊗ ⊕_i α_{t−1}(i) ⊗ transitions_t(i, j)

α and the transitions stay in registers, so a position needs no barrier. α is kept less its maximum, so that float32 is
enough. The backward sweep hands each label's marginal to its predecessors. Both sweeps take any stretch of positions.
`TASK.rows` is the number of lanes, a power of two from K on.

A long chain is parallel in time. One launch reduces each block of positions to a K × K matrix, a row a program. In the
next, every block's program solves the short chain of those matrices, and then sweeps its own positions.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from structeg.devices import launch
from structeg.kernels.tiles import (
    IGNORED,
    INFINITE,
    NEVER,
    Pointer,
    Scalar,
    Task,
    Tile,
    finite,
    flag,
    kernel,
    load_scores,
    log,
    nan_if,
    narrowed,
)
from structeg.structures.backends.on_gpu import Found
from structeg.structures.backends.programs import example
from structeg.structures.chain.structure import LinearChain

NOTES = tl.constexpr(4)  # vectors that the forward sweep keeps for each position
MOST_LABELS = 64
LONG = 512  # positions
_MOST_ROWS = 512  # B · K. Blocks do K times the arithmetic, which pays while much of the GPU would be idle.
_MOST_BLOCKS = 256


class Parts(NamedTuple):
    emissions: Pointer
    transitions: Pointer
    start: Pointer | None
    end: Pointer | None


class Row(NamedTuple):
    """A row is one chain. What it lacks may point anywhere."""

    scores: Parts
    mask: Pointer
    labels: Pointer
    notes: Pointer  # [T, NOTES, lanes]
    K: Scalar
    has_mask: Scalar
    has_start: Scalar
    has_end: Scalar


@triton.jit
def _ends(pointer: Pointer, exists: Scalar, K: Scalar, TASK: tl.constexpr) -> Tile:
    k = tl.arange(0, TASK.rows)
    return tl.where(k < K, narrowed(tl.load(pointer + k, (k < K) & flag(exists), 0.0), TASK), NEVER)


@triton.jit
def _square(K: Scalar, TASK: tl.constexpr) -> tl.tuple:
    k = tl.arange(0, TASK.rows)
    return k[:, None] * K + k[None, :], (k < K)[:, None] & (k < K)[None, :]


@triton.jit
def _is_kept(row: Row, t: Scalar) -> Scalar:
    return flag(tl.load(row.mask + t, row.has_mask, 1) != 0)


@triton.jit
def _label(row: Row, t: Scalar, TASK: tl.constexpr) -> Scalar:
    """Return the gold label, or K for one that is out of range. Without gold labels it is 0."""
    label = tl.zeros([], tl.int32)
    if TASK.loss:
        given = tl.load(row.labels + t)
        label = tl.where((given >= 0) & (given < row.K), given, row.K).to(tl.int32)
    return label


@triton.jit
def label_before(row: Row, stop: Scalar, TASK: tl.constexpr) -> Scalar:
    """Return the label of the last position before `stop` that is kept, or −1."""
    last = tl.where(row.has_mask, -1, stop - 1)
    while (stop > 0) & (last < 0):
        t = stop - 1 - tl.arange(0, 256)
        last = tl.max(tl.where(tl.load(row.mask + t, t >= 0, 0) != 0, t, -1), 0)
        stop -= 256
    return tl.where(last >= 0, _label(row, tl.maximum(last, 0), TASK), -1)


@triton.jit
def forward(
    row: Row,
    first: Scalar,
    stop: Scalar,
    alpha: Tile,
    before: Scalar,
    NOTED: tl.constexpr,
    TASK: tl.constexpr,
) -> tl.tuple:
    """Carry α and the label `before` the stretch to its end.

    It also returns what was taken out of α, which is NaN if a score is NaN or +inf, and the gold score.
    """
    k = tl.arange(0, TASK.rows)
    K = row.K
    cells, square = _square(K, TASK)
    opening = _ends(row.scores.start, row.has_start, K, TASK)
    moves = load_scores(row.scores.transitions + cells, square & (not TASK.stepwise), TASK)
    has_unsound_moves = tl.max(tl.where(moves < INFINITE, 0, 1), 0) > 0
    unsound = k < 0
    shift = tl.zeros([], tl.float64)
    gold = tl.full([TASK.rows], 0, tl.float64)
    for t in tl.range(first, stop, num_stages=1 if TASK.double else 3):
        kept = _is_kept(row, t)
        label = _label(row, t, TASK)
        node = load_scores(row.scores.emissions + t * K + k, k < K, TASK)
        transitions = row.scores.transitions
        if TASK.stepwise:
            transitions += (t - 1) * K * K
            moves = load_scores(transitions + cells, square & flag(t > 0), TASK)
            has_unsound_moves = tl.max(tl.where(moves < INFINITE, 0, 1), 0) > 0
        unsound |= kept & (~(node < INFINITE) | tl.where(before < 0, ~(opening < INFINITE), has_unsound_moves))
        if TASK.loss:
            is_known = (before >= 0) & (before < K) & (label < K)
            entering = tl.where(before < 0, opening, load_scores(transitions + before * K + label, is_known, TASK))
            gold += tl.where(kept & (k == label % K), node.to(tl.float64) + tl.where(label < K, entering, NEVER), 0.0)
        if TASK.cost:
            node += tl.where(k == label, 0.0, 1.0)

        paths = alpha[:, None] + moves
        top = tl.max(paths, 0)
        if TASK.summed:
            mass = tl.sum(tl.exp(paths - finite(top)[None, :]), 0)
            entry = top + log(mass)
        else:
            mass = tl.min(tl.where(paths == top[None, :], k[:, None], K), 0).to(alpha.dtype)  # the best predecessor
            entry = top
        if NOTED:
            notes = row.notes + t * NOTES * TASK.rows + k
            tl.store(notes, before.to(alpha.dtype))
            tl.store(notes + TASK.rows, mass)
            if TASK.summed:
                tl.store(notes + 2 * TASK.rows, alpha)
                tl.store(notes + 3 * TASK.rows, finite(top))
        entry = tl.where(before < 0, opening, entry) + node
        peak = tl.max(entry, 0)
        alpha = tl.where(kept, entry - finite(peak), alpha)
        shift += tl.where(kept, peak, 0.0)
        before = tl.where(kept, label, before)
    return alpha, before, nan_if(tl.max(unsound.to(tl.int32), 0) > 0, shift), tl.sum(gold, 0)


@triton.jit
def close(row: Row, alpha: Tile, shift: Scalar, last: Scalar, TASK: tl.constexpr) -> tl.tuple:
    """Return the value, the gold end score and the last position's marginals, from the last α and label."""
    k = tl.arange(0, TASK.rows)
    closing = tl.where(last < 0, 0.0, _ends(row.scores.end, row.has_end, row.K, TASK))
    final = alpha + closing
    top = tl.max(final, 0)
    if TASK.summed:
        used = tl.exp(final - finite(top))
    else:
        used = (k == tl.min(tl.where(final == top, k, TASK.rows), 0)).to(final.dtype)
    mass = tl.sum(used, 0)
    value = shift + top + log(mass)
    value = nan_if(tl.max(tl.where(closing < INFINITE, 0, 1), 0) > 0, value)
    used = tl.where(value > NEVER, used / tl.maximum(mass, 1.0), nan_if(value != value, 0.0))
    return value, tl.sum(tl.where(k == last, closing, 0.0), 0), used


@triton.jit
def write_end(row: Row, out: Parts, used: Tile, last: Scalar, TASK: tl.constexpr) -> None:
    k = tl.arange(0, TASK.rows)
    if TASK.loss:
        used -= tl.where(k == last, 1.0, 0.0)
    tl.store(out.end + k, tl.where(last < 0, 0.0, used), k < row.K)
    tl.store(out.start + k, 0.0, (k < row.K) & flag(last < 0))


@triton.jit
def backward(row: Row, out: Parts, first: Scalar, stop: Scalar, used: Tile, TASK: tl.constexpr) -> None:
    """Write a stretch's marginals or its best labels, from the marginals at its end."""
    k = tl.arange(0, TASK.rows)
    K = row.K
    cells, square = _square(K, TASK)
    moves = load_scores(row.scores.transitions + cells, square & (not TASK.stepwise), TASK)
    pairs = tl.full([TASK.rows, TASK.rows], 0, used.dtype)
    tl.debug_barrier()
    for back in tl.range(stop - first, num_stages=1 if TASK.double else 3):
        t = stop - 1 - back
        kept = _is_kept(row, t)
        notes = row.notes + t * NOTES * TASK.rows
        before = tl.load(notes).to(tl.int32)
        mass = tl.load(notes + TASK.rows + k)
        is_linked = kept & (before >= 0)
        if TASK.summed:
            if TASK.stepwise:
                moves = load_scores(row.scores.transitions + (t - 1) * K * K + cells, square & flag(t > 0), TASK)
            paths = tl.load(notes + 2 * TASK.rows + k)[:, None] + moves
            pair = tl.exp(paths - tl.load(notes + 3 * TASK.rows + k)[None, :]) * (used / tl.maximum(mass, 1.0))[None, :]
        else:
            pair = tl.where(mass[None, :] == k[:, None], used[None, :], 0.0)
        pair = tl.where(is_linked, pair, 0.0)
        if TASK.decode:
            best = tl.max(tl.where(used > 0, k, IGNORED), 0)
            tl.store(row.labels + t, tl.where(kept, best, IGNORED))
        nodes = used
        used = tl.where(is_linked, tl.sum(pair, 1), used)
        if TASK.loss:
            is_gold = k == _label(row, t, TASK)
            nodes -= tl.where(is_gold, 1.0, 0.0)
            pair -= tl.where(is_linked & (k == before)[:, None] & is_gold[None, :], 1.0, 0.0)
        if TASK.gradient:
            tl.store(out.emissions + t * K + k, tl.where(kept, nodes, 0.0), k < K)
            tl.store(out.start + k, nodes, (k < K) & kept & flag(before < 0))
            if not TASK.stepwise:
                pairs += pair
            else:
                tl.store(out.transitions + (t - 1) * K * K + cells, pair, square & flag(t > 0))
    if TASK.gradient and not TASK.stepwise:
        tl.store(out.transitions + cells, pairs, square)


@triton.jit
def one_hot(label: Scalar, TASK: tl.constexpr) -> Tile:
    """Return the α in which only this label is possible."""
    return narrowed(tl.where(tl.arange(0, TASK.rows) == label, 0.0, NEVER), TASK)


class _Batch(NamedTuple):
    scores: Parts
    strides: tuple[int, ...]  # of their rows
    mask: Pointer | None
    labels: Pointer
    notes: Pointer


@triton.jit
def _offset(parts: Parts, rows: tl.tuple, strides: tl.tuple) -> Parts:
    return Parts(
        parts.emissions + rows[0] * strides[0],
        parts.transitions + rows[1] * strides[1],
        parts.start + rows[0] * strides[2],
        parts.end + rows[0] * strides[3],
    )


@triton.jit
def _row(batch: _Batch, T: Scalar, K: Scalar, TASK: tl.constexpr) -> Row:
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
        batch.notes + b * T * NOTES * TASK.rows,
        K,
        tl.full([], batch.mask is not None, tl.int1),
        tl.full([], scores.start is not None, tl.int1),
        tl.full([], scores.end is not None, tl.int1),
    )


@triton.jit
def _matrix(matrices: Pointer, block: Scalar, TASK: tl.constexpr) -> Pointer:
    """Return the address of a block's matrix [lanes, lanes], which its gold score follows."""
    return matrices + (example() * tl.num_programs(1) + block) * (TASK.rows * TASK.rows + 2)


@kernel
def _reduce_blocks(batch: _Batch, matrices: Pointer, T: int, K: int, size: int, TASK: tl.constexpr) -> None:
    """Reduce each block to a matrix. Row i is its last α, if the label before it is i."""
    row = _row(batch, T, K, TASK)
    first = tl.program_id(1) * size
    i = tl.program_id(2)
    before = label_before(row, first, TASK)
    alpha, _, shift, gold = forward(row, first, tl.minimum(first + size, T), one_hot(i, TASK), before, False, TASK)
    matrix = _matrix(matrices, tl.program_id(1), TASK)
    tl.store(matrix + i * TASK.rows + tl.arange(0, TASK.rows), alpha + shift)
    tl.store(matrix + TASK.rows * TASK.rows, nan_if(shift != shift, gold), i == 0)


@triton.jit
def _paths(matrices: Pointer, block: Scalar, alpha: Tile, K: Scalar, TASK: tl.constexpr) -> Tile:
    k = tl.arange(0, TASK.rows)
    cells = _matrix(matrices, block, TASK) + k[:, None] * TASK.rows + k[None, :]
    return alpha[:, None] + tl.load(cells, (k < K)[:, None], NEVER)


@triton.jit
def _over_blocks(matrices: Pointer, alphas: Pointer, K: Scalar, TASK: tl.constexpr) -> tl.tuple:
    """Return the last α in float64, and the gold score. `alphas` gets the α before each block."""
    alpha = one_hot(0, TASK).to(tl.float64)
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
def _before_block(matrices: Pointer, alphas: Pointer, block: Scalar, used: Tile, K: Scalar, TASK: tl.constexpr) -> Tile:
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
    values: Pointer,
    matrices: Pointer,
    alphas: Pointer,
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
        alpha, last, shift, gold = forward(row, first, stop, one_hot(0, TASK), first - 1, BACKWARD, TASK)
    else:
        alphas += program * tl.num_programs(1) * TASK.rows + tl.arange(0, TASK.rows)
        final, gold = _over_blocks(matrices, alphas, K, TASK)
        shift = nan_if(gold != gold, tl.max(final, 0))
        alpha = narrowed(final - finite(shift), TASK)
        last = label_before(row, T, TASK)
    value, closing, used = close(row, alpha, shift, last, TASK)
    if TASK.loss:
        value = tl.where(gold + closing == NEVER, INFINITE, value - gold - closing)
    tl.store(values + example(), value, stop == T)

    if BACKWARD:
        marginals = _offset(out, (example(), example() * (T - 1) if TASK.stepwise else program), (T * K, K * K, K, K))
        if TASK.gradient:  # noqa: SIM102 (one is decided in compiling)
            if stop == T:
                write_end(row, marginals, used, last, TASK)
        if matrices is not None:
            for back in range(tl.num_programs(1) - 1 - block):
                used = _before_block(matrices, alphas, tl.num_programs(1) - 1 - back, used, K, TASK)
            entering = tl.load(alphas + block * TASK.rows)
            if not TASK.summed:  # Among equal paths, neighbouring blocks must take the same.
                entering = tl.where(_before_block(matrices, alphas, block, used, K, TASK) > 0, 0.0, NEVER)
            entering = narrowed(entering - finite(tl.max(entering, 0)), TASK)
            forward(row, first, stop, entering, label_before(row, first, TASK), True, TASK)
        backward(row, marginals, first, stop, used, TASK)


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
    notes = empty(batch, width, NOTES.value, lanes) if task.gradient or task.decode else values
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
