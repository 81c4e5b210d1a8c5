"""Builds a tagger from labelled sentences."""

import logging
import re
from collections.abc import Mapping, Sequence
from itertools import chain, starmap
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError, option, printable
from structeg.io.lines import Lines
from structeg.io.sentences import Inputs, Sentence, columns_in, in_documents, words_in
from structeg.limits import collector_paused
from structeg.linear import templates
from structeg.linear.attributes import NamedAttributes
from structeg.linear.features import Features
from structeg.linear.matrix import FeatureMatrix
from structeg.linear.scorer import Scorer
from structeg.linear.word_vectors import Vectors, WordVectors
from structeg.models.reading import warn_if_numbered
from structeg.models.tagger.chain import ChainScores
from structeg.models.tagger.evidence import check_types
from structeg.models.tagger.model import Tagger
from structeg.models.tagger.resources import Lexicon, NumericColumn, PatternMarks, Resources, as_numbers
from structeg.models.tagger.tokens import with_word_vectors
from structeg.models.training_set import BuildInputs, MatrixSet, label_set
from structeg.structures.chain.corpus import Chains
from structeg.structures.chain.structure import LinearChain
from structeg.structures.corpus import DeviceInference
from structeg.text.numbering import Numbering
from structeg.text.tags import IOB2, PLAIN, Tagging, guess_tagging

_LOG = logging.getLogger("structeg")
_DECIMAL = re.compile(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?")
_SHOWN_TYPES = 12
_VECTOR_FILES = ".txt", ".vec", ".gz", ".tsv"
_HMM_TEMPLATES = "word[0] shape[0]|suffix3[0]"  # a word, and its class


def build(given: BuildInputs) -> MatrixSet:
    """Choose the scheme and the features, learn the attributes, and make the training set."""
    sentences = given.sentences
    tagging, tags, labels = tags_for(given)
    if tagging.scheme is None and given.layout.scheme is None:
        warn_if_numbered(labels, given.name)
    if not given.is_quiet and (overlapping := [sentence for sentence in sentences if sentence.untagged]):
        count = sum(len(sentence.untagged) for sentence in overlapping)
        message = "%s: spans that overlap a longer or an earlier one do not train the model (%s in all)"
        _LOG.warning(message + "; the config nested learns them", overlapping[0].place, f"{count:,}")
    resources = resources_for(given, tagging)
    if resources.context:
        sentences = list(in_documents(sentences))
    inputs = [sentence.inputs for sentence in sentences]
    features, scores = features_for(inputs[0], given, resources)
    if given.options.bioes and tagging.can_refine and not given.by_counts:
        scores.bioes = not any(sentence.is_incomplete for sentence in sentences)
    tagger = Tagger(labels, tagging, features, scores, resources)
    if scores.bioes:
        tags = [tagger.state_tagging.convert(cast(Sequence[str], given_tags)) for given_tags in tags]
    tagger.encoder = given.encoder
    scores.inputs, dense = dense_inputs(given, resources, inputs)
    training_set = labelled_set(tagger, given, tags, dense)
    if given.by_counts:
        training_set.allocate_weights()
        _set_hmm_weights(tagger, training_set.scorer.matrix, training_set.scorer.corpus.labels)
    return training_set


@collector_paused()
def tags_for(given: BuildInputs) -> tuple[Tagging, list[Sequence[str | None]], list[str]]:
    """Return the data's scheme, each sentence's tags in the scheme to train in, and the labels."""
    sentences = given.sentences
    # Too many labels are refused before any more work.
    label_set([[*s.labels, *s.hints.names] if s.hints.choices else s.labels for s in sentences], given.name)
    tagging = tagging_for(given)
    tags = _explicit_tags(sentences, tagging)
    labels = label_set([*tags, _possible_tags([s for s in sentences if s.is_incomplete], tagging)], given.name)
    check_types(sentences, [tagging.role(label)[1] for label in labels] if tagging.scheme else [])
    return tagging, tags, labels


def labelled_set(
    tagger: Tagger, given: BuildInputs, tags: Sequence[Sequence[str | None]], dense: Array | None
) -> MatrixSet:
    """Make the tagger's training set, with the costs and the evidence that the options and sentences give."""
    sentences = given.sentences
    options = given.options
    if options.missed_cost:
        if tagger.tagging.scheme is None:
            raise InputError(f"missed_cost needs chunk tags such as B-PER, and {given.name} has plain labels")
        tagger.missed_cost = options.missed_cost
    evidence = {i: tagger.evidence.for_training(s) for i, s in enumerate(sentences) if s.is_incomplete}
    inputs = [sentence.inputs for sentence in sentences]
    training_set = tagging_set(tagger, inputs, tags, options.min_count or 1, dense)
    if options.missed_cost:
        training_set.costs = torch.from_numpy(tagger.costs[:, : len(tagger.states)].copy())
    training_set.sentences = sentences
    training_set.evidence = evidence
    training_set.labels_summary = _summary(tagger.tagging, tagger.labels)
    return training_set


def tagging_set(
    tagger: Tagger,
    inputs: Sequence[Inputs],
    tags: Sequence[Sequence[str | None]],
    min_count: int = 1,
    dense: Array | None = None,
) -> MatrixSet:
    """Learn the tagger's attributes, and make its training set. The tags are its states, or None if unknown."""
    matrix = tagger.prepare(inputs, min_count, dense)
    gold = Numbering.of(tagger.states).numbers(chain.from_iterable(tags), grow=False).clip(min=0)
    count = len(tagger.states)
    scorer = ChainScorer(matrix, tagger.chains(matrix, gold.astype(np.int64)), np.zeros((0, count)))
    return MatrixSet(tagger, scorer, sparse_states=count if tagger.can_be_sparse else 0)


def dense_inputs(given: BuildInputs, resources: Resources, inputs: Sequence[Inputs]) -> tuple[int, Array | None]:
    """Return the size of the dense inputs, and those inputs."""
    encoded = given.vectors
    if given.encoder is not None and encoded is None:
        encoded = given.encoder.training_vectors(list(map(words_in, inputs)))
    dense = with_word_vectors(encoded, resources, inputs)
    return 0 if dense is None else dense.shape[1], dense


def read_word_vectors(source: str | None, encoding: str) -> Vectors | None:
    """Read a file of vectors, or else the table of pieces of the encoder that has this name or folder."""
    if source is None:
        return None
    if Path(source).is_file() or Path(source).suffix in _VECTOR_FILES:
        return WordVectors.read(Lines(source, encoding))
    from structeg.models.encoder.words import piece_vectors

    return piece_vectors(source)


def tagging_for(given: BuildInputs) -> Tagging:
    if given.has_spans:
        return IOB2
    named = {name for sentence in given.sentences if sentence.hints.choices for name in sentence.hints.names}
    in_choices = [[None, name, None] for name in sorted(named)]
    return guess_tagging([*(sentence.labels for sentence in given.sentences), *in_choices], given.layout.scheme)


def _summary(tagging: Tagging, labels: Sequence[str]) -> str:
    if tagging.scheme is None:
        return f"scheme {PLAIN}; {shown(labels, 'plain label')}"
    return f"scheme {tagging.scheme}; {shown(sorted({tagging.role(label)[1] for label in labels} - {''}), 'type')}"


def shown(names: Sequence[str], noun: str) -> str:
    listed = ", ".join(map(printable, names[:_SHOWN_TYPES]))
    if len(names) > _SHOWN_TYPES:
        listed += " and more"
    return f"{len(names):,} {noun if len(names) == 1 else noun + 's'}: {listed}".removesuffix(": ")


def _explicit_tags(sentences: Sequence[Sentence], tagging: Tagging) -> list[Sequence[str | None]]:
    """Return the tags in the scheme to train in. An illegal sequence is read as conlleval reads it."""
    explicit = tagging.explicit()
    converted: dict[tuple[str | None, ...], Sequence[str | None]] = {}  # Many sentences have the same tags.
    illegal = set()
    for sentence in sentences:
        tags = sentence.labels
        if tuple(tags) in converted:
            continue
        if tagging.scheme is None or None in tags:
            converted[tuple(tags)] = tags
            continue
        whole = sentence.whole_tags
        spans = tagging.spans(whole)
        converted[tuple(tags)] = explicit.tags(spans, whole)
        if tagging.tags(spans, whole) != tags:
            illegal.add(tuple(tags))
    if illegal:
        broken = [sentence for sentence in sentences if tuple(sentence.labels) in illegal]
        message = (
            "%s: the tags break the %s scheme here, and in %d sentences in all; they are read as conlleval reads them"
        )
        _LOG.warning(message, broken[0].place, tagging.scheme, len(broken))
    return [converted[tuple(sentence.labels)] for sentence in sentences]


def _possible_tags(incomplete: Sequence[Sentence], tagging: Tagging) -> list[str]:
    """List the explicit tags that incomplete sentences may have. Refuse a name that is no chunk tag."""
    named = {label for sentence in incomplete for label in sentence.labels if label is not None}
    for sentence in incomplete:
        for name in sentence.hints.names - named:
            if tagging.scheme is not None and not tagging.role(name)[0]:
                raise sentence.error(f"{name!r:.40} is no tag of {tagging.scheme}, such as B-PER or O")
            named.add(name)
    outside = [tagging.outside] if incomplete and tagging.scheme is not None else []
    return [*outside, *(form for label in named for form in tagging.explicit_forms(label))]


def resources_for(given: BuildInputs, tagging: Tagging) -> Resources:
    """Load the lexicons and the word vectors, and decide whether documents and line breaks are read."""
    options = given.options
    layout = given.layout
    if isinstance(given.sentences[0].inputs[0], Mapping) or given.by_counts:
        if options.context or options.lexicons or options.patterns or options.word_vectors or layout.numeric_columns:
            raise InputError(
                "context, lexicons, patterns, word_vectors and numeric_columns need words, and no solver counts"
            )
        return Resources()
    first_marked = next((n for n, sentence in enumerate(given.sentences) if sentence.opens_document), None)
    has_documents = first_marked is not None and not all(s.opens_document for s in given.sentences[first_marked:])
    has_templates = options.features in ("default", "basic")
    if options.context and not has_documents:
        raise InputError(f"{given.name}: context needs documents, which begin with -DOCSTART- or # newdoc")
    if options.context and not (has_templates or options.encoder):
        raise InputError("context needs an encoder, or the features default or basic")
    context = options.context
    if context is None:
        has_documents &= given.has_spans or sum(sentence.opens_document for sentence in given.sentences) > 1
        context = (
            has_documents and options.features == "default" and bool(tagging.scheme) and not options.finetune_epochs
        )
    named = options.lexicons or {}
    lexicons = named.items() if isinstance(named, Mapping) else [(None, path) for path in named]
    return Resources(
        context,
        mentions=context and has_templates,
        lexicons=[
            Lexicon.of(title, Lines(names, given.encoding) if isinstance(names, str) else names)
            for title, names in lexicons
        ],
        patterns=list(starmap(PatternMarks, (options.patterns or {}).items())),
        line_breaks=has_templates and given.has_spans and not layout.cutting.ends_at_lines,
        numeric=_numeric_columns(given),
        vectors=read_word_vectors(options.word_vectors, given.encoding),
    )


def _numeric_columns(given: BuildInputs) -> list[NumericColumn]:
    """Learn the numeric columns' scales, and warn of numbers in a column of categories."""
    found = []
    for place, column in enumerate(given.layout.input_columns, 1):
        if column in given.layout.numeric_columns:
            numbers = np.concatenate([_numbers(sentence, place) for sentence in given.sentences])
            found += NumericColumn.learn(place, numbers, given.withstands_outliers)
            continue
        cells = {cell for sentence in given.sentences[:200] for cell in sentence.inputs[place]}
        if all(map(_DECIMAL.fullmatch, cells)) and any("." in cell for cell in cells):
            message = "%s: column %s holds numbers, which count as categories unless it is among the numeric_columns"
            _LOG.warning(message, given.name, column)
    return found


def _numbers(sentence: Sentence, place: int) -> Array:
    try:
        return as_numbers(columns_in(sentence.inputs)[place])
    except InputError as error:
        raise sentence.error(str(error)) from None


def features_for(
    example: Inputs, given: BuildInputs, resources: Resources
) -> tuple[Features | NamedAttributes, ChainScores]:
    """Return the tagger's templates or named attributes, and which scores its chain has."""
    options = given.options
    scores = ChainScores(stepwise=options.solver.startswith("smo"))
    if isinstance(example[0], Mapping):
        if given.encoder is not None or options.edge_features or given.by_counts or options.features != "default":
            raise InputError("attribute files bring their own features: no templates, edges, encoder or counts apply")
        return NamedAttributes(), scores
    if given.by_counts:
        return Features({"tokens": templates.parse(_HMM_TEMPLATES), "steps": []}), scores
    steps = templates.parse(templates.EDGES) if options.edge_features else []
    from_file = options.features not in templates.BUILT_IN
    if from_file:
        file = _template_file(options.features, columns=len(example))
        tokens = file.tokens
        steps = file.edges + steps
        scores.transitions = file.transitions
        scores.ends = False
    else:
        numeric = {numeric.column for numeric in resources.numeric}
        tokens = templates.built_in(options.features, [n for n in range(1, len(example)) if n not in numeric])
    read = [atom.column for template in tokens + steps for atom in template.atoms]
    tokens = tokens + resources.templates(1 + max([0, *read, *(numeric.column for numeric in resources.numeric)]))
    if steps:
        scores.stepwise = True
        steps = templates.parse("bias") + steps
    return Features({"tokens": tokens, "steps": steps}, numbered_margins=from_file), scores


def _template_file(path: str, columns: int) -> templates.TemplateFile:
    if not Path(path).is_file():
        raise InputError(f"features must be {', '.join(templates.BUILT_IN)} or a CRF++ template file, got {path!r}")
    file = templates.read_crfpp(Lines(path))
    if file.columns > columns:
        raise InputError(
            f"{path} reads {file.columns} columns, but only {columns} are inputs; name the others, in the templates' "
            f"order, with {option('data.feature_columns')}"
        )
    return file


class ChainScorer(Scorer[Chains]):
    """Gives a tagger's scores as a `LinearChain`."""

    def structure(self, ids: Array, blocks: list[Tensor]) -> LinearChain:
        tokens, steps, ends = blocks
        legal = self.tensor(self.corpus.legal[:, : self.matrix.columns])
        lengths = self.sizes(0, ids)
        transitions = steps + legal[1:-2]
        if (self.sizes(1, ids) != lengths - 1).any():  # One matrix serves all steps.
            transitions = transitions[:, 0]
        start, end = (ends[:, 0] + legal[-2:]).unbind(1)
        mask = self.tensor(np.arange(lengths.max()) < lengths[:, None])
        return LinearChain(tokens[:, :, 0], transitions, mask, None, start, end, backend=self.backend)

    def device_inference(self) -> DeviceInference | None:
        from structeg.structures.chain.by_triton import inference

        tokens, steps, _ = np.diff(self.matrix.items)
        return inference(self.matrix.columns, is_stepwise=bool((steps == tokens - 1).all()))

    def gold(self, ids: Array) -> Tensor:
        return self.padded(self.corpus.labels, self.corpus.starts, ids)


def _set_hmm_weights(tagger: Tagger, matrix: FeatureMatrix, gold: Array) -> None:
    """Make the tagger a hidden Markov model, by relative frequencies."""
    attributes = tagger.token_attributes
    count = len(tagger.labels)
    words, classes = matrix.attributes[: 2 * len(gold)].reshape(-1, 2).T
    tagger.weights[:attributes] = _emissions(words, classes, gold, attributes, count)
    tagger.weights[attributes:] = _moves(gold, matrix.items[0], count)


def _emissions(words: Array, classes: Array, gold: Array, attributes: int, count: int) -> Array:
    """Return the HMM's weights of the attributes. A tag emits a word's class, and then the word.

    A word's weight is the log of the second step, less that of an unseen word, so that an unseen word is left with its
    class.
    """
    joint = np.zeros((attributes, count))
    np.add.at(joint, (np.concatenate([words, classes]), np.tile(gold, 2)), 1.0)
    tags = np.bincount(gold, minlength=count) + 0.1
    class_of = np.arange(attributes)
    class_of[words] = classes
    is_word = class_of != np.arange(attributes)
    novel = np.zeros_like(joint)  # Witten-Bell: as much mass for unseen words as there are distinct ones.
    np.add.at(novel, class_of[is_word], joint[is_word] > 0)
    smoothed = joint + 0.3 * tags / tags.sum()
    unseen = (novel + 0.1) / (smoothed + novel + 0.1)
    seen = (joint + 0.01 * unseen[class_of]) / (smoothed + novel + 0.1)[class_of]
    return np.log(np.where(is_word[:, None], seen / unseen[class_of], smoothed / tags * unseen))


def _moves(gold: Array, starts: Array, count: int) -> Array:
    """Return the HMM's transitions, start and end. While they are counted, label K is the sentence's edge."""
    moves = np.full((count + 1, count + 1), 0.1)
    np.add.at(moves, (np.insert(gold, starts[:-1], count), np.insert(gold, starts[1:], count)), 1.0)
    moves = np.log(moves / moves.sum(1, keepdims=True))
    return np.vstack([moves[:, :count], moves[:count, count]])
