"""Takes steps by gradient: on a whole built-in model, on its encoder, or on a user's own layers."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from structeg.arrays import Array
from structeg.errors import InputError, option
from structeg.io.sentences import Sentence
from structeg.io.state import Json
from structeg.kernels.jit import clock
from structeg.models.options import ModelOptions
from structeg.models.training_set import MatrixSet
from structeg.optim.ranks import Ranks
from structeg.report import Report
from structeg.training.options import RunOptions
from structeg.training.run import Run

_ENCODER_CLIP = 1.0  # the norm, unless the run has a clipping of its own


def set_gradients(terms: Iterable[Tensor], parameters: list[Tensor], ranks: Ranks) -> Tensor | float:
    """Give the parameters the gradients of the terms' sum, averaged over the processes. Return that sum.

    Each term is computed only once the one before has let go of its graph.
    """
    for parameter in parameters:
        parameter.grad = None
    total: Tensor | float = 0.0
    for term in terms:
        with torch.autocast(term.device.type, enabled=False):
            term.backward(inputs=parameters)
        total = total + term.detach()
    ranks.average_gradients(parameters)
    return total


def clip_gradients(parameters: list[Tensor], options: RunOptions) -> None:
    if not options.gradient_clip_val:
        return
    if options.gradient_clip_algorithm == "value":
        torch.nn.utils.clip_grad_value_(parameters, options.gradient_clip_val)
    else:
        torch.nn.utils.clip_grad_norm_(parameters, options.gradient_clip_val)


@contextmanager
def seeded(device: torch.device, *key: float) -> Iterator[None]:
    """Seed the random numbers inside, such as dropout's, so that a resumed run repeats them."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed = hash(key) % 2**63
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index or 0].manual_seed(seed)
        yield


class Schedule:
    """A learning rate's scheduler, if there is one, with when it steps and what it monitors."""

    def __init__(self, optimizer: Optimizer, make: Callable[[Optimizer], LRScheduler | Json] | None) -> None:
        """Call `make`, which gives a scheduler, or a dict of `scheduler`, `interval` and `monitor`."""
        made = None if make is None else make(optimizer)
        settings: Json = made if isinstance(made, dict) else {"scheduler": made}
        self.scheduler: LRScheduler | None = settings.get("scheduler")
        self.interval = settings.get("interval", "epoch")
        self.monitor = settings.get("monitor", getattr(self.scheduler, "monitor", "primal"))
        if settings.keys() - {"scheduler", "interval", "monitor"} or self.interval not in ("epoch", "step"):
            raise InputError("lr_scheduler must give a scheduler, or a dict of scheduler, interval and monitor")

    def after(
        self, interval: str, metrics: Callable[[], Mapping[str, float | Tensor]], may_lack_dev: bool = False
    ) -> None:
        """Step the scheduler if this is its interval, `step` or `epoch`. It may have to wait for a first dev score."""
        if self.scheduler is None or interval != self.interval:
            return
        if not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()
        elif self.monitor in metrics():
            self.scheduler.step(metrics()[self.monitor])
        elif not (may_lack_dev and self.monitor.startswith("val_")):
            raise InputError(f"lr_scheduler monitors {self.monitor}, which is none of {list(metrics())}")


class Descent:
    """Takes the gradient steps of a built-in model. AdamW trains its encoder, at a rate that falls linearly."""

    def __init__(self, run: Run, training_set: MatrixSet) -> None:
        self.run = run
        self.training_set = training_set
        self.optimizers: list[Optimizer] = []  # the encoder's, if it is tuned
        if run.options.finetune_epochs and (encoder := training_set.model.encoder) is not None:
            self.optimizers.append(torch.optim.AdamW(encoder.parameters(), run.options.encoder_lr, fused=True))

    @property
    def tunes_encoder(self) -> bool:
        """Whether epochs of the encoder remain."""
        return self.run.turns.gradient_epochs < self.run.options.finetune_epochs

    def set_gradients(self, ids: Array, head: list[Tensor], penalty: Sequence[Tensor] = ()) -> Tensor | float:
        """Set and clip the gradients of the batch's mean loss plus the penalty. Return that sum."""
        run = self.run
        encoder = self.optimizers[0].param_groups[0]["params"] if self.tunes_encoder else []
        parts = [part for part in np.array_split(ids, run.run_options.accumulate_grad_batches) if len(part)]
        losses = (self.training_set.losses(part, run.options.objective, self.tunes_encoder) for part in parts)
        total = set_gradients(chain(penalty, (part.sum() / len(ids) for part in losses)), head + encoder, run.ranks)
        clip_gradients(head + encoder, run.run_options)
        if encoder and not run.run_options.gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(encoder, _ENCODER_CLIP)
        return total

    @contextmanager
    def encoder_step(self) -> Iterator[None]:
        """Seed the dropout of the `set_gradients` inside, and then step the encoder's optimizer."""
        run = self.run
        (optimizer,) = self.optimizers
        progress = run.cursor / run.planned
        done = (run.turns.gradient_epochs + progress) / run.options.finetune_epochs
        optimizer.param_groups[0]["lr"] = run.options.encoder_lr * (1 - done)
        with seeded(run.run_options.encoder_device, run.run_options.seed, run.epoch, progress, run.ranks.rank):
            yield
        optimizer.step()


class GradientRun(Run):
    """Trains a built-in model by any torch optimizer. Its reports have the true primal, and the trivial dual 0."""

    training_set: MatrixSet

    def __init__(
        self, training_set: MatrixSet, options: ModelOptions, run_options: RunOptions, dev: Sequence[Sentence] = ()
    ) -> None:
        super().__init__(training_set, options, run_options, dev)
        assert run_options.optimizer is not None
        training_set.allocate_weights()
        self.weight = training_set.scorer.to(self.ranks.device).weight
        training_set.scorer.sparse = False
        try:
            self.optimizer = run_options.optimizer([self.weight])
        except (TypeError, ValueError) as error:
            raise InputError(f"{option('optimizer')}: {error}") from None
        try:
            self.schedule = Schedule(self.optimizer, run_options.lr_scheduler)
        except (TypeError, ValueError) as error:
            raise InputError(f"{option('lr_scheduler')}: {error}") from None
        self.scheduler = self.schedule.scheduler
        self.check_metric(self.schedule.monitor)
        self.descent = Descent(self, training_set)
        self.seconds = 0.0

    @property
    def optimizers(self) -> list[Optimizer]:
        return [self.optimizer, *self.descent.optimizers]

    @property
    def done(self) -> bool:
        return False

    def state(self) -> Json:
        return super().state() | {
            "weights": self.weight.detach(),
            "seconds": self.seconds,
            "matrix_checksum": self.training_set.matrix_checksum,
            "lr_scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
        }

    @torch.no_grad()
    def load(self, state: Json, optimizer_states: list[Json]) -> None:
        same_matrix = state["matrix_checksum"] in (None, self.training_set.matrix_checksum)
        if not same_matrix or state["weights"].shape != self.weight.shape:
            raise InputError("the features have changed since the checkpoint was saved, so it cannot resume")
        super().load(state, optimizer_states)
        if self.turns.gradient_epochs:
            self._renew_vectors()
        self.weight.copy_(state["weights"])
        self.seconds = state["seconds"]
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["lr_scheduler"])

    def _batches(self) -> list[Array]:
        return self._gradient_batches()

    def _update(self, ids: Array) -> None:
        began = clock()

        @torch.enable_grad()
        def closure() -> float:
            penalty = self._penalty() / (self.C * len(self.training_set))
            return float(self.descent.set_gradients(ids, [self.weight], [penalty]))

        with self.descent.encoder_step() if self.descent.tunes_encoder else nullcontext():
            self.optimizer.step(closure)
        self.seconds += clock() - began

    @torch.no_grad()
    def _end_pass(self) -> None:
        began = clock()
        if self.descent.tunes_encoder:
            self.turns.after_gradient_epoch()
            self._renew_vectors()
        primal = self._primal()
        self.seconds += clock() - began
        self._record(self._report(primal))
        self.schedule.after("epoch", self.metrics)

    def _keep_best(self) -> tuple[Report | None, float]:
        if not self.cursor:
            return self._report(self.history[-1]["primal"]) if self.history else None, self.C
        if self.descent.tunes_encoder:
            self._renew_vectors()
        return self._report(self._primal()), self.C

    @torch.no_grad()
    def _primal(self) -> float:
        batches = self.training_set.by_size(self.ranks.share_of(len(self.training_set)))
        sums = (float(self.training_set.losses(ids, self.options.objective).sum()) for ids in batches)
        (losses,) = self.ranks.totals(sum(sums))
        primal = float(self._penalty()) + self.C * losses
        if not math.isfinite(primal):
            raise InputError(f"the objective is no longer finite; give {option('optimizer')} a lower lr")
        return primal

    def _renew_vectors(self) -> None:
        """Encode this process's sentences again, or all once the encoder is frozen, since batches then take any."""
        self._encode_again(None if self.descent.tunes_encoder else np.arange(len(self.training_set)))

    def _report(self, primal: float) -> Report:
        return Report(primal, 0.0, 1.0, self.epoch, converged=False, seconds=self.seconds, method="gradient steps")

    def _penalty(self) -> Tensor:
        squares = self.weight.flatten() @ self.weight.flatten() / 2
        return squares + self.options.l1 * self.weight.abs().sum() if self.options.l1 else squares
