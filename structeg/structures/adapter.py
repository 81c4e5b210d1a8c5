"""Takes torch-struct's distributions over."""

from typing import Any

from structeg.errors import InputError
from structeg.structures.arcs.structure import DependencyTree
from structeg.structures.base import Structure
from structeg.structures.segments.structure import SemiMarkov


def from_torch_struct(distribution: Any) -> Structure:
    """A `torch_struct.SemiMarkovCRF` as a `SemiMarkov`, or a `DependencyCRF` as a `DependencyTree`.

    The potentials, lengths and root setting carry over, and so do gradients. Inference is structeg's, because
    torch-struct's gives NaN for −inf, fails under `inference_mode` and miscounts semi-Markov rows of unequal length.
    """
    kinds = {kind.__name__ for kind in type(distribution).__mro__ if kind.__module__.startswith("torch_struct")}
    if "SemiMarkovCRF" in kinds:
        return SemiMarkov(distribution.log_potentials, distribution.lengths)
    if "DependencyCRF" in kinds:
        return DependencyTree(distribution.log_potentials, distribution.lengths, distribution.struct.multiroot)
    raise InputError(
        f"distribution must be torch-struct's SemiMarkovCRF or DependencyCRF, got {type(distribution).__name__}"
    )
