"""EG's joint step for a batch on the general route.

It is tried once. Whether it is accepted stays a tensor, and a rejected step is dropped by arithmetic. So the host never
waits for the device.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from structeg.errors import InputError
from structeg.io.state import Json
from structeg.optim.routes.batch import Batch, Closure, StoredDuals, dots
from structeg.optim.step import rules
from structeg.optim.step.move import Move

# A dropped step costs its examples a visit, so ρ adapts more cautiously than where a step is tried again.
CAUTION = 0.7  # on the aim
FACTORS = 0.3, 1.3  # the least and the most by which ρ changes
DROPPED = 0.5  # a further factor after a rejection
EASING = 0.9  # What the first visits' bonus is multiplied by, after a step with room to spare.


class Trial(NamedTuple):
    theta: Tensor
    change: Tensor  # Δμ
    gains: Tensor  # each example's lin
    lin: Tensor
    move: Move


def propose(batch: Batch, old: StoredDuals, step_sizes: Tensor | float, bonuses: Tensor | float | None) -> Trial:
    problem = batch.problem
    theta = rules.proposed(old.theta, batch.augmented, step_sizes, problem.temperature)
    if bonuses is not None:
        theta = rules.favouring_gold(theta, batch.gold.clamp(max=1), bonuses)
    marginals, entropy = batch.distribution(theta)
    change = marginals - old.marginals
    gains = dots(change, batch.augmented) + problem.temperature * (entropy - old.entropy)
    sample_weights = batch.column(batch.sample_weights)
    move = Move(problem.weights, batch.transposed(change * sample_weights), problem.weight_step)
    return Trial(theta, change, gains, gains @ sample_weights[:, 0], move)


class JointSteps:
    def __init__(self, device: torch.device) -> None:
        self.bonus = torch.zeros((), dtype=torch.float64, device=device)  # for the gold parts at a first visit
        self.largest = 1  # the most examples that a step has had
        self.is_sound = torch.ones((), dtype=torch.bool, device=device)

    def update(self, batch: Batch, closure: Closure, aim: float) -> None:
        problem = batch.problem
        duals = problem.duals
        device = batch.mask.device
        rows = torch.from_numpy(batch.rows.nonzero()[0]).to(device, non_blocking=True)
        ids = batch.column(batch.ids)[:, 0]
        all_step_sizes, visited, _, sizes = batch.reserve()
        step_sizes = all_step_sizes[ids]
        bonuses = None
        if (is_first := duals.unvisited(batch.ids, device)) is not None:
            step_sizes.masked_fill_(is_first, 1 / problem.temperature)
            bonuses = (is_first * self.bonus)[:, None]

        theta, change, gains, lin, move = propose(batch, batch.stored(), step_sizes[:, None], bonuses)
        self.is_sound = self.is_sound & (move.q.isfinite() | ~lin.isfinite())
        if batch.mask.is_cpu:
            self.check()
        has_revisits = duals.visited[batch.ids].any()
        if has_revisits and batch.rows.sum() > 1:
            move.preview()
            with torch.no_grad():  # An example's share of q is how much the move lowers the scores that it raised.
                shares = dots(change, batch.scores - batch.rescored(closure()))
        else:
            shares = move.q / batch.column(batch.sample_weights.clip(min=1e-300))[:, 0]

        accepted = batch.write(theta, sizes[ids, None], rules.acceptable(lin, move.q))
        move.keep_if(accepted)
        move.commit()
        adapted = (step_sizes * _factors(gains, shares, aim, accepted)).clamp(max=1 / problem.temperature)
        if is_first is not None:
            adapted = step_sizes.where(is_first, adapted)
            visited[ids[rows]] = (accepted | ~is_first)[rows]
            first_weights = batch.column(batch.sample_weights)[:, 0] * is_first
            self._adapt_bonus(gains @ first_weights, shares @ first_weights if has_revisits else move.q)
        all_step_sizes[ids[rows]] = adapted[rows]
        duals.note_steps(batch.ids[batch.rows])
        self.largest = max(self.largest, len(rows))

    def _adapt_bonus(self, lin: Tensor, q: Tensor) -> None:
        """From the first visits' shares of the step, which are 0 if it had none."""
        factor = torch.where(q > lin, 1 / EASING, EASING).masked_fill(lin == 0, 1.0)
        self.bonus = torch.where(rules.acceptable(lin, q), self.bonus * factor, rules.stronger(self.bonus))

    def check(self) -> None:
        is_sound, self.is_sound = self.is_sound, torch.ones_like(self.is_sound)
        if not is_sound:
            raise InputError("the gradient of the scores holds NaN or inf; check the inputs, padding included")

    def state_dict(self) -> Json:
        return {"bonus": float(self.bonus), "largest": self.largest}

    def load_state_dict(self, state: Json) -> None:
        self.bonus.fill_(state["bonus"])
        self.largest = state["largest"]


def _factors(gains: Tensor, shares: Tensor, aim: float, accepted: Tensor) -> Tensor:
    """For the examples' ρ, as in `rules.adapted`. After a rejection they all shrink."""
    is_free = (gains <= rules.ROUNDING) | (shares <= 0)
    factors = (CAUTION * aim * gains / shares).masked_fill(is_free, math.inf).nan_to_num(0.0).clamp(*FACTORS)
    return factors.where(accepted, factors.clamp(max=1.0) * DROPPED)
