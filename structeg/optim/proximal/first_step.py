"""The proximal term for the first pass on the general route. From κ = 0, it would take several passes to rise."""

from structeg.optim.routes.batch import Batch, dots
from structeg.optim.step.move import Move

_SHARED = 0.9  # Features are dense if the first batch moves this share of the weights.
_SHARE_OF_NEED = 0.3  # At w = 0 all examples err alike, so later steps need less than the first.


def first_kappa(batch: Batch) -> float:
    """From how far a whole step on the first batch overshoots, if the features are dense. Processes would disagree."""
    problem = batch.problem
    weights = problem.weights
    if weights.kappa or batch.rows.sum() == 1 or problem.ranks.size > 1:
        return weights.kappa
    sample_weights = batch.column(batch.sample_weights)
    marginals, entropy = batch.distribution(batch.augmented / problem.temperature)
    change = marginals - batch.gold
    lin = (dots(change, batch.augmented) + problem.temperature * entropy) @ sample_weights[:, 0]
    move = Move(weights, batch.transposed(change * sample_weights), problem.weight_step)
    moved = sum(int(piece.values.count_nonzero()) for piece in move.pieces)
    overshoot = move.q / lin
    if moved < _SHARED * len(weights.point) or not overshoot.isfinite():
        return 0.0
    return max(_SHARE_OF_NEED * float(overshoot) - 1, 0.0)
