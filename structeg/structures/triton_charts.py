"""The step of `charts.py` for Triton kernels: join(w, i) = ⊕_a left[a, i] ⊗ right[w − 1 − a, i + a + 1]."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from structeg.kernels.tiles import NEVER, add, divide, total


class Children(NamedTuple):
    left: Any  # a chart [last − first, first] of n × n
    right: Any
    n: Any
    uses: Any  # how far behind a chart its marginals lie


@triton.jit
def _places(given: tl.tuple, a: tl.tensor, i: tl.tensor) -> tl.tuple:
    children, w = given
    return children.left + a * children.n + i, children.right + (w - 1 - a) * children.n + i + a + 1


@triton.jit
def _splits(given: tl.tuple, a: tl.tensor, i: tl.tensor, TASK: tl.constexpr) -> tl.tensor:
    children, w = given
    left, right = _places(given, a, i)
    inside = (a < w) & (i < children.n - w)
    return tl.load(left, inside, NEVER) + tl.load(right, inside, NEVER)


@triton.jit
def _give(given: tl.tuple, a: tl.tensor, i: tl.tensor, shares: tl.tensor, TASK: tl.constexpr) -> None:
    left, right = _places(given, a, i)
    add(left + given[0].uses, shares)
    add(right + given[0].uses, shares)


@triton.jit
def join(children: Children, w: tl.tensor, i: tl.tensor, TASK: tl.constexpr) -> tl.tensor:
    return total(_splits, (children, w), w, i, TASK.rows, TASK)


@triton.jit
def share(
    children: Children, w: tl.tensor, i: tl.tensor, joined: tl.tensor, used: tl.tensor, TASK: tl.constexpr
) -> None:
    """Hand the spans' use on to their children."""
    divide(_splits, _give, (children, w), w, i, joined, used, TASK.rows, TASK)
