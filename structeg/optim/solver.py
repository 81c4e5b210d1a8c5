"""What EG and its rivals share: the order of visits, the end of a pass, and the saved state."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError, as_whole, check_positive
from structeg.io import migrations
from structeg.io.state import Json
from structeg.kernels.jit import clock
from structeg.optim.certificate import Bounds, PassBounds
from structeg.optim.problem.duals import local_share
from structeg.optim.problem.problem import Problem
from structeg.optim.route import Measurement, Route
from structeg.report import Report
from structeg.structures.common.objectives import objective_named

_FLATTENING = 0.7  # Visits go by this power of an example's gap, since a visit closes only part of it.
PROCESSES = "a process count of"


class Solver(ABC):
    """Works on a problem's dual, through a route. A pass is `plan`, an `update` for each batch, and `end_pass`.

    `optimizer.DualOptimizer` is a solver's public face.
    """

    name: str  # A saved state resumes only under the same.
    share_by_gap = 0.8  # of the visits; the rest are spread evenly
    hinge_only = False
    sweeps: Sequence[int] = (1,)  # the visits for each example in the first passes; the last holds from then on

    def __init__(self, problem: Problem, tol: float, seed: int | None) -> None:
        check_positive("tol", tol)
        if self.hinge_only and problem.objective.temperature:
            raise InputError(f"{self.name} solves only the hinge objective, got {problem.objective.name!r}")
        self.problem = problem
        self.bounds = Bounds(problem)
        self.tol = float(tol)
        self.seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else as_whole("the seed", seed, 0)
        self.passes = 0
        self.seconds = 0.0
        self.report: Report | None = None  # of the last pass, unless the problem has changed since
        self.latest_dual = 0.0  # The report has the best so far.
        self.revisits = np.zeros(len(problem.duals), np.int64)  # this pass's visits, first ones aside
        self._between_passes = False
        self._steps_jointly = False  # In a joint step, a repeated id counts once.
        self._unaudited = False  # whether the state is yet to be held against the data, after a load or a refusal
        problem.weights.set_parameters_to_iterate()

    @property
    def method(self) -> str:
        return self.name

    @property
    def fixes_sample_weights(self) -> bool:
        """Whether an example's weight must stay as it is once it has duals."""
        return True

    @property
    def converged(self) -> bool:
        return self.report is not None and self.report.converged

    @property
    def measured_report(self) -> Report | None:
        """The report, if this process has measured it and the parameters hold its weights. Users see no other."""
        best = self.bounds.certificate.best
        if self._unaudited or best is None or not self.problem.weights.parameters_hold(best):
            return None
        return self.report

    # One pass.

    def plan(self, batch_size: int) -> list[Array]:
        """Return this process's batches of ids. All get equally many, of which the last may be empty."""
        ranks = self.problem.ranks
        examples = len(self.problem.duals)
        sweeps = self.sweeps[min(self.passes, len(self.sweeps) - 1)]
        count = math.ceil(sweeps * math.ceil(examples / ranks.size) / batch_size)
        if self._steps_jointly and count == 1:
            return [ranks.share_of(examples)]
        random = np.random.default_rng([self.seed, self.passes, ranks.rank])
        ids = np.concatenate([self.order(random) for _ in range(sweeps)])
        return [ids[n * batch_size : (n + 1) * batch_size] for n in range(count)]

    def update(self, route: Route, ids: Array) -> None:
        """Take a step on these examples, and combine the change of the weights with the other processes'."""
        problem = self.problem
        with self.working():
            self._between_passes = False
            np.add.at(self.revisits, ids, problem.duals.visited[ids])
            point = problem.weights.point
            before = problem.weights.buffer("before").copy_(point) if problem.ranks.size > 1 else point
            if len(ids):
                self.step(route, ids)
                self._steps_jointly = route.steps_jointly
            if problem.ranks.size > 1:
                problem.ranks.combine(point, before)
                problem.weights.parameters_are_iterate = False

    def end_pass(self, route: Route) -> Report:
        """Compute the certificate and prepare the next pass. The parameters then hold the certified weights."""
        self.problem.duals.collect()
        if self._unaudited:
            self.audit(route)
        self._unaudited = True
        with self.working():
            self.conclude(route)
            self.set_parameters_to_certified()
        self._unaudited = False
        self.passes += 1
        self._between_passes = True
        self.revisits[:] = 0
        self.report = self._report(self.seconds)
        return self.report

    # What a subclass supplies or changes.

    @abstractmethod
    def step(self, route: Route, ids: Array) -> None:
        """Apply the solver's rule to these examples' duals, and move the weights with them."""

    def order(self, random: np.random.Generator) -> Array:
        """Return the visits of a pass: at first a permutation, then a draw that favours large gaps."""
        ids = self.problem.local_ids()
        priorities = self.problem.duals.priorities[ids]
        if self.share_by_gap and priorities.sum() > 0:
            expected = self.share_by_gap * len(ids) * priorities / priorities.sum() + (1 - self.share_by_gap)
            # Evenly spaced draws give each example its expected number of visits, to within one.
            visits = np.diff(np.floor(np.cumsum(expected) + random.random()), prepend=0)
            ids = np.repeat(ids, visits.astype(np.int64))
        return random.permutation(ids)

    def conclude(self, route: Route) -> None:
        """Measure the pass, and prepare the next."""
        known = self.settle(route)
        measured = self.bounds.certify(route, self.tol, self.passes + 1, self.mean_weights, known)
        self.latest_dual = measured.dual
        self.prioritise(measured)
        self.advance(route, measured)

    def settle(self, route: Route) -> Measurement | None:
        """Bring the weights up to date with the duals, before the certificate. That may measure them too."""
        return None

    def advance(self, route: Route, measured: PassBounds) -> None:  # noqa: B027
        """Prepare the next pass, after the certificate."""

    def mean_weights(self, iterate: Tensor) -> Tensor | None:
        """Return averaged weights that may have a lower hinge primal than the iterate."""
        return self.bounds.averages.of_weights(iterate)

    def audit_duals(self, route: Route) -> None:
        """Check that the saved duals imply the saved weights, and give them a bound if they have lost theirs."""
        cause = "the inputs changed (EG.refresh allows for that), or the saved state is damaged"
        self.bounds.rebuilt(route, self.problem.weights.implied(), cause)
        if self.bounds.certificate.dual == -math.inf and self.report is not None:
            self.bounds.confirm(route, self.bounds.evaluate(route), self.tol)

    def forget_progress(self) -> None:  # noqa: B027
        """Drop the objective's earlier values, which must not steer the passes once it has changed."""

    def method_state(self) -> Json:
        return {}

    def load_method_state(self, state: Json) -> None:  # noqa: B027
        pass

    # Shared by the subclasses and their callers.

    def prioritise(self, measured: PassBounds) -> None:
        """Let each example's gap set its share of the next pass."""
        self.problem.duals.priorities = measured.example_gaps**_FLATTENING

    def forget(self) -> None:
        """Drop the bounds, because the problem has changed."""
        self.bounds.forget()
        self.problem.fingerprint.forget()
        self.report = None
        self._between_passes = False

    def set_parameters_to_certified(self) -> None:
        weights = self.problem.weights
        best = self.bounds.certificate.best
        weights.set_parameters(weights.iterate() if best is None else best)

    def set_cost(self, cost: Tensor) -> None:
        objective_named(self.problem.objective.name, cost)
        cost = torch.as_tensor(cost, device="cpu").detach()
        if self.problem.cost is None or not torch.equal(cost, self.problem.cost):
            self.problem.cost = cost.clone()
            self.forget()

    def set_sample_weights(self, ids: Array, sample_weight: ArrayLike | Tensor) -> None:
        duals = self.problem.duals
        given = torch.as_tensor(sample_weight, dtype=torch.float64, device="cpu").numpy(force=True)
        if given.shape != ids.shape or not (np.isfinite(given) & (given >= 0)).all():
            raise InputError(f"sample_weight must be {len(ids)} finite numbers, none below 0, one for each id")
        changed = ids[given != duals.sample_weights[ids]]
        if self.fixes_sample_weights and duals.visited[changed].any():
            raise InputError(f"the sample_weight of example {changed[duals.visited[changed]][0]} has changed")
        if len(changed):
            duals.sample_weights[ids] = given
            self.forget()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Time the work inside, and run it with autograd on and in full precision, whatever the caller's mode."""
        began = clock()
        device = self.problem.weights.point.device.type
        with torch.inference_mode(False), full_precision(device):
            yield
        self.seconds += clock() - began

    # Saving and resuming.

    def gather_shares(self) -> list[Json]:
        """Gather every process's duals. All processes must call it."""
        return self.problem.ranks.gather(self._share())

    def state_dict(self, shares: list[Json] | None = None) -> Json:
        """Return all that an exact resume needs, with the gathered `shares` or else this process's duals."""
        problem = self.problem
        state = {
            "version": migrations.OPTIMIZER_VERSION,
            "settings": self._settings(),
            "progress": {"C": problem.C, "temperature": problem.temperature, "seed": self.seed},
            "counts": {"passes": self.passes, "seconds": self.seconds, "between": self._between_passes},
            "joint": self._steps_jointly,
            "report": None if self.report is None else asdict(self.report),
            "cost": problem.cost,
            "inputs": problem.fingerprint.value,
            "weights": problem.weights.state_dict(),
            "certificate": self.bounds.certificate.state_dict(),
            "averages": self.bounds.averages.state_dict(),
            "bundle": self.bounds.bundle.state_dict(),
            "noise": self.bounds.noise,
            "method": self.method_state(),
            "ranks": {share["rank"]: share for share in shares or [self._share()]},
        }
        return state | {"checksum": _bounds_checksum(state)}

    def load_state_dict(self, state: Json) -> None:
        """Load a state. What it says of the optimum holds only after an `audit`, which `end_pass` makes."""
        state = migrations.current_optimizer(state)
        problem = self.problem
        for name, value in self._settings().items():
            if name != PROCESSES and state["settings"][name] != value:
                raise InputError(f"the state was saved with {name} {state['settings'][name]}, but this has {value}")
        share = local_share(state["ranks"], state["settings"][PROCESSES], problem.ranks, len(problem.duals))
        problem.duals.load_state_dict(share["duals"])
        problem.weights.load_state_dict(state["weights"])
        problem.C = state["progress"]["C"]
        problem.temperature = state["progress"]["temperature"]
        problem.cost = None if state["cost"] is None else state["cost"].cpu()
        problem.fingerprint.forget()
        problem.fingerprint.value = state["inputs"]
        self.seed = state["progress"]["seed"]
        self.passes = state["counts"]["passes"]
        self.seconds = state["counts"]["seconds"]
        self.revisits = share["drawn"].numpy(force=True).copy()
        self._between_passes = state["counts"]["between"]
        self._steps_jointly = state["joint"]
        self.load_method_state(state["method"])
        self._load_bounds(state)
        self._restore_parameters()

    def audit(self, route: Route) -> None:
        """Hold the state against the data, and report anew."""
        self.problem.duals.collect()
        seconds = self.seconds
        self._unaudited = True
        with self.working():
            inputs_changed = route.inputs_changed(self.problem)
            if not self.bounds.measure_primal_again(route) or inputs_changed:
                self.bounds.forget_duals()
                self.forget_progress()
            self.audit_duals(route)
            self._restore_parameters()
        self.seconds = seconds
        self._unaudited = False
        if self.report is not None:
            self.report = self._report(self.report.seconds)

    def _report(self, seconds: float) -> Report:
        return self.bounds.certificate.report(self.passes, self.tol, seconds, self.method)

    def _load_bounds(self, state: Json) -> None:
        """Load the certificate, and drop its dual if the checksum does not vouch for it."""
        bounds = self.bounds
        bounds.certificate.load_state_dict(state["certificate"])
        bounds.averages.load_state_dict(state["averages"], self.problem.weights)
        bounds.bundle.load_state_dict(state["bundle"])
        bounds.noise = abs(state["noise"])
        saved = state["report"]
        self.report = None if saved is None else self._report(saved["seconds"])
        if state["checksum"] != _bounds_checksum(state):
            bounds.forget_duals()
            if state["checksum"] is not None:
                self.report = None
        self._unaudited = True

    def _restore_parameters(self) -> None:
        if self._between_passes:
            self.set_parameters_to_certified()
        else:
            self.problem.weights.set_parameters_to_iterate()

    def _settings(self) -> Json:
        """Return what a saved state must share with this solver, by the words that a message uses."""
        problem = self.problem
        decay = problem.weights.decay
        return {
            "the method": self.name,
            PROCESSES: problem.ranks.size,
            "num_examples": len(problem.duals),
            "objective": problem.objective.name,
            "l1": problem.weights.l1,
            "weight_decay": None if decay is None else [float(part.max()) for part in problem.weights.split(decay)],
            "parameter shapes": [list(parameter.shape) for parameter in problem.weights.parameters],
        }

    def _share(self) -> Json:
        problem = self.problem
        return {
            "rank": problem.ranks.rank,
            "duals": problem.duals.state_dict(),
            "drawn": torch.from_numpy(self.revisits.copy()),
        }


def _bounds_checksum(state: Json) -> int:
    """Return a checksum of what came from earlier passes' duals, which cannot be measured again."""
    certificate = state["certificate"]
    averages = state["averages"]
    linear = sum(averages["linear"], 0.0)
    numbers = certificate["primal"], certificate["dual"], linear, state["progress"]["C"], state["inputs"]
    checksum = zlib.crc32(repr((numbers, state["bundle"]["rest"])).encode())
    for implied in (*averages["implied"], *state["bundle"]["implied"]):
        checksum = zlib.crc32(implied.contiguous().numpy(force=True).data, checksum)
    return checksum


@contextmanager
def full_precision(device: str) -> Iterator[None]:
    """Switch off TensorFloat-32 and autocast for a while, since their rounding makes a scorer nonlinear.

    torch has older settings, and newer ones for each backend, which must agree. All end as they were.
    """
    backends: Any = torch.backends
    switches = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
    each = [switch.fp32_precision for switch in switches]
    overall = "highest"
    with suppress(RuntimeError):  # These cannot be read where the newer ones contradict it.
        overall = torch.get_float32_matmul_precision()
    cudnn_tf32 = True
    with suppress(RuntimeError):
        cudnn_tf32 = backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        with torch.autocast(device if torch.amp.is_autocast_available(device) else "cpu", enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(overall)
        backends.cudnn.allow_tf32 = cudnn_tf32
        for switch, precision in zip(switches, each):
            switch.fp32_precision = precision
