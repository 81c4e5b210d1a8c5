"""The half of `EGModule` that uses a scorer: prediction, validation and testing.

Each structure's usual scores are ratios of counts, which add up over batches and processes.
"""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from structeg.errors import InputError
from structeg.lightning import trainer_state
from structeg.lightning.packages import LightningModule
from structeg.models.custom.batches import Labelled, ValidationCache, inputs_of, labelled, without_half
from structeg.models.custom.model import Featuriser, ModuleTagger, Scored, TaggedExamples, is_kept, sharpness_for
from structeg.models.options import ModelOptions
from structeg.models.predictor import Predictor
from structeg.nn.crf import CRF
from structeg.structures.arcs.base import ArcStructure
from structeg.structures.chain.base import Chain
from structeg.structures.chain.structure import LinearChain
from structeg.structures.common.checks import IGNORED
from structeg.structures.contract.base import Structure
from structeg.structures.grammar.structure import WCFG
from structeg.structures.nested.structure import NestedSpans
from structeg.structures.segments.structure import SemiMarkov
from structeg.structures.span_segments.structure import SpanSegments
from structeg.structures.spans.structure import SpanTree
from structeg.text.metrics import Scores, score_tags
from structeg.text.tags import tagging_of_names

Counts = dict[str, tuple[Tensor | float, Tensor | float]]  # by name: a numerator and a denominator


class ScoringModule(LightningModule):
    scorer: nn.Module
    backbone: nn.Module | None
    scores: nn.ModuleDict  # the metrics that it logs
    _options: ModelOptions
    _featuriser: Featuriser | None = None
    _sharpness: float | None = None  # of its tagger, as far as that is known
    _dev_scores: tuple[Scored, ...] = ()  # of the latest validation, until they have calibrated the tagger
    _rows_seen = 0  # of the present validation or test loader

    def forward(self, inputs: object) -> Structure:
        return self.scorer(inputs) if self.backbone is None else self._score(without_half(self.backbone(inputs)))

    @property
    def tagger(self) -> Predictor:
        """The module with the interface of `structeg.fit`'s model, after training on a `TaggingDataModule`.

        Its `predict`, `entities`, `marginals`, `nbest` and `evaluate` take new text. To save it, save a checkpoint.
        """
        if self._featuriser is None:
            raise InputError("only a module that was trained on a TaggingDataModule knows how to read text")
        return ModuleTagger(self._featuriser, self, lambda: self.device, self._calibrated())

    @property
    def validation_step(self) -> Callable[..., object]:  # type: ignore[override]
        """The hook for dev data. It exists only with a loader, since Lightning warns of a step without one."""
        if self._trainer is not None and not trainer_state.has_validation_loader(self.trainer):
            return super().validation_step
        return self._validation_step

    def test_step(self, batch: object, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._log_scores("test", self.trainer.test_dataloaders, labelled(batch), batch_idx, dataloader_idx)

    def predict_step(self, batch: object, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor | list[list[str]]:
        """Return the best labels. For a batch of a `TaggingDataModule`, those are each sentence's tags."""
        structure = self(inputs_of(batch))
        if self._featuriser is None or not isinstance(structure, Chain):
            return structure.argmax()
        return self._featuriser.tags_of(structure.argmax(), structure.mask)

    def _validation_step(self, batch: object, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._log_scores("val", self.trainer.val_dataloaders, labelled(batch), batch_idx, dataloader_idx)

    def _log_scores(self, split: str, loaders: object, batch: Labelled, number: int, loader_number: int) -> None:
        """Score a batch of a dev or test loader, and add its counts to the logged metrics."""
        loader = tree_leaves(loaders)[loader_number]
        if number == 0:
            self._rows_seen = 0
        places = places_in(loader, self._rows_seen, len(batch.gold))
        self._rows_seen += len(places)
        if (cache := self._dev_cache()) is None:
            structure = self(batch.inputs)
        else:
            structure = self._score(cache.outputs((loader_number, number), batch, self._encode))
        examples = getattr(loader, "dataset", None)
        is_dev = split == "val" and loader_number == 0 and self.trainer.state.fn == "fit"
        if is_dev and not self.trainer.sanity_checking:
            self._keep_for_calibration(structure, examples, number, places)
        counts = counts_of(structure, batch, places, examples, self.scorer, self._options.objective)
        for name, (numerator, denominator) in counts.items():
            key = f"{split}_{name}_{loader_number}"
            if key not in self.scores:
                with torch.inference_mode(False):
                    self.scores[key] = Ratio().to(self.device)
            metric = cast(Ratio, self.scores[key])
            metric.update(numerator, denominator)
            self.log(f"{split}_{name}", metric, prog_bar=True, batch_size=1, metric_attribute=f"scores.{key}")

    def _keep_for_calibration(self, structure: Structure, examples: object, number: int, places: Tensor) -> None:
        if isinstance(examples, TaggedExamples) and isinstance(structure, LinearChain) and is_kept(examples, number):
            rows = (places >= 0).nonzero()[:, 0].tolist()
            scored = Scored.of(structure[rows], [examples.sentences[place] for place in places[rows].tolist()])
            self._dev_scores = (scored,) if number == 0 else (*self._dev_scores, scored)

    def _calibrated(self) -> float | None:
        """Return the tagger's sharpness, by the latest validation if there has been one."""
        if self._dev_scores and self._featuriser is not None:
            self._sharpness = sharpness_for(self._featuriser, self._dev_scores, self._options.objective)
            self._dev_scores = ()
        return self._sharpness

    def _score(self, outputs: object) -> Structure:
        """Run the scorer on the backbone's outputs, without mixed precision."""
        with torch.autocast(self.device.type, enabled=False):
            return self.scorer(outputs)

    def _encode(self, inputs: object) -> object:
        assert self.backbone is not None
        with self.trainer.precision_plugin.forward_context():
            return without_half(self.backbone(inputs))

    def _dev_cache(self) -> ValidationCache | None:
        """Return the cache of the backbone's outputs, while those hold."""
        return None


def places_in(loader: object, before: int, count: int) -> Tensor:
    """Return the places of a batch's rows in the data set, with −1 for those that DDP repeats to fill it."""
    places = torch.arange(before, before + count)
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler):
        return places
    places = places * sampler.num_replicas + sampler.rank
    return places.masked_fill(places >= len(sampler.dataset), -1)  # type: ignore[arg-type]


def counts_of(
    structure: Structure, batch: Labelled, places: Tensor, examples: object, scorer: nn.Module, objective: str
) -> Counts:
    """Return a numerator and a denominator for each metric of a batch.

    `places` are the rows' indices in the loader's data set, `examples`. Rows at −1 are left out.
    """
    counted = (places >= 0).to(batch.gold.device)
    if not isinstance(structure, Chain):
        return _loss(structure, batch, counted, objective) | of_structure(structure, batch.gold, counted)
    is_whole = ((batch.gold >= 0) | ~structure.mask).all(1)
    counts = _loss(structure, batch, counted & is_whole, objective)
    predicted = structure.argmax()[counted]
    mask = structure.mask[counted]
    if isinstance(examples, TaggedExamples):
        return counts | of_tags(examples.score(places[places >= 0].tolist(), predicted, mask))
    count = structure._like.shape[2]
    layers = [part for part in scorer.modules() if isinstance(part, CRF) and part.num_labels == count and part.labels]
    names = layers[0].labels if len(layers) == 1 else None
    if names is None:
        is_known = mask & (batch.gold[counted] >= 0)
        return counts | {"accuracy": (((predicted == batch.gold[counted]) & is_known).sum(), is_known.sum())}
    gold, found = (tags_of(labels, mask, names) for labels in (batch.gold[counted], predicted))
    return counts | of_tags(score_tags(gold, found, tagging_of_names(names, layers[0].scheme)))  # type: ignore[arg-type]


def _loss(structure: Structure, batch: Labelled, rows: Tensor, objective: str) -> Counts:
    """Sum the weighted losses of these rows, and count the rows."""
    losses = (structure if rows.all() else structure[rows]).loss(batch.gold[rows], objective)
    return {"loss": ((losses if batch.weight is None else losses * batch.weight[rows]).sum(), len(losses))}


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
    """Turn the result of `score_tags` into counts."""
    counts: Counts = {"accuracy": (round(scores["accuracy"] * scores["tokens"]), scores["tokens"])}
    return counts | ({"f1": (2 * scores["correct"], scores["found"] + scores["gold"])} if "f1" in scores else {})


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
