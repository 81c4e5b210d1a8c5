"""The runs in which a solver of the dual trains the weights."""

import logging
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch.optim import Optimizer

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.sentences import Sentence
from structeg.io.state import Json
from structeg.limits import check_memory
from structeg.models.options import ModelOptions
from structeg.models.tagger.active import ActiveRoute, ActiveSet
from structeg.models.training_set import MatrixSet
from structeg.optim.eg_solver import EGSolver
from structeg.optim.general.route import GeneralRoute
from structeg.optim.problem.weights import lengthened
from structeg.optim.route import Route
from structeg.optim.solver import Solver
from structeg.report import Report, saved_report
from structeg.training.gradient import Descent
from structeg.training.options import RunOptions
from structeg.training.route import choose_route, dual_sizes, examples_per_step, new_solver
from structeg.training.run import Run

_LOG = logging.getLogger("structeg")
_WEIGHT_VECTORS = 8  # w, its averages, the best so far and the like
_WORTH_REVISING = 0.1  # the violations' size, beside the gaps that the visits can close


class SolverRun(Run):
    """A run in which a solver trains the head. Some of its epochs may train the network below by gradient."""

    route: Route
    solver: Solver

    @property
    def saved_route(self) -> str:  # type: ignore[override]
        """The device route counts as the general one, since either resumes the other's checkpoints."""
        return "general" if isinstance(self.route, GeneralRoute) else self.route.name

    @property
    def done(self) -> bool:
        return self.solver.converged and self.turns.gradient_epochs >= self.options.finetune_epochs

    @property
    def network_has_moved(self) -> bool:
        """Whether gradient steps have changed the head's inputs since the last certificate."""
        return self.turns.by_gradient and self.cursor > 0

    def best_so_far(self) -> Report | None:
        if self.network_has_moved:
            return None
        self.solver.set_parameters_to_certified()
        return self.solver.report

    def optimizer_states(self) -> list[Json]:
        return [self.solver.state_dict(), *super().optimizer_states()]

    def load(self, state: Json, optimizer_states: list[Json]) -> None:
        solver_state, *others = optimizer_states
        super().load(state, others)
        self._load_solver(solver_state)

    def _batches(self) -> list[Array]:
        return self._gradient_batches() if self.turns.by_gradient else self._solver_batches()

    def _update(self, ids: Array) -> None:
        if self.turns.by_gradient:
            self._tune(ids)
        else:
            self.solver.update(self.route, ids)

    def _certify(self) -> Report:
        """End the solver's pass, and record its report."""
        report = self.solver.end_pass(self.route)
        self._record(report)
        return report

    def _keep_best(self) -> tuple[Report | None, float]:
        self.solver.set_parameters_to_certified()
        return self.solver.report, self.C

    @property
    def _eg(self) -> EGSolver:
        """The solver, for what the checks of the options allow with EG only."""
        assert isinstance(self.solver, EGSolver)
        return self.solver

    @abstractmethod
    def _solver_batches(self) -> list[Array]: ...

    @abstractmethod
    def _tune(self, ids: Array) -> None:
        """Take one gradient step on the network below the head."""

    @abstractmethod
    def _load_solver(self, state: Json) -> None:
        """Load the solver's state, and hold it against the data unless the network has moved."""


class DualRun(SolverRun):
    """Trains a built-in model for one C, along a list of C, or in turns with its encoder."""

    training_set: MatrixSet

    def __init__(
        self,
        training_set: MatrixSet,
        route: Route,
        options: ModelOptions,
        run_options: RunOptions,
        dev: Sequence[Sentence],
    ) -> None:
        super().__init__(training_set, options, run_options, dev)
        self.route = route
        self.solver = self._new_solver()
        self.descent = Descent(self, training_set)
        self.kept: Json | None = None  # of the best C before this one: its `row` of the history, and its `weights`

    @property
    def optimizers(self) -> list[Optimizer]:
        return self.descent.optimizers

    @property
    def done(self) -> bool:
        return super().done and self.options.C_values[-1] == self.C

    def check_size(self) -> None:
        """Say what the solver will hold, and refuse it if it is past the limit."""
        self._check_memory()
        sizes = f"{len(self.training_set):,} examples and {self.training_set.parameter.numel():,} weights"
        growing = ", to begin with" if isinstance(self.route, ActiveRoute) else ""
        _LOG.info(f"{sizes}; the duals take {self._dual_bytes() / 1e6:,.1f} MB{growing}")

    def adopt(self, solver_state: Json, hashes: Array, progress: Json) -> int:
        """Start from the duals of the examples that an earlier run had too, and count those.

        `progress` is that run's `state`.
        """
        sizes = dual_sizes(self.training_set, self.route)
        return self._eg.adopt(solver_state, self._origins(hashes), sizes, self.route)

    def state(self) -> Json:
        return super().state() | {"kept": self.kept}

    def load(self, state: Json, optimizer_states: list[Json]) -> None:
        self.kept = state["kept"]
        super().load(state, optimizer_states)

    def _load_solver(self, state: Json) -> None:
        if self.turns.gradient_epochs:
            self._encode_again()
        try:
            self.solver.load_state_dict(state | {"cost": self.solver.problem.cost})  # That follows from the options.
            if not self.network_has_moved:
                self.solver.audit(self.route)
        except InputError as error:
            if self.options.solver != "eg":
                raise
            # A parser's own tagger, or an encoder, may round differently here. Any duals are a valid start.
            _LOG.warning("%s; the run goes on from the checkpoint's duals alone", error)
            self._start_again_from(state)

    def _solver_batches(self) -> list[Array]:
        self._go_on_to_next_C()
        batches = self.solver.plan(examples_per_step(self.training_set, self.route, self.run_options))
        return [np.concatenate(batches)] if self.route.takes_whole_pass else batches

    def _tune(self, ids: Array) -> None:
        with self.descent.encoder_step():
            self.descent.set_gradients(ids, head=[])

    def _end_pass(self) -> None:
        if self.turns.by_gradient:  # The head goes on from its duals, on the tuned encoder's vectors.
            self._encode_again()
            self._eg.refresh(self.route)
            self.turns.after_gradient_epoch()
        else:
            self.turns.after_pass(self._certify().converged, self.options.finetune_epochs)

    def _go_on_to_next_C(self) -> None:
        """Take the next C once this one has converged, but only as a pass begins.

        So a checkpoint from the end of the last pass holds the weights that were scored.
        """
        later = [C for C in self.options.C_values if C > self.C]
        if self.solver.converged and later and not self.cursor:
            if self._beats_kept():
                self.kept = {"row": self.history[-1], "weights": self.training_set.parameter.detach().clone()}
            self.C = later[0]
            self._eg.warm_start(self.C)

    def _keep_best(self) -> tuple[Report | None, float]:
        self.solver.set_parameters_to_certified()
        if self.network_has_moved:
            _LOG.warning("training stopped at an epoch of the encoder, so the head has no certificate")
            return None, self.C
        if self.kept is None or (self.solver.report is not None and self._beats_kept()):
            return self.solver.report, self.C
        self.solver.problem.weights.set_parameters(self.kept["weights"].flatten())
        row = self.kept["row"]
        return saved_report(row), row["C"]

    def _origins(self, hashes: Array) -> Array:
        """Return each example's number among those with these hashes, or −1."""
        earlier = dict(zip(hashes.tolist(), range(len(hashes))))
        return np.array([earlier.get(digest, -1) for digest in self.training_set.hashes.tolist()])

    def _dual_bytes(self) -> int:
        if self.options.solver == "compact_eg":
            return 0
        sizes = dual_sizes(self.training_set, self.route)
        targets = 3 * sizes[list(self.training_set.evidence)].sum()
        return 8 * int(sizes[self.solver.problem.local_ids()].sum() + targets)

    def _check_memory(self) -> None:
        weights = self.training_set.parameter
        if weights.is_cpu:
            in_memory = self.options.dual_storage in (None, "cpu")
            check_memory(self._dual_bytes() if in_memory else 0, 8 * _WEIGHT_VECTORS * weights.numel())

    def _new_solver(self) -> Solver:
        return new_solver(self.training_set, self.route, self.options, self.run_options, self.C)

    def _start_again_from(self, solver_state: Json) -> None:
        self.solver = self._new_solver()
        self.adopt(solver_state, self.training_set.hashes, {})
        self.cursor = 0
        if self.kept is not None:  # Its weights are for the earlier features, so the list of C starts again.
            self.kept = None
            self.C = self.options.C_values[0]
            self._eg.warm_start(self.C)

    def _beats_kept(self) -> bool:
        return self.kept is None or self.history[-1]["dev"] > self.kept["row"]["dev"]


class ActiveRun(DualRun):
    """Trains a tagger of many labels on the active route, and revises its lattices between passes."""

    training_set: ActiveSet
    route: ActiveRoute

    def state(self) -> Json:
        return super().state() | {"active": self.training_set.state()}

    def load(self, state: Json, optimizer_states: list[Json]) -> None:
        self.training_set.load(state["active"])
        self._start_on_new_lattices()
        super().load(state, optimizer_states)

    def adopt(self, solver_state: Json, hashes: Array, progress: Json) -> int:
        if "active" in progress:  # A run that starts again from its own checkpoint has its lattices already.
            self.training_set.adopt(progress["active"], self._origins(hashes))
            self._start_on_new_lattices()
        return super().adopt(solver_state, hashes, progress)

    def _start_on_new_lattices(self) -> None:
        self.route = ActiveRoute(self.training_set)
        self.solver = self._new_solver()

    def _end_pass(self) -> None:
        super()._end_pass()
        problem = self.solver.problem
        report = self.solver.report
        assert report is not None
        violations = self.route.violations @ problem.duals.sample_weights
        if not report.converged and violations > _WORTH_REVISING * (self.route.gaps @ problem.duals.sample_weights):
            self._revise()

    def _revise(self) -> None:
        duals = self.solver.problem.duals
        with self.solver.working():
            marginals = self.route.node_marginals(self.solver.problem)
            theta = self.training_set.revise(self.route.nominees, marginals, duals.theta.numpy(), duals.offsets, self.C)
            self.route = ActiveRoute(self.training_set)
            self._check_memory()
            duals.replace(torch.from_numpy(theta), self.route.sizes)
            self._eg.relayout(self.route)
        if self.kept is not None:
            self.kept["weights"] = lengthened(self.kept["weights"].flatten(), len(self.training_set.pairs))


def dual_run(
    training_set: MatrixSet, options: ModelOptions, run_options: RunOptions, dev: Sequence[Sentence] = ()
) -> DualRun:
    """Choose the route, and return the run that trains on it."""
    route = choose_route(training_set, options, run_options)
    if isinstance(route, ActiveRoute):
        return ActiveRun(route.training_set, route, options, run_options, dev)
    return DualRun(training_set, route, options, run_options, dev)
