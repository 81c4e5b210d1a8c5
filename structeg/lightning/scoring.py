"""What `EGModule` and `GradientModule` share: they predict, score dev data, and become a model in the same way."""

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from structeg.errors import InputError
from structeg.io import migrations
from structeg.io.state import Json
from structeg.lightning import counts, trainer_state
from structeg.lightning.data import TextDataModule
from structeg.lightning.packages import PACKAGES, LightningModule
from structeg.models.custom.batches import Labelled, ValidationCache, as_structure, inputs_of, labelled
from structeg.models.custom.examples import TextExamples
from structeg.models.custom.model import NetworkModel, Scored, model_of, restored_features, saved_features
from structeg.models.custom.network import Network, plain_arguments
from structeg.models.custom.tagger import NetworkTagger
from structeg.models.predictor import Predictor
from structeg.report import Report
from structeg.structures.chain.structure import LinearChain
from structeg.structures.common.objectives import objective_named
from structeg.structures.contract.base import Structure

_OBJECTS = ["scorer", "backbone", "optimizer", "lr_scheduler"]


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
        self._features: NetworkModel | None = None  # the data module's, or a checkpoint's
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
        model = self._features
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
        places = counts.places_in(loader, self._rows_seen, len(batch.gold))
        self._rows_seen += len(places)
        if (cache := self._dev_cache()) is None:
            structure = self(batch.inputs)
        else:
            structure = self._score(cache.outputs((loader_number, number), batch, self._encode))
        examples = getattr(loader, "dataset", None)
        if isinstance(examples, TextExamples) and (model := model_of(examples)) and model.can_read(structure):
            found = counts.of_texts(model, structure, batch, examples, places, self._objective)
            if split == "val" and loader_number == 0 and model.calibrates_on(examples, number):
                self._keep_for_calibration(structure, examples, number, places)
        else:
            found = counts.of_any_batch(as_structure(structure), batch, places, self.scorer, self._objective)
        for name, (numerator, denominator) in found.items():
            key = f"{split}_{name}_{loader_number}"
            if key not in self.scores:
                with torch.inference_mode(False):
                    self.scores[key] = counts.Ratio().to(self.device)
            metric = cast(counts.Ratio, self.scores[key])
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
        features = self._features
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
        model = copy.copy(self._features)
        assert model is not None
        model.network = Network(self, plain_arguments(self.hparams), gathered, self._has_custom_forward)
        sharpness = self._calibrated()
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

    def _calibrated(self) -> float | None:
        """Return the model's sharpness, by the latest held-out scores if there are any."""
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
        if (features := self._features) is not None:
            saved |= {"features": saved_features(features), "sharpness": self._calibrated()}
        checkpoint["eg_module"] = saved  # Both modules use this key.

    def on_load_checkpoint(self, checkpoint: Json) -> None:
        """Take the model's features and its calibration, and have the data module take the features too."""
        migrations.upgrade_eg_module(checkpoint, 1)
        saved = checkpoint.get("eg_module", {})
        self._sharpness = saved.get("sharpness")
        self._held_out = []
        if "features" in saved:
            self._features = restored_features(saved["features"])
            if isinstance(data := getattr(self._trainer, "datamodule", None), TextDataModule):
                data._adopt(self._features)

    def get_extra_state(self) -> Json:
        """Return the report and the sharpness, which belong to the weights and so travel with them.

        A process that the trainer has spawned hands back only its state, so that has the features too.
        """
        state: Json = {} if self.report is None else self.report.as_dict()
        state["sharpness"] = self._calibrated()
        if self._features is not None and self._trainer is not None and trainer_state.has_spawned(self.trainer):
            state["features"] = saved_features(self._features)
        return state

    def set_extra_state(self, state: Json | None) -> None:
        figures = dict(state or {})
        if "features" in figures:
            self._features = restored_features(figures.pop("features"))
        self._sharpness = figures.pop("sharpness", None) or self._sharpness
        self._held_out = []
        self.report = Report(**figures) if figures else None

    def _note_hyperparameters(self) -> None:
        """Save the arguments of the calling constructor. Modules are among them only as a config names them."""
        frame = sys._getframe(1)
        for package in [each for each in PACKAGES if trainer_state.is_built_by_cli(each)] or PACKAGES[:1]:
            ignored = [] if trainer_state.is_built_by_cli(package) else _OBJECTS
            package.LightningModule.save_hyperparameters(self, ignore=ignored, frame=frame, logger=False)
