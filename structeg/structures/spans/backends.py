"""Carries a span tree's tensors to the kernels that work on tensors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from structeg.structures.backends import Result
from structeg.structures.checks import check_shape
from structeg.structures.spans import labelled


class TreeInputs(NamedTuple):
    """All that a kernel needs of a `SpanTree`."""

    spans: Tensor
    lengths: Tensor
    empty_label: int | None
    dtype: torch.dtype


def tensor_marginals(charts: labelled.Charts, tree: TreeInputs, summed: bool, wanted: bool) -> Result | None:
    """From the `charts` of `shallow.py` or `gpu.py`."""
    if tree.spans.numel() == 0:
        return None
    _check_shapes(tree.spans.shape, tree.lengths.shape, tree.empty_label)
    lengths = tree.lengths.clamp(0, tree.spans.shape[1])  # To look at them would wait for the GPU.
    spans = tree.spans.detach().to(tree.dtype)
    values, marginals = labelled.marginals(charts, spans, lengths, tree.empty_label, summed, wanted)
    return values.masked_fill(lengths != tree.lengths, math.nan), marginals


def _check_shapes(spans: tuple[int, ...], lengths: tuple[int, ...], empty_label: int | None) -> None:
    batch, width, _, count = spans
    least = 1 if empty_label is None else empty_label + 1
    check_shape("spans", spans, (batch, width, width, max(count, least)))
    check_shape("lengths", lengths, (batch,))
