"""Builds the parsers from treebanks."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import chain

import numpy as np

from structeg.data.design import starts_of
from structeg.data.features import Features
from structeg.data.formats.base import Sentence
from structeg.data.grammar import Grammar, derivation
from structeg.data.templates import parse
from structeg.data.trees import Chain, Spans, binarised
from structeg.errors import InputError
from structeg.kernels.cpu.simd import LANES
from structeg.models.dependency_parser import RELATION_TEMPLATES, DependencyParser, arc_features, relation_inputs
from structeg.models.grammar_parser import GrammarParser, grammar_features
from structeg.models.parser import Parser, Tagged
from structeg.models.span_parser import SpanParser, span_features
from structeg.models.tagger import Form, Tagger
from structeg.models.tagger_task import chain_task, label_set
from structeg.models.task import Recipe, Task
from structeg.nn.parser_scorers import ArcScorer, GrammarScorer, SpanScorer
from structeg.optim.eg import EG
from structeg.tags import Tagging

_LOG = logging.getLogger("structeg")
_TAG_TEMPLATES = """
    bias word[0] lower[-2] lower[-1] lower[0] lower[1] lower[2] shape[-1] shape[0] shape[1] prefix2[0] prefix3[0]
    suffix1[0] suffix2[0] suffix3[0] suffix4[0] suffix3[-1] suffix3[1]
"""
_FOLDS = 3
_SMALL = 300  # sentences; below this, every attribute is kept and the parser trains on the gold tags
_COVERED = 0.998  # The share of constituents that keep their own label in the span parser.
_MOST_CHAINS = 7 * LANES
_BEAM = 8.0  # in nats below the PCFG's best tree


def _helper(templates: str, inputs: Sequence[Tagged], tags: Sequence[Sequence[str]], source: str) -> Tagger:
    """A tagger that serves a parser. A loose gap is enough for it."""
    tagger = Tagger(label_set(tags, source), Tagging(None), Features({"tokens": parse(templates), "steps": []}), Form())
    task = chain_task(tagger, inputs, tags, min_count=1 if len(inputs) < _SMALL else 2)
    task.solve(EG([task.scorer.weight], len(task), 0.1, tol=0.1, seed=0), 12)
    return tagger


def _tagged(
    parser: Parser, sentences: Sequence[Sentence], tags: Sequence[Sequence[str]], recipe: Recipe
) -> tuple[list[Sentence], list[Tagged]]:
    """Give the parser its tagger. Returns the sentences to train on, with tags as faulty as those of new text."""
    if recipe.edge_features or recipe.features not in ("default", "none"):
        raise InputError("a parser's features are default or none, and it has no edge_features")
    if recipe.encoder is not None and not isinstance(parser, SpanParser):
        raise InputError("an encoder serves the tasks tagger and parser only")
    kept = [n for n, sentence in enumerate(sentences) if sentence.length <= recipe.max_length]
    if not kept:
        raise InputError(f"{recipe.source}: every sentence has over {recipe.max_length} words; raise max_length")
    if len(kept) < len(sentences):
        message = "%s: %d of %d sentences have over %d words (max_length) and do not train the parser"
        _LOG.warning(message, recipe.source, len(sentences) - len(kept), len(sentences), recipe.max_length)
    inputs, predicted = [sentence.inputs[:1] for sentence in sentences], list(map(list, tags))
    parser.tagger = _helper(_TAG_TEMPLATES, inputs, tags, recipe.source)
    for fold in range(_FOLDS if len(sentences) >= _SMALL and not recipe.counts else 0):
        begin, end = fold * len(inputs) // _FOLDS, (fold + 1) * len(inputs) // _FOLDS
        blind = _helper(_TAG_TEMPLATES, inputs[:begin] + inputs[end:], [*tags[:begin], *tags[end:]], recipe.source)
        predicted[begin:end] = blind.predict_checked(inputs[begin:end])
    return [sentences[n] for n in kept], [[inputs[n][0], predicted[n]] for n in kept]


def _min_count(sentences: Sequence[Sentence], recipe: Recipe) -> int:
    return recipe.min_count or (1 if len(sentences) < _SMALL else 3)


def _wrapper(sentences: Sequence[Sentence]) -> str | None:
    return Counter(sentence.labels.root for sentence in sentences).most_common(1)[0][0]


def _chain_numbers(trees: Sequence[Spans]) -> tuple[list[Chain], dict[Chain, int]]:
    """The span parser's labels, commonest first after the empty one. A rarer chain keeps what it can of its labels."""
    counts = Counter(chain.from_iterable(spans.values() for spans in trees)).most_common()
    covered = np.cumsum([count for _, count in counts] or [1])
    size = min(-(-(int(np.searchsorted(covered, _COVERED * covered[-1])) + 2) // LANES) * LANES, _MOST_CHAINS)
    chains = [(), *(labels for labels, _ in counts[: size - 1])]
    numbers = {labels: number for number, labels in enumerate(chains)}
    for labels, _ in counts[size - 1 :]:
        parts = (labels[at : at + n] for n in range(min(len(labels), 3), -1, -1) for at in range(len(labels) - n + 1))
        numbers[labels] = next(numbers[part] for part in parts if part in chains)
    return chains, numbers


def span_task(sentences: Sequence[Sentence], recipe: Recipe) -> Task:
    chains, numbers = _chain_numbers([s.labels.spans() for s in sentences if s.length <= recipe.max_length])
    parser = SpanParser(chains, _wrapper(sentences))
    sentences, tagged = _tagged(parser, sentences, [sentence.labels.tags for sentence in sentences], recipe)
    parser.features, parser.encoder = span_features(recipe.features == "default"), recipe.encoder
    starts = starts_of([sentence.length * (sentence.length + 1) // 2 for sentence in sentences])
    gold = np.full(starts[-1], -1, np.int8)
    for sentence, start in zip(sentences, starts.tolist()):
        n, spans = (
            sentence.length,
            {span: labels for span, labels in sentence.labels.spans().items() if numbers[labels]},
        )
        for (i, j), labels in binarised(spans, n).items():
            gold[start + i * n - i * (i - 1) // 2 + j - i] = numbers[labels]
    dense = None if recipe.encoder is None else recipe.encoder.training_vectors([words for words, _ in tagged])
    _, design, corpus = parser.prepare_tagged(tagged, gold, _min_count(sentences, recipe), dense)
    return Task(parser, SpanScorer(design, corpus, parser.shape[0]), sentences)


def grammar_task(sentences: Sequence[Sentence], recipe: Recipe) -> Task:
    parser = GrammarParser(_wrapper(sentences), 1e-6 if recipe.counts else _BEAM)
    sentences, tagged = _tagged(parser, sentences, [sentence.labels.tags for sentence in sentences], recipe)
    # Counts need the memory of one sibling; features see further than that, and prune faster without it.
    trees = [s.labels if recipe.counts else s.labels._replace(tags=tags) for s, (_, tags) in zip(sentences, tagged)]
    parser.grammar, gold = Grammar.read_off([derivation(tree, int(recipe.counts)) for tree in trees])
    if not len(parser.grammar.rules):
        raise InputError(f"{recipe.source}: a grammar needs a sentence of several words")
    parser.features = grammar_features(recipe.features == "default" and not recipe.counts)
    if recipe.counts:  # The weights need no chart but one, for the task's form.
        sentences, tagged = sentences[:1], [[trees[0].words, trees[0].tags]]
    pruned = parser.prepare_tagged(tagged, gold[: len(tagged)], _min_count(sentences, recipe))
    task = Task(parser, GrammarScorer(pruned, parser.grammar, parser.shape[0]), sentences)
    if recipe.counts:
        parser.weights[:, 0] = np.concatenate(
            [parser.grammar.rule_scores, np.nan_to_num(parser.grammar.root_scores, neginf=0.0)]
        )
    return task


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


def dependency_task(sentences: Sequence[Sentence], recipe: Recipe) -> Task:
    parser = DependencyParser()
    sentences, tagged = _tagged(parser, sentences, [[arc[2] for arc in s.labels] for s in sentences], recipe)
    heads, lifted = [[arc[0] for arc in sentence.labels] for sentence in sentences], 0
    inputs = [relation_inputs(words, tags, own) for (words, tags), own in zip(tagged, heads)]
    for n, sentence in enumerate(sentences):
        if (fitted := projective(heads[n])) is None:
            raise InputError(f"{recipe.source}:{sentence.line}: the heads of this sentence form a cycle")
        lifted, heads[n] = lifted + (fitted != heads[n]), fitted
    if lifted:
        _LOG.warning(
            "%s: %d trees are not projective or have several roots; their arcs are lifted for training",
            recipe.source,
            lifted,
        )
    parser.relations = _helper(
        RELATION_TEMPLATES, inputs, [[arc[1] for arc in s.labels] for s in sentences], recipe.source
    )
    parser.features = arc_features()
    gold = np.array([head - 1 if head else t for own in heads for t, head in enumerate(own)])
    _, design, corpus = parser.prepare_tagged(tagged, gold, recipe.min_count or 1)
    return Task(parser, ArcScorer(design, corpus, parser.shape[0]), sentences)
