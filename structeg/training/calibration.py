"""Calibrates a run's model on labels that its weights have not seen.

Those are the known labels of the dev data. Without dev data, a small model is trained on a part of the examples, and
is calibrated on some of the others. That serves the whole model too, since the objective fixes the size of the scores,
however many examples there are.
"""

import copy
import logging
from typing import cast

import numpy as np
import torch
from torch import Tensor

from structeg.linear.matrix import with_rows_of
from structeg.models.base import Model
from structeg.models.training_set import MatrixSet, Trial
from structeg.optim.eg_solver import EGSolver
from structeg.optim.fused.route import FusedRoute
from structeg.optim.problem.problem import Targets, define_problem
from structeg.optim.ranks import Subset
from structeg.optim.route import Route
from structeg.optim.solver import Solver
from structeg.training.route import adapt_to_features
from structeg.training.run import Run

TRIAL_TOL = 0.05  # At a wider gap, the scores on noisy labels are still too large to stand for the optimum's.
_TRIAL_PASSES = 15  # A small model may take more only if the whole one did.
_MANY_LABELS = 100  # from which calibration takes long enough to be announced


def calibrate(run: Run) -> bool:
    """Calibrate the model after `Run.finish`, and tell whether it was. A model from counts keeps its counts' odds."""
    model = run.model
    if run.options.solver == "counts" or not model.training:
        return False
    if len(model.labels) > _MANY_LABELS:
        logging.getLogger("structeg").info("calibrating the confidences")
    assert isinstance(run.training_set, MatrixSet)
    if run.dev:
        losses = [model.log_loss(run.dev)]
    else:
        ids = np.random.default_rng(run.run_options.seed).permutation(run.ranks.share_of(len(run.training_set)))
        trials = run.training_set.trials(ids, run.unseen)
        losses = [_small_model(run, trial).log_loss(trial.held_out) for trial in trials]
    model.calibrate(losses, run.options.objective)
    model.training["calibrated"] = True
    return True


def _small_model(run: Run, trial: Trial) -> Model:
    """Return a copy of the model with the trial's weights."""
    assert run.model.training is not None
    weights = trial_weights(run, trial, run.model.training.get("C", run.C))
    if trial.has_all_features and weights.any():  # That allows for its fewer examples and its early stop.
        weights *= float(cast(MatrixSet, run.training_set).parameter.detach().norm() / weights.norm())
    try:
        trial.training_set.update_model(weights)
        return copy.copy(trial.training_set.model)
    finally:
        trial.training_set.update_model()


def trial_weights(run: Run, trial: Trial, C: float) -> Tensor:
    """Solve the run's problem roughly on the trial's examples."""
    training_set = trial.training_set
    ids = trial.trained
    rows, columns = training_set.parameter.shape
    whole = training_set.fused_route()
    matrix, used = with_rows_of(whole.matrix, ids, rows)  # Otherwise the idle weights would take most of the time.
    route = FusedRoute(matrix, whole.corpus, whole.general)
    weights = torch.zeros(used.sum(), columns, dtype=torch.float64, device="cpu")
    problem = define_problem([("the weights", weights)], len(training_set), C, run.options.objective, run.options.l1)
    evidence = {i: training_set.evidence[i] for i in ids.tolist() if i in training_set.evidence}
    if evidence and not training_set.evidence_needs_general_route:
        problem.targets = Targets.of(evidence, whole.sizes)
    adapt_to_features(problem, training_set, is_fused=True, tol=run.options.tolerance)
    if problem.weights.scales is not None:
        problem.weights.set_scales(problem.weights.scales.view(rows, columns)[used].flatten())
    problem.ranks = Subset(ids)
    solver = EGSolver(problem, TRIAL_TOL, run.run_options.seed)
    if training_set.sample_weights is not None:
        solver.set_sample_weights(np.arange(len(training_set)), training_set.sample_weights)
    most_passes = _TRIAL_PASSES if trial.has_all_features else max(_TRIAL_PASSES, run.epoch)
    if len(ids):
        solve_roughly(solver, route, len(training_set), most_passes)
    all_weights = torch.zeros(rows, columns, dtype=torch.float64, device="cpu")
    all_weights[used] = weights
    return all_weights


def solve_roughly(solver: Solver, route: Route, batch_size: int, most_passes: int) -> None:
    """Take passes until a small model's solver has converged or has had `most_passes`."""
    while not solver.converged and solver.passes < most_passes:
        for ids in solver.plan(batch_size):
            solver.update(route, ids)
        solver.end_pass(route)
