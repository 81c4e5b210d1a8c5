"""What the estimators share."""

import warnings
from numbers import Integral
from typing import Any

from sklearn.exceptions import ConvergenceWarning

from structeg.errors import InputError
from structeg.models.task import Task
from structeg.optim.certificate import Report
from structeg.optim.eg import EG


def solve(task: Task, solver: EG, most_passes: Any) -> Report:
    if not isinstance(most_passes, Integral) or int(most_passes) < 1:
        raise InputError(f"the limit on passes must be a whole number of at least 1, got {most_passes!r}")
    report = task.solve(solver, int(most_passes))
    if not report.converged:
        warnings.warn(
            f"out of passes after {report.passes}, at a gap of {report.gap:.3g}", ConvergenceWarning, stacklevel=3
        )
    return report
