"""What building any parser needs: its part-of-speech tagger, and the sentences to train on."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from structeg.errors import InputError
from structeg.io.formats.base import Inputs, Sentence
from structeg.linear.features import Features
from structeg.linear.templates import parse
from structeg.models.parser_base.stretches import Tagged
from structeg.models.tagger.build import tagging_set
from structeg.models.tagger.chain import ChainScores
from structeg.models.tagger.model import Tagger
from structeg.models.training_set import BuildInputs, label_set
from structeg.text.hints import NO_HINTS
from structeg.text.tags import Tagging

_TAG_TEMPLATES = """
    bias word[0] lower[-2] lower[-1] lower[0] lower[1] lower[2] shape[-1] shape[0] shape[1] prefix2[0] prefix3[0]
    suffix1[0] suffix2[0] suffix3[0] suffix4[0] suffix3[-1] suffix3[1]
"""
_FOLDS = 3
_SMALL = 300  # sentences; below this, every attribute is kept and the parser trains on the gold tags


def tag_for_training(given: BuildInputs, tags: Sequence[Sequence[str]]) -> tuple[Tagger, list[Sentence], list[Tagged]]:
    """The parser's tagger, the sentences to train on, and their words with tags as faulty as those of new text."""
    sentences = given.sentences
    options = given.options
    if options.edge_features or options.features not in ("default", "none"):
        raise InputError("a parser's features are default or none, and it has no edge_features")
    kept = [n for n, sentence in enumerate(sentences) if sentence.length <= options.max_length]
    if not kept:
        raise InputError(f"{given.name}: every sentence has over {options.max_length} words; raise max_length")
    if len(kept) < len(sentences):
        message = "%s: %d of %d sentences have over %d words (max_length) and do not train the parser"
        left_out = len(sentences) - len(kept)
        logging.getLogger("structeg").warning(message, given.name, left_out, len(sentences), options.max_length)
    inputs = [sentence.inputs[:1] for sentence in sentences]
    tagger = train_helper(given, _TAG_TEMPLATES, inputs, tags, sentences)
    predicted = list(map(list, tags))
    if len(sentences) >= _SMALL and not given.by_counts:
        for fold in range(_FOLDS):
            begin = fold * len(inputs) // _FOLDS
            end = (fold + 1) * len(inputs) // _FOLDS
            rest = inputs[:begin] + inputs[end:], [*tags[:begin], *tags[end:]], [*sentences[:begin], *sentences[end:]]
            blind = train_helper(given, _TAG_TEMPLATES, *rest, is_kept=False)
            predicted[begin:end] = blind.predict(inputs[begin:end])
    return tagger, [sentences[n] for n in kept], [[inputs[n][0], predicted[n]] for n in kept]


def train_helper(
    given: BuildInputs,
    templates: str,
    inputs: Sequence[Inputs],
    tags: Sequence[Sequence[str | None]],
    sentences: Sequence[Sentence],
    is_kept: bool = True,
) -> Tagger:
    """A tagger that serves a parser. The `sentences`, if any, give the weights."""
    features = Features({"tokens": parse(templates), "steps": []})
    tagger = Tagger(label_set(tags, given.name), Tagging(None), features, ChainScores())
    training_set = tagging_set(tagger, inputs, tags, min_count=1 if len(inputs) < _SMALL else 2)
    training_set.sentences = sentences
    incomplete = {i: replace(sentences[i], labels=own, hints=NO_HINTS) for i, own in enumerate(tags) if None in own}
    training_set.evidence = {i: tagger.evidence.for_training(sentence) for i, sentence in incomplete.items()}
    given.train_helper(training_set, is_kept)
    return tagger


def min_count(given: BuildInputs, sentences: Sequence[Sentence]) -> int:
    return given.options.min_count or (1 if len(sentences) < _SMALL else 3)


def root_wrapper(sentences: Sequence[Sentence]) -> str | None:
    """The treebank's commonest label for the outer bracket."""
    return Counter(sentence.labels.root for sentence in sentences).most_common(1)[0][0]
