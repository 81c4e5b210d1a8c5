"""EG in your own Lightning code."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from structeg.lightning.data import TaggingDataModule, WordEncoder
    from structeg.lightning.module import EGModule

__all__ = ["EGModule", "TaggingDataModule", "WordEncoder"]
_HOMES = {"EGModule": "module", "TaggingDataModule": "data", "WordEncoder": "data"}


def __getattr__(name: str) -> object:
    """Load a name on first use. They import both of Lightning's packages, and the command line needs one."""
    if name not in _HOMES:
        raise AttributeError(f"module 'structeg.lightning' has no attribute {name!r}")
    return resolve_name(f"structeg.lightning.{_HOMES[name]}:{name}")
