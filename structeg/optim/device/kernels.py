"""The Triton kernels of the device route. One program serves one example, in float64.

A step is five launches, and a pass replays them as one CUDA graph:

    propose   ℓ + s at the present weights, and from it the trial θ
    infer     the trial's marginals and entropy; the only one that knows the structure
    push      lin for each example, and g = Σ Φᵀ Δμ
    share     each example's share of q, from how much g lowers the scores that it raised
    commit    if the dual does not fall, keep θ and μ and move the weights; adapt ρ, and zero g

Under an L1 term, q is that of the problem without it, which is no less.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from structeg.kernels.tiles import NEVER, Pointer, finite, flag, kernel
from structeg.linear import triton_product as product
from structeg.linear.triton_product import Matrix
from structeg.optim.general.triton_step import (
    Step,
    acceptable,
    adapt_bonus,
    begin_visit,
    end_visit,
    proposed,
    weighted_sums,
)
from structeg.optim.problem.duals import PerExample

WARPS = 8
BLOCK = tl.constexpr(256)
_WEIGHT_STEP = tl.constexpr(2)  # places in the step's settings
_THRESHOLD = tl.constexpr(3)
_UNIT = tl.constexpr(4)


class Parts(NamedTuple):
    """Arrays with an entry for every part of the corpus, laid out like θ."""

    offsets: Pointer  # of the examples
    sizes: Pointer
    gold: Pointer
    costs: Pointer  # with −inf for a forbidden part
    theta: Pointer
    marginals: Pointer  # μ; the gold indicator before a first visit
    augmented: Pointer  # ℓ + s, with −inf
    entropies: Pointer  # for each example


class Visits(NamedTuple):
    """A pass's plan, and room for one of its steps."""

    plan: Pointer  # [steps, 3, batch]: the ids, with −1 for none; and their places in `trial`, and in `notes`
    trial: Pointer  # a proposed θ, with −inf
    marginals: Pointer
    notes: Pointer
    entropies: Pointer


@triton.jit
def planned(visits: Visits, number: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(visits.plan + (number * 3 + field) * tl.num_programs(0) + tl.program_id(0))


@triton.jit
def extent(matrix: Matrix, parts: Parts, i: tl.tensor) -> tl.tuple:
    """Return example i's offset and its number of rows. The id −1 has no rows."""
    return tl.load(parts.offsets + i, i >= 0, 0), (tl.load(parts.sizes + i, i >= 0, 0) // matrix.K).to(tl.int32)


@triton.jit
def tile(matrix: Matrix, i: tl.tensor, first: tl.tensor, count: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """Return the matrix's rows from `first` on, their parts' places in the example, and which of those exist."""
    rows = first + tl.arange(0, BLOCK // LANES)[:, None]
    k = tl.arange(0, LANES)[None, :]
    return product.tile_at(matrix, i, rows), rows * matrix.K + k, (rows < count) & (k < matrix.K)


@triton.jit
def plain(table: tl.tuple, places: tl.tensor, exist: tl.tensor) -> tl.tensor:
    return tl.load(table[0] + places, exist, 0.0)


@kernel
def infer(matrix: Matrix, parts: Parts, visits: Visits, number: int, INFER: tl.constexpr, TASK: tl.constexpr) -> None:
    """Compute the marginals and the entropy of each example's trial θ."""
    i = planned(visits, number, 0)
    if i >= 0:
        _, count = extent(matrix, parts, i)
        trial = visits.trial + planned(visits, number, 1)
        marginals = visits.marginals + planned(visits, number, 1)
        notes = visits.notes + planned(visits, number, 2)
        value = INFER(trial, marginals, notes, product.count_items(matrix, i, 0), count, matrix.K, TASK)
        tl.debug_barrier()
        terms = tl.zeros([BLOCK], tl.float64)
        for first in range(0, count * matrix.K, BLOCK):
            place = first + tl.arange(0, BLOCK)
            inside = place < count * matrix.K
            terms += tl.load(marginals + place, inside, 0.0) * finite(tl.load(trial + place, inside, 0.0))
        tl.store(visits.entropies + tl.program_id(0), value - tl.sum(terms, 0))


@kernel
def exchange(matrix: Matrix, parts: Parts, visits: Visits, number: int, BACK: tl.constexpr) -> None:
    """Make each example's θ its trial; or, on the way `BACK`, keep that trial's marginals and entropy."""
    i = planned(visits, number, 0)
    offset, count = extent(matrix, parts, i)
    slot = planned(visits, number, 1)
    for first in range(0, count * matrix.K, BLOCK):
        place = first + tl.arange(0, BLOCK)
        inside = place < count * matrix.K
        if BACK:
            tl.store(parts.marginals + offset + place, tl.load(visits.marginals + slot + place, inside), inside)
        else:
            allowed = tl.load(parts.costs + offset + place, inside, NEVER) > NEVER
            tl.store(visits.trial + slot + place, tl.load(parts.theta + offset + place, allowed, NEVER), inside)
    if BACK:
        tl.store(parts.entropies + i, tl.load(visits.entropies + tl.program_id(0), i >= 0), i >= 0)


@kernel
def score_all(
    matrix: Matrix, parts: Parts, weights: tl.tensor, temperature: tl.tensor, out: tl.tensor, LANES: tl.constexpr
) -> None:
    """Write (ℓ + s)/τ to `augmented`, and ⟨gold, ℓ + s⟩ and ⟨μ, ℓ + s⟩ to the two rows of `out`."""
    i = tl.program_id(0)
    offset, count = extent(matrix, parts, i)
    gold = tl.zeros([BLOCK // LANES, LANES], tl.float64)
    expected = tl.zeros([BLOCK // LANES, LANES], tl.float64)
    for first in range(0, count, BLOCK // LANES):
        rows, place, inside = tile(matrix, i, first, count, LANES)
        costs = tl.load(parts.costs + offset + place, inside, NEVER)
        scores = product.score(matrix, rows, plain, (weights,), LANES)
        augmented = tl.where(costs > NEVER, scores + costs, 0.0)
        tl.store(
            parts.augmented + offset + place, tl.where(costs > NEVER, augmented / tl.load(temperature), NEVER), inside
        )
        gold += augmented * tl.load(parts.gold + offset + place, inside, 0.0)
        expected += augmented * tl.load(parts.marginals + offset + place, inside, 0.0)
    tl.store(out + i, tl.sum(gold))
    tl.store(out + tl.num_programs(0) + i, tl.sum(expected))


@kernel
def total_all(matrix: Matrix, parts: Parts, out: tl.tensor, INFER: tl.constexpr, TASK: tl.constexpr) -> None:
    """Write each example's log-partition or best score under `augmented` to `out`."""
    i = tl.program_id(0)
    offset, count = extent(matrix, parts, i)
    scores = parts.augmented + offset
    tl.store(out + i, INFER(scores, scores, scores, product.count_items(matrix, i, 0), count, matrix.K, TASK))


@kernel
def imply_all(matrix: Matrix, parts: Parts, factors: tl.tensor, sums: tl.tensor, LANES: tl.constexpr) -> None:
    """Add Φ_iᵀ(gold_i − μ_i), times example i's factor, to `sums`."""
    i = tl.program_id(0)
    offset, count = extent(matrix, parts, i)
    for first in range(0, count, BLOCK // LANES):
        rows, place, inside = tile(matrix, i, first, count, LANES)
        usage = tl.load(parts.gold + offset + place, inside, 0.0) - tl.load(
            parts.marginals + offset + place, inside, 0.0
        )
        product.push(matrix, rows, usage * tl.load(factors + i), sums, LANES)


class StepWeights(NamedTuple):
    point: Pointer
    freedom: Pointer  # 1 / stiffness
    g: Pointer  # int64, and 0 between steps
    sample_weights: Pointer


@triton.jit
def _shrunk(table: tl.tuple, places: tl.tensor, exist: tl.tensor) -> tl.tensor:
    point, freedom, threshold = table
    weights = tl.load(point + places, exist, 0.0)
    bound = threshold * tl.load(freedom + places, exist, 0.0)
    return weights - tl.minimum(tl.maximum(weights, -bound), bound)


@kernel
def propose(
    matrix: Matrix,
    parts: Parts,
    visits: Visits,
    number: int,
    step: Step,
    weights: StepWeights,
    examples: PerExample,
    LANES: tl.constexpr,
    L1: tl.constexpr,
) -> None:
    i = planned(visits, number, 0)
    offset, count = extent(matrix, parts, i)
    trial = visits.trial + planned(visits, number, 1)
    is_first, step_size, bonus = begin_visit(step, examples, i)
    tl.store(step.weights + tl.program_id(0), tl.load(weights.sample_weights + i, i >= 0, 0.0))
    table = weights.point, weights.freedom, tl.load(step.settings + _THRESHOLD)
    for first in range(0, count, BLOCK // LANES):
        rows, place, inside = tile(matrix, i, first, count, LANES)
        costs = tl.load(parts.costs + offset + place, inside, NEVER)
        augmented = product.score(matrix, rows, _shrunk if L1 else plain, table, LANES) + finite(costs)
        theta = tl.load(parts.theta + offset + place, inside & flag(~is_first), 0.0)
        gold = tl.load(parts.gold + offset + place, inside, 0.0)
        stepped = proposed(step, theta, augmented, gold, step_size, bonus)
        tl.store(parts.augmented + offset + place, augmented, inside)
        tl.store(trial + place, tl.where(costs > NEVER, stepped, NEVER), inside)


@triton.jit
def _change(parts: Parts, visits: Visits, offset: tl.tensor, slot: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(visits.marginals + slot, inside, 0.0) - tl.load(parts.marginals + offset, inside, 0.0)


@kernel
def push(
    matrix: Matrix, parts: Parts, visits: Visits, number: int, step: Step, weights: StepWeights, LANES: tl.constexpr
) -> None:
    b = tl.program_id(0)
    i = planned(visits, number, 0)
    offset, count = extent(matrix, parts, i)
    slot = planned(visits, number, 1)
    factor = tl.load(step.weights + b) / tl.load(step.settings + _UNIT)
    terms = tl.zeros([BLOCK // LANES, LANES], tl.float64)
    for first in range(0, count, BLOCK // LANES):
        rows, place, inside = tile(matrix, i, first, count, LANES)
        change = _change(parts, visits, offset + place, slot + place, inside)
        terms += change * tl.load(parts.augmented + offset + place, inside, 0.0)
        product.push(matrix, rows, change * factor, weights.g, LANES)
    entropy = tl.load(visits.entropies + b, i >= 0, 0.0) - tl.load(parts.entropies + i, i >= 0, 0.0)
    tl.store(step.gains + b, tl.sum(terms) + tl.load(step.settings) * entropy)


@triton.jit
def _fall(weights: StepWeights, places: tl.tensor, exist: tl.tensor) -> tl.tensor:
    return tl.load(weights.g + places, exist, 0).to(tl.float64) * tl.load(weights.freedom + places, exist, 0.0)


@kernel
def share(
    matrix: Matrix, parts: Parts, visits: Visits, number: int, step: Step, weights: StepWeights, LANES: tl.constexpr
) -> None:
    i = planned(visits, number, 0)
    offset, count = extent(matrix, parts, i)
    slot = planned(visits, number, 1)
    terms = tl.zeros([BLOCK // LANES, LANES], tl.float64)
    for first in range(0, count, BLOCK // LANES):
        rows, place, inside = tile(matrix, i, first, count, LANES)
        change = _change(parts, visits, offset + place, slot + place, inside)
        terms += change * product.score(matrix, rows, _fall, weights, LANES)
    scale = tl.load(step.settings + _WEIGHT_STEP) * tl.load(step.settings + _UNIT)
    tl.store(step.shares + tl.program_id(0), tl.sum(terms) * scale)


@triton.jit
def _drain(given: tl.tuple, places: tl.tensor, exist: tl.tensor) -> None:
    """Apply these entries of g to the weights, and zero them. Whichever program comes first does so."""
    weights, scale = given
    taken = tl.atomic_xchg(weights.g + places, tl.zeros(places.shape, tl.int64), exist, sem="relaxed")
    moves = exist & (taken != 0)
    fall = taken.to(tl.float64) * tl.load(weights.freedom + places, moves, 0.0) * scale
    tl.atomic_add(weights.point + places, -fall, moves, sem="relaxed")


@kernel
def commit(
    matrix: Matrix,
    parts: Parts,
    visits: Visits,
    number: int,
    step: Step,
    weights: StepWeights,
    examples: PerExample,
    LANES: tl.constexpr,
) -> None:
    b = tl.program_id(0)
    i = planned(visits, number, 0)
    offset, count = extent(matrix, parts, i)
    slot = planned(visits, number, 1)
    lin, first_lin = weighted_sums(step, step.gains)
    q, first_q = weighted_sums(step, step.shares)
    accepted = flag(acceptable(lin, q))
    scale = tl.where(accepted, tl.load(step.settings + _WEIGHT_STEP) * tl.load(step.settings + _UNIT), 0.0)
    adapt_bonus(step, first_lin, first_q)
    product.visit_dense(matrix, _drain, (weights, scale), LANES)
    for first in range(0, count, BLOCK // LANES):
        rows, place, inside = tile(matrix, i, first, count, LANES)
        product.visit_attributes(matrix, rows, _drain, (weights, scale), LANES)
        kept = inside & accepted
        tl.store(parts.theta + offset + place, finite(tl.load(visits.trial + slot + place, kept, 0.0)), kept)
        tl.store(parts.marginals + offset + place, tl.load(visits.marginals + slot + place, kept, 0.0), kept)
    if i >= 0:
        tl.store(parts.entropies + i, tl.load(visits.entropies + b), accepted)
        end_visit(step, examples, i, tl.load(step.shares + b), accepted)
