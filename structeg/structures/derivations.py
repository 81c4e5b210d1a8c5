"""The best derivations in a hypergraph, found lazily, so that time is linear in their number. It needs no torch."""

import functools
import heapq
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from structeg.arrays import Array

Node = TypeVar("Node", bound=Hashable)
_Departures = tuple[tuple[int, int], ...]  # each is a place in a derivation, and the rank of the edge taken there


class Edges(NamedTuple):
    """Edges are the ways to build a node. A leaf has one, with no children."""

    scores: Array  # of the best derivation through each
    children: Callable[[int], Sequence]  # of the edge with this number


def only(children: Sequence = ()) -> Edges:
    """Return the single edge of a leaf, or of another node that can be built in one way alone."""
    return Edges(np.zeros(1), lambda _: children)


def best_derivations(root: Node, edges_of: Callable[[Node], Edges], count: int) -> Iterator[tuple[float, list[Node]]]:
    """Yield up to `count` derivations, best first: how far each is below the best, and its nodes from the root.

    A derivation takes each node's best edge, but at a few *departures*. Its successors take the next edge at its last
    departure, or depart at one later place. That reaches each derivation once, and after all that are better.
    """

    @functools.cache
    def ranked(node: Node) -> tuple[list[float], Callable[[int], Sequence[Node]]]:
        scores, children = edges_of(node)
        order = np.argsort(-scores, kind="stable")[:count]
        order = order[scores[order] > -math.inf].tolist()
        return (scores[order[0]] - scores[order]).tolist(), lambda rank: children(order[rank])

    @functools.cache
    def best_edge(node: Node) -> tuple[float, Sequence[Node]]:
        """Return the loss of the second best, and the children of the best."""
        losses, children = ranked(node)
        return losses[1] if len(losses) > 1 else math.inf, children(0)

    waiting: list[tuple[float, _Departures]] = [(0.0, ())]
    bound = math.inf  # No greater loss can still be among the best.
    for remaining in range(count, 0, -1):
        if not waiting:
            return
        loss, departures = heapq.heappop(waiting)
        ranks = dict(departures)
        last = max(ranks, default=-1)
        nodes: list[Node] = []
        open_nodes = [root]
        while open_nodes:
            node = open_nodes.pop()
            place = len(nodes)
            nodes.append(node)
            if rank := ranks.get(place):
                losses, children = ranked(node)
                open_nodes += children(rank)
                if place == last and rank + 1 < len(losses):
                    further = loss + losses[rank + 1] - losses[rank]
                    heapq.heappush(waiting, (further, (*departures[:-1], (place, rank + 1))))
                continue
            second, best = best_edge(node)
            open_nodes += best
            if place > last and loss + second < bound:
                heapq.heappush(waiting, (loss + second, (*departures, (place, 1))))
        if len(waiting) > 2 * remaining:
            waiting = heapq.nsmallest(remaining, waiting)
            bound = waiting[-1][0]
        yield loss, nodes
