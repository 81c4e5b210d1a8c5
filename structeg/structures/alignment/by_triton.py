"""Alignments in Triton, an antidiagonal at a time: α(i, j) = ⊕ over the steps of α(where it comes from) ⊗ its score."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from structeg.kernels.tiles import IGNORED, NEVER, Pointer, Scalar, Task, Tile, add, divide, flag, kernel, total
from structeg.structures.alignment import cpu
from structeg.structures.alignment.structure import Alignment
from structeg.structures.backends import programs
from structeg.structures.backends.on_gpu import Found, contiguous_rows, register, run_programs

_ACROSS = tl.constexpr(cpu.ACROSS)
_DIAGONAL = tl.constexpr(cpu.DIAGONAL)
_DOWN = tl.constexpr(cpu.DOWN)


class _Grid(NamedTuple):
    scores: Pointer
    out: Pointer
    labels: Pointer
    alphas: Pointer  # [n,m] at the workspace's start; their marginals follow
    n: Scalar
    m: Scalar
    M: Scalar


@triton.jit
def _origin(grid: _Grid, step: Tile, i: Tile, j: Tile) -> tl.tuple:
    """Return the α that a step comes from, and whether that is on the grid."""
    i -= tl.where(step == _ACROSS, 0, 1)
    j -= tl.where(step == _DOWN, 0, 1)
    return grid.alphas + i * grid.m + j, (i >= 0) & (j >= 0)


@triton.jit
def _steps(given: tl.tuple, step: Tile, i: Tile, TASK: tl.constexpr) -> Tile:
    grid, diagonal = given
    j = diagonal - i
    inside = (i < grid.n) & (j >= 0)
    origin, on_grid = _origin(grid, step, i, j)
    exists = inside & (step < 3) & (on_grid | (flag(diagonal == 0) & (step == _DIAGONAL)))
    scores = programs.read(grid.alphas, grid.scores + (i * grid.M + j) * 3 + step, exists, TASK)
    if TASK.loss:
        agrees = step == tl.load(grid.labels + i * grid.M + j, inside, IGNORED)
        scores = programs.beside_gold(scores, agrees, ~agrees, TASK)
    return scores + tl.load(origin, exists & on_grid, 0.0)


@triton.jit
def _give(given: tl.tuple, step: Tile, i: Tile, shares: Tile, TASK: tl.constexpr) -> None:
    grid, diagonal = given
    j = diagonal - i
    origin, on_grid = _origin(grid, step, i, j)
    add(origin + grid.n * grid.m, tl.where(on_grid, shares, 0.0))
    programs.write(grid.out + (i * grid.M + j) * 3 + step, shares, TASK)
    programs.write_label(grid.labels + i * grid.M + j, step, shares, TASK)


@triton.jit
def _has_stray_labels(grid: _Grid) -> Scalar:
    """Return whether a label lies off the path. A path's steps advance n + m in all, and any other adds to that."""
    advance = tl.zeros([1024], tl.int32)
    for first in range(0, grid.n * grid.m, 1024):
        cell = first + tl.arange(0, 1024)
        step = tl.load(grid.labels + cell // grid.m * grid.M + cell % grid.m, cell < grid.n * grid.m, IGNORED)
        advance += tl.where(step == IGNORED, 0, tl.where(step == _DIAGONAL, 2, 1))
    return tl.sum(advance, 0) > grid.n + grid.m


@kernel
def _grids(
    call: programs.Call,
    out: tl.tuple,
    size: int,
    scores: Pointer,
    lengths: Pointer,
    other_lengths: Pointer,
    N: int,
    M: int,
    TASK: tl.constexpr,
) -> None:
    alphas = programs.begin(call, size)
    n = programs.length(alphas, lengths, N)
    m = programs.length(alphas, other_lengths, M)
    cells = programs.example() * N * M
    grid = _Grid(scores + cells * 3, out[0] + cells * 3, call.labels + cells, alphas, n, m, M)
    diagonals = tl.where(n * m > 0, n + m - 1, 0)
    if TASK.loss and programs.is_gold():
        programs.note_wrong(alphas, _has_stray_labels(grid))

    for diagonal in range(diagonals):
        stop = tl.minimum(diagonal + 1, n)
        for first in range(tl.maximum(diagonal - m + 1, 0), stop, TASK.columns):
            i = first + tl.arange(0, TASK.columns)
            tl.store(alphas + i * m + diagonal - i, total(_steps, (grid, diagonal), 3, i, 4, TASK), i < stop)
        tl.debug_barrier()

    last = alphas + n * m - 1
    if programs.finish(call, alphas, tl.load(last, diagonals > 0, 0.0), out, (N * M * 3,), TASK):
        add(last + n * m, (diagonals > 0).to(tl.float32))
        for back in range(diagonals):
            diagonal = diagonals - 1 - back
            stop = tl.minimum(diagonal + 1, n)
            tl.debug_barrier()
            for first in range(tl.maximum(diagonal - m + 1, 0), stop, TASK.columns):
                i = first + tl.arange(0, TASK.columns)
                alpha = alphas + i * m + diagonal - i
                used = tl.load(alpha + n * m, i < stop, 0.0)
                divide(_steps, _give, (grid, diagonal), 3, i, tl.load(alpha, i < stop, NEVER), used, 4, TASK)


def _solve(grid: Alignment, task: Task, labels: Tensor | None) -> Found | None:
    rows, columns = grid._like.shape[1:3]
    arguments = (
        contiguous_rows(grid, "scores", grid._like, (rows, columns, 3)),
        contiguous_rows(grid, "lengths", grid.lengths),
        contiguous_rows(grid, "other_lengths", grid.other_lengths),
    )
    task = task._replace(columns=task.columns * 4)
    return run_programs(_grids, grid, task, labels, 2 * rows * columns, *arguments, rows, columns)


register(Alignment, _solve, example=lambda _, scores: Alignment(scores(2, 4, 5, 3), [4, 2], [5, 3]))
