"""Structured prediction on PyTorch. Names load on first use, so importing the package imports no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from structeg.version import __version__ as __version__

if TYPE_CHECKING:
    from structeg import estimators, nn, optim, semirings
    from structeg import hf as hf
    from structeg import lightning as lightning
    from structeg import solvers as solvers
    from structeg.errors import InputError
    from structeg.io.sentences import Entity
    from structeg.models.from_transformers import from_transformers
    from structeg.models.predictor import load
    from structeg.structures.adapter import from_torch_struct
    from structeg.structures.alignment.structure import Alignment
    from structeg.structures.arcs.structure import DependencyTree
    from structeg.structures.chain.structure import LinearChain
    from structeg.structures.common.checks import unchecked
    from structeg.structures.common.deferred import finish_checks
    from structeg.structures.contract.base import Structure
    from structeg.structures.field.structure import MarkovField
    from structeg.structures.grammar.structure import WCFG
    from structeg.structures.multiclass.structure import Multiclass
    from structeg.structures.nested.structure import NestedSpans
    from structeg.structures.segments.structure import SemiMarkov
    from structeg.structures.spanning.structure import SpanningTree
    from structeg.structures.spans.structure import SpanTree
    from structeg.training.fit import fit

__all__ = [
    "WCFG",
    "Alignment",
    "DependencyTree",
    "Entity",
    "InputError",
    "LinearChain",
    "MarkovField",
    "Multiclass",
    "NestedSpans",
    "SemiMarkov",
    "SpanTree",
    "SpanningTree",
    "Structure",
    "estimators",
    "finish_checks",
    "fit",
    "from_torch_struct",
    "from_transformers",
    "load",
    "nn",
    "optim",
    "semirings",
    "unchecked",
]

_ON_REQUEST = ("hf", "lightning", "solvers")  # `import *` leaves these out.
_HOMES = {
    "Alignment": "structures.alignment.structure",
    "DependencyTree": "structures.arcs.structure",
    "Entity": "io.sentences",
    "InputError": "errors",
    "LinearChain": "structures.chain.structure",
    "MarkovField": "structures.field.structure",
    "Multiclass": "structures.multiclass.structure",
    "NestedSpans": "structures.nested.structure",
    "SemiMarkov": "structures.segments.structure",
    "SpanTree": "structures.spans.structure",
    "SpanningTree": "structures.spanning.structure",
    "Structure": "structures.contract.base",
    "WCFG": "structures.grammar.structure",
    "from_torch_struct": "structures.adapter",
    "from_transformers": "models.from_transformers",
    "finish_checks": "structures.common.deferred",
    "fit": "training.fit",
    "load": "models.predictor",
    "unchecked": "structures.common.checks",
}


def __getattr__(name: str) -> Any:
    if name not in (*__all__, *_ON_REQUEST):
        raise AttributeError(f"module 'structeg' has no attribute {name!r}")
    if name not in _HOMES:
        return import_module(f"structeg.{name}")
    globals()[name] = getattr(import_module(f"structeg.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_ON_REQUEST]
