"""Chooses the order in which to sum out a graph's vertices."""

import functools
import math
from itertools import combinations
from typing import NamedTuple

Clique = tuple[int, ...]
_WIDEST_COUNTED = 30  # A vertex with more neighbours is too wide in any case, and its fill is slow to count.
_HOPELESS = 2**60  # entries, past which no more is needed to refuse the graph


class JunctionTree(NamedTuple):
    order: list[int]  # of elimination
    width: int
    entries: int  # of all its tables


@functools.lru_cache(256)
def junction_tree(cliques: tuple[Clique, ...], sizes: tuple[int, ...]) -> JunctionTree:
    """Choose the better order of two: least fill first, and the given numbering, which is best for a grid."""
    return min((_eliminate(cliques, sizes, greedy) for greedy in (False, True)), key=lambda tree: tree.entries)


def _eliminate(cliques: tuple[Clique, ...], sizes: tuple[int, ...], greedy: bool) -> JunctionTree:
    neighbours: dict[int, set[int]] = {vertex: set() for vertex in range(len(sizes))}
    for clique in cliques:
        for vertex in clique:
            neighbours[vertex].update(other for other in clique if other != vertex)

    def fill(vertex: int) -> int:
        """Count the edges that eliminating the vertex adds."""
        if len(neighbours[vertex]) > _WIDEST_COUNTED:
            return len(neighbours[vertex]) ** 2
        return sum(b not in neighbours[a] for a, b in combinations(neighbours[vertex], 2))

    fills = {vertex: fill(vertex) if greedy else 0 for vertex in neighbours}
    order: list[int] = []
    width = entries = 0
    while fills and entries < _HOPELESS:
        vertex = min(fills, key=fills.__getitem__) if greedy else len(order)
        others = neighbours.pop(vertex)
        del fills[vertex]
        order.append(vertex)
        width = max(width, len(others))
        entries += min(sizes[vertex] * math.prod(sizes[other] for other in others), 2**80)
        for other in others:
            neighbours[other] = (neighbours[other] | others) - {other, vertex}
        if greedy:
            affected = others.union(*(neighbours[other] for other in others))
            fills |= {other: fill(other) for other in affected}
    return JunctionTree(order, width, entries)
