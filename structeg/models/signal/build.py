"""Builds a tagger of numeric signals."""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.errors import InputError
from structeg.io.sentences import Sentence, steps_in
from structeg.limits import LONGEST_SENTENCE
from structeg.models.signal.model import SignalTagger, pieces
from structeg.models.signal.scaling import Scaling, widths_for
from structeg.models.tagger.build import labelled_set, tags_for
from structeg.models.tagger.chain import ChainScores
from structeg.models.training_set import BuildInputs, MatrixSet, Trial
from structeg.text.hints import Hints

_FOLDS = 5
_BLOCKS = 20  # into which a few long sequences are cut, so that each fold has some from all over them
_TRIAL_STEPS = 20_000  # the most that train a small model
_TRAINED_STRETCH = 250  # steps
_HELD_OUT_STEPS = 50_000  # after which no further fold is taken


def build(given: BuildInputs) -> MatrixSet:
    """Learn the features' scaling, and make the training set, with long sequences cut into pieces."""
    options = given.options
    if not isinstance(given.sentences[0].inputs, np.ndarray):
        raise InputError(f"{given.name}: the task signal needs vectors of numbers")
    widths = {steps_in(sentence.inputs).shape[1] for sentence in given.sentences}
    if len(widths) > 1 or 0 in widths:
        raise InputError(f"{given.name}: every step must have one number of features, got {sorted(widths)}")
    tagging, tags, labels = tags_for(given)
    whole = [s if s.is_incomplete else replace(s, labels=list(explicit)) for s, explicit in zip(given.sentences, tags)]
    # A long sequence trains in pieces, since a chain's inference takes 2 kB a step.
    sentences = [piece for sentence in whole for piece in pieces(sentence, LONGEST_SENTENCE, tagging)]
    with_squares = options.features == "default"
    sequences = [steps_in(sentence.inputs) for sentence in sentences]
    scaling = Scaling.learn(sequences, with_squares, given.withstands_outliers)
    if (options.windows or ("around" if with_squares else "none")) != "none":
        if chosen := widths_for([sentence.labels for sentence in whole], scaling.width):
            scaling = scaling.with_windows(sequences, chosen, looks_ahead=options.windows != "past")
        elif options.windows and not given.is_quiet:
            message = "%s: there are no windows, since the labels last under four steps or there are too many features"
            logging.getLogger("structeg").warning(message, given.name)
    model = SignalTagger(labels, tagging, None, ChainScores(ends=len(sentences) == len(whole), inputs=scaling.size))
    model.scaling = scaling
    found = _training_set(model, given, sentences, None)
    if scaling.widths:
        found.labels_summary += f"; windows of {', '.join(map(str, scaling.widths))} steps"
    return SignalSet(**{field.name: getattr(found, field.name) for field in fields(found)}, given=given)


@dataclass(kw_only=True)
class SignalSet(MatrixSet):
    """A signal's training data, whose sequences may be too few and too long to hold some of them out."""

    model: SignalTagger
    given: BuildInputs

    def trials(self, ids: Array, unseen: Array) -> Iterator[Trial]:
        """Hold each fifth of the data out in turn, until enough has been. Whole sequences go where there are enough."""
        blocks = [self.sentences[i] for i in ids if self.sentences[i].weight]
        if len(blocks) < _FOLDS:
            length = math.ceil(sum(block.length for block in blocks) / _BLOCKS)
            blocks = [piece for block in blocks for piece in pieces(block, length, self.model.tagging)]
        steps = 0
        for fold in range(min(_FOLDS, len(blocks))):
            if steps >= _HELD_OUT_STEPS:
                return
            rest = [block for number, block in enumerate(blocks) if number % _FOLDS != fold]
            trained = self.model.stretches(rest, _TRAINED_STRETCH, _TRIAL_STEPS)
            seen = {None}.union(*(stretch.labels for stretch in trained))
            held_out = [block for block in blocks[fold::_FOLDS] if seen.issuperset(block.labels)]
            if trained and held_out:
                steps += sum(stretch.length for stretch in held_out)
                dense = self.model.dense_inputs([stretch.inputs for stretch in trained])
                small = _training_set(copy.copy(self.model), self.given, [_joined(trained)], dense)
                small.allocate_weights()
                yield Trial(small, np.arange(1), held_out, has_all_features=True)


def _joined(stretches: Sequence[Sentence]) -> Sentence:
    """Join stretches into one sequence, since that trains by L-BFGS in far fewer passes than they would by EG."""
    starts = starts_of([stretch.length for stretch in stretches]).tolist()
    choices = {start + t: one for start, s in zip(starts, stretches) for t, one in s.hints.choices.items()}
    inputs = np.concatenate([stretch.inputs for stretch in stretches])
    labels = [label for stretch in stretches for label in stretch.labels]
    return replace(stretches[0], inputs=inputs, labels=labels, length=starts[-1], hints=Hints(choices), weight=1.0)


def _training_set(
    model: SignalTagger, given: BuildInputs, sentences: Sequence[Sentence], dense: Array | None
) -> MatrixSet:
    return labelled_set(model, replace(given, sentences=sentences), [sentence.labels for sentence in sentences], dense)
