"""EG's updates on several threads, by the rule of several processes, on shared memory.

A round deals some examples out to R threads. A row of weights that only one thread reads is updated in place. Of any
other, each thread moves its own copy by R times its change, and the row then becomes the mean of the copies (CoCoA+).
So the dual cannot fall, no two threads write one place, and the result does not depend on their timing.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from structeg.arrays import Array
from structeg.kernels.jit import inline, kernel
from structeg.kernels.simd import prefetch
from structeg.kernels.threads import spread
from structeg.linear.matrix import FeatureMatrix
from structeg.optim.problem.weights import Weights
from structeg.optim.routes.visit import FusedProblem, following, prefetch_attributes
from structeg.optim.step.kernel import update

_ROUND = 256  # examples
_AHEAD = 16  # rows
_SECONDS_A_ROW = 1e-7
_MOST_SHARED = 2**22  # weights, for each thread. A round that would share more runs on one.


class Round(NamedTuple):
    """A mark counts only if it is at least `first_mark`, so that no round need clear those of the last."""

    readers: Array  # for each row: first_mark + its one thread, or first_mark + R if it has several
    places: Array  # for each shared row, its place among the copies
    shared: Array  # those rows, in that order
    owners: Array  # for each example, first_mark + its thread
    threads: int
    first_mark: int


def can_use_threads(fused: FusedProblem) -> bool:
    matrix = fused.matrix
    is_plain = not (fused.constants.threshold or matrix.dense.size or len(matrix.support) or len(matrix.stiffness))
    return is_plain and not matrix.packed  # There, dealing out takes about as long as the updates.


class ThreadedUpdates:
    def __init__(self, fused: FusedProblem, weights: Weights, threads: int) -> None:
        """The weights' `point` moves into a table that has room for the copies after it."""
        rows, columns = fused.weights.shape
        most = min(rows, _MOST_SHARED // columns)
        self.table = np.zeros((rows + threads * most, columns))
        self.table[:rows] = fused.weights
        self.point = weights.point = torch.from_numpy(self.table[:rows].reshape(-1))
        marks = np.zeros(rows, np.int32), np.zeros(rows, np.int32), np.zeros(most, np.int64)
        self.round = Round(*marks, np.zeros(len(fused.duals.visited), np.int32), threads, 1)

    def update(self, fused: FusedProblem, ids: Array, aim: float) -> None:
        rows = len(fused.weights)
        for own in np.array_split(ids, math.ceil(len(ids) / _ROUND)):
            self._update_round(fused._replace(weights=self.table[:rows]), own, aim)

    def _update_round(self, fused: FusedProblem, ids: Array, aim: float) -> None:
        threads = self.round.threads
        rows = len(fused.weights)
        plan = self.round = self.round._replace(first_mark=self.round.first_mark + threads + 1)
        count = _deal(fused.matrix, ids, plan)
        if count < 0:
            update(fused, ids, aim)
            return
        matrix = fused.matrix._replace(first_copy=rows, copies=float(threads))

        def work(begin: int, end: int) -> None:
            for thread in range(begin, end):
                own = ids[plan.owners[ids] == plan.first_mark + thread]
                _make_copies(matrix, own, plan, count, rows + thread * count, self.table)
                update(fused._replace(matrix=matrix, weights=self.table), own, aim)
                _name_originals(matrix, own, plan, rows + thread * count)

        cores = min(threads, torch.get_num_threads())
        spread(work, threads, 1.0, cores)
        spread(_average_copies, count, count * _SECONDS_A_ROW, cores, plan, count, rows, self.table)


@inline
def _entries(matrix: FeatureMatrix, block: int, i: int) -> tuple[int, int]:
    return matrix.pointers[matrix.items[block, i]], matrix.pointers[matrix.items[block, i + 1]]


@inline
def _prefetch_row(table: Array, row: int) -> None:
    prefetch(table, (row, 0))
    prefetch(table, (row, table.shape[1] - 1))


@inline
def _if_below(a: int, b: int, then: int, otherwise: int) -> int:
    """By arithmetic, since a processor would mispredict the test."""
    return otherwise + ((then - otherwise) & ((a - b) >> 63))


@kernel
def _deal(matrix: FeatureMatrix, ids: Array, plan: Round) -> int:
    """Give each example to the thread with the least work so far. Returns the number of shared rows, or −1."""
    loads = np.zeros(plan.threads)
    several = plan.first_mark + plan.threads
    count = 0
    for n, i in enumerate(ids):
        prefetch_attributes(matrix, following(ids, n))
        if plan.owners[i] < plan.first_mark:
            plan.owners[i] = plan.first_mark + loads.argmin()
        mark = plan.owners[i]
        for block in range(len(matrix.heights)):
            begin, end = _entries(matrix, block, i)
            loads[mark - plan.first_mark] += end - begin
            for place in range(np.uint64(begin), np.uint64(end)):
                row = np.uint32(matrix.attributes[place])
                reader = plan.readers[row] = _if_below(plan.readers[row], plan.first_mark, mark, plan.readers[row])
                if (reader - mark) * (reader - several):  # It is another thread's alone.
                    if count + matrix.heights[block] > len(plan.shared):
                        return -1
                    plan.readers[row] = several
                    plan.places[row] = count
                    for r in range(matrix.heights[block]):
                        plan.shared[count] = row + r
                        count += 1
    return count


@kernel
def _make_copies(matrix: FeatureMatrix, ids: Array, plan: Round, count: int, first_row: int, table: Array) -> None:
    """Copy the shared rows to `first_row` on, and let these examples' attributes name the copies."""
    for n in range(count):
        _prefetch_row(table, plan.shared[min(n + _AHEAD, count - 1)])
        for k in range(table.shape[1]):
            table[first_row + n, k] = table[plan.shared[n], k]
    several = plan.first_mark + plan.threads
    for n, i in enumerate(ids):
        prefetch_attributes(matrix, following(ids, n))
        for block in range(len(matrix.heights)):
            begin, end = _entries(matrix, block, i)
            for place in range(np.uint64(begin), np.uint64(end)):
                row = np.uint32(matrix.attributes[place])
                if row < first_row:  # An example may come twice.
                    copy = first_row + plan.places[row]
                    matrix.attributes[place] = _if_below(plan.readers[row], several, int(row), copy)


@kernel
def _name_originals(matrix: FeatureMatrix, ids: Array, plan: Round, first_row: int) -> None:
    for i in ids:
        for block in range(len(matrix.heights)):
            begin, end = _entries(matrix, block, i)
            for place in range(np.uint64(begin), np.uint64(end)):
                row = matrix.attributes[place]
                original = plan.shared[np.uint64(max(row - first_row, 0))]
                matrix.attributes[place] = _if_below(row, first_row, row, original)


@kernel
def _average_copies(begin: int, end: int, plan: Round, count: int, first_row: int, table: Array) -> None:
    for n in range(begin, end):
        _prefetch_row(table, plan.shared[min(n + _AHEAD, end - 1)])
        row = plan.shared[n]
        for k in range(table.shape[1]):
            change = 0.0
            for thread in range(plan.threads):
                change += table[first_row + thread * count + n, k] - table[row, k]
            table[row, k] += change / plan.threads
