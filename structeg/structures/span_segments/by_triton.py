"""Segments from spans in Triton, a position at a time, by the recursion of `SpanSegments.reduce`."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from structeg.kernels.tiles import IGNORED, NEVER, Pointer, Scalar, Task, Tile, add, divide, flag, kernel, total
from structeg.structures.backends import programs
from structeg.structures.backends.on_gpu import Found, contiguous_rows, register, rows_of, run_programs
from structeg.structures.backends.programs import Link, give_again, give_once, paths
from structeg.structures.span_segments.structure import SpanSegments


class _Chain(NamedTuple):
    spans: Pointer
    out: Pointer
    labels: Pointer
    entries: (
        Pointer  # [n,K] at the workspace's start; then come α, the marginals of both, and each position's gold start
    )
    n: Scalar
    W: Scalar
    K: Scalar


@triton.jit
def _segments(given: tl.tuple, extent: Tile, j: Tile, TASK: tl.constexpr) -> Tile:
    """Return the terms of the segments that end at `last`."""
    chain, last = given
    first = last - extent
    inside = (extent < chain.W) & (first >= 0) & (j < chain.K)
    scores = programs.read(chain.entries, chain.spans + (first * chain.W + extent) * chain.K + j, inside, TASK)
    if TASK.loss:
        start = tl.load(chain.entries + 4 * chain.n * chain.K + last).to(tl.int32)
        ends_here = tl.load(chain.labels + last + 1, last + 1 < chain.n, 0) != IGNORED
        agrees = flag(ends_here) & (first == start) & (j == tl.load(chain.labels + start))
        scores = programs.beside_gold(scores, agrees, tl.where(agrees, 0, extent + 1), TASK)
    return scores + tl.load(chain.entries + first * chain.K + j, inside, NEVER)


@triton.jit
def _give(given: tl.tuple, extent: Tile, j: Tile, shares: Tile, TASK: tl.constexpr) -> None:
    chain, last = given
    first = last - extent
    add(chain.entries + (2 * chain.n + first) * chain.K + j, shares)
    programs.write(chain.out + (first * chain.W + extent) * chain.K + j, shares, TASK)
    programs.write_label(chain.labels + first, j, shares, TASK)


@kernel
def _chains(
    call: programs.Call,
    out: tl.tuple,
    size: int,
    spans: Pointer,
    transitions: Pointer,
    stride: int,
    lengths: Pointer,
    T: int,
    W: int,
    K: int,
    TASK: tl.constexpr,
) -> None:
    b = programs.example()
    entries = programs.begin(call, size)
    n = programs.length(entries, lengths, T)
    chain = _Chain(spans + b * T * W * K, out[0] + b * T * W * K, call.labels + b * T, entries, n, W, K)
    alphas = entries + n * K
    uses = 2 * n * K
    starts = entries + 4 * n * K
    pairs = starts + n
    transitions += b * stride

    start = 0
    for last in range(n):
        if TASK.loss:
            start = tl.where(tl.load(chain.labels + last) != IGNORED, last, start)
            tl.store(starts + last, start)
        link = Link(entries, alphas + (last - 1) * K, uses, transitions, pairs, K, K)
        if last > 0:
            for first in range(0, K, TASK.columns):
                j = first + tl.arange(0, TASK.columns)
                tl.store(entries + last * K + j, total(paths, link, K, j, TASK.rows, TASK), j < K)
        tl.debug_barrier()
        for first in range(0, K, TASK.columns):
            j = first + tl.arange(0, TASK.columns)
            tl.store(alphas + last * K + j, total(_segments, (chain, last), W, j, TASK.rows, TASK), j < K)
        tl.debug_barrier()

    closing = Link(entries, alphas + (n - 1) * K, uses, None, None, tl.where(n > 0, K, 0), 1)
    value = tl.where(n > 0, programs.single_total(paths, closing, K, TASK), 0.0)
    if programs.finish(call, entries, value, out, (T * W * K, K * K), TASK) & (n > 0):
        programs.single_divide(paths, give_once, closing, K, value, TASK)
        for back in range(n):
            last = n - 1 - back
            tl.debug_barrier()
            for first in range(0, K, TASK.columns):
                j = first + tl.arange(0, TASK.columns)
                alpha = tl.load(alphas + last * K + j, j < K, 0.0)
                used = tl.load(alphas + uses + last * K + j, j < K, 0.0)
                divide(_segments, _give, (chain, last), W, j, alpha, used, TASK.rows, TASK)
            tl.debug_barrier()
            link = Link(entries, alphas + (last - 1) * K, uses, transitions, pairs, K, K)
            if last > 0:
                for first in range(0, K, TASK.columns):
                    j = first + tl.arange(0, TASK.columns)
                    entry = tl.load(entries + last * K + j, j < K, 0.0)
                    used = tl.load(entries + uses + last * K + j, j < K, 0.0)
                    divide(paths, give_again, link, K, j, entry, used, TASK.rows, TASK)
        programs.write_all(out[1] + b * K * K, pairs, K * K, TASK)


def _solve(chain: SpanSegments, task: Task, labels: Tensor | None) -> Found | None:
    spans, transitions = chain._scores
    _, width, widest, count = spans.shape
    arguments = (
        contiguous_rows(chain, "spans", spans, spans.shape[1:]),
        *rows_of(chain, "transitions", transitions, (count, count)),
        contiguous_rows(chain, "lengths", chain.lengths),
    )
    size = 4 * width * count + width + count * count
    task = task._replace(rows=task.rows // 2, columns=task.columns // 2)
    return run_programs(_chains, chain, task, labels, size, *arguments, width, widest, count)


register(SpanSegments, _solve, example=lambda _, scores: SpanSegments(scores(2, 5, 3, 4), scores(4, 4), [5, 3]))
