"""What a sweep asks of a corpus. Each function is the one of that name in the module that defines the corpus's type.

workspace(corpus, rows)                             room for any example of up to so many rows of parts
constrain(corpus, i, fixed)                         write −inf for forbidden parts and padding, 0 for the rest
annotate(corpus, i, gold, cost)                     write the gold indicator and the costs into zeroed matrices
infer(corpus, i, parts, work, out, summed, wanted)  the log-partition or best score; its gradient, if wanted
decode(corpus, i, parts, work)                      the best score; its structure goes into `corpus.labels`
"""

import sys
from typing import Any

from numba.extending import overload

from structeg.kernels.cpu.arc_examples import Arcs
from structeg.kernels.cpu.chain_examples import Chains
from structeg.kernels.cpu.class_examples import Classes
from structeg.kernels.cpu.forest_examples import Forests
from structeg.kernels.cpu.span_examples import SpanTrees

Corpus = Arcs | Chains | Classes | Forests | SpanTrees


def _dispatched(name: str) -> Any:
    def function(corpus: Corpus, *arguments: Any) -> Any:
        return getattr(sys.modules[type(corpus).__module__], name)(corpus, *arguments)

    def choose(corpus: Any, *arguments: Any) -> Any:
        chosen = getattr(sys.modules[corpus.instance_class.__module__], name)
        return lambda corpus, *arguments: chosen(corpus, *arguments)

    overload(
        function, jit_options={"_nrt": name == "workspace", "forceinline": True, "no_cfunc_wrapper": True}, strict=False
    )(choose)
    return function


workspace, constrain, annotate, infer, decode = map(
    _dispatched, ("workspace", "constrain", "annotate", "infer", "decode")
)
