"""Estimates the gold of incomplete examples on the general route."""

import math

import torch
from torch import Tensor

from structeg.optim.routes.batch import Batch, dots
from structeg.optim.step.move import Move


def complete(batch: Batch) -> Tensor:
    """Give the pending rows a new gold, and return its change [B,P]. A first visit needs one whole structure."""
    problem = batch.problem
    targets = problem.targets
    problem.duals.collect()
    pending = targets.pending[batch.ids] & batch.rows
    visited = problem.duals.visited[batch.ids]
    evidence = _evidence(batch)
    is_fixed = batch.column(targets.is_fixed[batch.ids])

    def given(potentials: Tensor) -> Tensor:
        return evidence.where(is_fixed, potentials + evidence / problem.temperature)

    gold = batch.gold
    if (pending & visited).any():
        theta = problem.duals.read(batch.ids, batch.mask).masked_fill_(batch.unused | batch.column(~visited), 0.0)
        soft = batch.inferred(given(theta).masked_fill(batch.forbidden, -math.inf))[1]
        gold = soft.where(batch.column(pending & visited), gold)
    if (pending & ~visited).any():
        gold = batch.best(given(batch.scores / problem.temperature)).where(batch.column(pending & ~visited), gold)
    change = (gold - batch.gold) * batch.column(visited)
    targets.gold[targets.places(batch.ids[pending])] = gold[batch.mask & batch.column(pending)].numpy(force=True)
    targets.pending[batch.ids[pending]] = False
    return change


def complete_and_follow(batch: Batch) -> None:
    """`complete`, after which the weights are again those that the duals imply."""
    usage = complete(batch) * batch.column(-batch.sample_weights)
    Move(batch.problem.weights, batch.transposed(usage), batch.problem.weight_step).commit()


def slacks(batch: Batch) -> Tensor:
    """smax(s + e) − ⟨gold, s⟩, [B]; 0 where the gold is whole or fixed."""
    targets = batch.problem.targets
    evidence = _evidence(batch)
    given = batch.under(batch.scores + evidence)
    total = given.log_partition() if batch.problem.objective.temperature else given.max_score()
    counts = batch.rows & (targets.offsets[batch.ids] >= 0) & ~targets.is_fixed[batch.ids]
    return (total - evidence.clamp(min=0).sum(1) - dots(batch.gold, batch.scores)) * batch.column(counts)[:, 0]


def _evidence(batch: Batch) -> Tensor:
    targets = batch.problem.targets
    return targets.laid_over(torch.zeros_like(batch.scores), targets.evidence, batch.ids, batch.mask)
