"""Forward-backward and Viterbi in log space: one program for each chain, which takes the labels in tiles.

A program keeps its vectors in global memory, with a barrier between positions. `order` lists the row's unmasked
positions, and the buffers are indexed by place in that list. With gold labels, their score and their indicator are
subtracted, which gives a loss and its gradient in the same two launches.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from structeg.devices import launch_options
from structeg.kernels.tiles import NEVER, finite, fold, folded, share, tile
from structeg.semirings import LOG, MAX, Semiring
from structeg.structures.chain.inputs import completed, if_finite
from structeg.structures.chain.structure import LinearChain
from structeg.structures.contract.parts import labels_of
from structeg.structures.dispatch.autograd import needs_gradient
from structeg.structures.dispatch.results import Best, Marginals
from structeg.structures.dispatch.table import register

_NAN = tl.constexpr(math.nan)
_INF = tl.constexpr(math.inf)
_BLOCK = tl.constexpr(128)
_SIZES = ["T", "K", "row_stride", "step_stride", "start_stride", "end_stride"]


@triton.jit
def _moves(transitions: tl.tensor, i: tl.tensor, j: tl.tensor, K: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    inside = (i < K)[:, None] & (j < K)[None, :]
    return tl.where(inside, tl.load(transitions + i[:, None] * K + j[None, :], inside, 0.0).to(dtype), NEVER)


@triton.jit
def _list_positions(mask: tl.tensor, order: tl.tensor, T: tl.tensor) -> tl.tensor:
    """Fill `order`, and return its length."""
    length = tl.zeros([], tl.int32)
    for t0 in range(0, T, _BLOCK):
        t = t0 + tl.arange(0, _BLOCK)
        kept = (tl.load(mask + t, t < T, 0) != 0).to(tl.int32)
        tl.store(order + length + tl.cumsum(kept, 0) - 1, t, kept != 0)
        length += tl.sum(kept, 0)
    tl.debug_barrier()
    return length


@triton.jit
def _count_unsound(scores: tl.tensor, count: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Of NaN and +inf, which the recursion's comparisons would pass over."""
    found = tl.zeros([_BLOCK], tl.int32)
    for begin in range(0, count, _BLOCK):
        places = begin + tl.arange(0, _BLOCK)
        found += tl.where(tl.load(scores + places, places < count, 0.0).to(dtype) < _INF, 0, 1)
    return tl.sum(found, 0)


@triton.jit
def _gold_label(labels: tl.tensor, position: tl.tensor, K: tl.tensor) -> tl.tensor:
    """Safe as an index."""
    return tl.minimum(tl.maximum(tl.load(labels + position), 0), K - 1).to(tl.int32)


@triton.jit
def _advance(
    nodes: tl.tensor,
    matrix: tl.tensor,
    alphas: tl.tensor,
    entries: tl.tensor,
    t: tl.tensor,
    K: tl.tensor,
    SUMMED: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """`alphas` gets α_t less its maximum, which is returned. `entries` gets what came from t − 1, or its best label."""
    lanes = tl.arange(0, TILE)
    dtype: tl.constexpr = alphas.dtype.element_ty
    here = t * K
    peaks = tl.full([TILE], NEVER, dtype)
    for j0 in range(0, K, TILE):
        j = j0 + lanes
        entry = tl.zeros([TILE], dtype)
        if t > 0:
            top = tl.full([TILE], NEVER, dtype)
            extra = tl.zeros([TILE], dtype)
            for i0 in range(0, K, TILE):
                before = tl.load(alphas + here - K + i0 + lanes, i0 + lanes < K, NEVER)
                top, extra = fold(top, extra, before[:, None] + _moves(matrix, i0 + lanes, j, K, dtype), i0, SUMMED)
            entry = folded(top, extra, SUMMED)
            tl.store(entries + here + j, entry if SUMMED else extra, j < K)
        alpha = entry + tl.load(nodes + here + j, j < K, NEVER)
        tl.store(alphas + here + j, alpha, j < K)
        peaks = tl.maximum(peaks, alpha)
    peak = tl.max(peaks, 0)
    tl.debug_barrier()
    for j0 in range(0, K, TILE):
        raw = tl.load(alphas + here + j0 + lanes, j0 + lanes < K)
        tl.debug_barrier()  # Threads may hold copies of one entry, and all must read it before any writes.
        tl.store(alphas + here + j0 + lanes, raw - finite(peak), j0 + lanes < K)
    tl.debug_barrier()
    return peak


@triton.jit
def _finish(
    last: tl.tensor, uses: tl.tensor, possible: tl.tensor, K: tl.tensor, SUMMED: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """`uses` gets the marginals of the last α, whose maximum is 0. Returns its logsumexp, or that maximum."""
    lanes = tl.arange(0, TILE)
    mass = tl.zeros([], last.dtype.element_ty)
    best = K
    for j0 in range(0, K, TILE):
        alpha = tl.load(last + j0 + lanes, j0 + lanes < K, NEVER)
        mass += tl.sum(tl.exp(alpha), 0)
        best = tl.minimum(best, tl.min(tl.where(alpha == 0, j0 + lanes, K), 0))
    mass = tl.where(possible, mass, 1.0)
    for j0 in range(0, K, TILE):
        alpha = tl.load(last + j0 + lanes, j0 + lanes < K, NEVER)
        used = tl.exp(alpha) / mass if SUMMED else tl.where(j0 + lanes == best, 1.0, 0.0)
        tl.store(uses + j0 + lanes, tl.where(possible, used, 0.0), j0 + lanes < K)
    tl.debug_barrier()
    return tl.log(mass) if SUMMED else mass * 0


@triton.jit
def _pair(
    alphas: tl.tensor,
    entries: tl.tensor,
    uses: tl.tensor,
    matrix: tl.tensor,
    here: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    K: tl.tensor,
    SUMMED: tl.constexpr,
) -> tl.tensor:
    """The marginals of labels i and then j, where j is at the place `here`."""
    used = tl.load(uses + here + j, j < K, 0.0)[None, :]
    entry = tl.load(entries + here + j, j < K, 0.0)[None, :]
    if SUMMED:
        before = tl.load(alphas + here - K + i, i < K, NEVER)[:, None]
        pair = share(used, before + _moves(matrix, i, j, K, alphas.dtype.element_ty), entry)
    else:
        pair = tl.where(entry == i[:, None], used, 0.0)
    return pair


@triton.jit(do_not_specialize=_SIZES)
def _chain(
    emissions: tl.tensor,
    transitions: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    mask: tl.tensor,
    labels: tl.tensor,
    order: tl.tensor,
    lengths: tl.tensor,
    alphas: tl.tensor,
    entries: tl.tensor,
    uses: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    T: tl.tensor,
    K: tl.tensor,
    row_stride: tl.tensor,
    step_stride: tl.tensor,
    start_stride: tl.tensor,
    end_stride: tl.tensor,
    SUMMED: tl.constexpr,
    GOLD: tl.constexpr,
    WANTED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`out` [B, T + 2, K] comes zeroed, and gets the marginals of the emissions, and then of start and end."""
    b = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, TILE)
    dtype: tl.constexpr = alphas.dtype.element_ty
    emissions += b * T * K
    transitions += b * row_stride
    labels += b * T
    order += b * T
    alphas += b * T * K
    entries += b * T * K
    uses += b * T * K
    out += b * (T + 2) * K
    length = _list_positions(mask + b * T, order, T)
    tl.store(lengths + b, length)

    # The nodes wait in `uses`, with the start and end scores added.
    unsound = tl.zeros([], tl.int32)
    for t in range(length):
        for j0 in range(0, K, TILE):
            j = j0 + lanes
            node = tl.load(emissions + tl.load(order + t).to(tl.int64) * K + j, j < K, 0.0).to(dtype)
            if t == 0:
                node += tl.load(start + b * start_stride + j, j < K, 0.0).to(dtype)
            if length - 1 == t:
                node += tl.load(end + b * end_stride + j, j < K, 0.0).to(dtype)
            tl.store(uses + t * K + j, node, j < K)
    tl.debug_barrier()
    unsound += _count_unsound(uses, length * K, dtype)

    total = tl.zeros([], tl.float64)
    gold = tl.zeros([], tl.float64)
    previous = tl.zeros([], tl.int32)
    for t in range(length):
        position = tl.load(order + t)
        matrix = transitions + (position.to(tl.int64) - 1) * step_stride
        if t == 1 or (t > 1 and step_stride > 0):
            unsound += _count_unsound(matrix, K * K, dtype)
        if GOLD:
            label = _gold_label(labels, position, K)
            unsound += (label != tl.load(labels + position)).to(tl.int32)
            gold += tl.load(uses + t * K + label).to(tl.float64)
            if t > 0:
                gold += tl.load(matrix + previous * K + label).to(tl.float64)
            previous = label
        total += _advance(uses, matrix, alphas, entries, t, K, SUMMED, TILE).to(tl.float64)
    if length > 0:
        last = (length - 1) * K
        total += _finish(alphas + last, uses + last, total > NEVER, K, SUMMED, TILE).to(tl.float64)
    tl.store(values + b, tl.where(unsound > 0, _NAN, total - gold))

    # Each label's marginal is handed back to its predecessors.
    for back in range(length if WANTED else 0):
        t = length - 1 - back
        position = tl.load(order + t)
        matrix = transitions + (position.to(tl.int64) - 1) * step_stride
        for i0 in range(0, K, TILE):
            i = i0 + lanes
            used = tl.where(unsound > 0, _NAN, tl.load(uses + t * K + i, i < K, 0.0))
            if GOLD:
                used -= tl.where(i == _gold_label(labels, position, K), 1.0, 0.0)
            tl.store(out + position.to(tl.int64) * K + i, used, i < K)
            if back == 0:
                tl.store(out + (T + 1) * K + i, used, i < K)
            if t == 0:
                tl.store(out + T * K + i, used, i < K)
            else:
                found = tl.zeros([TILE], dtype)
                for j0 in range(0, K, TILE):
                    found += tl.sum(_pair(alphas, entries, uses, matrix, t * K, i, j0 + lanes, K, SUMMED), 1)
                tl.store(uses + (t - 1) * K + i, found, i < K)
        tl.debug_barrier()


@triton.jit(do_not_specialize=_SIZES[:4])
def _pairs(
    transitions: tl.tensor,
    labels: tl.tensor,
    order: tl.tensor,
    lengths: tl.tensor,
    alphas: tl.tensor,
    entries: tl.tensor,
    uses: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    T: tl.tensor,
    K: tl.tensor,
    row_stride: tl.tensor,
    step_stride: tl.tensor,
    SUMMED: tl.constexpr,
    GOLD: tl.constexpr,
    STEPWISE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One tile of the transitions' marginals."""
    b = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * TILE + tl.arange(0, TILE)
    j = tl.program_id(2) * TILE + tl.arange(0, TILE)
    cells = i[:, None] * K + j[None, :]
    inside = (i < K)[:, None] & (j < K)[None, :]
    value = tl.load(values + b)
    spoiled = tl.where(value == value, 0.0, _NAN)
    found = tl.zeros([TILE, TILE], out.dtype.element_ty) + spoiled
    for t in range(1, tl.load(lengths + b)):
        position = tl.load(order + b * T + t)
        step = position.to(tl.int64) - 1
        matrix = transitions + b * row_stride + step * step_stride
        pair = _pair(alphas, entries, uses, matrix, (b * T + t) * K, i, j, K, SUMMED)
        if GOLD:
            before = _gold_label(labels + b * T, tl.load(order + b * T + t - 1), K)
            pair -= tl.where(
                (i == before)[:, None] & (j == _gold_label(labels + b * T, position, K))[None, :], 1.0, 0.0
            )
        if STEPWISE:
            tl.store(out + (b * (T - 1) + step) * K * K + cells, pair + spoiled, inside)
        else:
            found += pair
    if not STEPWISE:
        tl.store(out + b * K * K + cells, found, inside)


def _launch(chain: LinearChain, semiring: Semiring, wanted: bool, gold: Tensor | None = None) -> Marginals | None:
    """A NaN, a +inf or a gold label out of range makes its row NaN."""
    emissions, transitions, start, end, mask = completed(chain)
    if not emissions.numel():
        return None
    dtype = chain._dtype
    batch, width, count = emissions.shape
    stepwise = transitions.dim() == 4
    transitions = transitions.contiguous() if transitions.numel() else transitions.new_zeros(batch, 1, count, count)
    sizes = width, count, transitions.stride(0) * (transitions.dim() > 2), count * count * stepwise
    order = mask.new_empty(batch, width, dtype=torch.int32)
    lengths = order.new_empty(batch)
    alphas, entries, uses = (emissions.new_empty(emissions.shape, dtype=dtype) for _ in range(3))
    values = alphas.new_empty(batch)
    out = alphas.new_zeros(batch if wanted else 1, width + 2, count)
    shared = order if gold is None else gold.contiguous(), order, lengths, alphas, entries, uses, values
    size = tile(count, dtype.itemsize)
    options = {"SUMMED": semiring is LOG, "GOLD": gold is not None, "TILE": size} | launch_options(size)
    scores = emissions.contiguous(), transitions, start.contiguous(), end.contiguous()
    end_strides = count * (start.dim() - 1), count * (end.dim() - 1)
    with torch.cuda.device_of(alphas):
        _chain[(batch,)](*scores, mask.contiguous(), *shared, out, *sizes, *end_strides, WANTED=wanted, **options)
        if not wanted:
            return Marginals(values, [])
        shape = (batch, width - 1, count, count) if stepwise else (batch, count, count)
        moves = alphas.new_zeros(shape) if stepwise else alphas.new_empty(shape)
        tiles = triton.cdiv(count, size)
        if moves.numel():
            _pairs[(batch, tiles, tiles)](transitions, *shared, moves, *sizes, STEPWISE=stepwise, **options)
    return Marginals(values, [out[:, :width], moves, out[:, width], out[:, width + 1]])


def value(chain: LinearChain) -> Tensor | None:
    found = _launch(chain, LOG, False)
    return None if found is None else found.values


def marginals(chain: LinearChain) -> Marginals | None:
    return _launch(chain, LOG, True)


def best(chain: LinearChain) -> Best | None:
    found = _launch(chain, MAX, True)
    return None if found is None else Best(found.values, labels_of(found.parts[0]))  # type: ignore[arg-type]


def _loss(semiring: Semiring, chain: LinearChain, labels: Tensor) -> Marginals | None:
    found = _launch(chain, semiring, needs_gradient(chain._scores), labels.long())
    return None if found is None else if_finite(found, labels)


register(LinearChain, "triton", value=value, marginals=marginals, best=best)
register(LinearChain, "triton", loss=functools.partial(_loss, LOG), hinge=functools.partial(_loss, MAX))
