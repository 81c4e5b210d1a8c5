"""The CPU kernels of sparse chains."""

import torch

from structeg.structures.backends.on_cpu import CpuCall, OnCpu, scores_array
from structeg.structures.chain.sparse import cpu
from structeg.structures.chain.sparse.structure import SparseChain
from structeg.structures.common.checks import check_indices, check_shape
from structeg.structures.common.parts import as_array


def _prepare(chain: SparseChain) -> CpuCall:
    emissions, transitions, *ends = chain._scores
    batch, width, count = emissions.shape
    index = as_array(chain.index, torch.long)
    check_indices("index", index, 0, count - 1)
    check_shape("mask", chain.mask.shape, (batch, width))
    start, end = (emissions.new_zeros(count) if part is None else part for part in ends)
    scores = (
        scores_array(chain, "emissions", emissions, (width, count)),
        scores_array(chain, "transitions", transitions, (len(index),)),
        scores_array(chain, "start", start, (count,)),
        scores_array(chain, "end", end, (count,)),
    )
    layout = cpu.graph(index, count, as_array(chain.mask, torch.bool))
    return CpuCall(cpu, layout, scores, width * len(index) * 3e-9, width)


OnCpu(_prepare).register(SparseChain, "numba")
