"""EG in your own Lightning code."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from structeg.lightning.module import EGModule

__all__ = ["EGModule"]


def __getattr__(name: str) -> object:
    """It loads on first use, since it imports both of Lightning's packages, and the command line needs only one."""
    if name != "EGModule":
        raise AttributeError(f"module 'structeg.lightning' has no attribute {name!r}")
    from structeg.lightning.module import EGModule

    return EGModule
