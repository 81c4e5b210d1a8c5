"""The best spanning tree of a `table`, by Chu, Liu and Edmonds, in Tarjan's form for dense graphs: O(n²).

Each node takes its best incoming arc. A cycle of those becomes a new node, whose arcs score what they gain over the arc
that they would replace. For a single root, a node takes an arc from the root only if it has no other.
"""

from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper
from structeg.kernels.vectors import NEVER


class Contraction(NamedTuple):
    """A contraction's nodes are the root, the words, and then the cycles."""

    gains: Array  # [node, head word]
    entries: Array  # [node, head word]: the word within the node that this arc enters
    groups: Array  # for each word, the outermost node that holds it
    cycles: Array  # for each node, the cycle that it is on, or 0
    sources: Array  # for each node, the head of its best arc; −1 once an outer node's arc has replaced that
    paths: Array  # for each node, the word from which the search reached it, or 0


@allocating
def new_contraction(n: int) -> Contraction:
    by_node = np.zeros((4, 2 * n + 1), np.int64)
    arcs = (2 * n + 1, n + 1)
    return Contraction(np.empty(arcs), np.empty(arcs, np.int32), by_node[0], by_node[1], by_node[2], by_node[3])


@helper
def _best_source(work: Contraction, n: int, node: int, multiroot: bool) -> int:
    """Return the head of the node's best arc, or −1 if no arc enters it."""
    best = work.gains[node, 0] if multiroot else NEVER
    source = 0 if work.gains[node, 0] > NEVER else -1
    for h in range(1, n + 1):
        if work.gains[node, h] > best and work.groups[h] != node:
            best = work.gains[node, h]
            source = h
    return source


@helper
def _contract(work: Contraction, n: int, member: int, cycle: int) -> None:
    gains = work.gains
    for h in range(n + 1):
        gains[cycle, h] = NEVER
    while work.cycles[member] != cycle:
        work.cycles[member] = cycle
        replaced = gains[member, work.sources[member]]
        for h in range(n + 1):
            gain = gains[member, h] - replaced
            work.entries[cycle, h] = work.entries[member, h] if gain > gains[cycle, h] else work.entries[cycle, h]
            gains[cycle, h] = max(gain, gains[cycle, h])
        member = work.groups[work.sources[member]]
    for word in range(1, n + 1):
        if work.cycles[work.groups[word]] == cycle:
            work.groups[word] = cycle


@helper
def _expand(work: Contraction, newest: int, heads: Array) -> None:
    for node in range(newest, 0, -1):
        source = work.sources[node]
        if source >= 0:
            inner = np.int64(work.entries[node, source])
            heads[inner - 1] = source
            while inner != node:
                work.sources[inner] = -1
                inner = work.cycles[inner]


@helper
def best(table: Array, n: int, multiroot: bool, work: Contraction, heads: Array) -> float:
    """Return the best score. If it is finite, `heads` [n] gets its tree."""
    for node in range(2 * n + 1):
        work.groups[node] = node
        work.cycles[node] = work.paths[node] = 0
    for d in range(1, n + 1):
        for h in range(n + 1):
            work.gains[d, h] = table[d, h]
            work.entries[d, h] = d
    work.paths[0] = -1
    newest = n
    roots = 0
    for word in range(1, n + 1):
        node = work.groups[word]
        while not work.paths[node]:
            work.paths[node] = word
            source = work.sources[node] = _best_source(work, n, node, multiroot)
            roots += source == 0
            if source < 0 or (roots > 1 and not multiroot):
                return NEVER
            node = work.groups[source]
            if work.paths[node] == word:
                newest += 1
                _contract(work, n, node, newest)
                node = newest
    _expand(work, newest, heads)
    score = 0.0
    for d in range(n):
        score += table[d + 1, heads[d]]
    return score
