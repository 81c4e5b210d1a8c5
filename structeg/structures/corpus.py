"""A corpus is all the examples of one structure, as a named tuple of arrays that kernels can read.

A kernel that serves every structure calls the five functions here. numba compiles it once for each type of corpus, with
the functions that the structure's own `corpus.py` has registered. An example's potentials are a matrix of *parts*, with
rows padded to whole vectors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from numba import types
from numba.extending import overload

from structeg.arrays import Array
from structeg.kernels.cache import source_digests

Workspace = object  # whatever a structure's inference needs to write in


class Corpus(Protocol):
    @property
    def labels(self) -> Array:
        """The gold structures, or where `decode` writes."""


class CorpusKernels(NamedTuple):
    """In each, `i` is an example's number. `summed` chooses between the log semiring and the max semiring.

    Attributes:
        workspace: (corpus, rows) allocates for any example of up to so many rows of parts.
        constrain: (corpus, i, out) writes −inf for forbidden parts and padding, and 0 for the rest.
        annotate: (corpus, i, gold, cost) writes the gold indicator and the costs into zeroed matrices.
        infer: (corpus, i, parts, workspace, out, summed, wanted) gives the log-partition or the best score, and writes
            its gradient if that is wanted.
        decode: (corpus, i, parts, workspace) gives the best score, and writes its structure to `corpus.labels`.
    """

    workspace: Callable[..., Workspace]
    constrain: Callable[..., None]
    annotate: Callable[..., None]
    infer: Callable[..., float]
    decode: Callable[..., float] | None = None  # A corpus that serves only training has none.


_REGISTERED: dict[type, CorpusKernels] = {}


def register(corpus_type: type, kernels: CorpusKernels) -> None:
    source_digests(corpus_type.__module__)
    _REGISTERED[corpus_type] = kernels


def _dispatched(name: str) -> Callable[..., Any]:
    """The function that calls the kernel of this name for its corpus's type, in Python and in compiled code."""

    def function(corpus: Corpus, *arguments: object) -> object:
        return getattr(_REGISTERED[type(corpus)], name)(corpus, *arguments)

    def compiled(corpus: types.BaseNamedTuple, *arguments: types.Type) -> Callable[..., object]:
        chosen = getattr(_REGISTERED[corpus.instance_class], name)
        return lambda corpus, *arguments: chosen(corpus, *arguments)

    options = {"_nrt": name == "workspace", "forceinline": True, "no_cfunc_wrapper": True}
    overload(function, jit_options=options, strict=False)(compiled)
    return function


workspace = _dispatched("workspace")
constrain = _dispatched("constrain")
annotate = _dispatched("annotate")
infer = _dispatched("infer")
decode = _dispatched("decode")
