"""Spreads a batch over threads.

The kernels are serial and release the GIL. Unlike numba's own parallel loops, they survive a fork, as a DataLoader
worker needs, and calls from several threads at once.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

_WORTH_A_THREAD = 150e-6  # Seconds of work that repay the hand-over.


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process id, since a forked child inherits a pool but not its threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="structeg")


def spread(function: Callable[..., None], count: int, seconds: float, threads: int, *arguments: object) -> None:
    """Call `function(begin, end, *arguments)` on ranges that cover `count` items, about `seconds` of work in all."""
    shares = min(threads, count, int(seconds / _WORTH_A_THREAD))
    if shares <= 1:
        function(0, count, *arguments)
        return
    edges = [count * share // shares for share in range(shares + 1)]
    pool = _pool(os.getpid())
    others = [pool.submit(function, begin, end, *arguments) for begin, end in pairwise(edges[1:])]
    function(0, edges[1], *arguments)
    for other in others:
        other.result()
