"""The best derivations in one sentence's pruned chart."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from structeg.arrays import Array
from structeg.structures.derivations import Edges, best_derivations, only
from structeg.structures.grammar.corpus import Forests

_TOP = -1  # the node above the roots


def best_in_forest(forests: Forests, i: int, parts: Array, count: int) -> Iterator[tuple[float, list[int]]]:
    """Up to `count` scores with their nodes, the best first. `parts` are sentence i's scores, in one dimension."""
    first_node, last_node = forests.starts[0, i : i + 2]
    edges = [forests.edges[begin:end] for begin, end in pairwise(forests.pointers[first_node : last_node + 1])]
    inside = parts[: len(edges)].copy()
    first_root = int((forests.starts[:3, i + 1] - forests.starts[:3, i]).sum())  # among the parts
    roots = forests.roots[forests.starts[3, i] : forests.starts[3, i + 1]]

    def edges_of(node: int) -> Edges:
        if node == _TOP:
            return Edges(inside[roots] + parts[first_root : first_root + len(roots)], lambda root: [int(roots[root])])
        if not len(own := edges[node]):
            return only()
        left, right, rule, split = own.T
        return Edges(inside[left] + inside[right] + parts[rule] + parts[split], lambda edge: own[edge, :2].tolist())

    for node in range(len(edges)):  # Children come before their parents.
        inside[node] += edges_of(node).scores.max()
    best = float(np.max(edges_of(_TOP).scores))
    return ((best - loss, nodes[1:]) for loss, nodes in best_derivations(_TOP, edges_of, count))
