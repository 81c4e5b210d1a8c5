"""Dependency trees in Triton: the table of arcs and marginals, which spanning trees share, and Eisner's algorithm.

The table is (n + 1) × (n + 1) by dependent and head, where words count from 1 and the root is 0. Relations are summed
out on the way in. Eisner's algorithm takes a width at a time, with the root as a word before the first.

A span hangs from its first word (right) or its last word (left). An open span ends in an arc between those two.

    between = ⊕ right ⊗ left        open = between ⊗ arc
    right = ⊕ open_right ⊗ right  left = ⊕ left ⊗ open_left
"""

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from structeg.kernels.tiles import IGNORED, NEVER, Pointer, Scalar, Task, Tile, add, divide, flag, kernel, total
from structeg.structures.arcs.base import ArcStructure
from structeg.structures.arcs.structure import DependencyTree
from structeg.structures.backends import on_gpu, programs
from structeg.structures.backends.programs import Children, join, share


class Arcs(NamedTuple):
    scores: Pointer
    out: Pointer
    labels: Pointer
    table: Pointer  # at the workspace's start; its marginals follow it
    n: Scalar
    N: Scalar
    L: Scalar
    columns: Scalar  # of the labels: 2 with relations


@triton.jit
def _arc(arcs: Arcs, relation: Tile, place: Tile) -> tl.tuple:
    """Return an arc's dependent, its head, and its offset among the scores."""
    d = place // (arcs.n + 1)
    h = place % (arcs.n + 1)
    return d, h, ((tl.where(h == 0, d, h) - 1) * arcs.N + d - 1) * arcs.L + relation


@triton.jit
def _scores(arcs: Arcs, relation: Tile, place: Tile, TASK: tl.constexpr) -> Tile:
    d, h, offset = _arc(arcs, relation, place)
    inside = (d > 0) & (d <= arcs.n) & (h != d)
    scores = programs.read(arcs.table, arcs.scores + offset, inside & (relation < arcs.L), TASK)
    if TASK.loss:
        gold = arcs.labels + (d - 1) * arcs.columns
        gold_head = tl.load(gold, inside, 0)
        gold_relation = tl.load(gold + 1, inside & flag(arcs.columns > 1), 0)
        agrees = (h == gold_head) & (relation == gold_relation)
        if TASK.summed and not TASK.cost:  # The log loss sums over what is unknown.
            agrees = ((h == gold_head) | (gold_head == IGNORED)) & (
                (relation == gold_relation) | (gold_relation == IGNORED)
            )
        scores = programs.beside_gold(scores, agrees, ~agrees, TASK)
    return scores


@triton.jit
def _write(arcs: Arcs, relation: Tile, place: Tile, shares: Tile, TASK: tl.constexpr) -> None:
    d, h, offset = _arc(arcs, relation, place)
    programs.write(arcs.out + offset, shares, TASK)
    label = arcs.labels + (d - 1) * arcs.columns
    programs.write_label(label, h, shares, TASK)
    programs.write_label(label + 1, relation, tl.where(arcs.columns > 1, shares, 0.0), TASK)


@triton.jit
def _fill_table(arcs: Arcs, TASK: tl.constexpr, LABELS: tl.constexpr, PLACES: tl.constexpr) -> None:
    cells = (arcs.n + 1) * (arcs.n + 1)
    for first in range(0, cells, PLACES):
        place = first + tl.arange(0, PLACES)
        tl.store(arcs.table + place, total(_scores, arcs, arcs.L, place, LABELS, TASK), place < cells)
    tl.debug_barrier()


@triton.jit
def _share_table(arcs: Arcs, TASK: tl.constexpr, LABELS: tl.constexpr, PLACES: tl.constexpr) -> None:
    cells = (arcs.n + 1) * (arcs.n + 1)
    tl.debug_barrier()
    for first in range(0, cells, PLACES):
        place = first + tl.arange(0, PLACES)
        whole = tl.load(arcs.table + place, place < cells, 0.0)
        used = tl.load(arcs.table + cells + place, place < cells, 0.0)
        divide(_scores, _write, arcs, arcs.L, place, whole, used, LABELS, TASK)


@kernel
def _trees(
    call: programs.Call,
    out: tl.tuple,
    size: int,
    scores: Pointer,
    lengths: Pointer,
    N: int,
    L: int,
    columns: int,
    multiroot: int,
    FORWARD: tl.constexpr,
    BACKWARD: tl.constexpr,
    TASK: tl.constexpr,
    LABELS: tl.constexpr,
    PLACES: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """Solve one tree. `FORWARD` gives a table's value and `BACKWARD` its marginals. Both work behind those tables."""
    table = programs.begin(call, size)
    n = programs.length(table, lengths, N)
    b = programs.example()
    arcs = Arcs(scores + b * N * N * L, out[0] + b * N * N * L, call.labels + b * N * columns, table, n, N, L, columns)
    _fill_table(arcs, TASK, LABELS, PLACES)
    value = FORWARD(table, n, flag(multiroot != 0), TASK, WORDS)
    if programs.finish(call, table, value, out, (N * N * L,), TASK):
        BACKWARD(table, n, flag(multiroot != 0), TASK, WORDS)
        _share_table(arcs, TASK, LABELS, PLACES)


class Method(NamedTuple):
    forward: triton.JITFunction
    backward: triton.JITFunction
    tables: int  # of the workspace, beside the first two
    words: int = 0  # a power of two above N, for a method that holds a row in one vector


def register(kind: type[ArcStructure], method: Callable[[int, Task], Method]) -> None:
    """Enter the Triton kernels of one kind of tree. `method` chooses the algorithm by N and the task."""

    def relations(tree: ArcStructure) -> tuple[int, ...]:
        return tuple(tree._like.shape[3:])

    def solve(tree: ArcStructure, task: Task, labels: Tensor | None) -> on_gpu.Found | None:
        width = tree._like.shape[1]
        count, columns = (tree._like.shape[3], 2) if tree._has_relations else (1, 1)
        forward, backward, tables, words = method(width, task)
        scores = on_gpu.contiguous_rows(tree, "arcs", tree._like, (width, width, *relations(tree)))
        lengths = on_gpu.contiguous_rows(tree, "lengths", tree.lengths)
        arguments = scores, lengths, width, count, columns, int(tree.multiroot), forward, backward
        size = (2 + tables) * (width + 1) ** 2
        return on_gpu.run_programs(
            _trees, tree, task, labels, size, *arguments, **on_gpu.label_tile(count, task), WORDS=words
        )

    on_gpu.register(
        kind,
        solve,
        example=lambda tree, scores: kind(scores(2, 5, 5, *relations(tree)), [5, 3], tree.multiroot),
        variant=relations,
    )


class _Charts(NamedTuple):
    right: Pointer
    left: Pointer
    open_right: Pointer
    open_left: Pointer
    between: Pointer
    of_between: Children  # the children of each kind of span
    of_right: Children
    of_left: Children


@triton.jit
def _charts(table: Pointer, m: Scalar) -> _Charts:
    """Lay the charts out over m positions. An open span is one wider than the `Children` that it stands for."""
    right = table + 2 * m * m
    left = right + m * m
    open_right = left + m * m
    open_left = open_right + m * m
    uses = 5 * m * m
    return _Charts(
        right,
        left,
        open_right,
        open_left,
        open_left + m * m,
        Children(right, left, m, uses),
        Children(open_right + m, right, m, uses),
        Children(left, open_left + m - 1, m, uses),
    )


@triton.jit
def _inside(table: Pointer, n: Scalar, multiroot: Scalar, TASK: tl.constexpr, _: tl.constexpr) -> Scalar:
    m = n + 1
    charts = _charts(table, m)
    for w in range(1, m):
        for first in range(0, m - w, TASK.columns):
            i = first + tl.arange(0, TASK.columns)
            fits = i < m - w
            between = join(charts.of_between, w, i, TASK)
            tl.store(charts.between + w * m + i, between, fits)
            tl.store(charts.open_right + w * m + i, between + tl.load(table + (i + w) * m + i, fits, NEVER), fits)
            tl.store(charts.open_left + w * m + i, between + tl.load(table + i * m + i + w, fits, NEVER), fits)
        tl.debug_barrier()
        for first in range(0, m - w, TASK.columns):
            i = first + tl.arange(0, TASK.columns)
            may_end = multiroot | (w == n) | (i > 0)  # A single root's one dependent covers all words.
            tl.store(charts.right + w * m + i, tl.where(may_end, join(charts.of_right, w, i, TASK), NEVER), i < m - w)
            tl.store(charts.left + w * m + i, join(charts.of_left, w, i, TASK), i < m - w)
        tl.debug_barrier()
    return tl.load(charts.right + n * m)


@triton.jit
def _outside(table: Pointer, n: Scalar, multiroot: Scalar, TASK: tl.constexpr, _: tl.constexpr) -> None:
    m = n + 1
    charts = _charts(table, m)
    uses = charts.of_between.uses
    add(charts.right + uses + n * m, (n > 0).to(tl.float32))
    tl.debug_barrier()
    for spare in range(n):
        w = n - spare
        for first in range(0, m - w, TASK.columns):
            i = first + tl.arange(0, TASK.columns)
            fits = i < m - w
            right = charts.right + w * m + i
            left = charts.left + w * m + i
            share(charts.of_right, w, i, tl.load(right, fits, 0.0), tl.load(right + uses, fits, 0.0), TASK)
            share(charts.of_left, w, i, tl.load(left, fits, 0.0), tl.load(left + uses, fits, 0.0), TASK)
        tl.debug_barrier()
        for first in range(0, m - w, TASK.columns):
            i = first + tl.arange(0, TASK.columns)
            fits = i < m - w
            to_right = tl.load(charts.open_right + uses + w * m + i, fits, 0.0)
            to_left = tl.load(charts.open_left + uses + w * m + i, fits, 0.0)
            tl.store(table + m * m + (i + w) * m + i, to_right, fits)
            tl.store(table + m * m + i * m + i + w, to_left, fits)
            share(charts.of_between, w, i, tl.load(charts.between + w * m + i, fits, 0.0), to_right + to_left, TASK)
        tl.debug_barrier()


register(DependencyTree, lambda width, task: Method(_inside, _outside, tables=9))
