"""The CPU kernels of span trees."""

from structeg.structures.backends.on_cpu import CpuCall, OnCpu, lengths_array, scores_array
from structeg.structures.spans import cpu
from structeg.structures.spans.structure import SpanTree


def _prepare(tree: SpanTree) -> CpuCall:
    _, width, _, count = tree._like.shape
    empty = -1 if tree.empty_label is None else int(tree.empty_label)
    spans = scores_array(tree, "spans", tree._like, (width, width, max(count, empty + 1, 1)))
    layout = cpu.Trees(lengths_array(tree, tree.lengths, width), empty)
    return CpuCall(cpu, layout, (spans,), width * width * (count + width / 2) * 0.8e-9, 6 * width)


OnCpu(_prepare).register(SpanTree, "numba")
