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
from typing import Any

from structeg.errors import InputError
from structeg.io.formats.base import Sentence
from structeg.models.base import Model
from structeg.models.options import ModelOptions
from structeg.models.tagger.tokens import TokenModel
from structeg.models.training_set import BuildInputs, TrainingSet
from structeg.training.options import MOST_PASSES, RunOptions
from structeg.training.runs.dual import DualRun

_LOG = logging.getLogger("structeg")
_C_SHARE = 0.2  # of the usual one; chosen on the dev data of CoNLL-2003
_TOL = 0.05  # for the first model, and for those that only compare values of `missed`
_LARGEST_BONUS = 32.0
_BISECTIONS = 12

Build = Callable[[BuildInputs], TrainingSet]


def build_with_missed(given: BuildInputs, build: Build, dev_of: Callable[[Model], Sequence[Sentence]]) -> TrainingSet:
    options = given.options
    first = build(replace(given, route_for=None))
    _train(first, options, "log", _C_SHARE * replace(options, C=None, objective="log").C_values[0])
    finder = options.kind.resolve("missed", "Finder")(first, given.sentences)
    if given.encoder is not None:
        given = replace(given, vectors=first.scorer.matrix.dense)

    def dev_f1(share: float) -> float:
        trial = build(replace(given, sentences=_completed(finder, share), route_for=None, is_quiet=True))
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


def _train(training_set: TrainingSet, options: ModelOptions, objective: str, C: float) -> Model:
    run = DualRun(training_set, ModelOptions(options.task, C, objective, _TOL), RunOptions())
    run.train(MOST_PASSES)
    run.finish()
    return run.model


def _completed(finder: Any, share: float) -> Sequence[Sentence]:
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
    """The share by which the training data has fewer entities to a token than the dev data has."""
    assert isinstance(model, TokenModel)

    def density(sentences: Sequence[Sentence]) -> float:
        whole = [sentence for sentence in sentences if not sentence.is_incomplete]
        entities = sum(len(model.tagging.spans(sentence.labels)) + len(sentence.untagged) for sentence in whole)
        if not entities:
            raise InputError("missed auto needs entities in fully labelled sentences, in the training and the dev data")
        return entities / sum(sentence.length for sentence in whole)

    return round(max(1 - density(train) / density(dev), 0.0), 3)
