"""Wraps a solver as a torch optimizer, on the general route."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError, as_whole
from structeg.io.state import Damaged, Json
from structeg.optim.batch import Closure, as_ids
from structeg.optim.general.route import GeneralRoute
from structeg.optim.problem.curvature import MOST_WEIGHTS
from structeg.optim.solver import Solver
from structeg.optim.strategies.curvature import can_follow_curvature
from structeg.report import Report
from structeg.structures.contract.base import Structure

Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Json]
Everything = Callable[[], Iterable[Sequence[Any]]]  # It yields (structure, gold, ids), with a dict of options or not.
SolverType = TypeVar("SolverType", bound=Solver)
_PATIENCE = 50  # passes; or a third of all passes so far, since a hinge's gap falls ever more slowly
_PROGRESS = 0.9  # A gap below this share of the last mark is progress.


class DualOptimizer(torch.optim.Optimizer, Generic[SolverType]):
    """The methods that `EG` and its rivals share."""

    _group_settings: ClassVar[tuple[str, ...]] = ()

    def __init__(self, params: Params, make_solver: Callable[[list[tuple[str, Tensor]]], SolverType]) -> None:
        super().__init__(params, {})
        for group in self.param_groups:
            if unknown := set(group) - {"params", "param_names", *self._group_settings}:
                raise InputError(
                    f"{type(self).__name__} has no setting {', '.join(sorted(unknown))} for a parameter group"
                )
        parameters = _trainable(self.param_groups)
        # The solver zeroes them. They are put back if the first step is refused.
        self._before: list[Tensor] | None = [parameter.detach().clone() for _, parameter in parameters]
        self._solver = make_solver(parameters)
        self._confirming = False  # whether this turn of `passes` only measures a converged state again
        self._solver.name = type(self).__name__
        self._stall_watch = StallWatch()
        self._shares: list[Json] | None = None

    @property
    def report(self) -> Report | None:
        """What the last `end_pass` returned, while the parameters hold those weights. None after a move or a load."""
        return self._solver.measured_report

    @property
    def converged(self) -> bool:
        """Whether there is a `report`, and its gap is within `tol`."""
        return self._solver.converged and self.report is not None

    def passes(self, limit: int = 500) -> Iterator[int]:
        """Count from 0 until training has converged, or for `limit` passes, after which it warns.

        Each turn of the loop must call `end_pass`. If training had converged before the loop, its first turn takes no
        step, and only checks the certificate against the data.
        """
        self._confirming = True
        try:
            for number in range(as_whole("limit", limit)):
                yield number
                if self.converged:
                    return
        finally:
            self._confirming = False
        reached = "with no call of end_pass" if self.report is None else f"at a gap of {self.report.gap:.3g}"
        warnings.warn(f"out of passes after {limit}, {reached}", RuntimeWarning, stacklevel=2)

    def batches(self, batch_size: int) -> list[Tensor]:
        """Return the ids for this pass: at first a permutation, then a draw that favours large gaps.

        With several processes each gets its own ids, in equally many batches, of which the last may be empty.
        """
        return list(map(torch.from_numpy, self._solver.plan(as_whole("batch_size", batch_size))))

    def step(  # type: ignore[override]
        self,
        closure: Closure,
        *,
        gold: Tensor | None = None,
        ids: ArrayLike | Tensor | None = None,
        sample_weight: ArrayLike | Tensor | None = None,
        cost: Tensor | None = None,
    ) -> None:
        """Update the duals of one batch, and the weights with them.

        Args:
            closure: scores the batch with the current parameters and returns its structure. It is called repeatedly.
            gold: the gold labels, as the structure's `argmax` would give them.
            ids: [B], the examples' ids. Of a repeated id, the first row counts.
            sample_weight: [B], multiplies each example's C. An example keeps its weight.
            cost: [gold label, predicted label], in place of 1 for each wrong label. It holds for all examples.
        """
        if not callable(closure) or ids is None:
            raise InputError("step needs a closure that returns the batch's structure, and gold= and ids=")
        examples = _CallersExamples(self._solver, closure=closure, gold=gold)
        with self._route(examples) as route:
            accepted = examples.accept(ids, sample_weight, cost)
            if not (self._confirming and self._solver.converged):
                self._solver.update(route, accepted)

    def end_pass(self, everything: Everything) -> Report:
        """Compute the certificate and prepare the next pass. The parameters then hold the weights that it certifies.

        `everything()` yields (structure, gold, ids) over all examples, and leaves autograd as it finds it. It is called
        once or twice, and more often after a resume and to confirm convergence. An item may end with a dict of
        `sample_weight` and `cost`; without one, those given to `step` hold. A gap that has stalled gets one warning.
        """
        confirming = self._confirming and self._solver.converged
        self._confirming = False
        with self._route_over(everything) as route:
            if confirming:
                self._solver.audit(route)
            report = self.report if confirming and self.converged else None
            report = report or self._solver.end_pass(route)
        if message := self._stall_watch.check(self._solver):
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return report

    def consolidate_state_dict(self) -> None:
        """Gather every rank's duals for the next `state_dict`. All processes must call it."""
        if self._solver.problem.ranks.size > 1:
            self._shares = self._solver.gather_shares()

    def state_dict(self) -> Json:
        """Return a copy of all that an exact resume needs. `torch.load(weights_only=True)` reads it."""
        state = self._solver.state_dict(self._shares)
        self._shares = None
        return {"state": {}, "param_groups": super().state_dict()["param_groups"]} | state

    def load_state_dict(self, state_dict: Json) -> None:
        """Resume, at the saved C and with this optimizer's `tol`. The parameters get the saved weights.

        The state may come from another number of processes. There is no `report` until the next `end_pass` has held
        the state against the data.
        """
        try:
            self._solver.load_state_dict(state_dict)
        except Damaged as error:
            raise InputError(f"the state is damaged: {error}") from None
        self._before = None

    def add_param_group(self, param_group: Json) -> None:
        if hasattr(self, "_solver"):
            raise InputError("EG cannot take more parameters once it is built")
        super().add_param_group(param_group)

    def __getstate__(self) -> Json:
        return dict(self.__dict__)  # torch's own keeps only the parameter groups.

    def _route_over(self, everything: Everything) -> AbstractContextManager[GeneralRoute]:
        if not callable(everything):
            raise InputError(
                f"everything must be a function that yields (structure, gold, ids), got {everything!r:.60}"
            )
        return self._route(_CallersExamples(self._solver, everything=everything))

    @contextmanager
    def _route(self, examples: "_CallersExamples") -> Iterator[GeneralRoute]:
        """Give the route over a call's examples. If the call fails, the parameters and the cost are put back."""
        self._shares = None  # The ranks that do not save would keep them for ever.
        problem = self._solver.problem
        cost = problem.cost
        before = self._before
        is_step = examples.closure is not None
        if before is None and not (is_step and problem.probed):  # A later step moves them only once it is accepted.
            before = problem.weights.copy_parameters()
        try:
            yield GeneralRoute(examples)
        except Exception:
            if before is not None:
                problem.weights.put_back(before)
            if problem.cost is not cost:
                problem.cost = cost
                self._solver.forget()
            raise
        self._before = None


@dataclass
class _CallersExamples:
    """The arguments of `step` or of `end_pass`, as the general route's `ScoredExamples`."""

    solver: Solver
    closure: Closure | None = None
    gold: Tensor | None = None
    everything: Everything = tuple

    def accept(
        self, ids: ArrayLike | Tensor, sample_weight: ArrayLike | Tensor | None = None, cost: Tensor | None = None
    ) -> Array:
        """Check a batch's ids. The solver keeps its options, which the certificate needs too."""
        checked = as_ids(ids, len(self.solver.problem.duals))
        if cost is not None:
            self.solver.set_cost(cost)
        if sample_weight is not None:
            self.solver.set_sample_weights(checked, sample_weight)
        return checked

    def batch(self, ids: Array) -> tuple[Closure, Tensor]:
        if self.closure is None or self.gold is None:
            raise InputError("step needs gold=, the batch's gold labels")
        return self.closure, self.gold

    def scored_batches(self, ids: Array) -> Iterator[tuple[Structure, Tensor, Array]]:
        for item in self.everything() or ():
            if not isinstance(item, tuple | list) or len(item) not in (3, 4):
                raise InputError("everything() must yield (structure, gold, ids), with a dict of options or not")
            structure, gold, given_ids, *more = item
            options = more[0] if more else {}
            if not isinstance(options, dict) or set(options) - {"sample_weight", "cost"}:
                raise InputError(f"options must be a dict of sample_weight and cost, got {options!r:.60}")
            yield structure, gold, self.accept(given_ids, **options)


def _trainable(groups: list[Json]) -> list[tuple[str, Tensor]]:
    """List the parameters that require a gradient, once each, with names for messages."""
    named: list[tuple[str, Tensor]] = []
    for group in groups:
        for number, parameter in enumerate(group["params"]):
            name = group["param_names"][number] if "param_names" in group else f"parameter {number}"
            if not parameter.requires_grad or any(parameter is other for _, other in named):
                continue
            if parameter.dtype not in (torch.float32, torch.float64):
                raise InputError(f"params must be float32 or float64, but {name} is {parameter.dtype}")
            if named and parameter.device != (device := named[0][1].device):
                raise InputError(f"params must share a device, got {device} and {parameter.device}")
            named.append((f"{name} {list(parameter.shape)}", parameter))
    if not named:
        raise InputError("params must hold a parameter that requires a gradient")
    return named


class StallWatch:
    """Says once that the gap has stopped falling, and why it probably has."""

    def __init__(self) -> None:
        self.mark = math.inf
        self.passes_since = 0
        self.warned = False

    def check(self, solver: Solver) -> str | None:
        """Note the gap after a pass, and return a warning if it has now stalled."""
        report = solver.report
        if report is None or report.converged:
            self.mark = math.inf
            return None
        certificate = solver.bounds.certificate
        distance = certificate.primal - certificate.dual  # It falls also while the gap stays near 1.
        if distance < _PROGRESS * self.mark:
            self.mark = distance
            self.passes_since = 0
            return None
        self.passes_since += 1
        if self.warned or self.passes_since < max(_PATIENCE, report.passes // 3):
            return None
        self.warned = True
        return (
            f"the gap has stalled at {report.gap:.3g} for {self.passes_since} passes, above tol {solver.tol:g}; "
            f"{_likely_cause(solver, report.gap)}"
        )


def _likely_cause(solver: Solver, gap: float) -> str:
    """Word the likeliest cause of a stalled gap, with its remedy."""
    problem = solver.problem
    ids = problem.local_ids()
    unvisited = ids[~problem.duals.visited[ids]]
    if len(problem.duals.theta) > 1 and len(unvisited):
        return f"{len(unvisited)} examples, such as {unvisited[0]}, have had no step, so check the ids given to step"
    single = any(parameter.dtype == torch.float32 for parameter in problem.weights.parameters)
    rounding = 10 * solver.bounds.noise / solver.bounds.certificate.primal if solver.bounds.noise else 0.0
    if gap < max(rounding, 1e-5 if single else 1e-11):
        return "that is about the rounding of the scores, so raise tol" + (" or use float64" if single else "")
    if problem.objective.temperature == 0 and gap < 1e-3:
        return "the hinge closes so small a gap slowly, so raise tol or use the objective log"
    if not can_follow_curvature(problem):
        return (
            "the likely cause is a large C, or features far from 0 or of unlike scale, which EG adapts to only without "
            f"l1 and up to {MOST_WEIGHTS:,} weights; lower C, or scale them"
        )
    advice = "the likely cause is a C that is large for the size of the features, so lower C"
    return f"{advice}; if they lie very far from 0, use float64" if single else advice
