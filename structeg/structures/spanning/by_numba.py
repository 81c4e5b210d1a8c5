"""The CPU kernels of non-projective trees."""

from structeg.structures.spanning.search import ON_CPU
from structeg.structures.spanning.structure import SpanningTree

ON_CPU.register(SpanningTree, "numba", "host")
