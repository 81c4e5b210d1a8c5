"""Calibrates a module's tagger as a built-in one is: on the dev data, or else by a small model on held-out examples."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from structeg.arrays import Array
from structeg.io.formats.base import Sentence
from structeg.io.state import Json
from structeg.lightning.plain import Layers
from structeg.lightning.source import Source
from structeg.lightning.tagged import Featuriser, TaggedExamples, posteriors_of
from structeg.models.calibration import best_calibration
from structeg.models.training_set import Trial, for_trial
from structeg.optim.eg import EG
from structeg.structures.chain.structure import LinearChain
from structeg.structures.contract.parts import map_parts
from structeg.training.calibration import TRIAL_TOL, trial_weights
from structeg.training.runs.base import Run

_DEV_TOKENS = 8000  # Every checkpoint is calibrated, so this must take little of an epoch.
_TRIAL_BATCH = 64
_TRIAL_PASSES = 100


class Scored(NamedTuple):
    """A batch of labelled sentences with the module's chain for them."""

    chain: LinearChain
    sentences: Sequence[Sentence]

    @classmethod
    def of(cls, chain: LinearChain, sentences: Sequence[Sentence]) -> "Scored":
        """The scores are copied, since the transitions may be the very parameters that go on training."""
        return cls(chain.with_potentials(map_parts(lambda part: part.detach().clone(), chain._scores)), sentences)


def is_kept(examples: TaggedExamples, batch_number: int) -> bool:
    """Tell whether this batch of the dev data is among the few that calibrate."""
    return batch_number % math.ceil(examples.starts[-1] / _DEV_TOKENS) == 0


def sharpness_for(featuriser: Featuriser, batches: Sequence[Scored], objective: str) -> float:
    """Return the factor on these chains' scores at which they best predict their sentences' known tags."""
    sentences = [sentence for batch in batches for sentence in batch.sentences]
    posteriors = [posterior for batch in batches for posterior in posteriors_of(batch.chain) if posterior is not None]
    losses = [featuriser.log_loss_of(sentences, lambda i, by: posteriors[i].sharpened(by))] if sentences else []
    return best_calibration(losses, objective, with_offset=False).sharpness


def held_out_scores(
    scorer: nn.Module, head: list[Tensor], source: Source, seed: int, unseen: Array, train: Callable[[Array], None]
) -> list[Scored]:
    """Let `train` fit the head to a few of this process's examples, score some others, and put the head back.

    The examples that the module's optimizer has left `unseen` are the others, if there are any.
    """
    own = np.random.default_rng(seed).permutation(source.ranks.own(len(source.examples)))
    is_unseen = np.isin(own, unseen)
    trained, held_out = for_trial(own[~is_unseen])
    held_out = own[is_unseen] if is_unseen.any() else held_out
    if not len(trained):
        return []
    sentences = source.examples.loader.dataset.sentences  # type: ignore[attr-defined]
    with _restoring(head):
        train(trained)
        with torch.no_grad():
            return [
                Scored.of(chain, [sentences[i] for i in source.examples.indices[ids]])
                for ids, batch in source.batches(_in_batches(held_out))
                if isinstance(chain := scorer(batch.inputs), LinearChain)
            ]


def train_on_matrix(run: Run, layers: Layers, trained: Array) -> None:
    """Train a plain scorer's layers roughly on these examples, in the fused kernels."""
    layers.assign(trial_weights(run, Trial(run.training_set, trained, held_out=()), run.C))


def train_scorer(
    scorer: nn.Module, head: list[tuple[str, Tensor]], source: Source, settings: Json, seed: int, trained: Array
) -> None:
    """Train any scorer's head roughly on these examples. EG's example n is the source's example `trained[n]`."""
    eg = EG(head, len(trained), settings["C"], settings["objective"], TRIAL_TOL, l1=settings["l1"], seed=seed)

    def everything() -> Iterator[tuple[LinearChain, Tensor, Array, Json]]:
        numbers = _in_batches(np.arange(len(trained)))
        for own, (_, batch) in zip(numbers, source.batches([trained[own] for own in numbers])):
            yield scorer(batch.inputs), batch.gold, own, {"sample_weight": batch.weight}

    for _ in range(_TRIAL_PASSES):
        plan = [own.numpy() for own in eg.batches(_TRIAL_BATCH)]
        for own, (_, batch) in zip(plan, source.batches([trained[own] for own in plan])):
            eg.step(partial(scorer, batch.inputs), gold=batch.gold, ids=own, sample_weight=batch.weight)
        if eg.end_pass(everything).converged:
            return


def _in_batches(ids: Array) -> list[Array]:
    return np.split(ids, range(_TRIAL_BATCH, len(ids), _TRIAL_BATCH))


@contextmanager
def _restoring(parameters: list[Tensor]) -> Iterator[None]:
    values = [parameter.detach().clone() for parameter in parameters]
    try:
        yield
    finally:
        with torch.no_grad():
            for parameter, value in zip(parameters, values):
                parameter.copy_(value)
