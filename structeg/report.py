"""What training proves. It needs no torch, so that a saved model can give it too."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

FIGURES = "primal", "dual", "gap", "passes", "converged"
OF_ROUNDS = "rounds", "moved"


@dataclass(frozen=True)
class Report:
    """The certificate after a pass: `dual` ≤ the optimum ≤ `primal`, and `gap` = (primal − dual) / primal.

    `seconds` covers all passes and certificates, but not reading data, indexing features or compiling. A saved model
    does not keep it, and comparisons leave it out. `method` is what ran: the solver's name, or "L-BFGS" where EG has
    turned to whole-batch steps. It is empty in a report that was saved without one.

    Incomplete labels are trained in `rounds`, and the certificate is that of the last round's convex problem. `moved`
    is the share of the true objective by which that round changed it. `converged` then needs both within `tol`.
    """

    primal: float
    dual: float
    gap: float
    passes: int
    converged: bool
    seconds: float = field(compare=False)
    method: str = ""
    rounds: int = 1
    moved: float | None = None

    def as_dict(self) -> dict[str, object]:
        """Return the figures by name. Those about incomplete labels are there only if the run had such labels."""
        return {name: value for name, value in asdict(self).items() if self.moved is not None or name not in OF_ROUNDS}


def saved_report(saved: Mapping[str, Any]) -> Report:
    """Make a report from its saved figures, in a dict that may hold other things too."""
    figures = {name: saved[name] for name in FIGURES} | {name: saved[name] for name in OF_ROUNDS if name in saved}
    return Report(**figures, seconds=saved.get("seconds", math.nan), method=saved.get("method", ""))


def outcome_of(report: Report) -> str:
    outcome = "converged" if report.converged else "not converged"
    return f"{outcome} after {report.passes} passes, at a gap of {report.gap:.3g}"
