"""The CPU kernels of projective trees."""

from structeg.structures.arcs import cpu
from structeg.structures.arcs.relations import WithRelations
from structeg.structures.arcs.structure import DependencyTree

WithRelations(cpu).register(DependencyTree, "numba", "host")
