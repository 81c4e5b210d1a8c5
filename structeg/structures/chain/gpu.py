"""Forward-backward and Viterbi in log space: one program for each chain, which takes the labels in tiles.

A program keeps its vectors in global memory, with a barrier between positions. `order` lists each row's unmasked
positions, and the buffers are indexed by place in that list.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from structeg.kernels.tiles import NEVER, finite, fold, folded, share, tile


@triton.jit
def _moves(transitions: tl.tensor, i: tl.tensor, j: tl.tensor, K: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    inside = (i < K)[:, None] & (j < K)[None, :]
    return tl.where(inside, tl.load(transitions + i[:, None] * K + j[None, :], inside, 0.0).to(dtype), NEVER)


@triton.jit(do_not_specialize=["T", "K", "row_stride", "step_stride"])
def _forward(
    nodes: tl.tensor,
    transitions: tl.tensor,
    order: tl.tensor,
    lengths: tl.tensor,
    alphas: tl.tensor,
    entries: tl.tensor,
    values: tl.tensor,
    T: tl.tensor,
    K: tl.tensor,
    row_stride: tl.tensor,
    step_stride: tl.tensor,
    SUMMED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`alphas` gets α_t less its maximum. `entries` gets what entered from t − 1, or the best label there."""
    b = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, TILE)
    dtype: tl.constexpr = alphas.dtype.element_ty
    total = tl.zeros([], tl.float64)
    for t in range(tl.load(lengths + b)):
        here = (b * T + t) * K
        peaks = tl.full([TILE], NEVER, dtype)
        matrix = transitions + b * row_stride + (tl.load(order + b * T + t) - 1) * step_stride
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
        total += peak.to(tl.float64)
        tl.debug_barrier()
        for j0 in range(0, K, TILE):
            raw = tl.load(alphas + here + j0 + lanes, j0 + lanes < K)
            tl.debug_barrier()  # Threads may hold copies of one entry, and all must read it before any writes.
            tl.store(alphas + here + j0 + lanes, raw - finite(peak), j0 + lanes < K)
        tl.debug_barrier()
    tl.store(values + b, total)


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


@triton.jit(do_not_specialize=["T", "K", "row_stride", "step_stride"])
def _backward(
    transitions: tl.tensor,
    order: tl.tensor,
    lengths: tl.tensor,
    alphas: tl.tensor,
    entries: tl.tensor,
    uses: tl.tensor,
    T: tl.tensor,
    K: tl.tensor,
    row_stride: tl.tensor,
    step_stride: tl.tensor,
    SUMMED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Hand each label's marginal back to its predecessors. `uses` comes with those of the last position."""
    b = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, TILE)
    length = tl.load(lengths + b)
    for back in range(1, length):
        here = (b * T + length - back) * K
        matrix = transitions + b * row_stride + (tl.load(order + b * T + length - back) - 1) * step_stride
        for i0 in range(0, K, TILE):
            found = tl.zeros([TILE], uses.dtype.element_ty)
            for j0 in range(0, K, TILE):
                found += tl.sum(_pair(alphas, entries, uses, matrix, here, i0 + lanes, j0 + lanes, K, SUMMED), 1)
            tl.store(uses + here - K + i0 + lanes, found, i0 + lanes < K)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["T", "K", "row_stride", "step_stride"])
def _pairs(
    transitions: tl.tensor,
    order: tl.tensor,
    lengths: tl.tensor,
    alphas: tl.tensor,
    entries: tl.tensor,
    uses: tl.tensor,
    out: tl.tensor,
    T: tl.tensor,
    K: tl.tensor,
    row_stride: tl.tensor,
    step_stride: tl.tensor,
    SUMMED: tl.constexpr,
    STEPWISE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One tile of the transitions' marginals."""
    b = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * TILE + tl.arange(0, TILE)
    j = tl.program_id(2) * TILE + tl.arange(0, TILE)
    cells = i[:, None] * K + j[None, :]
    inside = (i < K)[:, None] & (j < K)[None, :]
    found = tl.zeros([TILE, TILE], out.dtype.element_ty)
    for t in range(1, tl.load(lengths + b)):
        step = tl.load(order + b * T + t) - 1
        pair = _pair(
            alphas, entries, uses, transitions + b * row_stride + step * step_stride, (b * T + t) * K, i, j, K, SUMMED
        )
        if STEPWISE:
            tl.store(out + (b * (T - 1) + step) * K * K + cells, pair, inside)
        else:
            found += pair
    if not STEPWISE:
        tl.store(out + b * K * K + cells, found, inside)


def marginals(
    emissions: Tensor,
    transitions: Tensor,
    start: Tensor,
    end: Tensor,
    mask: Tensor,
    dtype: torch.dtype,
    summed: bool,
    wanted: bool,
) -> tuple[Tensor, list[Tensor]]:
    """As `matmul.marginals`, for any transitions."""
    batch, width, count = emissions.shape
    stepwise = transitions.dim() == 4
    order = mask.sort(dim=1, descending=True, stable=True).indices.contiguous()
    lengths = mask.sum(1, dtype=torch.int32)
    spread = order[..., None].expand(emissions.shape)
    last = (lengths.long() - 1).clamp(min=0).view(-1, 1, 1).expand(-1, 1, count)
    nodes = emissions.gather(1, spread).to(dtype).contiguous()
    nodes[:, 0] += start
    nodes.scatter_add_(1, last, end.to(dtype).expand(batch, count)[:, None])
    transitions = transitions.contiguous() if transitions.numel() else transitions.new_zeros(batch, 1, count, count)
    sizes = width, count, transitions.stride(0) * (transitions.dim() > 2), count * count * stepwise
    alphas = torch.empty_like(nodes)
    entries = torch.empty_like(nodes)
    values = nodes.new_empty(batch, dtype=torch.float64)
    chains = (transitions, order, lengths, alphas, entries)
    options = {"SUMMED": summed, "TILE": tile(count)}
    with torch.cuda.device_of(nodes):
        _forward[(batch,)](nodes, *chains, values, *sizes, **options)
        final = alphas.gather(1, last)
        empty = (lengths == 0) | (values == -torch.inf)
        if summed:
            values += final.logsumexp(2)[:, 0].masked_fill(empty, 0.0)
        if not wanted:
            return values.to(dtype), [values] * 4
        final = final.softmax(2) if summed else torch.zeros_like(final).scatter_(2, final.argmax(2, keepdim=True), 1.0)
        uses = torch.zeros_like(nodes).scatter_(1, last, final.masked_fill_(empty[:, None, None], 0.0))
        moves = nodes.new_zeros(batch, *[width - 1] * stepwise, count, count)
        tiles = triton.cdiv(count, tile(count))
        _backward[(batch,)](*chains, uses, *sizes, **options)
        if moves.numel():
            _pairs[(batch, tiles, tiles)](*chains, uses, moves, *sizes, STEPWISE=stepwise, **options)
    return values.to(dtype), [torch.zeros_like(uses).scatter_(1, spread, uses), moves, uses[:, 0], final[:, 0]]
