"""The CPU kernels of alignments."""

from structeg.structures.alignment import cpu
from structeg.structures.alignment.structure import Alignment
from structeg.structures.backends.on_cpu import CpuCall, OnCpu, lengths_array, scores_array


def _prepare(grid: Alignment) -> CpuCall:
    rows, columns = grid._like.shape[1:3]
    layout = lengths_array(grid, grid.lengths, rows), lengths_array(grid, grid.other_lengths, columns)
    scores = (scores_array(grid, "scores", grid._like, (rows, columns, 3)),)
    return CpuCall(cpu, layout, scores, rows * columns * 40e-9, rows + columns)


OnCpu(_prepare).register(Alignment, "numba", "host")
