"""`EGModule` drives a `ScorerRun` from Lightning's hooks."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from pytorch_lightning import Callback
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves

from structeg.errors import InputError, as_whole, check_positive
from structeg.io import migrations
from structeg.io.state import Json
from structeg.lightning import trainer_state
from structeg.lightning.scoring import ScoringModule
from structeg.lightning.trainer_state import SolverSlot, check_flags, main_score
from structeg.models.custom.batches import LoaderExamples, without_half
from structeg.models.custom.model import model_of
from structeg.models.custom.training_set import ScorerSet, SplitNetwork, Store, ValidationCache
from structeg.models.options import ModelOptions, ObjectiveName, RouteName
from structeg.optim.ranks import Ranks
from structeg.structures.contract.base import Structure
from structeg.training.gradient import Schedule, clip_gradients
from structeg.training.options import Recipe, RunOptions
from structeg.training.scorer_run import Load, ScorerRun, Tuner

_DEV_NOISE = 0.002  # EG's head stays unless its dev score is lower than the optimizer's by more.


class EGModule(ScoringModule):
    """Trains a scorer by EG until the duality gap is below `tol`.

    A batch is (inputs, gold), (inputs, gold, weight), or a dict. In a dict `labels` is the gold, `weight` the weight,
    and the rest the inputs. An epoch is a pass of EG and its certificate. It logs `primal`, `dual` and `gap`. With a
    second loader it logs `val_loss`, `val_accuracy`, and the structure's usual score: `val_f1`, or `val_uas` and
    `val_las`. The trainer may be that of `lightning.pytorch` or of `pytorch_lightning`.

    `report` is the certificate of the scorer's present weights, and None until a pass of EG ends. A checkpoint from any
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
            zeros can pad. EG runs it once for each example.
        l1: the weight of an L1 term.
        head: the names of the scorer's submodules or parameters that EG owns; by default all. The scores must be linear
            in them, and they start at zero.
        optimizer: makes an optimizer, which trains all the parameters first. EG then trains the head again, from zero.
            If that is worse on the dev data, the optimizer's head is kept, and `report` is None. Without an optimizer,
            the backbone and the scorer's other parameters stay fixed.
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

    _run: ScorerRun  # from the first `fit` on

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
        super().__init__(scorer, backbone, objective, optimizer)
        check_positive("C", C)
        check_positive("tol", tol)
        if lr_scheduler is not None and (optimizer is None or not callable(lr_scheduler)):
            raise InputError("lr_scheduler needs an optimizer, and must make a scheduler from it; EG has no rate")
        if route not in ("auto", "general"):
            raise InputError(f"route must be auto or general, got {route!r}")
        if head is not None and not head:
            raise InputError("head names nothing for EG to train; GradientModule trains all by an optimizer")
        self._note_hyperparameters()
        self._options = ModelOptions(
            C=C,
            objective=cast(ObjectiveName, objective),
            tol=tol,
            l1=l1,
            dual_storage=dual_storage,
            route=cast(RouteName, route),
            finetune_epochs=0 if optimizer is None else as_whole("optimizer_epochs", optimizer_epochs),
        )
        self._seed = as_whole("seed", seed, 0)
        self._head = [head] if isinstance(head, str) else head
        self._make_optimizer = optimizer
        self._has_gradient_steps = optimizer is not None
        self._make_scheduler = lr_scheduler
        self._cache_bytes = as_whole("cache_bytes", cache_bytes, 0)
        self._is_being_verified = False
        if not self._network().others and optimizer is not None:
            raise InputError("the optimizer has no parameters, since EG owns them all; name EG's in head")

    # Training.

    @property
    def automatic_optimization(self) -> bool:
        """True only while the trainer checks its flags, as it refuses clipping and accumulation if this is False."""
        return self._is_being_verified

    @automatic_optimization.setter
    def automatic_optimization(self, _: bool) -> None:
        pass

    def configure_callbacks(self) -> list[Callback]:
        """Add no callbacks, but note that the trainer is about to verify its flags."""
        self._is_being_verified = True
        return []

    def setup(self, stage: str) -> None:
        self._is_being_verified = False
        if stage != "fit":
            return
        check_flags(self.trainer, self._make_optimizer is not None)
        self.report = None
        self._saved: Json | None = None  # what the run is to go on from
        if self._goes_on():
            self._saved = self._run_state() | {"optimizer_states": self._run.optimizer_states()}
        else:
            self._sharpness = None
            self._held_out = []

    def configure_optimizers(self) -> tuple[list[Optimizer], list[LRScheduler]]:
        """Make the run, which needs the modules on their device and with any checkpoint's weights."""
        examples = LoaderExamples(trainer_state.training_loader(self.trainer))
        if self._goes_on() and len(examples) != len(self._run.training_set):
            raise InputError("this trainer has trained on other examples; use a new Trainer")
        saved, self._saved = self._saved, None
        self._run = run = self._new_run(examples, saved)
        self._slot = SolverSlot()
        self._text_model = model_of(run.training_set.texts)
        if saved is not None:
            run.load(saved["progress"], saved["optimizer_states"])
            self.report = run.report
        self._tuned: Json | None = None if saved is None or run.turns.by_gradient else saved.get("tuned")
        self._has_started = False
        self._replace_loader()
        scheduler = None if run.tuner is None else run.tuner.schedule.scheduler
        return [self._slot, *run.optimizers], [] if scheduler is None else [scheduler]

    def on_train_start(self) -> None:
        if self.trainer.optimizers[0] is not getattr(self, "_slot", None):
            raise InputError("EGModule makes its own optimizers; give one for the other parameters as its optimizer")
        self._has_started = True
        self.trainer.should_stop |= self._run.done

    def on_train_epoch_start(self) -> None:
        if len(self._loader) != self._run.count_loads():  # The run has given up its shortcut.
            self._replace_loader()
            trainer_state.reload_training_loader(self.trainer)

    def training_step(self, batch: object, batch_idx: int) -> None:
        """Hand the batch to the run, take the step that it completes, and end the epoch after the last."""
        run = self._run
        ids, step, ends_step = self._loader.loads[batch_idx]
        if step is None:
            return
        is_last = batch_idx + 1 == self.trainer.num_training_batches
        self.report = None
        run.offer(batch, ids)
        if ends_step or is_last:
            run.step(step)
            if not run.turns.by_gradient:  # The trainer has seen the optimizer's steps itself.
                trainer_state.count_step(self.trainer)
        if is_last:
            self._end_epoch()

    def on_train_epoch_end(self) -> None:
        """Note the optimizer's head and its dev scores once it is trained, and hold EG's against them at the end."""
        run = self._run
        if run.tuner is None or run.turns.by_gradient:
            return
        scores = {name: float(value) for name, value in self.trainer.callback_metrics.items() if name[:4] == "val_"}
        metric = main_score(scores)
        if not run.has_stepped:
            head = [parameter.detach().to("cpu", copy=True) for _, parameter in run.network.head]
            self._tuned = {"head": head, "scores": scores, "sharpness": self._updated_sharpness(), "is_kept": False}
        elif self._tuned is not None and metric in self._tuned["scores"]:
            self._tuned["is_kept"] = scores[metric] < self._tuned["scores"][metric] - _DEV_NOISE
            if run.done:
                self._keep_better_head()

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Clip here, since the trainer has now unscaled the gradients."""
        clip_gradients(self._run.network.parameters, self._run.run_options)

    def on_train_end(self) -> None:
        self._finish()

    def on_fit_end(self) -> None:
        """Free the caches, and warn if training has not converged."""
        run = self._run
        if not self._has_started and run.solver.passes:  # The trainer's limits left nothing to do.
            self.to(self.trainer.strategy.root_device)
            self._finish()
            self.cpu()
        run.training_set.cache = run.training_set.dev_cache = None
        if not self.trainer.is_global_zero:
            return
        if self._tuned is not None and self._tuned["is_kept"]:
            message = "EG's head is worse on the dev data, so the module keeps the optimizer's and has no certificate"
            logging.getLogger("structeg").warning(message)
        if run.turns.by_gradient or not run.solver.converged:
            reached = "with no certificate" if self.report is None else f"at a gap of {self.report.gap:.3g}"
            cause, remedy = trainer_state.why_stopped(self.trainer)
            message = f"{cause} stopped training after {run.epoch} passes, not converged to tol {self._options.tol:g}"
            warnings.warn(f"{message}, {reached}; {remedy} to go on", RuntimeWarning, stacklevel=2)

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: Json) -> None:
        """Add the run's state and the solver's."""
        if self._is_training() and not self.trainer.enable_validation:
            self._calibrate()
        super().on_save_checkpoint(checkpoint)
        if hasattr(self, "_run"):
            checkpoint["eg_module"] |= self._run_state()
            if checkpoint.get("optimizer_states"):
                solver = self._run.solver
                checkpoint["optimizer_states"][0] = solver.state_dict(solver.gather_shares())

    def on_load_checkpoint(self, checkpoint: Json) -> None:
        """When training resumes, keep the run's state until the run is made."""
        is_resuming = self._trainer is not None and self.trainer.state.fn == "fit"
        migrations.upgrade_eg_module(checkpoint, self.trainer.accumulate_grad_batches if is_resuming else 1)
        super().on_load_checkpoint(checkpoint)
        saved = checkpoint.get("eg_module", {})
        if not is_resuming:
            return
        if "progress" not in saved or "optimizer_states" not in checkpoint:
            raise InputError(f"{self.trainer.ckpt_path} is not a checkpoint of EGModule's training")
        self._saved = saved | {"optimizer_states": checkpoint["optimizer_states"]}
        checkpoint["optimizer_states"] = []  # The run loads them.
        checkpoint.pop("loops", None)
        checkpoint["state_dict"]["_extra_state"] = None  # The report must be measured again, on this data.
        trainer_state.set_progress(self.trainer, saved["progress"]["epoch"], checkpoint["global_step"])

    def __getstate__(self) -> Json:
        of_a_fit = "_run", "_slot", "_loader", "_saved", "_tuned"
        return {name: value for name, value in super().__getstate__().items() if name not in of_a_fit}

    # Internals.

    def _network(self) -> SplitNetwork:
        return SplitNetwork(self.scorer, self.backbone, self._head, forward=self, encode=self._encode_for_run)

    def _goes_on(self) -> bool:
        """Tell whether this trainer has fitted this module before. It keeps its count of epochs, so the run goes on."""
        return hasattr(self, "_slot") and self._slot in self.trainer.optimizers

    def _run_state(self) -> Json:
        """Return what a resume needs, beside the optimizers' states. The solver's state is for one route."""
        run = self._run
        spares = run.run_options.recipe.spares_held_out
        is_plain = run.shortcut is not None or (run.turns.by_gradient and run.options.route == "auto")
        return {"progress": run.state(), "is_plain": is_plain, "spares": spares, "tuned": self._tuned}

    def _new_run(self, examples: LoaderExamples, saved: Json | None) -> ScorerRun:
        """Make the run for this trainer, on the route and with the recipe of a `saved` one."""
        trainer = self.trainer
        ranks = Ranks(torch.distributed.group.WORLD if trainer.world_size > 1 else None, trainer.strategy.root_device)
        new_store = partial(Store, self._cache_bytes, str(trainer.default_root_dir))
        training_set = ScorerSet(self._network(), examples, ranks, partial(trainer_state.transferred, self), new_store)
        needs_held_out = training_set.texts is not None and not trainer.enable_validation  # to calibrate
        run_options = RunOptions(
            self._seed,
            examples.batch_size,
            ranks,
            gradient_clip_val=trainer.gradient_clip_val,
            gradient_clip_algorithm=trainer.gradient_clip_algorithm,
            accumulate_grad_batches=trainer.accumulate_grad_batches,
            recipe=Recipe(spares_held_out=needs_held_out and (saved is None or saved["spares"])),
        )
        options = self._options
        if saved is not None:
            options = replace(options, route="auto" if saved["is_plain"] else "general")
        tuner = self._run.tuner if self._goes_on() else self._new_tuner(training_set.network)
        return ScorerRun(training_set, options, run_options, tuner)

    def _new_tuner(self, network: SplitNetwork) -> Tuner | None:
        """Make the optimizer of the epochs by gradient, if there is to be one."""
        if self._make_optimizer is None:
            return None
        optimizer = self._make_optimizer(network.parameters)
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        return Tuner(
            optimizer,
            Schedule(optimizer, self._make_scheduler),
            scaled=scaler.scale if scaler else lambda loss: loss,
            step=lambda: tree_leaves(self.optimizers())[1].step(),
            metrics=lambda: self.trainer.callback_metrics,
        )

    def _replace_loader(self) -> None:
        self._loader = _Loader(self._run)
        trainer_state.replace_training_loader(self.trainer, self._loader)

    def _end_epoch(self) -> None:
        """End the run's pass, log its certificate, and stop the trainer if the run is done."""
        run = self._run
        if run.turns.by_gradient or not run.solver.passes:  # The head has changed since it was calibrated.
            self._sharpness = None
        run.end_pass()
        if run.epoch == self.trainer.max_epochs:
            run.confirm()
        self.report = run.report
        self.log_dict(run.metrics(), prog_bar=True, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)
        self.trainer.should_stop |= run.done

    def _finish(self) -> None:
        self._run.keep_certified()
        self.report = self._run.report
        self._calibrate()
        self._keep_better_head()

    @torch.no_grad()
    def _keep_better_head(self) -> None:
        """Put the optimizer's head back, with its scores and its calibration, if EG's is worse on the dev data."""
        if self._tuned is None or not self._tuned["is_kept"]:
            return
        for (_, parameter), value in zip(self._run.network.head, self._tuned["head"]):
            parameter.copy_(value)
        self.report = None
        self._held_out = []
        self._sharpness = self._tuned["sharpness"]
        self.trainer.callback_metrics.update(
            {name: torch.tensor(value) for name, value in self._tuned["scores"].items()}
        )

    def _is_training(self) -> bool:
        """Tell whether a fit is under way, so that the training examples are at hand."""
        return hasattr(self, "_run") and self.trainer.state.fn == "fit" and not self.trainer.state.finished

    def _calibrate(self) -> None:
        """Give a model that no validation has calibrated the scores of held-out examples."""
        if self._text_model is not None and self._updated_sharpness() is None:
            self._held_out = self._run.held_out_scores()
            if not self._held_out:
                self._sharpness = self._text_model.sharpness_for([], self._objective)

    def _score(self, outputs: object) -> Structure:
        """Run the scorer. Over a backbone it has no mixed precision."""
        if self.backbone is None:
            return self.scorer(outputs)
        with torch.autocast(self.device.type, enabled=False):
            return self.scorer(outputs)

    def _encode(self, inputs: object) -> object:
        return without_half(super()._encode(inputs))

    def _encode_for_run(self, inputs: object) -> object:
        """Run the backbone in the trainer's precision, also outside a step."""
        with self.trainer.precision_plugin.forward_context():
            return self._encode(inputs)

    def _dev_cache(self) -> ValidationCache | None:
        return self._run.training_set.dev_cache if self._is_training() else None


class _Loader:
    """What the trainer iterates in place of the user's loader: the same kind of batches, in the run's order."""

    def __init__(self, run: ScorerRun) -> None:
        self.run = run
        self.loads: list[Load] = []  # of the present epoch
        self._length = run.count_loads()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[object]:
        """Plan the epoch and load its batches. Where the run needs no examples, the first one stands in."""
        self.loads = self.run.loads()
        batches = [load.ids if len(load.ids) else np.zeros(1, np.int64) for load in self.loads]
        yield from self.run.training_set.examples.load(batches, "training")
