"""The run that trains a scorer of one's own. `EGModule` drives it."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from structeg.arrays import Array, in_batches
from structeg.errors import InputError
from structeg.io import migrations
from structeg.io.state import Json
from structeg.models.custom.batches import evidence_in, labelled, losses_of
from structeg.models.custom.examples import with_like_lengths
from structeg.models.custom.model import Scored
from structeg.models.custom.plain import LayerSet, measured_primal, recognise
from structeg.models.custom.training_set import ScorerSet
from structeg.models.options import ModelOptions
from structeg.models.training_set import Trial, for_trial
from structeg.nn.sparse import use_sparse_gradients
from structeg.optim.batch import Closure
from structeg.optim.eg_solver import EGSolver
from structeg.optim.general.route import GeneralRoute
from structeg.optim.optimizer import StallWatch
from structeg.optim.problem.problem import Targets, define_problem
from structeg.optim.solver import Solver, full_precision
from structeg.report import Report
from structeg.structures.common.objectives import reduced
from structeg.structures.contract.base import Structure
from structeg.training.calibration import TRIAL_TOL, solve_roughly, trial_weights
from structeg.training.dual import SolverRun
from structeg.training.gradient import Schedule, seeded, set_gradients
from structeg.training.options import RunOptions
from structeg.training.route import SHARED_BATCH, choose_route, new_solver

_FEWEST_STEPS = 16  # of a pass over a feature matrix. Lightning spends a millisecond on each.
_MISMATCH = 1e-6, 1e-4  # of a shortcut's primal beside the scorer's own: `tol` is allowed, within these bounds
_TRIAL_BATCH = 64
_TRIAL_PASSES = 100
_NO_IDS = np.zeros(0, np.int64)


class Tuner(NamedTuple):
    """The optimizer of the epochs by gradient, with what the trainer adds to its steps."""

    optimizer: Optimizer
    schedule: Schedule
    scaled: Callable[[Tensor], Tensor]  # a loss, for gradients in float16
    step: Callable[[], object]  # It unscales and clips the gradients, and steps the optimizer.
    metrics: Callable[[], Mapping[str, Tensor]]  # for the scheduler


class Load(NamedTuple):
    """One of the trainer's batches. There are equally many in every epoch."""

    ids: Array  # to load. There are none if the run needs no examples from the trainer.
    step: Array | None  # the ids of the step that it belongs to; None if that was taken before a resume
    ends_step: bool = True


class ScorerRun(SolverRun):
    """Trains a scorer by EG, which calls it at every step. A linear one trains on a feature matrix, the `shortcut`.

    With a `tuner`, epochs by gradient come first and train the head too. EG then trains the head again, from zero.
    """

    training_set: ScorerSet

    def __init__(
        self, training_set: ScorerSet, options: ModelOptions, run_options: RunOptions, tuner: Tuner | None
    ) -> None:
        super().__init__(training_set, options, run_options)
        self.network = training_set.network
        self.batch_size = training_set.examples.batch_size
        self.tuner = tuner
        self.mean_loss: Tensor | float = 0.0  # of the latest epoch by gradient, as far as it has come
        self._stall_watch = StallWatch()
        self._confirmed: Report | None = None  # the latest report of the shortcut that the scorer has borne out
        self._corrected_report: Report | None = None  # with the scorer's own primal, if the shortcut's was wrong
        if tuner is None:
            self._start_eg()
        else:
            self._start_tuning()

    @property
    def optimizers(self) -> list[Optimizer]:
        return [] if self.tuner is None else [self.tuner.optimizer]

    @property
    def report(self) -> Report | None:
        """The certificate of the scorer's present weights, if this process has measured one."""
        return None if self.turns.by_gradient else self._corrected_report or self.solver.measured_report

    @property
    def done(self) -> bool:
        return super().done and self.report is not None

    @property
    def has_stepped(self) -> bool:
        """Whether EG has begun to train the head."""
        return bool(self.solver.passes or self.solver.problem.duals.visited.any())

    def metrics(self) -> dict[str, float]:
        """Return the bounds. Before EG has any, the dual is 0 and the primal is C times the latest epoch's losses."""
        if (report := self.report) is not None:
            return {"primal": report.primal, "dual": report.dual, "gap": report.gap}
        (loss,) = self.ranks.totals(float(self.mean_loss) / self.ranks.size)
        return {"primal": self.C * len(self.training_set) * loss, "dual": 0.0, "gap": 1.0}

    def state(self) -> Json:
        return super().state() | {"mean_loss": float(self.mean_loss)}

    def load(self, state: Json, optimizer_states: list[Json]) -> None:
        if self.tuner is not None and len(optimizer_states) > 1:
            migrations.add_head(optimizer_states[1], len(self.network.parameters))
        self.mean_loss = state.get("mean_loss", 0.0)
        super().load(state, optimizer_states)

    def count_loads(self) -> int:
        """Count the trainer's batches in an epoch."""
        return math.ceil(len(self.training_set) / (self.ranks.size * self._examples_per_step()))

    def loads(self) -> list[Load]:
        """Plan the trainer's batches for this epoch. In an epoch by gradient, several may make up one step."""
        needs_examples = self.turns.by_gradient or (self.shortcut is None and self.training_set.cache is None)
        count = self.run_options.accumulate_grad_batches if self.turns.by_gradient else 1
        steps = self.plan()
        loads = [Load(_NO_IDS, None)] * (self.cursor * count)
        for ids in steps:
            parts = np.split(ids, self.batch_size * np.arange(1, min(count, self.count_loads() - len(loads))))
            loads += [Load(part if needs_examples else _NO_IDS, ids, part is parts[-1]) for part in parts]
        return loads

    def offer(self, batch: object, ids: Array) -> None:
        """Keep a loaded batch for the next step. Where this process has no examples, its filler gets the weight 0."""
        if self.turns.by_gradient or len(ids):
            given = labelled(batch)
            given = given if len(ids) else given._replace(weight=given.gold.new_zeros(1))
            self.training_set.offered.append((given, evidence_in(batch)))

    def keep_certified(self) -> None:
        """Give the scorer the best weights so far, and check a shortcut's report against it."""
        if self.has_stepped:
            self.solver.set_parameters_to_certified()
            self._update_layers()
            self.confirm()

    def confirm(self) -> None:
        """Hold the shortcut's report against the scorer itself, and give the shortcut up if the two differ."""
        report = self.report
        if self.shortcut is None or report is None or report == self._confirmed:
            return
        with self._held_fixed():
            primal = measured_primal(self.training_set, self.shortcut, self.solver.problem, report.primal)
        if math.isclose(primal, report.primal, rel_tol=np.clip(self.options.tolerance, *_MISMATCH), abs_tol=1e-9):
            self._confirmed = report
            return
        message = "the scorer has the objective %.6g where its layers alone have %.6g, so EG now calls it at every step"
        logging.getLogger("structeg").warning(message, primal, report.primal)
        self._begin(None)
        self.cursor = 0
        self._corrected_report = replace(report, primal=primal, dual=0.0, gap=1.0, converged=False)

    def held_out_scores(self) -> list[Scored]:
        """Score some of this process's examples with weights that have not seen them.

        Those are the scorer's own until EG begins. After that, the head is fitted to a few others for a while.
        """
        examples = self.training_set
        assert examples.texts is not None
        ids = np.random.default_rng(self.run_options.seed).permutation(self.ranks.share_of(len(examples)))
        unseen = self.unseen[self.ranks.owns(self.unseen)]
        trained, held_out = for_trial(ids, unseen)
        if not len(trained):
            return []
        scored = []
        with self._held_fixed(), torch.inference_mode(False), self.network.restoring_head():
            if self.turns.by_gradient or not self.has_stepped:
                held_out = unseen
            elif self.shortcut is None:
                self._train_roughly(trained)
            else:
                self.shortcut.update_model(trial_weights(self, Trial(self.shortcut, trained, held_out=()), self.C))
            for batch in in_batches(held_out, _TRIAL_BATCH):
                with torch.no_grad():
                    structure = examples.scored(batch)
                scored.append(Scored.of(structure, examples.texts, examples.examples.indices[batch]))
        return scored

    def _train_roughly(self, ids: Array) -> None:
        """Fit the head to these examples alone, on the general route."""
        solver = self._general_solver(ids, TRIAL_TOL)
        solve_roughly(solver, GeneralRoute(_Part(self.training_set, ids, solver)), _TRIAL_BATCH, _TRIAL_PASSES)

    def _start_tuning(self) -> None:
        """Prepare the epochs by gradient. A solver stands by, so that a checkpoint always has one."""
        self.turns.by_gradient = True
        self.training_set.cache = self.training_set.dev_cache = None
        use_sparse_gradients(self.network.scorer, False)  # They could be neither clipped nor averaged.
        with self._held_fixed():
            self._begin(None)

    def _start_eg(self) -> None:
        """Fix the network below the head, and choose how EG reaches it."""
        self.turns.by_gradient = False
        if self.tuner is not None:
            use_sparse_gradients(self.network.scorer, True)
        with self._held_fixed():
            self._encode_again()
            self._begin(recognise(self.training_set) if self.options.route == "auto" else None)

    def _begin(self, shortcut: LayerSet | None) -> None:
        """Make the route and the solver. The scorer keeps its weights until the first step, which may be refused."""
        options = self.options
        self.shortcut = shortcut
        if shortcut is not None:
            self.route = choose_route(shortcut, options, self.run_options)
            self.solver = new_solver(shortcut, self.route, options, self.run_options, self.C)
            return
        with self.network.restoring_head():
            ids = np.arange(len(self.training_set))
            self.solver = self._general_solver(ids, options.tolerance, options.dual_storage, self.ranks.group)
        self.solver.problem.weights.parameters_are_iterate = False
        self.route = GeneralRoute(self.training_set)
        self.training_set.take_weights = self.solver.set_sample_weights

    def _general_solver(
        self, ids: Array, tol: float, storage: str | None = None, group: ProcessGroup | None = None
    ) -> EGSolver:
        """Make a solver for the head on these examples, which it numbers from 0. It sets the head to zero."""
        options = self.options
        problem = define_problem(self.network.head, len(ids), self.C, options.objective, options.l1, storage, group)
        evidence = {n: row for n, i in enumerate(ids.tolist()) if (row := self.training_set.evidence.get(i))}
        if evidence and not self.turns.by_gradient:
            sizes = np.zeros(len(ids), np.int64)
            sizes[list(evidence)] = self.training_set.count_parts(ids[list(evidence)])
            problem.targets = Targets.of(evidence, sizes)
        return EGSolver(problem, tol, self.run_options.seed)

    def _grouped_by_length(self, order: Array, size: int) -> Array:
        examples = self.training_set
        if examples.texts is None:
            return order
        return np.concatenate(with_like_lengths(order, examples.texts.lengths[examples.examples.indices], size))

    def _examples_per_step(self) -> int:
        """Return the examples of one process's step. The CPU's kernels take them one by one, in steps of any size."""
        if self.route.steps_jointly or self.tuner is not None:
            return self.batch_size
        size = math.ceil(len(self.training_set) / _FEWEST_STEPS)
        return max(self.batch_size, size if self.ranks.size == 1 else min(size, SHARED_BATCH // self.ranks.size))

    def _solver_batches(self) -> list[Array]:
        batches = self.solver.plan(self._examples_per_step())
        if self.route.takes_whole_pass:
            return [np.concatenate(batches), *[_NO_IDS] * (self.count_loads() - 1)]
        if len(batches) > self.count_loads():  # A pass of several sweeps must fit the trainer's epoch.
            return np.array_split(np.concatenate(batches), self.count_loads())
        return batches

    def _update(self, ids: Array) -> None:
        self._corrected_report = None
        if self.turns.by_gradient or self.shortcut is not None:
            super()._update(ids)
        else:
            weights = self.solver.problem.weights
            with self.network.held_fixed(), nullcontext() if self.solver.problem.probed else weights.kept_on_error():
                super()._update(ids)
        self.training_set.offered.clear()

    @torch.enable_grad()
    def _tune(self, ids: Array) -> None:
        assert self.tuner is not None
        if not self.cursor:
            self.mean_loss = 0.0
        set_gradients(map(self.tuner.scaled, self._mean_losses()), self.network.parameters, self.ranks)
        self.tuner.step()
        self.tuner.optimizer.zero_grad()
        self.tuner.schedule.after("step", self.tuner.metrics, may_lack_dev=True)

    def _mean_losses(self) -> Iterator[Tensor]:
        """Give each offered batch's share of the step's loss, as Lightning's accumulation has it."""
        count = self.run_options.accumulate_grad_batches
        for number, (batch, evidence) in enumerate(self.training_set.offered, self.cursor * count):
            with seeded(self.ranks.device, self.run_options.seed, self.epoch, number, self.ranks.rank):
                losses = losses_of(self.network.forward(batch.inputs), batch, evidence, self.options.objective)
                loss = reduced(losses, "mean", batch.weight, losses.detach) / count
                self.mean_loss = self.mean_loss + loss.detach() / self.planned
                yield loss

    def _end_pass(self) -> None:
        if not self.turns.by_gradient:
            self._certify()
            return
        assert self.tuner is not None
        self.turns.gradient_epochs += 1
        metrics: dict[str, Tensor | float] = {**self.tuner.metrics(), **self.metrics()}
        self.tuner.schedule.after("epoch", lambda: metrics, may_lack_dev=True)
        if self.turns.gradient_epochs >= self.options.finetune_epochs:
            self._start_eg()

    def _certify(self) -> Report:
        with self.network.held_fixed(), self.solver.problem.weights.kept_on_error():
            report = super()._certify()
        if message := self._stall_watch.check(self.solver):
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._update_layers()
        if report.converged:
            self.confirm()
        return self._corrected_report or report

    def _load_solver(self, state: Json) -> None:
        (self.C,) = self.options.C_values
        if self.turns.gradient_epochs < self.options.finetune_epochs:  # EG is still to begin, from zero.
            self.cursor = self.cursor if self.turns.by_gradient else 0
            self.turns.by_gradient = True
            return
        was_tuning = self.turns.by_gradient
        if self.tuner is not None:
            self._start_eg()
        if was_tuning:  # It now has fewer epochs to take than it had.
            self.cursor = 0
            return
        solver = self.solver
        solver.load_state_dict(state)
        if solver.problem.C != self.C:
            raise InputError(f"the checkpoint was saved with C {solver.problem.C:g}, and cannot resume with {self.C:g}")
        if self.shortcut is not None:  # The state has brought sample weights, which must be the data's.
            weights = self.shortcut.sample_weights
            ids = np.arange(len(self.shortcut))
            solver.set_sample_weights(ids, np.ones(len(ids)) if weights is None else weights)
        (visited,) = self.ranks.totals(solver.problem.duals.visited.sum())
        if not visited:
            return
        with self.network.held_fixed():
            try:
                solver.audit(self.route)
            except InputError:  # Any duals are a valid start for other data.
                self._eg.refresh(self.route)
                warnings.warn("the data has changed since the last pass; training goes on from its duals", stacklevel=2)
        self._update_layers()
        if solver.converged:
            self.confirm()

    def _update_layers(self) -> None:
        """Give a plain scorer's layers the certified weights of the feature matrix."""
        best = self.solver.bounds.certificate.best
        if self.shortcut is not None and best is not None:
            self.shortcut.update_model(best)

    @contextmanager
    def _held_fixed(self) -> Iterator[None]:
        with self.network.held_fixed(), full_precision(self.ranks.device.type):
            yield


class _Part(NamedTuple):
    """Some examples of a training set, numbered from 0 for a solver that has no others."""

    examples: ScorerSet
    ids: Array
    solver: Solver

    def batch(self, ids: Array) -> tuple[Closure, Tensor]:
        inputs, gold, weight = self.examples.labelled(self.ids[ids])
        if weight is not None:
            self.solver.set_sample_weights(ids, weight)
        return partial(self.examples.network.scorer, inputs), gold

    def scored_batches(self, ids: Array) -> Iterator[tuple[Structure, Tensor, Array]]:
        for batch in in_batches(ids, _TRIAL_BATCH):
            closure, gold = self.batch(batch)
            yield closure(), gold, batch
