"""Training by a solver of the dual: along a path of C, or in turns with the encoder."""

import logging
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import torch

from structeg.errors import InputError
from structeg.kernels.cpu.jit import Array
from structeg.limits import check_memory
from structeg.models.task import FUSED_BATCH
from structeg.optim.certificate import Report
from structeg.training.course import Course, Setup
from structeg.training.options import PRINTED, SOLVERS

_LOG = logging.getLogger("structeg")
_GENERAL_BATCH = 64
_SHARED_BATCH = 512  # For all ranks together. In longer steps they undo each other's work, and the gap stalls.
_PASSES_BETWEEN = 10  # The most passes of EG before an epoch of the encoder.
_WEIGHT_VECTORS = 8  # w, its averages, the best so far and the like.


class DualCourse(Course):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        task, options = self.task, self.options
        if task.partial:
            raise InputError(
                f"the training data has unknown labels (--data.unknown_label), first at line {task.partial[0]}. That "
                "makes the loss non-convex, so EG has no dual for it; use --optimizer AdamW --model.objective log"
            )
        extra: dict[str, Any] = (
            {"step_size": options.step_size, "start": options.start} if options.solver in PRINTED else {}
        )
        if options.solver == "eg":
            extra = {"l1": options.l1, "dual_storage": options.dual_storage, "process_group": self.ranks.group}
        duals = 0 if options.solver == "compact_eg" else 8 * int(task.sizes[self.ranks.own(len(task))].sum())
        weights = task.scorer.weight.numel()
        if task.scorer.weight.is_cpu:
            check_memory(duals * (options.dual_storage in (None, "cpu")), 8 * _WEIGHT_VECTORS * weights)
        _LOG.info(f"{len(task):,} examples and {weights:,} weights; the duals take {duals / 1e6:,.1f} MB")
        problem = len(task), self.C, options.objective, options.tolerance
        self.solver: Any = SOLVERS[options.solver]([task.scorer.weight], *problem, seed=self.seed, **extra)
        self.optimizers = [self.solver, *self._encoder_optimizer()]
        self.tuning, self.since = False, 0  # whether this epoch is the encoder's, and the passes since its last
        self.kept: dict[str, Any] | None = None  # the history's row and the weights of the best C so far

    @property
    def done(self) -> bool:
        return self.solver.converged and self.options.path[-1] == self.C and self.tuned == self.options.finetune_epochs

    def adopt(self, state: dict[str, Any], hashes: Array) -> int:
        """Start from the duals of the examples that an earlier run had too."""
        earlier = dict(zip(hashes.tolist(), range(len(hashes))))
        origins = np.array([earlier.get(digest, -1) for digest in self.task.hashes.tolist()])
        return self.solver._adopt(state, origins, self.task.sizes, self._everything())

    def plan(self) -> list[Array]:
        if self.tuning:
            return self._shuffled()
        fused = FUSED_BATCH if self.ranks.size == 1 else max(_SHARED_BATCH // self.ranks.size, 32)
        size = self.batch_size or (fused if self.task.fused else _GENERAL_BATCH)
        return [ids.numpy() for ids in self.solver.batches(size)]

    def step(self, optimizers: Sequence[Any], ids: Array, progress: float) -> None:
        if not self.tuning:
            self.task.step(optimizers[0], ids)
            return
        parameters = self._begin_tuning_step(progress)
        self._backward(self._losses(ids, tuning=True).mean() if len(ids) else None, parameters)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizers[1].step()

    def end_epoch(self) -> None:
        super().end_epoch()
        if self.tuning:
            self._encode_again()
            self.solver.refresh(self._everything())
            self.tuning, self.tuned, self.since = False, self.tuned + 1, 0
            return
        report, later = self.solver.end_pass(self._everything()), [C for C in self.options.path if C > self.C]
        self._record(report)
        self.since += 1
        if self.tuned < self.options.finetune_epochs:
            self.tuning = report.converged or self.since >= _PASSES_BETWEEN
        elif report.converged and later:
            if self._beats_kept():
                self.kept = {"row": self.history[-1], "weights": self.task.scorer.weight.detach().clone()}
            self.C = later[0]
            self.solver.warm_start(self.C)

    def conclude(self) -> Report | None:
        self.solver._show_certified()
        if self.tuning and self.history:  # The encoder may have moved since the last certificate.
            _LOG.warning("training stopped at an epoch of the encoder, so the head has no certificate")
            return None
        if self.kept is None or (self.solver.report is not None and self._beats_kept()):
            return self.solver.report
        with torch.no_grad():
            self.task.scorer.weight.copy_(self.kept["weights"])
        return Report(**{field.name: self.kept["row"][field.name] for field in fields(Report)})

    def chosen_C(self) -> float:
        return (
            self.C
            if self.kept is None or (self.solver.report is not None and self._beats_kept())
            else self.kept["row"]["C"]
        )

    def state(self) -> dict[str, Any]:
        return super().state() | {"tuning": self.tuning, "since": self.since, "kept": self.kept}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self.tuning, self.since, self.kept = state["tuning"], state["since"], state["kept"]

    def _beats_kept(self) -> bool:
        return self.kept is None or self.history[-1]["dev"] > self.kept["row"]["dev"]

    def _everything(self) -> Any:
        return self.task.everything(self.ranks.own(len(self.task)))
