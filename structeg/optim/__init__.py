"""The exponentiated gradient trainer."""

from structeg.optim.certificate import Report
from structeg.optim.eg import EG

__all__ = ["EG", "Report"]
