"""Builds the span parser from a treebank."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.io.formats.base import Sentence
from structeg.kernels.vectors import padded
from structeg.models.parser.model import MOST_CHAINS, SpanParser, span_features
from structeg.models.parser.scorer import SpanScorer
from structeg.models.parser_base.build import min_count, root_wrapper, tag_for_training
from structeg.models.training_set import BuildInputs, TrainingSet
from structeg.text.trees import Chain, Spans, binarised

_COVERED = 0.998  # The share of constituents that keep their own label.


def build(given: BuildInputs) -> TrainingSet:
    tagger, sentences, tagged = tag_for_training(given, [sentence.labels.tags for sentence in given.sentences])
    chains, numbers = _chain_numbers([sentence.labels.spans() for sentence in sentences])
    parser = SpanParser(chains, root_wrapper(given.sentences))
    parser.tagger = tagger
    parser.features = span_features(built_in=given.options.features == "default")
    parser.encoder = given.encoder
    dense = None if given.encoder is None else given.encoder.training_vectors([words for words, _ in tagged])
    _, matrix, corpus = parser.prepare_tagged(tagged, _gold(sentences, numbers), min_count(given, sentences), dense)
    parser.weights = np.zeros(parser.shape)
    return TrainingSet(parser, SpanScorer(matrix, corpus, parser.weights), sentences)


def _chain_numbers(trees: Sequence[Spans]) -> tuple[list[Chain], dict[Chain, int]]:
    """The labels, commonest first after the empty one; and a number for each chain. A rare one keeps what it can."""
    counts = Counter(chain.from_iterable(spans.values() for spans in trees)).most_common()
    covered = np.cumsum([count for _, count in counts] or [1])
    needed = int(np.searchsorted(covered, _COVERED * covered[-1])) + 2
    size = min(padded(needed), MOST_CHAINS)
    chains = [(), *(labels for labels, _ in counts[: size - 1])]
    numbers = {labels: number for number, labels in enumerate(chains)}
    for labels, _ in counts[size - 1 :]:
        parts = (labels[at : at + n] for n in range(min(len(labels), 3), -1, -1) for at in range(len(labels) - n + 1))
        numbers[labels] = next(numbers[part] for part in parts if part in chains)
    return chains, numbers


def _gold(sentences: Sequence[Sentence], numbers: dict[Chain, int]) -> Array:
    """The binarised trees, as `SpanTrees.labels`."""
    starts = starts_of([sentence.length * (sentence.length + 1) // 2 for sentence in sentences])
    gold = np.full(starts[-1], -1, np.int8)
    for sentence, start in zip(sentences, starts.tolist()):
        spans = {span: labels for span, labels in sentence.labels.spans().items() if numbers[labels]}
        for (first, last), labels in binarised(spans, sentence.length).items():
            earlier = first * sentence.length - first * (first - 1) // 2  # the spans that begin before `first`
            gold[start + earlier + last - first] = numbers[labels]
    return gold
