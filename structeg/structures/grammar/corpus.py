"""A corpus of pruned grammar charts, for the fused kernels.

The feature matrix is packed. A sentence's parts are its nodes (labelled spans, children before parents), then its
rules, its splits and its roots. An edge is one way to build a node, and scores its rule, its split and its children.
"""

import math
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline
from structeg.kernels.semirings import LOG, MAX
from structeg.kernels.simd import LANES, store, where
from structeg.kernels.vectors import NEGLIGIBLE, NEVER, fill, first
from structeg.structures.corpus import register


class Forests(NamedTuple):
    starts: Array  # [4, sentences + 1]: where each one's nodes, rules, splits and roots begin, each counted apart
    pointers: Array  # [nodes + 1]: where each node's edges begin. A word's node has none.
    edges: Array  # int32 [edges, 4]: left node, right node, rule and split, as numbers of the sentence's parts
    roots: Array  # [roots]: each one's node
    labels: Array  # bool [nodes]: the gold trees, or where decoding writes


@allocating
def workspace(forests: Forests, rows: int) -> Array:
    """Allocate each node's inside score, its marginal and its best edge."""
    return np.zeros((3, rows * LANES))


@inline
def _count(forests: Forests, i: int, blocks: int) -> int:
    count = 0
    for block in range(blocks):
        count += forests.starts[block, i + 1] - forests.starts[block, i]
    return count


@inline
def _at(part: int) -> tuple[int, int]:
    return part >> 4, part & 15


@helper
def constrain(forests: Forests, i: int, out: Array) -> None:
    fill(out, 0, len(out), 0.0)
    if len(out):
        store(out, (len(out) - 1, 0), where(first(_count(forests, i, 4) - (len(out) - 1) * LANES), 0.0, NEVER))


@helper
def annotate(forests: Forests, i: int, gold: Array, cost: Array) -> None:
    base = forests.starts[0, i]
    edges = forests.edges
    chosen = forests.labels[base : forests.starts[0, i + 1]]
    for node in range(len(chosen)):
        gold[_at(node)] = chosen[node]
        cost[_at(node)] = 1 - chosen[node]
        if chosen[node]:
            for e in range(forests.pointers[base + node], forests.pointers[base + node + 1]):
                if chosen[edges[e, 0]] and chosen[edges[e, 1]]:
                    gold[_at(edges[e, 2])] += 1.0
                    gold[_at(edges[e, 3])] += 1.0
    for r in range(forests.starts[3, i + 1] - forests.starts[3, i]):
        gold[_at(_count(forests, i, 3) + r)] = chosen[forests.roots[forests.starts[3, i] + r]]


@inline
def _edge(edges: Array, e: int, parts: Array, work: Array) -> float:
    return work[0, edges[e, 0]] + work[0, edges[e, 1]] + parts[_at(edges[e, 2])] + parts[_at(edges[e, 3])]


@helper
def _inside(forests: Forests, i: int, parts: Array, work: Array, semiring: int) -> float:
    """Fill `work`, give the root nodes their marginals, and return the total."""
    pointers = forests.pointers[forests.starts[0, i] :]
    edges = forests.edges
    for node in range(_count(forests, i, 1)):
        top = NEVER if pointers[node] < pointers[node + 1] else 0.0
        mass = 0.0
        for e in range(pointers[node], pointers[node + 1]):
            score = _edge(edges, e, parts, work)
            if score > top:
                top = score
                work[2, node] = e
        if semiring == LOG and pointers[node + 1] > pointers[node] + 1:
            for e in range(pointers[node], pointers[node + 1]):
                shifted = _edge(edges, e, parts, work) - top
                mass += 1.0 if shifted == 0 else math.exp(shifted) if shifted > NEGLIGIBLE else 0.0
        work[0, node] = top + parts[_at(node)] + (math.log(mass) if mass > 1 else 0.0)
        work[1, node] = 0.0
    roots = forests.roots[forests.starts[3, i] : forests.starts[3, i + 1]]
    base = _count(forests, i, 3)
    top = NEVER
    best = 0
    mass = 0.0
    for r in range(len(roots)):
        if work[0, roots[r]] + parts[_at(base + r)] > top:
            top = work[0, roots[r]] + parts[_at(base + r)]
            best = r
    for r in range(len(roots)):
        work[1, roots[r]] = math.exp(work[0, roots[r]] + parts[_at(base + r)] - top) if semiring == LOG else r == best
        mass += work[1, roots[r]]
    for node in roots:
        work[1, node] /= mass
    return top + math.log(mass)


@helper
def _outside(forests: Forests, i: int, parts: Array, work: Array, semiring: int, out: Array) -> None:
    """Give the other nodes their marginals, and add those of the rules and splits to `out` unless it is empty."""
    pointers = forests.pointers[forests.starts[0, i] :]
    edges = forests.edges
    for node in range(_count(forests, i, 1) - 1, -1, -1):
        begin = pointers[node]
        end = pointers[node + 1]
        used = work[1, node]
        if used < 1e-18 or begin == end:
            continue
        if semiring == MAX:
            begin = int(work[2, node])
            end = int(work[2, node]) + 1
        for e in range(begin, end):
            shifted = _edge(edges, e, parts, work) + parts[_at(node)] - work[0, node] if end > begin + 1 else 0.0
            if shifted > NEGLIGIBLE:
                share = used * math.exp(shifted) if shifted else used
                work[1, edges[e, 0]] += share
                work[1, edges[e, 1]] += share
                if len(out):
                    out[_at(edges[e, 2])] += share
                    out[_at(edges[e, 3])] += share


@helper
def infer(forests: Forests, i: int, parts: Array, work: Array, out: Array, semiring: int, wanted: bool) -> float:
    value = _inside(forests, i, parts, work, semiring)
    if wanted:
        fill(out, 0, len(parts), 0.0)
        _outside(forests, i, parts, work, semiring, out)
        for node in range(_count(forests, i, 1)):
            out[_at(node)] = work[1, node]
        for r in range(forests.starts[3, i + 1] - forests.starts[3, i]):
            out[_at(_count(forests, i, 3) + r)] = work[1, forests.roots[forests.starts[3, i] + r]]
    return value


@helper
def decode(forests: Forests, i: int, parts: Array, work: Array) -> float:
    value = _inside(forests, i, parts, work, MAX)
    _outside(forests, i, parts, work, MAX, parts[:0])
    for node in range(_count(forests, i, 1)):
        forests.labels[forests.starts[0, i] + node] = work[1, node] > 0
    return value


register(Forests, workspace=workspace, constrain=constrain, annotate=annotate, infer=infer, decode=decode)
