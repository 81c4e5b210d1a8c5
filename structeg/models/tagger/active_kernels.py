"""Carries a lattice's feature matrix and duals over to a lattice with other nodes."""

from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import inline, kernel
from structeg.linear.interning import EMPTY, slot_of
from structeg.linear.matrix import FeatureMatrix
from structeg.linear.product import count_rows, most_rows
from structeg.optim.fused.visit import DualArrays, buffer_memory, buffers_in, load_marginals
from structeg.structures.chain.lattices import Lattices, constrain, count_nodes, workspace


class Ancestry(NamedTuple):
    """Where each node of a new lattice comes from."""

    origins: Array  # an old node of the same token
    drops: Array  # 0 if it is that node. Otherwise it is new, and starts as a copy whose θ is lower by so much.


class PairTable(NamedTuple):
    """Numbers the weights that are in use, each by its row and column in the tagger's table."""

    keys: Array  # int32 [room, 2]
    slots: Array
    used: Array  # [1], the number of keys
    key: Array  # room for one


@inline
def _number(pairs: PairTable, row: int, label: int) -> int:
    pairs.key[0] = row
    pairs.key[1] = label
    slot = slot_of(pairs.slots, pairs.keys, pairs.key)
    if pairs.slots[slot] == EMPTY:
        number = pairs.slots[slot] = pairs.used[0]
        pairs.keys[number, 0] = row
        pairs.keys[number, 1] = label
        pairs.used[0] += 1
    return pairs.slots[slot]


@kernel
def number_nodes(
    tokens: FeatureMatrix,
    old: FeatureMatrix,
    ancestry: Ancestry,
    lattices: Lattices,
    pairs: PairTable,
    new: FeatureMatrix,
) -> None:
    """Fill the nodes' attributes and values. `tokens` has each token's attributes, start and end included."""
    for token in range(len(lattices.nodes) - 1):
        for node in range(lattices.nodes[token], lattices.nodes[token + 1]):
            for a in range(tokens.pointers[token + 1] - tokens.pointers[token]):
                place = tokens.pointers[token] + a
                if ancestry.drops[node]:
                    number = _number(pairs, tokens.attributes[place], lattices.labels[node])
                else:
                    number = old.attributes[old.pointers[ancestry.origins[node]] + a]
                new.attributes[new.pointers[node] + a] = number
                if len(tokens.values):
                    new.values[new.pointers[node] + a] = tokens.values[place]


@kernel
def number_edges(lattices: Lattices, first_row: int, count: int, pairs: PairTable, out: Array) -> None:
    """Write the number of each edge's weight to `out`. The transitions' weights begin at `first_row`."""
    nodes, labels = lattices.nodes, lattices.labels
    numbers = np.full((count, count), -1, np.int32)
    edge = 0
    for i in range(len(lattices.starts) - 1):
        for token in range(lattices.starts[i] + 1, lattices.starts[i + 1]):
            for node in range(nodes[token], nodes[token + 1]):
                for source in range(nodes[token - 1], nodes[token]):
                    move = labels[node], labels[source]
                    if numbers[move] < 0:
                        numbers[move] = _number(pairs, first_row + labels[source], labels[node])
                    out[edge] = numbers[move]
                    edge += 1


@kernel
def carry_theta(old: Lattices, theta: Array, offsets: Array, new: Lattices, ancestry: Ancestry, out: Array) -> None:
    """Write the sentences' θ on the new lattices to `out`. An edge takes that between its nodes' origins."""
    origins = ancestry.origins
    part = 0
    for i in range(len(offsets)):
        example = theta[offsets[i] :]
        first = old.starts[i]
        for node in range(new.nodes[first], new.nodes[old.starts[i + 1]]):
            out[part] = example[origins[node] - old.nodes[first]] - ancestry.drops[node]
            part += 1
        old_edge = count_nodes(old, i)
        for token in range(first + 1, old.starts[i + 1]):
            sources = old.nodes[token] - old.nodes[token - 1]
            for node in range(new.nodes[token], new.nodes[token + 1]):
                entering = old_edge + (origins[node] - old.nodes[token]) * sources
                for source in range(new.nodes[token - 1], new.nodes[token]):
                    out[part] = example[entering + origins[source] - old.nodes[token - 1]]
                    part += 1
            old_edge += sources * (old.nodes[token + 1] - old.nodes[token])


@kernel
def node_marginals(matrix: FeatureMatrix, lattices: Lattices, duals: DualArrays, ids: Array, out: Array) -> None:
    rows = most_rows(matrix, ids)
    memory = buffer_memory(matrix, rows)
    work = workspace(lattices, rows)
    for i in ids:
        buffers = buffers_in(memory, count_rows(matrix, i))
        constrain(lattices, i, buffers.constraints)
        load_marginals(matrix, lattices, i, duals, buffers, work)
        for node in range(count_nodes(lattices, i)):
            out[lattices.nodes[lattices.starts[i]] + node] = buffers.marginals.flat[node]
