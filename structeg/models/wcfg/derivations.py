"""The best derivations in one sentence's pruned chart."""

import heapq
from itertools import pairwise
from typing import NamedTuple

from structeg.arrays import Array
from structeg.structures.grammar.corpus import Forests


class Derivation(NamedTuple):
    score: float
    node: int
    children: tuple["Derivation", ...] = ()

    def nodes(self) -> list[int]:
        found = []
        waiting = [self]
        while waiting:
            derivation = waiting.pop()
            found.append(derivation.node)
            waiting += derivation.children
        return found


def best_derivations(forests: Forests, i: int, parts: Array, count: int) -> list[Derivation]:
    """Up to `count`, the best first. `parts` are sentence i's scores, in one dimension."""
    scores = parts.tolist()
    first_node, last_node = forests.starts[0, i : i + 2]
    pointers = forests.pointers[first_node : last_node + 1].tolist()
    by_node: list[list[Derivation]] = []  # Children come before their parents.
    for node, (begin, end) in enumerate(pairwise(pointers)):
        edges = [
            (scores[node] + scores[rule] + scores[split], by_node[left], by_node[right])
            for left, right, rule, split in forests.edges[begin:end].tolist()
        ]
        by_node.append(_merge(node, edges, count) if edges else [Derivation(scores[node], node)])
    first_root = int((forests.starts[:3, i + 1] - forests.starts[:3, i]).sum())  # among the parts
    rooted = [
        derivation._replace(score=derivation.score + scores[first_root + r])
        for r, node in enumerate(forests.roots[forests.starts[3, i] : forests.starts[3, i + 1]])
        for derivation in by_node[node]
    ]
    return heapq.nlargest(count, rooted, key=lambda derivation: derivation.score)


def _merge(node: int, edges: list[tuple[float, list[Derivation], list[Derivation]]], count: int) -> list[Derivation]:
    """A node's best, from each edge's own score and its children's best. A pair waits until a better one is taken."""

    def candidate(edge: int, a: int, b: int) -> tuple[float, int, int, int]:
        score, lefts, rights = edges[edge]
        return -(score + lefts[a].score + rights[b].score), edge, a, b

    waiting = sorted(candidate(edge, 0, 0) for edge in range(len(edges)))
    found: list[Derivation] = []
    while waiting and len(found) < count:
        negated_score, edge, a, b = heapq.heappop(waiting)
        _, lefts, rights = edges[edge]
        found.append(Derivation(-negated_score, node, (lefts[a], rights[b])))
        if b + 1 < len(rights):
            heapq.heappush(waiting, candidate(edge, a, b + 1))
        if b == 0 and a + 1 < len(lefts):
            heapq.heappush(waiting, candidate(edge, a + 1, 0))
    return found
