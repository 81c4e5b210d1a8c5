"""Checks of values that never wait for a GPU.

The values are copied to the host behind the work that is queued. A later call finds the copy done, and checks it.
"""

import atexit
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, ParamSpec

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError

Check = Callable[[Array], None]  # It raises an `InputError`, and may read the device to word that.
Arguments = ParamSpec("Arguments")
_LOCK = threading.RLock()
_AT_ONCE = ContextVar("at_once", default=False)
_GATHERED: ContextVar[list[tuple[Check, Tensor]] | None] = ContextVar("gathered", default=None)


class _Pending(NamedTuple):
    check: Check
    values: Tensor  # on the host
    copied: torch.Event


_PENDING: deque[_Pending] = deque()


def check_later(check: Check, values: Tensor) -> None:
    """Check values without waiting. The CPU checks at once, as does a device without events unless `reading_once`."""
    device = None if values.is_cpu or _AT_ONCE.get() else torch.get_device_module(values.device)
    if device is None or not hasattr(device, "Event"):
        if device is None or (gathered := _GATHERED.get()) is None:
            check(values.numpy(force=True))
        else:
            gathered.append((check, values.detach()))
    elif not is_capturing(values):
        latest = _Pending(check, values.detach().to("cpu", non_blocking=True, copy=True), device.Event())
        if values.is_cuda:
            latest.copied.record(torch.cuda.current_stream(values.device))
        else:
            latest.copied.record()
        _PENDING.append(latest)
        run_ready_checks(latest)


def reading_once(method: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    """Decorate a loss, so that on a device without events all its checks share one wait, at its end."""

    @functools.wraps(method)
    def gathering(*arguments: Arguments.args, **options: Arguments.kwargs) -> Tensor:
        is_on_cpu = len(arguments) > 1 and getattr(arguments[1], "is_cpu", True)
        if is_on_cpu or torch.compiler.is_compiling() or _GATHERED.get() is not None:
            return method(*arguments, **options)
        gathered: list[tuple[Check, Tensor]] = []
        token = _GATHERED.set(gathered)
        try:
            return method(*arguments, **options)
        finally:
            _GATHERED.reset(token)
            _run_together(gathered)

    return gathering


def _run_together(checks: list[tuple[Check, Tensor]]) -> None:
    """Copy the values of all these checks to the host as one run of bytes, and check them in order."""
    if not checks:
        return
    pieces = [values.contiguous().view(-1).view(torch.uint8) for _, values in checks]
    copies = torch.cat(pieces).cpu().split([len(piece) for piece in pieces])
    with _at_once():
        for (check, values), copy in zip(checks, copies):
            check(copy.clone().view(values.dtype).view(values.shape).numpy())


def run_ready_checks(latest: _Pending | None = None) -> None:
    with _LOCK:
        while _PENDING and _PENDING[0].copied.query():
            pending = _PENDING.popleft()
            try:
                with _at_once():
                    pending.check(np.from_dlpack(pending.values))
            except InputError as error:
                _PENDING.clear()  # They may only follow from this one.
                raise error if pending is latest else InputError(f"in an earlier call: {error}") from None


@atexit.register
def finish_checks() -> None:
    """Wait for the GPU, and raise the `InputError` of any earlier call whose labels, mask or lengths were wrong.

    On a GPU no call waits to check such values, so the error comes from one of the next calls. Call this after the
    last one. On the CPU errors come at once, and this does nothing.

    >>> finish_checks()
    """
    with _LOCK:
        for pending in list(_PENDING):
            pending.copied.synchronize()
        run_ready_checks()


def is_at_once() -> bool:
    """Return whether an error is being worded, for which the device may be read."""
    return _AT_ONCE.get()


def is_capturing(like: Tensor) -> bool:
    """Return whether a CUDA graph is being recorded, in which the host has no turn."""
    return like.is_cuda and torch.cuda.is_current_stream_capturing()


@contextmanager
def _at_once() -> Iterator[None]:
    token = _AT_ONCE.set(True)
    try:
        yield
    finally:
        _AT_ONCE.reset(token)
