"""EG's step on the general route, for a whole batch at once."""

import numpy as np
import torch
from torch import Tensor

from structeg.errors import InputError
from structeg.optim.routes.batch import Batch, Closure, dots
from structeg.optim.step import rules
from structeg.optim.step.move import Move


def update(batch: Batch, closure: Closure, aim: float) -> None:
    """One joint step, shortened until the dual does not fall. `rules.py` explains lin and q."""
    problem = batch.problem
    temperature = problem.temperature
    first_visits = ~problem.duals.visited[batch.ids]
    step_sizes = np.where(first_visits, 1 / temperature, problem.duals.step_sizes[batch.ids])
    bonus = 0.0
    old = batch.stored()
    sample_weights = batch.column(batch.sample_weights)
    needs_shares = batch.rows.sum() > 1 and not first_visits.all()
    # On an accelerator, the shares of q come with each trial: a wasted scoring costs less than a second wait.
    looks_ahead = needs_shares and not batch.mask.is_cpu
    for _ in range(rules.MOST_TRIALS):
        trial = rules.proposed(old.theta, batch.augmented, batch.column(step_sizes), temperature)
        if bonus and first_visits.any():
            trial = rules.favouring_gold(trial, batch.gold.clamp(max=1), batch.column(first_visits * bonus))
        marginals, entropy = batch.distribution(trial)
        change = marginals - old.marginals
        lin = dots(change, batch.augmented) + temperature * (entropy - old.entropy)
        move = Move(problem.weights, batch.transposed(change * sample_weights), problem.weight_step)
        columns = [lin, batch.mask.sum(1), move.q.expand(len(lin))]
        if looks_ahead:
            move.preview()
            columns.append(_shares_of_q(batch, closure, change))
        gains, sizes, (q, *_), *shares = torch.stack(columns).numpy(force=True)  # in one transfer
        if not np.isfinite(q):
            raise InputError("the gradient of the scores holds NaN or inf; check the inputs, padding included")
        if rules.acceptable(gains @ batch.sample_weights, q):
            break
        if looks_ahead:
            problem.weights.set_parameters_to_iterate()
            batch.score_again(closure)
        step_sizes = np.where(first_visits, step_sizes, step_sizes * rules.RETREAT)
        bonus = rules.stronger(bonus)
    else:
        batch.reserve(sizes)  # It names an example that has changed.
        return
    batch.store(trial, sizes)
    move.commit()
    if looks_ahead:
        (q_shares,) = shares
    elif needs_shares:
        q_shares = _shares_of_q(batch, closure, change).numpy()
    else:
        q_shares = q / np.maximum(batch.sample_weights, 1e-300)
    for row in np.flatnonzero(batch.rows):
        step_size = step_sizes[row]
        if not first_visits[row]:
            step_size = rules.adapted(step_size, gains[row], q_shares[row], aim, temperature)
        problem.duals.step_sizes[batch.ids[row]] = step_size


@torch.no_grad()
def _shares_of_q(batch: Batch, closure: Closure, change: Tensor) -> Tensor:
    """An example's share is how much the move, which the parameters must hold, lowers the scores that it raised."""
    return dots(change, batch.scores - batch.rescored(closure()))
