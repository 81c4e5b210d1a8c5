"""Eisner's algorithm in Triton, a width at a time, with the root as a word before the first.

A span hangs from its first word (right) or its last word (left). An open span ends in an arc between those two.

    between = ⊕ right ⊗ left        open = between ⊗ arc
    right = ⊕ open_right ⊗ right  left = ⊕ left ⊗ open_left
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from structeg.kernels.tiles import NEVER, add
from structeg.structures.arcs.structure import DependencyTree
from structeg.structures.arcs.triton_table import Method, register
from structeg.structures.triton_charts import Children, join, share


class _Charts(NamedTuple):
    right: Any
    left: Any
    open_right: Any
    open_left: Any
    between: Any
    of_between: Any  # the children of each kind of span
    of_right: Any
    of_left: Any


@triton.jit
def _charts(table: tl.tensor, m: tl.tensor) -> _Charts:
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
def _inside(table: tl.tensor, n: tl.tensor, multiroot: tl.tensor, TASK: tl.constexpr, _: tl.constexpr) -> tl.tensor:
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
def _outside(table: tl.tensor, n: tl.tensor, multiroot: tl.tensor, TASK: tl.constexpr, _: tl.constexpr) -> None:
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
