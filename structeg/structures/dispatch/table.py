"""The one table of kernels, by structure, operation and backend. It needs no torch.

A backend's file, `by_NAME.py` in the structure's folder, enters its kernels with `register`. Each kernel takes the
structure, works without a graph, and may return None to leave the call to the next backend. All are optional.

    value(structure)                      the log-partitions [B]; if no backend has it, `marginals` gives them
    marginals(structure)                  `Marginals`
    best(structure)                       `Best`
    loss(structure, labels, objective, cost)
                                          `Marginals` or `Losses`, less the gold score and indicator
    sample(structure, count, generator)   labels [count,B,...]
    covariance(structure, direction)      the parts' covariance times the direction, for each example

`nn.CRF` has one operation of its own, `total_loss`, which is its whole `loss` for a short batch.
The backend `fused` has the functions that compiled code calls, which `structures/corpus.py` describes.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple


class Kernel(NamedTuple):
    function: Callable[..., object]
    suits: Callable[..., bool] | None  # the structures for which it is a default; None for all


_TABLE: dict[type, dict[str, dict[str, Kernel]]] = {}
_ORDER = ("triton", "matmul", "numba", "shallow", "host")  # in which backends are tried, after any others


def register(
    kind: type, backend: str, suits: Callable[..., bool] | None = None, **functions: Callable[..., object]
) -> None:
    """Enter a backend's kernels, by operation, for a class and its subclasses."""
    for operation, function in functions.items():
        _TABLE.setdefault(kind, {}).setdefault(operation, {})[backend] = Kernel(function, suits)
    kernels.cache_clear()


def hand_over(*_: object) -> None:
    """Leave an operation to the default backend. A missing kernel would leave it to the reference."""


@functools.cache
def kernels(kind: type, operation: str, with_triton: bool = False) -> dict[str, Kernel]:
    """Return the kernels by backend, in the order of trial. Triton is slow to import, so it waits until wanted."""
    found = _entries(kind, with_triton).get(operation, {})
    names = sorted(found, key=lambda name: _ORDER.index(name) if name in _ORDER else -1)
    return {name: found[name] for name in names if with_triton or name != "triton"}


def fused(kind: type, operation: str) -> Callable[..., object]:
    """Return a corpus's kernel. Serving needs these alone, so no backend's file is imported, and no torch."""
    return _TABLE[kind][operation]["fused"].function


def backends(kind: type) -> list[str]:
    """List the backends that a user can name."""
    entered = {name for by_backend in _entries(kind, False).values() for name in by_backend}
    return sorted((entered | _files(kind).keys()) - {"onnx"})


def _entries(kind: type, with_triton: bool) -> dict[str, dict[str, Kernel]]:
    """Gather a class's kernels and its bases'. A subclass with a new recursion has none of its base's."""
    for name, module in _files(kind).items():
        if with_triton or name != "triton":
            import_module(module)
    entries: dict[str, dict[str, Kernel]] = {}
    for base in reversed(kind.__mro__):
        if getattr(base, "reduce", None) is getattr(kind, "reduce", None):
            for operation, by_backend in _TABLE.get(base, {}).items():
                entries.setdefault(operation, {}).update(by_backend)
    return entries


@functools.cache
def _files(kind: type) -> dict[str, str]:
    """Return the backends' modules in the folder of the nearest built-in class."""
    home = next(base.__module__ for base in kind.__mro__ if base.__module__.startswith("structeg."))
    package = sys.modules[home.rpartition(".")[0]]
    names = [module.name for module in pkgutil.iter_modules(package.__path__) if module.name.startswith("by_")]
    return {name.removeprefix("by_"): f"{package.__name__}.{name}" for name in names}
