"""Semi-Markov chains of spans and transitions, as `backends/on_cpu.py` describes the kernels.

    α[e] = ⊕_w entries[e − w] ⊗ spans[e − w, w]        entries[e + 1, j] = ⊕_i α[e, i] ⊗ transitions[i, j]

Both stay in log space. The second is a product of exponentials, unless one of its sums is so small that underflow could
matter.
"""

import math
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline, kernel
from structeg.kernels.semirings import LOG, choose, divisor, log_total
from structeg.kernels.simd import LANES, Vector, above, load, maximum, splat, store, total, where
from structeg.kernels.vectors import (
    NEVER,
    add_to,
    aligned,
    exp,
    fill,
    finite,
    is_sound,
    load_scores,
    log,
    multiply,
    padded,
    peak,
    store_scores,
)

Scores = tuple[Array, Array]  # spans [B,T,W,K] and transitions [B,K,K]
_LEAST = 1e-200


class Workspace(NamedTuple):
    moves: Array  # the transitions
    tops: Array  # their largest into each label
    factors: Array  # exp(moves − tops)
    flipped: Array  # the same, to → from
    alpha: Array
    entries: Array
    scaled: Array  # exp(α), over its largest
    inverses: Array  # [e]: 1 / (scaled[e] @ factors); all 0 where that step was done in log space
    masses: Array  # [e]: the sum of the `terms` that end at e
    terms: Array  # [first · W + w]: a span's term of α, exponentiated after a shift


@allocating
def _workspace(width: int, widest: int, count: int, semiring: int) -> Workspace:
    size = padded(count)
    by_label = aligned(3 * count, size).reshape((3, count, size))
    by_position = aligned(5 * width, size).reshape((5, width, size))
    return Workspace(
        by_label[0],
        aligned(1, size)[0],
        by_label[1],
        by_label[2],
        by_position[0],
        by_position[1],
        by_position[2],
        by_position[3],
        by_position[4],
        aligned(width * widest if semiring == LOG else 0, size),
    )


@helper
def _read_moves(transitions: Array, work: Workspace) -> bool:
    """Read the transitions into the workspace. Return False if one is NaN or +inf."""
    count = len(transitions)
    for k in range(0, count, LANES):
        top = splat(NEVER)
        for i in range(count):
            scores = load_scores(transitions, (i, k), count - k)
            if not is_sound(scores):
                return False
            store(work.moves, (i, k), scores)
            top = maximum(top, scores)
        store(work.tops, (k,), top)
        for i in range(count):
            store(work.factors, (i, k), exp(load(work.moves, (i, k)) - finite(top)))
    for i in range(count):
        for j in range(count):
            work.flipped[j, i] = work.factors[i, j]
    return True


@inline
def _span_terms(spans: Array, work: Workspace, last: int, w: int, k: int) -> Vector:
    return load(work.entries, (last - w, k)) + load_scores(spans, (last - w, w, k), spans.shape[2] - k)


@inline
def _product(vector: Array, matrix: Array, k: int) -> Vector:
    found = splat(0.0)
    for i in range(len(matrix)):
        found += load(matrix, (i, k)) * vector[i]
    return found


@helper
def _end_spans(spans: Array, last: int, semiring: int, work: Workspace) -> bool:
    """Compute α[last]. Return False if a score is NaN or +inf."""
    _, widest, count = spans.shape
    for k in range(0, count, LANES):
        top = splat(NEVER)
        for w in range(min(widest, last + 1)):
            terms = _span_terms(spans, work, last, w, k)
            if not is_sound(terms):
                return False
            top = maximum(top, terms)
        if semiring == LOG:
            top = finite(top)
            mass = splat(0.0)
            for w in range(min(widest, last + 1)):
                terms = exp(_span_terms(spans, work, last, w, k) - top)
                store(work.terms, ((last - w) * widest + w, k), terms)
                mass += terms
            store(work.masses, (last, k), mass)
            top += log(mass)
        store(work.alpha, (last, k), top)
    return True


@helper
def _move_by_product(last: int, work: Workspace) -> bool:
    """Compute entries[last + 1] from exponentials. Return False if underflow could matter."""
    count = len(work.moves)
    top = peak(work.alpha, last, last + 1)
    for k in range(0, count, LANES):
        store(work.scaled, (last, k), exp(load(work.alpha, (last, k)) - (top if top > NEVER else 0.0)))
    for k in range(0, count, LANES):
        sums = _product(work.scaled[last], work.factors, k)
        reachable = above(load(work.tops, (k,)), NEVER)
        if reachable & ~above(sums, _LEAST):
            fill(work.inverses, last, last + 1, 0.0)
            return False
        store(work.inverses, (last, k), where(reachable, 1.0 / sums, 0.0))
        store(work.entries, (last + 1, k), log(sums) + load(work.tops, (k,)) + top)
    return True


@helper
def _move_in_logs(last: int, semiring: int, work: Workspace) -> None:
    count = len(work.moves)
    for k in range(0, count, LANES):
        top = splat(NEVER)
        for i in range(count):
            top = maximum(top, load(work.moves, (i, k)) + work.alpha[last, i])
        if semiring == LOG:
            top = finite(top)
            mass = splat(0.0)
            for i in range(count):
                mass += exp(load(work.moves, (i, k)) + work.alpha[last, i] - top)
            top += log(mass)
        store(work.entries, (last + 1, k), top)


@helper
def _forward(scores: Scores, b: int, length: int, semiring: int, work: Workspace) -> float:
    spans = scores[0][b % len(scores[0])]
    if not _read_moves(scores[1][b % len(scores[1])], work):
        return math.nan
    fill(work.entries, 0, 1, 0.0)
    for last in range(length):
        if not _end_spans(spans, last, semiring, work):
            return math.nan
        if last < length - 1 and not (semiring == LOG and _move_by_product(last, work)):
            _move_in_logs(last, semiring, work)
    return log_total(work.alpha[length - 1, : spans.shape[2]], semiring)


@helper
def _leave(last: int, work: Workspace, entering: Array, uses: Array, pairs: Array) -> None:
    """Hand the marginals of entries[last + 1] back to α[last].

    A step in log space adds its transitions to `pairs`. Any other leaves them as scaled[last]ᵀ · inverses[last].
    """
    count = len(work.moves)
    if peak(work.inverses, last, last + 1) > 0:
        for k in range(0, count, LANES):
            store(work.inverses, (last, k), load(work.inverses, (last, k)) * load(entering, (k,)))
        for k in range(0, count, LANES):
            store(uses, (k,), _product(work.inverses[last], work.flipped, k) * load(work.scaled, (last, k)))
        return
    for i in range(count):
        used = splat(0.0)
        for k in range(0, count, LANES):
            whole = divisor(LOG, load(work.entries, (last + 1, k)))
            pair = exp(load(work.moves, (i, k)) + work.alpha[last, i] - whole) * load(entering, (k,))
            add_to(pairs, (i, k), pair)
            used += pair
        uses[i] = total(used)


@helper
def _backward(length: int, value: float, work: Workspace, vectors: Array, pairs: Array, out: Array) -> None:
    """Write the spans' marginals. `work.masses` becomes their terms' factor, and `vectors` has two spare rows."""
    _, widest, count = out.shape
    entering = vectors[0]
    uses = vectors[1]
    for last in range(length - 1, -1, -1):
        if last < length - 1:
            _leave(last, work, entering, uses, pairs)
        for k in range(0, count, LANES):
            if last == length - 1:
                store(uses, (k,), exp(load(work.alpha, (last, k)) - value))
            mass = load(work.masses, (last, k))
            store(work.masses, (last, k), where(above(mass, 0.0), load(uses, (k,)) / mass, 0.0))
        for k in range(0, count, LANES):  # All the spans that begin here have ended.
            begun = splat(0.0)
            for w in range(min(widest, length - last)):
                used = load(work.terms, (last * widest + w, k)) * load(work.masses, (last + w, k))
                store_scores(out, (last, w, k), where(above(used, 1e-35), used, 0.0), count - k)
                begun += used
            store(entering, (k,), begun)


@kernel
def marginals(begin: int, end: int, layout: tuple[Array], scores: Scores, values: Array, out: Scores) -> None:
    _, width, widest, count = scores[0].shape
    work = _workspace(width, widest, count, LOG)
    vectors = aligned(2, padded(count))
    pairs = aligned(count, padded(count))
    products = aligned(count, padded(count))
    for b in range(begin, end):
        length = layout[0][b]
        value = values[b] = _forward(scores, b, length, LOG, work) if length else 0.0
        if not (length and len(out[0]) and value > NEVER):
            continue
        fill(pairs, 0, count, 0.0)
        _backward(length, value, work, vectors, pairs, out[0][b])
        multiply(work.scaled[: length - 1, :count].T, work.inverses[: length - 1], products)
        for i in range(count):
            for k in range(0, count, LANES):
                used = load(pairs, (i, k)) + load(products, (i, k)) * load(work.factors, (i, k))
                store_scores(out[1], (b, i, k), used, count - k)


@kernel
def walks(
    begin: int,
    end: int,
    layout: tuple[Array],
    scores: Scores,
    semiring: int,
    uniforms: Array,
    values: Array,
    labels: Array,
) -> None:
    _, width, widest, count = scores[0].shape
    work = _workspace(width, widest, count, semiring)
    terms = np.empty(max(widest, count))
    for b in range(begin, end):
        length = layout[0][b]
        spans = scores[0][b % len(scores[0])]
        value = values[b] = _forward(scores, b, length, semiring, work) if length else 0.0
        if value > NEVER:
            for s in range(labels.shape[1]):
                last = length - 1
                label = 0
                while last >= 0:
                    for i in range(count):
                        terms[i] = work.alpha[last, i] + (work.moves[i, label] if last < length - 1 else 0.0)
                    label = choose(semiring, terms[:count], uniforms[b, s, 2 * last])
                    extents = min(widest, last + 1)
                    for w in range(extents):
                        terms[w] = work.entries[last - w, label] + spans[last - w, w, label]
                    last -= choose(semiring, terms[:extents], uniforms[b, s, 2 * last + 1]) + 1
                    labels[b, s, last + 1] = label
