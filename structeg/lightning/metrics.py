"""Each structure's usual scores, as ratios of counts that add up over batches and processes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from structeg.structures.arcs.base import ArcStructure
from structeg.structures.contract.base import Structure
from structeg.structures.contract.checks import IGNORED
from structeg.structures.grammar.structure import WCFG
from structeg.structures.nested.structure import NestedSpans
from structeg.structures.segments.structure import SemiMarkov
from structeg.structures.span_segments.structure import SpanSegments
from structeg.structures.spans.structure import SpanTree
from structeg.text.metrics import Scores

Counts = dict[str, tuple[Tensor | float, Tensor | float]]  # by name: a numerator and a denominator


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


def of_tags(scores: Scores) -> Counts:
    """From `text.metrics.score_tags`."""
    counts: Counts = {"accuracy": (round(scores["accuracy"] * scores["tokens"]), scores["tokens"])}
    return counts | ({"f1": (2 * scores["correct"], scores["found"] + scores["gold"])} if "f1" in scores else {})


def tags_of(labels: Tensor, mask: Tensor, names: Sequence[str]) -> list[list[str | None]]:
    rows = zip(labels.tolist(), mask.tolist())
    return [[names[label] if label >= 0 else None for label, kept in zip(*row) if kept] for row in rows]


def of_structure(structure: Structure, gold: Tensor, counted: Tensor) -> Counts:
    """For the rows that are `counted`."""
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


def _spans(structure: Structure, parts: Any) -> Tensor:
    """The indicator of the labelled spans, less the empty ones."""
    spans = getattr(parts, "spans", parts[0])
    return spans * ~structure._is_empty() if isinstance(structure, SpanTree) else spans
