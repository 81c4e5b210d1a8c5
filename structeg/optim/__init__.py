"""The exponentiated gradient trainer."""

from structeg.optim.certificate import Report
from structeg.optim.eg import EG
from structeg.optim.simplex import solve_simplex_qp

__all__ = ["EG", "Report", "solve_simplex_qp"]
