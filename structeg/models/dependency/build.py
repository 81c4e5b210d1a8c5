"""Builds the dependency parser from a treebank."""

import logging
from collections.abc import Sequence

import numpy as np

from structeg.io.formats.base import Sentence
from structeg.models.dependency.model import RELATION_TEMPLATES, DependencyParser, arc_features, relation_inputs
from structeg.models.dependency.scorer import ArcScorer
from structeg.models.parser_base.build import tag_for_training, train_helper
from structeg.models.training_set import BuildInputs, TrainingSet


def build(given: BuildInputs) -> TrainingSet:
    parser = DependencyParser()
    tags = [[tag for _, _, tag in sentence.labels] for sentence in given.sentences]
    if len({tag for own in tags for tag in own}) == 1:
        message = "%s: the words have no parts of speech, which costs much accuracy; label_column xpos reads those"
        logging.getLogger("structeg").warning(message, given.name)
    parser.tagger, sentences, tagged = tag_for_training(given, tags)
    heads = [[head for head, _, _ in sentence.labels] for sentence in sentences]
    lifted = _projective_heads(given, sentences, heads)
    inputs = [relation_inputs(words, own_tags, own) for (words, own_tags), own in zip(tagged, heads)]
    relations = [[relation for _, relation, _ in sentence.labels] for sentence in sentences]
    parser.relations = train_helper(given, RELATION_TEMPLATES, inputs, relations)
    parser.features = arc_features()
    gold = np.array([head - 1 if head else t for own in lifted for t, head in enumerate(own)])
    parser.encoder = given.encoder
    dense = None if given.encoder is None else given.encoder.training_vectors([words for words, _ in tagged])
    _, matrix, corpus = parser.prepare_tagged(tagged, gold, given.options.min_count or 1, dense)
    parser.weights = np.zeros(parser.shape)
    return TrainingSet(parser, ArcScorer(matrix, corpus, parser.weights), sentences)


def _projective_heads(given: BuildInputs, sentences: Sequence[Sentence], heads: list[list[int]]) -> list[list[int]]:
    lifted = []
    for sentence, own in zip(sentences, heads):
        if (fitted := projective(own)) is None:
            raise sentence.error("the heads of this sentence form a cycle")
        lifted.append(fitted)
    if changed := sum(before != after for before, after in zip(heads, lifted)):
        message = "%s: %d trees are not projective or have several roots; their arcs are lifted for training"
        logging.getLogger("structeg").warning(message, given.name, changed)
    return lifted


def projective(heads: Sequence[int]) -> list[int] | None:
    """The heads, with one root and each crossing arc lifted to the head's head. None if they hold a cycle."""
    found = [0, *heads]

    def dominates(head: int, word: int) -> bool:
        for _ in found:
            if word in (head, 0):
                break
            word = found[word]
        return word == head

    if not all(dominates(0, word) for word in range(len(found))):
        return None
    root = found.index(0, 1)
    found = [head or (0 if word in (0, root) else root) for word, head in enumerate(found)]
    while crossing := [
        (abs(head - word), word)
        for word, head in enumerate(found)
        if head and not all(dominates(head, between) for between in range(min(head, word) + 1, max(head, word)))
    ]:
        word = min(crossing)[1]
        found[word] = found[found[word]]
    return found[1:]
