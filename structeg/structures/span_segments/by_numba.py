"""The CPU kernels of segments from spans."""

from structeg.structures.backends.on_cpu import CpuCall, OnCpu, lengths_array, scores_array
from structeg.structures.span_segments import cpu
from structeg.structures.span_segments.structure import SpanSegments


def _prepare(chain: SpanSegments) -> CpuCall:
    spans, transitions = chain._scores
    _, width, widest, count = spans.shape
    scores = (
        scores_array(chain, "spans", spans, (width, max(widest, 1), max(count, 1))),
        scores_array(chain, "transitions", transitions, (count, count)),
    )
    seconds = width * count * (3 * widest + count / 2) * 1e-9
    layout = (lengths_array(chain, chain.lengths, width),)
    return CpuCall(cpu, layout, scores, seconds, 2 * width)


OnCpu(_prepare).register(SpanSegments, "numba", "host")
