"""Structured prediction on PyTorch. Names load on first use, so importing the package imports no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from structeg import estimators, nn, optim, semirings
    from structeg.errors import InputError
    from structeg.models.loading import load
    from structeg.structures.adapter import from_torch_struct
    from structeg.structures.base import Structure
    from structeg.structures.chain import LinearChain
    from structeg.structures.dependency import DependencyTree
    from structeg.structures.field import MarkovField
    from structeg.structures.grammar import WCFG
    from structeg.structures.multiclass import Multiclass
    from structeg.structures.segments import SemiMarkov
    from structeg.structures.tree import SpanTree

__version__ = "0.1.0"
__all__ = [
    "WCFG",
    "DependencyTree",
    "InputError",
    "LinearChain",
    "MarkovField",
    "Multiclass",
    "SemiMarkov",
    "SpanTree",
    "Structure",
    "estimators",
    "from_torch_struct",
    "load",
    "nn",
    "optim",
    "semirings",
]

_HOMES = {
    "DependencyTree": "structures.dependency",
    "InputError": "errors",
    "LinearChain": "structures.chain",
    "MarkovField": "structures.field",
    "Multiclass": "structures.multiclass",
    "SemiMarkov": "structures.segments",
    "SpanTree": "structures.tree",
    "Structure": "structures.base",
    "WCFG": "structures.grammar",
    "from_torch_struct": "structures.adapter",
    "load": "models.loading",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'structeg' has no attribute {name!r}")
    if name not in _HOMES:
        return import_module(f"structeg.{name}")
    globals()[name] = getattr(import_module(f"structeg.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
