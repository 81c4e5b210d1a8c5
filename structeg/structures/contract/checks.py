"""Checks of the tensors that cross the public boundary."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError

IGNORED = -100
Lengths = Tensor | Sequence[int] | None
_TRUSTING = ContextVar("trusting", default=False)
_POSTPONED: ContextVar[list[Tensor] | None] = ContextVar("postponed", default=None)
Value = TypeVar("Value")


def transforming() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work. Neither can see into a kernel."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def exporting_onnx() -> bool:
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def readable(tensor: Tensor) -> bool:
    """Whether a check may look at this tensor's values."""
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_meta or _TRUSTING.get() or torch._C._are_functorch_transforms_active())


@contextmanager
def trusting(enabled: bool = True) -> Iterator[None]:
    """Skip the checks of values, each of which waits for a GPU, on input that has passed them before."""
    token = _TRUSTING.set(enabled)
    try:
        yield
    finally:
        _TRUSTING.reset(token)


def unchecked() -> AbstractContextManager[None]:
    """Within this, the values of labels, masks, lengths and costs are not checked, so a loss never waits for a GPU.

    Wrong ones then give a wrong result or an error from torch. Shapes and dtypes are still checked.

    >>> from structeg import Multiclass
    >>> with unchecked():
    ...     Multiclass(torch.zeros(1, 2)).loss(torch.tensor([0]))
    tensor([0.6931])
    """
    return trusting()


def with_one_wait(function: Callable[[], Value], like: Tensor) -> Value:
    """Read all the checks of a call from the device at once. If one has failed, the call is repeated to explain it.

    So until then the call goes on with the wrong values, and must not use them as indices.
    """
    if like.is_cpu or not readable(like) or _POSTPONED.get() is not None:
        return function()
    failures: list[Tensor] = []
    token = _POSTPONED.set(failures)
    try:
        result = function()
    finally:
        _POSTPONED.reset(token)
    return function() if failures and torch.stack(failures).any() else result


def as_index(labels: Tensor, count: int) -> Tensor:
    """Clamped while their check is postponed. Where there is no check, a wrong index is left for torch to refuse."""
    return labels if torch.compiler.is_compiling() or _POSTPONED.get() is None else labels.clamp(0, count - 1)


@contextmanager
def differentiable() -> Iterator[None]:
    """Trade inference mode for `no_grad`. In inference mode, torch 2.11's `torch.func` gives gradients of zero."""
    if torch.jit.is_tracing():
        raise InputError(
            "torch.jit.trace cannot record decoding or marginals, whose loops follow the input's length; use "
            "torch.export.export, or torch.onnx.export with dynamo=True"
        )
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield


def first_true(flags: Tensor) -> list[int] | None:
    """The index of the first true entry; None if there is none or the values cannot be read."""
    if not readable(flags):
        return None
    if not flags.is_cpu and (postponed := _POSTPONED.get()) is not None:
        postponed.append(flags.any())
        return None
    return flags.nonzero()[0].tolist() if flags.any() else None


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


def as_mask(mask: Tensor, like: Tensor) -> Tensor:
    """A bool mask [B,T] from one of bools, or of zeros and ones."""
    if isinstance(mask, Tensor) and mask.dtype != torch.bool:
        if (index := first_true((mask != 0) & (mask != 1))) is not None:
            raise InputError(f"mask must hold only 0 and 1, got {mask[tuple(index)].item()} at {index}")
        mask = mask != 0
    check_tensor("mask", mask, "bool", like, like.shape[:2])
    return mask


def as_lengths(lengths: Lengths, like: Tensor, name: str = "lengths") -> Tensor:
    """Lengths [B] on the device of `like` [B,T,...], from a tensor on any device or a list. None means all of T."""
    batch, width = like.shape[:2]
    if lengths is None:
        return like.new_full((batch,), width, dtype=torch.long)
    if isinstance(lengths, list | tuple) and not lengths:
        lengths = torch.zeros(0, dtype=torch.long, device="cpu")
    lengths = lengths if isinstance(lengths, Tensor) else torch.as_tensor(lengths, device="cpu")
    check_tensor(name, lengths, "integer", None, (batch,))
    lengths = lengths.long()  # A narrower type would wrap what it is compared with.
    if (index := first_true((lengths < 0) | (lengths > width))) is not None:
        raise InputError(f"{name} must be from 0 to {width}, got {int(lengths[index[0]])} in row {index[0]}")
    return lengths.to(like.device, non_blocking=lengths.is_cpu)


def check_labels(labels: Tensor, used: Tensor, count: int, pair: str = "span") -> None:
    """`pair` is the word for a place with two indices."""
    if (index := first_true(used & ((labels < 0) | (labels.long() >= count)))) is not None:
        place = f"position {index[1]}" if len(index) == 2 else f"{pair} {tuple(index[1:])}"
        where = f"row {index[0]}" + (f", {place}" if len(index) > 1 else "")
        found = int(labels[tuple(index)])
        hint = "; to skip a position, give the structure a mask" if found == IGNORED and len(index) == 2 else ""
        raise InputError(f"labels must be from 0 to {count - 1}, got {found} in {where}{hint}")


def check_cost(matrix: Tensor | None, count: int, like: Tensor) -> Tensor:
    """A cost matrix [gold, predicted] beside `like`; 0 for the gold label and 1 for the others if None."""
    if matrix is None:
        return 1 - torch.eye(count, dtype=like.dtype, device=like.device)
    if isinstance(matrix, Tensor) and not matrix.is_floating_point():
        matrix = matrix.to(like.dtype)
    check_tensor("cost", matrix, "floating-point", None, (count, count))
    if first_true(~(matrix >= 0) | matrix.isinf() | (matrix.diagonal() != 0)) is not None:
        raise InputError("cost must be finite and not negative, with zeros on its diagonal")
    return matrix.to(like.dtype).to(like.device, non_blocking=matrix.is_cpu)


def check_indices(name: str, indices: Array, least: int, most: int) -> None:
    """A kernel's last guard. It holds in every mode, also where `readable` turns the other checks off."""
    if indices.size and (indices.min() < least or indices.max() > most):
        raise InputError(f"{name} must be from {least} to {most}, got values from {indices.min()} to {indices.max()}")


def check_lengths(lengths: Array, width: int) -> None:
    """The same for a batch's lengths, which are so few that a list is quicker than NumPy."""
    listed = lengths.tolist()
    if listed and (min(listed) < 0 or max(listed) > width):
        check_indices("lengths", lengths, 0, width)


def check_shape(name: str, actual: tuple[int, ...], *shapes: tuple[int, ...]) -> None:
    """The same for shapes, which `with_potentials` can change after the constructor has checked them."""
    if actual not in shapes:
        raise InputError(f"{name} must have shape {' or '.join(str(list(s)) for s in shapes)}, got {list(actual)}")
