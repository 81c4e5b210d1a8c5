"""What every kind of model shares when a user's network gives its scores, and how such a model is opened."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, cast

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io import migrations
from structeg.io.files import PathLike
from structeg.io.sentences import Inputs, Sentence
from structeg.io.state import Json, ModelState, opening, require
from structeg.models.base import Model, Predicted, Weight
from structeg.models.calibration import Calibration, LogLoss, best_calibration, binary_surprise
from structeg.models.checkpoints import packed_model, unpacked_model
from structeg.models.custom.examples import Gold, TextExamples
from structeg.models.custom.network import Maker, Network, as_array, plain_arguments, weights_of
from structeg.models.custom.vocabulary import Vocabulary
from structeg.models.encoder.network import Subwords
from structeg.models.options import shareable_name
from structeg.models.registry import kind_named
from structeg.models.tagger.tokens import NamedTokens, TokenModel
from structeg.structures.chain.structure import LinearChain
from structeg.structures.common.checks import IGNORED
from structeg.structures.common.parts import map_parts, present
from structeg.structures.contract.base import Structure
from structeg.structures.contract.conditioning import sharpened

Found = TypeVar("Found")
_BATCH_EFFORT = 4096  # padding included, in the units of `Model.effort`
_PROBED_WORDS = 12
_LIKELY = 0.05  # A part of this probability counts in calibration, though it is not predicted.


class NetworkModel(Model[TextExamples, Predicted]):
    """A model whose scores come from a user's network. It makes batches, and reads predictions off structures.

    A data module holds one. Once it has a `network`, it predicts and saves as any model does.
    """

    structures: ClassVar[type[Structure] | tuple[type[Structure], ...]]  # what the scorer may return
    structure_name: ClassVar[str]  # the same, for a message
    dimensions: ClassVar[int] = 4  # of that structure's first scores, whose last is the labels
    skips_subwords: ClassVar[bool] = False  # whether the structure runs over an encoder's subwords, and masks some
    calibrated_words: ClassVar[int] = 3000  # Every checkpoint is calibrated, so this must take little of an epoch.

    vocabulary: Vocabulary | None = None
    subwords: Subwords | None = None
    encoder_name: str | None = None  # of the encoder that the subwords are for
    vector_size = 0  # of that encoder's vectors
    network: Network

    # What a kind supplies.

    @abstractmethod
    def sizes(self) -> Json:
        """Return this kind's sizes that a scorer's constructor may take, such as `labels`."""

    @abstractmethod
    def gold_of(self, sentences: Sequence[Sentence]) -> Gold:
        """Number the labels of held-out sentences, as far as the model has them."""

    @abstractmethod
    def read_off(self, structure: Structure, examples: TextExamples, rows: Array) -> list[Predicted]:
        """Return the best predictions of a structure for these rows of the examples."""

    # The same for all kinds.

    def arguments(self) -> Json:
        """Return all that a scorer or a backbone may take by name."""
        found = self.sizes()
        found |= {"encoder": self.encoder_name, "vector_size": self.vector_size, "vectors": None}
        found |= {"num_labels": len(found["labels"]), "num_words": 0, "num_characters": 0}
        if (vocabulary := self.vocabulary) is not None:
            found |= {"num_words": vocabulary.num_words, "num_characters": vocabulary.num_characters}
            found["vectors"] = None if vocabulary.vectors is None else torch.from_numpy(vocabulary.vectors)
        return found

    @property
    def needs_torch(self) -> bool:
        return True

    def examples_of(self, inputs: Sequence[Inputs]) -> TextExamples:
        """Make the examples of these sentences, with the inputs that every kind has."""
        examples = TextExamples(self, inputs, np.array(list(map(self.count_tokens, inputs)), np.int64))
        if self.vocabulary is not None:
            examples.add_words(self.vocabulary)
        if self.subwords is not None and inputs:
            examples.add_subwords(self.subwords, as_positions=self.skips_subwords)
        return examples

    def decode(self, prepared: TextExamples) -> list[Predicted]:
        found = self.for_each(prepared, lambda structure, rows: self.read_off(structure, prepared, rows))
        return [self.for_no_words() if prediction is None else prediction for prediction in found]

    def for_no_words(self) -> Predicted:
        """Return the prediction for a sentence of no words, which the network never sees."""
        return []  # type: ignore[return-value]

    def for_each(
        self, examples: TextExamples, read: Callable[[Structure, Array], Sequence[Found]]
    ) -> list[Found | None]:
        """Run the network on batches of like length, and give what `read` finds for each sentence that has words."""
        found: list[Found | None] = [None] * len(examples)
        counts = np.diff(examples.starts)
        waiting = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        while len(waiting):
            rows, waiting = np.split(waiting, [max(_BATCH_EFFORT // self.effort(examples.sentences[waiting[0]]), 1)])
            try:
                scored = self.network(examples.__getitems__(rows))
            except Exception as error:
                longest = f"{counts[rows[0]]:,} tokens: {examples.sentences[rows[0]][0]!r:.100}"
                error.add_note(f"Your network failed on a batch whose longest sentence has {longest}")
                raise
            structure = self.checked_structure(scored, examples, rows)
            for row, result in zip(rows.tolist(), read(structure, rows), strict=True):
                found[row] = result
        return found

    def distributions(self, examples: TextExamples) -> list[Structure | None]:
        """Return each sentence's calibrated distribution, as a batch of one on the CPU. It may have padding."""

        def rows_of(structure: Structure, rows: Array) -> list[Structure]:
            calibrated = sharpened(_copied_to_cpu(structure), self.sharpness)
            return [calibrated[row] for row in range(len(rows))]

        return self.for_each(examples, rows_of)

    def can_read(self, structure: object) -> bool:
        """Tell whether a scorer's structure is of this model's kind, and has its labels."""
        if not isinstance(structure, self.structures):
            return False
        shape = structure._like.shape
        return len(shape) == self.dimensions and shape[-1] == len(self.sizes()["labels"])

    def checked_structure(self, structure: object, examples: TextExamples, rows: Array) -> Structure:
        """Refuse what a scorer has returned for these rows, unless this model can read it. Rows of −1 are skipped."""
        if not (isinstance(structure, Structure) and self.can_read(structure)):
            count = len(self.sizes()["labels"])
            found = repr(structure) if isinstance(structure, Structure) else f"a {type(structure).__name__}"
            raise InputError(
                f"for this data the scorer must return {self.structure_name} of {count} labels, got {found}"
            )
        is_chain = isinstance(structure, LinearChain)
        lengths = structure.mask.sum(1) if isinstance(structure, LinearChain) else vars(structure)["lengths"]
        if ((lengths.numpy(force=True) != np.diff(examples.starts)[rows]) & (rows >= 0)).any():
            key = "mask" if is_chain else "lengths"
            raise InputError(
                f'the scorer must give batch["{key}"] to its structure, which would else cover the padding'
            )
        return structure

    # Calibration.

    def calibrates_on(self, examples: TextExamples, batch_number: int) -> bool:
        """Tell whether this batch of the dev data is among the few that calibrate."""
        return batch_number % math.ceil(examples.starts[-1] / self.calibrated_words) == 0

    def sharpness_for(self, batches: Sequence["Scored"], objective: str) -> float:
        """Return the factor on these batches' scores at which they best predict their known labels."""
        losses = [self.log_loss_on(batch) for batch in batches]
        return best_calibration(losses, objective, with_offset=False).sharpness

    def log_loss_on(self, batch: "Scored") -> LogLoss:
        """Return the log loss of the confidences in a batch's likely parts, in the sentences with whole labels."""
        assert batch.examples.gold is not None
        whole = np.flatnonzero(batch.examples.gold.is_whole[batch.rows])
        if not len(whole):
            return lambda _: 0.0
        structure = batch.structure[whole.tolist()]
        gold = _padded_to(batch.examples.__getitems__(batch.rows)["labels"][whole], structure._label_shape)
        predicted = present(structure.indicator(structure.argmax()))[0]
        counted = (predicted > 0) | (present(structure.marginals())[0] > _LIKELY)
        are_right = present(structure._indicator(gold))[0][counted].numpy()

        def loss(calibration: Calibration) -> float:
            marginals = present(sharpened(structure, calibration.sharpness).marginals())[0]
            return binary_surprise(marginals[counted].numpy(), are_right)

        return loss

    # Saving.

    def probe(self) -> Json | None:
        """Return a batch of one made-up sentence, whose scores tell one network from another. It needs words."""
        if self.vocabulary is None:
            return None
        words = list(islice(self.vocabulary.words, 0, None, len(self.vocabulary.words) // _PROBED_WORDS + 1)) or ["a"]
        features = [["0"] * len(words)] * (getattr(self, "columns", 1) - 1)
        return self.prepare([[words, *features]]).__getitems__([0])

    def features_state(self) -> ModelState:
        """Return the saved state of all but the network."""
        state = super().state()
        if self.vocabulary is not None:
            state.nest("vocabulary", self.vocabulary.state())
        if self.subwords is not None:
            state.settings["subwords"] = [self.subwords.tokenizer.to_str(), self.subwords.unknown, self.vector_size]
            state.settings["encoder_name"] = self.encoder_name
        return state

    def state(self, dtype: DTypeLike = np.float32) -> ModelState:
        state = self.features_state()
        if self.encoder_name is not None:
            state.settings["encoder_name"] = shareable_name(self.encoder_name)
        vectors = None if self.vocabulary is None else self.vocabulary.vectors
        state.nest("network", self.network.state(vectors, self.probe()))
        return state

    @classmethod
    def restore(cls, state: ModelState) -> Self:
        model = super().restore(state)
        if "vocabulary" in state.settings:
            model.vocabulary = Vocabulary.restore(state.nested("vocabulary"))
        if "subwords" in state.settings:
            from tokenizers import Tokenizer

            settings: tuple[str, int, int] = state.setting("subwords", tuple[str, int, int])
            tokenizer, unknown, model.vector_size = settings
            model.subwords = Subwords(Tokenizer.from_str(tokenizer), unknown)
            model.encoder_name = state.setting("encoder_name", str | None) if "encoder_name" in state.settings else None
        return model

    def count_weights(self) -> int:
        return sum(int(parameter.count_nonzero()) for parameter in self.network.module.parameters())

    def strongest(self, count: int) -> dict[str, list[Weight]]:
        return {}

    def _packed_weights(self, rows: Array, dtype: DTypeLike) -> dict[str, Array]:
        return {}

    def _restore_weights(self, state: ModelState) -> None:
        """Restore nothing, since the network has the weights."""


class NetworkTokenModel(NetworkModel[Predicted], TokenModel[TextExamples, Predicted]):
    """What a network's tagger and its model of nested entities share. They keep the built-in models' features."""

    calibrated_words = 8000

    @property
    def weights(self) -> Array:  # type: ignore[override]
        """Ones in place of the network's weights, so that every attribute counts as used and is saved."""
        return np.broadcast_to(np.int8(1), self.shape)

    @classmethod
    def like(cls, built_in: Any) -> Self:
        """Take over the labels, the features, the layout and the rules of a built-in model of the same kind."""
        model = cls(built_in.labels, built_in.tagging, built_in.features, built_in.scores, built_in.resources)  # type: ignore[call-arg]
        model.layout = built_in.layout
        model.rules = built_in.rules
        model.checksums = built_in.checksums
        return model

    def named_tokens(self, inputs: Sequence[Inputs]) -> NamedTokens:
        return NamedTokens(list(map(self.words_for_display, inputs)), None, {}, "network")


class Scored(NamedTuple):
    """This is a network's structure for some rows of labelled examples."""

    structure: Structure
    examples: TextExamples
    rows: Array

    @classmethod
    def of(cls, structure: Structure, examples: TextExamples, rows: Array) -> "Scored":
        """Keep a copy of the structure on the CPU, since its scores may be the very parameters that go on training."""
        return cls(_copied_to_cpu(structure), examples, rows)


def model_of(examples: object) -> NetworkModel | None:
    """Return the model that has made a loader's data set, if one has."""
    return cast(NetworkModel, examples.model) if isinstance(examples, TextExamples) else None


def _copied_to_cpu(structure: Structure) -> Structure:
    """Copy a structure to the CPU, in float64 and without its graph."""
    copied = structure.with_potentials(map_parts(lambda part: part.detach().cpu().double().clone(), structure._scores))
    vars(copied).update({name: value.cpu() for name, value in vars(copied).items() if isinstance(value, Tensor)})
    return copied


def _padded_to(labels: Tensor, shape: Sequence[int]) -> Tensor:
    """Pad labels with −100 to this shape. A structure is wider than its rows' labels if it lost its longest row."""
    padding = [amount for have, want in zip(labels.shape[::-1], shape[::-1]) for amount in (0, want - have)]
    return torch.nn.functional.pad(labels, padding, value=IGNORED)


def saved_features(model: NetworkModel) -> Json:
    """Return a model's state without its network, in the types that a checkpoint takes."""
    return packed_model(model.features_state())


def restored_features(saved: Json) -> NetworkModel:
    """Make a model without its network from what `saved_features` gave."""
    with opening("the checkpoint"):
        return restored(unpacked_model(saved, "the checkpoint"))


def restored(state: ModelState) -> NetworkModel:
    """Make a model of any kind from its saved state, without its network."""
    name = kind_named(state.setting("kind", str)).network_model
    require(name, "no network serves its kind")
    return resolve_name(f"structeg.models.custom.{name}").restore(state)


def check_scores(structure: Structure) -> None:
    """Refuse scores under which some row has no best structure."""
    if not structure.max_score().isfinite().all():
        raise InputError("the scorer gave scores that hold NaN, or that forbid every structure")


def best_labels(structure: Structure) -> Array:
    """Return a structure's best labels. Only a row that has none at all can come from bad scores."""
    labels = structure.argmax()
    if (labels.flatten(1) == IGNORED).all(1).any():
        check_scores(structure)
    return labels.numpy(force=True)


def from_folder(state: ModelState, path: PathLike, makers: Mapping[str, Maker | None]) -> NetworkModel:
    """Make a saved model, and its network by the user's classes."""
    with opening(path):
        model = restored(state)
        network = state.nested("network")
    model.network = Network.restore(network, makers, model.arguments(), path)
    model.network.check_same(network, model.probe(), path)
    return model


def from_checkpoint(checkpoint: Json, path: PathLike, makers: Mapping[str, Maker | None]) -> NetworkModel:
    """Make the model of an `EGModule` or a `GradientModule`, and its network by the user's classes."""
    network = ModelState({}, {})
    with opening(path):
        migrations.upgrade_eg_module(checkpoint, 1)
        saved = checkpoint["eg_module"]
        if "features" not in saved:
            raise InputError(f"{path} was not trained on structeg's data modules; open it with load_from_checkpoint")
        if saved.get("has_custom_forward"):
            raise InputError(f"the module of {path} has a forward of its own; open it with its load_from_checkpoint")
        model = restored_features(saved["features"])
        model.sharpness = saved["sharpness"] or 1.0
        model.training = {"calibrated": saved["sharpness"] is not None}
        hyperparameters = checkpoint.get("hyper_parameters", {})
        for name, arguments in plain_arguments(hyperparameters).items():
            if weights := weights_of(name, checkpoint["state_dict"]):
                given = hyperparameters.get(name)
                class_path = given["class_path"] if isinstance(given, dict) else f"that was its {name}"
                arrays = {key: as_array(key, value) for key, value in weights.items()}
                network.nest(name, ModelState({"class": class_path, "arguments": arguments}, arrays))
    vectors = model.arguments()["vectors"]
    if vectors is not None and all(array.shape != vectors.shape for array in network.arrays.values()):
        raise InputError(f"{path} lacks the word vectors, which are not among its weights; open the model's folder")
    model.network = Network.restore(network, makers, model.arguments(), path)
    return model
