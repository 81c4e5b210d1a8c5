"""What changes between passes: the averages, the temperature and the proximal term."""

import math
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from structeg.optim.problem import Problem
from structeg.optim.weights import assign, snapshot

def K(name, default): return float(os.environ.get(name, default))

FIRST_TEMPERATURE = K("T0", 0.5)
_NEWEST = K("NEW", 0.3)  # The weight of the latest pass in an average.
_VECTORS = ("mean_weights", "mean_implied", "previous")
_NUMBERS = ("mean_linear", "last_primal", "streak")


class Schedule:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.forget()

    def forget(self) -> None:
        self.mean_weights: Tensor | None = None
        self.mean_implied: Tensor | None = None
        self.mean_linear = 0.0
        self.previous: Tensor | None = None  # w after the pass before
        self.last_primal = math.inf
        self.streak = 0  # passes since the smoothed primal last rose

    def average_weights(self, weights: Tensor) -> Tensor | None:
        """The running average of w, once it differs from w."""
        if self.mean_weights is None:
            self.mean_weights = weights.clone()
            return None
        return self.mean_weights.lerp_(weights, _NEWEST)

    def average_duals(self, implied: Tensor, linear: float) -> tuple[Tensor, float]:
        """The running averages of w(α) and of the rest of D. Entropy is concave, so they bound D at the mean α."""
        if self.mean_implied is None:
            self.mean_implied, self.mean_linear = implied.clone(), linear
        else:
            self.mean_implied.lerp_(implied, _NEWEST)
            self.mean_linear += _NEWEST * (linear - self.mean_linear)
        return self.mean_implied, self.mean_linear

    def advance(self, iterate, implied, drawn, s) -> None:
        problem, weights = self.problem, self.problem.weights
        old = weights.kappa
        median = problem.ranks.totals(np.median(drawn) if len(drawn) else 1.0)[0] / problem.ranks.size
        m = median * problem.temperature
        factor = min(max((K("M", 0.3) / m) ** K("POW",.5), K("LO", .7)), K("HI", 2))
        kappa = max((1 + old) * factor - 1, 0.0) if len(drawn) else old
        if "KAPPA" in os.environ: kappa = K("KAPPA", 0)
        if problem.objective.temperature == 0 and s["smooth_gap"] < K("COOL", .5) * s["gap"]:
            problem.temperature *= K("CF", .5)
            self.last_primal = math.inf
        self.streak = self.streak + 1 if s["smooth_primal"] <= self.last_primal else 0
        self.last_primal = s["smooth_primal"]
        if K("V",0): print(f"   m={m:.3f} kappa={old:.1f} tau={problem.temperature:.4f}", {k: float(f"{v:.4g}") for k,v in s.items()})
        if kappa > 0:
            root = math.sqrt(1 + kappa)
            momentum = K("MOM", 1) * min(self.streak / (self.streak + 3), (root - 1) / (root + 1))
            if self.previous is None:
                weights.centre = assign(weights.centre, iterate)
            else:
                weights.centre = torch.lerp(iterate, self.previous, -momentum, out=weights.centre)
            self.previous = assign(self.previous, iterate)
        else:
            self.previous = None
        weights.reset(implied, kappa)
        if K("RESC", 0):
            np.minimum(problem.duals.step_sizes * ((1 + kappa) / (1 + old)) ** K("RESC",0), 1 / problem.temperature, out=problem.duals.step_sizes)

    def state_dict(self) -> dict[str, Any]:
        return {name: snapshot(getattr(self, name)) for name in _VECTORS} | {n: getattr(self, n) for n in _NUMBERS}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _VECTORS:
            setattr(self, name, snapshot(state[name], self.problem.weights.point.device))
        for name in _NUMBERS:
            setattr(self, name, state[name])
