"""A corpus of non-projective dependency trees with one root, laid out as `Arcs` is."""

from typing import NamedTuple

from structeg.arrays import Array
from structeg.structures.arcs.corpus import register_trees
from structeg.structures.spanning import cpu


class CrossingArcs(NamedTuple):
    starts: Array
    labels: Array


register_trees(CrossingArcs, cpu)
