"""A corpus of chains, for the fused kernels.

Its feature matrix has three blocks: tokens, steps, and one item for start and end.
"""

from typing import NamedTuple

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper
from structeg.kernels.simd import LANES, load, store
from structeg.kernels.vectors import NEVER
from structeg.structures.chain import cpu
from structeg.structures.chain.cpu import Scratch, add_path, viterbi
from structeg.structures.corpus import register


class Chains(NamedTuple):
    starts: Array  # [chains + 1]: each chain's first token
    labels: Array  # [tokens]: the gold labels, or where decoding writes
    legal: Array  # [1 + K + 2, padded K], 0 or −inf: any token, the transitions, start and end
    costs: Array  # [gold label, padded predicted label]


@allocating
def workspace(chains: Chains, rows: int) -> Scratch:
    return cpu.scratch(rows, rows, len(chains.costs))


@helper
def constrain(chains: Chains, i: int, out: Array) -> None:
    length = chains.starts[i + 1] - chains.starts[i]
    count = len(chains.costs)
    rows = len(out)
    legal_row = 0  # for the tokens
    for row in range(rows):
        if row >= rows - 2:  # start and end
            legal_row = count + 3 - (rows - row)
        elif row >= length:  # the rows of a transition matrix, again for each step that has its own
            legal_row = legal_row + 1 if legal_row < count else 1
        for k in range(0, count, LANES):
            store(out, (row, k), load(chains.legal, (legal_row, k)))


@helper
def annotate(chains: Chains, i: int, gold: Array, cost: Array) -> None:
    path = chains.labels[chains.starts[i] : chains.starts[i + 1]]
    count = len(chains.costs)
    add_path(gold, len(path), count, path, 1.0)
    for t in range(len(path)):
        for k in range(0, count, LANES):
            store(cost, (t, k), load(chains.costs, (path[t], k)))


@helper
def infer(chains: Chains, i: int, parts: Array, work: Scratch, out: Array, semiring: int, wanted: bool) -> float:
    length = chains.starts[i + 1] - chains.starts[i]
    count = len(chains.costs)
    return cpu.infer(parts, length, count, work, out, semiring, wanted)


@helper
def decode(chains: Chains, i: int, parts: Array, work: Scratch) -> float:
    path = chains.labels[chains.starts[i] : chains.starts[i + 1]]
    score = viterbi(parts, len(path), len(chains.costs), work) if len(path) else 0.0
    if score > NEVER:
        for t in range(len(path)):
            path[t] = work.path[t]
    return score


register(Chains, workspace=workspace, constrain=constrain, annotate=annotate, infer=infer, decode=decode)
