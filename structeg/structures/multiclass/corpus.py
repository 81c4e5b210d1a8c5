"""A corpus of examples that each take one class, for the fused kernels. An example is one row of parts."""

import math
from typing import NamedTuple

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline
from structeg.kernels.semirings import MAX
from structeg.kernels.simd import LANES, load, splat, store, total, where
from structeg.kernels.vectors import NEVER, exp, fill, first, peak
from structeg.structures.corpus import register


class Classes(NamedTuple):
    labels: Array  # [examples]: the gold classes, or where decoding writes
    costs: Array  # [gold class, padded predicted class]


@allocating
def workspace(classes: Classes, rows: int) -> int:
    return 0


@helper
def constrain(classes: Classes, i: int, out: Array) -> None:
    for k in range(0, len(classes.costs), LANES):
        store(out, (0, k), where(first(len(classes.costs) - k), 0.0, NEVER))


@helper
def annotate(classes: Classes, i: int, gold: Array, cost: Array) -> None:
    gold[0, classes.labels[i]] = 1.0
    for k in range(0, len(classes.costs), LANES):
        store(cost, (0, k), load(classes.costs, (classes.labels[i], k)))


@inline
def _best(parts: Array, count: int) -> int:
    best = 0
    for label in range(1, count):
        if parts[0, label] > parts[0, best]:
            best = label
    return best


@helper
def infer(classes: Classes, i: int, parts: Array, work: int, out: Array, semiring: int, wanted: bool) -> float:
    top = peak(parts, 0, 1)
    mass = splat(0.0)
    count = len(classes.costs)
    if semiring == MAX:
        fill(out, 0, 1, 0.0)
        out[0, _best(parts, count)] = 1.0
        return top
    for k in range(0, count, LANES):
        store(out, (0, k), exp(load(parts, (0, k)) - top))
        mass += load(out, (0, k))
    for k in range(0, count, LANES):
        store(out, (0, k), load(out, (0, k)) * (1 / total(mass)))
    return top + math.log(total(mass))


@helper
def decode(classes: Classes, i: int, parts: Array, work: int) -> float:
    classes.labels[i] = _best(parts, len(classes.costs))
    return parts[0, classes.labels[i]]


register(Classes, workspace=workspace, constrain=constrain, annotate=annotate, infer=infer, decode=decode)
