"""A tagger's features without its weights: from sentences to batches of tensors, and from a chain back to tags."""

import copy
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple, NoReturn, Self

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor, nn
from torch.utils.data import Dataset

from structeg.arrays import Array, ranges, starts_of
from structeg.errors import InputError
from structeg.io import migrations
from structeg.io.sentences import Inputs, Sentence, words_in
from structeg.io.state import Json, ModelState, opening
from structeg.linear.features import Numbering
from structeg.linear.matrix import FeatureMatrix, pad_columns
from structeg.models.base import Known
from structeg.models.calibration import best_calibration
from structeg.models.checkpoints import packed_model
from structeg.models.encoder.network import Subwords
from structeg.models.predictor import Predictor
from structeg.models.tagger.model import Tagger
from structeg.models.tagger.posterior import Posterior
from structeg.models.weights import Weight
from structeg.nn.sparse import packed
from structeg.structures.chain.structure import LinearChain
from structeg.structures.common.checks import IGNORED
from structeg.structures.common.parts import map_parts
from structeg.text.metrics import Scores, definite_tags

_BATCH = 32
_DEV_TOKENS = 8000  # Every checkpoint is calibrated, so this must take little of an epoch.
_UNCALIBRATED = "this module was saved before calibration, so its confidences are too low; resume its training once"


class Featuriser(Tagger):
    """A tagger without weights. Given a function `chain_of` from a batch to its chain, it predicts as any does."""

    subwords: Subwords | None = None
    vector_size = 0  # of the encoder that the subwords are for
    calibration_warning: str | None = None
    chain_of: Callable[[Json], object]

    @classmethod
    def of(cls, tagger: Tagger) -> Self:
        featuriser = cls(tagger.labels, tagger.tagging, tagger.features, tagger.scores, tagger.resources)
        featuriser.layout = tagger.layout
        featuriser._restore_weights(ModelState({}, {}))
        return featuriser

    def predict(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[str]]:
        if known is not None:
            return super().predict(inputs, known)
        return [tags for found in self._chains(inputs) for tags in self.tags_of(found.argmax(), found.mask)]

    def _free_posteriors(self, inputs: Sequence[Inputs]) -> Iterator[tuple[Array, Posterior | None]]:
        for found in self._chains(inputs):
            paths, masks = found.argmax().numpy(force=True), found.mask.numpy(force=True)
            for path, mask, posterior in zip(paths, masks, posteriors_of(found)):
                yield path[mask], None if posterior is None else posterior.sharpened(self.sharpness)

    def tags_of(self, labels: Tensor, mask: Tensor) -> list[list[str]]:
        """Turn a batch's label numbers into each sentence's tags, in the data's own scheme."""
        if (labels[mask] < 0).any():
            raise InputError("the scorer gave scores that hold NaN, or that forbid every sequence")
        return [self.tags(row[kept].tolist()) for row, kept in zip(labels.numpy(force=True), mask.numpy(force=True))]

    def saved(self) -> Json:
        """Return its state in the types that a checkpoint takes."""
        state = self.state()
        if self.subwords is not None:
            tokenizer = self.subwords.tokenizer.to_str()
            state.settings["subwords"] = [tokenizer, self.subwords.unknown, self.vector_size]
        return packed_model(state)

    @classmethod
    def from_saved(cls, saved: Json) -> Self:
        """Restore the features, and any tokenizer, from a checkpoint's entry."""
        with opening("the checkpoint"):
            arrays = {name: tensor.numpy(force=True) for name, tensor in saved["arrays"].items()}
            state = ModelState(json.loads(saved["settings"]), arrays)
            featuriser = cls.restore(migrations.current_model(state, saved["version"], "the checkpoint"))
            if "subwords" in state.settings:
                from tokenizers import Tokenizer

                settings: tuple[str, int, int] = state.setting("subwords", tuple[str, int, int])
                tokenizer, unknown, featuriser.vector_size = settings
                featuriser.subwords = Subwords(Tokenizer.from_str(tokenizer), unknown)
        return featuriser

    def count_weights(self) -> int:
        return 0

    def strongest(self, count: int) -> dict[str, list[Weight]]:
        return {}

    def _chains(self, inputs: Sequence[Inputs]) -> Iterator[LinearChain]:
        examples = TaggedExamples(self, inputs) if inputs else ()
        for first in range(0, len(examples), _BATCH):
            found = self.chain_of(examples.__getitems__(range(len(examples))[first : first + _BATCH]))  # type: ignore[union-attr]
            if not isinstance(found, LinearChain):
                raise InputError(f"tags need a scorer that returns a LinearChain, got {type(found).__name__}")
            yield found

    def _packed_weights(self, rows: Array, dtype: DTypeLike) -> dict[str, Array]:
        return {}

    def _restore_weights(self, state: ModelState) -> None:
        self.weights = np.broadcast_to(np.int8(1), self.shape)  # So every attribute counts as used, and is saved.


class ModuleTagger(Predictor):
    """A module that maps a featuriser's batches to chains, as a model."""

    def __init__(
        self, featuriser: Featuriser, module: nn.Module, device: Callable[[], torch.device], sharpness: float | None
    ) -> None:
        """Wrap the module. A `sharpness` of None says that it has not been calibrated."""

        @torch.no_grad()
        def chain_of(batch: Json) -> object:
            with evaluating(module):
                return module({name: tensor.to(device()) for name, tensor in batch.items()})

        model = copy.copy(featuriser)
        model.chain_of = chain_of
        model.sharpness = sharpness or 1.0
        model.calibration_warning = _UNCALIBRATED if sharpness is None else None
        super().__init__(model)

    def save(self, path: object) -> NoReturn:
        raise InputError("this tagger is a module of your own; save it with trainer.save_checkpoint")

    def __getstate__(self) -> NoReturn:
        self.save(None)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put the module into eval mode for a while. Its parts that were in that mode stay so."""
    training = [part for part in module.modules() if part.training]
    module.eval()
    try:
        yield
    finally:
        for part in training:
            part.training = True


def posteriors_of(chain: LinearChain) -> Iterator[Posterior | None]:
    """Give each row's distribution over the positions that its mask keeps, or None if it keeps none."""
    emissions, moves, start, end = (
        None if part is None else part.double().numpy(force=True) for part in chain.potentials
    )
    assert emissions is not None and moves is not None  # noqa: PT018
    ends = np.stack(
        [np.zeros((len(emissions), emissions.shape[2])) if part is None else part for part in (start, end)], 1
    )
    for row, mask in enumerate(chain.mask.numpy(force=True)):
        steps = moves[row] if moves.ndim == 3 else moves[row, np.flatnonzero(mask)[1:] - 1].reshape(-1, moves.shape[3])
        parts = np.concatenate([emissions[row, mask], steps, ends[row]])
        yield Posterior(pad_columns(parts, -np.inf), int(mask.sum()), parts.shape[1]) if mask.any() else None


class TaggedExamples(Dataset[Json]):
    """A position is a word, or with an encoder a subword. A word's attributes and label stand at its first one."""

    def __init__(
        self,
        featuriser: Featuriser,
        inputs: Sequence[Inputs],
        sentences: Sequence[Sentence] = (),
        matrix: FeatureMatrix | None = None,
        labels: Array | None = None,
    ) -> None:
        """Featurise the inputs. `sentences` have their gold tags, and training gives `matrix` and `labels`."""
        matrix = featuriser.prepare(inputs) if matrix is None else matrix
        self.featuriser = featuriser
        self.sentences = sentences
        self.starts = matrix.items[0]
        self.pointers = matrix.pointers[: self.starts[-1] + 1]
        used = slice(self.pointers[-1])
        self.attributes = packed(matrix.attributes[used], matrix.values[used] if len(matrix.values) else None)
        self.labels = self._known_labels() if labels is None and sentences else labels
        weights = np.array([sentence.weight for sentence in sentences], np.float64)
        self.weights = None if (weights == 1).all() else weights
        self.lengths = np.diff(self.starts)  # in positions
        self.positions = ranges(np.zeros_like(self.lengths), self.lengths)  # of each word
        self.ids: Array | None = None
        if featuriser.subwords is not None:
            self._cut(featuriser.subwords, list(map(words_in, inputs)))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Json:
        return {name: tensor[0] for name, tensor in self.__getitems__([range(len(self))[index]]).items()}

    def __getitems__(self, indices: Sequence[int]) -> Json:
        """Return these sentences as one padded batch, which needs no collation."""
        chosen = np.asarray(indices)
        counts = self.starts[chosen + 1] - self.starts[chosen]
        words = ranges(self.starts[chosen], counts)
        shape = len(chosen), self.lengths[chosen].max()
        at = np.arange(len(chosen)).repeat(counts), self.positions[words]
        sizes = self.pointers[words + 1] - self.pointers[words]
        attributes = np.full((*shape, sizes.max(initial=1)), -1)
        first_slots = np.ravel_multi_index(at, shape) * attributes.shape[2] if len(words) else words
        attributes.flat[ranges(first_slots, sizes)] = self.attributes[ranges(self.pointers[words], sizes)]
        batch = {"attributes": attributes, "mask": np.zeros(shape, bool)}
        batch["mask"][at] = True
        if self.ids is not None:
            is_subword = np.arange(shape[1]) < self.lengths[chosen, None]
            batch |= {"input_ids": np.zeros(shape, np.int64), "attention_mask": is_subword.astype(np.int64)}
            batch["input_ids"][is_subword] = self.ids[ranges(self._id_starts[chosen], self.lengths[chosen])]
        if self.labels is not None:
            batch["labels"] = np.full(shape, IGNORED)
            batch["labels"][at] = self.labels[words]
        if self.weights is not None:
            batch["weight"] = self.weights[chosen]
        return {name: torch.from_numpy(array) for name, array in batch.items()}

    def score(self, indices: Sequence[int], predicted: Tensor, mask: Tensor) -> Scores:
        """Score predicted labels as `evaluate` does, so nested entities and unseen types count too."""
        tags = self.featuriser.tags_of(predicted, mask)
        return self.featuriser.score([self.sentences[i] for i in indices], tags)

    def _known_labels(self) -> Array:
        """Number the gold tags, with −100 for one that is unknown or that the model lacks."""
        tagging = self.featuriser.state_tagging
        given = (s.labels if None in s.labels else tagging.convert(s.whole_tags) for s in self.sentences)
        tags = (definite_tags(row, tagging, sentence.hints) for row, sentence in zip(given, self.sentences))
        numbers = Numbering.of(self.featuriser.states).numbers(chain.from_iterable(tags), grow=False)
        return np.where(numbers < 0, IGNORED, numbers)

    def _cut(self, subwords: Subwords, texts: Sequence[Sequence[str]]) -> None:
        pieces = list(subwords.pieces(texts))
        rows = [[*subwords.before, *(piece.id for word in text for piece in word), *subwords.after] for text in pieces]
        self.ids = np.fromiter(chain.from_iterable(rows), np.int64)
        self.lengths = np.array(list(map(len, rows)))
        self._id_starts = starts_of(self.lengths)
        firsts = [len(subwords.before) + starts_of(np.array(list(map(len, text)), int))[:-1] for text in pieces]
        self.positions = np.concatenate(firsts)


class Scored(NamedTuple):
    """A batch of labelled sentences with the module's chain for them."""

    chain: LinearChain
    sentences: Sequence[Sentence]

    @classmethod
    def of(cls, chain: LinearChain, sentences: Sequence[Sentence]) -> "Scored":
        """Keep a copy of the chain, since its transitions may be the very parameters that go on training."""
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
