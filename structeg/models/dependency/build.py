"""Builds the dependency parser from a treebank."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from structeg.errors import InputError
from structeg.io.formats.base import Sentence
from structeg.models.dependency.evidence import arc_scores, check_acyclic, nearest_tree
from structeg.models.dependency.model import RELATION_TEMPLATES, DependencyParser, arc_features, relation_inputs
from structeg.models.dependency.scorer import ArcScorer
from structeg.models.parser_base.build import tag_for_training, train_helper
from structeg.models.parser_base.splitter import Splitter
from structeg.models.training_set import BuildInputs, TrainingSet
from structeg.structures.evidence import Evidence


def build(given: BuildInputs) -> TrainingSet:
    parser = DependencyParser()
    parser.projective = given.options.projective
    tags = [[tag for _, _, tag in sentence.labels] for sentence in given.sentences]
    if len({tag for own in tags for tag in own}) == 1:
        message = "%s: the words have no parts of speech, which costs much accuracy; label_column xpos reads those"
        logging.getLogger("structeg").warning(message, given.name)
    parser.tagger, sentences, tagged = tag_for_training(given, tags)
    written = [sentence.written for sentence in given.sentences if sentence.written is not None]
    parser.splitter = Splitter.learn(written, partial(train_helper, given, sentences=()))
    with_heads = [n for n, sentence in enumerate(sentences) if parser.count_unknown(sentence) < sentence.length]
    if not with_heads:
        raise InputError(f"{given.name}: no word has a head")
    sentences, tagged = [sentences[n] for n in with_heads], [tagged[n] for n in with_heads]
    heads = [[head for head, _, _ in sentence.labels] for sentence in sentences]
    trees = _training_heads(given, sentences, heads)
    filled = [[head or 0 for head in own] for own in heads]  # A word without its head has no relation to learn.
    inputs = [relation_inputs(words, own_tags, own) for (words, own_tags), own in zip(tagged, filled)]
    relations = [[relation for _, relation, _ in sentence.labels] for sentence in sentences]
    parser.relations = train_helper(given, RELATION_TEMPLATES, inputs, relations, sentences)
    parser.features = arc_features()
    gold = np.array([head - 1 if head else t for own in trees for t, head in enumerate(own)])
    known = [[a if a == b or None not in own else None for a, b in zip(own, tree)] for own, tree in zip(heads, trees)]
    is_known = np.array([head is not None for own in known for head in own])
    parser.encoder = given.encoder
    dense = None if given.encoder is None else given.encoder.training_vectors([words for words, _ in tagged])
    _, matrix, corpus = parser.prepare_tagged(tagged, gold, given.options.min_count or 1, dense, is_known)
    parser.weights = np.zeros(parser.shape)
    scores = {i: arc_scores(own) for i, own in enumerate(known) if None in own}
    evidence = {i: Evidence(own, np.isinf(own) * 1.0) for i, own in scores.items()}
    return TrainingSet(parser, ArcScorer(matrix, corpus, parser.weights), sentences, evidence)


def _training_heads(given: BuildInputs, sentences: Sequence[Sentence], heads: list[list[Any]]) -> list[list[int]]:
    """Those of trees that the parser can give. Where a head is unknown, any that fits stands in."""
    trees = []
    for sentence, own in zip(sentences, heads):
        check_acyclic(sentence, own)
        if None in own:
            trees.append(nearest_tree(own, given.options.projective))
        else:
            trees.append(projective(with_one_root(own)) if given.options.projective else with_one_root(own))
    pairs = zip(heads, trees)
    if changed := sum(any(a not in (None, b) for a, b in zip(before, after)) for before, after in pairs):
        message = "%s: %d trees have several roots; the others hang from the first for training"
        if given.options.projective:
            message = (
                "%s: %d trees are not projective or have several roots; their arcs are lifted for training "
                "(projective false allows crossing arcs)"
            )
        logging.getLogger("structeg").warning(message, given.name, changed)
    return trees


def with_one_root(heads: Sequence[int]) -> list[int]:
    root = heads.index(0) + 1
    return [head or (0 if word == root else root) for word, head in enumerate(heads, 1)]


def projective(heads: Sequence[int]) -> list[int]:
    """A tree's heads, with each crossing arc lifted to the head's head."""
    found = [0, *heads]
    while crossing := [
        (abs(head - word), word)
        for word, head in enumerate(found)
        if head and not all(_dominates(found, head, between) for between in range(min(head, word) + 1, max(head, word)))
    ]:
        word = min(crossing)[1]
        found[word] = found[found[word]]
    return found[1:]


def _dominates(heads: list[int], head: int, word: int) -> bool:
    """`heads` begins with the root's own, 0."""
    for _ in heads:
        if word in (head, 0):
            break
        word = heads[word]
    return word == head
