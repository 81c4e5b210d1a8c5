"""EG as Bartlett, Collins, Taskar and McAllester (2004) print it: one fixed step size, and a chosen start."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from structeg.errors import InputError, check_positive
from structeg.kernels.cpu.jit import Array
from structeg.optim.batch import Batch, dots
from structeg.optim.general import Closure, Move, implied_by
from structeg.optim.problem import Data, Sweep
from structeg.optim.solver import Solver
from structeg.optim.weights import snapshot


class _Printed(Solver):
    _by_gap = 0.0

    def __init__(
        self,
        params: Iterable[Any],
        num_examples: int,
        C: float = 1.0,
        objective: str = "hinge",
        tol: float = 1e-3,
        *,
        step_size: float,
        start: float = 0.0,
        seed: int | None = None,
    ) -> None:
        check_positive("step_size", step_size)
        if not isinstance(start, Real) or not math.isfinite(start):
            raise InputError(f"start must be a finite number, got {start!r}")
        super().__init__(params, num_examples, C, objective, tol, seed=seed)
        self._step: float = step_size * C  # ρ
        if self._step * self._problem.temperature > 1:
            raise InputError(f"step_size times C must be at most 1 for {objective}, got {self._step:g}")
        self._problem.fixed_step, self._problem.first_bonus = self._step, float(start)

    def _update_batch(self, batch: Batch, closure: Closure) -> None:
        problem, (theta, marginals, _) = self._problem, batch.stored()
        stepped = theta * (1 - self._step * problem.temperature) + batch.target * self._step
        theta = torch.where(batch.column(problem.duals.visited[batch.ids]), stepped, self._start(batch))
        batch.store(theta)
        if not problem.held:
            change = (batch.distribution(theta)[0] - marginals) * batch.column(batch.sample_weights)
            Move(problem.weights, batch.transposed(change), problem.reach).commit()

    def _start(self, batch: Batch) -> Tensor:
        return batch.gold.clamp(max=1) * self._problem.first_bonus


class OnlineEG(_Printed):
    """θ_i ← θ_i + ηC(ℓ_i + s_i) for examples drawn uniformly, with w updated after each.

    `step_size` is η. θ starts at `start` on the gold parts and 0 elsewhere; the first pass only sets that. At a
    temperature of 1, θ also decays by ηC. On the general route the paper's algorithm is that of batch size 1.
    """

    def _order(self, random: np.random.Generator) -> Array:
        count = len(self._problem.duals)
        return random.integers(count, size=count) if self._passes else np.arange(count)


class BatchEG(_Printed):
    """The paper's Figure 2: every θ takes its step at the same w. The arguments are those of `OnlineEG`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._problem.held = True

    def _certify(self, data: Data) -> None:
        self._problem.weights.reset(data.rebuild(self._problem), 0.0)
        super()._certify(data)


class CompactEG(_Printed):
    """`BatchEG` for `hinge` without duals: after t steps θ = start + tηC·ℓ + ⟨z, φ⟩, with z the sum of the ηC·w.

    All work happens in `end_pass`, and `step` may be left out.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._require_hinge()
        self._sum = torch.zeros_like(self._problem.weights.point)  # z

    def _update_batch(self, batch: Batch, closure: Closure) -> None:
        pass

    def _update_sweep(self, sweep: Sweep, ids: Array) -> None:
        pass

    def _certify(self, data: Data) -> None:
        problem, weights, size = self._problem, self._problem.weights, self._passes * self._step
        mean = self._sum / (size or 1.0)
        weights.show(mean)
        implied, linear = torch.zeros_like(mean), 0.0
        for batch in data.batches(problem, graph=True):
            usage = batch.gold - batch.distribution(self._start(batch) + size * batch.target)[0]
            implied_by(batch, usage, implied)
            linear -= problem.C * float(dots(usage, batch.target).cpu().numpy() @ batch.sample_weights)
        weights.reset(implied, 0.0)
        self._offer_dual(implied, linear + float(mean @ implied))
        weights.show(implied)
        losses = sum(float(b.loss(0.0).cpu().numpy() @ b.sample_weights) for b in data.batches(problem, graph=False))
        self._certificate.offer_primal(implied, problem.C * losses)
        self._sum.add_(implied, alpha=self._step)

    def _method_state(self) -> dict[str, Any]:
        return {"sum": snapshot(self._sum)}

    def _load_method_state(self, state: dict[str, Any]) -> None:
        self._sum.copy_(state["sum"])
