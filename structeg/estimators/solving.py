"""What the estimators share."""

import warnings
from numbers import Integral

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from structeg.arrays import Array
from structeg.errors import InputError, as_whole, check_positive
from structeg.models.options import ModelOptions
from structeg.models.tagger.model import Tagger
from structeg.models.training_set import MatrixSet
from structeg.report import Report
from structeg.training.calibration import calibrate
from structeg.training.dual import dual_run
from structeg.training.options import RunOptions

RandomState = int | np.random.RandomState | None


def solve(
    training_set: MatrixSet,
    options: ModelOptions,
    random_state: RandomState,
    max_passes: int,
    sample_weight: Array | None = None,
) -> Report:
    """Train by EG, and leave the weights in the training set's model."""
    check_positive("C", options.C)
    run = dual_run(training_set, options, RunOptions(seed=_seed(random_state)))
    if sample_weight is not None:
        run.solver.set_sample_weights(np.arange(len(training_set)), sample_weight)
    run.train(as_whole("the limit on passes", max_passes))
    report = run.finish()
    assert report is not None
    if isinstance(run.model, Tagger) and options.objective != "log":  # A CRF has CRFsuite's probabilities.
        calibrate(run)
    if not report.converged:
        message = f"out of passes after {report.passes}, at a gap of {report.gap:.3g}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return report


def _seed(random_state: RandomState) -> int:
    if isinstance(random_state, Integral):
        return as_whole("random_state", random_state, 0)
    if not isinstance(random_state, np.random.RandomState | None) and random_state is not np.random:
        raise InputError(f"random_state must be None, a whole number or a RandomState, got {random_state!r:.60}")
    return int(check_random_state(random_state).randint(2**31 - 1))
