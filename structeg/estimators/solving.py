"""Holds what the estimators share: how they train, and how eli5 comes to know them."""

import sys
import warnings
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from numbers import Integral
from types import ModuleType
from typing import Any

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


def _explain(tagger: Any, *arguments: object, **options: object) -> Any:
    from eli5.sklearn_crfsuite.explain_weights import explain_weights_sklearn_crfsuite

    return explain_weights_sklearn_crfsuite(tagger, *arguments, **options)


class _AfterEli5(MetaPathFinder):
    def __init__(self, kind: type) -> None:
        self.kind = kind

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "eli5.explain" or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            module.explain_weights.register(self.kind, _explain)

        loader.exec_module = execute_and_register
        return spec


def register_with_eli5(kind: type) -> None:
    """Let eli5 explain this class as it does sklearn-crfsuite's `CRF`.

    eli5 takes seconds to import, so the class is entered only once someone imports it.
    """
    if "eli5.explain" in sys.modules:
        sys.modules["eli5.explain"].explain_weights.register(kind, _explain)
    else:
        sys.meta_path.insert(0, _AfterEli5(kind))
