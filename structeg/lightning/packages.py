"""One `LightningModule` for the trainers of both `pytorch_lightning` and `lightning.pytorch`.

The two packages hold the same code under two names. A trainer requires its own package's module, and tells which hooks
are overridden by comparing them with that package's. So the class here inherits from both, and takes each inherited
method from the package of the trainer that it is attached to.
"""

import inspect
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

import pytorch_lightning
from torch import nn

_OTHER = import_module("lightning.pytorch") if find_spec("lightning") else pytorch_lightning


class _OfTrainersPackage:
    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: nn.Module | None, owner: type) -> object:
        trainer = None if module is None else vars(module).get("_trainer")
        package = _OTHER if isinstance(trainer, _OTHER.Trainer) else pytorch_lightning
        return getattr(package.LightningModule, self.name).__get__(module, owner)


def _for_both() -> type:
    bases = pytorch_lightning.LightningModule, _OTHER.LightningModule
    methods = {
        name: _OfTrainersPackage(name)
        for name in dir(bases[0])
        if not name.startswith("__")
        and all(inspect.isfunction(inspect.getattr_static(base, name, None)) for base in bases)
        and getattr(bases[0], name) is not getattr(bases[1], name)
    }
    return type("LightningModule", bases, methods | {"__module__": __name__})


if TYPE_CHECKING or _OTHER is pytorch_lightning:
    from pytorch_lightning import LightningModule
else:
    LightningModule = _for_both()

PACKAGES = pytorch_lightning, _OTHER

__all__ = ["PACKAGES", "LightningModule"]
