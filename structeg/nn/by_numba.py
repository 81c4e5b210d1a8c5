"""The commonest call of a CRF layer, as one node of the graph: the mean or summed log loss in float32 on the CPU.

On a short batch, building a `LinearChain` and weighing each row's gradient take far longer than the kernel does.
Whatever is unusual or wrong is left to that general way, which also explains it.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.kernels.semirings import LOG
from structeg.nn.crf import CRF
from structeg.structures.chain import cpu_batch
from structeg.structures.common.checks import IGNORED, transforming, without_saved_tensor_hooks
from structeg.structures.common.objectives import reduced
from structeg.structures.dispatch.results import Context
from structeg.structures.dispatch.table import register

_MOST_WORK = 150_000  # B · T · (K² + 300). Beyond that the general way's threads gain more.


def total_loss(layer: CRF, emissions: Tensor, labels: Tensor, mask: Tensor | None, reduction: str) -> Tensor | None:
    if type(layer).forward is not CRF.forward:
        return None
    scores = emissions, layer.transitions, layer.start_transitions, layer.end_transitions
    try:
        nodes, transitions, start, end = [_array(part, torch.float32) for part in scores]
        gold = _array(labels, torch.long).copy()  # The caller may change its own before a backward pass.
        known = gold != IGNORED
        given = known if mask is None else _array(mask, torch.bool)
    except _Unusual:
        return None
    if gold.ndim != 2 or start.ndim != 1:
        return None
    batch, width = gold.shape
    (count,) = start.shape
    shapes = nodes.shape, transitions.shape, end.shape, given.shape
    if shapes != ((batch, width, count), (count, count), (count,), (batch, width)):
        return None
    if not 0 < batch * width * (count * count + 300) < _MOST_WORK:
        return None
    if layer._penalties is not None:
        illegal = layer._penalties.cpu().numpy()
        transitions, start, end = transitions + illegal[:-2], start + illegal[-2], end + illegal[-1]
    potentials = nodes, transitions[None, None], start[None], end[None]
    losses = np.empty(batch, np.float32)
    sizes = (batch, width, count), (batch, 1, count, count), (batch, count), (batch, count)
    out: Any = tuple([np.zeros(size, np.float32) for size in sizes])
    kept = known & given
    cpu_batch.marginals(0, batch, potentials, kept, LOG, gold, losses, out)
    scale = 1 / batch if reduction == "mean" else 1.0
    loss = sum(losses.tolist()) * scale

    def general(emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor) -> Tensor:
        chain = layer._chain(emissions, transitions, start, end, torch.from_numpy(kept))
        return reduced(chain.loss(torch.from_numpy(gold)), reduction, None, lambda: torch.from_numpy(kept))

    return _apply((loss, scale, out, general), *scores) if math.isfinite(loss) else None


class _Unusual(Exception):
    pass


def _array(tensor: Tensor | None, dtype: torch.dtype) -> Array:
    if (
        tensor is None
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or tensor.dtype is not dtype
        or not tensor.is_cpu
    ):
        raise _Unusual
    array = (tensor.data if tensor.requires_grad else tensor).numpy(force=tensor.is_neg())
    return array if array.flags.c_contiguous else array.copy()


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, found: tuple[float, float, tuple[Array, ...], Callable[..., Tensor]], *scores: Tensor
    ) -> Tensor:
        loss, ctx.scale, ctx.gradients, ctx.general = found
        ctx.save_for_backward(*scores)
        return torch.from_numpy(np.array(loss, np.float32))

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        scores = ctx.saved_tensors
        if torch.is_grad_enabled() or torch._C._functorch.is_legacy_batchedtensor(upstream) or transforming():
            with without_saved_tensor_hooks():
                return None, *torch.func.vjp(ctx.general, *scores)[1](upstream)
        scale = ctx.scale * upstream.item()
        emissions, transitions, start, end = ctx.gradients
        if len(emissions) == 1:
            arrays = emissions, transitions[0, 0], start[0], end[0]
        else:
            arrays = emissions, transitions.sum(0)[0], start.sum(0), end.sum(0)
        return None, *[torch.from_numpy(array * scale) for array in arrays]


# `Function.apply` first prepares for the transforms, which are ruled out here, and that takes a twentieth of the call.
_apply: Callable[..., Tensor] = super(torch.autograd.Function, _Loss).apply

register(CRF, "numba", total_loss=total_loss)
