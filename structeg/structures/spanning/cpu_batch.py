"""The kernels of spanning trees on a padded batch of arcs, as `cpu_structure.py` describes the kernels."""

import math

from structeg.arrays import Array
from structeg.kernels.jit import kernel
from structeg.kernels.vectors import NEVER
from structeg.structures.arcs.table import Sentences, new_table, pack, unpack
from structeg.structures.spanning import cpu

Arcs = tuple[Array]  # [B,N,N]


@kernel
def marginals(begin: int, end: int, layout: Sentences, scores: Arcs, values: Array, out: Arcs) -> None:
    width = scores[0].shape[1]
    work = cpu.workspace(width)
    table = new_table(width)
    found = new_table(width)
    wanted = len(out[0]) > 0
    for b in range(begin, end):
        n = layout.lengths[b]
        if not pack(scores[0][b % len(scores[0])], width, n, table):
            values[b] = math.nan
        elif n:
            value = values[b] = cpu.marginals(table, n, layout.multiroot, work, found, wanted)
            if wanted and value > NEVER:
                unpack(found, n, out[0][b], width)


@kernel
def walks(
    begin: int, end: int, layout: Sentences, scores: Arcs, summed: bool, uniforms: Array, values: Array, heads: Array
) -> None:
    width = scores[0].shape[1]
    work = cpu.workspace(width)
    table = new_table(width)
    for b in range(begin, end):
        n = layout.lengths[b]
        if not pack(scores[0][b % len(scores[0])], width, n, table):
            values[b] = math.nan
        elif n and summed:
            values[b] = cpu.samples(table, n, layout.multiroot, work, uniforms[b], heads[b])
        elif n:
            values[b] = cpu.best(table, n, layout.multiroot, work, heads[b, 0])
