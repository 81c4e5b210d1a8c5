"""The two sweeps over a chain of few labels. α and the transitions stay in registers, so a position needs no barrier.

    α_t(j) = emissions_t(j) ⊗ ⊕_i α_{t−1}(i) ⊗ transitions_t(i, j)

α is kept less its maximum, so that float32 is enough. The backward sweep hands each label's marginal to its
predecessors. Both take any stretch of positions. `TASK.rows` is the number of lanes, a power of two from K on.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from structeg.kernels.tiles import IGNORED, INFINITE, NEVER, finite, flag, load_scores, log, nan_if, narrowed

NOTES = tl.constexpr(4)  # vectors that the forward sweep keeps for each position


class Parts(NamedTuple):
    emissions: Any
    transitions: Any
    start: Any
    end: Any


class Row(NamedTuple):
    """A row is one chain. What it lacks may point anywhere."""

    scores: Any  # `Parts`
    mask: Any
    labels: Any
    notes: Any  # [T, NOTES, lanes]
    K: Any
    has_mask: Any
    has_start: Any
    has_end: Any


@triton.jit
def _ends(pointer: tl.tensor, exists: tl.tensor, K: tl.tensor, TASK: tl.constexpr) -> tl.tensor:
    k = tl.arange(0, TASK.rows)
    return tl.where(k < K, narrowed(tl.load(pointer + k, (k < K) & flag(exists), 0.0), TASK), NEVER)


@triton.jit
def _square(K: tl.tensor, TASK: tl.constexpr) -> tl.tuple:
    k = tl.arange(0, TASK.rows)
    return k[:, None] * K + k[None, :], (k < K)[:, None] & (k < K)[None, :]


@triton.jit
def _is_kept(row: Row, t: tl.tensor) -> tl.tensor:
    return flag(tl.load(row.mask + t, row.has_mask, 1) != 0)


@triton.jit
def _label(row: Row, t: tl.tensor, TASK: tl.constexpr) -> tl.tensor:
    """Return the gold label, or K for one that is out of range. Without gold labels it is 0."""
    label = tl.zeros([], tl.int32)
    if TASK.loss:
        given = tl.load(row.labels + t)
        label = tl.where((given >= 0) & (given < row.K), given, row.K).to(tl.int32)
    return label


@triton.jit
def label_before(row: Row, stop: tl.tensor, TASK: tl.constexpr) -> tl.tensor:
    """Return the label of the last position before `stop` that is kept, or −1."""
    last = tl.where(row.has_mask, -1, stop - 1)
    while (stop > 0) & (last < 0):
        t = stop - 1 - tl.arange(0, 256)
        last = tl.max(tl.where(tl.load(row.mask + t, t >= 0, 0) != 0, t, -1), 0)
        stop -= 256
    return tl.where(last >= 0, _label(row, tl.maximum(last, 0), TASK), -1)


@triton.jit
def forward(
    row: Row,
    first: tl.tensor,
    stop: tl.tensor,
    alpha: tl.tensor,
    before: tl.tensor,
    NOTED: tl.constexpr,
    TASK: tl.constexpr,
) -> tl.tuple:
    """Carry α and the label `before` the stretch to its end.

    It also returns what was taken out of α, which is NaN if a score is NaN or +inf, and the gold score.
    """
    k = tl.arange(0, TASK.rows)
    K = row.K
    cells, square = _square(K, TASK)
    opening = _ends(row.scores.start, row.has_start, K, TASK)
    moves = load_scores(row.scores.transitions + cells, square & (not TASK.stepwise), TASK)
    has_unsound_moves = tl.max(tl.where(moves < INFINITE, 0, 1), 0) > 0
    unsound = k < 0
    shift = tl.zeros([], tl.float64)
    gold = tl.full([TASK.rows], 0, tl.float64)
    for t in tl.range(first, stop, num_stages=1 if TASK.double else 3):
        kept = _is_kept(row, t)
        label = _label(row, t, TASK)
        node = load_scores(row.scores.emissions + t * K + k, k < K, TASK)
        transitions = row.scores.transitions
        if TASK.stepwise:
            transitions += (t - 1) * K * K
            moves = load_scores(transitions + cells, square & flag(t > 0), TASK)
            has_unsound_moves = tl.max(tl.where(moves < INFINITE, 0, 1), 0) > 0
        unsound |= kept & (~(node < INFINITE) | tl.where(before < 0, ~(opening < INFINITE), has_unsound_moves))
        if TASK.loss:
            is_known = (before >= 0) & (before < K) & (label < K)
            entering = tl.where(before < 0, opening, load_scores(transitions + before * K + label, is_known, TASK))
            gold += tl.where(kept & (k == label % K), node.to(tl.float64) + tl.where(label < K, entering, NEVER), 0.0)
        if TASK.cost:
            node += tl.where(k == label, 0.0, 1.0)

        paths = alpha[:, None] + moves
        top = tl.max(paths, 0)
        if TASK.summed:
            mass = tl.sum(tl.exp(paths - finite(top)[None, :]), 0)
            entry = top + log(mass)
        else:
            mass = tl.min(tl.where(paths == top[None, :], k[:, None], K), 0).to(alpha.dtype)  # the best predecessor
            entry = top
        if NOTED:
            notes = row.notes + t * NOTES * TASK.rows + k
            tl.store(notes, before.to(alpha.dtype))
            tl.store(notes + TASK.rows, mass)
            if TASK.summed:
                tl.store(notes + 2 * TASK.rows, alpha)
                tl.store(notes + 3 * TASK.rows, finite(top))
        entry = tl.where(before < 0, opening, entry) + node
        peak = tl.max(entry, 0)
        alpha = tl.where(kept, entry - finite(peak), alpha)
        shift += tl.where(kept, peak, 0.0)
        before = tl.where(kept, label, before)
    return alpha, before, nan_if(tl.max(unsound.to(tl.int32), 0) > 0, shift), tl.sum(gold, 0)


@triton.jit
def close(row: Row, alpha: tl.tensor, shift: tl.tensor, last: tl.tensor, TASK: tl.constexpr) -> tl.tuple:
    """Return the value, the gold end score and the last position's marginals, from the last α and label."""
    k = tl.arange(0, TASK.rows)
    closing = tl.where(last < 0, 0.0, _ends(row.scores.end, row.has_end, row.K, TASK))
    final = alpha + closing
    top = tl.max(final, 0)
    if TASK.summed:
        used = tl.exp(final - finite(top))
    else:
        used = (k == tl.min(tl.where(final == top, k, TASK.rows), 0)).to(final.dtype)
    mass = tl.sum(used, 0)
    value = shift + top + log(mass)
    value = nan_if(tl.max(tl.where(closing < INFINITE, 0, 1), 0) > 0, value)
    used = tl.where(value > NEVER, used / tl.maximum(mass, 1.0), nan_if(value != value, 0.0))
    return value, tl.sum(tl.where(k == last, closing, 0.0), 0), used


@triton.jit
def write_end(row: Row, out: Parts, used: tl.tensor, last: tl.tensor, TASK: tl.constexpr) -> None:
    k = tl.arange(0, TASK.rows)
    if TASK.loss:
        used -= tl.where(k == last, 1.0, 0.0)
    tl.store(out.end + k, tl.where(last < 0, 0.0, used), k < row.K)
    tl.store(out.start + k, 0.0, (k < row.K) & flag(last < 0))


@triton.jit
def backward(row: Row, out: Parts, first: tl.tensor, stop: tl.tensor, used: tl.tensor, TASK: tl.constexpr) -> None:
    """Write a stretch's marginals or its best labels, from the marginals at its end."""
    k = tl.arange(0, TASK.rows)
    K = row.K
    cells, square = _square(K, TASK)
    moves = load_scores(row.scores.transitions + cells, square & (not TASK.stepwise), TASK)
    pairs = tl.full([TASK.rows, TASK.rows], 0, used.dtype)
    tl.debug_barrier()
    for back in tl.range(stop - first, num_stages=1 if TASK.double else 3):
        t = stop - 1 - back
        kept = _is_kept(row, t)
        notes = row.notes + t * NOTES * TASK.rows
        before = tl.load(notes).to(tl.int32)
        mass = tl.load(notes + TASK.rows + k)
        is_linked = kept & (before >= 0)
        if TASK.summed:
            if TASK.stepwise:
                moves = load_scores(row.scores.transitions + (t - 1) * K * K + cells, square & flag(t > 0), TASK)
            paths = tl.load(notes + 2 * TASK.rows + k)[:, None] + moves
            pair = tl.exp(paths - tl.load(notes + 3 * TASK.rows + k)[None, :]) * (used / tl.maximum(mass, 1.0))[None, :]
        else:
            pair = tl.where(mass[None, :] == k[:, None], used[None, :], 0.0)
        pair = tl.where(is_linked, pair, 0.0)
        if TASK.decode:
            best = tl.max(tl.where(used > 0, k, IGNORED), 0)
            tl.store(row.labels + t, tl.where(kept, best, IGNORED))
        nodes = used
        used = tl.where(is_linked, tl.sum(pair, 1), used)
        if TASK.loss:
            is_gold = k == _label(row, t, TASK)
            nodes -= tl.where(is_gold, 1.0, 0.0)
            pair -= tl.where(is_linked & (k == before)[:, None] & is_gold[None, :], 1.0, 0.0)
        if TASK.gradient:
            tl.store(out.emissions + t * K + k, tl.where(kept, nodes, 0.0), k < K)
            tl.store(out.start + k, nodes, (k < K) & kept & flag(before < 0))
            if not TASK.stepwise:
                pairs += pair
            else:
                tl.store(out.transitions + (t - 1) * K * K + cells, pair, square & flag(t > 0))
    if TASK.gradient and not TASK.stepwise:
        tl.store(out.transitions + cells, pairs, square)


@triton.jit
def one_hot(label: tl.tensor, TASK: tl.constexpr) -> tl.tensor:
    """Return the α in which only this label is possible."""
    return narrowed(tl.where(tl.arange(0, TASK.rows) == label, 0.0, NEVER), TASK)
