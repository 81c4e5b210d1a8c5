"""Sets the scale of a model's probabilities. Only the objective `log` gives its scores one of their own.

The scale must come from examples that the weights have not seen. Without dev data, a small model is trained on a tenth
of the examples, and its scale is measured on some of the others. That scale serves the whole model too, since the
margin fixes the size of the scores, however many examples there are.
"""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.linear.matrix import with_rows_of
from structeg.models.calibration import best_sharpness, best_sharpness_and_offset
from structeg.models.nested.model import NestedTagger
from structeg.models.signal.model import SignalTagger
from structeg.models.tagger.model import Tagger
from structeg.models.training_set import TrainingSet
from structeg.optim.definition import define_problem
from structeg.optim.distributed.ranks import Subset
from structeg.optim.eg_solver import EGSolver
from structeg.optim.problem.problem import Problem
from structeg.optim.routes.fused import FusedRoute
from structeg.structures.contract.conditioning import shifted
from structeg.structures.contract.objectives import objective_named
from structeg.training.runs.base import Run
from structeg.training.runs.dual import adapt_to_features

_SHARE = 0.1
_FEWEST, _MOST = 200, 1500  # examples that train the small model; but never more than half of them all
_HELD_OUT = 400
_SIGNAL_STEPS = 50_000
_TOL = 0.2  # The scale hardly moves after this gap.
_MOST_PASSES = 15
_MANY_LABELS = 100  # from which calibration takes long enough to be announced


def calibrate(run: Run) -> bool:
    """After `Run.finish`. Returns whether the model needed it. The weights stay as they are."""
    model = run.model
    if not (model.is_uncalibrated and model.training):
        return False
    if len(model.labels) > _MANY_LABELS:
        logging.getLogger("structeg").info("calibrating the confidences")
    if isinstance(model, Tagger) and (gold := model.gold_states(run.dev)):
        model.sharpness = model.best_sharpness(run.dev_inputs(), gold)
    elif isinstance(model, SignalTagger):
        model.sharpness = _in_sample(run, model)
    else:
        model.sharpness = _from_training_data(run)
    model.training["calibrated"] = True
    return True


def _in_sample(run: Run, model: SignalTagger) -> float:
    """A signal has far more steps than its model has weights, so those that it trained on serve."""
    training_set = run.training_set
    ids = np.random.default_rng(run.run_options.seed).permutation(len(training_set))
    chains = training_set.scorer.corpus
    ids = ids[: np.searchsorted(np.diff(chains.starts)[ids].cumsum(), _SIGNAL_STEPS) + 1]
    _fill_in(training_set, ids)
    gold = {i: chains.labels[chains.starts[i] : chains.starts[i + 1]] for i in ids.tolist()}
    return model.best_sharpness(training_set.scorer.matrix, gold)


def _from_training_data(run: Run) -> float:
    training_set = run.training_set
    ids = np.random.default_rng(run.run_options.seed).permutation(run.ranks.own(len(training_set)))
    ids = ids[np.argsort([i in training_set.evidence for i in ids.tolist()], kind="stable")]  # whole labels first
    count = min(int(np.clip(_SHARE * len(ids), _FEWEST, _MOST)), len(ids) // 2)
    held_out = np.sort(ids[count : count + _HELD_OUT])
    _fill_in(training_set, ids[: count + _HELD_OUT])
    problem, weights = _small_model(run, np.sort(ids[:count]))
    model = run.model
    if not isinstance(model, Tagger):
        route = training_set.fused_route()
        likelihood = replace(problem, objective=objective_named("log"), ranks=Subset(held_out))
        if not isinstance(model, NestedTagger):
            return best_sharpness(lambda sharpness: route.losses(likelihood, weights * sharpness).sum())
        widths = torch.zeros(model.shape, dtype=torch.float64, device="cpu")
        widths[model.width_rows] = 1.0
        sharpness, model.offset = best_sharpness_and_offset(
            lambda sharpness, offset: route.losses(likelihood, weights * sharpness + widths.flatten() * offset).sum()
        )
        return sharpness
    chains = training_set.scorer.corpus
    gold = {i: chains.labels[chains.starts[i] : chains.starts[i + 1]] for i in held_out.tolist()}
    training_set.update_model(weights.view(training_set.parameter.shape))
    try:
        return model.best_sharpness(training_set.scorer.matrix, gold)
    finally:
        training_set.update_model()


@torch.no_grad()
def _fill_in(training_set: TrainingSet, chosen: Array) -> None:
    """Make the best completion of each incomplete example its labels, where the corpus can hold that."""
    if training_set.evidence_needs_general_route:
        return
    scorer = training_set.scorer
    for ids in training_set.by_size(np.intersect1d(chosen, np.array(list(training_set.evidence), int))):
        best = shifted(scorer(ids), [training_set.evidence[i].scores for i in ids.tolist()]).argmax()
        scorer.set_gold(ids, best.numpy(force=True))


def _small_model(run: Run, ids: Array) -> tuple[Problem, Tensor]:
    """The run's own problem on these examples alone, and its weights."""
    training_set = run.training_set
    assert run.model.training is not None
    rows, columns = training_set.parameter.shape
    whole = training_set.fused_route()
    matrix, used = with_rows_of(whole.matrix, ids, rows)  # Otherwise the idle weights would take most of the time.
    route = FusedRoute(matrix, whole.corpus, whole.general)
    weights = torch.zeros(used.sum(), columns, dtype=torch.float64, device="cpu")
    C = run.model.training.get("C", run.C)
    problem = define_problem([("the weights", weights)], len(training_set), C, run.options.objective, run.options.l1)
    adapt_to_features(problem, training_set, fused=True, tol=run.options.tolerance)
    if problem.weights.scales is not None:
        problem.weights.set_scales(problem.weights.scales.view(rows, columns)[used].flatten())
    problem.ranks = Subset(ids)
    solver = EGSolver(problem, _TOL, run.run_options.seed)
    if training_set.sample_weights is not None:
        solver.set_sample_weights(np.arange(len(training_set)), training_set.sample_weights)
    while len(ids) and not solver.converged and solver.passes < _MOST_PASSES:
        for batch in solver.plan(len(training_set)):
            solver.update(route, batch)
        solver.end_pass(route)
    all_weights = np.zeros((rows, columns))
    all_weights[used] = weights.numpy()
    return problem, torch.from_numpy(all_weights.ravel())
