"""Training by a solver of the dual: for one C, along a list of C, or in turns with the encoder."""

import logging
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from torch.optim import Optimizer

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.formats.base import Sentence
from structeg.io.state import Json
from structeg.limits import check_memory
from structeg.linear.matrix import MANY_INPUTS, attribute_stiffness, dense_square
from structeg.models.options import ModelOptions
from structeg.models.training_set import TrainingSet
from structeg.optim.eg_solver import EGSolver
from structeg.optim.problem.problem import Problem, Targets, define_problem
from structeg.optim.solver import Solver
from structeg.report import Report, saved_report
from structeg.training.options import PRINTED, SOLVERS, RunOptions
from structeg.training.runs.base import Run
from structeg.training.runs.descent import Descent
from structeg.training.runs.route import choose_route, device_route

_LOG = logging.getLogger("structeg")
_FUSED_BATCH = 2048  # The fused route updates examples one by one, so this only sets how often Python has a turn.
_SHARED_BATCH = 512  # For all ranks together. In longer steps they undo each other's work, and the gap stalls.
_GENERAL_BATCH = 64
_LARGEST_GPU_BATCH = 512
_GPU_PARTS = 2**22  # of a padded batch
_FEWEST_STEPS = 32
_FIRST_KAPPA = 2.0  # times C‖x‖², for vectors, all of which share all weights. From 0, κ would take passes to rise.
_LEAST_SINGLE_TOL = 1e-5  # Many dense inputs are multiplied in float32, unless `tol` is near its rounding.
_WEIGHT_VECTORS = 8  # w, its averages, the best so far and the like


class DualRun(Run):
    def __init__(
        self, training_set: TrainingSet, options: ModelOptions, run_options: RunOptions, dev: Sequence[Sentence] = ()
    ) -> None:
        super().__init__(training_set, options, run_options, dev)
        has_own_parts = bool(training_set.evidence) and training_set.evidence_needs_general_route
        self.fused = choose_route(options, run_options) != "general" and not has_own_parts
        if not self.fused:
            training_set.scorer.to(self.ranks.device)
        self.route = training_set.route(self.fused)
        if not (self.fused or training_set.evidence):
            self._try_device_route()
        self.solver = self._new_solver()
        self.descent = Descent(self) if options.finetune_epochs else None
        self.kept: Json | None = None  # of the best C before this one: its `row` of the history, and its `weights`

    @property
    def route_name(self) -> str:
        """The device route's checkpoints are the general route's, so either resumes the other."""
        return "general" if self.route.name == "device" else self.route.name

    @property
    def optimizers(self) -> list[Optimizer]:
        return [self.descent.encoder_optimizer] if self.descent and self.descent.encoder_optimizer else []

    @property
    def done(self) -> bool:
        last_C = self.options.C_values[-1] == self.C
        return self.solver.converged and last_C and self.turns.gradient_epochs == self.options.finetune_epochs

    def check_size(self) -> None:
        """Say what the solver will hold, and refuse it if it is past the limit."""
        self._check_memory()
        sizes = f"{len(self.training_set):,} examples and {self.training_set.parameter.numel():,} weights"
        growing = ", to begin with" * (self.route_name == "active")
        _LOG.info(f"{sizes}; the duals take {self._dual_bytes() / 1e6:,.1f} MB{growing}")

    def adopt(self, solver_state: Json, hashes: Array, progress: Json) -> int:
        """Start from the duals of the examples that an earlier run had too. Returns how many there are.

        `progress` is that run's `state`.
        """
        return self._eg.adopt(solver_state, self._origins(hashes), self.training_set.dual_sizes(self.fused), self.route)

    def best_so_far(self) -> Report | None:
        if self.turns.by_gradient and self.cursor:  # The encoder has moved since the last certificate.
            return None
        self.solver.set_parameters_to_certified()
        return self.solver.report

    def state(self) -> Json:
        return super().state() | {"kept": self.kept}

    def optimizer_states(self) -> list[Json]:
        return [self.solver.state_dict(), *super().optimizer_states()]

    def load(self, state: Json, optimizer_states: list[Json]) -> None:
        solver_state, *others = optimizer_states
        super().load(state, others)
        self.kept = state["kept"]
        try:
            self.solver.load_state_dict(solver_state)
            if not self.turns.by_gradient:  # In the encoder's turn the inputs are moving, and a refresh will follow.
                self.solver.audit(self.route)
        except InputError as error:
            if self.options.solver != "eg":
                raise
            # A parser's own tagger, or an encoder, may round differently here. Any duals are a valid start.
            _LOG.warning("%s; the run goes on from the checkpoint's duals alone", error)
            self._start_again_from(solver_state)

    def _batches(self) -> list[Array]:
        if self.descent is not None and self.turns.by_gradient:
            return self.descent.batches()
        self._go_on_to_next_C()
        batches = self.solver.plan(self.run_options.batch_size or self._default_batch_size())
        return [np.concatenate(batches)] if self.route.name == "device" else batches

    def _try_device_route(self) -> None:
        batch_size = self.run_options.batch_size or self._default_batch_size()
        if (route := device_route(self.training_set, self.options, self.ranks.size, batch_size)) is not None:
            from structeg.optim.device.route import works

            if works(route, cast(Callable[[], EGSolver], self._new_solver)):
                self.route = route

    def _default_batch_size(self) -> int:
        if self.fused:
            return _FUSED_BATCH if self.ranks.size == 1 else max(_SHARED_BATCH // self.ranks.size, 32)
        if self.training_set.parameter.is_cpu:
            return _GENERAL_BATCH
        # A step's launches cost the same at any size, but few steps a pass need more passes.
        filling = _GPU_PARTS // max(int(self.training_set.dual_sizes(fused=False).max()), 1)
        leaving_steps = len(self.training_set) // (_FEWEST_STEPS * self.ranks.size)
        return max(min(filling, leaving_steps, _LARGEST_GPU_BATCH), _GENERAL_BATCH)

    def _update(self, ids: Array) -> None:
        if self.descent is not None and self.turns.by_gradient:
            with self.descent.encoder_step():
                self.descent.set_gradients(ids, head=[], through_encoder=True)
        else:
            self.solver.update(self.route, ids)

    def _end_pass(self) -> None:
        if self.turns.by_gradient:
            self._encode_again()
            self._eg.refresh(self.route)
            self.turns.after_gradient_epoch()
            return
        report = self.solver.end_pass(self.route)
        self._record(report)
        self.turns.after_pass(report.converged, self.options.finetune_epochs)

    def _go_on_to_next_C(self) -> None:
        """At the start of a pass, so that a checkpoint from the end of the last holds the weights that were scored."""
        later = [C for C in self.options.C_values if C > self.C]
        if self.solver.converged and later and not self.cursor:
            if self._beats_kept():
                self.kept = {"row": self.history[-1], "weights": self.training_set.parameter.detach().clone()}
            self.C = later[0]
            self._eg.warm_start(self.C)

    def _keep_best(self) -> tuple[Report | None, float]:
        self.solver.set_parameters_to_certified()
        if self.turns.by_gradient:  # The encoder may have moved since the last certificate.
            _LOG.warning("training stopped at an epoch of the encoder, so the head has no certificate")
            return None, self.C
        if self.kept is None or (self.solver.report is not None and self._beats_kept()):
            return self.solver.report, self.C
        self.solver.problem.weights.set_parameters(self.kept["weights"].flatten())
        row = self.kept["row"]
        return saved_report(row), row["C"]

    @property
    def _eg(self) -> EGSolver:
        """The solver, for what the checks of the options allow with EG only."""
        assert isinstance(self.solver, EGSolver)
        return self.solver

    def _origins(self, hashes: Array) -> Array:
        """Each example's number among those with these hashes, or −1."""
        earlier = dict(zip(hashes.tolist(), range(len(hashes))))
        return np.array([earlier.get(digest, -1) for digest in self.training_set.hashes.tolist()])

    def _dual_bytes(self) -> int:
        sizes = self.training_set.dual_sizes(self.fused)
        own_sizes = sizes[self.ranks.own(len(self.training_set))]
        targets = 3 * sizes[list(self.training_set.evidence)].sum()
        return 0 if self.options.solver == "compact_eg" else 8 * int(own_sizes.sum() + targets)

    def _check_memory(self) -> None:
        weights = self.training_set.parameter
        if weights.is_cpu:
            in_memory = self.options.dual_storage in (None, "cpu")
            check_memory(self._dual_bytes() if in_memory else 0, 8 * _WEIGHT_VECTORS * weights.numel())

    def _new_solver(self) -> Solver:
        options = self.options
        problem = define_problem(
            [("the weights", self.training_set.parameter)],
            len(self.training_set),
            self.C,
            options.objective,
            options.l1,
            options.dual_storage,
            self.ranks.group,
        )
        if self.training_set.evidence:
            problem.targets = Targets.of(self.training_set.evidence, self.training_set.dual_sizes(self.fused))
        if options.solver == "eg":
            adapt_to_features(problem, self.training_set, self.fused, options.tolerance)
        printed = (options.step_size, options.start) if options.solver in PRINTED else ()
        solver = SOLVERS[options.solver](problem, options.tolerance, self.run_options.seed, *printed)
        if (sample_weights := self.training_set.sample_weights) is not None:
            solver.set_sample_weights(np.arange(len(sample_weights)), sample_weights)
        return solver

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


def adapt_to_features(problem: Problem, training_set: TrainingSet, fused: bool, tol: float) -> None:
    matrix = training_set.scorer.matrix
    rows, columns = training_set.scorer.weight.shape
    if rows and (by_row := attribute_stiffness(matrix, rows)) is not None:  # An active set has no such rows.
        problem.weights.set_scales(torch.from_numpy(by_row.repeat(columns)).to(problem.weights.point.device))
    problem.weights.kappa = _FIRST_KAPPA * problem.C * dense_square(matrix)
    raw_vectors = matrix.dense.size and training_set.model.encoder is None
    problem.well_scaled = not (len(matrix.values) or raw_vectors)
    problem.single_precision = fused and matrix.dense.size >= MANY_INPUTS and tol >= _LEAST_SINGLE_TOL
