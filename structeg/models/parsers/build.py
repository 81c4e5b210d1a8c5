"""Builds each parser from a treebank, with its part-of-speech tagger and the sentences to train on."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple, cast

import numpy as np
import torch

from structeg.arrays import Array, starts_of
from structeg.errors import InputError
from structeg.io.sentences import Inputs, Sentence
from structeg.kernels.vectors import padded
from structeg.linear.features import Features
from structeg.linear.templates import parse
from structeg.linear.word_vectors import Vectors
from structeg.models.parsers.base import Tagged, trees_of
from structeg.models.parsers.dependency import (
    RELATION_TEMPLATES,
    DependencyParser,
    Heads,
    arc_features,
    arc_scores,
    relation_inputs,
)
from structeg.models.parsers.grammar import Grammar, derivation
from structeg.models.parsers.scorers import ArcScorer, GrammarScorer, SpanScorer
from structeg.models.parsers.spans import MOST_CHAINS, SpanParser, span_features
from structeg.models.parsers.splitter import Splitter
from structeg.models.parsers.wcfg import GrammarParser, grammar_features
from structeg.models.tagger.build import read_word_vectors, tagging_set
from structeg.models.tagger.chain import ChainScores
from structeg.models.tagger.model import Tagger
from structeg.models.tagger.resources import Resources
from structeg.models.training_set import BuildInputs, MatrixSet, label_set
from structeg.structures.arcs.structure import DependencyTree
from structeg.structures.evidence import Evidence
from structeg.structures.spanning.structure import SpanningTree
from structeg.text.hints import NO_HINTS
from structeg.text.tags import Tagging
from structeg.text.trees import Chain, Spans, binarised

_TAG_TEMPLATES = """
    bias word[0] lower[-2] lower[-1] lower[0] lower[1] lower[2] shape[-1] shape[0] shape[1] prefix2[0] prefix3[0]
    suffix1[0] suffix2[0] suffix3[0] suffix4[0] suffix3[-1] suffix3[1]
"""
_FINER_TAG_TEMPLATES = """
    lower[-1]|lower[0] lower[0]|lower[1] form[0] prefix1[0] prefix4[0] suffix5[0] suffix2[-1] suffix2[1]
    shape[-1]|shape[0]|shape[1] lower[-1]|suffix2[0] suffix2[0]|lower[1] lower[-2]|lower[-1] lower[1]|lower[2]
"""
_FOLDS = 3
_SMALL = 300  # sentences; below this, every attribute is kept and the parser trains on the gold tags
_COVERED = 0.998  # The share of constituents that keep their own label.
_BEAM = 8.0  # in nats below the PCFG's best tree
_BEST_ONLY = 1e-6  # the beam of the PCFG itself


def tag_for_training(given: BuildInputs, tags: Sequence[Sequence[str]]) -> tuple[Tagger, list[Sentence], list[Tagged]]:
    """Train the parser's tagger. Return it, the sentences to train on, and tags as faulty as new text's."""
    sentences = given.sentences
    options = given.options
    kept = [n for n, sentence in enumerate(sentences) if sentence.length <= options.longest]
    if not kept:
        raise InputError(f"{given.name}: every sentence has over {options.longest} words; raise max_length")
    if len(kept) < len(sentences):
        message = "%s: %d of %d sentences have over %d words (max_length) and do not train the parser"
        left_out = len(sentences) - len(kept)
        logging.getLogger("structeg").warning(message, given.name, left_out, len(sentences), options.longest)
    inputs = [[sentence.words] for sentence in sentences]
    vectors = read_word_vectors(options.word_vectors, given.encoding)
    templates = _TAG_TEMPLATES
    if given.has_finer_templates and options.task == "dependency":
        templates += _FINER_TAG_TEMPLATES
    tagger = train_helper(given, templates, inputs, tags, sentences, vectors=vectors)
    predicted = list(map(list, tags))
    if len(sentences) >= _SMALL and not given.by_counts:
        for fold in range(_FOLDS):
            begin = fold * len(inputs) // _FOLDS
            end = (fold + 1) * len(inputs) // _FOLDS
            rest = inputs[:begin] + inputs[end:], [*tags[:begin], *tags[end:]], [*sentences[:begin], *sentences[end:]]
            blind = train_helper(given, templates, *rest, is_kept=False, vectors=vectors)
            predicted[begin:end] = blind.predict(inputs[begin:end])
    return tagger, [sentences[n] for n in kept], [[inputs[n][0], predicted[n]] for n in kept]


def train_helper(
    given: BuildInputs,
    templates: str,
    inputs: Sequence[Inputs],
    tags: Sequence[Sequence[str | None]],
    sentences: Sequence[Sentence],
    is_kept: bool = True,
    vectors: Vectors | None = None,
) -> Tagger:
    """Train a tagger that serves a parser. The `sentences`, if any, give the weights."""
    features = Features({"tokens": parse(templates), "steps": []})
    scores = ChainScores(inputs=0 if vectors is None else vectors.inputs_size)
    tagger = Tagger(label_set(tags, given.name), Tagging(None), features, scores, Resources(vectors=vectors))
    training_set = tagging_set(tagger, inputs, tags, min_count=1 if len(inputs) < _SMALL else 2)
    training_set.sentences = sentences
    incomplete = {
        i: replace(sentences[i], labels=list(row), hints=NO_HINTS) for i, row in enumerate(tags) if None in row
    }
    training_set.evidence = {i: tagger.evidence.for_training(sentence) for i, sentence in incomplete.items()}
    given.train_helper(training_set, is_kept)
    return tagger


def min_count(given: BuildInputs, sentences: Sequence[Sentence]) -> int:
    return given.options.min_count or (1 if len(sentences) < _SMALL else 3)


def root_wrapper(sentences: Sequence[Sentence]) -> str | None:
    """Return the treebank's commonest label for the outer bracket."""
    return Counter(tree.root for tree in trees_of(sentences)).most_common(1)[0][0]


def build_spans(given: BuildInputs) -> MatrixSet:
    tagger, sentences, tagged = tag_for_training(given, [tree.tags for tree in trees_of(given.sentences)])
    chains, numbers = chain_numbers([tree.spans() for tree in trees_of(sentences)])
    parser = SpanParser(chains, root_wrapper(given.sentences))
    parser.tagger = tagger
    parser.features = span_features(built_in=given.options.features == "default")
    parser.encoder = given.encoder
    dense = None if given.encoder is None else given.encoder.training_vectors([words for words, _ in tagged])
    _, matrix, corpus = parser.prepare_tagged(tagged, _gold(sentences, numbers), min_count(given, sentences), dense)
    parser.weights = np.zeros(parser.shape)
    return MatrixSet(parser, SpanScorer(matrix, corpus, parser.weights), sentences)


def chain_numbers(trees: Sequence[Spans]) -> tuple[list[Chain], dict[Chain, int]]:
    """Choose the labels, the empty one and then the commonest, and number every chain by its longest known part."""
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
    """Return the binarised trees, laid out as `SpanTrees.labels`."""
    starts = starts_of([sentence.length * (sentence.length + 1) // 2 for sentence in sentences])
    gold = np.full(starts[-1], -1, np.int8)
    for sentence, tree, start in zip(sentences, trees_of(sentences), starts.tolist()):
        spans = {span: labels for span, labels in tree.spans().items() if numbers[labels]}
        for (first, last), labels in binarised(spans, sentence.length).items():
            earlier = first * sentence.length - first * (first - 1) // 2  # the spans that begin before `first`
            gold[start + earlier + last - first] = numbers[labels]
    return gold


def build_wcfg(given: BuildInputs) -> MatrixSet:
    """Read the grammar off the treebank, and prune the training sentences' charts by it."""
    parser = GrammarParser(root_wrapper(given.sentences), _BEST_ONLY if given.by_counts else _BEAM)
    parser.tagger, sentences, tagged = tag_for_training(given, [tree.tags for tree in trees_of(given.sentences)])
    trees = [tree._replace(tags=tags) for tree, (_, tags) in zip(trees_of(sentences), tagged)]
    # Counts need the memory of one sibling; features see further than that, and prune faster without it.
    memory = 1 if given.by_counts else 0
    parser.grammar, gold = Grammar.read_off([derivation(tree, memory) for tree in trees])
    if not len(parser.grammar.rules):
        raise InputError(f"{given.name}: a grammar needs a sentence of several words")
    parser.features = grammar_features(built_in=given.options.features == "default" and not given.by_counts)
    used = 1 if given.by_counts else len(sentences)  # Counts need no charts, but a training set has at least one.
    pruned = parser.prepare_tagged(tagged[:used], gold[:used], min_count(given, sentences))
    parser.weights = np.zeros(parser.shape)
    if given.by_counts:
        roots = np.nan_to_num(parser.grammar.root_scores, neginf=0.0)
        parser.weights[:, 0] = np.concatenate([parser.grammar.rule_scores, roots])
    return MatrixSet(parser, GrammarScorer(pruned, parser.grammar, parser.weights), sentences[:used])


class TrainingTrees(NamedTuple):
    """These are the sentences on which a dependency parser trains."""

    sentences: list[Sentence]
    tagged: list[Tagged]
    heads: list[list[int]]  # of trees that the parser can give. Where a head is unknown, any that fits stands in.
    known: list[list[int | None]]  # the same, with None for those


def training_trees(given: BuildInputs, parser: DependencyParser) -> TrainingTrees:
    """Train the parser's tagger and its splitter, and lift the arcs that it cannot give."""
    parser.projective = given.options.projective
    tags = [[tag for _, _, tag in sentence.arcs] for sentence in given.sentences]
    if len({tag for row in tags for tag in row}) == 1:
        message = "%s: the words have no parts of speech, which costs much accuracy; label_column xpos reads those"
        logging.getLogger("structeg").warning(message, given.name)
    parser.tagger, sentences, tagged = tag_for_training(given, tags)
    written = [sentence.written for sentence in given.sentences if sentence.written is not None]
    parser.splitter = Splitter.learn(written, partial(train_helper, given, sentences=()))
    with_heads = [n for n, sentence in enumerate(sentences) if parser.count_unknown(sentence) < sentence.length]
    if not with_heads:
        raise InputError(f"{given.name}: no word has a head")
    sentences, tagged = [sentences[n] for n in with_heads], [tagged[n] for n in with_heads]
    heads = [[head for head, _, _ in sentence.arcs] for sentence in sentences]
    trees = _training_heads(given, sentences, heads)
    known = [[b if a == b or None not in row else None for a, b in zip(row, tree)] for row, tree in zip(heads, trees)]
    return TrainingTrees(sentences, tagged, trees, known)


def build_dependency(given: BuildInputs) -> MatrixSet:
    """Train the parser's taggers and its splitter, and make the training set of its arcs."""
    parser = DependencyParser()
    sentences, tagged, trees, known = training_trees(given, parser)
    # A word without its head has no relation to learn.
    filled = [[head or 0 for head, _, _ in sentence.arcs] for sentence in sentences]
    inputs = [relation_inputs(words, word_tags, row) for (words, word_tags), row in zip(tagged, filled)]
    relations = [[relation for _, relation, _ in sentence.arcs] for sentence in sentences]
    parser.relations = train_helper(given, RELATION_TEMPLATES, inputs, relations, sentences)
    parser.features = arc_features(given.has_finer_templates)
    gold = np.array([head - 1 if head else t for row in trees for t, head in enumerate(row)])
    is_known = np.array([head is not None for row in known for head in row])
    parser.encoder = given.encoder
    dense = None if given.encoder is None else given.encoder.training_vectors([words for words, _ in tagged])
    _, matrix, corpus = parser.prepare_tagged(tagged, gold, given.options.min_count or 1, dense, is_known)
    parser.weights = np.zeros(parser.shape)
    scores = {i: arc_scores(row) for i, row in enumerate(known) if None in row}
    evidence = {i: Evidence(row, np.isinf(row) * 1.0) for i, row in scores.items()}
    return MatrixSet(parser, ArcScorer(matrix, corpus, parser.weights), sentences, evidence)


def _training_heads(
    given: BuildInputs, sentences: Sequence[Sentence], heads: list[list[int | None]]
) -> list[list[int]]:
    """Return the heads of trees that the parser can give. Where a head is unknown, any that fits stands in."""
    trees = []
    for sentence, row in zip(sentences, heads):
        check_acyclic(sentence, row)
        trees.append(possible_tree(row, given.options.projective))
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


def possible_tree(heads: Heads, is_projective: bool) -> list[int]:
    """Return a tree with one root, and projective if that is asked, that is close to these heads."""
    if None in heads:
        return nearest_tree(heads, is_projective)
    rooted = with_one_root(cast(list[int], heads))
    return projective(rooted) if is_projective else rooted


def with_one_root(heads: Sequence[int]) -> list[int]:
    root = heads.index(0) + 1
    return [head or (0 if word == root else root) for word, head in enumerate(heads, 1)]


def projective(heads: Sequence[int]) -> list[int]:
    """Return a tree's heads, with each crossing arc lifted to the head's head."""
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
    """Tell whether `head` is `word` or one of its ancestors. `heads` begins with the root's own, 0."""
    for _ in heads:
        if word in (head, 0):
            break
        word = heads[word]
    return word == head


def nearest_tree(heads: Heads, projective: bool) -> list[int]:
    """Return a tree with one root that has as many of these heads as any."""
    agreement = torch.from_numpy(arc_scores(heads).clip(min=-1.0))[None]
    return (DependencyTree if projective else SpanningTree)(agreement).argmax()[0].tolist()


def check_acyclic(sentence: Sentence, heads: Heads) -> None:
    for first in range(1, len(heads) + 1):
        word: int | None = first
        for _ in heads:
            word = heads[word - 1] if word else None
        if word:
            raise sentence.error("the heads of this sentence form a cycle")
