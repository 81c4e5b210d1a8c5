"""Bounds on the optimum from both sides.

    P(w) = ½‖w‖² + λ‖w‖₁ + Σ C_i loss_i(w)        D(α) = Σ C_i (⟨μ_i, ℓ_i⟩ + τH_i) − ½‖S(w(α))‖²

Any w and α give D ≤ optimum ≤ P, so the best of each is kept for as long as the inputs stay the same.
Every solver reports through this class.
"""

import torch
from torch import Tensor

from structeg.io.state import Json
from structeg.optim.problem.weights import Weights, assign, snapshot
from structeg.report import Report

_NEWEST = 0.3  # The weight of the latest pass in an average.
_SMALLEST = 1e-9  # No relative gap closes on an optimum of 0, so a smaller primal counts as this.


class Certificate:
    """The least primal so far, with its weights, and the greatest dual."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.best: Tensor | None = None
        self.forget()

    def forget(self) -> None:
        """Drop the bounds, because the problem has changed."""
        self.primal = float("inf")
        self.dual = -float("inf")

    def offer_primal(self, vector: Tensor, losses: float) -> float:
        primal = self.weights.penalty(vector) + losses
        if primal < self.primal:
            self.primal = primal
            self.best = assign(self.best, vector)
        return primal

    def offer_dual(self, implied: Tensor, linear: float) -> float:
        """`linear` is the part of D that is not the norm of `implied`, w(α)."""
        dual = linear - self.weights.conjugate(implied)
        self.dual = max(self.dual, dual)
        return dual

    @property
    def gap(self) -> float:
        return max(self.primal - max(self.dual, 0.0), 0.0) / max(self.primal, _SMALLEST)

    def report(self, passes: int, tol: float, seconds: float, method: str) -> Report:
        dual = min(max(self.dual, 0.0), self.primal)  # No loss is negative.
        return Report(self.primal, dual, self.gap, passes, self.gap <= tol, seconds, method)

    def state_dict(self) -> Json:
        return {"primal": self.primal, "dual": self.dual, "best": snapshot(self.best)}

    def load_state_dict(self, state: Json) -> None:
        self.primal = state["primal"]
        self.dual = state["dual"]
        self.best = snapshot(state["best"], self.weights.point.device)


class Averages:
    """Running averages over passes, which often certify better than the latest pass."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.weights: Tensor | None = None
        self.forget_duals()

    def forget_duals(self) -> None:
        self.implied: list[Tensor] = []  # the average of w(α), the average of that, and so on
        self.linear: list[float] = []  # the same of the rest of D

    def of_weights(self, weights: Tensor) -> Tensor | None:
        """The average of w, once it differs from w."""
        if self.weights is None:
            self.weights = assign(None, weights)
            return None
        return self.weights.lerp_(weights, _NEWEST)

    def of_duals(self, implied: Tensor, linear: float, depth: int) -> list[tuple[Tensor, float]]:
        """Entropy is concave, so the averages of w(α) and of the rest of D bound D at the mean α.

        An average of averages cancels more of the swings of w(α), and lags more.
        """
        for level in range(depth):
            if level == len(self.implied):
                self.implied.append(assign(None, implied))
                self.linear.append(linear)
            else:
                self.implied[level].lerp_(implied, _NEWEST)
                self.linear[level] += _NEWEST * (linear - self.linear[level])
            implied, linear = self.implied[level], self.linear[level]
        return list(zip(self.implied, self.linear))

    def state_dict(self) -> Json:
        implied = [snapshot(vector) for vector in self.implied]
        return {"weights": snapshot(self.weights), "implied": implied, "linear": list(self.linear)}

    def load_state_dict(self, state: Json, device: torch.device) -> None:
        self.weights = snapshot(state["weights"], device)
        self.implied = [vector.to(device, torch.float64, copy=True) for vector in state["implied"]]
        self.linear = list(state["linear"])
