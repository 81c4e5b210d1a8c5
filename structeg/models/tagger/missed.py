"""Finds the chunks that a tagger's training data fails to mark."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.formats.base import Sentence
from structeg.linear.matrix import pad_columns
from structeg.models.tagger import evidence_kernels as kernels
from structeg.models.tagger.model import Tagger
from structeg.models.training_set import TrainingSet


class Finder:
    """It decodes the training sentences with their marked chunks held, and a bonus for each chunk."""

    def __init__(self, training_set: TrainingSet, sentences: Sequence[Sentence]) -> None:
        assert isinstance(training_set.model, Tagger)
        self.tagger = tagger = training_set.model
        if tagger.tagging.scheme is None:
            raise InputError("missed needs entities, and the data has plain labels")
        self.sentences = sentences
        self.matrix = training_set.scorer.matrix
        self.is_inside = np.array(tagger.states) != tagger.tagging.outside
        self.evidence = self._evidence(opens_outside=True)

    def marked(self) -> int:
        return self._count(self._decoded(0.0, self._evidence(opens_outside=False)))

    def count(self, bonus: float) -> int:
        return self._count(self._decoded(bonus, self.evidence))

    def completed(self, bonus: float) -> list[Sentence]:
        """What was unknown stays so."""
        paths = self._decoded(bonus, self.evidence).tolist()
        edges = pairwise(self.matrix.items[0].tolist())
        return [self._with(sentence, paths[begin:end]) for sentence, (begin, end) in zip(self.sentences, edges)]

    def _with(self, sentence: Sentence, path: list[int]) -> Sentence:
        tags = self.tagger.tags(path)
        return replace(sentence, labels=[None if old is None else new for old, new in zip(sentence.labels, tags)])

    def _evidence(self, opens_outside: bool) -> Array:
        return np.concatenate([self.tagger.evidence.scores(sentence, opens_outside) for sentence in self.sentences])

    def _decoded(self, bonus: float, evidence: Array) -> Array:
        chains = self.tagger.chains(self.matrix)
        nothing = np.zeros_like(self.is_inside)
        opens = np.vstack([nothing, self.tagger.separate & self.is_inside, self.is_inside, nothing])
        chains = chains._replace(legal=chains.legal + pad_columns(bonus * opens, 0.0))
        kernels.best_given(self.matrix, chains, self.tagger.weights, evidence)
        return chains.labels

    def _count(self, states: Array) -> int:
        is_edge = np.append(True, self.tagger.separate[states[:-1], states[1:]])
        is_edge[self.matrix.items[0, :-1]] = True
        return int((is_edge & self.is_inside[states]).sum())
