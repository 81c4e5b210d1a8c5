"""Semi-Markov chains in Triton, a boundary at a time: α(t, c) = ⊕_k ⊕_d α(t − k, d) ⊗ edges(t − k, k, c, d)."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from structeg.kernels.tiles import NEVER, Pointer, Scalar, Task, Tile, add, divide, kernel, total
from structeg.structures.backends import programs
from structeg.structures.backends.on_gpu import Found, contiguous_rows, register, run_programs
from structeg.structures.backends.programs import Link, give_once, paths
from structeg.structures.segments.structure import SemiMarkov


class _Chain(NamedTuple):
    edges: Pointer
    out: Pointer
    labels: Pointer
    alphas: (
        Pointer  # [n,C] at the workspace's start; then come their marginals, and the gold boundary before each position
    )
    n: Scalar
    K: Scalar
    C: Scalar


@triton.jit
def _edge(given: tl.tuple, row: Tile, c: Tile) -> tl.tuple:
    """Return a segment's first position, its first label and its edge's offset. A row is its size and that label."""
    chain, t = given
    size = row // chain.C + 1
    d = row % chain.C
    return t - size, d, (((t - size) * chain.K + size) * chain.C + c) * chain.C + d


@triton.jit
def _arrivals(given: tl.tuple, row: Tile, c: Tile, TASK: tl.constexpr) -> Tile:
    chain, t = given
    first, d, offset = _edge(given, row, c)
    exists = (first >= 0) & (t - first < chain.K)
    scores = programs.read(chain.alphas, chain.edges + offset, exists & (c < chain.C), TASK)
    if TASK.loss:
        start = tl.load(chain.alphas + 2 * chain.n * chain.C + t).to(tl.int32)
        agrees = (first == start) & (d == tl.load(chain.labels + start)) & (c == tl.load(chain.labels + t))
        scores = programs.beside_gold(scores, agrees, ~agrees, TASK)
    return scores + tl.load(chain.alphas + first * chain.C + d, exists, NEVER)


@triton.jit
def _give(given: tl.tuple, row: Tile, c: Tile, shares: Tile, TASK: tl.constexpr) -> None:
    chain, t = given
    first, d, offset = _edge(given, row, c)
    add(chain.alphas + (chain.n + first) * chain.C + d, tl.sum(shares, 1)[:, None])
    programs.write(chain.out + offset, shares, TASK)
    programs.write_label(chain.labels + t, c, shares, TASK)
    programs.write_label(chain.labels + first, d, tl.where(first == 0, shares, 0.0), TASK)


@kernel
def _chains(
    call: programs.Call,
    out: tl.tuple,
    size: int,
    edges: Pointer,
    lengths: Pointer,
    N: int,
    K: int,
    C: int,
    TASK: tl.constexpr,
) -> None:
    b = programs.example()
    alphas = programs.begin(call, size)
    n = programs.length(alphas, lengths, N)
    parts = (N - 1) * K * C * C
    chain = _Chain(edges + b * parts, out[0] + b * parts, call.labels + b * N, alphas, n, K, C)

    start = 0
    for t in range(1, n):
        if TASK.loss:
            start = tl.where(tl.load(chain.labels + t - 1) >= 0, t - 1, start)
            tl.store(alphas + 2 * n * C + t, start)
            tl.debug_barrier()
        for first in range(0, C, TASK.columns):
            c = first + tl.arange(0, TASK.columns)
            tl.store(alphas + t * C + c, total(_arrivals, (chain, t), (K - 1) * C, c, TASK.rows, TASK), c < C)
        tl.debug_barrier()

    closing = Link(alphas, alphas + (n - 1) * C, n * C, None, None, tl.where(n > 1, C, 0), 1)
    value = tl.where(n > 1, programs.single_total(paths, closing, C, TASK), 0.0)
    if programs.finish(call, alphas, value, out, (parts,), TASK) & (n > 1):
        programs.single_divide(paths, give_once, closing, C, value, TASK)
        for back in range(n - 1):
            t = n - 1 - back
            tl.debug_barrier()
            for first in range(0, C, TASK.columns):
                c = first + tl.arange(0, TASK.columns)
                alpha = tl.load(alphas + t * C + c, c < C, 0.0)
                used = tl.load(alphas + (n + t) * C + c, c < C, 0.0)
                divide(_arrivals, _give, (chain, t), (K - 1) * C, c, alpha, used, TASK.rows, TASK)


def _solve(chain: SemiMarkov, task: Task, labels: Tensor | None) -> Found | None:
    _, steps, longest, count, _ = chain._like.shape
    edges = contiguous_rows(chain, "edges", chain._like, (steps, max(longest, 2), count, count))
    arguments = edges, contiguous_rows(chain, "lengths", chain.lengths), steps + 1, longest, count
    task = task._replace(rows=task.rows * 2, columns=task.columns // 4)
    return run_programs(_chains, chain, task, labels, (steps + 1) * (2 * count + 1), *arguments)


register(SemiMarkov, _solve, example=lambda _, scores: SemiMarkov(scores(2, 4, 3, 3, 3), [5, 3]))
