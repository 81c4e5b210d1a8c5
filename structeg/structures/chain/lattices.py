"""A corpus of chains in which each token has only a few labels, for the fused kernels.

A node is one of a token's active labels, and the first is the gold one.
The feature matrix is packed. A sentence's parts are its nodes, and then its edges: by token, by the node that they
enter, and by the node that they leave.
"""

import math
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline
from structeg.kernels.semirings import LOG
from structeg.kernels.simd import LANES
from structeg.kernels.vectors import NEGLIGIBLE, fill
from structeg.structures.corpus import register


class Lattices(NamedTuple):
    starts: Array  # [sentences + 1]: each one's first token
    nodes: Array  # [tokens + 1]: each one's first node
    labels: Array  # int16 [nodes]
    legal: Array  # as `Chains.legal`; empty if all is


@allocating
def workspace(lattices: Lattices, rows: int) -> Array:
    return np.empty(rows * LANES)


@inline
def nodes_at(lattices: Lattices, i: int, token: int) -> tuple[int, int]:
    """Return the range of the token's nodes among its sentence's parts."""
    offset = lattices.nodes[lattices.starts[i]]
    return lattices.nodes[token] - offset, lattices.nodes[token + 1] - offset


@inline
def count_nodes(lattices: Lattices, i: int) -> int:
    return lattices.nodes[lattices.starts[i + 1]] - lattices.nodes[lattices.starts[i]]


@helper
def constrain(lattices: Lattices, i: int, out: Array) -> None:
    nodes = lattices.nodes
    labels = lattices.labels
    legal = lattices.legal
    first_token = lattices.starts[i]
    last_token = lattices.starts[i + 1] - 1
    fill(out, 0, len(out), 0.0)
    if not len(legal):
        return
    edge = count_nodes(lattices, i)
    for token in range(first_token + 1, last_token + 1):
        for node in range(nodes[token], nodes[token + 1]):
            for source in range(nodes[token - 1], nodes[token]):
                out.flat[edge] = legal[1 + labels[source], labels[node]]
                edge += 1
    for token, row in ((first_token, len(legal) - 2), (last_token, len(legal) - 1)):
        for node in range(nodes[token], nodes[token + 1]):
            out.flat[node - nodes[first_token]] += legal[row, labels[node]]


@helper
def annotate(lattices: Lattices, i: int, gold: Array, cost: Array) -> None:
    edge = count_nodes(lattices, i)
    sources = 0
    for token in range(lattices.starts[i], lattices.starts[i + 1]):
        begin, end = nodes_at(lattices, i, token)
        gold.flat[begin] = 1.0
        for node in range(begin + 1, end):
            cost.flat[node] = 1.0
        if sources:
            gold.flat[edge] = 1.0
        edge += sources * (end - begin)
        sources = end - begin


@inline
def _combine(out: Array, begin: int, end: int, semiring: int) -> float:
    """Return ⊕ of this range of `out`. The terms become their shares, which for a maximum are 0 and one 1."""
    best = begin
    for place in range(begin + 1, end):
        best = place if out.flat[place] > out.flat[best] else best
    top = out.flat[best]
    mass = 0.0
    for place in range(begin, end):
        below = out.flat[place] - top
        out.flat[place] = 1.0 if place == best else math.exp(below) if semiring == LOG and below > NEGLIGIBLE else 0.0
        mass += out.flat[place]
    if mass == 1:
        return top
    inverse = 1 / mass
    for place in range(begin, end):
        out.flat[place] *= inverse
    return top + math.log(mass)


@helper
def infer(lattices: Lattices, i: int, parts: Array, alpha: Array, out: Array, semiring: int, wanted: bool) -> float:
    """Return the value. The forward pass puts each edge's chance given its node in `out`; the backward scales it."""
    fill(out, 0, len(parts), 0.0)
    edge = count_nodes(lattices, i)
    before = begin = end = 0
    for token in range(lattices.starts[i], lattices.starts[i + 1]):
        before = begin
        begin, end = nodes_at(lattices, i, token)
        for node in range(begin, end):
            for n in range(begin - before):
                out.flat[edge + n] = parts.flat[edge + n] + alpha[before + n]
            alpha[node] = parts.flat[node] + (_combine(out, edge, edge + begin - before, semiring) if begin else 0.0)
            edge += begin - before
    for node in range(begin, end):
        out.flat[node] = alpha[node]
    value = _combine(out, begin, end, semiring)
    if not wanted:
        return value
    for token in range(lattices.starts[i + 1] - 1, lattices.starts[i], -1):
        before, begin = nodes_at(lattices, i, token - 1)
        for node in range(nodes_at(lattices, i, token)[1] - 1, begin - 1, -1):
            edge -= begin - before
            for n in range(begin - before):
                out.flat[edge + n] *= out.flat[node]
                out.flat[before + n] += out.flat[edge + n]
    return value


register(Lattices, workspace=workspace, constrain=constrain, annotate=annotate, infer=infer)
