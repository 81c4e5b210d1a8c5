"""What kernels return, and the autograd functions that give those results their gradients.

A row whose scores hold NaN or +inf has the value NaN, NaN marginals and labels of −100.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from structeg.structures.common.checks import transforming, without_saved_tensor_hooks
from structeg.structures.common.parts import blank_rows

Scores = Sequence[Tensor | None]  # a tensor for each field of the potentials
Context = Any  # autograd's, which takes whatever attributes a forward pass gives it
_MANY = 2**16  # numbers, from which a fresh tensor costs more than its arithmetic


class Marginals(NamedTuple):
    values: Tensor  # [B]
    parts: Scores  # each value's gradient, with the batch first also where the scores are shared


class Losses(NamedTuple):
    """These are `Marginals` that bring their own backward pass."""

    values: Tensor
    parts: Scores
    weigh: Callable[..., list[Tensor | None]]  # of the parts, the upstream, the scores and which of them need it


class Best(NamedTuple):
    scores: Tensor  # [B]
    labels: Tensor


def with_nan_rows(values: Tensor, parts: Scores) -> Marginals:
    """Make the marginals NaN where the value is."""
    spoiled = values.isnan()
    if values.is_cpu and not spoiled.any():
        return Marginals(values, parts)
    return Marginals(values, [None if part is None else blank_rows(part, spoiled, math.nan) for part in parts])


def needs_gradient(scores: Scores) -> bool:
    return torch.is_grad_enabled() and any(part is not None and part.requires_grad for part in scores)


def unless_changed(inputs: Iterable[object], again: Callable[[], Scores]) -> Callable[[], Scores]:
    """Make `again` raise if an input has changed. Only a backward pass with a graph rereads them, so none is copied."""
    versions = [(given, given._version) for given in inputs if isinstance(given, Tensor) and not given.is_inference()]

    def checked() -> Scores:
        if any(given._version != version for given, version in versions):
            raise RuntimeError("the labels, mask or lengths were changed in place before a backward pass with a graph")
        return again()

    return checked


def weigh(gradients: Scores, upstream: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    """Multiply each example's gradient by its upstream. Autograd sums over the batch where scores are shared."""
    return [
        gradient * upstream.view((-1,) + (1,) * (gradient.dim() - 1)) if gradient is not None and need else None
        for gradient, need in zip(gradients, needed)
    ]


def _weighted_sum(gradient: Tensor, upstream: Tensor) -> Tensor:
    """Sum the weighted gradients over the batch. Autocast leaves a product alone if it is given an output."""
    total = gradient.new_empty(gradient.shape[1:])
    torch.mv(gradient.flatten(1).T, upstream.to(gradient.dtype), out=total.view(-1))
    return total


class KernelValue(torch.autograd.Function):
    """This tracks a kernel's value, whose gradient came with it. `again` derives that anew for a higher derivative.

    With `owned`, nothing else holds that gradient, so the last backward pass may weigh it in place.
    """

    @staticmethod
    def forward(
        ctx: Context, result: Marginals | Losses, again: Callable[[], Scores], owned: bool, *scores: Tensor | None
    ) -> Tensor:
        ctx.again = again
        ctx.owned = owned
        ctx.weigh = result.weigh if isinstance(result, Losses) else None
        ctx.save_for_backward(*result.parts, *scores)  # The scores, so that a change in place is noticed.
        return result.values

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        scores = saved[len(saved) // 2 :]
        needed = ctx.needs_input_grad[3:]
        if torch.is_grad_enabled():
            return None, None, None, *weigh(ctx.again(), upstream, needed)
        if torch._C._functorch.is_legacy_batchedtensor(upstream) or transforming():
            return None, None, None, *weigh(ctx.again() if ctx.weigh else saved[: len(scores)], upstream, needed)
        if ctx.weigh:
            return None, None, None, *ctx.weigh(saved[: len(scores)], upstream, scores, needed)
        # Reusing the gradient's memory makes a large span tree over three times as fast.
        in_place = ctx.owned and not torch._C._autograd._get_current_graph_task_keep_graph()
        found: list[Tensor | None] = []
        for gradient, part, is_needed in zip(saved, scores, needed):
            if gradient is None or not is_needed:
                found.append(None)
            elif gradient.numel() > _MANY and gradient.dim() > part.dim():
                found.append(_weighted_sum(gradient, upstream))
            elif gradient.numel() > _MANY and in_place:
                is_one = upstream.is_cpu and bool((upstream == 1).all())
                found.append(gradient if is_one else gradient.mul_(upstream.view((-1,) + (1,) * (gradient.dim() - 1))))
            else:
                found += weigh([gradient], upstream, [True])
        return None, None, None, *found


class KernelMarginals(torch.autograd.Function):
    """This tracks a kernel's marginals. Their derivative is the covariance, by which `covariance` multiplies.

    Where that gives None, and for higher derivatives, `reference` maps scores to marginals with a graph.
    """

    @staticmethod
    def forward(
        ctx: Context,
        marginals: Scores,
        covariance: Callable[[Scores], Scores | None],
        reference: Callable[..., Scores],
        *scores: Tensor,
    ) -> tuple[Tensor | None, ...]:
        ctx.covariance = covariance
        ctx.reference = reference
        ctx.save_for_backward(*scores)
        return tuple(marginals)

    @staticmethod
    def backward(ctx: Context, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        scores = ctx.saved_tensors  # This raises if one has changed in place.
        is_plain = not (torch.is_grad_enabled() or any(map(torch._C._functorch.is_legacy_batchedtensor, upstream)))
        gradients = ctx.covariance(upstream) if is_plain else None
        if gradients is None:
            with without_saved_tensor_hooks():
                gradients = torch.func.vjp(ctx.reference, *scores)[1](upstream)
        return None, None, None, *gradients
