"""Base classes that serve the trainers of both `pytorch_lightning` and `lightning.pytorch`.

The two packages hold the same code under two names. A trainer requires its own package's module, and tells which hooks
are overridden by comparing them with that package's. So a class here inherits from both, and takes each inherited
method from the package of the trainer that it is attached to.
"""

import inspect
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

import pytorch_lightning

_OTHER = import_module("lightning.pytorch") if find_spec("lightning") else pytorch_lightning


class _OfTrainersPackage:
    def __init__(self, kind: str, name: str) -> None:
        self.kind = kind
        self.name = name

    def __get__(self, instance: object, owner: type) -> object:
        attributes = {} if instance is None else vars(instance)
        trainer = attributes.get("_trainer") or attributes.get("trainer")
        package = _OTHER if isinstance(trainer, _OTHER.Trainer) else pytorch_lightning
        return getattr(getattr(package, self.kind), self.name).__get__(instance, owner)


def _for_both(kind: str) -> type:
    bases = getattr(pytorch_lightning, kind), getattr(_OTHER, kind)
    methods = {
        name: _OfTrainersPackage(kind, name)
        for name in dir(bases[0])
        if not name.startswith("__")
        and all(inspect.isfunction(inspect.getattr_static(base, name, None)) for base in bases)
        and getattr(bases[0], name) is not getattr(bases[1], name)
    }
    return type(kind, bases, methods | {"__module__": __name__})


if TYPE_CHECKING or _OTHER is pytorch_lightning:
    from pytorch_lightning import LightningDataModule, LightningModule
else:
    LightningModule = _for_both("LightningModule")
    LightningDataModule = _for_both("LightningDataModule")

PACKAGES = pytorch_lightning, _OTHER

__all__ = ["PACKAGES", "LightningDataModule", "LightningModule"]
