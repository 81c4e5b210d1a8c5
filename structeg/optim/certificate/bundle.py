"""The best mixture of the last passes' duals.

Under a stiff proximal term, w is near the optimum long before w(α) is near w: along a feature of size 1e9, the last
digits of the marginals decide w(α). But it errs in few directions, and to either side, so a mixture of several passes'
duals can cancel what none of them avoids. Entropy is concave, so the mixture's D is at least that of the mixed terms.
"""

import numpy as np
import torch
from torch import Tensor

from structeg.io.state import Json, require
from structeg.optim.problem.curvature import MOST_WEIGHTS
from structeg.optim.problem.weights import Weights


class Bundle:
    """Of many weights it holds only those of a large stiffness, and bounds the others' norm by convexity."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.forget()

    def forget(self) -> None:
        self.implied: list[Tensor] = []  # at `_places`. The first is the best mixture so far.
        self.rest: list[float] = []  # the terms of D besides the norm at those places

    def mix(self, implied: Tensor, linear: float, primal: float, best: Tensor, most_passes: int) -> float:
        """Add a pass's duals, and give the best mixture's D. `best` are weights whose objective is `primal`."""
        weights = self.weights
        places = self._places()
        others = implied.clone()
        others[places] = 0.0
        kept = slice(-most_passes + 1, None)
        self.implied = [*self.implied[:1], *self.implied[1:][kept], implied[places].clone()]
        self.rest = [*self.rest[:1], *self.rest[1:][kept], linear - weights.conjugate(others)]
        stacked = torch.stack(self.implied)
        rest = stacked.new_tensor(self.rest)
        shares = _best_shares(stacked, rest, best[places], weights.decays()[places], weights.l1, primal)
        mixture = stacked.T @ shares
        mixed_rest = float(shares @ rest)
        begin = 1 if len(self.rest) > 1 else 0
        self.implied = [mixture, *self.implied[begin:]]
        self.rest = [mixed_rest, *self.rest[begin:]]
        others.zero_()[places] = mixture
        return mixed_rest - weights.conjugate(others)

    def state_dict(self) -> Json:
        return {"implied": [vector.to("cpu", copy=True) for vector in self.implied], "rest": list(self.rest)}

    def load_state_dict(self, state: Json) -> None:
        point = self.weights.point
        shapes = [vector.shape for vector in state["implied"]]
        require(shapes == [point[self._places()].shape] * len(state["rest"]), "its bundle has the wrong shape")
        self.implied = [vector.to(point, copy=True) for vector in state["implied"]]
        self.rest = list(state["rest"])

    def _places(self) -> Tensor | slice:
        stiffness = self.weights.scales
        if stiffness is None or len(stiffness) <= MOST_WEIGHTS:
            return slice(None)
        places = (stiffness > self.weights.decays()).nonzero()[:, 0]
        return places[stiffness[places].argsort(descending=True, stable=True)[:MOST_WEIGHTS]]


def _best_shares(implied: Tensor, rest: Tensor, best: Tensor, decay: Tensor, l1: float, primal: float) -> Tensor:
    """Shares x ≥ 0 of sum 1 that nearly minimise P − D = ⟨errors, x⟩ + ½‖xᵀ residuals‖².

    The residuals can be 1e10 times their best mixture, which their Gram matrix would lose. So this is solved as least
    squares, with ⟨errors, x⟩ replaced by a parabola that touches it at the last solution.
    """
    from scipy.optimize import nnls

    target = decay * best + l1 * best.sign()  # the w(α) that would imply `best`
    residuals = (implied - target) / decay.sqrt()
    penalty = (decay * best) @ best / 2 + l1 * best.abs().sum()
    errors = (primal - penalty - rest + implied @ best).clamp(min=0.0).cpu().numpy()
    triangle = torch.linalg.qr(residuals.T, mode="r").R.cpu().numpy()
    floor = 1e-15 * primal + 1e-300
    level = max(float(errors.min()), floor)
    for _ in range(3):
        rows = np.vstack([triangle / level**0.5, errors / level, np.ones_like(errors)])
        norms = np.linalg.norm(rows, axis=0)
        shares = nnls(rows / norms, np.eye(len(rows))[-1], maxiter=1000)[0] / norms
        if not shares.any():
            shares[-1] = 1.0
        shares /= shares.sum()
        level = max(float(errors @ shares), floor)
    return rest.new_tensor(shares)
