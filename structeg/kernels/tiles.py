"""For Triton kernels: sums and maxima that take a long axis one tile at a time."""

import triton
import triton.language as tl

NEVER = tl.constexpr(float("-inf"))


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    return tl.where(x > NEVER, x, 0.0)


@triton.jit
def fold(top: tl.tensor, extra: tl.tensor, terms: tl.tensor, offset: tl.tensor, SUMMED: tl.constexpr) -> tl.tensor:
    """Take in the rows of `terms`. `top` is the maximum so far; `extra` is Σ exp(term − top), or the argmax."""
    best = tl.max(terms, 0)
    higher = tl.maximum(top, best)
    if SUMMED:
        extra = extra * tl.exp(top - finite(higher)) + tl.sum(tl.exp(terms - finite(higher)[None, :]), 0)
    else:
        extra = tl.where(best > top, (tl.argmax(terms, 0) + offset).to(extra.dtype), extra)
    return higher, extra


@triton.jit
def folded(top: tl.tensor, extra: tl.tensor, SUMMED: tl.constexpr) -> tl.tensor:
    if SUMMED:
        top += tl.log(tl.where(extra > 0, extra, 1.0))
    return top


@triton.jit
def share(used: tl.tensor, term: tl.tensor, whole: tl.tensor) -> tl.tensor:
    """The part of the marginal `used` that goes to one term of a log-sum."""
    return used * tl.exp(tl.where(used > 0, term - finite(whole), NEVER))


def tile(size: int, itemsize: int) -> int:
    """The largest keeps every kernel within its registers."""
    return min(max(triton.next_power_of_2(size), 16), 32 if itemsize == 4 else 16)
