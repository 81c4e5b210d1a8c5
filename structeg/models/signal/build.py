"""Builds a tagger of numeric signals."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from structeg.errors import InputError
from structeg.io.formats.base import Sentence
from structeg.limits import LONGEST_SENTENCE
from structeg.models.signal.model import SignalTagger
from structeg.models.signal.scaling import Scaling
from structeg.models.tagger.build import labelled_set, tags_for
from structeg.models.tagger.chain import ChainScores
from structeg.models.training_set import BuildInputs, TrainingSet


def build(given: BuildInputs) -> TrainingSet:
    options = given.options
    if not isinstance(given.sentences[0].inputs, np.ndarray):
        raise InputError(f"{given.name}: the task signal needs vectors of numbers")
    for name in ("encoder", "edge_features", "bioes", "context", "lexicons", "word_vectors", "missed"):
        if getattr(options, name):
            raise InputError(f"{name} is for words, and {given.name} holds numeric signals")
    if options.features not in ("default", "basic") or options.solver == "counts" or options.solver.startswith("smo"):
        raise InputError("a signal's features are default or basic, and neither SMO nor counts can train it")
    widths = {sentence.inputs.shape[1] for sentence in given.sentences}
    if len(widths) > 1 or 0 in widths:
        raise InputError(f"{given.name}: every step must have one number of features, got {sorted(widths)}")
    tagging, tags, labels = tags_for(given)
    whole = [replace(s, labels=own) if not s.is_incomplete else s for s, own in zip(given.sentences, tags)]
    sentences = [piece for sentence in whole for piece in _pieces(sentence, tagging.scheme and tagging.outside)]
    scaling = Scaling.learn([sentence.inputs for sentence in sentences], with_squares=options.features == "default")
    model = SignalTagger(labels, tagging, None, ChainScores(ends=len(sentences) == len(whole), inputs=scaling.size))
    model.scaling = scaling
    return labelled_set(model, replace(given, sentences=sentences), [sentence.labels for sentence in sentences], None)


def _pieces(sentence: Sentence, outside: str | None) -> Iterator[Sentence]:
    """A long sequence trains in pieces, since a chain's inference takes 2 kB a step. No piece begins inside a chunk."""
    count = math.ceil(sentence.length / LONGEST_SENTENCE)
    cuts = [sentence.length * n // count for n in range(1, count)]
    if outside is not None:
        cuts = [next((t for t in range(cut, sentence.length) if sentence.labels[t] == outside), 0) for cut in cuts]
    for begin, end in pairwise(sorted({0, *cuts, sentence.length})):
        choices = {t - begin: choice for t, choice in sentence.hints.choices.items() if begin <= t < end}
        hints = replace(sentence.hints, choices=choices) if sentence.hints.choices else sentence.hints
        steps = slice(begin, end)
        yield replace(
            sentence, inputs=sentence.inputs[steps], labels=sentence.labels[steps], length=end - begin, hints=hints
        )
