"""Takes EG's joint step for a batch on the general route, and estimates the gold of incomplete examples.

A step is tried once. Whether it is accepted stays a tensor, and a rejected step is dropped by arithmetic. So the host
never waits for the device.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from structeg.optim import rules
from structeg.optim.batch import Batch, Closure, Gradients, Piece, StoredDuals, dots, flat_gradient, pieces_of
from structeg.optim.moments import may_need_strengths, of_batches, strengths_for
from structeg.optim.problem.weights import Weights, shrunk
from structeg.optim.route import JointSteps


class Move:
    """How the weights answer a change of `-scale * gradients` to w(α).

    `q` is twice the amount by which the dual's quadratic term outgrows its tangent, over the scale.
    """

    def __init__(self, weights: Weights, gradients: Gradients, scale: float) -> None:
        self.weights = weights
        self.pieces: list[Piece] = []
        self.is_flat = weights.curvature is not None or not weights.point.is_cpu  # One piece takes fewer launches.
        self.points = self._split(weights.point)
        shares = []
        for piece in [Piece(0, ..., flat_gradient(weights, gradients))] if self.is_flat else pieces_of(gradients):
            if weights.curvature is None:
                change = piece.values * (-scale / self._stiffness(piece))
            else:
                change = weights.curvature.solve(piece.values) * -scale
            self.pieces.append(piece._replace(values=change))
            if weights.l1:
                shares.append((self._excess_growth(piece, change) * self._stiffness(piece)).sum() / scale)
            else:
                shares.append(-(change.flatten() @ piece.values.flatten()))
        self.q = sum(shares[1:], shares[0]) if shares else weights.point.new_zeros(())

    def add_to(self, vector: Tensor, share: float = 1.0) -> None:
        targets = self._split(vector)
        for number, place, change in self.pieces:
            if place is ...:
                targets[number].add_(change, alpha=share)
            else:
                targets[number][place] += change if share == 1 else change * share

    def preview(self) -> None:
        """Move the parameters alone."""
        for piece in self.pieces:
            self._set_parameter(piece, self._point(piece) + piece.values)
        self.weights.parameters_are_iterate = False

    def keep_if(self, accepted: Tensor) -> None:
        """Turn the move into no change unless it is `accepted`, even if it holds NaN."""
        self.pieces = [piece._replace(values=piece.values.where(accepted, 0.0)) for piece in self.pieces]

    def commit(self, share: float = 1.0) -> None:
        """Add this share of the move to the weights. The parameters must be the iterate, or the move's preview."""
        self.add_to(self.weights.point, share)
        for piece in self.pieces:
            self._set_parameter(piece, self._point(piece))
        self.weights.parameters_are_iterate = True

    @torch.no_grad()
    def _set_parameter(self, piece: Piece, point: Tensor) -> None:
        if self.is_flat:
            self.weights.set_parameters(self._shrunk(piece, point))
        else:
            parameter = self.weights.parameters[piece.parameter]
            parameter[piece.place] = self._shrunk(piece, point).to(parameter.dtype)

    def _split(self, vector: Tensor) -> list[Tensor]:
        return [vector] if self.is_flat else self.weights.split(vector)

    def _excess_growth(self, piece: Piece, change: Tensor) -> Tensor:
        old = self._shrunk(piece, self._point(piece))
        new = self._shrunk(piece, self._point(piece) + change)
        return (new - old) * (new + old) - 2 * old * change

    def _point(self, piece: Piece) -> Tensor:
        return self.points[piece.parameter][piece.place]

    def _stiffness(self, piece: Piece) -> Tensor | float:
        stiffness = self.weights.stiffness
        return 1.0 if stiffness is None else self._split(stiffness)[piece.parameter][piece.place]

    def _shrunk(self, piece: Piece, values: Tensor) -> Tensor:
        return shrunk(values, self.weights.threshold / self._stiffness(piece)) if self.weights.l1 else values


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
    """Return the step at these step sizes, with what it gains and how it moves the weights."""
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


def update(joint: JointSteps, batch: Batch, closure: Closure) -> None:
    """Try one step for all of the batch's examples, keep it if the dual does not fall, and adapt their step sizes."""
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
        bonuses = (is_first * joint.bonus)[:, None]

    theta, change, gains, lin, move = propose(batch, batch.stored(), step_sizes[:, None], bonuses)
    joint.is_sound = joint.is_sound & (move.q.isfinite() | ~lin.isfinite())
    if batch.mask.is_cpu:
        joint.check()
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
    adapted = (step_sizes * _factors(gains, shares, problem.aim, accepted)).clamp(max=1 / problem.temperature)
    if is_first is not None:
        adapted = step_sizes.where(is_first, adapted)
        visited[ids[rows]] = (accepted | ~is_first)[rows]
        first_weights = batch.column(batch.sample_weights)[:, 0] * is_first
        _adapt_bonus(joint, gains @ first_weights, shares @ first_weights if has_revisits else move.q)
    all_step_sizes[ids[rows]] = adapted[rows]
    duals.note_steps(batch.ids[batch.rows])
    joint.largest = max(joint.largest, len(rows))


def _adapt_bonus(joint: JointSteps, lin: Tensor, q: Tensor) -> None:
    """Adapt the first visits' bonus to their shares of the step, which are 0 if it had none."""
    factor = torch.where(q > lin, 1 / EASING, EASING).masked_fill(lin == 0, 1.0)
    joint.bonus = torch.where(rules.acceptable(lin, q), joint.bonus * factor, rules.stronger(joint.bonus))


def _factors(gains: Tensor, shares: Tensor, aim: float, accepted: Tensor) -> Tensor:
    """Return the factors on the examples' step sizes, as in `rules.adapted`. After a rejection all shrink."""
    is_free = (gains <= rules.ROUNDING) | (shares <= 0)
    factors = (CAUTION * aim * gains / shares).masked_fill(is_free, math.inf).nan_to_num(0.0).clamp(*FACTORS)
    return factors.where(accepted, factors.clamp(max=1.0) * DROPPED)


_SHARED = 0.9  # Features are dense if the first batch moves this share of the weights.
_SHARE_OF_NEED = 0.3  # At w = 0 all examples err alike, so later steps need less than the first.
_FIRST_PASS = 5.0  # For the same reason, strengths are this many times as stiff as in the second pass.


def begin(joint: JointSteps, batch: Batch, seed: int) -> None:
    """Set the proximal term and the bonus from the very first batch. From 0, κ would take several passes to rise."""
    _set_first_term(batch, seed)
    joint.bonus.fill_(_first_bonus(batch))


def _set_first_term(batch: Batch, seed: int) -> None:
    """Set κ, or strengths for frequent features, from how far a first step would overshoot."""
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
        counts = of_batches(problem, [batch], False, seed).counts * len(problem.duals) / len(batch.ids)
        if (found := strengths_for(problem, counts, parts)) is not None:
            weights.strengths = found.by_weight
            weights.reset(torch.zeros_like(weights.point), _FIRST_PASS * found.kappa)
            return
    if moved >= _SHARED * len(weights.point):
        weights.kappa = max(_SHARE_OF_NEED * float(overshoot) - 1, 0.0)


def _first_bonus(batch: Batch) -> float:
    """Find the least bonus on the gold parts at which the batch's first visit is accepted."""
    old = batch.stored()
    bonus = 0.0
    for _ in range(rules.MOST_TRIALS):
        trial = propose(batch, old, 1 / batch.problem.temperature, bonus)
        if rules.acceptable(trial.lin, trial.move.q) or not trial.move.q.isfinite():
            break
        bonus = rules.stronger(bonus)
    return bonus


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
    """Give the pending rows a new gold, and move the weights to those that the duals then imply."""
    usage = complete(batch) * batch.column(-batch.sample_weights)
    Move(batch.problem.weights, batch.transposed(usage), batch.problem.weight_step).commit()


def slacks(batch: Batch) -> Tensor:
    """Return each row's smax(s + e) − ⟨gold, s⟩, which is 0 where the gold is whole or fixed."""
    targets = batch.problem.targets
    evidence = _evidence(batch)
    given = batch.under(batch.scores + evidence)
    total = given.log_partition() if batch.problem.objective.temperature else given.max_score()
    counts = batch.rows & (targets.offsets[batch.ids] >= 0) & ~targets.is_fixed[batch.ids]
    return (total - evidence.clamp(min=0).sum(1) - dots(batch.gold, batch.scores)) * batch.column(counts)[:, 0]


def _evidence(batch: Batch) -> Tensor:
    targets = batch.problem.targets
    return targets.laid_over(torch.zeros_like(batch.scores), targets.evidence, batch.ids, batch.mask)
