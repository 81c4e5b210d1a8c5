"""The base of the optimizers that work on the dual."""

import math
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from structeg.errors import InputError, as_whole, check_positive
from structeg.kernels.cpu.jit import Array, clock
from structeg.optim import general
from structeg.optim.batch import Batch, as_ids
from structeg.optim.certificate import Averages, Certificate, Report
from structeg.optim.duals import Duals
from structeg.optim.probe import check_scorer
from structeg.optim.problem import Data, Problem, Sweep
from structeg.optim.ranks import Ranks
from structeg.optim.schedule import Progress
from structeg.optim.weights import Weights
from structeg.structures.checks import trusting
from structeg.structures.objectives import objective_named

_STATE_VERSION = 1
_FLATTENING = 0.7  # Visits go by this power of an example's gap, since a visit closes only part of it.
_CHANGED = "the inputs changed during training (call refresh after changing them) or the scorer is not linear"

Everything = Callable[[], Iterable[Any]] | Data


class Solver(torch.optim.Optimizer):
    """What EG and its rivals share: the problem, the order of visits, the certificate and the saved state.

    A subclass supplies the update, on the general route and on a fused sweep. See `EG` for the arguments.
    """

    _by_gap: ClassVar[float] = 0.8  # The share of visits that goes by the examples' gaps; the rest is even.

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
        check_positive("C", C)
        check_positive("tol", tol)
        if l1 != 0:
            check_positive("l1", l1)
        num_examples = as_whole("num_examples", num_examples)
        target = objective_named(objective)
        super().__init__(params, {})
        parameters, self._names = _trainable(self.param_groups)
        device = parameters[0].device
        weights, duals = Weights(parameters, float(l1)), Duals(num_examples, device, dual_storage)
        self._problem = Problem(float(C), target, target.temperature, weights, duals, Ranks(process_group, device))
        self._certificate, self._averages = Certificate(weights), Averages()
        self._objective, self._tol = objective, float(tol)
        self._seed = int(torch.randint(2**62, ())) if seed is None else as_whole("the seed", seed, 0)
        self._passes, self._seconds = 0, 0.0
        self._drawn = np.zeros(num_examples, np.int64)  # Visits in this pass, first visits aside.
        self._between = False  # Whether the parameters hold the certified weights of a pass that has just ended.
        self._report: Report | None = None
        self._probed = False
        self._joint = False  # Whether a batch takes one joint step, in which a repeated id counts once.
        self._latest_dual = 0.0  # The report has the best so far.
        self._consolidated: list[Any] | None = None
        weights.show_iterate()

    @property
    def report(self) -> Report | None:
        """What the last `end_pass` returned, unless the problem has changed since."""
        return self._report

    @property
    def converged(self) -> bool:
        return self._report is not None and self._report.converged

    def batches(self, batch_size: int) -> list[Tensor]:
        """The ids for this pass: at first a permutation, then a draw that favours examples far from their optimum.

        With several processes each gets its own ids, in equally many batches, of which the last may be empty.
        """
        batch_size = as_whole("batch_size", batch_size)
        duals, ranks = self._problem.duals, self._problem.ranks
        random = np.random.default_rng([self._seed, self._passes, ranks.rank])
        count = math.ceil(math.ceil(len(duals) / ranks.size) / batch_size)
        ids = ranks.own(len(duals)) if self._joint and count == 1 else self._order(random)
        return [torch.from_numpy(ids[n * batch_size : (n + 1) * batch_size]) for n in range(count)]

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any],
        *,
        gold: Tensor | None = None,
        ids: Any = None,
        sample_weight: Any = None,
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
        problem = self._problem
        if not callable(closure) or ids is None:
            raise InputError("step needs a closure that returns the batch's structure, and gold= and ids=")
        with self._working():
            ids, self._between = as_ids(ids, len(problem.duals)), False
            self._note(ids, sample_weight, cost)
            np.add.at(self._drawn, ids, problem.duals.visited[ids])
            if len(ids):
                self._update(closure, gold, ids)
            if problem.ranks.size > 1:
                problem.ranks.combine(problem.weights.point)
                problem.weights.showing_iterate = False

    def end_pass(self, everything: Everything) -> Report:
        """Compute the certificate and prepare the next pass. The parameters then hold the weights that it certifies.

        `everything()` yields (structure, gold, ids) over all examples. It is called once or twice, and once more,
        with autograd on, to confirm convergence. An item may end with a dict of `sample_weight` and `cost`; without
        one, those given to `step` hold.
        """
        with self._working():
            self._certify(self._data(everything))
            self._show_certified()
        self._passes, self._between = self._passes + 1, True
        self._drawn[:] = 0
        self._report = self._certificate.report(self._passes, self._tol, self._seconds)
        return self._report

    def consolidate_state_dict(self) -> None:
        """With several processes, all call this before one calls `state_dict`, which then holds every rank's duals."""
        if self._problem.ranks.size > 1:
            self._consolidated = self._problem.ranks.gather(self._own_state())

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that an exact resume needs. `torch.load(weights_only=True)` reads it."""
        problem = self._problem
        shares, self._consolidated = self._consolidated, None
        return {
            "state": {},
            "param_groups": super().state_dict()["param_groups"],
            "version": _STATE_VERSION,
            "settings": self._settings(),
            "progress": {"C": problem.C, "temperature": problem.temperature, "seed": self._seed},
            "counts": {"passes": self._passes, "seconds": self._seconds, "between": self._between},
            "joint": self._joint,
            "report": None if self._report is None else asdict(self._report),
            "cost": problem.cost,
            "weights": problem.weights.state_dict(),
            "certificate": self._certificate.state_dict(),
            "averages": self._averages.state_dict(),
            "method": self._method_state(),
            "ranks": {share["rank"]: share for share in shares or [self._own_state()]},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume, at the saved C and with this optimizer's `tol`. The parameters get the saved weights."""
        problem, state = self._problem, state_dict
        if state.get("version") != _STATE_VERSION:
            raise InputError(f"the state is not EG's, or is from a newer structeg (version {state.get('version')})")
        for name, value in self._settings().items():
            if state["settings"][name] != value:
                raise InputError(f"the state was saved with {name} {state['settings'][name]}, but this has {value}")
        if problem.ranks.rank not in state["ranks"]:
            raise InputError("the state lacks this rank's duals; call consolidate_state_dict on every rank to save")
        problem.C, problem.temperature, self._seed = (state["progress"][key] for key in ("C", "temperature", "seed"))
        self._passes, self._seconds, self._between = (state["counts"][key] for key in ("passes", "seconds", "between"))
        problem.cost, self._joint = state["cost"], state["joint"]
        problem.weights.load_state_dict(state["weights"])
        self._certificate.load_state_dict(state["certificate"])
        self._averages.load_state_dict(state["averages"], problem.weights.point.device)
        self._load_method_state(state["method"])
        share = state["ranks"][problem.ranks.rank]
        problem.duals.load_state_dict(share["duals"])
        self._drawn = share["drawn"].numpy(force=True).copy()
        self._report = state["report"] and self._certificate.report(self._passes, self._tol, state["report"]["seconds"])
        if self._between:
            self._show_certified()
        else:
            problem.weights.show_iterate()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_problem"):
            raise InputError("EG cannot take more parameters once it is built")
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return dict(self.__dict__)  # torch's own keeps only the parameter groups.

    # What a subclass supplies or changes.

    @abstractmethod
    def _update_batch(self, batch: Batch, closure: general.Closure) -> None: ...

    def _order(self, random: np.random.Generator) -> Array:
        ids = self._problem.ranks.own(len(self._problem.duals))
        priorities = self._problem.duals.priorities[ids]
        if self._by_gap and priorities.sum() > 0:
            # Evenly spaced draws give each example its expected number of visits, to within one.
            expected = self._by_gap * len(ids) * priorities / priorities.sum() + (1 - self._by_gap)
            ids = np.repeat(ids, np.diff(np.floor(np.cumsum(expected) + random.random()), prepend=0).astype(np.int64))
        return random.permutation(ids)

    def _update_sweep(self, sweep: Sweep, ids: Array) -> None:
        sweep.update(self._problem, ids)

    def _mean_weights(self, iterate: Tensor) -> Tensor | None:
        """Weights that may have a lower hinge primal than the iterate."""
        return self._averages.of_weights(iterate)

    def _advance(self, progress: Progress) -> None:
        """Prepare the next pass."""

    def _method_state(self) -> dict[str, Any]:
        return {}

    def _load_method_state(self, state: dict[str, Any]) -> None:
        pass

    # Shared machinery.

    def _show_certified(self) -> None:
        weights, best = self._problem.weights, self._certificate.best
        weights.show(weights.iterate() if best is None else best)

    def _require_hinge(self) -> None:
        if self._objective != "hinge":
            raise InputError(f"{type(self).__name__} solves only the hinge objective, got {self._objective!r}")

    def _offer_dual(self, implied: Tensor, rest: float) -> float:
        self._latest_dual = self._certificate.offer_dual(implied, rest)
        return self._latest_dual

    def _settings(self) -> dict[str, Any]:
        problem = self._problem
        return {
            "the method": type(self).__name__,
            "a process count of": problem.ranks.size,
            "num_examples": len(problem.duals),
            "objective": self._objective,
            "l1": problem.weights.l1,
            "parameter shapes": [list(parameter.shape) for parameter in problem.weights.parameters],
        }

    def _own_state(self) -> dict[str, Any]:
        problem = self._problem
        return {"rank": problem.ranks.rank, "duals": problem.duals.state_dict(), "drawn": torch.tensor(self._drawn)}

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Timed, with autograd on and autocast off, whatever the caller's mode."""
        began, cost = clock(), self._problem.cost
        device = self._problem.weights.point.device.type
        with torch.inference_mode(False), torch.autocast(device if device != "meta" else "cpu", enabled=False):
            try:
                yield
            except InputError:
                if self._problem.cost is not cost:  # Only the structure can judge a cost, and it may have refused it.
                    self._problem.cost = cost
                    self._forget()
                raise
        self._seconds += clock() - began

    def _data(self, everything: Everything) -> Data:
        return everything if isinstance(everything, Data) else general.Everything(everything, self._note)

    def _note(self, ids: Array, sample_weight: Any = None, cost: Tensor | None = None) -> None:
        """Remember the weights and the cost, which the certificate needs too."""
        problem, duals = self._problem, self._problem.duals
        if cost is not None:
            objective_named(self._objective, cost)
            cost = torch.as_tensor(cost).detach().cpu()
            if problem.cost is None or not torch.equal(cost, problem.cost):
                problem.cost = cost.clone()
                self._forget()
        if sample_weight is not None:
            given = torch.as_tensor(sample_weight, dtype=torch.float64).numpy(force=True)
            if given.shape != ids.shape or not (np.isfinite(given) & (given >= 0)).all():
                raise InputError(f"sample_weight must be {len(ids)} finite numbers, none below 0, one for each id")
            changed = ids[given != duals.sample_weights[ids]]
            if duals.visited[changed].any():
                raise InputError(f"the sample_weight of example {changed[duals.visited[changed]][0]} has changed")
            if len(changed):
                duals.sample_weights[ids] = given
                self._forget()

    def _forget(self) -> None:
        self._certificate.forget()
        self._averages.forget()
        self._report, self._between = None, False

    def _update(self, closure: Callable[[], Any], gold: Tensor | None, ids: Array) -> None:
        problem, weights = self._problem, self._problem.weights
        if self._probed:  # A sweep needs nothing in the parameters, so only the general route pays for the copy.
            weights.show_iterate()
        with trusting(not weights.point.is_cpu and self._probed and bool(problem.duals.visited[ids].all())):
            scored = closure()
            if isinstance(scored, Sweep):
                self._update_sweep(scored, ids[problem.ranks.owns(ids)])
                weights.showing_iterate = False
                return
            if gold is None:
                raise InputError("step needs gold=, the batch's gold labels")
            if not self._probed:
                try:
                    check_scorer(Batch(problem, scored, gold, ids), closure, self._names)
                finally:
                    weights.show_iterate()
                self._probed, scored = True, closure()
            self._update_batch(Batch(problem, scored, gold, ids), closure)
            self._joint = True

    def _measure(self, data: Data, iterate: Tensor) -> list[float]:
        """The weighted sums of a `Measurement`. Each example's gap sets its share of the next pass."""
        problem, measured = self._problem, data.measure(self._problem, iterate)
        scales = problem.C * problem.duals.sample_weights
        gaps = np.maximum(measured.smooth_loss - measured.linear - problem.temperature * measured.entropy, 0)
        problem.duals.priorities = (scales * gaps) ** _FLATTENING
        return problem.ranks.totals(*((scales * column).sum() for column in measured))

    def _certify(self, data: Data) -> None:
        problem, certificate = self._problem, self._certificate
        weights, duals, temperature = problem.weights, problem.duals, problem.temperature
        iterate, implied = weights.iterate(), weights.implied()
        loss, smooth_loss, linear, entropy = self._measure(data, iterate)
        if not math.isfinite(smooth_loss + linear):
            raise InputError("the objective overflows; lower C, or scale the inputs down")
        # Σ C_i⟨μ_i − gold_i, Φ_i w⟩ is −⟨w(α), w⟩, so a fixed offset in the scores need never be known.
        primal, overlap = certificate.offer_primal(iterate, loss), float(iterate @ implied)
        exact = all(parameter.dtype == torch.float64 for parameter in weights.parameters)
        rounding = 1e-8 if exact else 1e-4
        # Near the optimum the overlap is at most 2P. Far above that, it cancels with `linear` and leaves rounding.
        doubt = rounding * max(abs(overlap) - 2 * certificate.primal, 0.0)
        rest = linear + problem.objective.temperature * entropy + overlap - doubt
        dual = self._offer_dual(implied, rest)
        hinge = problem.objective.temperature == 0
        if hinge or weights.kappa:
            certificate.offer_dual(*self._averages.of_duals(implied, rest))
        if hinge and certificate.gap > self._tol and (mean := self._mean_weights(iterate)) is not None:
            if certificate.dual <= 0 and self._passes % 8 == 7:  # The optimum may be w = 0, which EG only approaches.
                mean = torch.zeros_like(mean)
            losses = data.measure(problem, mean, loss_only=True).loss
            certificate.offer_primal(mean, *problem.ranks.totals(problem.C * float(duals.sample_weights @ losses)))
        if certificate.dual - certificate.primal > rounding * max(certificate.primal, problem.C):
            raise InputError(
                f"the dual {certificate.dual:.8g} is above the primal {certificate.primal:.8g}: {_CHANGED}"
            )
        if certificate.gap <= self._tol:
            rebuilt = problem.ranks.add_up(data.rebuild(problem))
            drift = float(torch.dist(rebuilt, implied)) / max(float(implied.norm()), 1e-3 * problem.C)
            if not drift <= (1e-5 if exact else 2e-3):
                raise InputError(f"the weights differ by {drift:.2%} from those that the duals imply: {_CHANGED}")
            corrected = rest + float(iterate @ rebuilt) - overlap - weights.conjugate(rebuilt)
            certificate.dual -= abs(corrected - dual)
        smoothing = temperature - problem.objective.temperature
        smooth = primal - loss + smooth_loss, dual + smoothing * entropy, smooth_loss - linear - temperature * entropy
        self._advance(Progress(iterate, implied, primal - dual, *smooth))


def _trainable(groups: list[dict[str, Any]]) -> tuple[list[Tensor], list[str]]:
    """The parameters that require a gradient, once each, and names for them."""
    parameters: list[Tensor] = []
    names = []
    for group in groups:
        if unknown := set(group) - {"params", "param_names"}:
            raise InputError(f"EG has no settings by parameter group, got {', '.join(sorted(unknown))}")
        for number, parameter in enumerate(group["params"]):
            name = group["param_names"][number] if "param_names" in group else f"parameter {number}"
            if not parameter.requires_grad or any(parameter is other for other in parameters):
                continue
            if parameter.dtype not in (torch.float32, torch.float64):
                raise InputError(f"params must be float32 or float64, but {name} is {parameter.dtype}")
            if parameters and parameter.device != parameters[0].device:
                raise InputError(f"params must share a device, got {parameters[0].device} and {parameter.device}")
            parameters.append(parameter)
            names.append(f"{name} {list(parameter.shape)}")
    if not parameters:
        raise InputError("params must hold a parameter that requires a gradient")
    return parameters, names
