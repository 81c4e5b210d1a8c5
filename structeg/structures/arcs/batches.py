"""Either kind of dependency tree on a padded batch of arcs, as `dispatch/on_cpu.py` describes the kernels."""

import math
from collections.abc import Callable
from types import ModuleType

from structeg.arrays import Array
from structeg.kernels.jit import kernel
from structeg.kernels.semirings import LOG
from structeg.kernels.vectors import NEVER
from structeg.structures.arcs.table import Sentences, new_table, pack, unpack

Arcs = tuple[Array]  # [B,N,N]


def batch_kernels(cpu: ModuleType, module: str) -> tuple[Callable[..., None], Callable[..., None]]:
    """Make the kernels `marginals` and `walks` from the functions for one table. They are cached in that module."""

    def marginals(begin: int, end: int, layout: Sentences, scores: Arcs, values: Array, out: Arcs) -> None:
        width = scores[0].shape[1]
        work = cpu.workspace(width)
        table = new_table(width)
        found = new_table(width)
        for b in range(begin, end):
            n = layout.lengths[b]
            if not pack(scores[0][b % len(scores[0])], width, n, table):
                values[b] = math.nan
            elif n:
                value = values[b] = cpu.marginals(table, n, layout.multiroot, work, found, len(out[0]) > 0)
                if len(out[0]) and value > NEVER:
                    unpack(found, n, out[0][b], width)

    def walks(
        begin: int,
        end: int,
        layout: Sentences,
        scores: Arcs,
        semiring: int,
        uniforms: Array,
        values: Array,
        heads: Array,
    ) -> None:
        width = scores[0].shape[1]
        work = cpu.workspace(width)
        table = new_table(width)
        for b in range(begin, end):
            n = layout.lengths[b]
            if not pack(scores[0][b % len(scores[0])], width, n, table):
                values[b] = math.nan
            elif n and semiring == LOG:
                values[b] = cpu.samples(table, n, layout.multiroot, work, uniforms[b], heads[b])
            elif n:
                values[b] = cpu.best(table, n, layout.multiroot, work, heads[b, 0])

    marginals.__module__ = walks.__module__ = module
    return kernel(marginals), kernel(walks)
