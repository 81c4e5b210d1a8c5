"""For the Triton kernels of both kinds of dependency tree: arcs into a table [dependent, head], and marginals back.

Words count from 1 and the root is 0, so the table is (n + 1) × (n + 1). Relations are summed out on the way in.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from structeg.kernels.tiles import IGNORED, Task, divide, flag, kernel, total
from structeg.structures.arcs.base import ArcStructure
from structeg.structures.dispatch import on_gpu, programs


class Arcs(NamedTuple):
    scores: Any
    out: Any
    labels: Any
    table: Any  # at the workspace's start; its marginals follow it
    n: Any
    N: Any
    L: Any
    columns: Any  # of the labels: 2 with relations


@triton.jit
def _arc(arcs: Arcs, relation: tl.tensor, place: tl.tensor) -> tl.tuple:
    """Return an arc's dependent, its head, and its offset among the scores."""
    d = place // (arcs.n + 1)
    h = place % (arcs.n + 1)
    return d, h, ((tl.where(h == 0, d, h) - 1) * arcs.N + d - 1) * arcs.L + relation


@triton.jit
def _scores(arcs: Arcs, relation: tl.tensor, place: tl.tensor, TASK: tl.constexpr) -> tl.tensor:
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
def _write(arcs: Arcs, relation: tl.tensor, place: tl.tensor, shares: tl.tensor, TASK: tl.constexpr) -> None:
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
    scores: tl.tensor,
    lengths: tl.tensor,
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
    forward: Any
    backward: Any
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
