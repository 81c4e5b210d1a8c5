"""Builds a tagger from labelled sentences."""

import logging
import math
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from structeg.data import templates
from structeg.data.attributes import Named
from structeg.data.features import Features, Numbering
from structeg.data.formats.base import Sentence
from structeg.data.text import Lines
from structeg.errors import InputError
from structeg.kernels.cpu.jit import Array
from structeg.kernels.cpu.linear import Design
from structeg.limits import MOST_LABELS
from structeg.models.posterior import Posterior
from structeg.models.tagger import Form, Tagger
from structeg.models.task import Recipe, Task
from structeg.nn.scorers import ChainScorer
from structeg.structures.checks import IGNORED
from structeg.tags import Tagging, ordered

_LOG = logging.getLogger("structeg")


def template_file(features: str) -> templates.TemplateFile | None:
    """The CRF++ templates that `features` names; None if it names a built-in set."""
    if features in templates.BUILT_IN:
        return None
    if not Path(features).is_file():
        raise InputError(f"features must be {', '.join(templates.BUILT_IN)} or a CRF++ template file, got {features!r}")
    return templates.read_crfpp(Lines(features))


def label_set(sequences: Sequence[Sequence[Any]], source: str) -> list[str]:
    labels = ordered([[label for label in set(chain.from_iterable(sequences)) if label is not None]])
    if not labels:
        raise InputError(f"{source}: no token has a label")
    if len(labels) > MOST_LABELS:
        raise InputError(
            f"{source} has {len(labels):,} labels, and the limit is {MOST_LABELS:,}; check the label column"
        )
    return labels


def chain_task(tagger: Tagger, inputs: Sequence[Any], tags: Sequence[Sequence[Any]], **options: Any) -> Task:
    """The task of learning these tags, which are among the tagger's labels or None."""
    design = tagger.prepare(inputs, **options)
    gold = Numbering(Numbering.of(tagger.labels) | {None: IGNORED}).numbers(chain.from_iterable(tags))
    return Task(tagger, ChainScorer(design, tagger.chains(design, gold.astype(np.int64)), tagger.shape[0]), ())


def build(sentences: Sequence[Sentence], recipe: Recipe) -> Task:
    label_set([sentence.labels for sentence in sentences], recipe.source)
    partial = [sentence for sentence in sentences if None in sentence.labels]
    tagging = Tagging.detect(
        [s.labels for s in sentences if None not in s.labels] if partial else [s.labels for s in sentences]
    )
    if partial and tagging.scheme is None:
        tagging = Tagging.detect([[label] for s in partial for label in s.labels if label is not None], by_names=True)
    tags = _explicit_tags(sentences, tagging, recipe.source)
    labels = label_set(tags, recipe.source)
    _check_completable(partial, tagging, labels, recipe.source)
    if tagging.scheme is None and len(labels) > 2 and all(label.isdecimal() for label in labels):
        _LOG.info("%s: the labels are numbers, so they count as plain labels and not as chunk tags", recipe.source)
    form, inputs = Form(stepwise=recipe.stepwise), [sentence.inputs for sentence in sentences]
    tagger = Tagger(labels, tagging, _features(inputs[0], recipe, form), form)
    dense = None
    if recipe.encoder is not None:
        tagger.encoder, form.inputs = recipe.encoder, recipe.encoder.size
        dense = recipe.encoder.training_vectors([columns[0] for columns in inputs])
    task = chain_task(tagger, inputs, tags, min_count=recipe.min_count or 1, dense=dense)
    task.sentences, task.partial = sentences, [sentence.line for sentence in partial]
    if recipe.counts:
        _count(tagger, task.scorer.design, task.scorer.corpus.labels)
    return task


def _explicit_tags(sentences: Sequence[Sentence], tagging: Tagging, source: str) -> list[list[Any]]:
    """The tags in the scheme to train in. An illegal sequence is read as conlleval reads it."""
    explicit, illegal = tagging.explicit(), []
    converted: dict[tuple[Any, ...], tuple[list[Any], bool]] = {}
    for sentence in sentences:
        if (key := tuple(sentence.labels)) not in converted:
            tags = list(key)
            if tagging.scheme is None:
                converted[key] = tags, True
            elif None not in key:
                spans = tagging.spans(tags)
                converted[key] = explicit.tags(spans, tags), tagging.tags(spans, tags) == tags
            elif explicit.scheme == tagging.scheme:
                converted[key] = tags, True
            else:
                raise InputError(f"{source}:{sentence.line}: partly labelled sentences need IOB2, not {tagging.scheme}")
        if not converted[key][1]:
            illegal.append(sentence.line)
    if illegal:
        message = (
            "%s:%d: the tags break the %s scheme here, and in %d sentences in all; "
            "they are read as conlleval reads them"
        )
        _LOG.warning(message, source, illegal[0], tagging.scheme, len(illegal))
    return [converted[tuple(sentence.labels)][0] for sentence in sentences]


def _check_completable(partial: Sequence[Sentence], tagging: Tagging, labels: list[str], source: str) -> None:
    if not partial or tagging.scheme is None:
        return
    legal, names = np.array(tagging.legal_moves(labels)), np.array(labels)
    for sentence in partial:
        reachable = legal[-2]
        for label in sentence.labels:
            possible = reachable if label is None else reachable & (names == label)
            reachable = legal[:-2][possible].any(0)
        if not (possible & legal[-1]).any():
            raise InputError(
                f"{source}:{sentence.line}: no legal {tagging.scheme} sequence of the file's tags fits this partly "
                "labelled sentence"
            )


def _features(example: Any, recipe: Recipe, form: Form) -> Features | Named:
    if isinstance(example[0], dict):
        if recipe.encoder is not None or recipe.edge_features or recipe.counts or recipe.features != "default":
            raise InputError("attribute files bring their own features: no templates, edges, encoder or counts apply")
        return Named()
    if recipe.counts:
        return Features({"tokens": templates.parse("word[0] shape[0]|suffix3[0]"), "steps": []})
    steps = templates.parse(templates.EDGES) if recipe.edge_features else []
    if (file := template_file(recipe.features)) is None:
        tokens = templates.built_in(recipe.features, len(example) - 1)
    else:
        if file.columns > len(example):
            raise InputError(f"{recipe.features} reads {file.columns} columns, but only {len(example)} are inputs")
        tokens, steps = file.tokens, file.edges + steps
        form.transitions, form.ends = file.transitions, False
    form.stepwise |= bool(steps)
    return Features({"tokens": tokens, "steps": templates.parse("bias") + steps if steps else []}, file is not None)


def _count(tagger: Tagger, design: Design, gold: Array) -> None:
    """Make the tagger a hidden Markov model, by relative frequencies.

    A tag emits a word's class, which is its shape and suffix, and then the word. A word's weight is the log of the
    second step, less that of an unseen word, so that an unseen word is left with its class.
    """
    count, (attributes, _) = len(tagger.labels), tagger.sizes
    words, classes = design.attributes[: 2 * len(gold)].reshape(-1, 2).T
    joint = np.zeros((attributes, count))
    np.add.at(joint, (np.concatenate([words, classes]), np.tile(gold, 2)), 1.0)
    class_of, tags = np.arange(attributes), np.bincount(gold, minlength=count) + 0.1
    class_of[words] = classes
    is_word = class_of != np.arange(attributes)
    novel = np.zeros_like(joint)  # Witten-Bell: as much mass for unseen words as there are distinct ones.
    np.add.at(novel, class_of[is_word], joint[is_word] > 0)
    smoothed = joint + 0.3 * tags / tags.sum()
    unseen = (novel + 0.1) / (smoothed + novel + 0.1)
    seen = (joint + 0.01 * unseen[class_of]) / (smoothed + novel + 0.1)[class_of]
    tagger.weights[:attributes] = np.log(np.where(is_word[:, None], seen / unseen[class_of], smoothed / tags * unseen))
    moves, starts = np.full((count + 1, count + 1), 0.1), design.items[0]
    np.add.at(moves, (np.insert(gold, starts[:-1], count), np.insert(gold, starts[1:], count)), 1.0)
    moves = np.log(moves / moves.sum(1, keepdims=True))
    tagger.weights[attributes:] = np.vstack([moves[:, :count], moves[:count, count]])


def calibrate(tagger: Tagger, sentences: Sequence[Sentence], design: Design) -> None:
    """Set the sharpness at which the marginals best predict these sentences' tags. Hinge scores have no scale."""
    from scipy.optimize import minimize_scalar

    numbers, explicit, chains = Numbering.of(tagger.labels), tagger.tagging.explicit(), tagger.chains(design)
    usable = [i for i, sentence in enumerate(sentences) if None not in sentence.labels]
    chosen = usable[:: max(1, math.ceil(len(usable) / 1000))]
    gold = [numbers.numbers(explicit.convert(sentences[i].labels), grow=False) for i in chosen]
    posteriors = [Posterior(design, chains, i, tagger.weights) for i in chosen]
    if not chosen:
        return
    known = np.concatenate(gold) >= 0

    def loss(log_sharpness: float) -> float:
        marginals = np.concatenate([posterior.marginals_at(math.exp(log_sharpness)) for posterior in posteriors])
        return -np.log(marginals[known, np.concatenate(gold)[known]] + 1e-6).sum()

    tagger.form.sharpness = math.exp(minimize_scalar(loss, bounds=(-3, 4), options={"xatol": 0.02}).x)
