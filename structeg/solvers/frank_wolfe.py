"""Block-coordinate Frank-Wolfe (Lacoste-Julien, Jaggi, Schmidt and Pletscher 2013)."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from structeg.kernels.cpu import rules
from structeg.kernels.cpu.jit import Array
from structeg.optim.batch import Batch, dots
from structeg.optim.general import Closure, Move
from structeg.optim.problem import Problem
from structeg.optim.solver import Solver
from structeg.optim.weights import snapshot
from structeg.structures.arrays import long_zeros


def advance(problem: Problem, batch: Batch, marginals: Tensor, direction: Tensor) -> tuple[Move, float]:
    """Take the best step of at most `direction` from the batch's marginals. Returns the whole move and its share."""
    weighted = direction * batch.column(batch.sample_weights)
    move = Move(problem.weights, batch.transposed(weighted), problem.reach)
    share = rules.line_search(float(dots(weighted, batch.target).sum()), float(move.curvature()), 1.0)
    batch.store(marginals + share * direction)
    move.commit(share)
    return move, share


class FrankWolfe(Solver):
    """For `hinge` and any structure. It visits examples by their gaps, and certifies the weighted average of w too."""

    def __init__(
        self,
        params: Iterable[Any],
        num_examples: int,
        C: float = 1.0,
        objective: str = "hinge",
        tol: float = 1e-3,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(params, num_examples, C, objective, tol, seed=seed)
        self._require_hinge()
        self._problem.holds_marginals = True
        point = self._problem.weights.point
        # Step k's iterate has weight k. The average is then w − lag / Σk, and a step touches only its own features.
        self._steps, self._lag = 0, long_zeros(len(point), point.device)

    def _update_batch(self, batch: Batch, closure: Closure) -> None:
        marginals = batch.stored()[1]
        move, share = advance(self._problem, batch, marginals, batch.best(batch.target) - marginals)
        move.add_to(self._lag, share * self._steps * (self._steps + 1) / 2)
        self._steps += 1

    def _update_sweep(self, sweep: Any, ids: Array) -> None:
        sweep.update_marginals(self._problem, ids, self._lag, self._steps)
        self._steps += len(ids)

    def _mean_weights(self, iterate: Tensor) -> Tensor | None:
        total = max(self._steps * (self._steps + 1) / 2, 1)
        return torch.sub(iterate, self._lag, alpha=1 / total, out=self._problem.weights.buffer("mean"))

    def _method_state(self) -> dict[str, Any]:
        return {"steps": self._steps, "lag": snapshot(self._lag)}

    def _load_method_state(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        self._lag.copy_(state["lag"])
