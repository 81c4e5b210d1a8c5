"""What the Triton kernels of structures share: their start, their end and two steps. `on_gpu.py` launches them.

One program solves one example. For a loss a second one runs beside it, the *gold* program, which sees only the parts
that agree with the labels. Its value is the gold score and its marginals are the gold indicator, so both programs add
into the same outputs, with opposite signs. Labels that form no structure leave it none, which makes the loss +inf.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from structeg.kernels.tiles import (
    INFINITE,
    NEVER,
    Pointer,
    Scalar,
    Tile,
    add,
    divide,
    fill,
    flag,
    load_scores,
    nan_if,
    total,
)

FLAGS = tl.constexpr(2)  # They lie before a program's workspace.


class Call(NamedTuple):
    labels: Pointer  # the gold ones, or the best ones to write over −100
    results: Pointer  # the values [B]
    totals: Pointer | None  # [B,2] in float64, zeroed: a loss so far, and how many programs have added to it
    workspaces: Pointer  # in float64


@triton.jit
def example() -> Scalar:
    return tl.program_id(0).to(tl.int64)


@triton.jit
def is_gold() -> Scalar:
    return tl.program_id(1) == 1


@triton.jit
def begin(call: Call, size: Scalar) -> Pointer:
    """Return this program's workspace, zeroed."""
    work = call.workspaces + (example() * tl.num_programs(1) + tl.program_id(1)) * (size + FLAGS)
    fill(work, size + FLAGS, 0.0)
    tl.debug_barrier()
    return work + FLAGS


@triton.jit
def note_unsound(work: Pointer, unsound: Tile) -> None:
    """Make the example's value NaN if any lane is true."""
    add(work - 1, unsound.to(tl.float32))


@triton.jit
def note_wrong(work: Pointer, wrong: Tile) -> None:
    """Mark the example's labels as wrong if any lane is true."""
    add(work - 2, wrong.to(tl.float32))


@triton.jit
def length(work: Pointer, lengths: Pointer, most: Scalar) -> Scalar:
    """Return the example's length, clamped so that it is safe as a bound where nothing has checked it."""
    given = tl.load(lengths + example())
    clamped = tl.minimum(tl.maximum(given, 0), most)
    note_unsound(work, clamped != given)
    return clamped.to(tl.int32)


@triton.jit
def read(work: Pointer, pointers: Pointer, inside: Tile, TASK: tl.constexpr) -> Tile:
    """Load scores in float64. NaN and +inf are noted, since comparisons would pass over them."""
    scores = load_scores(pointers, inside, TASK)
    is_sound = scores < INFINITE
    note_unsound(work, ~is_sound)
    return tl.where(is_sound, scores, NEVER).to(tl.float64)


@triton.jit
def beside_gold(scores: Tile, agrees: Tile, cost: Tile, TASK: tl.constexpr) -> Tile:
    """Return the scores as this program of a loss sees them."""
    if TASK.cost:
        scores += cost.to(tl.float64)
    return tl.where(agrees | flag(~is_gold()), scores, NEVER)


@triton.jit
def write(pointers: Pointer, marginals: Tile, TASK: tl.constexpr) -> None:
    """Add the marginals to the output, once for each part. Two programs' sum is the same in either order."""
    if TASK.gradient:
        add(pointers, tl.where(is_gold(), -marginals, marginals))


@triton.jit
def write_all(out: Pointer, marginals: Pointer, size: Scalar, TASK: tl.constexpr) -> None:
    """Write the marginals that have been added up in the workspace."""
    for first in range(0, size, 1024):
        places = first + tl.arange(0, 1024)
        write(out + places, tl.load(marginals + places, places < size, 0.0), TASK)


@triton.jit
def write_label(pointers: Pointer, labels: Tile, marginals: Tile, TASK: tl.constexpr) -> None:
    if TASK.decode:
        pointers, marginals = tl.broadcast(pointers, marginals)
        tl.store(pointers, labels, marginals > 0)


@triton.jit
def single_total(TERMS: tl.constexpr, given: tl.tuple, count: Scalar, TASK: tl.constexpr) -> Scalar:
    """Return the `total` of one column, as a scalar."""
    return tl.max(total(TERMS, given, count, tl.arange(0, 1), TASK.columns, TASK), 0)


@triton.jit
def single_divide(
    TERMS: tl.constexpr, GIVE: tl.constexpr, given: tl.tuple, count: Scalar, value: Scalar, TASK: tl.constexpr
) -> None:
    """Start a backward pass, where the `single_total` is the structure's value."""
    one = tl.full([1], 1.0, tl.float64)
    divide(TERMS, GIVE, given, count, tl.arange(0, 1), one * value, one, TASK.columns, TASK)


@triton.jit
def finish(call: Call, work: Pointer, value: Scalar, out: tl.tuple, sizes: tl.tuple, TASK: tl.constexpr) -> Scalar:
    """Write the value, and return whether a backward pass follows. `out` has marginals of these `sizes` a row."""
    tl.debug_barrier()
    value = tl.where(tl.load(work - 2) > 0, NEVER, value)
    value = nan_if(tl.load(work - 1) > 0, value)
    if TASK.loss:
        totals = call.totals + 2 * example()
        tl.atomic_add(totals, tl.where(is_gold(), -value, tl.where(value == NEVER, 0.0, value)))
        if tl.atomic_add(totals + 1, 1.0) > 0:
            tl.store(call.results + example(), tl.atomic_add(totals, 0.0))
    else:
        tl.store(call.results + example(), value)
        if TASK.gradient:
            for field in tl.static_range(len(out)):
                fill(out[field] + example() * sizes[field], tl.where(value == value, 0, sizes[field]), value)
    return (value > NEVER) & (TASK.gradient or TASK.decode)


class Link(NamedTuple):
    """A link is the step that chains and segments share: entry(j) = ⊕_i α(i) ⊗ scores(i, j)."""

    work: Pointer
    alpha: Pointer  # [K]
    uses: Scalar  # how far behind α its marginals lie
    scores: Pointer | None  # [K, columns], or None for zeros
    out: Pointer | None  # for the scores' marginals
    K: Scalar
    columns: Scalar


@triton.jit
def paths(link: Link, i: Tile, j: Tile, TASK: tl.constexpr) -> Tile:
    terms = tl.where(j < link.columns, tl.load(link.alpha + i, i < link.K, NEVER), NEVER)
    if link.scores is not None:
        terms += read(link.work, link.scores + i * link.columns + j, (i < link.K) & (j < link.columns), TASK)
    return terms


@triton.jit
def give_once(link: Link, i: Tile, j: Tile, shares: Tile, TASK: tl.constexpr) -> None:
    """Hand the shares on to α and to scores that no other step has."""
    add(link.alpha + link.uses + i, tl.sum(shares, 1)[:, None])
    if link.scores is not None:
        write(link.out + i * link.columns + j, shares, TASK)


@triton.jit
def give_again(link: Link, i: Tile, j: Tile, shares: Tile, TASK: tl.constexpr) -> None:
    """Hand the shares on to α and to scores that all steps share. Their marginals add up in the workspace."""
    add(link.alpha + link.uses + i, tl.sum(shares, 1)[:, None])
    if TASK.gradient:
        add(link.out + i * link.columns + j, shares)


class Children(NamedTuple):
    """These charts take the step of `charts.py`: join(w, i) = ⊕_a left[a, i] ⊗ right[w − 1 − a, i + a + 1]."""

    left: Pointer  # a chart [last − first, first] of n × n
    right: Pointer
    n: Scalar
    uses: Scalar  # how far behind a chart its marginals lie


@triton.jit
def _places(given: tl.tuple, a: Tile, i: Tile) -> tl.tuple:
    children, w = given
    return children.left + a * children.n + i, children.right + (w - 1 - a) * children.n + i + a + 1


@triton.jit
def _splits(given: tl.tuple, a: Tile, i: Tile, TASK: tl.constexpr) -> Tile:
    children, w = given
    left, right = _places(given, a, i)
    inside = (a < w) & (i < children.n - w)
    return tl.load(left, inside, NEVER) + tl.load(right, inside, NEVER)


@triton.jit
def _give(given: tl.tuple, a: Tile, i: Tile, shares: Tile, TASK: tl.constexpr) -> None:
    left, right = _places(given, a, i)
    add(left + given[0].uses, shares)
    add(right + given[0].uses, shares)


@triton.jit
def join(children: Children, w: Scalar, i: Tile, TASK: tl.constexpr) -> Tile:
    return total(_splits, (children, w), w, i, TASK.rows, TASK)


@triton.jit
def share(children: Children, w: Scalar, i: Tile, joined: Tile, used: Tile, TASK: tl.constexpr) -> None:
    """Hand the spans' use on to their children."""
    divide(_splits, _give, (children, w), w, i, joined, used, TASK.rows, TASK)
