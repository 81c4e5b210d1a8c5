"""Inside-outside over a list of rules in Triton, a width at a time.

A tile has splits as its rows, and pairs of a span and a rule as its columns. The rules are in any order, so their sum
for each parent is made with atomics, in two rounds: its maximum, and then its mass or the number of its best rule.
"""

import math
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
    fill,
    finite,
    kernel,
    log,
    total,
)
from structeg.structures.backends import programs
from structeg.structures.backends.on_gpu import MOST_PLACES, Found, contiguous_rows, register, rows_of, run_programs
from structeg.structures.backends.programs import Link, give_once, paths
from structeg.structures.backends.self_check import Scorer
from structeg.structures.common.checks import check_shape
from structeg.structures.grammar.structure import WCFG

_MOST_DENSE_RULES = 2048  # A program has one multiprocessor. With more rules, `matmul` gains by using them all.


class _Grammar(NamedTuple):
    rules: Pointer
    triples: Pointer | None  # the rule index; None if the rules are dense
    splits: Pointer | None  # or None
    chart: Pointer  # [last − first, first, S], at the workspace's start
    uses: Scalar  # how far behind the chart its marginals lie
    tops: Pointer  # like the chart: the sums over the rules
    masses: Pointer
    rule_uses: Pointer
    split_uses: Pointer
    n: Scalar
    NT: Scalar
    S: Scalar
    R: Scalar


class _Columns(NamedTuple):
    """Each column of a tile is a span and a rule."""

    w: Scalar
    i: Tile
    rule: Tile
    parent: Tile
    left: Tile
    right: Tile
    inside: Tile


@triton.jit
def _tile(g: _Grammar, w: Scalar, first: Scalar, TASK: tl.constexpr) -> _Columns:
    column = first + tl.arange(0, TASK.columns)
    i = column // g.R
    rule = column % g.R
    if g.triples is None:
        parent = rule // (g.S * g.S)
        left = rule // g.S % g.S
        right = rule % g.S
        inside = i < g.n - w
    else:
        a = tl.load(g.triples + 3 * rule)
        b = tl.load(g.triples + 3 * rule + 1)
        c = tl.load(g.triples + 3 * rule + 2)
        is_valid = (a >= 0) & (a < g.NT) & (b >= 0) & (b < g.S) & (c >= 0) & (c < g.S)
        programs.note_unsound(g.chart, ~is_valid)
        parent = a.to(tl.int32)
        left = b.to(tl.int32)
        right = c.to(tl.int32)
        inside = is_valid & (i < g.n - w)
    return _Columns(w, i, rule, parent, left, right, inside)


@triton.jit
def _cell(g: _Grammar, w: Tile, i: Tile, symbol: Tile) -> Tile:
    return (w * g.n + i) * g.S + symbol


@triton.jit
def _children(g: _Grammar, tile: _Columns, a: Tile) -> tl.tuple:
    """Return the cells of the two children, and the split's."""
    i = tile.i[None, :]
    left = _cell(g, a, i, tile.left[None, :])
    right = _cell(g, tile.w - 1 - a, i + a + 1, tile.right[None, :])
    return g.chart + left, g.chart + right, (i + a) * g.NT + tile.parent[None, :]


@triton.jit
def _splits(given: tl.tuple, a: Tile, _: Tile, TASK: tl.constexpr) -> Tile:
    g, tile = given
    left, right, split = _children(g, tile, a)
    inside = (a < tile.w) & tile.inside[None, :]
    terms = tl.load(left, inside, NEVER) + tl.load(right, inside, NEVER)
    if g.splits is not None:
        terms += programs.read(g.chart, g.splits + split, inside, TASK)
    return terms


@triton.jit
def _give(given: tl.tuple, a: Tile, _: Tile, shares: Tile, TASK: tl.constexpr) -> None:
    g, tile = given
    left, right, split = _children(g, tile, a)
    add(left + g.uses, shares)
    add(right + g.uses, shares)
    if g.splits is not None:
        add(g.split_uses + split, shares)


@triton.jit
def _by_rule(g: _Grammar, tile: _Columns, TASK: tl.constexpr) -> tl.tuple:
    """Return the sum over the splits, that with the rule's score, and the parent's cell."""
    joined = total(_splits, (g, tile), tile.w, tile.rule, TASK.rows, TASK)
    scored = joined + programs.read(g.chart, g.rules + tile.rule, tile.inside, TASK)
    return joined, scored, _cell(g, tile.w, tile.i, tile.parent)


@triton.jit
def _inside(g: _Grammar, TASK: tl.constexpr) -> None:
    """Run the inside pass on a chart that comes with each labelled span's score."""
    for w in range(1, g.n):
        for first in range(0, (g.n - w) * g.R, TASK.columns):
            _, scored, cell = _by_rule(g, _tile(g, w, first, TASK), TASK)
            tl.atomic_max(g.tops + cell, scored + 0.0, scored > NEVER, sem="relaxed")
        tl.debug_barrier()
        for first in range(0, (g.n - w) * g.R, TASK.columns):
            tile = _tile(g, w, first, TASK)
            _, scored, cell = _by_rule(g, tile, TASK)
            top = tl.load(g.tops + cell, scored > NEVER, 0.0)
            if TASK.summed:
                add(g.masses + cell, exp(scored - top, TASK))
            else:
                tl.atomic_max(g.masses + cell, tile.rule.to(tl.float64), scored == top, sem="relaxed")
        tl.debug_barrier()
        for first in range(0, (g.n - w) * g.S, TASK.columns):
            place = first + tl.arange(0, TASK.columns)
            fits = place < (g.n - w) * g.S
            cells = _cell(g, w, 0, place)
            value = tl.load(g.chart + cells, fits, NEVER) + tl.load(g.tops + cells, fits, NEVER)
            if TASK.summed:
                value += log(tl.load(g.masses + cells, fits, 0.0))
            tl.debug_barrier()
            tl.store(g.chart + cells, value, fits)
        tl.debug_barrier()


@triton.jit
def _outside(g: _Grammar, TASK: tl.constexpr) -> None:
    for spare in range(g.n - 1):
        w = g.n - 1 - spare
        tl.debug_barrier()
        for first in range(0, (g.n - w) * g.R, TASK.columns):
            tile = _tile(g, w, first, TASK)
            used = tl.load(g.chart + g.uses + _cell(g, w, tile.i, tile.parent), tile.inside, 0.0)
            if tl.max(used, 0) > 0:
                joined, scored, cell = _by_rule(g, tile, TASK)
                mass = tl.load(g.masses + cell, used > 0, 1.0)
                if TASK.summed:
                    top = tl.load(g.tops + cell, used > 0, 0.0)
                    used *= exp(tl.where(used > 0, scored - finite(top), NEVER), TASK) / mass
                else:
                    used = tl.where(mass == tile.rule, used, 0.0)
                add(g.rule_uses + tile.rule, used)
                divide(_splits, _give, (g, tile), w, tile.rule, joined, used, TASK.rows, TASK)
    tl.debug_barrier()


@triton.jit
def _labelled_spans(g: _Grammar, first: Scalar, N: Scalar, TASK: tl.constexpr) -> tl.tuple:
    """Return a run of cells, with each one's span, symbol, and offsets among the terminals and the spans."""
    cell = first + tl.arange(0, TASK.columns)
    symbol = cell % g.S
    i = cell // g.S % g.n
    w = cell // g.S // g.n
    inside = i + w < g.n
    terminal = tl.where(inside & (w == 0) & (symbol >= g.NT), i * (g.S - g.NT) + symbol - g.NT, -1)
    span = tl.where(inside & (w > 0) & (symbol < g.NT), (i * N + i + w) * g.NT + symbol, -1)
    return cell, i * N + i + w, symbol, terminal, span


@triton.jit
def _count_labels(labels: Pointer, N: Scalar) -> Scalar:
    found = tl.zeros([1024], tl.int32)
    for first in range(0, N * N, 1024):
        place = first + tl.arange(0, 1024)
        found += (tl.load(labels + place, place < N * N, IGNORED) != IGNORED).to(tl.int32)
    return tl.sum(found, 0)


@kernel
def _grammars(
    call: programs.Call,
    out: tl.tuple,
    size: int,
    scores: tl.tuple,
    strides: tl.tuple,
    index: Pointer,
    lengths: Pointer,
    N: int,
    NT: int,
    S: int,
    R: int,
    rooted: int,
    split_count: int,
    TASK: tl.constexpr,
) -> None:
    """Solve one sentence. `scores` are as in `GrammarParts`, and the first `rooted` symbols may be roots."""
    b = programs.example()
    chart = programs.begin(call, size)
    n = programs.length(chart, lengths, N)
    cells = n * n * S
    labels = call.labels + b * N * N
    splits = None if scores[4] is None else scores[4] + b * strides[4]
    tops = chart + 2 * cells
    rule_uses = chart + 4 * cells
    rules = scores[1] + b * strides[1]
    g = _Grammar(rules, index, splits, chart, cells, tops, tops + cells, rule_uses, rule_uses + R, n, NT, S, R)
    if TASK.loss and programs.is_gold():
        programs.note_wrong(chart, _count_labels(labels, N) != tl.maximum(2 * n - 1, 0))

    fill(tops, cells, NEVER)
    for first in range(0, cells, TASK.columns):
        cell, place, symbol, terminal, span = _labelled_spans(g, first, N, TASK)
        labelled = tl.maximum(
            programs.read(chart, scores[0] + b * strides[0] + terminal, terminal >= 0, TASK),
            programs.read(chart, scores[3] + b * strides[3] + span, span >= 0, TASK),
        )
        if TASK.loss:
            agrees = symbol == tl.load(labels + place, (terminal >= 0) | (span >= 0), IGNORED)
            labelled = programs.beside_gold(labelled, agrees, ~agrees, TASK)
        tl.store(chart + cell, labelled, cell < cells)
    tl.debug_barrier()
    _inside(g, TASK)

    roots = scores[2] + b * strides[2]
    closing = Link(
        chart, chart + _cell(g, n - 1, 0, 0), cells, roots, out[2] + b * rooted, tl.where(n > 0, rooted, 0), 1
    )
    value = tl.where(n > 0, programs.single_total(paths, closing, rooted, TASK), 0.0)
    sizes = N * (S - NT), R, rooted, N * N * NT, split_count
    if programs.finish(call, chart, value, out, sizes, TASK) & (n > 0):
        programs.single_divide(paths, give_once, closing, rooted, value, TASK)
        _outside(g, TASK)
        for first in range(0, cells, TASK.columns):
            cell, place, symbol, terminal, span = _labelled_spans(g, first, N, TASK)
            used = tl.load(chart + cells + cell, cell < cells, 0.0)
            programs.write(out[0] + b * sizes[0] + terminal, tl.where(terminal >= 0, used, 0.0), TASK)
            programs.write(out[3] + b * sizes[3] + span, tl.where(span >= 0, used, 0.0), TASK)
            programs.write_label(labels + place, symbol, used, TASK)
        programs.write_all(out[1] + b * R, rule_uses, R, TASK)
        if splits is not None:
            programs.write_all(out[4] + b * split_count, g.split_uses, split_count, TASK)


def _solve(grammar: WCFG, task: Task, labels: Tensor | None) -> Found | None:
    terminals, _, roots, _, splits = grammar._scores
    width = terminals.shape[1]
    count = grammar._count
    symbols = grammar._symbols
    rules = math.prod(grammar._rule_shape)
    rooted = count if roots.shape[-1] == count else symbols
    split_rows = width if splits is None or splits.shape[1] == width else width - 1
    if width * rules > MOST_PLACES or not split_rows:
        return None
    shapes = (width, symbols - count), grammar._rule_shape, (rooted,), (width, width, count), (split_rows, count)
    rows = [
        (None, 0) if part is None else rows_of(grammar, name, part, shape)
        for name, part, shape in zip(grammar._scores._fields, grammar._scores, shapes)
    ]
    index = grammar.rule_index
    if index is not None:
        check_shape("rule_index", index.shape, (rules, 3))
        index = index.contiguous()
    sizes = width, count, symbols, rules, rooted, split_rows * count
    arguments = *zip(*rows), index, contiguous_rows(grammar, "lengths", grammar.lengths), *sizes
    size = 4 * width * width * symbols + rules + width * count
    task = task._replace(rows=max(task.rows // 4, 1), columns=task.columns * 4)
    return run_programs(_grammars, grammar, task, labels, size, *arguments)


def _example(grammar: WCFG, scores: Scorer) -> WCFG:
    splits = None if grammar._scores.splits is None else scores(2, 3, 2)
    dense = WCFG(scores(2, 4, 2), scores(2, 4, 4), scores(2), [4, 3], scores(2, 4, 4, 2), splits)
    if grammar.rule_index is None:
        return dense
    terminals, rules, roots, spans, _ = dense._scores
    return WCFG(terminals, rules.flatten(), roots, [4, 3], spans, splits, dense._rules())


register(
    WCFG,
    _solve,
    _example,
    variant=lambda grammar: (grammar.rule_index is None, grammar._scores.splits is None),
    suits=lambda grammar: grammar.rule_index is not None or math.prod(grammar._rule_shape) <= _MOST_DENSE_RULES,
)
