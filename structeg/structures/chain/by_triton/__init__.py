"""Chains in Triton: `narrow.py` holds few labels in registers, and `wide.py` takes many in tiles."""

import torch
from torch import Tensor

from structeg.kernels.tiles import Task
from structeg.structures.chain.by_triton import narrow, sweeps, wide
from structeg.structures.chain.inputs import check_shapes
from structeg.structures.chain.structure import LinearChain
from structeg.structures.dispatch.on_gpu import MOST_PLACES, Found, register, rows_of
from structeg.structures.dispatch.self_check import Scorer

_MOST_LABELS = 256  # A program has one multiprocessor. With more labels, `shallow` gains by using them all.


def _solve(chain: LinearChain, task: Task, labels: Tensor | None) -> Found | None:
    check_shapes(chain)
    _, width, count = chain._like.shape
    is_stepwise = chain._scores.transitions.dim() == 4
    moves = (width - 1, count, count) if is_stepwise else (count, count)
    places = width * max(sweeps.NOTES.value * narrow.lanes_for(count), count * count if is_stepwise else 0)
    if not moves[0] or places > MOST_PLACES:
        return None
    shapes = (width, count), moves, (count,), (count,)
    rows = [
        (None, 0) if part is None else rows_of(chain, name, part, shape)
        for name, part, shape in zip(chain._scores._fields, chain._scores, shapes)
    ]
    scores, strides = zip(*rows)
    solve = narrow.solve if count <= narrow.MOST_LABELS else wide.solve
    return solve(chain, sweeps.Parts(*scores), strides, task._replace(stepwise=is_stepwise), labels)


def _variant(chain: LinearChain) -> tuple[int, bool, int]:
    return narrow.lanes_for(chain._like.shape[2]), narrow.is_long(chain), chain._scores.transitions.dim()


def _example(chain: LinearChain, scores: Scorer) -> LinearChain:
    count = chain._like.shape[2]
    width = narrow.LONG if narrow.is_long(chain) else 5
    steps = (2, width - 1) if chain._scores.transitions.dim() == 4 else ()
    start, end = [None if ends is None else scores(count) for ends in chain._scores[2:]]
    mask = None if chain._mask is None else torch.gt(scores(2, width), -0.7)
    return LinearChain(scores(2, width, count), scores(*steps, count, count), mask, None, start, end)


register(LinearChain, _solve, _example, _variant, suits=lambda chain: chain._like.shape[2] <= _MOST_LABELS)
