"""The half of `EGModule` that uses a scorer: prediction, validation and testing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from structeg.errors import InputError
from structeg.io.state import Json
from structeg.lightning import trainer_state
from structeg.lightning.batches import Labelled, inputs_of, labelled, without_half
from structeg.lightning.cache import ValidationCache
from structeg.lightning.calibration import Scored, is_kept, sharpness_for
from structeg.lightning.evaluation import counts_of, places_in
from structeg.lightning.metrics import Ratio
from structeg.lightning.packages import LightningModule
from structeg.lightning.tagged import Featuriser, ModuleTagger, TaggedExamples
from structeg.models.predictor import Predictor
from structeg.structures.chain.base import Chain
from structeg.structures.chain.structure import LinearChain
from structeg.structures.contract.base import Structure


class ScoringModule(LightningModule):
    scorer: nn.Module
    backbone: nn.Module | None
    scores: nn.ModuleDict  # the metrics that it logs
    _settings: Json
    _featuriser: Featuriser | None = None
    _validation_cache: ValidationCache | None = None
    _sharpness: float | None = None  # of its tagger, as far as that is known
    _dev_scores: tuple[Scored, ...] = ()  # of the latest validation, until they have calibrated the tagger
    _rows_seen = 0  # of the present validation or test loader

    def forward(self, inputs: object) -> Structure:
        return self.scorer(inputs) if self.backbone is None else self._score(without_half(self.backbone(inputs)))

    @property
    def tagger(self) -> Predictor:
        """After training on a `TaggingDataModule`: the module with the interface of `structeg.fit`'s model.

        Its `predict`, `entities`, `marginals`, `nbest` and `evaluate` take new text. To save it, save a checkpoint.
        """
        if self._featuriser is None:
            raise InputError("only a module that was trained on a TaggingDataModule knows how to read text")
        return ModuleTagger(self._featuriser, self, self._calibrated())

    @property
    def validation_step(self) -> Callable[..., object]:  # type: ignore[override]
        """Lightning warns of a validation step without a loader, so there is one only with a loader."""
        if self._trainer is not None and not trainer_state.has_validation_loader(self.trainer):
            return super().validation_step
        return self._validation_step

    def test_step(self, batch: object, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._log_scores("test", self.trainer.test_dataloaders, labelled(batch), batch_idx, dataloader_idx)

    def predict_step(self, batch: object, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor | list[list[str]]:
        """The best labels. For a batch of a `TaggingDataModule`, those are each sentence's tags."""
        structure = self(inputs_of(batch))
        if self._featuriser is None or not isinstance(structure, Chain):
            return structure.argmax()
        return self._featuriser.tags_of(structure.argmax(), structure.mask)

    def _validation_step(self, batch: object, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._log_scores("val", self.trainer.val_dataloaders, labelled(batch), batch_idx, dataloader_idx)

    def _log_scores(self, split: str, loaders: Any, batch: Labelled, number: int, loader_number: int) -> None:
        loader = tree_leaves(loaders)[loader_number]
        if number == 0:
            self._rows_seen = 0
        places = places_in(loader, self._rows_seen, len(batch.gold))
        self._rows_seen += len(places)
        if self._validation_cache is None or self._others_have_moved():
            structure = self(batch.inputs)
        else:
            structure = self._score(self._validation_cache.outputs((loader_number, number), batch, self._encode))
        examples = getattr(loader, "dataset", None)
        is_dev = split == "val" and loader_number == 0 and self.trainer.state.fn == "fit"
        if is_dev and not self.trainer.sanity_checking:
            self._keep_for_calibration(structure, examples, number, places)
        counts = counts_of(structure, batch, places, examples, self.scorer, self._settings["objective"])
        for name, (numerator, denominator) in counts.items():
            key = f"{split}_{name}_{loader_number}"
            if key not in self.scores:
                with torch.inference_mode(False):
                    self.scores[key] = Ratio().to(self.device)
            metric: Any = self.scores[key]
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
            self._sharpness = sharpness_for(self._featuriser, self._dev_scores, self._settings["objective"])
            self._dev_scores = ()
        return self._sharpness

    def _score(self, outputs: object) -> Structure:
        """Mixed precision is for the backbone alone."""
        with torch.autocast(self.device.type, enabled=False):
            return self.scorer(outputs)

    def _encode(self, inputs: object) -> Any:
        assert self.backbone is not None
        with self.trainer.precision_plugin.forward_context():
            return without_half(self.backbone(inputs))

    def _others_have_moved(self) -> bool:
        """Whether the backbone has changed since its outputs were cached."""
        raise NotImplementedError
