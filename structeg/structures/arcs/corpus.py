"""A corpus of projective dependency trees with one root, for the fused kernels: Eisner's recursion.

The feature matrix is packed. A sentence's parts are its n × n arcs by head and then dependent, with roots on the
diagonal.
"""

import math
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline
from structeg.kernels.simd import LANES, store, where
from structeg.kernels.vectors import NEGLIGIBLE, NEVER, fill, first
from structeg.structures.corpus import CorpusKernels, register


class Arcs(NamedTuple):
    starts: Array  # [sentences + 1]: each one's first word
    labels: Array  # [words]: each one's head, where a root is its own; or where decoding writes


class Charts(NamedTuple):
    """[0] holds scores and [1] marginals, by the word at which a span hangs and the word at its other end."""

    whole: Array  # The far word has no dependents beyond it.
    opened: Array  # The far word is a dependent.
    root: Array


@allocating
def workspace(arcs: Arcs, rows: int) -> Charts:
    n = int(math.sqrt(rows * LANES)) + 1
    return Charts(np.zeros((2, n, n)), np.zeros((2, n, n)), np.zeros((2, 2, n)))


@helper
def constrain(arcs: Arcs, i: int, out: Array) -> None:
    for row in range(len(out)):
        store(out, (row, 0), where(first((arcs.starts[i + 1] - arcs.starts[i]) ** 2 - row * LANES), 0.0, NEVER))


@inline
def _place(n: int, head: int, dependent: int) -> tuple[int, int]:
    return divmod(head * n + dependent, LANES)


@helper
def annotate(arcs: Arcs, i: int, gold: Array, cost: Array) -> None:
    heads = arcs.labels[arcs.starts[i] : arcs.starts[i + 1]]
    fill(cost, 0, len(cost), 1.0)
    for word in range(len(heads)):
        gold[_place(len(heads), heads[word], word)] = 1.0
        cost[_place(len(heads), heads[word], word)] = 0.0


@helper
def _join(a: Array, b: Array, summed: bool, used: float) -> float:
    """⊕_k a[0,k] ⊗ b[0,k]. The marginal `used` is shared among the terms, into a[1] and b[1]."""
    top = NEVER
    best = 0
    mass = 0.0
    for k in range(a.shape[1]):
        if a[0, k] + b[0, k] > top:
            top = a[0, k] + b[0, k]
            best = k
    if not summed or top == NEVER:
        a[1, best] += used
        b[1, best] += used
        return top
    for k in range(a.shape[1]):
        mass += math.exp(a[0, k] + b[0, k] - top) if a[0, k] + b[0, k] - top > NEGLIGIBLE else 0.0
    for k in range(a.shape[1] if used else 0):
        share = used / mass * math.exp(a[0, k] + b[0, k] - top) if a[0, k] + b[0, k] - top > NEGLIGIBLE else 0.0
        a[1, k] += share
        b[1, k] += share
    return top + math.log(mass)


@helper
def _solve(n: int, parts: Array, charts: Charts, summed: bool, wanted: bool) -> float:
    whole, opened, root = charts
    for i in range(n):
        for j in range(n):
            whole[0, i, j] = whole[1, i, j] = opened[1, i, j] = 0.0
    for width in range(1, n):
        for i in range(n - width):
            j = i + width
            between = _join(whole[:, i, i:j], whole[:, j, i + 1 : j + 1], summed, 0.0)
            opened[0, i, j] = between + parts[_place(n, i, j)]
            opened[0, j, i] = between + parts[_place(n, j, i)]
            whole[0, i, j] = _join(opened[:, i, i + 1 : j + 1], whole[:, i + 1 : j + 1, j], summed, 0.0)
            whole[0, j, i] = _join(opened[:, j, i:j], whole[:, i:j, i], summed, 0.0)
    for r in range(n):
        root[0, 0, r] = whole[0, r, 0] + whole[0, r, n - 1]
        root[0, 1, r] = parts[_place(n, r, r)]
        root[1, 0, r] = root[1, 1, r] = 0.0
    value = _join(root[:, 0, :n], root[:, 1, :n], summed, 1.0)
    for r in range(n):
        whole[1, r, 0] += root[1, 0, r]
        whole[1, r, n - 1] += root[1, 0, r]
        opened[1, r, r] = root[1, 0, r]
    for width in range(n - 1 if wanted else 0, 0, -1):
        for i in range(n - width):
            j = i + width
            if whole[1, i, j]:
                _join(opened[:, i, i + 1 : j + 1], whole[:, i + 1 : j + 1, j], summed, whole[1, i, j])
            if whole[1, j, i]:
                _join(opened[:, j, i:j], whole[:, i:j, i], summed, whole[1, j, i])
            if opened[1, i, j] + opened[1, j, i]:
                _join(whole[:, i, i:j], whole[:, j, i + 1 : j + 1], summed, opened[1, i, j] + opened[1, j, i])
    return value


@helper
def infer(arcs: Arcs, i: int, parts: Array, charts: Charts, out: Array, summed: bool, wanted: bool) -> float:
    n = arcs.starts[i + 1] - arcs.starts[i]
    value = _solve(n, parts, charts, summed, wanted)
    fill(out, len(parts) - 1, len(parts), 0.0)
    for head in range(n if wanted else 0):
        for word in range(n):
            out[_place(n, head, word)] = charts.opened[1, head, word]
    return value


@helper
def decode(arcs: Arcs, i: int, parts: Array, charts: Charts) -> float:
    n = arcs.starts[i + 1] - arcs.starts[i]
    value = _solve(n, parts, charts, False, True) if n else 0.0
    for head in range(n):
        for word in range(n):
            if charts.opened[1, head, word]:
                arcs.labels[arcs.starts[i] + word] = head
    return value


register(Arcs, CorpusKernels(workspace, constrain, annotate, infer, decode))
