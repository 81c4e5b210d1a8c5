"""What `EGModule` and `GradientModule` share: they predict, score dev data, and become a model in the same way.

Each structure's usual scores are ratios of counts, which add up over batches.
"""

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from structeg.errors import InputError
from structeg.io import migrations
from structeg.io.state import Json
from structeg.lightning import trainer_state
from structeg.lightning.data import TextDataModule
from structeg.lightning.packages import PACKAGES, LightningModule
from structeg.models.custom.batches import Labelled, as_structure, inputs_of, labelled
from structeg.models.custom.examples import TextExamples
from structeg.models.custom.model import NetworkModel, Scored, model_of, restored_features, saved_features
from structeg.models.custom.network import Network, plain_arguments
from structeg.models.custom.tagger import NetworkTagger
from structeg.models.custom.training_set import ValidationCache
from structeg.models.predictor import Predictor
from structeg.nn.crf import CRF
from structeg.report import Report
from structeg.structures.arcs.base import ArcStructure
from structeg.structures.chain.base import Chain
from structeg.structures.chain.structure import LinearChain
from structeg.structures.common.checks import IGNORED
from structeg.structures.common.objectives import objective_named
from structeg.structures.contract.base import Structure
from structeg.structures.grammar.structure import WCFG
from structeg.structures.nested.structure import NestedSpans
from structeg.structures.segments.structure import SemiMarkov
from structeg.structures.span_segments.structure import SpanSegments
from structeg.structures.spans.structure import SpanTree
from structeg.text.metrics import Scores, as_ratio, score_tags
from structeg.text.tags import tagging_of_names

_OBJECTS = ["scorer", "backbone", "optimizer", "lr_scheduler"]
Counts = dict[str, tuple[Tensor | float, Tensor | float]]  # by name: a numerator and a denominator


class ScoringModule(LightningModule):
    """A module whose `scorer` turns a batch's inputs, or what its `backbone` makes of them, into a structure."""

    _has_gradient_steps = True  # whether a run saves the epoch with the best dev score, and not the last

    def __init__(self, scorer: nn.Module, backbone: nn.Module | None, objective: str, optimizer: object) -> None:
        super().__init__()
        for name, module in (("scorer", scorer), ("backbone", scorer if backbone is None else backbone)):
            if not isinstance(module, nn.Module):
                raise InputError(f"{name} must be a torch.nn.Module, got {type(module).__name__}")
        if optimizer is not None and (isinstance(optimizer, Optimizer) or not callable(optimizer)):
            raise InputError("optimizer must make one from parameters, as functools.partial(torch.optim.Adam) does")
        self.scorer = scorer
        self.backbone = backbone
        self.scores = nn.ModuleDict()  # the metrics that it logs
        self.report: Report | None = None  # the certificate of the scorer's present weights
        self._objective = objective_named(objective).name
        self._text_model: NetworkModel | None = None  # the data module's, or a checkpoint's
        self._sharpness: float | None = None  # of its model, as far as that is known
        self._held_out: list[Scored] = []  # the latest, until they have calibrated the model
        self._rows_seen = 0  # of the present validation or test loader

    def forward(self, inputs: object) -> Structure:
        return self._score(inputs if self.backbone is None else self._encode(inputs))

    @property
    def tagger(self) -> Predictor:
        """The module as a model like those of `structeg.fit`, after training on a `TaggingDataModule`.

        It follows the module's weights, and its `save` writes a folder for `structeg.load` and the command line.
        """
        return self._predictor("TaggingDataModule", ("tagger", "nested"))

    @property
    def parser(self) -> Predictor:
        """The module as a model like those of `structeg.fit`, after training on a `ParsingDataModule`."""
        return self._predictor("ParsingDataModule", ("dependency", "parser"))

    # Scoring and predicting.

    @property  # type: ignore[override]
    def validation_step(self) -> Callable[..., object]:
        """The hook for dev data. It exists only with a loader, since Lightning warns of a step without one."""
        if self._trainer is not None and not trainer_state.has_validation_loader(self.trainer):
            return super().validation_step
        return vars(self).get("validation_step", self._validation_step)

    @validation_step.setter
    def validation_step(self, step: Callable[..., object]) -> None:
        vars(self)["validation_step"] = step  # The trainer wraps the steps of a compiled module.

    def test_step(self, batch: object, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._log_scores("test", self.trainer.test_dataloaders, labelled(batch), batch_idx, dataloader_idx)

    def predict_step(self, batch: object, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor | list[list[str]]:
        """Return the best labels. For a tagger on a `TaggingDataModule`, those are each sentence's tags."""
        structure = self(inputs_of(batch))
        model = self._text_model
        if isinstance(model, NetworkTagger) and isinstance(structure, LinearChain):
            return model.tags_of(structure)
        return structure.argmax()

    def _validation_step(self, batch: object, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._log_scores("val", self.trainer.val_dataloaders, labelled(batch), batch_idx, dataloader_idx)

    @torch.compiler.disable
    def _log_scores(self, split: str, loaders: object, batch: Labelled, number: int, loader_number: int) -> None:
        """Score a batch of a dev or test loader, and add its counts to the logged metrics."""
        loader = tree_leaves(loaders)[loader_number]
        if number == 0:
            self._rows_seen = 0
        places = _places_in(loader, self._rows_seen, len(batch.gold))
        self._rows_seen += len(places)
        if (cache := self._dev_cache()) is None:
            structure = self(batch.inputs)
        else:
            structure = self._score(cache.outputs((loader_number, number), batch, self._encode))
        examples = getattr(loader, "dataset", None)
        if isinstance(examples, TextExamples) and (model := model_of(examples)) and model.can_read(structure):
            found = _counts_of_texts(model, structure, batch, examples, places, self._objective)
            if split == "val" and loader_number == 0 and model.calibrates_on(examples, number):
                self._keep_for_calibration(structure, examples, number, places)
        else:
            found = _counts_of_any_batch(as_structure(structure), batch, places, self.scorer, self._objective)
        for name, (numerator, denominator) in found.items():
            key = f"{split}_{name}_{loader_number}"
            if key not in self.scores:
                with torch.inference_mode(False):
                    self.scores[key] = Ratio().to(self.device)
            metric = cast(Ratio, self.scores[key])
            metric.update(numerator, denominator)
            self.log(f"{split}_{name}", metric, prog_bar=True, batch_size=1, metric_attribute=f"scores.{key}")

    def _score(self, outputs: object) -> Structure:
        return self.scorer(outputs)

    def _encode(self, inputs: object) -> object:
        assert self.backbone is not None
        return self.backbone(inputs)

    def _dev_cache(self) -> ValidationCache | None:
        """Return the cache of the backbone's outputs, while those hold."""
        return None

    # The model.

    def _predictor(self, data_name: str, kinds: tuple[str, ...]) -> Predictor:
        features = self._text_model
        if features is None or features.kind not in kinds:
            raise InputError(f"only a module that was trained on a {data_name} has that")
        return Predictor(self._as_model())

    @property
    def _has_custom_forward(self) -> bool:
        return type(self).forward is not ScoringModule.forward

    def _can_be_saved(self) -> bool:
        """Tell whether a model's folder could hold all that gives its scores."""
        parts = (part for part in (self.scorer, self.backbone) if part is not None)
        are_tensors = all(isinstance(value, Tensor) for part in parts for value in part.state_dict().values())
        return are_tensors and not self._has_custom_forward

    def _as_model(self, gathered: Mapping[str, Tensor] | None = None) -> NetworkModel:
        """Return the features with this module as their network. Its weights are `gathered` if it is sharded."""
        model = copy.copy(self._text_model)
        assert model is not None
        model.network = Network(self, plain_arguments(self.hparams), gathered, self._has_custom_forward)
        sharpness = self._updated_sharpness()
        model.sharpness = sharpness or 1.0
        figures = {} if self.report is None else self.report.as_dict()
        model.training = {"objective": self._objective, "calibrated": sharpness is not None or self._objective == "log"}
        model.training |= {name: value for name, value in figures.items() if name != "seconds"}
        return model

    def _keep_for_calibration(self, structure: Structure, examples: TextExamples, number: int, places: Tensor) -> None:
        if self.trainer.state.fn != "fit" or self.trainer.sanity_checking:
            return
        if number == 0:
            self._held_out = []
        if rows := (places >= 0).nonzero()[:, 0].tolist():
            self._held_out.append(Scored.of(structure[rows], examples, places[rows].numpy()))

    def _calibrate(self) -> None:
        """Score held-out examples, if the model needs them and nothing has yet."""

    def _updated_sharpness(self) -> float | None:
        """Calibrate on any held-out scores that wait, and return the model's sharpness."""
        held_out, self._held_out = self._held_out, []
        if held_out and (model := model_of(held_out[0].examples)) and model.can_read(held_out[0].structure):
            self._sharpness = model.sharpness_for(held_out, self._objective)
        return self._sharpness

    # Checkpoints.

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *arguments: Any, **options: Any) -> Self:
        """Give the `scorer`, and the `backbone` if there is one. A `LightningCLI`'s checkpoint can make both itself."""
        if "scorer" in options:
            options = dict.fromkeys([*_OBJECTS, "_instantiator"]) | options
        else:  # Lightning allows this instantiator for the checkpoints of both its packages.
            options = {"_instantiator": "pytorch_lightning.cli.instantiate_module"} | options
        return super().load_from_checkpoint(checkpoint_path, *arguments, **options)

    def on_save_checkpoint(self, checkpoint: Json) -> None:
        """Add the model's features and its calibration."""
        saved: Json = {"version": migrations.CHECKPOINT_VERSION, "has_custom_forward": self._has_custom_forward}
        if (features := self._text_model) is not None:
            saved |= {"features": saved_features(features), "sharpness": self._updated_sharpness()}
        checkpoint["eg_module"] = saved  # Both modules use this key.

    def on_load_checkpoint(self, checkpoint: Json) -> None:
        """Take the model's features and its calibration, and have the data module take the features too."""
        migrations.upgrade_eg_module(checkpoint, 1)
        saved = checkpoint.get("eg_module", {})
        self._sharpness = saved.get("sharpness")
        self._held_out = []
        if "features" in saved:
            self._text_model = restored_features(saved["features"])
            if isinstance(data := getattr(self._trainer, "datamodule", None), TextDataModule):
                data._adopt(self._text_model)

    def get_extra_state(self) -> Json:
        """Return the report and the sharpness, which belong to the weights and so travel with them.

        A process that the trainer has spawned hands back only its state, so that has the features too.
        """
        state: Json = {} if self.report is None else self.report.as_dict()
        state["sharpness"] = self._updated_sharpness()
        if self._text_model is not None and self._trainer is not None and trainer_state.has_spawned(self.trainer):
            state["features"] = saved_features(self._text_model)
        return state

    def set_extra_state(self, state: Json | None) -> None:
        figures = dict(state or {})
        if "features" in figures:
            self._text_model = restored_features(figures.pop("features"))
        self._sharpness = figures.pop("sharpness", None) or self._sharpness
        self._held_out = []
        self.report = Report(**figures) if figures else None

    def _note_hyperparameters(self) -> None:
        """Save the arguments of the calling constructor. Modules are among them only as a config names them."""
        frame = sys._getframe(1)
        for package in [each for each in PACKAGES if trainer_state.is_built_by_cli(each)] or PACKAGES[:1]:
            ignored = [] if trainer_state.is_built_by_cli(package) else _OBJECTS
            package.LightningModule.save_hyperparameters(self, ignore=ignored, frame=frame, logger=False)


def _places_in(loader: object, before: int, count: int) -> Tensor:
    """Return the places of a batch's rows in the data set, with −1 for those that DDP repeats to fill it."""
    places = torch.arange(before, before + count)
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler):
        return places
    places = places * sampler.num_replicas + sampler.rank
    return places.masked_fill(places >= len(sampler.dataset), -1)  # type: ignore[arg-type]


def _counts_of_texts(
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


def _counts_of_any_batch(
    structure: Structure, batch: Labelled, places: Tensor, scorer: nn.Module, objective: str
) -> Counts:
    """Score a batch of a user's own loader by its gold labels alone. Rows whose place is −1 are left out."""
    counted = (places >= 0).to(batch.gold.device)
    if not isinstance(structure, Chain):
        return _loss(structure, batch, counted, objective) | _counts_of_structure(structure, batch.gold, counted)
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


def _counts_of_structure(structure: Structure, gold: Tensor, counted: Tensor) -> Counts:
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
