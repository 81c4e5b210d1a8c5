"""Factored SMO for chains (Taskar, Guestrin and Koller 2003), and the hybrid that goes on with EG."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from structeg.errors import InputError, as_whole
from structeg.kernels.cpu import rules
from structeg.kernels.cpu.jit import Array
from structeg.optim.batch import Batch, flatten
from structeg.optim.eg import EG
from structeg.optim.general import Closure
from structeg.optim.problem import Data, Problem
from structeg.optim.schedule import Progress
from structeg.optim.solver import Solver
from structeg.solvers.frank_wolfe import advance
from structeg.structures.base import Structure, map_parts, refill
from structeg.structures.chain import ChainParts, LinearChain

_SMOOTHING = 1e-4  # The share of the uniform distribution that is mixed in, since EG never revives a zero.


def _stepwise(structure: Structure[Any]) -> Structure[Any]:
    """The chain with a matrix for each step, so that each edge has marginals of its own."""
    if not isinstance(structure, LinearChain):
        raise InputError(f"SMO trains linear chains, got {type(structure).__name__}; use EG or FrankWolfe")
    parts = structure.potentials
    if parts.transitions.dim() == 3:
        parts = parts._replace(transitions=parts.transitions[:, None].expand(-1, parts.emissions.shape[1] - 1, -1, -1))
    return structure.with_potentials(parts)


def _begin(problem: Problem) -> None:
    problem.holds_marginals, problem.recast, problem.temperature = True, _stepwise, 0.0


def _update(problem: Problem, batch: Batch, closure: Closure) -> None:
    for pair in range(rules.PAIRS_A_VISIT):
        batch = Batch(problem, closure(), batch.labels, batch.ids) if pair else batch
        marginals = batch.stored()[1]
        best, worst = (
            batch.best(batch.target),
            batch.best((-batch.target).masked_fill(marginals <= rules.SUPPORTED, -math.inf)),
        )
        most = marginals.masked_fill(worst <= best, 1.0).amin(1, keepdim=True) * worst.amax(1, keepdim=True)
        if not advance(problem, batch, marginals, (best - worst) * most)[1]:
            return


def potentials_of(chain: LinearChain, marginals: ChainParts) -> ChainParts:
    """θ whose Gibbs distribution has these marginals: log p(y₁), and log p(y_t | y_{t−1}) on each edge."""
    first = (chain.mask.cumsum(1) == 1)[..., None]
    conditional = marginals.transitions / marginals.transitions.sum(3, keepdim=True)
    emissions, transitions = (p.log().nan_to_num(0.0, 0.0, 0.0) for p in (marginals.emissions * first, conditional))
    return map_parts(torch.zeros_like, marginals)._replace(emissions=emissions, transitions=transitions)


class SMO(Solver):
    """For `hinge` and chains. A visit moves mass from the worst supported labelling to the best, a few times over."""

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
        _begin(self._problem)

    def _update_batch(self, batch: Batch, closure: Closure) -> None:
        _update(self._problem, batch, closure)

    def _update_sweep(self, sweep: Any, ids: Array) -> None:
        sweep.update_marginals(self._problem, ids)


class SMOThenEG(EG):
    """`SMO` for `smo_passes`, and then `EG` from the θ that has its marginals."""

    def __init__(
        self,
        params: Iterable[Any],
        num_examples: int,
        C: float = 1.0,
        objective: str = "hinge",
        tol: float = 1e-3,
        *,
        smo_passes: int = 5,
        seed: int | None = None,
    ) -> None:
        self._smo_passes = as_whole("smo_passes", smo_passes)
        super().__init__(params, num_examples, C, objective, tol, seed=seed)
        self._require_hinge()
        _begin(self._problem)

    def _update_batch(self, batch: Batch, closure: Closure) -> None:
        if self._problem.holds_marginals:
            _update(self._problem, batch, closure)
        else:
            super()._update_batch(batch, closure)

    def _update_sweep(self, sweep: Any, ids: Array) -> None:
        (sweep.update_marginals if self._problem.holds_marginals else sweep.update)(self._problem, ids)

    def _advance(self, progress: Progress) -> None:
        if not self._problem.holds_marginals:
            super()._advance(progress)

    def _certify(self, data: Data) -> None:
        super()._certify(data)
        problem = self._problem
        if not problem.holds_marginals or self._passes + 1 < self._smo_passes:
            return
        for batch in data.batches(problem, graph=False):
            mixed = torch.lerp(batch.stored()[1], batch.distribution(torch.zeros_like(batch.gold))[0], _SMOOTHING)
            chain: Any = batch.structure
            batch.store(flatten(potentials_of(chain, refill(chain.potentials, batch.unflatten(mixed)))))
        # EG's own runs reach this gap at about this temperature.
        problem.holds_marginals, problem.temperature = False, max(0.4 * self._certificate.gap, 1e-6)
        problem.duals.step_sizes[:] = 0.1 / problem.temperature
        problem.weights.reset(data.rebuild(problem), 0.0)

    def _load_method_state(self, state: dict[str, Any]) -> None:
        super()._load_method_state(state)
        self._problem.holds_marginals = self._problem.temperature == 0
