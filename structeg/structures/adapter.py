"""Takes torch-struct's distributions over."""

from collections.abc import Callable
from typing import Any

from structeg.errors import InputError
from structeg.structures.alignment.structure import Alignment
from structeg.structures.arcs.structure import DependencyTree
from structeg.structures.chain.structure import LinearChain
from structeg.structures.contract.base import Structure
from structeg.structures.grammar.structure import WCFG
from structeg.structures.segments.structure import SemiMarkov
from structeg.structures.spanning.structure import SpanningTree
from structeg.structures.spans.structure import SpanTree

Distribution = Any  # one of torch-struct's, which need not be installed


def from_torch_struct(distribution: Distribution) -> Structure:
    """Return one of torch-struct's distributions as the structure of the same kind.

    The potentials, lengths and root setting carry over, and so do gradients. Inference is structeg's, because
    torch-struct's gives NaN for −inf, fails under `inference_mode` and miscounts semi-Markov rows of unequal length.
    """
    for kind in type(distribution).__mro__:
        if kind.__module__.startswith("torch_struct") and kind.__name__ in _ADAPTERS:
            return _ADAPTERS[kind.__name__](distribution)
    raise InputError(
        f"distribution must be one of torch-struct's {', '.join(_ADAPTERS)}, got {type(distribution).__name__}"
    )


def _chain(given: Distribution) -> LinearChain:
    edges = given.log_potentials  # [B, N − 1, to, from]
    batch, steps, count, _ = edges.shape
    return LinearChain(edges.new_zeros(batch, steps + 1, count), edges.mT, lengths=given.lengths)


def _grammar(given: Distribution) -> WCFG:
    terminals, rules, roots = given.log_potentials
    return WCFG(terminals, rules, roots, given.lengths)


def _alignment(given: Distribution) -> Alignment:
    if given.local or given.max_gap is not None:
        raise InputError("an Alignment is global and has no max_gap; to keep it in a band, use its `condition`")
    return Alignment(given.log_potentials, given.lengths)


_ADAPTERS: dict[str, Callable[[Distribution], Structure]] = {
    "LinearChainCRF": _chain,
    "HMM": _chain,
    "SemiMarkovCRF": lambda given: SemiMarkov(given.log_potentials, given.lengths),
    "DependencyCRF": lambda given: DependencyTree(given.log_potentials, given.lengths, given.struct.multiroot),
    "NonProjectiveDependencyCRF": lambda given: SpanningTree(given.log_potentials, given.lengths, given.multiroot),
    "TreeCRF": lambda given: SpanTree(given.log_potentials, given.lengths),
    "SentCFG": _grammar,
    "AlignmentCRF": _alignment,
}
