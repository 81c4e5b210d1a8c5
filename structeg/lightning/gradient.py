"""`GradientModule` is an ordinary Lightning module, with automatic optimization."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from structeg.errors import InputError, check_positive
from structeg.io.state import Json
from structeg.lightning import trainer_state
from structeg.lightning.scoring import ScoringModule
from structeg.models.custom.batches import evidence_in, inputs_of, labelled, losses_of
from structeg.models.custom.examples import WithoutHeldOut
from structeg.models.custom.model import Scored, model_of
from structeg.models.custom.network import AddsVectors, evaluating
from structeg.nn.sparse import use_sparse_gradients
from structeg.structures.common.objectives import reduced


class GradientModule(ScoringModule):
    """Trains any scorer by any torch optimizer, also on incomplete labels.

    It takes the same batches as `EGModule` and logs the same scores on dev data, and `train_loss`. Mixed precision,
    clipping, accumulation and the strategy are the trainer's. Without dev data, a data module of structeg's keeps a
    tenth of its sentences out of training, and 400 at most, to calibrate the confidences.

    Args:
        scorer: maps a batch's inputs to a structure, such as a `LinearChain`.
        optimizer: makes an optimizer from the parameters; by default AdamW.
        lr_scheduler: makes a scheduler from the optimizer, which steps after each epoch. It may also make a dict, as
            `configure_optimizers` does.
        backbone: maps the inputs to what the scorer takes. It trains too.
        objective: log, hinge or softmax_margin.
        encoder_lr: the rate for the parameters of a `WordEncoder`, which the optimizer's would ruin. With 0 they stay.
    """

    _needs_held_out = True  # A data module without dev data spares some of its sentences for it.

    def __init__(
        self,
        scorer: nn.Module,
        optimizer: Callable[[Iterable], Optimizer] | None = None,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        backbone: nn.Module | None = None,
        objective: str = "log",
        *,
        encoder_lr: float = 2e-5,
    ) -> None:
        super().__init__(scorer, backbone, objective, optimizer)
        if lr_scheduler is not None and not callable(lr_scheduler):
            raise InputError("lr_scheduler must make a scheduler from the optimizer, as a functools.partial does")
        if encoder_lr != 0:
            check_positive("encoder_lr", encoder_lr)
        self._note_hyperparameters()
        self._make_optimizer = optimizer
        self._make_scheduler = lr_scheduler
        self._encoder_lr = encoder_lr
        for encoder in self._encoders():
            encoder.freeze(wholly=encoder_lr == 0)

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if trainer.gradient_clip_val or trainer.world_size > 1 or trainer.precision != "32-true":
            use_sparse_gradients(self, False)  # Clipping, averaging and unscaling need dense ones.

    def configure_optimizers(self) -> Json:  # type: ignore[override]
        """Make the optimizer and the scheduler. An encoder's parameters are a group of their own."""
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        of_encoders = {parameter for encoder in self._encoders() for parameter in encoder.parameters()}
        if not trained:
            raise InputError("the scorer has no parameters to train")
        groups: list[Json] = [
            {"params": [parameter for parameter in trained if parameter not in of_encoders]},
            {"params": [parameter for parameter in trained if parameter in of_encoders], "lr": self._encoder_lr},
        ]
        optimizer = (self._make_optimizer or self._adamw)(groups if groups[1]["params"] else trained)
        if self._make_scheduler is None:
            return {"optimizer": optimizer}
        made = self._make_scheduler(optimizer)
        settings: Json = made if isinstance(made, dict) else {"scheduler": made}
        if isinstance(scheduler := settings.get("scheduler"), ReduceLROnPlateau):
            usual = "val_loss" if self.trainer.enable_validation else "train_loss"
            settings = {"monitor": getattr(scheduler, "monitor", usual)} | settings
        return {"optimizer": optimizer, "lr_scheduler": settings}

    def on_train_start(self) -> None:
        examples = getattr(self.trainer.train_dataloader, "dataset", None)
        self._text_model = model_of(examples.dataset if isinstance(examples, WithoutHeldOut) else examples)
        self.report = None

    def training_step(self, batch: object, batch_idx: int = 0) -> Tensor:
        """Return the mean of the batch's weighted losses."""
        given = labelled(batch)
        losses = losses_of(self(given.inputs), given, evidence_in(batch), self._objective)
        loss = reduced(losses, "mean", given.weight, losses.detach)
        self._log_loss(loss, len(losses))
        return loss

    @torch.no_grad()
    def on_train_epoch_end(self) -> None:
        """Score the sentences that the data module has kept out of training, if it has, to calibrate on them."""
        kept = getattr(self.trainer.train_dataloader, "dataset", None)
        if not isinstance(kept, WithoutHeldOut):
            return
        examples = kept.dataset
        network = self.trainer.model if trainer_state.is_sharded(self.trainer) else self
        self._held_out = []
        if not kept.held_out and self._text_model is not None:
            self._sharpness = self._text_model.sharpness_for([], self._objective)
        with evaluating(self), self.trainer.precision_plugin.forward_context():
            for rows in kept.held_out:
                inputs = inputs_of(trainer_state.transferred(self, examples.__getitems__(rows)))
                self._held_out.append(Scored.of(network(inputs), examples, rows))  # type: ignore[misc]

    @torch.compiler.disable
    def _log_loss(self, loss: Tensor, count: int) -> None:
        self.log("train_loss", loss, on_step=False, on_epoch=True, prog_bar=True, sync_dist=True, batch_size=count)

    def _encoders(self) -> list[AddsVectors]:
        return [module for module in self.modules() if isinstance(module, AddsVectors)]

    def _adamw(self, parameters: Iterable) -> Optimizer:
        """Make AdamW with its fused step. Lightning cannot clip that step's gradients under mixed precision."""
        trainer = self.trainer
        can_fuse = not (trainer.gradient_clip_val and trainer.precision.endswith("mixed"))
        return torch.optim.AdamW(parameters, fused=can_fuse and self.device.type in ("cpu", "cuda"))
