"""Limits on input, which docs/formats.md lists, and the process's memory. Past a limit, the refusal is immediate."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from structeg.errors import InputError, option

LONGEST_LINE = 20_000_000  # characters
LONGEST_SENTENCE = 20_000  # tokens, for taggers
LONGEST_SIGNAL = 20_000_000  # steps of a sequence of vectors
LONGEST_PARSE = 500  # words, for parsers; their time grows with the cube
WIDEST_ENTITY = 256  # tokens of a nested entity
LONGEST_CONTEXT = 2_000  # words of a document that a model sees together; a longer one is cut between sentences
DEEPEST_TREE = 5_000  # open brackets
MOST_LABELS = 1_000
MOST_COUNTED = 1_000  # the number in a rule at_most or at_least
MOST_RULE_STATES = 2**22  # that the search under rules may visit in one text. Its table of bounds may have 8 for each.
PATTERN_SECONDS = 2  # for one of a user's patterns on one sentence
MOST_BEST = 1_000  # predictions for one sentence
MEMORY_SHARE = 0.5  # of the memory that the process may use, for the duals and the vectors of weights
LARGEST_JUNCTION_TREE = 2**27  # table entries for a batch; inference takes about 32 bytes for each


def memory() -> int:
    """Return the bytes that this process may use: the machine's, or less under a container's or the shell's cap."""
    import psutil

    caps = [psutil.virtual_memory().total]
    if hasattr(psutil, "RLIMIT_AS"):
        caps.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    container = Path("/sys/fs/cgroup/memory.max")
    if container.is_file() and (text := container.read_text().strip()).isdecimal():
        caps.append(int(text))
    return min(cap for cap in caps if cap > 0)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the search for cycles while many lasting objects are made. Each search would walk all of torch's too."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def check_memory(duals: int, weights: int) -> None:
    if duals + weights > (limit := MEMORY_SHARE * memory()):
        remedy = (
            f"map them from a file in a folder that {option('model.dual_storage')} names"
            if duals > weights
            else f"raise {option('model.min_count')}"
        )
        raise InputError(
            f"the duals need {duals / 1e9:.2f} GB and the weights {weights / 1e9:.2f} GB, and the limit is "
            f"{limit / 1e9:.2f} GB, half of this process's memory; {remedy}"
        )
