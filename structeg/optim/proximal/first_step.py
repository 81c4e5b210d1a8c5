"""The proximal term and the bonus for the first pass on the general route, from its first batch.

From 0, κ would take several passes to rise.
"""

import torch

from structeg.optim.proximal.strengths import may_need_strengths, strengths_for
from structeg.optim.routes import moments
from structeg.optim.routes.batch import Batch
from structeg.optim.step import rules
from structeg.optim.step.tensors import propose

_SHARED = 0.9  # Features are dense if the first batch moves this share of the weights.
_SHARE_OF_NEED = 0.3  # At w = 0 all examples err alike, so later steps need less than the first.
_FIRST_PASS = 5.0  # For the same reason, strengths are this many times as stiff as in the second pass.


def set_first_term(batch: Batch, seed: int) -> None:
    problem = batch.problem
    weights = problem.weights
    if weights.kappa or batch.rows.sum() == 1 or problem.ranks.size > 1:  # Processes would disagree.
        return
    trial = propose(batch, batch.stored(), 1 / problem.temperature, None)
    moved = sum(int(piece.values.count_nonzero()) for piece in trial.move.pieces)
    overshoot = trial.move.q / trial.lin
    if not overshoot.isfinite():
        return
    parts = float(batch.gold.sum())
    if may_need_strengths(problem, batch.rows.sum(), parts):
        counts = moments.of_batches(problem, [batch], False, seed).counts * len(problem.duals) / len(batch.ids)
        if (found := strengths_for(problem, counts, parts)) is not None:
            weights.strengths = found.by_weight
            weights.reset(torch.zeros_like(weights.point), _FIRST_PASS * found.kappa)
            return
    if moved >= _SHARED * len(weights.point):
        weights.kappa = max(_SHARE_OF_NEED * float(overshoot) - 1, 0.0)


def first_bonus(batch: Batch) -> float:
    """The least at which the batch's first visit is accepted."""
    old = batch.stored()
    bonus = 0.0
    for _ in range(rules.MOST_TRIALS):
        trial = propose(batch, old, 1 / batch.problem.temperature, bonus)
        if rules.acceptable(trial.lin, trial.move.q) or not trial.move.q.isfinite():
            break
        bonus = rules.stronger(bonus)
    return bonus
