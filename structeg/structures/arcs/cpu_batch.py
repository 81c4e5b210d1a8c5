"""Eisner's algorithm on a padded batch of arcs, as `dispatch/on_cpu.py` describes the kernels."""

import math

from structeg.arrays import Array
from structeg.kernels.jit import kernel
from structeg.kernels.vectors import NEVER
from structeg.structures.arcs import cpu
from structeg.structures.arcs.batches import Arcs, batch_kernels
from structeg.structures.arcs.table import Sentences, new_table, pack, unpack

marginals, walks = batch_kernels(cpu, __name__)


@kernel
def covariances(
    begin: int, end: int, layout: Sentences, scores: Arcs, direction: Arcs, values: Array, out: Arcs
) -> None:
    width = scores[0].shape[1]
    work = cpu.workspace(width)
    means = cpu.new_charts(width)
    changes = cpu.new_charts(width)
    table = new_table(width)
    found = new_table(width)
    for b in range(begin, end):
        n = layout.lengths[b]
        if not pack(scores[0][b % len(scores[0])], width, n, table):
            values[b] = math.nan
        elif n:
            pack(direction[0][b], width, n, found)
            if cpu.covariance(table, n, layout.multiroot, work, means, changes, found) > NEVER:
                unpack(found, n, out[0][b], width)
