"""Block-coordinate Frank-Wolfe (Lacoste-Julien, Jaggi, Schmidt and Pletscher 2013)."""

import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.io.state import Json
from structeg.optim.problem.problem import Problem
from structeg.optim.problem.weights import snapshot
from structeg.optim.routes.batch import Batch, Closure, dots
from structeg.optim.routes.visit import FusedProblem
from structeg.optim.solver import Solver
from structeg.optim.step.move import Move
from structeg.solvers import vertices
from structeg.structures.tensors import long_zeros


def move_mass(batch: Batch, marginals: Tensor, direction: Tensor) -> tuple[Move, float]:
    """Take the best step of at most `direction` from the batch's marginals. Returns the whole move and its share."""
    problem = batch.problem
    weighted = direction * batch.column(batch.sample_weights)
    move = Move(problem.weights, batch.transposed(weighted), problem.weight_step)
    share = vertices.line_search(float(dots(weighted, batch.augmented).sum()), float(move.q), 1.0)
    batch.store(marginals + share * direction)
    move.commit(share)
    return move, share


class FrankWolfeSolver(Solver):
    name = "FrankWolfe"
    hinge_only = True

    def __init__(self, problem: Problem, tol: float, seed: int | None) -> None:
        super().__init__(problem, tol, seed)
        problem.duals.holds_marginals = True
        # Step k's iterate has weight k. The average is then w − lag / Σk, and a step touches only its own features.
        self.steps = 0
        self.lag = long_zeros(len(problem.weights.point), problem.weights.point.device)

    def update_batch(self, batch: Batch, closure: Closure) -> None:
        marginals = batch.stored().marginals
        move, share = move_mass(batch, marginals, batch.best(batch.augmented) - marginals)
        move.add_to(self.lag, share * self.steps * (self.steps + 1) / 2)
        self.steps += 1

    def update_fused(self, fused: FusedProblem, ids: Array) -> None:
        vertices.frank_wolfe(fused, ids, self.lag.numpy().reshape(fused.weights.shape), self.steps)
        self.steps += len(ids)

    def mean_weights(self, iterate: Tensor) -> Tensor | None:
        total = max(self.steps * (self.steps + 1) / 2, 1)
        return torch.sub(iterate, self.lag, alpha=1 / total, out=self.problem.weights.buffer("mean"))

    def own_state(self) -> Json:
        return {"steps": self.steps, "lag": snapshot(self.lag)}

    def load_own_state(self, state: Json) -> None:
        self.steps = state["steps"]
        self.lag.copy_(state["lag"])
