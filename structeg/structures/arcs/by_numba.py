"""The CPU kernels of projective trees."""

from structeg.structures.arcs import cpu_batch
from structeg.structures.arcs.relations import WithRelations
from structeg.structures.arcs.structure import DependencyTree

WithRelations(cpu_batch).register(DependencyTree, "numba", "host")
