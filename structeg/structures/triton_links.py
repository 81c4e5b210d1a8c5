"""The step that chains and segments share in Triton: entry(j) = ⊕_i α(i) ⊗ scores(i, j)."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from structeg.kernels.tiles import NEVER, add
from structeg.structures.dispatch import programs


class Link(NamedTuple):
    work: Any
    alpha: Any  # [K]
    uses: Any  # how far behind α its marginals lie
    scores: Any  # [K, columns], or None for zeros
    out: Any  # for the scores' marginals
    K: Any
    columns: Any


@triton.jit
def paths(link: Link, i: tl.tensor, j: tl.tensor, TASK: tl.constexpr) -> tl.tensor:
    terms = tl.where(j < link.columns, tl.load(link.alpha + i, i < link.K, NEVER), NEVER)
    if link.scores is not None:
        terms += programs.read(link.work, link.scores + i * link.columns + j, (i < link.K) & (j < link.columns), TASK)
    return terms


@triton.jit
def give_once(link: Link, i: tl.tensor, j: tl.tensor, shares: tl.tensor, TASK: tl.constexpr) -> None:
    """Hand the shares on to α and to scores that no other step has."""
    add(link.alpha + link.uses + i, tl.sum(shares, 1)[:, None])
    if link.scores is not None:
        programs.write(link.out + i * link.columns + j, shares, TASK)


@triton.jit
def give_again(link: Link, i: tl.tensor, j: tl.tensor, shares: tl.tensor, TASK: tl.constexpr) -> None:
    """Hand the shares on to α and to scores that all steps share. Their marginals add up in the workspace."""
    add(link.alpha + link.uses + i, tl.sum(shares, 1)[:, None])
    if TASK.gradient:
        add(link.out + i * link.columns + j, shares)
