"""Spreads a batch over threads.

The kernels are serial and release the GIL. Unlike numba's own parallel loops, they survive a fork, as a DataLoader
worker needs, and calls from several threads at once.

After each of its parallel operations, torch's OpenMP threads spin for a while, and would take the cores from any
others. So the kernels run on those very threads where they can. After a matrix product, that saves a fifth of the time.
"""

import contextvars
import ctypes
import functools
import multiprocessing
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_WORTH_A_THREAD = 150e-6  # Seconds of work that repay the hand-over.
_FIRST_PROCESS = os.getpid()
_THREAD = threading.local()
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return this process's pool. A forked child inherits a pool but not its threads."""
    return ThreadPoolExecutor(
        os.cpu_count(), thread_name_prefix="structeg", initializer=lambda: setattr(_THREAD, "is_pooled", True)
    )


def _is_pooled() -> bool:
    """Tell whether this thread is the pool's. It must do its own work, or all could come to wait for one another."""
    return getattr(_THREAD, "is_pooled", False)


@functools.cache
def _openmp(process: int, library: str | None) -> Callable[..., None] | None:
    """Find `GOMP_parallel` in the runtime that this library uses. In a forked child it would wait for ever."""
    is_child = process != _FIRST_PROCESS or (
        multiprocessing.parent_process() is not None and multiprocessing.get_start_method() != "spawn"
    )
    if library is None or is_child or sys.platform != "linux":
        return None
    parallel = getattr(ctypes.CDLL(library), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = _Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        parallel.restype = None
    return parallel


def usable_threads() -> int:
    """Count torch's threads if it is loaded. Else `OMP_NUM_THREADS` decides, or the cores that the process may use."""
    if (torch := sys.modules.get("torch")) is not None and hasattr(torch, "get_num_threads"):
        return torch.get_num_threads()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(wanted), cores) if wanted.isdecimal() else cores


def in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map the items on several threads, and read ahead by one item for each."""
    items = iter(items)
    yield from map(function, islice(items, 1))  # So a small input needs no thread.
    waiting: deque[Future[Result]] = deque()
    while True:
        try:
            item = next(items)
        except Exception as ending:  # The items before a bad one come first.
            yield from map(Future.result, waiting)
            if isinstance(ending, StopIteration):
                return
            raise
        if (threads := 1 if _is_pooled() else usable_threads()) <= 1 and not waiting:
            yield function(item)
            continue
        waiting.append(_pool(os.getpid()).submit(contextvars.copy_context().run, function, item))
        if len(waiting) > threads:
            yield waiting.popleft().result()


def spread(function: Callable[..., None], count: int, seconds: float, threads: int, *arguments: object) -> None:
    """Call `function(begin, end, *arguments)` on ranges that cover `count` items, about `seconds` of work in all."""
    shares = min(threads, count, int(seconds / _WORTH_A_THREAD))
    if shares <= 1 or _is_pooled():
        function(0, count, *arguments)
        return
    waiting = iter(range(shares))
    errors: list[BaseException] = []

    def work(_: object = None) -> None:
        try:
            for share in waiting:
                function(count * share // shares, count * (share + 1) // shares, *arguments)
        except BaseException as error:  # Nothing can be raised through OpenMP.
            errors.append(error)

    parallel = _openmp(os.getpid(), getattr(sys.modules.get("torch._C"), "__file__", None))
    if parallel is None:
        others = [_pool(os.getpid()).submit(work) for _ in range(shares - 1)]
        work()
        for other in others:
            other.result()
    else:
        parallel(_Task(work), None, threads, 0)  # A smaller team than torch's would end its other threads.
        work()  # An interrupt can strike before `work` has begun.
    if errors:
        raise errors[0]
