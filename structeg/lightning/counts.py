"""Scores batches of dev data. Each structure's usual scores are ratios of counts, which add up over batches."""

from collections.abc import Sequence
from itertools import compress
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from structeg.models.custom.batches import Labelled
from structeg.models.custom.examples import TextExamples
from structeg.models.custom.model import NetworkModel
from structeg.nn.crf import CRF
from structeg.structures.arcs.base import ArcStructure
from structeg.structures.chain.base import Chain
from structeg.structures.common.checks import IGNORED
from structeg.structures.contract.base import Structure
from structeg.structures.grammar.structure import WCFG
from structeg.structures.nested.structure import NestedSpans
from structeg.structures.segments.structure import SemiMarkov
from structeg.structures.span_segments.structure import SpanSegments
from structeg.structures.spans.structure import SpanTree
from structeg.text.metrics import Scores, as_ratio, score_tags
from structeg.text.tags import tagging_of_names

Counts = dict[str, tuple[Tensor | float, Tensor | float]]  # by name: a numerator and a denominator


def places_in(loader: object, before: int, count: int) -> Tensor:
    """Return the places of a batch's rows in the data set, with −1 for those that DDP repeats to fill it."""
    places = torch.arange(before, before + count)
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler):
        return places
    places = places * sampler.num_replicas + sampler.rank
    return places.masked_fill(places >= len(sampler.dataset), -1)  # type: ignore[arg-type]


def of_texts(
    model: NetworkModel, structure: Structure, batch: Labelled, examples: TextExamples, places: Tensor, objective: str
) -> Counts:
    """Score a data module's batch as `evaluate` does. `places` are its rows' indices in `examples`, or −1 to skip."""
    gold = examples.gold
    assert gold is not None
    rows = places.numpy()
    is_counted = rows >= 0
    model.checked_structure(structure, examples, rows)
    predictions = list(compress(model.read_off(structure, examples, rows), is_counted))
    scores = model.score([gold.sentences[row] for row in rows[is_counted]], predictions)
    return _loss(structure, batch, torch.from_numpy(is_counted & gold.is_whole[rows]), objective) | _as_counts(scores)


def of_any_batch(structure: Structure, batch: Labelled, places: Tensor, scorer: nn.Module, objective: str) -> Counts:
    """Score a batch of a user's own loader by its gold labels alone. Rows whose place is −1 are left out."""
    counted = (places >= 0).to(batch.gold.device)
    if not isinstance(structure, Chain):
        return _loss(structure, batch, counted, objective) | of_structure(structure, batch.gold, counted)
    is_whole = ((batch.gold >= 0) | ~structure.mask).all(1)
    counts = _loss(structure, batch, counted & is_whole, objective)
    predicted = structure.argmax()[counted]
    mask = structure.mask[counted]
    count = structure._like.shape[2]
    layers = [part for part in scorer.modules() if isinstance(part, CRF) and part.num_labels == count and part.labels]
    names = layers[0].labels if len(layers) == 1 else None
    if names is None:
        is_known = mask & (batch.gold[counted] >= 0)
        return counts | {"accuracy": (((predicted == batch.gold[counted]) & is_known).sum(), is_known.sum())}
    gold, found = (tags_of(labels, mask, names) for labels in (batch.gold[counted], predicted))
    return counts | _as_counts(score_tags(gold, found, tagging_of_names(names, layers[0].scheme)))  # type: ignore[arg-type]


def _loss(structure: Structure, batch: Labelled, rows: Tensor, objective: str) -> Counts:
    """Sum the weighted losses of these rows, and count the rows."""
    rows = rows.to(batch.gold.device)
    losses = (structure if rows.all() else structure[rows]).loss(batch.gold[rows], objective)
    return {"loss": ((losses if batch.weight is None else losses * batch.weight[rows]).sum(), len(losses))}


def _as_counts(scores: Scores) -> Counts:
    return {name: as_ratio(scores, name) for name in ("accuracy", "uas", "las", "f1") if name in scores}


class Ratio(Metric):
    full_state_update = False
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(2, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, numerator: Tensor | float, denominator: Tensor | float) -> None:
        self.counts[0] += numerator
        self.counts[1] += denominator

    def compute(self) -> Tensor:
        return (self.counts[0] / self.counts[1].clamp(min=1e-300)).float()


def tags_of(labels: Tensor, mask: Tensor, names: Sequence[str]) -> list[list[str | None]]:
    rows = zip(labels.tolist(), mask.tolist())
    return [[names[label] if label >= 0 else None for label, kept in zip(*row) if kept] for row in rows]


def of_structure(structure: Structure, gold: Tensor, counted: Tensor) -> Counts:
    """Count the right predictions of any structure but a chain, in the rows that are `counted`."""
    predicted = structure.argmax()
    if isinstance(structure, ArcStructure):  # Its gold may have unknown heads.
        gold = gold.masked_fill(predicted == IGNORED, IGNORED)
    else:
        wanted = structure.indicator(gold)
        gold = structure.decode(wanted)  # It has −100 for padding.
    is_known = (gold != IGNORED) & counted.view(-1, *[1] * (gold.dim() - 1))
    is_right = (predicted == gold) & is_known
    counts: Counts = {"accuracy": (is_right.sum(), is_known.sum())}
    if isinstance(structure, ArcStructure) and gold.dim() == 2:
        counts["uas"] = counts["accuracy"]
    elif isinstance(structure, ArcStructure):
        counts["uas"] = is_right[..., 0].sum(), is_known[..., 0].sum()
        counts["las"] = is_right.all(2).sum(), is_known.all(2).sum()
    elif isinstance(structure, SpanTree | WCFG | NestedSpans | SpanSegments | SemiMarkov):
        true, found = (_spans(structure, parts)[counted] for parts in (wanted, structure._indicator(predicted)))
        counts["f1"] = 2 * (true * found).sum(), true.sum() + found.sum()
    return counts


def _spans(structure: Structure, parts: tuple[Tensor | None, ...]) -> Tensor:
    """Return the indicator of the labelled spans, less the empty ones."""
    spans = cast(Tensor, getattr(parts, "spans", parts[0]))
    return spans * ~structure._is_empty() if isinstance(structure, SpanTree) else spans
