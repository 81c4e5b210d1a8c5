"""Scores a batch of a validation or test loader."""

import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from structeg.lightning import metrics
from structeg.lightning.batches import Labelled
from structeg.lightning.metrics import Counts
from structeg.lightning.tagged import TaggedExamples
from structeg.nn.crf import CRF
from structeg.structures.chain.base import Chain
from structeg.structures.contract.base import Structure
from structeg.text.metrics import score_tags
from structeg.text.schemes import tagging_of_names


def places_in(loader: object, before: int, count: int) -> Tensor:
    """Of a batch's rows in the whole data set, after so many rows; −1 for those that DDP repeats to fill a batch."""
    places = torch.arange(before, before + count)
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler):
        return places
    places = places * sampler.num_replicas + sampler.rank
    return places.masked_fill(places >= len(sampler.dataset), -1)  # type: ignore[arg-type]


def counts_of(
    structure: Structure, batch: Labelled, places: Tensor, examples: object, scorer: nn.Module, objective: str
) -> Counts:
    """`examples` is the loader's data set."""
    counted = (places >= 0).to(batch.gold.device)
    if not isinstance(structure, Chain):
        return _loss(structure, batch, counted, objective) | metrics.of_structure(structure, batch.gold, counted)
    is_whole = ((batch.gold >= 0) | ~structure.mask).all(1)
    counts = _loss(structure, batch, counted & is_whole, objective)
    predicted = structure.argmax()[counted]
    mask = structure.mask[counted]
    if isinstance(examples, TaggedExamples):
        return counts | metrics.of_tags(examples.score(places[places >= 0].tolist(), predicted, mask))
    count = structure._like.shape[2]
    layers = [part for part in scorer.modules() if isinstance(part, CRF) and part.num_labels == count and part.labels]
    names = layers[0].labels if len(layers) == 1 else None
    if names is None:
        is_known = mask & (batch.gold[counted] >= 0)
        return counts | {"accuracy": (((predicted == batch.gold[counted]) & is_known).sum(), is_known.sum())}
    gold, found = (metrics.tags_of(labels, mask, names) for labels in (batch.gold[counted], predicted))
    return counts | metrics.of_tags(score_tags(gold, found, tagging_of_names(names, layers[0].scheme)))  # type: ignore[arg-type]


def _loss(structure: Structure, batch: Labelled, rows: Tensor, objective: str) -> Counts:
    """A chain with an unknown label has none."""
    losses = (structure if rows.all() else structure[rows]).loss(batch.gold[rows], objective)
    return {"loss": ((losses if batch.weight is None else losses * batch.weight[rows]).sum(), len(losses))}
