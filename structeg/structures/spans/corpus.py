"""A corpus of span trees with factored scores, for the fused kernels. Label 0 is the empty one.

The parts have 16 columns, and the labels fill G rows. Label l over words i to j scores the sum of:

    word i's first G rows, at l      word j's last G rows, at l      the span's one row, at l mod 16
    G more rows at l, if the span is a gold constituent. They have no weights, and let θ hold the cost.

So the feature matrix's blocks are the words, the spans by first and then last word, and the gold constituents in
that order.
"""

import math
from typing import NamedTuple

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline
from structeg.kernels.semirings import LOG, MAX
from structeg.kernels.simd import LANES, Vector, above, largest, load, maximum, splat, store, total, where
from structeg.kernels.vectors import NEGLIGIBLE, NEVER, exp, fill, first
from structeg.structures.corpus import register
from structeg.structures.spans import cpu


class SpanTrees(NamedTuple):
    starts: Array  # [sentences + 1]: each one's first span
    labels: Array  # int8 [spans]: the binarised gold trees with −1 for no span, or where decoding writes
    choices: int  # the number of labels
    annotated: bool  # whether `labels` are gold


@inline
def _shape(trees: SpanTrees, i: int) -> tuple[int, int]:
    """Return the sentence's length, and G."""
    return int(math.sqrt(2 * (trees.starts[i + 1] - trees.starts[i]))), (trees.choices + LANES - 1) // LANES


@allocating
def workspace(trees: SpanTrees, rows: int) -> cpu.Charts:
    return cpu.new_charts(int(math.sqrt(2 * rows)) + 1)


@helper
def constrain(trees: SpanTrees, i: int, out: Array) -> None:
    n, groups = _shape(trees, i)
    fill(out, 0, len(out), 0.0)
    for word in range(n):
        store(out, (2 * groups * word + groups - 1, 0), where(first(trees.choices - (groups - 1) * LANES), 0.0, NEVER))


@inline
def _add(out: Array, rows: tuple[int, int, int, int], group: int, amounts: Vector) -> None:
    """Add to a span's start, end, single and gold `rows`. The last is −1 if it has none."""
    for row in (rows[0] + group, rows[1] + group, rows[2]):
        store(out, (row, 0), load(out, (row, 0)) + amounts)
    if rows[3] >= 0:
        store(out, (rows[3] + group, 0), load(out, (rows[3] + group, 0)) + amounts)


@inline
def _scores(parts: Array, rows: tuple[int, int, int, int], group: int) -> Vector:
    scores = load(parts, (rows[0] + group, 0)) + load(parts, (rows[1] + group, 0)) + load(parts, (rows[2], 0))
    return scores + load(parts, (rows[3] + group, 0)) if rows[3] >= 0 else scores


@inline
def _real(parts: Array, rows: tuple[int, int, int, int], group: int) -> Vector:
    return where(0 if group else 1, NEVER, _scores(parts, rows, group))


@inline
def _rows(n: int, groups: int, begin: int, end: int, span: int, marks: int, marked: bool) -> tuple[int, int, int, int]:
    words = 2 * groups * n
    return (
        2 * groups * begin,
        2 * groups * end + groups,
        words + span,
        words + n * (n + 1) // 2 + marks * groups if marked else -1,
    )


@helper
def annotate(trees: SpanTrees, i: int, gold: Array, cost: Array) -> None:
    """Write the gold indicator and the cost ℓ, which is 1 − 2·gold on the labels that are not empty."""
    n, groups = _shape(trees, i)
    span = 0
    marks = 0
    for begin in range(n):
        fill(cost, 2 * groups * begin, 2 * groups * begin + groups, 1.0)
        cost[2 * groups * begin, 0] = 0.0
        for end in range(begin, n):
            label = trees.labels[trees.starts[i] + span]
            if label >= 0:
                rows = _rows(n, groups, begin, end, span, marks, label > 0)
                _add(gold, rows, label // LANES, where(1 << label % LANES, 1.0, 0.0))
                if label:
                    cost[rows[3] + label // LANES, label % LANES] = -2.0
                    marks += 1
            span += 1


@helper
def _solve(trees: SpanTrees, i: int, parts: Array, charts: cpu.Charts, semiring: int, wanted: bool) -> float:
    n, groups = _shape(trees, i)
    span = 0
    marks = 0
    for begin in range(n):
        for end in range(begin, n):
            marked = trees.annotated and trees.labels[trees.starts[i] + span] > 0
            rows = _rows(n, groups, begin, end, span, marks, marked)
            best = splat(NEVER)
            mass = splat(0.0)
            for group in range(groups):
                best = maximum(_real(parts, rows, group), best)
            top = charts.top[end - begin, begin] = largest(best)
            charts.empty[end - begin, begin] = total(where(1, _scores(parts, rows, 0), 0.0))
            if semiring == LOG and top > NEVER:
                for group in range(groups):
                    shifted = _real(parts, rows, group) - top
                    if above(shifted, NEGLIGIBLE):
                        mass += exp(shifted)
            charts.mass[end - begin, begin] = total(mass)
            span = span + 1
            if marked:
                marks = marks + 1
    return cpu.infer(n, charts, semiring, wanted)


@inline
def _best_label(parts: Array, rows: tuple[int, int, int, int], top: float) -> int:
    group = lane = 0
    while above(top, _real(parts, rows, group)) == first(LANES):
        group += 1
    lanes = ~above(top, _real(parts, rows, group))
    while not lanes >> lane & 1:
        lane += 1
    return group * LANES + lane


@helper
def infer(trees: SpanTrees, i: int, parts: Array, charts: cpu.Charts, out: Array, semiring: int, wanted: bool) -> float:
    value = _solve(trees, i, parts, charts, semiring, wanted)
    if not wanted:
        return value
    n, groups = _shape(trees, i)
    span = 0
    marks = 0
    fill(out, 0, len(parts), 0.0)
    for begin in range(n):
        for end in range(begin, n):
            marked = trees.annotated and trees.labels[trees.starts[i] + span] > 0
            rows = _rows(n, groups, begin, end, span, marks, marked)
            place = (end - begin, begin)
            if charts.empty_use[place]:
                _add(out, rows, 0, where(1, charts.empty_use[place], 0.0))
            if charts.solid_use[place] and semiring == MAX:
                label = _best_label(parts, rows, charts.top[place])
                _add(out, rows, label // LANES, where(1 << label % LANES, 1.0, 0.0))
            if semiring == LOG and charts.solid_use[place] > 1e-18:
                for group in range(groups):
                    shifted = _real(parts, rows, group) - charts.solid[place]
                    if above(shifted, NEGLIGIBLE):
                        _add(out, rows, group, exp(shifted) * charts.solid_use[place])
            span = span + 1
            if marked:
                marks = marks + 1
    return value


@helper
def decode(trees: SpanTrees, i: int, parts: Array, charts: cpu.Charts) -> float:
    n, groups = _shape(trees, i)
    span = 0
    value = _solve(trees, i, parts, charts, MAX, True) if n else 0.0
    for begin in range(n):
        for end in range(begin, n):
            label = -1
            place = (end - begin, begin)
            if charts.solid_use[place]:
                label = _best_label(parts, _rows(n, groups, begin, end, span, 0, False), charts.top[place])
            trees.labels[trees.starts[i] + span] = 0 if charts.empty_use[place] else label
            span += 1
    return value


register(SpanTrees, workspace=workspace, constrain=constrain, annotate=annotate, infer=infer, decode=decode)
