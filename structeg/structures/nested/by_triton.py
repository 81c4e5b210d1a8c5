"""Nested spans in Triton, by the recursion of `NestedSpans.reduce`: a width at a time, and then a word at a time."""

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
    flag,
    kernel,
    plus,
    total,
)
from structeg.structures.backends import programs
from structeg.structures.backends.on_gpu import Found, contiguous_rows, label_tile, register, run_programs
from structeg.structures.nested.structure import NestedSpans


class _Text(NamedTuple):
    """A text's charts are [first word, width less 1]. The marginals of each lie `uses` places after it."""

    scores: Pointer
    out: Pointer
    labels: Pointer
    spans: Pointer  # at the workspace's start
    below: Pointer
    within: Pointer
    pieces: Pointer
    prefixes: Pointer
    uses: Scalar
    n: Scalar
    W: Scalar
    K: Scalar
    nests: Scalar  # 1, or 0 if the sets are flat
    missed_cost: Tile
    wrong_cost: Tile


@triton.jit
def _is_inside(text: _Text, place: Tile) -> Tile:
    return place // text.W + place % text.W < text.n


@triton.jit
def _scores(text: _Text, label: Tile, place: Tile, TASK: tl.constexpr) -> Tile:
    inside = _is_inside(text, place)
    scores = programs.read(text.spans, text.scores + place * text.K + label, inside & (label < text.K), TASK)
    if TASK.loss:
        agrees = label == tl.load(text.labels + place, inside, IGNORED)
        scores = programs.beside_gold(scores, agrees, tl.where(agrees, -text.missed_cost, text.wrong_cost), TASK)
    return scores


@triton.jit
def _write(text: _Text, label: Tile, place: Tile, shares: Tile, TASK: tl.constexpr) -> None:
    programs.write(text.out + place * text.K + label, shares, TASK)
    programs.write_label(text.labels + place, label, shares, TASK)


@triton.jit
def _children(given: tl.tuple, last: Tile, i: Tile) -> tl.tuple:
    """Return the children of the spans of one extent, by the extent of their last piece."""
    text, extent = given
    left = text.within + i * text.W + extent - 1 - last
    return left, text.pieces + (i + extent - last) * text.W + last, (last < extent) & (i + extent < text.n)


@triton.jit
def _splits(given: tl.tuple, last: Tile, i: Tile, TASK: tl.constexpr) -> Tile:
    left, right, inside = _children(given, last, i)
    return tl.load(left, inside, NEVER) + tl.load(right, inside, NEVER)


@triton.jit
def _give_children(given: tl.tuple, last: Tile, i: Tile, shares: Tile, TASK: tl.constexpr) -> None:
    left, right, _ = _children(given, last, i)
    add(left + given[0].uses, shares)
    add(right + given[0].uses, shares)


@triton.jit
def _last_pieces(text: _Text, extent: Tile, end: Tile, TASK: tl.constexpr) -> Tile:
    i = end - 1 - extent
    inside = (extent < text.W) & (i >= 0)
    return tl.load(text.prefixes + i, inside, NEVER) + tl.load(text.pieces + i * text.W + extent, inside, NEVER)


@triton.jit
def _give_pieces(text: _Text, extent: Tile, end: Tile, shares: Tile, TASK: tl.constexpr) -> None:
    i = end - 1 - extent
    add(text.prefixes + text.uses + i, shares)
    add(text.pieces + text.uses + i * text.W + extent, shares)


@triton.jit
def _inside(text: _Text, TASK: tl.constexpr) -> Scalar:
    for extent in range(tl.minimum(text.W, text.n)):
        for first in range(0, text.n - extent, TASK.columns):
            i = first + tl.arange(0, TASK.columns)
            place = i * text.W + extent
            fits = i + extent < text.n
            span = tl.load(text.spans + place, fits, NEVER)
            splits = tl.where(text.nests > 0, extent, 0)
            below = tl.where(splits > 0, total(_splits, (text, extent), splits, i, TASK.rows, TASK), 0.0)
            optional = plus(span, tl.zeros_like(span), TASK)
            tl.store(text.below + place, below, fits)
            tl.store(text.within + place, below + optional, fits)
            tl.store(text.pieces + place, below + tl.where(extent > 0, span, optional), fits)
        tl.debug_barrier()
    for last in range(text.n):
        end = last + 1 + tl.arange(0, 1)
        tl.store(text.prefixes + end, total(_last_pieces, text, text.W, end, TASK.columns, TASK))
        tl.debug_barrier()
    return tl.load(text.prefixes + text.n)


@triton.jit
def _outside(text: _Text, TASK: tl.constexpr) -> None:
    """Run the outside pass, which leaves each span's probability as the marginal of `spans`."""
    tl.store(text.prefixes + text.uses + text.n, 1.0)
    tl.debug_barrier()
    for back in range(text.n):
        end = text.n - back + tl.arange(0, 1)
        used = tl.load(text.prefixes + text.uses + end)
        divide(_last_pieces, _give_pieces, text, text.W, end, tl.load(text.prefixes + end), used, TASK.columns, TASK)
        tl.debug_barrier()
    widest = tl.minimum(text.W, text.n)
    for spare in range(widest):
        extent = widest - 1 - spare
        for first in range(0, text.n - extent, TASK.columns):
            i = first + tl.arange(0, TASK.columns)
            place = i * text.W + extent
            fits = i + extent < text.n
            span = tl.load(text.spans + place, fits, NEVER)
            as_piece = tl.load(text.pieces + text.uses + place, fits, 0.0)
            as_within = tl.load(text.within + text.uses + place, fits, 0.0)
            present = (
                exp(span - plus(span, tl.zeros_like(span), TASK), TASK) if TASK.summed else tl.where(span > 0, 1, 0)
            )
            spanned = as_within * present + as_piece * tl.where(extent > 0, 1, present)
            tl.store(text.spans + text.uses + place, spanned, fits)
            below = tl.load(text.below + place, fits, 0.0)
            splits = tl.where(text.nests > 0, extent, 0)
            divide(_splits, _give_children, (text, extent), splits, i, below, as_piece + as_within, TASK.rows, TASK)
        tl.debug_barrier()


@triton.jit
def _gold(text: _Text, T: Scalar, PLACES: tl.constexpr) -> Scalar:
    """Score the gold set, which needs no chart. `prefixes` holds the widest span at each word."""
    widths = text.prefixes.to(tl.pointer_type(tl.int32))
    for first in range(0, T * text.W, PLACES):
        place = first + tl.arange(0, PLACES)
        marked = tl.load(text.labels + place, place < T * text.W, IGNORED) != IGNORED
        inside = _is_inside(text, place)
        programs.note_wrong(text.spans, marked & ~inside)
        tl.atomic_max(widths + place // text.W, place % text.W + 1, marked & inside, sem="relaxed")
    tl.debug_barrier()
    scores = tl.zeros([PLACES], tl.float64)
    for first in range(0, text.n * text.W, PLACES):
        place = first + tl.arange(0, PLACES)
        marked = tl.load(text.labels + place, _is_inside(text, place), IGNORED) != IGNORED
        extent = place % text.W
        is_wrong = marked & flag(text.nests == 0) & (tl.load(widths + place // text.W, marked, 0) > extent + 1)
        for step in range(1, text.W):
            width = tl.load(widths + place // text.W + step, marked & (extent >= step), 0)
            is_wrong |= (width > 0) & (flag(text.nests == 0) | (step + width > extent + 1))
        programs.note_wrong(text.spans, is_wrong)
        scores += tl.load(text.spans + place, marked, 0.0)
        tl.store(text.spans + text.uses + place, 1.0, marked)
    return tl.sum(scores, 0)


@kernel
def _texts(
    call: programs.Call,
    out: tl.tuple,
    size: int,
    scores: Pointer,
    lengths: Pointer,
    T: int,
    W: int,
    K: int,
    nests: int,
    missed_cost: tl.float64,
    wrong_cost: tl.float64,
    TASK: tl.constexpr,
    LABELS: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    work = programs.begin(call, size)
    n = programs.length(work, lengths, T)
    spans = programs.example() * T * W
    cells = n * W
    text = _Text(
        scores + spans * K,
        out[0] + spans * K,
        call.labels + spans,
        work,
        work + cells,
        work + 2 * cells,
        work + 3 * cells,
        work + 4 * cells,
        4 * cells + n + 1,
        n,
        W,
        K,
        nests,
        tl.full([1, 1], missed_cost, tl.float64),
        tl.full([1, 1], wrong_cost, tl.float64),
    )

    for first in range(0, cells, PLACES):
        place = first + tl.arange(0, PLACES)
        tl.store(text.spans + place, total(_scores, text, K, place, LABELS, TASK), place < cells)
    tl.debug_barrier()
    if TASK.loss and programs.is_gold():  # noqa: SIM108
        value = _gold(text, T, PLACES)
    else:
        value = _inside(text, TASK)

    if programs.finish(call, work, value, out, (T * W * K,), TASK):
        if not programs.is_gold():
            _outside(text, TASK)
        for first in range(0, cells, PLACES):
            place = first + tl.arange(0, PLACES)
            span = tl.load(text.spans + place, place < cells, NEVER)
            used = tl.load(text.spans + text.uses + place, place < cells, 0.0)
            divide(_scores, _write, text, K, place, span, used, LABELS, TASK)


def _solve(nested: NestedSpans, task: Task, labels: Tensor | None) -> Found | None:
    _, width, widest, count = nested._like.shape
    tensors = (
        contiguous_rows(nested, "spans", nested._like, nested._like.shape[1:]),
        contiguous_rows(nested, "lengths", nested.lengths),
    )
    arguments = *tensors, width, widest, count, int(not nested.flat), nested.missed_cost, nested.wrong_cost
    size = 2 * (4 * width * widest + width + 1)
    return run_programs(_texts, nested, task, labels, size, *arguments, **label_tile(count, task))


register(
    NestedSpans,
    _solve,
    example=lambda nested, scores: NestedSpans(scores(2, 5, 3, nested._like.shape[3]), [5, 3], flat=nested.flat),
    variant=lambda nested: label_tile(nested._like.shape[3], Task())["LABELS"],
)
