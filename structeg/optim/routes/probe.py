"""Tests that a scorer is what EG needs: deterministic, and linear in the weights up to a fixed offset."""

import torch
from torch import Tensor

from structeg.errors import InputError
from structeg.optim.routes.batch import Batch, Closure
from structeg.optim.routes.gradients import add_gradients
from structeg.structures.contract.parts import present


@torch.no_grad()
def check_scorer(batch: Batch, closure: Closure) -> None:
    """Score the batch at a few random weights. The parameters are left changed."""
    for part in present(batch.scored.potentials):
        if part.dtype in (torch.float16, torch.bfloat16):
            raise InputError(f"the scores are {part.dtype}, too coarse for a certificate; compute them in float32")
    weights = batch.problem.weights
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(len(weights.point), generator=generator, device="cpu").to(weights.point) for _ in range(2))
    usage = (
        torch.randn(batch.scores.shape, generator=generator, device="cpu")
        .to(batch.scores)
        .masked_fill_(batch.unused, 0.0)
    )
    pull = torch.zeros_like(weights.point)
    add_gradients(weights, batch.transposed(usage), 1.0, pull)

    def scores(vector: Tensor) -> Tensor:
        weights.set_parameters(vector)
        return batch.rescored(closure())

    def differ(x: Tensor, y: Tensor, tolerance: float) -> bool:
        return not (x - y).norm() <= tolerance * (x.norm() + y.norm())

    def bends(a: Tensor, b: Tensor) -> bool:
        return differ(scores(a) - scores(b), scores(a - b) - scores(0 * a), 2e-3)

    if differ(scores(a), scores(a), 1e-5):
        raise InputError(
            "the scorer is not deterministic: the same weights gave different scores. EG needs fixed features, so "
            "switch off dropout (model.eval())"
        )
    if bends(a, b):
        culprits = []
        for number, name in enumerate(weights.names):
            alone = torch.zeros_like(a)
            weights.split(alone)[number].fill_(1.0)
            if bends(a * alone, b * alone):
                culprits.append(name)
        raise InputError(
            f"the scorer is not linear in {', '.join(culprits) or 'its parameters taken together'}. Give EG only "
            "the parameters of the last linear layer and the structure's own, and freeze the others"
        )
    # The backward pass must be the forward's transpose: ⟨u, Φv⟩ = ⟨Φᵀu, v⟩, here for a v along Φᵀu.
    along = pull * (a.norm() / pull.norm())
    offset = scores(0 * a)
    forward = (usage * (scores(along) - offset)).sum()
    backward = pull @ along
    if pull.norm() > 0 and (forward - backward).abs() > 1e-2 * backward + 1e-5 * offset.norm():
        raise InputError(
            "the scores do not follow the parameters as their gradient says; compute all of them inside the closure"
        )
