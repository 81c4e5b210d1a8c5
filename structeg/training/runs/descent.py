"""Steps by gradient, for an encoder under EG or for a whole model."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.structures.contract.base import Structure
from structeg.structures.contract.conditioning import incomplete_losses
from structeg.training.runs.base import Run
from structeg.training.runs.turns import seeded, shuffled_batches

_BATCH = 16
_ENCODER_CLIP = 1.0  # the norm, unless the run has a clipping of its own


class Descent:
    def __init__(self, run: Run) -> None:
        self.run = run
        encoder = run.model.encoder
        self.encoder_optimizer = None
        self.encoder_parameters: list[Tensor] = []
        if encoder is not None and run.options.finetune_epochs:
            self.encoder_parameters = list(encoder.parameters())
            self.encoder_optimizer = torch.optim.AdamW(self.encoder_parameters, run.options.encoder_lr, fused=True)

    def batches(self) -> list[Array]:
        """A batch holds all that one step accumulates."""
        run = self.run
        size = (run.run_options.batch_size or _BATCH) * run.run_options.accumulate_grad_batches
        return shuffled_batches(len(run.training_set), size, run.ranks, run.run_options.seed, run.epoch, run.unseen)

    def losses(self, ids: Array, through_encoder: bool) -> Tensor:
        training_set = self.run.training_set
        scorer = training_set.scorer
        dense = None
        if through_encoder and training_set.model.encoder is not None:
            dense = training_set.model.encoder.train()([training_set.sentences[i].inputs[0] for i in ids])
        with torch.autocast(scorer.weight.device.type, enabled=False):
            structure: Structure = scorer(ids, dense)
            losses = self._losses_of(structure, ids)
        weights = training_set.sample_weights
        return losses if weights is None else losses * scorer.tensor(weights[ids])

    def set_gradients(
        self, ids: Array, head: list[Tensor], through_encoder: bool, penalty: Tensor | None = None
    ) -> float:
        """Those of the batch's mean loss plus the penalty, averaged over processes and clipped. Returns that sum."""
        run = self.run
        encoder = self.encoder_parameters if through_encoder else []
        parameters = head + encoder
        for parameter in parameters:
            parameter.grad = None
        total = 0.0
        for share in self._shares(ids, through_encoder, penalty):
            share.backward(inputs=parameters)
            total += float(share.detach())
        run.ranks.average_gradients(parameters)
        if not (limit := run.run_options.gradient_clip_val):
            if encoder:
                torch.nn.utils.clip_grad_norm_(encoder, _ENCODER_CLIP)
        elif run.run_options.gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(parameters, limit)
        else:
            torch.nn.utils.clip_grad_norm_(parameters, limit)
        return total

    @contextmanager
    def encoder_step(self) -> Iterator[None]:
        """Around `set_gradients`: the step's dropout, and then AdamW at a rate that falls linearly."""
        run = self.run
        assert self.encoder_optimizer is not None
        progress = run.cursor / run.planned
        (group,) = self.encoder_optimizer.param_groups
        group["lr"] = run.options.encoder_lr * (
            1 - (run.turns.gradient_epochs + progress) / run.options.finetune_epochs
        )
        with seeded(run.run_options.encoder_device, run.run_options.seed, run.epoch, progress, run.ranks.rank):
            yield
        self.encoder_optimizer.step()

    def _losses_of(self, structure: Structure, ids: Array) -> Tensor:
        training_set = self.run.training_set
        objective = self.run.options.objective
        if not training_set.evidence:
            return structure.loss(training_set.scorer.gold(ids), objective)
        is_whole = np.array([i not in training_set.evidence for i in ids.tolist()])
        whole, others = np.flatnonzero(is_whole).tolist(), np.flatnonzero(~is_whole).tolist()
        found = []
        if whole:
            found.append(structure[whole].loss(training_set.scorer.gold(ids)[whole], objective))
        if others:
            evidence = [training_set.evidence[i] for i in ids[others].tolist()]
            found.append(incomplete_losses(structure[others], evidence, objective))
        return torch.cat(found)[np.argsort(whole + others).tolist()]

    def _shares(self, ids: Array, through_encoder: bool, penalty: Tensor | None) -> Iterator[Tensor]:
        """The terms of the sum, each computed once the one before has let go of its graph."""
        if penalty is not None:
            yield penalty
        for part in np.array_split(ids, self.run.run_options.accumulate_grad_batches):
            if len(part):
                yield self.losses(part, through_encoder).sum() / len(ids)
