"""The exponentiated gradient optimizer."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from structeg.errors import check_positive
from structeg.kernels.cpu.jit import Array
from structeg.optim import general
from structeg.optim.batch import Batch
from structeg.optim.schedule import Progress, Schedule
from structeg.optim.solver import Everything, Solver
from structeg.optim.weights import assign


class EG(Solver):
    """Minimises ½‖w‖² + l1·‖w‖₁ + C Σ_i loss_i(w) by exponentiated gradient steps on the dual.

    The scores must be linear in `params`, which are set to zero here. There is no learning rate. Training has
    converged when the duality gap proves that the objective is within `tol`, relatively, of its minimum.

    Args:
        params: the weights w, in float32 or float64, or their (name, parameter) pairs.
        num_examples: examples are known by their ids, from 0 to `num_examples` − 1.
        C: the weight of the losses.
        objective: "hinge", "log" or "softmax_margin".
        tol: the relative duality gap at which to stop.
        l1: the weight of the L1 term.
        seed: for the order of visits; drawn from torch's generator if None.
        dual_storage: None keeps the duals beside the parameters, "cpu" in host memory, a folder in a mapped file.
        process_group: trains with these processes. Example i belongs to rank i mod R.

    >>> from structeg import LinearChain
    >>> x, y = torch.eye(2)[torch.tensor([[0, 1, 1], [1, 0, 0]])], torch.tensor([[0, 1, 1], [1, 0, 0]])
    >>> head, transitions = torch.nn.Linear(2, 2), torch.zeros(2, 2, requires_grad=True)
    >>> model = lambda inputs: LinearChain(head(inputs), transitions)
    >>> optimizer = EG([*head.parameters(), transitions], num_examples=2)
    >>> while not optimizer.converged:
    ...     for ids in optimizer.batches(32):
    ...         optimizer.step(lambda: model(x[ids]), gold=y[ids], ids=ids)
    ...     report = optimizer.end_pass(lambda: [(model(x), y, [0, 1])])
    >>> report.gap <= 1e-3
    True
    """

    def __init__(
        self,
        params: Iterable[Any],
        num_examples: int,
        C: float = 1.0,
        objective: str = "hinge",
        tol: float = 1e-3,
        *,
        l1: float = 0.0,
        seed: int | None = None,
        dual_storage: str | os.PathLike[str] | None = None,
        process_group: Any = None,
    ) -> None:
        options: dict[str, Any] = {"l1": l1, "seed": seed, "dual_storage": dual_storage, "process_group": process_group}
        super().__init__(params, num_examples, C, objective, tol, **options)
        self._schedule = Schedule(self._problem)

    def refresh(self, everything: Everything) -> None:
        """Rebuild the weights from the duals after the inputs have changed. Earlier bounds are dropped."""
        with self._working():
            problem = self._problem
            self._restart(problem.ranks.add_up(self._data(everything).rebuild(problem)), problem.weights.kappa)

    def warm_start(self, C: float) -> None:
        """Go on to another C from the present duals. Earlier bounds are dropped."""
        check_positive("C", C)
        problem, ratio = self._problem, C / self._problem.C
        problem.C = float(C)
        with self._working():
            implied = problem.weights.implied() * ratio
            # A softer problem needs less of the proximal term, but enough to hold w near where it was.
            stiffness = max((1 + problem.weights.kappa) * self._schedule.reheat(problem.temperature), 2.0)
            self._restart(implied, max(stiffness * ratio - 1, 0.0))

    def _adopt(self, state: dict[str, Any], origins: Array, sizes: Array, everything: Everything) -> int:
        """Start from an earlier run's duals. Example i was `origins[i]` there, or is new if that is −1.

        Any θ of the right size is a valid start, so the certificate never depends on the match. Returns how many fit.
        """
        problem, duals, ids = self._problem, self._problem.duals, self._problem.ranks.own(len(self._problem.duals))
        with self._working():
            duals.reserve(ids, sizes[ids])
            for share in state["ranks"].values():
                duals.adopt(share["duals"], ids[origins[ids] >= 0], origins)
            if not (count := int(problem.ranks.totals(duals.visited.sum())[0])):
                return 0
            data = self._data(everything)
            self._schedule.reheat(min(problem.temperature, state["progress"]["temperature"]))
            self._restart(problem.ranks.add_up(data.rebuild(problem)), 0.0)
            self._measure(data, problem.weights.iterate())  # The first pass then goes mostly to the new examples.
        return count

    def _restart(self, implied: Tensor, kappa: float) -> None:
        weights = self._problem.weights
        if self._certificate.best is not None:
            weights.centre = assign(weights.centre, self._certificate.best)
        weights.reset(implied, kappa)
        weights.show_iterate()
        self._forget()

    def _forget(self) -> None:
        super()._forget()
        self._schedule.forget()

    def _update_batch(self, batch: Batch, closure: general.Closure) -> None:
        general.update(self._problem, batch, closure)

    def _advance(self, progress: Progress) -> None:
        self._schedule.advance(progress, np.repeat(self._problem.duals.step_sizes, self._drawn))

    def _method_state(self) -> dict[str, Any]:
        return self._schedule.state_dict()

    def _load_method_state(self, state: dict[str, Any]) -> None:
        self._schedule.load_state_dict(state)
