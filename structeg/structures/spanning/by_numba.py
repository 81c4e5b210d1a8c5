"""The CPU kernels of non-projective trees."""

from structeg.structures.spanning.structure import ON_CPU, SpanningTree

ON_CPU.register(SpanningTree, "numba", "host")
