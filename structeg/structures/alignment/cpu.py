"""Alignments in log space, as `backends/on_cpu.py` describes the kernels.

The forward pass leaves each cell's *chances*: the probabilities of the three steps, given that the path enters it. All
else follows from those. Grids other than the chances have a first row and column in front, and start at their corner.
"""

import math

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import helper, inline, kernel
from structeg.kernels.semirings import LOG, REAL, choose
from structeg.kernels.vectors import NEVER

ACROSS, DIAGONAL, DOWN = range(3)
Lengths = tuple[Array, Array]
Scores = tuple[Array]  # [B,N,M,3]


@inline
def _origin(i: int, j: int, step: int) -> tuple[int, int]:
    """Return the place, in a grid with a border, from which this step enters cell (i, j)."""
    return i + (step == ACROSS), j + (step == DOWN)  # without a branch


@helper
def _forward(scores: Array, n: int, m: int, semiring: int, alpha: Array, chances: Array) -> float:
    """Fill α and the chances, and return the total. In `MAX` one best step has the chance 1, the diagonal first."""
    for i in range(n):
        for j in range(m):
            terms = chances[i, j]
            best = DIAGONAL
            for step in (DIAGONAL, ACROSS, DOWN):
                is_on_grid = j > 0 if step == ACROSS else i > 0 if step == DOWN else (i > 0) == (j > 0)
                terms[step] = alpha[_origin(i, j, step)] + scores[i, j, step] if is_on_grid else NEVER
                if not terms[step] < math.inf:
                    return math.nan
                best = step if terms[step] > terms[best] else best
            top = terms[best]
            mass = 0.0
            for step in range(3):
                if step == best:
                    terms[step] = 1.0
                else:
                    terms[step] = math.exp(terms[step] - top) if semiring == LOG and top > NEVER else 0.0
                mass += terms[step]
            for step in range(3):
                terms[step] /= mass
            alpha[i + 1, j + 1] = top + math.log(mass)
    return alpha[n, m]


@helper
def _uses(chances: Array, n: int, m: int, uses: Array) -> None:
    """Write each cell's marginal into a zeroed grid."""
    uses[n, m] = 1.0
    for i in range(n - 1, -1, -1):
        for j in range(m - 1, -1, -1):
            if uses[i + 1, j + 1] > 1e-200:
                for step in range(3):
                    uses[_origin(i, j, step)] += uses[i + 1, j + 1] * chances[i, j, step]


@kernel
def marginals(begin: int, end: int, lengths: Lengths, scores: Scores, values: Array, out: Scores) -> None:
    _, rows, columns, _ = scores[0].shape
    alpha = np.zeros((rows + 1, columns + 1))
    chances = np.empty((rows, columns, 3))
    for b in range(begin, end):
        n = lengths[0][b]
        m = lengths[1][b]
        value = values[b] = _forward(scores[0][b % len(scores[0])], n, m, LOG, alpha, chances)
        if not (len(out[0]) and value > NEVER):
            continue
        uses = np.zeros((n + 1, m + 1))
        _uses(chances, n, m, uses)
        for i in range(n):
            for j in range(m):
                for step in range(3):
                    out[0][b, i, j, step] = uses[i + 1, j + 1] * chances[i, j, step]


@kernel
def walks(
    begin: int, end: int, lengths: Lengths, scores: Scores, semiring: int, uniforms: Array, values: Array, labels: Array
) -> None:
    _, rows, columns, _ = scores[0].shape
    alpha = np.zeros((rows + 1, columns + 1))
    chances = np.empty((rows, columns, 3))
    terms = np.empty(3)
    for b in range(begin, end):
        n = lengths[0][b]
        m = lengths[1][b]
        value = values[b] = _forward(scores[0][b % len(scores[0])], n, m, semiring, alpha, chances)
        if value > NEVER:
            for s in range(labels.shape[1]):
                i, j = n, m
                while i and j:
                    for step in range(3):
                        terms[step] = chances[i - 1, j - 1, step]
                    step = labels[b, s, i - 1, j - 1] = choose(REAL, terms, uniforms[b, s, i + j - 1])
                    i, j = _origin(i - 1, j - 1, step)


@kernel
def covariances(
    begin: int, end: int, lengths: Lengths, scores: Scores, direction: Scores, values: Array, out: Scores
) -> None:
    """Multiply by the covariance. A cell's mean is the expected sum up to it, and its change its use's derivative."""
    _, rows, columns, _ = scores[0].shape
    alpha = np.zeros((rows + 1, columns + 1))
    chances = np.empty((rows, columns, 3))
    for b in range(begin, end):
        n = lengths[0][b]
        m = lengths[1][b]
        value = values[b] = _forward(scores[0][b % len(scores[0])], n, m, LOG, alpha, chances)
        if not value > NEVER:
            continue
        along = direction[0][b]
        uses = np.zeros((n + 1, m + 1))
        means = np.zeros((n + 1, m + 1))
        changes = np.zeros((n + 1, m + 1))
        _uses(chances, n, m, uses)
        for i in range(n):
            for j in range(m):
                for step in range(3):
                    if chances[i, j, step] and uses[i + 1, j + 1]:
                        means[i + 1, j + 1] += chances[i, j, step] * (means[_origin(i, j, step)] + along[i, j, step])
        for i in range(n - 1, -1, -1):
            for j in range(m - 1, -1, -1):
                for step in range(3):
                    if chances[i, j, step] and uses[i + 1, j + 1]:
                        excess = means[_origin(i, j, step)] + along[i, j, step] - means[i + 1, j + 1]
                        change = chances[i, j, step] * (changes[i + 1, j + 1] + uses[i + 1, j + 1] * excess)
                        out[0][b, i, j, step] = change
                        changes[_origin(i, j, step)] += change
