"""The dense inputs' part of a packed feature matrix, whose parts are an example's n × n arcs by head and dependent.

A linear map gives each word D + 2·OFFSETS outputs u. With b the bucket of d − h, the arc from h to d scores

    PRODUCT_SCALE · ⟨u_h[:D], x_d⟩ + OFFSET_SCALE · (u_h[D + b] + u_d[D + OFFSETS + b])

The root's arc has h = d, and lacks the first term.
"""

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import helper, inline
from structeg.kernels.simd import LANES, load, load_some, splat, store, total
from structeg.kernels.vectors import first
from structeg.linear.dense import DenseMap

# Chosen on dev data, for vectors of squared norm 64 beside the parser's sparse features.
PRODUCT_SCALE = 0.125
OFFSET_SCALE = 0.5
FARTHEST = 21
_DISTANCES = np.searchsorted([0, 1, 2, 3, 4, 5, 7, 10, 15, 20], np.arange(FARTHEST + 1))
BUCKETS = np.concatenate([-_DISTANCES[:0:-1], _DISTANCES]) + _DISTANCES[-1]  # by FARTHEST + d − h
OFFSETS = int(BUCKETS[-1]) + 1


@helper
def add_scores(linear: DenseMap, i: int, outputs: Array, out: Array) -> None:
    """Add the scores of example i's arcs, from its words' `outputs`."""
    begin = linear.starts[i]
    n = linear.starts[i + 1] - begin
    size = linear.inputs.shape[1]
    for head in range(n):
        for word in range(n):
            product = splat(0.0)
            if word != head:
                for d in range(0, size, LANES):
                    product += load(outputs, (head, d)) * load_some(linear.inputs, (begin + word, d), first(size - d))
            place = size + _bucket(head, word)
            score = OFFSET_SCALE * (outputs[head, place] + outputs[word, place + OFFSETS])
            out[divmod(head * n + word, LANES)] += score + PRODUCT_SCALE * linear.unit * total(product)


@helper
def add_usage(linear: DenseMap, i: int, usage: Array, least: float, outputs: Array) -> bool:
    """Add the arcs' usage to the words' `outputs`, and return whether any arc is used more than `least`."""
    begin = linear.starts[i]
    n = linear.starts[i + 1] - begin
    size = linear.inputs.shape[1]
    any_used = False
    for head in range(n):
        for word in range(n):
            used = usage[divmod(head * n + word, LANES)]
            if abs(used) <= least:
                continue
            any_used = True
            if word != head:
                for d in range(0, size, LANES):
                    inputs = load_some(linear.inputs, (begin + word, d), first(size - d))
                    store(outputs, (head, d), load(outputs, (head, d)) + inputs * (used * PRODUCT_SCALE * linear.unit))
            place = size + _bucket(head, word)
            outputs[head, place] += OFFSET_SCALE * used
            outputs[word, place + OFFSETS] += OFFSET_SCALE * used
    return any_used


@inline
def _bucket(head: int, word: int) -> int:
    return BUCKETS[FARTHEST + min(max(word - head, -FARTHEST), FARTHEST)]
