"""Semi-Markov chains with a score for each edge, in log space, as `backends/on_cpu.py` describes the kernels."""

import math

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import helper, inline, kernel
from structeg.kernels.semirings import LOG, choose, log_total
from structeg.kernels.simd import LANES, Vector, largest, load, maximum, splat, store, total
from structeg.kernels.vectors import NEVER, add_to, aligned, exp, fill, is_sound, load_scores, padded, store_scores

Edges = tuple[Array]  # [B, start, size, to, from]


@inline
def _terms(edges: Array, alpha: Array, n: int, size: int, label: int, k: int) -> Vector:
    """Return the ways into a label at boundary n, by a segment of this size, from one block of labels."""
    return load_scores(edges, (n - size, size, label, k), edges.shape[3] - k) + load(alpha, (n - size, k))


@helper
def _forward(edges: Array, length: int, semiring: int, alpha: Array) -> float:
    _, longest, count, _ = edges.shape
    fill(alpha, 0, 1, 0.0)
    for n in range(1, length):
        for label in range(count):
            best = splat(NEVER)
            for size in range(1, min(n + 1, longest)):
                for k in range(0, count, LANES):
                    terms = _terms(edges, alpha, n, size, label, k)
                    if not is_sound(terms):
                        return math.nan
                    best = maximum(best, terms)
            top = alpha[n, label] = largest(best)
            if semiring == LOG and top > NEVER:
                mass = splat(0.0)
                for size in range(1, min(n + 1, longest)):
                    for k in range(0, count, LANES):
                        mass += exp(_terms(edges, alpha, n, size, label, k) - top)
                alpha[n, label] += math.log(total(mass))
    return log_total(alpha[length - 1, :count], semiring)


@kernel
def marginals(begin: int, end: int, layout: tuple[Array], scores: Edges, values: Array, out: Edges) -> None:
    _, steps, longest, count, _ = scores[0].shape
    alpha = aligned(steps + 1, padded(count))
    uses = aligned(steps + 1, padded(count))
    for b in range(begin, end):
        length = layout[0][b]
        edges = scores[0][b % len(scores[0])]
        value = values[b] = _forward(edges, length, LOG, alpha) if length > 1 else 0.0
        if not (length > 1 and len(out[0]) and value > NEVER):
            continue
        fill(uses, 0, length, 0.0)
        for label in range(count):
            uses[length - 1, label] = math.exp(alpha[length - 1, label] - value)
        for n in range(length - 1, 0, -1):
            for label in range(count):
                if uses[n, label] > 1e-100:
                    for size in range(1, min(n + 1, longest)):
                        for k in range(0, count, LANES):
                            used = exp(_terms(edges, alpha, n, size, label, k) - alpha[n, label]) * uses[n, label]
                            store_scores(out[0], (b, n - size, size, label, k), used, count - k)
                            add_to(uses, (n - size, k), used)


@kernel
def walks(
    begin: int,
    end: int,
    layout: tuple[Array],
    scores: Edges,
    semiring: int,
    uniforms: Array,
    values: Array,
    labels: Array,
) -> None:
    _, steps, longest, count, _ = scores[0].shape
    width = padded(count)
    alpha = aligned(steps + 1, width)
    terms = np.empty(longest * width)
    for b in range(begin, end):
        length = layout[0][b]
        edges = scores[0][b % len(scores[0])]
        value = values[b] = _forward(edges, length, semiring, alpha) if length > 1 else 0.0
        if length > 1 and value > NEVER:
            for s in range(labels.shape[1]):
                n = length - 1
                for label in range(count):
                    terms[label] = alpha[n, label]
                labels[b, s, n] = choose(semiring, terms[:count], uniforms[b, s, 0])
                while n:
                    sizes = min(n, longest - 1)
                    for size in range(sizes):
                        for k in range(0, count, LANES):
                            store(terms, (size * width + k,), _terms(edges, alpha, n, size + 1, labels[b, s, n], k))
                    size, label = divmod(choose(semiring, terms[: sizes * width], uniforms[b, s, n]), width)
                    n -= size + 1
                    labels[b, s, n] = label
