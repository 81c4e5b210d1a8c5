"""Forward-backward and Viterbi for one chain.

A chain of T ≥ 1 positions and K labels is one matrix of *parts*, with rows padded by −inf:

    T rows       emissions
    S·K rows     transitions, from → to: one shared matrix (S = 1), or one for each step (S = T − 1)
    2 rows       start and end scores

Marginals come in the same layout.
"""

import math
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline
from structeg.kernels.semirings import LOG, MAX
from structeg.kernels.simd import LANES, Vector, above, largest, load, maximum, splat, store, total, where
from structeg.kernels.vectors import NEGLIGIBLE, NEVER, aligned, exp, fill, finite, log, multiply, padded, peak

# Underflow takes at most 1e-286 from an entry of the rescaled forward vector, and the backward vector says how much
# that entry is worth. While no worth passes _MOST the result is exact. _FLOOR keeps the backward vector an upper
# bound when it underflows in turn.
_MOST = 1e130
_FLOOR = 1e-150
_NOISE = 1e-100
_HARMLESS = math.log(1e150)  # While Kᵀ over the rescaled partition is below this, underflow cannot matter.


class Scratch(NamedTuple):
    factors: Array  # the parts, exponentiated
    forward: Array
    backward: Array
    flipped: Array  # a transition matrix, to → from
    scales: Array
    path: Array


@allocating
def scratch(rows: int, length: int, label_count: int) -> Scratch:
    """Allocate room for any chain of up to `rows` rows of parts and `length` positions."""
    width = padded(label_count)
    return Scratch(
        aligned(rows, width),
        aligned(length, width),
        aligned(length, width),
        aligned(label_count, width),
        aligned(1, length + 1)[0],
        np.zeros(length + 1, np.int64),
    )


@inline
def step_row(parts: Array, length: int, label_count: int, t: int) -> int:
    """Return the first row of the transitions that enter position t."""
    return length if len(parts) == length + label_count + 2 else length + (t - 1) * label_count


@inline
def _product(vectors: Array, t: int, matrix: Array, row: int, label_count: int, k: int) -> Vector:
    """Return one block of vectors[t] @ matrix[row : row + label_count]."""
    weights, rows = vectors[t], matrix[row:]
    even = odd = splat(0.0)
    for i in range(0, label_count - 1, 2):
        even += load(rows, (i, k)) * weights[np.uint64(i)]
        odd += load(rows, (i + 1, k)) * weights[np.uint64(i + 1)]
    if label_count & 1:
        even += load(rows, (label_count - 1, k)) * weights[np.uint64(label_count - 1)]
    return even + odd


@inline
def _best_entry(vectors: Array, t: int, matrix: Array, row: int, label_count: int, k: int) -> Vector:
    """Return one block of vectors[t] @ matrix[row : row + label_count] in the max semiring."""
    best = splat(NEVER)
    for i in range(label_count):
        best = maximum(load(matrix, (row + i, k)) + vectors[np.uint64(t), np.uint64(i)], best)
    return best


@helper
def _exponentiate(parts: Array, length: int, label_count: int, factors: Array) -> float:
    """Write exp(parts), each emission row and each matrix divided by its largest. Returns the log of the divisors."""
    shift = 0.0
    row = 0
    rows, width = parts.shape
    while row < rows:
        matrix = length <= row < rows - 2
        end = row + (label_count if matrix else 1)
        top = peak(parts, row, end)
        top = top if top > NEVER else 0.0
        shift += top * (length - 1 if matrix and rows == length + label_count + 2 else 1)
        for place in range(row * width, end * width, LANES):
            store(factors, place, load(parts, place) - top)
        row = end
    for place in range(0, parts.size, LANES):  # In a loop of its own, many rows are under way at once.
        store(factors, place, exp(load(factors, place)))
    return shift


@helper
def _rescaled_forward(factors: Array, length: int, label_count: int, work: Scratch) -> float:
    """Compute α_t = (α_{t−1} @ transitions) ∘ emissions_t, scaled to sum to 1. Return the scales' log, or NaN.

    So that no step waits for the sum and the division before it, it reads α_{t−1} unscaled, from `work.backward`.
    """
    unscaled = work.backward
    inverse = 1.0
    rows = len(factors)
    logarithm = 0.0
    product = 1.0
    for t in range(length):
        row = step_row(factors, length, label_count, t)
        mass = splat(0.0)
        for k in range(0, label_count, LANES):
            value = _product(unscaled, t - 1, factors, row, label_count, k) if t else load(factors, (rows - 2, k))
            value = value * inverse * load(factors, (t, k))
            if t == length - 1:
                value *= load(factors, (rows - 1, k))
            store(unscaled, (t, k), value)
            mass += value
        scale = total(mass)
        if not scale > 1 / _MOST:
            return math.nan
        inverse = work.scales[t] = 1 / scale
        for k in range(0, label_count, LANES):
            store(work.forward, (t, k), load(unscaled, (t, k)) * inverse)
        product *= scale
        if not 1 / _MOST < product < _MOST:
            logarithm = logarithm + math.log(product)
            product = 1.0
    return logarithm + math.log(product)


@helper
def _rescaled_backward(factors: Array, length: int, label_count: int, work: Scratch, out: Array) -> bool:
    """Write the emissions' marginals, and emissions_t ∘ β_t to `work.backward`. False if underflow could matter."""
    backward = work.backward
    flipped_row = -1
    for t in range(length - 1, -1, -1):
        row = step_row(factors, length, label_count, t + 1)
        if t < length - 1 and row != flipped_row:
            flipped_row = row
            for i in range(label_count):
                for j in range(label_count):
                    work.flipped[j, i] = factors[row + i, j]
        for k in range(0, label_count, LANES):
            last = t == length - 1
            value = splat(1.0) if last else _product(backward, t + 1, work.flipped, 0, label_count, k) + _FLOOR
            marginal = load(work.forward, (t, k)) * value
            store(out, (t, k), where(above(marginal, _NOISE), marginal, 0.0))
            value *= work.scales[t]
            if above(value, _MOST):
                return False
            if last:
                value *= load(factors, (len(factors) - 1, k))
            store(backward, (t, k), value * load(factors, (t, k)))
    return True


@helper
def _rescaled_pairs(factors: Array, length: int, label_count: int, work: Scratch, out: Array) -> None:
    """Write the transitions' marginals: Σ_t α_{t−1}ᵀ (emissions_t ∘ β_t), times the transitions."""
    steps = (len(factors) - length - 2) // label_count
    for step in range(steps):
        end = length - 1 if steps == 1 else step + 1
        multiply(
            work.forward[step:end, :label_count].T,
            work.backward[step + 1 : end + 1],
            out[length + step * label_count :],
        )
    for row in range(length, len(factors) - 2):
        for k in range(0, label_count, LANES):
            marginal = load(out, (row, k)) * load(factors, (row, k))
            store(out, (row, k), where(above(marginal, _NOISE), marginal, 0.0))


@helper
def log_forward(parts: Array, length: int, label_count: int, work: Scratch, semiring: int) -> float:
    """Run the forward recursion in log space, in `LOG` or in `MAX`.

    `work.forward` gets α_t less its largest entry, and `work.backward` the share that entered from position t − 1.
    """
    forward = work.forward
    shift = 0.0
    rows = len(parts)
    for t in range(length):
        row = step_row(parts, length, label_count, t)
        best = splat(NEVER)
        for k in range(0, label_count, LANES):
            entry = _best_entry(forward, t - 1, parts, row, label_count, k) if t else load(parts, (rows - 2, k))
            if t and semiring == LOG:
                top = finite(entry)
                mass = splat(0.0)
                for i in range(label_count):
                    term = load(parts, (row + i, k)) + forward[t - 1, i] - top
                    if above(term, NEGLIGIBLE):
                        mass += exp(term)
                entry = top + log(mass)
            store(work.backward, (t, k), entry)
            value = entry + load(parts, (t, k))
            if t == length - 1:
                value += load(parts, (rows - 1, k))
            store(forward, (t, k), value)
            best = maximum(best, value)
        top_score = largest(best)
        if top_score == NEVER:
            return NEVER
        shift += top_score
        for k in range(0, label_count, LANES):
            store(forward, (t, k), load(forward, (t, k)) - top_score)
    if semiring == MAX:
        return shift
    mass = splat(0.0)
    for k in range(0, label_count, LANES):
        mass += exp(load(forward, (length - 1, k)))
    work.scales[0] = total(mass)
    return shift + math.log(work.scales[0])


@helper
def _log_backward(parts: Array, length: int, label_count: int, work: Scratch, out: Array) -> None:
    """Hand each label's marginal back to its predecessors, in proportion to what they gave it."""
    for k in range(0, label_count, LANES):
        store(out, (length - 1, k), exp(load(work.forward, (length - 1, k))) / work.scales[0])
    for t in range(length - 1, 0, -1):
        row = step_row(parts, length, label_count, t)
        for k in range(0, label_count, LANES):
            marginal = load(out, (t, k))
            entry = where(above(marginal, 1e-18), load(work.backward, (t, k)), math.inf)
            for i in range(label_count):
                term = load(parts, (row + i, k)) + work.forward[t - 1, i] - entry
                if above(term, NEGLIGIBLE):
                    pair = marginal * exp(term)
                    store(out, (row + i, k), load(out, (row + i, k)) + pair)
                    out[t - 1, i] += total(pair)


@helper
def forward_pass(
    parts: Array, length: int, label_count: int, work: Scratch, out: Array, wanted: bool
) -> tuple[float, bool]:
    """Return the log-partition, and whether `work.forward` is rescaled and not in log space.

    A backward pass shows that the rescaled one was exact, and leaves the emissions' marginals in `out`. Unless those
    are `wanted`, it is spared where even all Kᵀ paths together could not be worth too much.
    """
    factors = work.factors[: len(parts)]
    shift = _exponentiate(parts, length, label_count, factors)
    rest = _rescaled_forward(factors, length, label_count, work)
    if not wanted and length * math.log(label_count) - rest < _HARMLESS:
        return shift + rest, True
    if not math.isnan(rest) and _rescaled_backward(factors, length, label_count, work, out):
        return shift + rest, True
    return log_forward(parts, length, label_count, work, LOG), False


@helper
def label_marginals(
    parts: Array, length: int, label_count: int, work: Scratch, out: Array, wanted: bool
) -> tuple[float, bool]:
    """Return what `forward_pass` does. `out` gets the emissions' marginals if they are `wanted`."""
    value, is_rescaled = forward_pass(parts, length, label_count, work, out, wanted)
    if wanted and not is_rescaled:
        fill(out, 0, len(parts), 0.0)
        if value > NEVER:
            _log_backward(parts, length, label_count, work, out)
    return value, is_rescaled


@helper
def forward_backward(parts: Array, length: int, label_count: int, work: Scratch, out: Array, wanted: bool) -> float:
    """Return the log-partition. `out` gets the marginals if they are `wanted`, and is spoiled either way."""
    rows = len(parts)
    value, is_rescaled = label_marginals(parts, length, label_count, work, out, wanted)
    if wanted and is_rescaled:
        _rescaled_pairs(work.factors[:rows], length, label_count, work, out)
    for k in range(0, label_count, LANES):
        store(out, (rows - 2, k), load(out, (0, k)))
        store(out, (rows - 1, k), load(out, (length - 1, k)))
    return value


@helper
def viterbi(parts: Array, length: int, label_count: int, work: Scratch) -> float:
    """Return the best score. If finite, `work.path` gets its labels; ties go to the lower label, from the end back."""
    score = log_forward(parts, length, label_count, work, MAX)
    path = work.path
    if score == NEVER:
        return score
    for t in range(length - 1, -1, -1):
        row = step_row(parts, length, label_count, t + 1)
        best = NEVER
        chosen = 0
        for i in range(label_count):
            value = work.forward[t, i] + (parts[row + i, path[t + 1]] if t < length - 1 else 0.0)
            if value > best:
                best = value
                chosen = i
        path[t] = chosen
    return score


@helper
def add_path(out: Array, length: int, label_count: int, path: Array, amount: float) -> None:
    """Add `amount` to every part that the path uses."""
    out[len(out) - 2, path[0]] += amount
    out[len(out) - 1, path[length - 1]] += amount
    for t in range(length):
        out[t, path[t]] += amount
        if t:
            out[step_row(out, length, label_count, t) + path[t - 1], path[t]] += amount


@helper
def path_score(parts: Array, length: int, label_count: int, path: Array) -> float:
    score = parts[len(parts) - 2, path[0]] + parts[len(parts) - 1, path[length - 1]]
    for t in range(length):
        score += parts[t, path[t]]
        if t:
            score += parts[step_row(parts, length, label_count, t) + path[t - 1], path[t]]
    return score


@helper
def infer(parts: Array, length: int, label_count: int, work: Scratch, out: Array, semiring: int, wanted: bool) -> float:
    """Run `forward_backward` in `LOG`. Else return the best score, with its path's indicator as the marginals."""
    if semiring == LOG:
        return forward_backward(parts, length, label_count, work, out, wanted)
    if not wanted:
        return log_forward(parts, length, label_count, work, MAX)
    score = viterbi(parts, length, label_count, work)
    fill(out, 0, len(parts), 0.0)
    if score > NEVER:
        add_path(out, length, label_count, work.path, 1.0)
    return score
