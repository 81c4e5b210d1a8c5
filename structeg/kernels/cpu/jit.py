"""How kernels are compiled and cached, and a clock that stands still while they compile."""

import functools
import hashlib
import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core import event
from numpy.typing import NDArray

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

_FOLDER = Path(__file__).parent
# Full fastmath would assume that no value is infinite.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "nsz"}, "no_cfunc_wrapper": True}


def helper(function: Function) -> Function:
    """Compile a function that only kernels call. It counts no references, so it must not allocate or return an array."""
    return numba.njit(_nrt=False, no_cpython_wrapper=True, **_OPTIONS)(function)


def inline(function: Function) -> Function:
    """A helper that is small enough to be copied into its callers."""
    return numba.njit(_nrt=False, no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, and keep the result on disk where a folder is writable."""
    compiled = numba.njit(_nrt=True, **_OPTIONS)(function)
    # numba watches only the function's own file, so the folder's name covers the files that it calls into.
    chosen = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(Path(chosen or _FOLDER / "__pycache__") / _digest(function.__module__))
    with suppress(RuntimeError):
        compiled.enable_caching()
    numba.config.CACHE_DIR = chosen
    return compiled


@functools.cache
def _digest(module: str) -> str:
    source = (_FOLDER / f"{module.rpartition('.')[2]}.py").read_text(encoding="utf-8")
    imported = re.findall(r"^from (structeg\.kernels\.cpu\.\w+) import", source, flags=re.MULTILINE)
    return hashlib.sha256("".join([source, *map(_digest, imported)]).encode()).hexdigest()[:16]


class _CompileWatch(event.Listener):
    """Adds up the time that numba spends on compiling, and says once that it has begun."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.depth = 0
        self.announced = False

    def on_start(self, happening: Any) -> None:
        if not self.announced and happening.data["dispatcher"].py_func.__module__.startswith(__package__):
            self.announced = True
            logging.getLogger("structeg").info("compiling kernels for this machine; later runs reuse them")
        self.depth += 1
        if self.depth == 1:
            self.began = time.perf_counter()

    def on_end(self, happening: Any) -> None:
        self.depth -= 1
        if self.depth == 0:
            self.seconds += time.perf_counter() - self.began


_WATCH = _CompileWatch()
event.register("numba:compile", _WATCH)


def clock() -> float:
    """Seconds from an arbitrary origin, without the time spent compiling."""
    return time.perf_counter() - _WATCH.seconds
