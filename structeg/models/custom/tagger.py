"""A tagger whose chain comes from a user's network."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from structeg.arrays import Array, starts_of
from structeg.errors import InputError
from structeg.io.sentences import Inputs, Sentence
from structeg.io.state import Json, ModelState
from structeg.linear.matrix import pad_columns
from structeg.models.base import Known, Model
from structeg.models.calibration import LogLoss
from structeg.models.custom.built_in import as_built_in
from structeg.models.custom.examples import Gold, TextExamples
from structeg.models.custom.model import OwnModel, Scored, best_labels
from structeg.models.tagger.model import Tagger
from structeg.models.tagger.posterior import Posterior, Posteriors
from structeg.models.tagger.tokens import NamedTokens
from structeg.models.training_set import MatrixSet
from structeg.structures.chain.structure import LinearChain
from structeg.structures.common.checks import IGNORED
from structeg.structures.contract.base import Structure
from structeg.structures.evidence import Evidence
from structeg.text.metrics import definite_tags
from structeg.text.numbering import Numbering


class OwnTagger(OwnModel[list[str]], Tagger):  # type: ignore[misc]
    structures = LinearChain
    wanted = "a LinearChain"
    calibrated_words = 8000

    @classmethod
    def of(cls, training_set: MatrixSet) -> tuple[Self, Gold]:
        """Take the features and the labels of the built-in tagger's training set."""
        tagger = training_set.model
        assert isinstance(tagger, Tagger)
        if tagger.step_attributes > 1:
            raise InputError("the features have templates for pairs of labels, which SparseLinear cannot score")
        model = cls(tagger.labels, tagger.tagging, tagger.features, tagger.scores, tagger.resources)
        model.layout = tagger.layout
        model.rules = tagger.rules
        sentences = training_set.sentences
        labels = training_set.scorer.corpus.labels
        is_whole = training_set.is_whole(range(len(sentences)))
        if is_whole.all():
            return model, Gold(sentences, labels, is_whole)
        known = labels.copy()
        starts = training_set.scorer.matrix.items[0]
        for i, evidence in training_set.evidence.items():
            words = slice(starts[i], starts[i + 1])
            labels[words] = model._path_under(evidence)
            known[words] = np.where(np.isfinite(evidence.scores).sum(1) == 1, labels[words], IGNORED)
        return model, Gold(sentences, known, is_whole, training_set.evidence, labels)

    def sizes(self) -> Json:
        labels = [self.state_tagging.standard(label) for label in self.states]
        return {"labels": labels, "num_attributes": max(self.token_attributes, 1)}

    def prepare(self, inputs: Sequence[Inputs]) -> TextExamples:  # type: ignore[override]
        examples = self.examples_of(inputs)
        if inputs:
            examples.add_attributes(Tagger.prepare(self, inputs))
        return examples

    def gold_of(self, sentences: Sequence[Sentence]) -> Gold:
        tagging = self.state_tagging
        given = (s.labels if None in s.labels else tagging.convert(s.whole_tags) for s in sentences)
        tags = (definite_tags(row, tagging, sentence.hints) for row, sentence in zip(given, sentences))
        numbers = Numbering.of(self.states).numbers(chain.from_iterable(tags), grow=False)
        edges = pairwise(starts_of([sentence.length for sentence in sentences]))
        is_whole = np.array([numbers[begin:end].min() >= 0 for begin, end in edges])
        return Gold(sentences, np.where(numbers < 0, IGNORED, numbers), is_whole)

    def read_off(self, structure: Structure, examples: TextExamples, rows: Array) -> list[list[str]]:
        return self.tags_of(structure)

    def tags_of(self, structure: Structure) -> list[list[str]]:
        """Return each row's best tags, in the data's own scheme."""
        return [self.tags(path) for path in _best_paths(structure)]

    def predict(self, inputs: Sequence[Inputs], known: Known = None) -> list[list[str]]:
        return Model.predict(self, inputs) if known is None else super().predict(inputs, known)

    def named_tokens(self, inputs: Sequence[Inputs]) -> NamedTokens:
        return NamedTokens(list(map(self.words_for_display, inputs)), None, {}, "network")

    def log_loss_on(self, batch: Scored) -> LogLoss:
        assert batch.examples.gold is not None
        groups = [posterior.as_group for posterior in _posteriors(batch.structure)]
        sentences = [batch.examples.gold.sentences[row] for row in batch.rows]
        return self.log_loss_of(sentences, np.concatenate([group.best_paths() for group in groups]), lambda: groups)

    def state(self, dtype: DTypeLike = np.float32) -> ModelState:
        """Return the saved state, which is a built-in tagger's if the network is one."""
        built_in = as_built_in(self, self.network)
        return super().state(dtype) if built_in is None else built_in.state(dtype)

    def _free_groups(self, inputs: Sequence[Inputs]) -> Iterator[tuple[Array, Posteriors]]:
        found = self.for_each(self.prepare(inputs), lambda one, _: list(zip(_best_paths(one), _posteriors(one))))
        for pair in found:
            yield (
                (np.zeros(0, np.int64), self._of_no_tokens)
                if pair is None
                else (pair[0], pair[1].as_group.sharpened(self.sharpness))
            )

    def _kind_state(self) -> tuple[ModelState, Array]:
        self.weights = np.broadcast_to(np.int8(1), self.shape)  # So every attribute counts as used, and is saved.
        return super()._kind_state()

    def _path_under(self, evidence: Evidence) -> Array:
        """Return a legal path that agrees with the evidence."""
        length, count = evidence.scores.shape
        parts = np.concatenate([pad_columns(evidence.scores, -np.inf), self.legal[1:]])
        return Posterior(parts, length, count).best_path()


def _best_paths(structure: Structure) -> list[Array]:
    """Return each row's best states, at the positions that the chain's mask keeps."""
    assert isinstance(structure, LinearChain)
    return [row[kept] for row, kept in zip(best_labels(structure), structure.mask.numpy(force=True))]


def _posteriors(structure: Structure) -> Iterator[Posterior]:
    """Give each row's distribution over the positions that the chain's mask keeps."""
    assert isinstance(structure, LinearChain)
    emissions, moves, start, end = (
        None if part is None else part.double().numpy(force=True) for part in structure.potentials
    )
    assert emissions is not None and moves is not None  # noqa: PT018
    nothing = np.zeros((len(emissions), emissions.shape[2]))
    ends = np.stack([nothing if part is None else part for part in (start, end)], 1)
    for row, mask in enumerate(structure.mask.numpy(force=True)):
        steps = moves[row] if moves.ndim == 3 else moves[row, np.flatnonzero(mask)[1:] - 1].reshape(-1, moves.shape[3])
        parts = np.concatenate([emissions[row, mask], steps, ends[row]])
        yield Posterior(pad_columns(parts, -np.inf), int(mask.sum()), parts.shape[1])
