"""A corpus is all the examples of one structure, as a named tuple of arrays that kernels can read.

A kernel that serves every structure calls the five functions here. numba compiles it once for each type of corpus, with
the functions that the structure's own `corpus.py` has registered. An example's potentials are a matrix of *parts*, with
rows padded to whole vectors, and `i` is its number.

    workspace(corpus, rows)                   allocates for any example of up to so many rows of parts
    constrain(corpus, i, out)                 writes −inf for forbidden parts and padding, and 0 for the rest
    annotate(corpus, i, gold, cost)           writes the gold indicator and the costs into zeroed matrices
    decode(corpus, i, parts, workspace)       gives the best score, and writes its structure to `corpus.labels`
    infer(corpus, i, parts, workspace, out, semiring, wanted)
        gives the value in `LOG` or `MAX`, and writes its gradient if that is wanted
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from numba import types
from numba.extending import overload

from structeg.arrays import Array
from structeg.kernels.cache import source_digests
from structeg.structures.dispatch import table

if TYPE_CHECKING:
    from triton import JITFunction

    from structeg.kernels.tiles import Task

Workspace = object  # whatever a structure's inference needs to write in


class Corpus(Protocol):
    @property
    def labels(self) -> Array:
        """These are the gold structures, or where `decode` writes."""


class DeviceInference(NamedTuple):
    """This is what the device route needs of a structure.

    `function(scores, out, notes, length, rows, K, TASK)` is a Triton function. It returns one example's value and, if
    the task has a gradient, writes its marginals. `length` counts the items of the first block.
    """

    function: "JITFunction"
    task: "Task"  # whose `rows` are the lanes that hold K
    warps: int
    notes: int  # numbers that it keeps for each of those items


def register(corpus_type: type, **functions: Callable[..., object]) -> None:
    source_digests(corpus_type.__module__)
    table.register(corpus_type, "fused", None, **functions)


def _dispatched(name: str) -> Callable[..., Any]:
    """Return the function that calls the kernel of this name for its corpus's type, in Python and in compiled code."""

    def function(corpus: Corpus, *arguments: object) -> object:
        return table.fused(type(corpus), name)(corpus, *arguments)

    def compiled(corpus: types.BaseNamedTuple, *arguments: types.Type) -> Callable[..., object]:
        chosen = table.fused(corpus.instance_class, name)
        return lambda corpus, *arguments: chosen(corpus, *arguments)

    options = {"_nrt": name == "workspace", "forceinline": True, "no_cfunc_wrapper": True}
    overload(function, jit_options=options, strict=False)(compiled)
    return function


workspace = _dispatched("workspace")
constrain = _dispatched("constrain")
annotate = _dispatched("annotate")
infer = _dispatched("infer")
decode = _dispatched("decode")
