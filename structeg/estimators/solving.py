"""What the estimators share."""

import warnings
from typing import Any

from sklearn.exceptions import ConvergenceWarning

from structeg.errors import as_whole
from structeg.models.task import Task
from structeg.optim.certificate import Report
from structeg.optim.eg import EG


def solve(task: Task, solver: EG, most_passes: Any) -> Report:
    report = task.solve(solver, as_whole("the limit on passes", most_passes))
    if not report.converged:
        warnings.warn(
            f"out of passes after {report.passes}, at a gap of {report.gap:.3g}", ConvergenceWarning, stacklevel=3
        )
    return report
