"""Chains in Triton. `narrow.py` holds few labels in registers.

The kernel here takes many labels. It reads their transitions a tile at a time, with one barrier a position each way.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from structeg.kernels.tiles import Pointer, Scalar, Task, divide, flag, kernel, total
from structeg.structures.backends import programs
from structeg.structures.backends.on_gpu import MOST_PLACES, Found, register, rows_of, run_programs
from structeg.structures.backends.programs import Link, give_again, give_once, paths
from structeg.structures.backends.self_check import Scorer
from structeg.structures.chain.by_triton import narrow
from structeg.structures.chain.by_triton.narrow import Parts, Row
from structeg.structures.chain.structure import LinearChain, check_shapes
from structeg.structures.corpus import DeviceInference

_MOST_LABELS = 256  # A program has one multiprocessor. With more labels, `shallow` gains by using them all.


@kernel
def _wide_chains(
    call: programs.Call,
    out: tl.tuple,
    size: int,
    scores: Parts,
    strides: tl.tuple,
    mask: Pointer,
    T: int,
    K: int,
    TASK: tl.constexpr,
) -> None:
    b = programs.example()
    work = programs.begin(call, size)
    alphas = work
    entries = work + 2 * T * K
    befores = work + 3 * T * K  # for each position, the last one before it that is kept, or −1
    transitions = scores.transitions + b * strides[1]
    labels = call.labels + b * T
    before = -1
    for t in range(T):
        if (t >= 0) if mask is None else (tl.load(mask + b * T + t) != 0):
            moves = transitions + (t - 1) * K * K if TASK.stepwise else transitions
            link = Link(work, alphas + before * K, T * K, moves, None, K, K)
            for first in range(0, K, TASK.columns):
                j = first + tl.arange(0, TASK.columns)
                entry = tl.where(before < 0, 0.0, total(paths, link, tl.where(before < 0, 0, K), j, TASK.rows, TASK))
                node = programs.read(work, scores.emissions + b * strides[0] + t * K + j, j < K, TASK)
                if scores.start is not None:
                    opening = programs.read(work, scores.start + b * strides[2] + j, (j < K) & flag(before < 0), TASK)
                    node += tl.where(before < 0, opening, 0.0)
                if TASK.loss:
                    agrees = j == tl.load(labels + t)
                    node = programs.beside_gold(node, agrees, ~agrees, TASK)
                tl.store(entries + t * K + j, entry, j < K)
                tl.store(alphas + t * K + j, entry + node, j < K)
            tl.store(befores + t, before)
            before = t
            tl.debug_barrier()

    HAS_START: tl.constexpr = scores.start is not None
    end = None if scores.end is None else scores.end + b * strides[3]
    closing = Link(work, alphas + before * K, T * K, end, out[len(out) - 1] + b * K, K, 1)
    value = tl.where(before < 0, 0.0, programs.single_total(paths, closing, tl.where(before < 0, 0, K), TASK))
    pairs = (T - 1) * K * K if TASK.stepwise else K * K
    if programs.finish(call, work, value, out, (T * K, pairs, K, K), TASK) & (before >= 0):
        programs.single_divide(paths, give_once, closing, K, value, TASK)
        summed_pairs = befores + T
        while before >= 0:
            tl.debug_barrier()
            t = before
            before = tl.load(befores + t).to(tl.int32)
            if not TASK.stepwise:
                link = Link(work, alphas + before * K, T * K, transitions, summed_pairs, K, K)
            else:
                offset = (t - 1) * K * K
                link = Link(work, alphas + before * K, T * K, transitions + offset, out[1] + b * pairs + offset, K, K)
            for first in range(0, K, TASK.columns):
                j = first + tl.arange(0, TASK.columns)
                used = tl.load(alphas + T * K + t * K + j, j < K, 0.0)
                programs.write(out[0] + (b * T + t) * K + j, used, TASK)
                programs.write_label(labels + t, j, used, TASK)
                if HAS_START:
                    programs.write(out[2] + b * K + j, tl.where(before < 0, used, 0.0), TASK)
                entry = tl.load(entries + t * K + j, j < K, 0.0)
                count = tl.where(before < 0, 0, K)
                divide(paths, give_once if TASK.stepwise else give_again, link, count, j, entry, used, TASK.rows, TASK)
        if not TASK.stepwise:
            tl.debug_barrier()
            programs.write_all(out[1] + b * pairs, summed_pairs, pairs, TASK)


def _solve_wide(
    chain: LinearChain, scores: Parts, strides: tuple[int, ...], task: Task, labels: Tensor | None
) -> Found | None:
    _, width, count = chain._like.shape
    mask = None if chain._mask is None else chain._mask.contiguous()
    size = 3 * width * count + width + count * count
    return run_programs(_wide_chains, chain, task, labels, size, scores, strides, mask, width, count)


def _solve(chain: LinearChain, task: Task, labels: Tensor | None) -> Found | None:
    check_shapes(chain)
    _, width, count = chain._like.shape
    is_stepwise = chain._scores.transitions.dim() == 4
    moves = (width - 1, count, count) if is_stepwise else (count, count)
    places = width * max(narrow.NOTES.value * narrow.lanes_for(count), count * count if is_stepwise else 0)
    if not moves[0] or places > MOST_PLACES:
        return None
    shapes = (width, count), moves, (count,), (count,)
    rows = [
        (None, 0) if part is None else rows_of(chain, name, part, shape)
        for name, part, shape in zip(chain._scores._fields, chain._scores, shapes)
    ]
    scores, strides = zip(*rows)
    solve = narrow.solve if count <= narrow.MOST_LABELS else _solve_wide
    return solve(chain, Parts(*scores), strides, task._replace(stepwise=is_stepwise), labels)


def _variant(chain: LinearChain) -> tuple[int, bool, int]:
    return narrow.lanes_for(chain._like.shape[2]), narrow.is_long(chain), chain._scores.transitions.dim()


def _example(chain: LinearChain, scores: Scorer) -> LinearChain:
    count = chain._like.shape[2]
    width = narrow.LONG if narrow.is_long(chain) else 5
    steps = (2, width - 1) if chain._scores.transitions.dim() == 4 else ()
    start, end = [None if ends is None else scores(count) for ends in chain._scores[2:]]
    mask = None if chain._mask is None else torch.gt(scores(2, width), -0.7)
    return LinearChain(scores(2, width, count), scores(*steps, count, count), mask, None, start, end)


register(LinearChain, _solve, _example, _variant, suits=lambda chain: chain._like.shape[2] <= _MOST_LABELS)


@triton.jit
def _parts(rows: Pointer, length: Scalar, count: Scalar, K: Scalar) -> Parts:
    return Parts(rows, rows + length * K, rows + (count - 2) * K, rows + (count - 1) * K)


@triton.jit
def _infer(
    scores: Pointer,
    out: Pointer,
    notes: Pointer,
    length: Scalar,
    count: Scalar,
    K: Scalar,
    TASK: tl.constexpr,
) -> Scalar:
    row = Row(_parts(scores, length, count, K), scores, scores, notes, K, length < 0, length >= 0, length >= 0)
    first = length * 0
    alpha, last, shift, _ = narrow.forward(row, first, length, narrow.one_hot(0, TASK), first - 1, TASK.gradient, TASK)
    value, _, used = narrow.close(row, alpha, shift, last, TASK)
    if TASK.gradient:
        marginals = _parts(out, length, count, K)
        narrow.write_end(row, marginals, used, last, TASK)
        narrow.backward(row, marginals, first, length, used, TASK)
    return value


def inference(count: int, is_stepwise: bool) -> DeviceInference | None:
    if count > narrow.MOST_LABELS:
        return None
    lanes = narrow.lanes_for(count)
    task = Task(double=True, stepwise=is_stepwise, rows=lanes)
    return DeviceInference(_infer, task, narrow.warps_for(lanes, True), narrow.NOTES.value * lanes)
