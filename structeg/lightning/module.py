"""EG as a Lightning module."""

import logging
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves

from structeg.arrays import Array
from structeg.errors import InputError, as_whole, check_positive
from structeg.io import migrations
from structeg.io.state import Json
from structeg.lightning import trainer_state
from structeg.lightning.batches import Labelled, labelled
from structeg.lightning.cache import Store, ValidationCache
from structeg.lightning.calibration import held_out_scores, sharpness_for, train_on_matrix, train_scorer
from structeg.lightning.data import TaggingDataModule
from structeg.lightning.descent import Descent
from structeg.lightning.examples import LoaderExamples, Visits
from structeg.lightning.flags import check_flags
from structeg.lightning.ownership import held_fixed, split_parameters
from structeg.lightning.packages import PACKAGES
from structeg.lightning.plain import layers_of, measured_primal, recognise
from structeg.lightning.run_optimizer import RunEG
from structeg.lightning.scoring import ScoringModule
from structeg.lightning.source import Source, transferred
from structeg.lightning.tagged import Featuriser
from structeg.models.options import ModelOptions
from structeg.models.training_set import left_unseen
from structeg.nn.reduction import reduced
from structeg.optim.eg import EG
from structeg.optim.optimizer import audit, put_parameters_back, solver_of
from structeg.optim.ranks import Ranks
from structeg.optim.solver import full_precision
from structeg.report import Report
from structeg.structures.contract.base import Structure
from structeg.structures.contract.objectives import objective_named
from structeg.training.options import RunOptions
from structeg.training.runs.dual import DualRun
from structeg.training.runs.turns import Turns, seeded, shuffled_batches

_FEWEST_STEPS = 16  # of a pass over a feature matrix. Lightning spends a millisecond on each.
_SHARED_BATCH = 512  # the most examples of such a step, for all processes together
_MISMATCH = 1e-6, 1e-4  # of a shortcut's primal beside the scorer's own: `tol` is allowed, within these bounds
_OBJECTS = ["scorer", "backbone", "optimizer", "lr_scheduler"]


class EGModule(ScoringModule):
    """Trains a scorer by EG until the duality gap is below `tol`.

    A batch is (inputs, gold), (inputs, gold, weight), or a dict. In a dict `labels` is the gold, `weight` the weight,
    and the rest the inputs. An epoch is a pass of EG and its certificate. It logs `primal`, `dual` and `gap`. With a
    second loader it logs `val_loss`, `val_accuracy`, and the structure's usual score: `val_f1`, or `val_uas` and
    `val_las`. The trainer may be that of `lightning.pytorch` or of `pytorch_lightning`.

    `report` is the certificate of the scorer's present weights, and None in the middle of a pass. A checkpoint from any
    step resumes exactly. Calling `fit` again with the same trainer continues, and a new trainer starts from zero.

    The data set must be indexable, give the same example each time, and be sampled without replacement. An example's
    scores must not depend on its padding, so a recurrent layer needs packed sequences. Mixed precision applies only to
    the backbone. It refuses `16-true`, `bf16-true`, strategies that shard the model, `overfit_batches` and
    `reload_dataloaders_every_n_epochs`. The trainer's clipping and accumulation apply to the `optimizer`.

    Args:
        scorer: maps a batch's inputs to a structure, such as a `LinearChain`. EG runs it in eval mode.
        C: the weight of the losses.
        objective: hinge, log or softmax_margin.
        tol: the relative duality gap at which to stop.
        backbone: maps the inputs to what the scorer takes: a tensor, or a tuple or dict of them, batch first, which
            zeros can pad. It runs once for each example, and again after each epoch of the `optimizer`.
        l1: the weight of an L1 term.
        head: the names of the scorer's submodules or parameters that EG owns; by default all. The scores must be linear
            in them, and they start at zero.
        optimizer: makes an optimizer for the backbone's parameters and the scorer's others. It takes turns with EG.
            Without one, they stay fixed.
        optimizer_epochs: how many epochs that optimizer gets.
        lr_scheduler: makes a scheduler for it, which steps after each of those epochs. It may also make a dict of
            `scheduler`, `interval` and `monitor`, as `configure_optimizers` does.
        seed: for the order of visits.
        dual_storage: cpu, or a folder for a memory-mapped file; by default the duals are beside the parameters.
        cache_bytes: the backbone's outputs stay in memory up to this size. The rest are mapped from a temporary file
            in the trainer's `default_root_dir`.
        route: with `general`, EG calls the scorer at every step. With `auto` it does not if the scorer is a sum of
            `Linear` and `SparseLinear` layers under a `CRF`, and then trains nearly as fast as the built-in tagger.
            The scorer must still give the reported primal at the end, or training goes on as with `general`.
    """

    def __init__(
        self,
        scorer: nn.Module,
        C: float = 1.0,
        objective: str = "hinge",
        tol: float = 1e-3,
        *,
        backbone: nn.Module | None = None,
        l1: float = 0.0,
        head: list[str] | None = None,
        optimizer: Callable[[Iterable], Optimizer] | None = None,
        optimizer_epochs: int = 3,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        seed: int = 0,
        dual_storage: str | None = None,
        cache_bytes: int = 2**31,
        route: str = "auto",
    ) -> None:
        super().__init__()
        for name, module in (("scorer", scorer), ("backbone", backbone or scorer)):
            if not isinstance(module, nn.Module):
                raise InputError(f"{name} must be a torch.nn.Module, got {type(module).__name__}")
        check_positive("C", C)
        check_positive("tol", tol)
        objective_named(objective)
        if isinstance(optimizer, Optimizer):
            raise InputError("optimizer must make one from parameters, as functools.partial(torch.optim.Adam) does")
        if lr_scheduler is not None and (optimizer is None or not callable(lr_scheduler)):
            raise InputError("lr_scheduler needs an optimizer, and must make a scheduler from it; EG has no rate")
        if route not in ("auto", "general"):
            raise InputError(f"route must be auto or general, got {route!r}")
        for package in [each for each in PACKAGES if trainer_state.is_built_by_cli(each)] or PACKAGES[:1]:
            ignored = [] if trainer_state.is_built_by_cli(package) else _OBJECTS
            package.LightningModule.save_hyperparameters(self, ignore=ignored, logger=False)
        self.scorer = scorer
        self.backbone = backbone
        self.scores = nn.ModuleDict()
        self.report: Report | None = None  # of the scorer's present weights; None in the middle of a pass
        self._settings = {"C": C, "objective": objective, "tol": tol, "l1": l1, "dual_storage": dual_storage}
        self._seed = as_whole("seed", seed, 0)
        self._head = [head] if isinstance(head, str) else head
        self._make_optimizer = optimizer
        self._make_scheduler = lr_scheduler
        self._wanted_epochs = 0 if optimizer is None else as_whole("optimizer_epochs", optimizer_epochs)
        self._cache_bytes = as_whole("cache_bytes", cache_bytes, 0)
        self._route = route
        self._is_being_verified = False
        _, others = self._split_parameters()
        if optimizer is not None and not others:
            raise InputError("the optimizer has no parameters, since EG owns them all; name EG's in head")

    # Training.

    @property
    def automatic_optimization(self) -> bool:
        """It is manual. But Lightning refuses clipping and accumulation for that, which this module does itself."""
        return self._is_being_verified

    @automatic_optimization.setter
    def automatic_optimization(self, _: bool) -> None:
        pass

    def configure_callbacks(self) -> list[Any]:
        """The last hook before the trainer verifies its flags."""
        self._is_being_verified = True
        return []

    def setup(self, stage: str) -> None:
        self._is_being_verified = False
        self._validation_cache = None
        if stage != "fit":
            return
        trainer = self.trainer
        check_flags(trainer, self._make_optimizer is not None)
        group = torch.distributed.group.WORLD if trainer.world_size > 1 else None
        self._ranks = Ranks(group, trainer.strategy.root_device)
        self._cursor = 0  # the steps of this epoch that are done
        self._plan: list[Array] = []
        self._saved_batches = None
        self._has_started = False
        self._confirmed: Report | None = None  # the latest report of a shortcut that the scorer has borne out
        self.report = None
        if not self._goes_on():
            self._sharpness = None
            self._spares_held_out = True
            self._turns = Turns()
            self._epoch = 0
            self._may_be_plain = self._route == "auto"

    def configure_optimizers(self) -> Any:
        trainer = self.trainer
        examples = LoaderExamples(trainer_state.training_loader(trainer))
        self._source = Source(examples, self._ranks, partial(transferred, self))
        self._featuriser = getattr(examples.loader.dataset, "featuriser", None)
        goes_on = self._goes_on()
        if goes_on and len(examples) != len(solver_of(self._eg).problem.duals):
            raise InputError("this trainer has trained on other examples; use a new Trainer")
        run = self._read_features(self._eg if goes_on else None)
        self._may_be_plain = run is not None
        self._replace_loader()
        if not goes_on:
            self._optimizers = self._new_optimizers(run)
        has_scheduler = self._descent is not None and self._descent.scheduler is not None
        return self._optimizers, [self._descent.scheduler] if self._descent and has_scheduler else []

    def on_train_start(self) -> None:
        self._has_started = True
        if self._saved_batches != self._batches():  # The pass has other batches, so it starts again.
            self._cursor = 0
        self._check_resumed()
        self.trainer.should_stop |= self._is_done()

    def on_train_epoch_start(self) -> None:
        if self._steps != self._count_steps():  # The shortcut has been given up.
            self._replace_loader()
            trainer_state.reload_training_loader(self.trainer)

    def training_step(self, batch: object, batch_idx: int) -> None:
        if batch_idx < self._cursor:  # It was done before the resume.
            return
        ids = self._plan[batch_idx]
        is_last = batch_idx + 1 == self.trainer.num_training_batches
        self.report = None
        if not self._turns.by_gradient:
            self._step_by_eg(batch, ids)
        elif not self._step_by_gradient(labelled(batch), ids, batch_idx, is_last):
            return  # A checkpoint holds no gradients, so a resumed run makes these again.
        self._cursor = batch_idx + 1
        if is_last:
            self._end_epoch()

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self._descent is not None and optimizer is self._descent.optimizer:
            self._descent.clip(self.trainer)

    def on_train_end(self) -> None:
        self._keep_certified()
        self._calibrate()

    def on_fit_end(self) -> None:
        self._validation_cache = None
        if not self._has_started and solver_of(self._eg).passes:  # The trainer's limits left nothing to do.
            self.to(self.trainer.strategy.root_device)
            self._check_resumed()
            self._keep_certified()
            self._calibrate()
            self.cpu()
        self._source.cache = None
        if not self._is_done() and self.trainer.is_global_zero:
            reached = "with no certificate" if self.report is None else f"at a gap of {self.report.gap:.3g}"
            message = f"the trainer stopped after {self._epoch} passes, not converged to tol {self._settings['tol']:g}"
            warnings.warn(f"{message}, {reached}; raise max_epochs to go on", RuntimeWarning, stacklevel=2)

    # Checkpoints. Lightning saves the optimizers' states.

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *arguments: Any, **options: Any) -> Self:
        """Give the `scorer`, and the `backbone` if there is one. A `LightningCLI`'s checkpoint can make both itself."""
        if "scorer" in options:
            options = dict.fromkeys([*_OBJECTS, "_instantiator"]) | options
        else:  # This one is allowed for either package's checkpoints.
            options = {"_instantiator": "pytorch_lightning.cli.instantiate_module"} | options
        return super().load_from_checkpoint(checkpoint_path, *arguments, **options)

    def on_save_checkpoint(self, checkpoint: Json) -> None:
        saved: Json = {"version": migrations.CHECKPOINT_VERSION}
        if self._featuriser is not None:
            if self._is_training() and not self.trainer.enable_validation:
                self._calibrate()
            saved |= {"features": self._featuriser.saved(), "sharpness": self._calibrated()}
        if hasattr(self, "_source"):
            saved |= {"epoch": self._epoch, "cursor": self._cursor, "turns": asdict(self._turns)}
            saved |= {"batches": self._batches(), "is_plain": self._may_be_plain, "spares": self._spares_held_out}
        checkpoint["eg_module"] = saved

    def on_load_checkpoint(self, checkpoint: Json) -> None:
        migrations.upgrade_eg_module(checkpoint)
        saved = checkpoint.get("eg_module", {})
        self._take_features(saved.get("features"))
        self._sharpness = saved.get("sharpness")
        if self._trainer is None or self.trainer.state.fn != "fit":
            return
        if "epoch" not in saved:
            raise InputError(f"{self.trainer.ckpt_path} is not a checkpoint of EGModule's training")
        self._may_be_plain = saved.get("is_plain", False)  # The optimizer's state is for one route.
        self._spares_held_out = saved["spares"]
        self._epoch = saved["epoch"]
        self._cursor = saved["cursor"]
        self._turns = Turns(**saved["turns"])
        self._saved_batches = saved["batches"]
        checkpoint.pop("loops", None)
        checkpoint["state_dict"]["_extra_state"] = None  # The report must be measured again, on this data.
        trainer_state.set_progress(self.trainer, self._epoch, checkpoint["global_step"])

    def get_extra_state(self) -> Json | None:
        return None if self.report is None else self.report.as_dict()

    def set_extra_state(self, state: Json | None) -> None:
        self.report = None if state is None else Report(**state)

    def __getstate__(self) -> Json:
        of_a_fit = "_source", "_ranks", "_optimizers", "_descent", "_layers"
        state = {name: value for name, value in super().__getstate__().items() if name not in of_a_fit}
        return state | {"_validation_cache": None}

    # Internals.

    @property
    def _eg(self) -> EG:
        eg = self.trainer.optimizers[0]
        if not isinstance(eg, EG):
            raise InputError("EGModule makes its own optimizers; give one for the other parameters as its optimizer")
        return eg

    def _goes_on(self) -> bool:
        """Whether this trainer has fitted this module before. It keeps its count of epochs, so EG keeps its state."""
        earlier = self.trainer.optimizers[:1]
        return bool(earlier) and earlier[0] is getattr(self, "_optimizers", [None])[0]

    def _take_features(self, saved: Json | None) -> None:
        if saved is not None:
            self._featuriser = Featuriser.from_saved(saved)
            data = getattr(self._trainer, "datamodule", None)
            if isinstance(data, TaggingDataModule):
                data.adopt(self._featuriser)

    def _read_features(self, eg: EG | None) -> DualRun | None:
        """Run the backbone. For a plain scorer, return the run that trains it, which replaces that of `eg`."""
        store = Store(self._cache_bytes, str(self.trainer.default_root_dir))
        own, _ = self._split_parameters()
        self._layers = layers_of(self.scorer, [parameter for _, parameter in own]) if self._may_be_plain else None
        with self._as_eg_needs_it(), full_precision(self.device.type):
            if self.backbone is not None:
                self._source.encode(self._encode, self.scorer, store)
                self._validation_cache = ValidationCache(store)
            found = self._layers and recognise(self.scorer, self._layers, self._source.in_bulk(), self._ranks, store)
        if not found:
            if isinstance(eg, RunEG):
                raise InputError("the scorer's outputs are no longer those of its layers, or no longer finite")
            return None
        batch_size = None if self.device.type != "cpu" else self._source.examples.batch_size
        run = DualRun(found, ModelOptions(**self._settings), RunOptions(self._seed, batch_size, self._ranks))
        if isinstance(eg, RunEG):
            eg.replace_run(run)
        return run

    def _new_optimizers(self, run: DualRun | None) -> list[Optimizer]:
        _, others = self._split_parameters()
        eg = self._new_eg(run)
        self._descent = self._make_optimizer and Descent(self._make_optimizer(others), self._make_scheduler)
        return [eg] if self._descent is None else [eg, self._descent.optimizer]

    def _new_eg(self, run: DualRun | None) -> EG:
        if run is None:
            own, _ = self._split_parameters()
            count = len(self._source.examples)
            eg = EG(own, count, **self._settings, seed=self._seed, process_group=self._ranks.group)
            put_parameters_back(eg)  # Much can still be refused before the first step.
        else:
            eg = RunEG(run)
        eg.param_groups[0] |= {"lr": 0.0, "weight_decay": 1.0}  # LearningRateMonitor reads them from every optimizer.
        return eg

    def _replace_loader(self) -> None:
        self._steps = self._count_steps()
        trainer_state.replace_training_loader(
            self.trainer, Visits(self._source.examples, self._plan_epoch, self._steps)
        )

    def _count_steps(self) -> int:
        return math.ceil(len(self._source.examples) / (self._ranks.size * self._step_size()))

    def _step_size(self) -> int:
        """On a feature matrix the examples are updated one by one, so a larger step only spares Lightning's time."""
        examples = self._source.examples
        if not self._may_be_plain or self._make_optimizer is not None or self.device.type != "cpu":
            return examples.batch_size
        size = math.ceil(len(examples) / _FEWEST_STEPS)
        return max(examples.batch_size, size if self._ranks.size == 1 else min(size, _SHARED_BATCH // self._ranks.size))

    def _step_by_eg(self, loaded: object, ids: Array) -> None:
        wrapped = tree_leaves(self.optimizers())[0]
        if getattr(self.trainer.precision_plugin, "scaler", None):  # It insists on gradients.
            wrapped = self._eg
            trainer_state.count_step(self.trainer)
        if isinstance(self._eg, RunEG) or not len(ids):
            wrapped.step(lambda: None, ids=ids)
            return
        cache = self._source.cache
        inputs, gold, weight = labelled(loaded) if cache is None else cache.batch(ids)
        with self._as_eg_needs_it():
            wrapped.step(lambda: self.scorer(inputs), gold=gold, ids=ids, sample_weight=weight)

    def _step_by_gradient(self, batch: Labelled, ids: Array, number: int, is_last: bool) -> bool:
        """Returns whether the optimizer has stepped."""
        assert self._descent is not None
        with seeded(self.device, self._seed, self._epoch, number, self._ranks.rank), torch.enable_grad():
            losses = self(batch.inputs).loss(batch.gold, self._settings["objective"])
            loss = reduced(losses, "mean", batch.weight, lambda: losses) * min(len(ids), 1)
            self._descent.accumulate(loss, self.trainer)
        if (number + 1) % self.trainer.accumulate_grad_batches and not is_last:
            return False
        self._descent.step(tree_leaves(self.optimizers())[1], self.trainer, self._ranks)
        return True

    def _check_resumed(self) -> None:
        """Hold what earlier passes have left against this data. Any duals are a valid start for other data."""
        solver = solver_of(self._eg)
        if self._settings["C"] != solver.problem.C:
            saved, own = solver.problem.C, self._settings["C"]
            raise InputError(f"the checkpoint was saved with C {saved:g}, and cannot resume with {own:g}")
        if isinstance(self._eg, RunEG):
            self._eg.confirm_sample_weights()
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
            self._set_layers()
        self._take_report(is_last=False)

    def _set_layers(self) -> None:
        """A plain scorer's parameters follow the feature matrix's weights."""
        if isinstance(self._eg, RunEG) and self._layers is not None and solver_of(self._eg).passes:
            best = solver_of(self._eg).bounds.certificate.best
            if best is not None:
                self._layers.assign(best.view(self._eg.run.training_set.parameter.shape))

    def _others_have_moved(self) -> bool:
        """Since the last certificate, of the parameters that EG does not own."""
        return self._turns.by_gradient and self._cursor > 0

    def _keep_certified(self) -> None:
        if solver_of(self._eg).problem.duals.visited.any() or solver_of(self._eg).passes:
            solver_of(self._eg).set_parameters_to_certified()
            self._set_layers()
            self._take_report(is_last=True)

    def _take_report(self, is_last: bool) -> None:
        """Take EG's report. A shortcut's claim of convergence, and its last report, must hold for the scorer itself."""
        self.report = report = None if self._others_have_moved() else self._eg.report
        is_shortcut = isinstance(self._eg, RunEG)
        if not is_shortcut or report is None or report == self._confirmed or not (report.converged or is_last):
            return
        assert self._layers is not None
        with self._as_eg_needs_it(), full_precision(self.device.type):
            primal = measured_primal(self.scorer, self._layers, self._source.in_bulk(), solver_of(self._eg).problem)
        if math.isclose(primal, report.primal, rel_tol=np.clip(self._settings["tol"], *_MISMATCH), abs_tol=1e-9):
            self._confirmed = report
            return
        message = "the scorer has the objective %.6g where its layers alone have %.6g, so EG now calls it at every step"
        logging.getLogger("structeg").warning(message, primal, report.primal)
        self.report = replace(report, primal=primal, dual=0.0, gap=1.0, converged=False)
        self._may_be_plain = False
        self._cursor = 0
        self._optimizers[0] = self._new_eg(None)
        self.trainer.strategy.optimizers = self._optimizers

    def _is_training(self) -> bool:
        """Whether a fit is under way, so that the training examples are at hand."""
        return hasattr(self, "_source") and self.trainer.state.fn == "fit" and not self.trainer.state.finished

    def _calibrate(self) -> None:
        """Give a tagger that no validation has calibrated its sharpness from held-out examples."""
        if self._featuriser is None or self._calibrated() is not None:
            return
        head, _ = self._split_parameters()
        if isinstance(self._eg, RunEG) and self._layers is not None:
            train = partial(train_on_matrix, self._eg.run, self._layers)
        else:
            train = partial(train_scorer, self.scorer, head, self._source, self._settings, self._seed)
        parameters = [parameter for _, parameter in head]
        with self._as_eg_needs_it(), torch.inference_mode(False), full_precision(self.device.type):
            scored = held_out_scores(self.scorer, parameters, self._source, self._seed, self._unseen(), train)
        self._sharpness = sharpness_for(self._featuriser, scored, self._settings["objective"])

    def _unseen(self) -> Array:
        """The examples that the optimizer leaves out, so that they can calibrate a tagger that has no dev data."""
        is_needed = self._featuriser is not None and self._wanted_epochs > 0 and not self.trainer.enable_validation
        return left_unseen(len(self._source.examples) if is_needed and self._spares_held_out else 0, self._seed)

    def _is_done(self) -> bool:
        return self._eg.converged and self._turns.gradient_epochs >= self._wanted_epochs

    def _split_parameters(self) -> tuple[list[tuple[str, Tensor]], list[Tensor]]:
        return split_parameters(self.scorer, self.backbone, self._head)

    def _as_eg_needs_it(self) -> AbstractContextManager[None]:
        _, others = self._split_parameters()
        return held_fixed(self, others)

    def _plan_epoch(self) -> list[Array]:
        """The ids to load for each step. A step that needs none gets one example, which it does not use."""
        examples = self._source.examples
        eg = self._eg
        if self._turns.by_gradient:
            self._plan = shuffled_batches(
                len(examples), examples.batch_size, self._ranks, self._seed, self._epoch, self._unseen()
            )
        elif isinstance(eg, RunEG):
            self._plan = eg.plan(self._step_size(), math.ceil(len(examples) / self._step_size()))
        else:
            self._plan = [ids.numpy() for ids in eg.batches(examples.batch_size)]
        loads = self._turns.by_gradient or not (isinstance(eg, RunEG) or self._source.cache is not None)
        first = self._cursor if loads else len(self._plan)
        return [ids if len(ids) and n >= first else np.zeros(1, np.int64) for n, ids in enumerate(self._plan)]

    def _batches(self) -> dict[str, int]:
        return {"size": self._source.examples.batch_size, "processes": self._ranks.size}

    def _end_epoch(self) -> None:
        self._cursor = 0
        self._epoch += 1
        if self._turns.by_gradient:
            self._read_features(self._eg)
            self._sharpness = None
        with self._as_eg_needs_it():
            if self._turns.by_gradient:
                self._eg.refresh(self._everything)
            self._eg.end_pass(self._everything)
        self._set_layers()
        self._take_report(is_last=self._epoch == self.trainer.max_epochs)
        report = self.report
        assert report is not None
        bounds = {"primal": report.primal, "dual": report.dual, "gap": report.gap}
        self.log_dict(bounds, prog_bar=True, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)
        if self._turns.by_gradient and self._descent is not None:
            self._descent.schedule("epoch", self.trainer)
            self._turns.after_gradient_epoch()
        else:
            self._turns.after_pass(report.converged, self._wanted_epochs)
        self.trainer.should_stop |= self._is_done()

    def _everything(self) -> Iterator[tuple[Structure, Tensor, Array, Json]]:
        for ids, (inputs, gold, weight) in self._source:
            yield self.scorer(inputs), gold, ids, {"sample_weight": weight}
