"""Chooses the kernel that runs."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from torch import Tensor

from structeg.devices import has_triton
from structeg.errors import InputError
from structeg.structures.common.checks import exporting_onnx, transforming
from structeg.structures.dispatch import table


class Dispatched(Protocol):
    """A structure or a layer has kernels, which are chosen by its backend and by the device of one tensor."""

    @property
    def _backend(self) -> str | None: ...

    @property
    def _like(self) -> Tensor: ...


def choose(operation: str, structure: Dispatched) -> Iterator[Callable[..., object]]:
    """Yield the kernels to try, in order. Where there is none, or all decline, the reference recursion runs.

    By default they are the table's that suit the structure and can run on its device. A backend that the user has
    named comes before those, and raises if it cannot run.
    """
    kind: type = type(structure)
    if torch.compiler.is_compiling():  # A compiler sees one operator, inside which this function is asked again.
        kernels = table.kernels(kind, operation) if exporting_onnx() else {}
        if "onnx" in kernels:
            yield kernels["onnx"].function
        return
    named = structure._backend
    if named == "reference":
        return
    in_transform = _transform()
    if named is not None and (obstacle := _obstacle(named, structure._like) if in_transform is None else in_transform):
        raise InputError(f"backend {named!r} cannot run {obstacle}")
    with_triton = named == "triton" or has_triton(structure._like)
    kernels = table.kernels(kind, operation, with_triton)
    if in_transform or (named is not None and named not in kernels):
        return
    if named is not None:
        yield kernels[named].function
    for name, (function, suits) in kernels.items():
        if name == "host" and with_triton and "triton" not in kernels:
            continue  # It stands in for a Triton kernel that has failed. Otherwise the scores stay on the device.
        if name != named and (suits is None or suits(structure)) and not _obstacle(name, structure._like):
            yield function


def run(operation: str, structure: Dispatched, *arguments: object) -> Any:
    """Return the result of the first chosen kernel that takes the call, or None."""
    for kernel in choose(operation, structure):
        if (result := kernel(structure, *arguments)) is not None:
            return result
    return None


def check_backend(backend: str | None, kind: type) -> None:
    if backend is None or backend == "reference" or torch.compiler.is_compiling():
        return
    if backend not in (offered := table.backends(kind)):
        raise InputError(f"backend must be None or one of {', '.join(['reference', *offered])}, got {backend!r}")


def _transform() -> str | None:
    """Name the transform that is at work, if any. No kernel can run under one."""
    if transforming():
        return "under torch.func or forward-mode autograd"
    return "under torch.jit.trace, which would record its result as a constant" if torch.jit.is_tracing() else None


def _obstacle(backend: str, like: Tensor) -> str | None:
    if backend == "onnx":
        return "outside an export to ONNX"
    if (backend == "numba" and not like.is_cpu) or (backend == "host" and like.is_meta):
        return f"on {like.device}"
    if backend == "triton" and not has_triton(like):
        if find_spec("triton") is None:
            return "because Triton is not installed"
        from triton import knobs

        if not (like.is_cuda or knobs.runtime.interpret):
            return f"on {like.device} without TRITON_INTERPRET=1"
    return None
