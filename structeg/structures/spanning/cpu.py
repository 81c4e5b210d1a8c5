"""Spanning trees on the CPU, over the tables of `arcs/cpu.py`: sums by the matrix-tree theorem, and the best tree.

The determinant comes from an elimination with no subtraction (Grassmann, Taksar and Heyman), so a strong cycle costs it
no precision. Eliminating word k gives its dependents its heads:

    pivot = Σ_h arcs[k, h]        arcs[d, h] += arcs[d, k] · arcs[k, h] / pivot        Z = Π pivot

A single root is the limit of weak arcs from the root, which then count in the last pivot only. The word that is left
for last must be one that can hang from the root, or else an earlier pivot is zero.

The best tree is by Chu, Liu and Edmonds, in Tarjan's form for dense graphs: O(n²). Each node takes its best incoming
arc. A cycle of those becomes a new node, whose arcs score what they gain over the arc that they would replace. For a
single root, a node takes an arc from the root only if it has no other.
"""

import math
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline
from structeg.kernels.semirings import LOG, MAX, REAL, choose, divisor, fraction, log_plus, log_total, times, zero
from structeg.kernels.simd import LANES, Vector, load, maximum, splat, store, total, where
from structeg.kernels.vectors import NEVER, add_to, exp, first
from structeg.structures.arcs.cpu import batch_kernels, lower, new_table

_LEAST = 1e-200  # Underflow's error grows by at most the inverse of the product of the pivots below 1.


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


class Workspace(NamedTuple):
    scores: Array  # the table, reordered and lowered
    arcs: Array  # each arc's value when its head or its dependent is eliminated
    shares: Array  # [k, h]: arcs[k, h] / pivot, and zero from k on
    uses: Array  # of `arcs`; in `REAL`, divided by them
    flow: Array  # a table, of which one row serves
    found: Array  # a table of marginals, for sampling
    given: Array  # the table, given the heads drawn so far
    heads: Array
    contraction: Contraction


@allocating
def workspace(n: int) -> Workspace:
    return Workspace(
        new_table(n),
        new_table(n),
        new_table(n),
        new_table(n),
        new_table(n),
        new_table(n),
        new_table(n),
        np.zeros(n, np.int64),
        new_contraction(n),
    )


@helper
def _copy(table: Array, n: int, out: Array) -> None:
    for d in range(1, n + 1):
        for h in range(0, n + 1, LANES):
            store(out, (d, h), load(table, (d, h)))


@helper
def _swap(table: Array, n: int, word: int) -> None:
    """Exchange this word with the first."""
    for h in range(n + 1):
        table[1, h], table[word, h] = table[word, h], table[1, h]
    for d in range(1, n + 1):
        table[d, 1], table[d, word] = table[d, word], table[d, 1]


@helper
def _lower(table: Array, n: int, multiroot: bool, out: Array) -> float:
    """Lower the rows as `lower` does. A tree has one arc from a single root, so those arcs get a separate shift."""
    _copy(table, n, out)
    if multiroot:
        return lower(out, n, False, out)
    shift = 0.0
    top_root = NEVER
    for d in range(1, n + 1):
        out[d, 0] = NEVER
        top = log_total(out[d, : n + 1], MAX)
        top = top if top > NEVER else 0.0
        for h in range(0, n + 1, LANES):
            store(out, (d, h), load(table, (d, h)) - top)
        shift += top
        top_root = max(top_root, out[d, 0])
    if top_root > NEVER:
        for d in range(1, n + 1):
            out[d, 0] -= top_root
    return shift + top_root


@inline
def _first_head(k: int, multiroot: bool) -> int:
    """Return the first head that counts in word k's pivot."""
    return 0 if multiroot or k == 1 else 1


@helper
def _eliminate(semiring: int, n: int, multiroot: bool, work: Workspace) -> float:
    """Return log Z. In `REAL` it is NaN if underflow could matter."""
    arcs = work.arcs
    for d in range(1, n + 1):
        for h in range(0, n + 1, LANES):
            store(arcs, (d, h), exp(load(work.scores, (d, h))) if semiring == REAL else load(work.scores, (d, h)))
    value = 0.0
    smallness = 1.0
    for k in range(n, 0, -1):
        if semiring == REAL:
            pivot = 0.0
            for h in range(_first_head(k, multiroot), k):
                pivot += arcs[k, h]
            smallness *= min(pivot, 1.0)
            if not smallness > _LEAST:
                return math.nan
            value += math.log(pivot)
            inverse = 1 / pivot
        else:
            inverse = -log_total(arcs[k, _first_head(k, multiroot) : k], LOG)
            value -= inverse
        for h in range(0, k, LANES):
            shares = where(first(k - h), times(semiring, load(arcs, (k, h)), inverse), zero(semiring))
            store(work.shares, (k, h), shares)
            if semiring == REAL:
                for d in range(1, k):
                    add_to(arcs, (d, h), shares * arcs[d, k])
            else:
                for d in range(1, k):
                    store(arcs, (d, h), log_plus(load(arcs, (d, h)), shares + arcs[d, k]))
    return value


@inline
def _part(semiring: int, work: Workspace, d: int, h: int, term: Vector) -> Vector:
    """Return the use of a term of `arcs[d, h]`."""
    if semiring == LOG:
        term = fraction(LOG, term, divisor(LOG, load(work.arcs, (d, h))))
    return term * load(work.uses, (d, h))


@helper
def _uses(semiring: int, n: int, multiroot: bool, work: Workspace) -> None:
    """Differentiate `_eliminate`, word by word in the opposite order."""
    arcs = work.arcs
    uses = work.uses
    flow = work.flow[0]  # the use of word k's shares
    for k in range(1, n + 1):
        for h in range(0, k + 1, LANES):
            store(flow, (h,), splat(0.0))
        rest = 1.0  # the use of its pivot
        for d in range(1, k):
            through = splat(0.0)
            for h in range(0, k, LANES):
                part = _part(semiring, work, d, h, times(semiring, load(work.shares, (k, h)), arcs[d, k]))
                add_to(flow, (h,), part)
                through += part
            uses[d, k] = total(through)
            rest -= uses[d, k]
            if semiring == REAL:
                uses[d, k] = uses[d, k] / arcs[d, k] if arcs[d, k] > 1e-300 else 0.0
        for h in range(0, n + 1, LANES):
            shares = load(work.shares, (k, h)) if h < k else splat(zero(semiring))
            in_pivot = -1 if h else -1 << _first_head(k, multiroot)
            used = load(flow, (h,)) + where(in_pivot, shares if semiring == REAL else exp(shares), 0.0) * rest
            if semiring == REAL:
                used *= divisor(REAL, load(arcs, (k, h)))
            store(uses, (k, h), where(first(max(k - h, 0)), used, 0.0))


@helper
def solve(table: Array, n: int, multiroot: bool, work: Workspace, out: Array, wanted: bool) -> float:
    """Return the log-partition. If it is finite, the table `out` gets the marginals if they are `wanted`."""
    scores = work.scores
    shift = _lower(table, n, multiroot, scores)
    last = 1
    for d in range(1, n + 1):
        last = d if scores[d, 0] > scores[last, 0] else last
    _swap(scores, n, last)
    semiring = REAL
    value = _eliminate(semiring, n, multiroot, work)
    if not value < math.inf:
        if best(table, n, multiroot, work, work.heads) == NEVER:
            return NEVER
        _swap(scores, n, last)
        for d in range(n):
            last = d + 1 if work.heads[d] == 0 else last
        _swap(scores, n, last)
        semiring = LOG
        value = _eliminate(semiring, n, multiroot, work)
    if wanted:
        _uses(semiring, n, multiroot, work)
        for d in range(1, n + 1):
            for h in range(0, n + 1, LANES):
                arcs = exp(load(scores, (d, h))) if semiring == REAL else load(scores, (d, h))
                store(out, (d, h), maximum(_part(semiring, work, d, h, arcs), 0.0))
        _swap(out, n, last)
    return shift + value


@helper
def samples(table: Array, n: int, multiroot: bool, work: Workspace, uniforms: Array, heads: Array) -> float:
    """Return the log-partition. If it is finite, each row of `heads` gets a sample by that of `uniforms` [S,n].

    Each word draws its head by its marginals, given the earlier words' heads. That is O(n⁴) at any scores, whereas a
    random walk can take for ever to leave a strong cycle.
    """
    value = solve(table, n, multiroot, work, work.found, False)
    if value > NEVER:
        for s in range(len(heads)):
            _copy(table, n, work.given)
            for d in range(1, n + 1):
                solve(work.given, n, multiroot, work, work.found, True)
                head = heads[s, d - 1] = choose(REAL, work.found[d, : n + 1], uniforms[s, d - 1])
                for h in range(n + 1):
                    work.given[d, h] = 0.0 if h == head else NEVER
    return value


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
def best(table: Array, n: int, multiroot: bool, tables: Workspace, heads: Array) -> float:
    """Return the best score. If it is finite, `heads` [n] gets its tree."""
    work = tables.contraction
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


marginals, walks = batch_kernels(__name__)
