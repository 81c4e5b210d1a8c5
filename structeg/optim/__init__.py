"""The exponentiated gradient trainer."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from structeg.optim.eg import EG
from structeg.report import Report

if TYPE_CHECKING:
    from structeg.solvers.simplex import solve_simplex_qp

__all__ = ["EG", "Report", "solve_simplex_qp"]


def __getattr__(name: str) -> object:
    """Load `solve_simplex_qp` on first use. It lives among the other solvers, which build on this package."""
    if name != "solve_simplex_qp":
        raise AttributeError(f"module 'structeg.optim' has no attribute {name!r}")
    return resolve_name("structeg.solvers.simplex:solve_simplex_qp")
