"""Span trees in Triton: sum over each span's labels, run inside-outside a width at a time, and share the labels out."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from structeg.kernels.tiles import (
    IGNORED,
    NEVER,
    Pointer,
    Scalar,
    Task,
    Tile,
    add,
    divide,
    exp,
    finite,
    flag,
    kernel,
    plus,
    total,
)
from structeg.structures.backends import programs
from structeg.structures.backends.on_gpu import Found, contiguous_rows, label_tile, register, run_programs
from structeg.structures.backends.programs import Children, join, share
from structeg.structures.spans.structure import SpanTree


class _Tree(NamedTuple):
    scores: Pointer
    out: Pointer
    labels: Pointer
    work: Pointer
    n: Scalar
    N: Scalar
    L: Scalar
    empty: Scalar  # the label, or −100


@triton.jit
def _span(place: Tile, n: Scalar) -> tl.tuple:
    """Return the ends of the n(n + 1)/2 spans. A wide and a narrow width make n + 1 places together."""
    w = place // (n + 1)
    i = place % (n + 1)
    is_wide = i + w >= n
    first = tl.where(is_wide, i + w - n, i)
    return first, first + tl.where(is_wide, n - 1 - w, w), place < n * (n + 1) // 2


@triton.jit
def _scores(tree: _Tree, label: Tile, place: Tile, wanted: Tile, TASK: tl.constexpr) -> Tile:
    i, j, inside = _span(place, tree.n)
    scores = programs.read(tree.work, tree.scores + (i * tree.N + j) * tree.L + label, inside & wanted, TASK)
    if TASK.loss:
        gold = tl.load(tree.labels + i * tree.N + j, inside, IGNORED)
        agrees = label == tl.where(gold == IGNORED, tree.empty, gold)
        cost = tl.where(agrees, tl.where(tree.empty >= 0, -1, 0), 1)
        scores = programs.beside_gold(scores, agrees, tl.where(label == tree.empty, 0, cost), TASK)
    return scores


@triton.jit
def _real_scores(tree: _Tree, label: Tile, place: Tile, TASK: tl.constexpr) -> Tile:
    return _scores(tree, label, place, (label < tree.L) & (label != tree.empty), TASK)


@triton.jit
def _write(tree: _Tree, label: Tile, place: Tile, shares: Tile, TASK: tl.constexpr) -> None:
    i, j, _ = _span(place, tree.n)
    programs.write(tree.out + (i * tree.N + j) * tree.L + label, shares, TASK)
    programs.write_label(tree.labels + i * tree.N + j, label, shares, TASK)


@triton.jit
def _list_brackets(tree: _Tree, reaches: Pointer, PLACES: tl.constexpr) -> None:
    """Note for each word how far the gold brackets reach that begin there, and then those that end there."""
    for first in range(0, tree.N * tree.N, PLACES):
        place = first + tl.arange(0, PLACES)
        i = place // tree.N
        j = place % tree.N
        gold = tl.load(tree.labels + place, i < tree.N, IGNORED)
        is_bracket = (gold != IGNORED) & (gold != tree.empty)
        inside = (i <= j) & (j < tree.n)
        programs.note_wrong(tree.work, is_bracket & ~inside)
        tl.atomic_max(reaches + i, j - i, is_bracket & inside, sem="relaxed")
        tl.atomic_max(reaches + tree.n + j, j - i, is_bracket & inside, sem="relaxed")
    tl.debug_barrier()


@triton.jit
def _crosses(reaches: Pointer, i: Tile, j: Tile, n: Scalar) -> Tile:
    """Return whether a span crosses a gold bracket. A binary tree has every bracket that none of its spans crosses."""
    found = i < 0
    for k in tl.range(n, loop_unroll_factor=4):
        found |= (i < k) & (j >= k) & (j < k + tl.load(reaches + k))
        found |= (i <= k) & (j > k) & (i > k - tl.load(reaches + n + k))
    return found


@kernel
def _trees(
    call: programs.Call,
    out: tl.tuple,
    size: int,
    scores: Pointer,
    lengths: Pointer,
    N: int,
    L: int,
    empty: int,
    TASK: tl.constexpr,
    LABELS: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    work = programs.begin(call, size)
    n = programs.length(work, lengths, N)
    spans = programs.example() * N * N
    tree = _Tree(scores + spans * L, out[0] + spans * L, call.labels + spans, work, n, N, L, empty)
    children = Children(work, work + n * n, n, 2 * n * n)  # A wide left child is never empty.
    joins = work + 4 * n * n
    reals = work + 5 * n * n  # a span's own score under the real labels
    empties = work + 6 * n * n
    reaches = (work + 7 * n * n).to(tl.pointer_type(tl.int32))

    if TASK.loss and programs.is_gold():
        _list_brackets(tree, reaches, PLACES)
    for first in range(0, n * (n + 1) // 2, PLACES):
        place = first + tl.arange(0, PLACES)
        i, j, inside = _span(place, n)
        real = total(_real_scores, tree, L, place, LABELS, TASK)
        unlabelled = _scores(tree, empty, place, flag(empty >= 0), TASK)
        if TASK.loss and programs.is_gold():
            crosses = _crosses(reaches, i, j, n)
            real = tl.where(crosses, NEVER, real)
            unlabelled = tl.where(crosses, NEVER, unlabelled)
        tl.store(reals + (j - i) * n + i, real, inside)
        tl.store(empties + (j - i) * n + i, unlabelled, inside)
    tl.debug_barrier()

    for w in range(n):
        for first in range(0, n - w, TASK.columns):
            start = first + tl.arange(0, TASK.columns)
            cell = w * n + start
            fits = start < n - w
            joined = tl.where(w > 0, join(children, w, start, TASK), 0.0)
            labelled = tl.load(reals + cell, fits, NEVER)
            any_label = plus(labelled, tl.load(empties + cell, fits, NEVER), TASK)
            tl.store(joins + cell, joined, fits)
            tl.store(children.left + cell, joined + tl.where(w > 0, labelled, any_label), fits)
            tl.store(children.right + cell, joined + any_label, fits)
        tl.debug_barrier()

    root = children.right + (n - 1) * n
    if programs.finish(call, work, tl.load(root, n > 0, 0.0), out, (N * N * L,), TASK):
        add(root + children.uses, (n > 0).to(tl.float32))
        tl.debug_barrier()
        _outside(children, joins, TASK)
        _share_labels(tree, children, reals, empties, TASK, LABELS, PLACES)


@triton.jit
def _outside(children: Children, joins: Pointer, TASK: tl.constexpr) -> None:
    n = children.n
    for spare in range(n - 1):
        w = n - 1 - spare
        for first in range(0, n - w, TASK.columns):
            i = first + tl.arange(0, TASK.columns)
            fits = i < n - w
            used = tl.load(children.left + children.uses + w * n + i, fits, 0.0)
            used += tl.load(children.right + children.uses + w * n + i, fits, 0.0)
            share(children, w, i, tl.load(joins + w * n + i, fits, 0.0), used, TASK)
        tl.debug_barrier()


@triton.jit
def _share_labels(
    tree: _Tree,
    children: Children,
    reals: Pointer,
    empties: Pointer,
    TASK: tl.constexpr,
    LABELS: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    n = tree.n
    for first in range(0, n * (n + 1) // 2, PLACES):
        place = first + tl.arange(0, PLACES)
        i, j, inside = _span(place, n)
        cell = (j - i) * n + i
        as_left = tl.load(children.left + children.uses + cell, inside, 0.0)
        may_be_empty = tl.load(children.right + children.uses + cell, inside, 0.0) + tl.where(i == j, as_left, 0.0)
        real = tl.load(reals + cell, inside, NEVER)
        empty = tl.load(empties + cell, inside, NEVER)
        if TASK.summed:
            any_label = finite(plus(real, empty, TASK))
            as_empty = may_be_empty * exp(empty - any_label, TASK)
            as_real = may_be_empty * exp(real - any_label, TASK)
        else:
            as_empty = tl.where(empty > real, may_be_empty, 0.0)
            as_real = may_be_empty - as_empty
        _write(tree, tree.empty, place, as_empty, TASK)
        divide(_real_scores, _write, tree, tree.L, place, real, as_real + tl.where(i == j, 0.0, as_left), LABELS, TASK)


def _solve(tree: SpanTree, task: Task, labels: Tensor | None) -> Found | None:
    _, width, _, count = tree._like.shape
    empty = IGNORED.value if tree.empty_label is None else int(tree.empty_label)
    spans = contiguous_rows(tree, "spans", tree._like, (width, width, max(count, empty + 1)))
    arguments = spans, contiguous_rows(tree, "lengths", tree.lengths), width, count, empty
    return run_programs(_trees, tree, task, labels, 7 * width**2 + width, *arguments, **label_tile(count, task))


register(
    SpanTree,
    _solve,
    example=lambda tree, scores: SpanTree(scores(2, 5, 5, tree._like.shape[3]), [5, 3], tree.empty_label),
    variant=lambda tree: label_tile(tree._like.shape[3], Task())["LABELS"],
)
