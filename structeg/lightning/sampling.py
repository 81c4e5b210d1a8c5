"""Chooses which sentences make up the training batches of a data module."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler, Subset

from structeg.io.state import Json
from structeg.models.custom.batches import in_batches
from structeg.models.custom.examples import TextExamples, with_like_lengths
from structeg.models.training_set import left_unseen


class LikeLengths(BatchSampler):
    """This batches a sampler's sentences by length. Under DDP, Lightning gives it each process's own sampler."""

    def __iter__(self) -> Iterator[list[int]]:
        sampler: Any = self.sampler
        examples = sampler.dataset if isinstance(sampler, DistributedSampler) else sampler.data_source
        lengths = cast(TextExamples, examples).lengths
        order = np.fromiter(sampler, np.int64)
        for batch in with_like_lengths(order, lengths, self.batch_size):
            yield batch.tolist()


class Sparing(Subset[Json]):
    """These are training examples without a few that are `spared`, in batches, to calibrate a model."""

    dataset: TextExamples

    def __init__(self, examples: TextExamples, batch_size: int) -> None:
        spared = left_unseen(len(examples), seed=0)
        kept = np.setdiff1d(np.arange(len(examples)), spared)
        super().__init__(examples, kept.tolist())
        self.lengths = examples.lengths[kept]
        self.spared = in_batches(spared[np.argsort(examples.lengths[spared])], batch_size)
