"""EG as a Lightning module."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from structeg.arrays import Array
from structeg.errors import InputError, as_whole, check_positive
from structeg.io import migrations
from structeg.io.state import Json
from structeg.lightning import trainer_state
from structeg.lightning.examples import LoaderExamples, check_pair
from structeg.lightning.packages import PACKAGES, LightningModule
from structeg.optim.distributed.ranks import Ranks
from structeg.optim.eg import EG
from structeg.optim.optimizer import audit, put_parameters_back, solver_of
from structeg.report import Report
from structeg.structures.contract.base import Structure
from structeg.structures.contract.checks import IGNORED
from structeg.structures.contract.objectives import objective_named
from structeg.training.runs.turns import Turns, seeded, shuffled_batches

Batch = tuple[Any, Tensor]  # the scorer's inputs, and the gold labels
_PRECISIONS = ("32-true", "64-true", "bf16-mixed")


class EGModule(LightningModule):
    """Trains a scorer by EG, from a DataLoader of (inputs, gold), until the duality gap is below `tol`.

    An epoch is a pass of EG and its certificate. It logs `primal`, `dual` and `gap`, and with a second loader
    `val_loss` and `val_accuracy`. The trainer may be that of `lightning.pytorch` or of `pytorch_lightning`.

    Args:
        scorer: maps a batch's inputs to a structure, such as a `LinearChain`. EG runs it in eval mode.
        C: the weight of the losses.
        objective: hinge, log or softmax_margin.
        tol: the relative duality gap at which to stop.
        l1: the weight of an L1 term.
        head: the names of the scorer's submodules or parameters that EG owns; by default all. The scores must be linear
            in them, and they start at zero.
        optimizer: makes an optimizer for the other parameters. It takes turns with EG. Without one, they stay fixed.
        optimizer_epochs: how many epochs that optimizer gets.
        seed: for the order of visits.
        dual_storage: cpu, or a folder for a memory-mapped file; by default the duals are beside the parameters.
    """

    def __init__(
        self,
        scorer: nn.Module,
        C: float = 1.0,
        objective: str = "hinge",
        tol: float = 1e-3,
        *,
        l1: float = 0.0,
        head: list[str] | None = None,
        optimizer: Callable[[Iterable], Optimizer] | None = None,
        optimizer_epochs: int = 3,
        seed: int = 0,
        dual_storage: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(scorer, nn.Module):
            raise InputError(f"scorer must be a torch.nn.Module, got {type(scorer).__name__}")
        check_positive("C", C)
        check_positive("tol", tol)
        objective_named(objective)
        if isinstance(optimizer, Optimizer):
            raise InputError("optimizer must make one from parameters, as functools.partial(torch.optim.Adam) does")
        for package in PACKAGES:  # Each one's command line adds what it needs to open the checkpoint again.
            package.LightningModule.save_hyperparameters(self, ignore=["scorer", "optimizer"], logger=False)
        self.automatic_optimization = False
        self.scorer = scorer
        self.report: Report | None = None  # of the scorer's present weights; None in the middle of a pass
        self._settings: Json = {"C": C, "objective": objective, "tol": tol, "l1": l1, "dual_storage": dual_storage}
        self._seed = as_whole("seed", seed, 0)
        self._head = [head] if isinstance(head, str) else head
        self._make_optimizer = optimizer
        self._wanted_epochs = 0 if optimizer is None else as_whole("optimizer_epochs", optimizer_epochs)
        _, others = self._split_parameters()
        if optimizer is not None and not others:
            raise InputError("the optimizer has no parameters, since EG owns them all; name EG's in head")

    def forward(self, inputs: object) -> Structure:
        return self.scorer(inputs)

    # Training.

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        trainer = self.trainer
        if trainer.precision not in _PRECISIONS:
            raise InputError(f"precision {trainer.precision} cannot work with EG; use {', '.join(_PRECISIONS)}")
        group = torch.distributed.group.WORLD if trainer.world_size > 1 else None
        self._ranks = Ranks(group, trainer.strategy.root_device)
        self._cursor = 0  # the steps of this epoch that are done
        self._plan: list[Array] = []
        self._saved_batches = None
        self._has_started = False
        self.report = None
        if not self._goes_on():
            self._turns = Turns()
            self._epoch = 0

    def configure_optimizers(self) -> list[Optimizer]:
        self._examples = LoaderExamples(trainer_state.training_loader(self.trainer))
        trainer_state.replace_training_loader(self.trainer, _Visits(self._examples, self._plan_epoch, self._ranks.size))
        own, others = self._split_parameters()
        count = len(self._examples)
        if self._goes_on():
            if count != len(solver_of(self._eg).problem.duals):
                raise InputError("this trainer has trained on other examples; use a new Trainer")
            return self.trainer.optimizers
        eg = EG(own, count, **self._settings, seed=self._seed, process_group=self._ranks.group)
        put_parameters_back(eg)  # Much can still be refused before the first step.
        eg.param_groups[0]["lr"] = 0.0  # EG has none, but LearningRateMonitor reads one from every optimizer.
        return [eg] if self._make_optimizer is None else [eg, self._make_optimizer(others)]

    def on_train_start(self) -> None:
        self._has_started = True
        if self._saved_batches != self._batches():  # The pass has other batches, so it starts again.
            self._cursor = 0
        self._check_resumed()
        self.trainer.should_stop |= self._is_done()

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        if batch_idx < self._cursor:  # It was done before the resume.
            return
        optimizers = self.optimizers()
        eg, *others = optimizers if isinstance(optimizers, list) else [optimizers]
        inputs, gold = batch
        ids = self._plan[batch_idx]
        self.report = None
        if self._turns.by_gradient:
            others[0].step(lambda: self._set_gradients(inputs, gold, ids))
        else:
            with self._as_eg_needs_it():
                eg.step(lambda: self(inputs), gold=gold, ids=ids)
        self._cursor = batch_idx + 1
        if self._cursor == self.trainer.num_training_batches:
            self._end_epoch()

    def on_train_end(self) -> None:
        self._keep_certified()

    def on_fit_end(self) -> None:
        if not self._has_started and solver_of(self._eg).passes:  # The trainer's limits left nothing to do.
            self.to(self.trainer.strategy.root_device)
            self._check_resumed()
            self._keep_certified()
            self.cpu()
        if not self._is_done() and self.trainer.is_global_zero:
            reached = "with no certificate" if self.report is None else f"at a gap of {self.report.gap:.3g}"
            message = f"the trainer stopped after {self._epoch} passes, not converged to tol {self._settings['tol']:g}"
            warnings.warn(f"{message}, {reached}; raise max_epochs to go on", RuntimeWarning, stacklevel=2)

    # Checkpoints. Lightning saves the optimizers' states.

    def on_save_checkpoint(self, checkpoint: Json) -> None:
        if hasattr(self, "_examples"):
            checkpoint["eg_module"] = {"epoch": self._epoch, "cursor": self._cursor, "turns": asdict(self._turns)}
            checkpoint["eg_module"] |= {"batches": self._batches(), "version": migrations.CHECKPOINT_VERSION}

    def on_load_checkpoint(self, checkpoint: Json) -> None:
        migrations.upgrade_eg_module(checkpoint)
        if self._trainer is None or self.trainer.state.fn != "fit":
            return
        if "eg_module" not in checkpoint:
            raise InputError(f"{self.trainer.ckpt_path} is not a checkpoint of EGModule's training")
        saved = checkpoint["eg_module"]
        self._epoch = saved["epoch"]
        self._cursor = saved["cursor"]
        self._turns = Turns(**saved["turns"])
        self._saved_batches = saved["batches"]
        checkpoint.pop("loops", None)
        checkpoint["state_dict"]["_extra_state"] = None  # The report must be measured again, on this data.
        trainer_state.set_progress(self.trainer, self._epoch, checkpoint["global_step"])

    def get_extra_state(self) -> Json | None:
        return None if self.report is None else asdict(self.report)

    def set_extra_state(self, state: Json | None) -> None:
        self.report = None if state is None else Report(**state)

    def __getstate__(self) -> Json:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_examples", "_ranks")}

    # Evaluation.

    @property
    def validation_step(self) -> Callable[..., object]:  # type: ignore[override]
        """Lightning warns of a validation step without a loader, so there is one only with a loader."""
        if self._trainer is not None and not trainer_state.has_validation_loader(self.trainer):
            return super().validation_step
        return self._validation_step

    def test_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._log_scores("test", batch)

    def predict_step(self, batch: object, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """The best labels, for a batch of (inputs, gold), of (inputs,) or of inputs."""
        return self(batch[0] if isinstance(batch, tuple | list) else batch).argmax()

    def _validation_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._log_scores("val", batch)

    def _log_scores(self, split: str, batch: Batch) -> None:
        check_pair(batch)
        inputs, gold = batch
        structure = self(inputs)
        loss = structure.loss(gold, self._settings["objective"]).mean()
        self.log(f"{split}_loss", loss, prog_bar=True, batch_size=len(gold), sync_dist=True)
        gold = structure.decode(structure.indicator(gold))  # It has −100 for padding.
        right = (structure.argmax() == gold)[gold != IGNORED]
        accuracy = right.sum() / max(len(right), 1)
        self.log(f"{split}_accuracy", accuracy, prog_bar=True, batch_size=len(right), sync_dist=True)

    # Internals.

    @property
    def _eg(self) -> EG:
        eg = self.trainer.optimizers[0]
        if not isinstance(eg, EG):
            raise InputError("EGModule makes its own optimizers; give one for the other parameters as its optimizer")
        return eg

    def _goes_on(self) -> bool:
        """Whether this trainer has fitted this module before. It keeps its count of epochs, so EG keeps its state."""
        own, _ = self._split_parameters()
        earlier = [optimizer for optimizer in self.trainer.optimizers if isinstance(optimizer, EG)]
        return bool(earlier) and earlier[0].param_groups[0]["params"][0] is own[0][1]

    def _check_resumed(self) -> None:
        """Hold what earlier passes have left against this data. Any duals are a valid start for other data."""
        solver = solver_of(self._eg)
        if self._settings["C"] != solver.problem.C:
            saved, own = solver.problem.C, self._settings["C"]
            raise InputError(f"the checkpoint was saved with C {saved:g}, and cannot resume with {own:g}")
        (visited,) = self._ranks.totals(solver.problem.duals.visited.sum())
        if visited and not self._others_have_moved():
            with self._as_eg_needs_it():
                try:
                    audit(self._eg, self._everything)
                except InputError:
                    self._eg.refresh(self._everything)
                    warnings.warn(
                        "the data has changed since the last pass; training goes on from its duals", stacklevel=2
                    )
        self.report = None if self._others_have_moved() else self._eg.report

    def _others_have_moved(self) -> bool:
        """Since the last certificate, of the parameters that EG does not own."""
        return self._turns.by_gradient and self._cursor > 0

    def _keep_certified(self) -> None:
        solver_of(self._eg).set_parameters_to_certified()
        self.report = None if self._others_have_moved() else self._eg.report

    def _is_done(self) -> bool:
        return self._eg.converged and self._turns.gradient_epochs >= self._wanted_epochs

    def _split_parameters(self) -> tuple[list[tuple[str, Tensor]], list[Tensor]]:
        """The trainable parameters that EG owns, with their names, and the others."""
        named = [(name, parameter) for name, parameter in self.scorer.named_parameters() if parameter.requires_grad]
        owned = set(dict(named)) if self._head is None else set()
        for part in self._head or ():
            inside = [name for name, _ in named if name == part or name.startswith(f"{part}.")]
            if not inside:
                known = ", ".join(dict.fromkeys(name.partition(".")[0] for name, _ in named))
                raise InputError(f"head names {part!r}, but the scorer's trainable parts are {known}")
            owned.update(inside)
        return [pair for pair in named if pair[0] in owned], [
            parameter for name, parameter in named if name not in owned
        ]

    @contextmanager
    def _as_eg_needs_it(self) -> Iterator[None]:
        """Without dropout, and without a graph for the parameters that EG does not own."""
        training = [module for module in self.scorer.modules() if module.training]
        _, others = self._split_parameters()
        self.scorer.eval()
        for parameter in others:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for module in training:
                module.training = True
            for parameter in others:
                parameter.requires_grad_(True)

    def _plan_epoch(self) -> list[Array]:
        """The ids to load for each step. A step with nothing to do gets one example, which it does not use."""
        examples = self._examples
        if self._turns.by_gradient:
            self._plan = shuffled_batches(len(examples), examples.batch_size, self._ranks, self._seed, self._epoch)
        else:
            self._plan = [ids.numpy() for ids in self._eg.batches(examples.batch_size)]
        stand_in = np.zeros(1, np.int64)
        return [ids if len(ids) and number >= self._cursor else stand_in for number, ids in enumerate(self._plan)]

    def _batches(self) -> dict[str, int]:
        return {"size": self._examples.batch_size, "processes": self._ranks.size}

    def _set_gradients(self, inputs: object, gold: Tensor, ids: Array) -> Tensor:
        _, others = self._split_parameters()
        with seeded(self.device, self._seed, self._epoch, self._cursor, self._ranks.rank), torch.enable_grad():
            loss = self(inputs).loss(gold, self._settings["objective"]).mean() * min(len(ids), 1)
        for parameter, gradient in zip(others, torch.autograd.grad(loss, others, allow_unused=True)):
            parameter.grad = gradient
        self._ranks.average_gradients(others)
        return loss.detach()

    def _end_epoch(self) -> None:
        self._cursor = 0
        self._epoch += 1
        with self._as_eg_needs_it():
            if self._turns.by_gradient:
                self._eg.refresh(self._everything)
            self.report = report = self._eg.end_pass(self._everything)
        if self._turns.by_gradient:
            self._turns.after_gradient_epoch()
        else:
            self._turns.after_pass(report.converged, self._wanted_epochs)
        bounds = {"primal": report.primal, "dual": report.dual, "gap": report.gap}
        self.log_dict(bounds, prog_bar=True, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)
        self.trainer.should_stop |= self._is_done()

    def _everything(self) -> Iterator[tuple[Structure, Tensor, Array]]:
        examples = self._examples
        own = self._ranks.own(len(examples))
        batches = [own[begin : begin + examples.batch_size] for begin in range(0, len(own), examples.batch_size)]
        hooks = self._transfer_hooks
        for ids, batch in zip(batches, examples.load(batches, "certificate")):
            batch = hooks("on_before_batch_transfer")(self.trainer.precision_plugin.convert_input(batch), 0)
            batch = hooks("transfer_batch_to_device")(batch, self.device, 0)
            inputs, gold = hooks("on_after_batch_transfer")(batch, 0)
            yield self(inputs), gold, ids

    def _transfer_hooks(self, name: str) -> Callable[..., Any]:
        """The data module's if it overrides the hook, as for Lightning's own batches."""
        data = getattr(self.trainer, "datamodule", None)
        overridden = data is not None and not getattr(data, name).__qualname__.startswith("DataHooks.")
        return getattr(data if overridden else self, name)


class _Visits:
    """What the trainer iterates in place of the user's loader: the same kind of batches, in the module's order."""

    def __init__(self, examples: LoaderExamples, plan_epoch: Callable[[], list[Array]], processes: int) -> None:
        self.examples = examples
        self._plan_epoch = plan_epoch
        self._length = math.ceil(len(examples) / (processes * examples.batch_size))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[object]:
        yield from self.examples.load(self._plan_epoch(), "training")
