"""What training proves. It needs no torch, so that a saved model can give it too."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

FIGURES = "primal", "dual", "gap", "passes", "converged"


@dataclass(frozen=True)
class Report:
    """The certificate after a pass: `dual` ≤ the optimum ≤ `primal`, and `gap` = (primal − dual) / primal.

    `seconds` covers all passes and certificates, but not reading data, indexing features or compiling. A saved model
    does not keep it, and comparisons leave it out. `method` is what ran: the solver's name, or "L-BFGS" where EG has
    turned to whole-batch steps. It is empty in a report that was saved without one.
    """

    primal: float
    dual: float
    gap: float
    passes: int
    converged: bool
    seconds: float = field(compare=False)
    method: str = ""


def saved_report(saved: Mapping[str, Any]) -> Report:
    """From a dict that may hold other things too."""
    figures = {name: saved[name] for name in FIGURES}
    return Report(**figures, seconds=saved.get("seconds", math.nan), method=saved.get("method", ""))
