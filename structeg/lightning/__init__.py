"""Your own network under Lightning: modules that train it, and data modules that feed it."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from structeg.lightning.data import ParsingDataModule, TaggingDataModule
    from structeg.lightning.encoder import WordEncoder
    from structeg.lightning.gradient import GradientModule
    from structeg.lightning.module import EGModule

__all__ = ["EGModule", "GradientModule", "ParsingDataModule", "TaggingDataModule", "WordEncoder"]
_HOMES = {
    "EGModule": "module",
    "GradientModule": "gradient",
    "ParsingDataModule": "data",
    "TaggingDataModule": "data",
    "WordEncoder": "encoder",
}


def __getattr__(name: str) -> object:
    """Load a name on first use. They import both of Lightning's packages, and the command line needs one."""
    if name not in _HOMES:
        raise AttributeError(f"module 'structeg.lightning' has no attribute {name!r}")
    return resolve_name(f"structeg.lightning.{_HOMES[name]}:{name}")
