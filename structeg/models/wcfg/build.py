"""Builds the grammar parser from a treebank."""

import numpy as np

from structeg.errors import InputError
from structeg.models.parser_base.build import min_count, root_wrapper, tag_for_training
from structeg.models.training_set import BuildInputs, TrainingSet
from structeg.models.wcfg.grammar import Grammar, derivation
from structeg.models.wcfg.model import GrammarParser, grammar_features
from structeg.models.wcfg.scorer import GrammarScorer

_BEAM = 8.0  # in nats below the PCFG's best tree
_BEST_ONLY = 1e-6  # the beam of the PCFG itself


def build(given: BuildInputs) -> TrainingSet:
    parser = GrammarParser(root_wrapper(given.sentences), _BEST_ONLY if given.by_counts else _BEAM)
    parser.tagger, sentences, tagged = tag_for_training(given, [sentence.labels.tags for sentence in given.sentences])
    trees = [sentence.labels._replace(tags=tags) for sentence, (_, tags) in zip(sentences, tagged)]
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
    return TrainingSet(parser, GrammarScorer(pruned, parser.grammar, parser.weights), sentences[:used])
