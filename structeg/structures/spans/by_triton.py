"""Inside-outside and CKY over spans: one program for each sentence, with a barrier between widths.

Charts are [first word, last word]. The outside pass gathers from a span's parents, so no two threads add to one cell.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from structeg.devices import launch_options
from structeg.kernels.tiles import NEVER, fold, folded, share, tile
from structeg.semirings import LOG, Semiring
from structeg.structures.spans.labelled import SpanUses, register


@triton.jit(do_not_specialize=["N"])
def _inside(
    as_left: tl.tensor,
    as_right: tl.tensor,
    lengths: tl.tensor,
    lefts: tl.tensor,
    rights: tl.tensor,
    inners: tl.tensor,
    N: tl.tensor,
    SUMMED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`as_left` and `as_right` are a span's own score as either child. `inners` gets its subtrees, or its split."""
    base = tl.program_id(0).to(tl.int64) * N * N
    lanes = tl.arange(0, TILE)
    n = tl.load(lengths + tl.program_id(0))
    dtype: tl.constexpr = inners.dtype.element_ty
    for w in range(n):
        for i0 in range(0, n - w, TILE):
            i = i0 + lanes
            top = tl.full([TILE], NEVER, dtype)
            extra = tl.zeros([TILE], dtype)
            fits = i < n - w
            for a0 in range(0, w, TILE):
                k = (a0 + lanes)[:, None] + i[None, :]
                inside = (a0 + lanes < w)[:, None] & fits[None, :]
                left = tl.load(lefts + base + i[None, :] * N + k, inside, NEVER)
                top, extra = fold(
                    top, extra, left + tl.load(rights + base + (k + 1) * N + i[None, :] + w, inside, NEVER), a0, SUMMED
                )
            inner = tl.where(w > 0, folded(top, extra, SUMMED), 0.0)
            cell = base + i * N + i + w
            tl.store(inners + cell, inner if SUMMED else extra + i, fits)
            tl.store(lefts + cell, inner + tl.load(as_left + cell, fits), fits)
            tl.store(rights + cell, inner + tl.load(as_right + cell, fits), fits)
        tl.debug_barrier()


@triton.jit
def _from_parents(
    lefts: tl.tensor,
    rights: tl.tensor,
    inners: tl.tensor,
    left_uses: tl.tensor,
    right_uses: tl.tensor,
    first: tl.tensor,
    split: tl.tensor,
    last: tl.tensor,
    inside: tl.tensor,
    N: tl.tensor,
    SUMMED: tl.constexpr,
) -> tl.tensor:
    """The marginals of parents from `first` to `last` that split after word `split`, semiring is LOG over the rows."""
    parent = first * N + last
    used = tl.load(left_uses + parent, inside, 0.0) + tl.load(right_uses + parent, inside, 0.0)
    inner = tl.load(inners + parent, inside, 0.0)
    if SUMMED:
        left = tl.load(lefts + first * N + split + 0 * parent, inside, NEVER)
        used = share(used, left + tl.load(rights + (split + 1) * N + last + 0 * parent, inside, NEVER), inner)
    else:
        used = tl.where(inner == split, used, 0.0)
    return tl.sum(used, 0)


@triton.jit(do_not_specialize=["N"])
def _outside(
    lengths: tl.tensor,
    lefts: tl.tensor,
    rights: tl.tensor,
    inners: tl.tensor,
    left_uses: tl.tensor,
    right_uses: tl.tensor,
    N: tl.tensor,
    SUMMED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each span's marginals as a left and as a right child. They come zeroed, but for the root's."""
    base = tl.program_id(0).to(tl.int64) * N * N
    lanes = tl.arange(0, TILE)
    n = tl.load(lengths + tl.program_id(0))
    lefts = lefts + base
    rights = rights + base
    inners = inners + base
    left_uses = left_uses + base
    right_uses = right_uses + base
    for spare in range(1, n):  # the words outside a span
        for i0 in range(0, spare + 1, TILE):
            starts = i0 + lanes
            i = starts[None, :]
            j = starts[None, :] + n - 1 - spare
            fits = starts <= spare
            left = tl.zeros([TILE], inners.dtype.element_ty)
            right = tl.zeros([TILE], inners.dtype.element_ty)
            for a0 in range(1, spare + 1, TILE):
                more = (a0 + lanes)[:, None]
                left += _from_parents(
                    lefts, rights, inners, left_uses, right_uses, i, j, j + more, j + more < n, N, SUMMED
                )
                right += _from_parents(
                    lefts, rights, inners, left_uses, right_uses, i - more, i - 1, j, (more <= i) & (j < n), N, SUMMED
                )
            tl.store(left_uses + starts * (N + 1) + n - 1 - spare, left, fits)
            tl.store(right_uses + starts * (N + 1) + n - 1 - spare, right, fits)
        tl.debug_barrier()


def charts(as_left: Tensor, as_right: Tensor, lengths: Tensor, semiring: Semiring, wanted: bool) -> SpanUses:
    batch, width, _ = as_left.shape
    lefts, rights, inners = (torch.empty_like(as_left) for _ in range(3))
    size = tile(width, as_left.element_size())
    options = {"SUMMED": semiring is LOG, "TILE": size} | launch_options(size)
    sizes = lengths.int().contiguous()
    with torch.cuda.device_of(as_left):
        _inside[(batch,)](as_left, as_right, sizes, lefts, rights, inners, width, **options)
        uses = SpanUses.at_root(rights, lengths, wanted)
        if wanted:
            _outside[(batch,)](sizes, lefts, rights, inners, uses.left, uses.right, width, **options)
    return uses


register("triton", charts)
