"""The exponentiated gradient trainer."""

from structeg.optim.eg import EG
from structeg.optim.simplex import solve_simplex_qp
from structeg.report import Report

__all__ = ["EG", "Report", "solve_simplex_qp"]
