"""The CPU kernels of semi-Markov chains."""

from structeg.structures.backends.on_cpu import CpuCall, OnCpu, lengths_array, scores_array
from structeg.structures.segments import cpu
from structeg.structures.segments.structure import SemiMarkov


def _prepare(chain: SemiMarkov) -> CpuCall:
    _, steps, longest, count, _ = chain._like.shape
    edges = scores_array(chain, "edges", chain._like, (steps, max(longest, 2), count, count))
    layout = (lengths_array(chain, chain.lengths, steps + 1),)
    return CpuCall(cpu, layout, (edges,), edges[:1].size * 4e-9, steps + 1)


OnCpu(_prepare).register(SemiMarkov, "numba")
