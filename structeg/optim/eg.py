"""The exponentiated gradient optimizer."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from structeg.errors import InputError, check_positive
from structeg.kernels.cpu.jit import Array, clock
from structeg.optim import general
from structeg.optim.batch import Batch, as_ids
from structeg.optim.certificate import Certificate, Report
from structeg.optim.duals import Duals
from structeg.optim.probe import check_scorer
from structeg.optim.problem import Data, Problem, Sweep
from structeg.optim.ranks import Ranks
from structeg.optim.schedule import FIRST_TEMPERATURE, Schedule, K
from structeg.optim.weights import Weights
from structeg.structures.checks import trusting
from structeg.structures.objectives import objective_named

_STATE_VERSION = 1
_BY_GAP = K("BYGAP", 0.8)  # The share of visits that goes by the examples' gaps; the rest is spread evenly.
_CHANGED = "the inputs changed during training (call refresh after changing them) or the scorer is not linear"

Everything = Callable[[], Iterable[Any]] | Data


class EG(torch.optim.Optimizer):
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
        check_positive("C", C)
        check_positive("tol", tol)
        if l1 != 0:
            check_positive("l1", l1)
        if not isinstance(num_examples, int | np.integer) or num_examples < 1:
            raise InputError(f"num_examples must be a whole number of at least 1, got {num_examples!r}")
        target = objective_named(objective)
        super().__init__(params, {})
        parameters, self._names = _trainable(self.param_groups)
        device = parameters[0].device
        weights, duals = Weights(parameters, float(l1)), Duals(int(num_examples), device, dual_storage)
        temperature = target.temperature or FIRST_TEMPERATURE
        self._problem = Problem(float(C), target, temperature, weights, duals, Ranks(process_group, device))
        self._certificate, self._schedule = Certificate(weights), Schedule(self._problem)
        self._objective, self._tol = objective, float(tol)
        self._seed = int(torch.randint(2**62, ())) if seed is None else seed
        self._passes, self._seconds = 0, 0.0
        self._drawn = np.zeros(num_examples, np.int64)  # Visits in this pass, first visits aside.
        self._report: Report | None = None
        self._probed = False
        self._consolidated: list[Any] | None = None
        weights.kappa = K("K0", 0)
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
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise InputError(f"batch_size must be a whole number of at least 1, got {batch_size!r}")
        duals, ranks = self._problem.duals, self._problem.ranks
        random = np.random.default_rng([self._seed, self._passes, ranks.rank])
        ids = ranks.own(len(duals))
        priorities = duals.priorities[ids]
        if priorities.sum() > 0:
            # Evenly spaced draws give each example its expected number of visits, to within one.
            expected = _BY_GAP * len(ids) * priorities / priorities.sum() + (1 - _BY_GAP)
            ids = np.repeat(ids, np.diff(np.floor(np.cumsum(expected) + random.random()), prepend=0).astype(np.int64))
        ids = random.permutation(ids)
        count = math.ceil(math.ceil(len(duals) / ranks.size) / batch_size)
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
            closure: scores the batch with the current parameters and returns its structure. It is called more than once.
            gold: the gold labels, as the structure's `argmax` would give them.
            ids: [B], the examples' ids. Of a repeated id, the first row counts.
            sample_weight: [B], multiplies each example's C. An example keeps its weight.
            cost: [gold label, predicted label], in place of 1 for each wrong label. It holds for all examples.
        """
        problem = self._problem
        if not callable(closure) or ids is None:
            raise InputError("EG.step needs a closure that returns the batch's structure, and gold= and ids=")
        with self._working():
            ids = as_ids(ids, len(problem.duals))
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
            assert self._certificate.best is not None
            self._problem.weights.show(self._certificate.best)
        self._passes += 1
        self._drawn[:] = 0
        self._report = self._certificate.report(self._passes, self._tol, self._seconds)
        return self._report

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
            self._restart(problem.weights.implied() * ratio, max((1 + problem.weights.kappa) * ratio - 1, 0.0))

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
            "counts": {"passes": self._passes, "seconds": self._seconds},
            "report": None if self._report is None else asdict(self._report),
            "cost": problem.cost,
            "weights": problem.weights.state_dict(),
            "certificate": self._certificate.state_dict(),
            "schedule": self._schedule.state_dict(),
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
        self._passes, self._seconds = state["counts"]["passes"], state["counts"]["seconds"]
        problem.cost = state["cost"]
        problem.weights.load_state_dict(state["weights"])
        self._certificate.load_state_dict(state["certificate"])
        self._schedule.load_state_dict(state["schedule"])
        share = state["ranks"][problem.ranks.rank]
        problem.duals.load_state_dict(share["duals"])
        self._drawn = share["drawn"].numpy(force=True).copy()
        self._report = state["report"] and self._certificate.report(self._passes, self._tol, state["report"]["seconds"])
        if self._report is not None and self._certificate.best is not None:
            problem.weights.show(self._certificate.best)
        else:
            problem.weights.show_iterate()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_problem"):
            raise InputError("EG cannot take more parameters once it is built")
        super().add_param_group(param_group)

    def _settings(self) -> dict[str, Any]:
        problem = self._problem
        return {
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
        began = clock()
        device = self._problem.weights.point.device.type
        with torch.inference_mode(False), torch.autocast(device if device != "meta" else "cpu", enabled=False):
            yield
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
        self._schedule.forget()
        self._report = None

    def _restart(self, implied: Tensor, kappa: float) -> None:
        weights = self._problem.weights
        if self._certificate.best is not None:
            weights.centre = self._certificate.best.clone()
        weights.reset(implied, kappa)
        weights.show_iterate()
        self._forget()

    def _update(self, closure: Callable[[], Any], gold: Tensor | None, ids: Array) -> None:
        problem = self._problem
        if getattr(self, "_fused", False) is False:
            problem.weights.show_iterate()
        with trusting(not problem.weights.point.is_cpu and bool(problem.duals.visited[ids].all())):
            scored = closure()
            self._fused = isinstance(scored, Sweep)
            if isinstance(scored, Sweep):
                scored.update(problem, ids[problem.ranks.owns(ids)])
                problem.weights.showing_iterate = False
                return
            if gold is None:
                raise InputError("EG.step needs gold=, the batch's gold labels")
            if not self._probed:
                try:
                    check_scorer(Batch(problem, scored, gold, ids), closure, self._names)
                finally:
                    problem.weights.showing_iterate = False
                self._probed = True
            if not problem.weights.showing_iterate:
                problem.weights.show_iterate()
                scored = closure()
            general.update(problem, Batch(problem, scored, gold, ids), closure)

    def _certify(self, data: Data) -> None:
        problem, certificate, schedule = self._problem, self._certificate, self._schedule
        weights, duals, temperature = problem.weights, problem.duals, problem.temperature
        iterate, implied = weights.iterate(), weights.implied()
        measured = data.measure(problem, iterate)
        scales = problem.C * duals.sample_weights
        loss, smooth_loss, linear, entropy = problem.ranks.totals(*(scales @ column for column in measured))
        gaps = measured.smooth_loss - measured.linear - temperature * measured.entropy
        duals.priorities = scales * np.maximum(gaps, 0.0) ** K("GP", 1)
        # Σ C_i⟨μ_i − gold_i, Φ_i w⟩ is −⟨w(α), w⟩, so a fixed offset in the scores need never be known.
        rest = linear + problem.objective.temperature * entropy + float(iterate @ implied)
        primal, dual = certificate.offer_primal(iterate, loss), certificate.offer_dual(implied, rest)
        hinge = problem.objective.temperature == 0
        if hinge or weights.kappa:
            certificate.offer_dual(*schedule.average_duals(implied, rest))
        if hinge and certificate.gap > self._tol and (mean := schedule.average_weights(iterate)) is not None:
            certificate.offer_primal(mean, *problem.ranks.totals(scales @ data.measure(problem, mean, True).loss))
        exact = all(parameter.dtype == torch.float64 for parameter in weights.parameters)
        if certificate.dual - certificate.primal > (1e-8 if exact else 1e-4) * max(certificate.primal, problem.C):
            raise InputError(f"the dual {certificate.dual:.8g} is above the primal {certificate.primal:.8g}: {_CHANGED}")
        if certificate.gap <= self._tol:
            rebuilt = problem.ranks.add_up(data.rebuild(problem))
            drift = float(torch.dist(rebuilt, implied)) / max(float(implied.norm()), 1e-3 * problem.C)
            if not drift <= (1e-6 if exact else 2e-3):
                raise InputError(f"the weights differ by {drift:.2%} from those that the duals imply: {_CHANGED}")
            corrected = rest + float(iterate @ rebuilt) - float(iterate @ implied) - weights.conjugate(rebuilt)
            certificate.dual -= abs(corrected - dual)
            implied = rebuilt
        smooth_primal = primal - loss + smooth_loss
        smooth_dual = dual + (temperature - problem.objective.temperature) * entropy
        inner = smooth_loss - linear - temperature * entropy
        s = dict(gap=primal - dual, smooth_gap=smooth_primal - smooth_dual, smooth_primal=smooth_primal, inner=inner, outer=smooth_primal - smooth_dual-inner, best=certificate.primal-certificate.dual)
        schedule.advance(iterate, implied, np.repeat(duals.step_sizes, self._drawn), s)


def _trainable(groups: list[dict[str, Any]]) -> tuple[list[Tensor], list[str]]:
    """The parameters that require a gradient, and names for them."""
    parameters, names = [], []
    for group in groups:
        if unknown := set(group) - {"params", "param_names"}:
            raise InputError(f"EG has no settings by parameter group, got {', '.join(sorted(unknown))}")
        for number, parameter in enumerate(group["params"]):
            name = group["param_names"][number] if "param_names" in group else f"parameter {number}"
            if not parameter.requires_grad:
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
