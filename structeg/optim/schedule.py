"""What EG changes between passes: the temperature and the proximal term."""

import math
import os
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from structeg.kernels.cpu.jit import Array
from structeg.optim.problem import Problem
from structeg.optim.weights import assign, snapshot

def K(name, default): return float(os.environ.get(name, default))


class Progress(NamedTuple):
    """Where a pass has ended. The smooth values are those of the problem at the updates' temperature."""

    iterate: Tensor
    implied: Tensor
    primal: float
    dual: float
    smooth_primal: float
    smooth_dual: float
    inner: float
    best: float


class Schedule:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        problem.temperature = problem.objective.temperature or K("T0", .5)
        problem.weights.kappa = K("K0", 0)
        self.forget()

    def forget(self) -> None:
        self.previous: Tensor | None = None  # w after the pass before
        self.last_primal = math.inf
        self.streak = 0  # passes since the smoothed primal last rose

    def advance(self, progress: Progress, drawn: Array) -> None:
        problem, weights = self.problem, self.problem.weights
        iterate, implied = progress.iterate, progress.implied
        old = weights.kappa
        median = problem.ranks.totals(np.median(drawn) if len(drawn) else 1.0)[0] / problem.ranks.size
        m = median * problem.temperature
        factor = min(max((K("M", 0.3) / m) ** K("POW",.5), K("LO", .7)), K("HI", 2))
        kappa = max((1 + old) * factor - 1, 0.0) if len(drawn) else old
        if "KAPPA" in os.environ: kappa = K("KAPPA", 0)
        smooth_gap, gap = progress.smooth_primal - progress.smooth_dual, progress.primal - progress.dual
        self.streak = self.streak + 1 if progress.smooth_primal <= self.last_primal else 0
        self.last_primal = progress.smooth_primal
        if problem.objective.temperature == 0 and (smooth_gap < K("COOL", .5) * gap or gap - smooth_gap > K("CB", 99) * progress.best or gap-smooth_gap > K("CI",1e9)*progress.inner):
            problem.temperature *= K("CF", .5)
            self.last_primal = math.inf
        if K("V",0): print(f"   m={m:.3f} kappa={old:.1f} tau={problem.temperature:.4f} gap={gap:.4g} smooth={smooth_gap:.4g} inner={progress.inner:.4g} best={progress.best:.4g} P={progress.primal:.6g} D={progress.dual:.6g}")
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

    def state_dict(self) -> dict[str, Any]:
        return {"previous": snapshot(self.previous), "last_primal": self.last_primal, "streak": self.streak}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.previous = snapshot(state["previous"], self.problem.weights.point.device)
        self.last_primal, self.streak = state["last_primal"], state["streak"]
