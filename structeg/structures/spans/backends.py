"""Carries a span tree's tensors to its kernels and back."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.kernels.threads import spread
from structeg.structures.backends import Result
from structeg.structures.checks import IGNORED, check_lengths, check_shape
from structeg.structures.spans import cpu_batch, labelled
from structeg.structures.tensors import as_array


class TreeInputs(NamedTuple):
    """All that a kernel needs of a `SpanTree`."""

    spans: Tensor
    lengths: Tensor
    empty_label: int | None
    dtype: torch.dtype


def numba_marginals(tree: TreeInputs, summed: bool, wanted: bool) -> Result:
    values, marginals, _ = _numba(tree, summed, wanted, decoded=False)
    return torch.from_numpy(values), [torch.from_numpy(marginals)]


def numba_argmax(tree: TreeInputs) -> Tensor:
    *_, labels = _numba(tree, summed=False, wanted=False, decoded=True)
    return torch.from_numpy(labels)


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


def _numba(tree: TreeInputs, summed: bool, wanted: bool, decoded: bool) -> tuple[Array, Array, Array]:
    """Values, marginals and the best labels. What is not asked for has empty rows."""
    spans = as_array(tree.spans, tree.dtype)
    lengths = as_array(tree.lengths, torch.long)
    _check_shapes(spans.shape, lengths.shape, tree.empty_label)
    batch, width, _, count = spans.shape
    check_lengths(lengths, width)
    values = np.empty(batch, spans.dtype)
    marginals = np.zeros((batch, width if wanted else 0, width, count), spans.dtype)
    labels = np.empty((batch, width if decoded else 0, width), np.int64)
    labels.fill(IGNORED)
    empty = -1 if tree.empty_label is None else tree.empty_label
    seconds = batch * width * width * (count + width / 2) * (0.6e-9 if summed else 0.15e-9)
    arguments = spans, lengths, empty, summed, values, marginals, labels
    spread(cpu_batch.marginals, batch, seconds, torch.get_num_threads(), *arguments)
    return values, marginals, labels
