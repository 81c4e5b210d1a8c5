"""Chooses between a structure's reference recursion and its kernels, and gives kernels their gradients."""

from collections.abc import Callable, Collection, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from structeg.errors import InputError
from structeg.structures.checks import transforming

Scores = Sequence[Tensor | None]
Result = tuple[Tensor, Scores]  # a value for each example, and its gradient for each example


def check_backend(backend: str | None, offered: Collection[str]) -> None:
    if backend is not None and backend != "reference" and backend not in offered:
        raise InputError(f"backend must be None or one of {', '.join(['reference', *offered])}, got {backend!r}")


def choose(backend: str | None, preferred: Sequence[str], like: Tensor) -> str:
    """The forced backend, or the first of `preferred` that can run. Raises if a forced one cannot."""
    for name in preferred if backend is None else (backend,):
        obstacle = _obstacle(name, like)
        if obstacle is None:
            return name
        if backend is not None:
            raise InputError(f"backend {name!r} cannot run {obstacle}")
    return "reference"


def _obstacle(name: str, like: Tensor) -> str | None:
    if name == "reference":
        return None
    if transforming():
        return "under torch.func or forward-mode autograd"
    if torch._C._is_tracing():
        return "under torch.jit.trace, which would record its result as a constant"
    if name == "numba" and not like.is_cpu:
        return f"on {like.device}"
    if name == "triton":
        if find_spec("triton") is None:
            return "because Triton is not installed"
        from triton import knobs

        if not (like.is_cuda or knobs.runtime.interpret):
            return f"on {like.device} without TRITON_INTERPRET=1"
    return None


def needs_gradient(scores: Scores) -> bool:
    return torch.is_grad_enabled() and any(part is not None and part.requires_grad for part in scores)


def weigh(gradients: Scores, upstream: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    """Each example's gradient times its upstream. Autograd sums over the batch where scores are shared."""
    return [
        gradient * upstream.view((-1,) + (1,) * (gradient.dim() - 1)) if gradient is not None and need else None
        for gradient, need in zip(gradients, needed)
    ]


class KernelValue(torch.autograd.Function):
    """A kernel's value, whose gradient came with it. For a higher derivative, `again` derives that with a graph."""

    @staticmethod
    def forward(ctx: Any, result: Result, again: Callable[[], Scores], *scores: Tensor | None) -> Tensor:
        ctx.again = again
        ctx.save_for_backward(*result[1], *scores)  # The scores, so that a change in place is noticed.
        return result[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = ctx.again() if torch.is_grad_enabled() else saved[: len(saved) // 2]
        return None, None, *weigh(gradients, upstream, ctx.needs_input_grad[2:])


class KernelMarginals(torch.autograd.Function):
    """A kernel's marginals. Only a backward pass pays for `reference`, which maps scores to marginals with a graph."""

    @staticmethod
    def forward(
        ctx: Any, marginals: Scores, reference: Callable[..., Scores], *scores: Tensor
    ) -> tuple[Tensor | None, ...]:
        ctx.reference = reference
        ctx.save_for_backward(*scores)
        return tuple(marginals)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        pull_back = torch.func.vjp(ctx.reference, *ctx.saved_tensors)[1]
        return None, None, *pull_back(upstream)
