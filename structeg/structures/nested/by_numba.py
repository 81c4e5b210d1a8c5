"""The CPU kernels of nested spans."""

from structeg.structures.backends.on_cpu import CpuCall, OnCpu, lengths_array, scores_array
from structeg.structures.nested import cpu
from structeg.structures.nested.structure import NestedSpans


def _prepare(nested: NestedSpans) -> CpuCall:
    _, width, widest, count = nested._like.shape
    spans = scores_array(nested, "spans", nested._like, (width, max(widest, 1), max(count, 1)))
    seconds = width * widest * (30 + 2 * count + widest) * 1e-9
    layout = lengths_array(nested, nested.lengths, width), nested.flat
    return CpuCall(cpu, layout, (spans,), seconds, cpu.DRAWS * width)


OnCpu(_prepare).register(NestedSpans, "numba", "host")
