"""A corpus of dependency trees with one root, for the fused kernels.

The feature matrix is packed. A sentence's parts are its n × n arcs by head and then dependent, with roots on the
diagonal.
"""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline
from structeg.kernels.semirings import LOG
from structeg.kernels.simd import LANES, store, where
from structeg.kernels.vectors import NEVER, fill, first
from structeg.structures.arcs import cpu as eisner
from structeg.structures.arcs.cpu import new_table, pack, unpack
from structeg.structures.corpus import register


class Arcs(NamedTuple):
    starts: Array  # [sentences + 1]: each one's first word
    labels: Array  # [words]: each one's head, where a root is its own; or where decoding writes


class Workspace(NamedTuple):
    table: Array
    found: Array  # a table of marginals
    heads: Array
    charts: object  # the algorithm's


@helper
def constrain(arcs: Arcs, i: int, out: Array) -> None:
    for row in range(len(out)):
        store(out, (row, 0), where(first((arcs.starts[i + 1] - arcs.starts[i]) ** 2 - row * LANES), 0.0, NEVER))


@inline
def _place(n: int, head: int, dependent: int) -> tuple[int, int]:
    return divmod(head * n + dependent, LANES)


@inline
def _head_of(heads: Array, word: int) -> int:
    """Return a word's head as the parts number it, where a root is its own head."""
    return heads[word] - 1 if heads[word] else word


@helper
def annotate(arcs: Arcs, i: int, gold: Array, cost: Array) -> None:
    heads = arcs.labels[arcs.starts[i] : arcs.starts[i + 1]]
    fill(cost, 0, len(cost), 1.0)
    for word in range(len(heads)):
        gold[_place(len(heads), heads[word], word)] = 1.0
        cost[_place(len(heads), heads[word], word)] = 0.0


def register_trees(corpus_type: type, cpu: ModuleType) -> None:
    """Register a corpus of one kind of tree, whose `workspace`, `solve` and `best` are in `cpu`."""

    @allocating
    def workspace(arcs: Arcs, rows: int) -> Workspace:
        n = int(math.sqrt(rows * LANES)) + 1
        return Workspace(new_table(n), new_table(n), np.zeros(n, np.int64), cpu.workspace(n))

    @helper
    def infer(arcs: Arcs, i: int, parts: Array, work: Workspace, out: Array, semiring: int, wanted: bool) -> float:
        n = arcs.starts[i + 1] - arcs.starts[i]
        pack(parts, n, n, work.table)
        fill(out, 0, len(parts), 0.0)
        if semiring == LOG:
            value = cpu.solve(work.table, n, False, work.charts, work.found, wanted)
            if wanted:
                unpack(work.found, n, out, n)
            return value
        value = cpu.best(work.table, n, False, work.charts, work.heads)
        if value > NEVER:
            for word in range(n):
                out[_place(n, _head_of(work.heads, word), word)] = 1.0
        return value

    @helper
    def decode(arcs: Arcs, i: int, parts: Array, work: Workspace) -> float:
        n = arcs.starts[i + 1] - arcs.starts[i]
        if n == 0:
            return 0.0
        pack(parts, n, n, work.table)
        value = cpu.best(work.table, n, False, work.charts, work.heads)
        if value > NEVER:
            for word in range(n):
                arcs.labels[arcs.starts[i] + word] = _head_of(work.heads, word)
        return value

    register(corpus_type, workspace=workspace, constrain=constrain, annotate=annotate, infer=infer, decode=decode)


register_trees(Arcs, eisner)
