"""The option `missed`: training on data that leaves a share of its entities unmarked.

A model with a weight for every word would learn each unmarked name as outside. So a first model is trained at a low
C, at which it cannot, and under `log`, whose scores still rank the words that are marked half of the time. It decodes
the training data with a bonus for each entity, which is raised until the data has as many entities as it should. The
run then trains on those.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.sentences import Sentence
from structeg.linear.matrix import pad_columns
from structeg.models.base import Model
from structeg.models.nested.model import NestedTagger, SpanInputs
from structeg.models.options import ModelOptions, ObjectiveName
from structeg.models.tagger.evidence import best_given
from structeg.models.tagger.model import Tagger
from structeg.models.tagger.tokens import TokenModel
from structeg.models.training_set import BuildInputs, MatrixSet
from structeg.text import nesting
from structeg.text.tags import Span
from structeg.training.dual import dual_run
from structeg.training.options import MOST_PASSES, RunOptions

_LOG = logging.getLogger("structeg")
_C_SHARE = 0.2  # of the usual one; chosen on the dev data of CoNLL-2003
_TOL = 0.05  # for the first model, and for those that only compare values of `missed`
_LARGEST_BONUS = 32.0
_BISECTIONS = 12

Build = Callable[[BuildInputs], MatrixSet]


def build_with_missed(given: BuildInputs, build: Build, dev_of: Callable[[Model], Sequence[Sentence]]) -> MatrixSet:
    """Build the training set with the entities that a first model finds missing from the data."""
    options = given.options
    first = build(given)
    _train(first, options, "log", _C_SHARE * replace(options, C=None, objective="log").C_values[0])
    finder = (SpanFinder if options.kind.name == "nested" else ChunkFinder)(first, given.sentences)
    if given.encoder is not None:
        given = replace(given, vectors=first.scorer.matrix.dense[:, : given.encoder.size])

    def dev_f1(share: float) -> float:
        trial = build(replace(given, sentences=_completed(finder, share), is_quiet=True))
        model = _train(trial, options, options.objective, options.C_values[len(options.C_values) // 2])
        f1 = model.score(dev, model.predict([sentence.inputs for sentence in dev]))["f1"]
        _LOG.info("missed = %g: dev f1 %.4f", share, f1)
        return f1

    dev = () if isinstance(options.missed, int | float) else dev_of(first.model)
    if isinstance(options.missed, list):
        share = max(options.missed, key=dev_f1)
    else:
        share = (
            _by_density(first.model, given.sentences, dev) if options.missed == "auto" else float(options.missed or 0)
        )
    training_set = build(replace(given, sentences=_completed(finder, share), is_quiet=True))
    training_set.hashes = first.hashes  # Another machine may round its way to a few other entities.
    training_set.missed = share
    training_set.labels_summary += f"; missed {share:.2g}"
    return training_set


def _train(training_set: MatrixSet, options: ModelOptions, objective: ObjectiveName, C: float) -> Model:
    run = dual_run(training_set, ModelOptions(options.task, C, objective, _TOL, route="fused"), RunOptions())
    run.train(MOST_PASSES)
    run.finish()
    return run.model


def _completed(finder: "ChunkFinder | SpanFinder", share: float) -> Sequence[Sentence]:
    """Return the sentences with as many further entities as this share of missed ones calls for."""
    if not share:
        return finder.sentences
    wanted = finder.marked() / (1 - share)
    count = functools.cache(finder.count)  # Each call decodes the whole training set.
    low, high = -_LARGEST_BONUS, _LARGEST_BONUS
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if count(middle) < wanted else (low, middle)
    return finder.completed(min(low, high, key=lambda bonus: abs(count(bonus) - wanted)))


def _by_density(model: Model, train: Sequence[Sentence], dev: Sequence[Sentence]) -> float:
    """Return the share by which the training data has fewer entities to a token than the dev data has."""
    assert isinstance(model, TokenModel)

    def density(sentences: Sequence[Sentence]) -> float:
        whole = [sentence for sentence in sentences if not sentence.is_incomplete]
        entities = sum(len(model.tagging.spans(sentence.whole_tags)) + len(sentence.untagged) for sentence in whole)
        if not entities:
            raise InputError("missed auto needs entities in fully labelled sentences, in the training and the dev data")
        return entities / sum(sentence.length for sentence in whole)

    return round(max(1 - density(train) / density(dev), 0.0), 3)


class ChunkFinder:
    """Decodes the training sentences with their marked chunks held, and with a bonus for each chunk."""

    def __init__(self, training_set: MatrixSet, sentences: Sequence[Sentence]) -> None:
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
        """Return the sentences with the chunks that this bonus finds. What was unknown stays so."""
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
        best_given(self.matrix, chains, self.tagger.weights, evidence)
        return chains.labels

    def _count(self, states: Array) -> int:
        is_edge = np.append(True, self.tagger.separate[states[:-1], states[1:]])
        is_edge[self.matrix.items[0, :-1]] = True
        return int((is_edge & self.is_inside[states]).sum())


class SpanFinder:
    """Decodes the training sentences with a bonus for each span, and keeps those that fit beside the marked."""

    def __init__(self, training_set: MatrixSet, sentences: Sequence[Sentence]) -> None:
        assert isinstance(training_set.model, NestedTagger)
        self.model = training_set.model
        self.sentences = sentences
        self.gold = training_set.spans or []
        texts = training_set.scorer.corpus
        self.prepared = SpanInputs(
            training_set.scorer.matrix, texts._replace(labels=texts.labels.copy(), annotated=False)
        )

    def marked(self) -> int:
        return sum(map(len, self.gold))

    def count(self, bonus: float) -> int:
        return self.marked() + sum(map(len, self._further(bonus)))

    def completed(self, bonus: float) -> list[Sentence]:
        pairs = zip(self.sentences, self._further(bonus))
        return [replace(sentence, untagged=[*sentence.untagged, *spans]) for sentence, spans in pairs]

    def _further(self, bonus: float) -> list[list[Span]]:
        model = self.model
        weights = model.weights
        model.weights = weights.copy()
        model.weights[model.width_rows] += bonus
        found = model.decode(self.prepared)
        model.weights = weights
        is_flat = model.scores.depth == 1
        return [
            [span for span in spans if not any(nesting.clash(span, other, is_flat) for other in gold)]
            for spans, gold in zip(found, self.gold)
        ]
