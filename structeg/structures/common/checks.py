"""Checks of the tensors that cross the public boundary."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.structures.common.deferred import check_later

IGNORED = -100
Lengths = Tensor | Sequence[int] | None
_TRUSTING = ContextVar("trusting", default=False)


def transforming() -> bool:
    """Return whether `torch.func` or forward-mode autograd is at work. Neither can see into a kernel."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def exporting_onnx() -> bool:
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def readable(tensor: Tensor) -> bool:
    """Return whether a check may look at this tensor's values."""
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_meta or _TRUSTING.get() or torch._C._are_functorch_transforms_active())


@contextmanager
def trusting(enabled: bool = True) -> Iterator[None]:
    """Skip the checks of values, each of which takes launches on a GPU, on input that has passed them before."""
    token = _TRUSTING.set(enabled)
    try:
        yield
    finally:
        _TRUSTING.reset(token)


def unchecked() -> AbstractContextManager[None]:
    """Skip checking the values of labels, masks, lengths and costs in this context, which saves a GPU launches.

    Wrong ones then give a wrong result or an error from torch. Shapes and dtypes are still checked.

    >>> from structeg import Multiclass
    >>> with unchecked():
    ...     Multiclass(torch.zeros(1, 2)).loss(torch.tensor([0]))
    tensor([0.6931])
    """
    return trusting()


def as_index(index: Tensor, count: int) -> Tensor:
    """Clamp an index whose check is deferred. Where there is no check, torch is left to refuse a wrong one."""
    return index.clamp(0, count - 1) if readable(index) and not index.is_cpu else index


@contextmanager
def differentiable() -> Iterator[None]:
    """Trade inference mode for `no_grad`. In inference mode, torch 2.11's `torch.func` gives gradients of zero."""
    if torch.jit.is_tracing():
        raise InputError(
            "torch.jit.trace cannot record decoding or marginals, whose loops follow the input's length; use "
            "torch.export.export, or torch.onnx.export with dynamo=True"
        )
    with without_saved_tensor_hooks():
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                yield
        else:
            yield


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Set aside the hooks of checkpointing or `save_on_cpu`, under which `torch.func` refuses to work."""
    autograd: Any = torch._C._autograd
    stack = []
    while not torch.compiler.is_compiling() and (hooks := autograd._top_saved_tensors_default_hooks(True)):
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(stack):
            autograd._push_saved_tensors_default_hooks(*hooks)


def refuse(wrong: Tensor, message: Callable[[list[int]], str]) -> None:
    """Raise an `InputError` with the message for the first true entry's index, if there is one.

    On a GPU the error comes later. Until then the call goes on, so it must take its indices through `as_index`.
    """

    if not readable(wrong):
        return

    def check(is_wrong: object) -> None:
        if is_wrong:
            raise InputError(message(wrong.nonzero()[0].tolist()))

    if wrong.is_cpu:
        check(wrong.any())
    else:
        check_later(check, wrong.any())


def _has_kind(dtype: torch.dtype, kind: str) -> bool:
    if kind == "numeric":
        return not dtype.is_complex
    if kind == "bool":
        return dtype == torch.bool
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def _fits(actual: Sequence[int], shape: Sequence[int | str]) -> bool:
    if len(actual) != len(shape):
        return False
    for have, want in zip(actual, shape):  # noqa: SIM110 (a generator would double the cost)
        if not isinstance(want, str) and have != want:
            return False
    return True


def check_tensor(name: str, value: object, kind: str, like: Tensor | None, *shapes: Sequence[int | str]) -> None:
    """Require a tensor of this kind, on the device of `like`, in one of `shapes`. A named size matches any."""
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a tensor, got {type(value).__name__}")
    if not (value.is_floating_point() if kind == "floating-point" else _has_kind(value.dtype, kind)):
        raise InputError(f"{name} must have {'an' if kind == 'integer' else 'a'} {kind} dtype, got {value.dtype}")
    if like is not None and value.device != like.device:
        raise InputError(f"{name} must be on {like.device} like the scores, got {value.device}")
    actual = value.shape
    if not torch.compiler.is_compiling() and actual in shapes:
        return
    for shape in shapes:
        if _fits(actual, shape):
            return
    expected = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
    raise InputError(f"{name} must have shape {expected}, got {list(actual)}")


def check_mask(mask: Tensor, like: Tensor) -> None:
    """Require [B,T] of bools, or of zeros and ones."""

    def check(values: Array) -> None:
        if len(wrong := np.argwhere((values != 0) & (values != 1))):
            raise InputError(f"mask must hold only 0 and 1, got {values[tuple(wrong[0])]} at {wrong[0].tolist()}")

    check_tensor("mask", mask, "numeric" if isinstance(mask, Tensor) else "bool", like, like.shape[:2])
    if mask.dtype != torch.bool and readable(mask):
        check_later(check, mask.float() if mask.dtype == torch.bfloat16 else mask)


def as_mask(mask: Tensor, like: Tensor) -> Tensor:
    check_mask(mask, like)
    return mask if mask.dtype == torch.bool else mask != 0


def as_lengths(lengths: Lengths, like: Tensor, name: str = "lengths") -> Tensor:
    """Return lengths [B] on the device of `like` [B,T,...], from any tensor or a list. None means all of T."""
    batch, width = like.shape[:2]
    if lengths is None:
        return like.new_full((batch,), width, dtype=torch.long)
    if isinstance(lengths, list | tuple) and not lengths:
        lengths = torch.zeros(0, dtype=torch.long, device="cpu")
    lengths = lengths if isinstance(lengths, Tensor) else torch.as_tensor(lengths, device="cpu")
    check_tensor(name, lengths, "integer", None, (batch,))
    lengths = lengths.long()  # A narrower type would wrap what it is compared with.

    def check(values: Array) -> None:
        for row, length in enumerate(values.tolist()):
            if not 0 <= length <= width:
                raise InputError(f"{name} must be from 0 to {width}, got {length} in row {row}")

    if readable(lengths):
        check_later(check, lengths)
    return lengths.to(like.device, non_blocking=lengths.is_cpu)


def check_labels(labels: Tensor, used: Tensor, count: int, pair: str = "span") -> None:
    """Check that the `used` labels are in range. `pair` is the word for a place with two indices."""

    def message(index: list[int]) -> str:
        place = f"position {index[1]}" if len(index) == 2 else f"{pair} {tuple(index[1:])}"
        where = f"row {index[0]}" + (f", {place}" if len(index) > 1 else "")
        found = int(labels[tuple(index)])
        hint = "; to skip a position, give the structure a mask" if found == IGNORED and len(index) == 2 else ""
        return f"labels must be from 0 to {count - 1}, got {found} in {where}{hint}"

    if readable(labels):
        refuse(used & ((labels < 0) | (labels.long() >= count)), message)


def check_cost(matrix: Tensor | None, count: int, like: Tensor) -> Tensor:
    """Return a cost matrix [gold, predicted] beside `like`. None means 0 for the gold label and else 1."""
    if matrix is None:
        return 1 - torch.eye(count, dtype=like.dtype, device=like.device)
    if isinstance(matrix, Tensor) and not matrix.is_floating_point():
        matrix = matrix.to(like.dtype)
    check_tensor("cost", matrix, "floating-point", None, (count, count))
    refuse(
        ~(matrix >= 0) | matrix.isinf() | (matrix.diagonal() != 0),
        lambda _: "cost must be finite and not negative, with zeros on its diagonal",
    )
    return matrix.to(like.dtype).to(like.device, non_blocking=matrix.is_cpu)


def check_indices(name: str, indices: Array, least: int, most: int) -> None:
    """Check a range as a kernel's last guard. This holds also where `readable` turns the other checks off."""
    if indices.size and (indices.min() < least or indices.max() > most):
        raise InputError(f"{name} must be from {least} to {most}, got values from {indices.min()} to {indices.max()}")


def check_lengths(lengths: Array, width: int) -> None:
    """Check a batch's lengths as a kernel's last guard. They are so few that a list is quicker than NumPy."""
    listed = lengths.tolist()
    if listed and (min(listed) < 0 or max(listed) > width):
        check_indices("lengths", lengths, 0, width)


def check_shape(name: str, actual: tuple[int, ...], *shapes: tuple[int, ...]) -> None:
    """Check a shape as a kernel's last guard, since `with_potentials` can change it after the constructor."""
    if actual not in shapes:
        raise InputError(f"{name} must have shape {' or '.join(str(list(s)) for s in shapes)}, got {list(actual)}")
