"""Builds a model's training set from labelled sentences, and says what the data was taken to be."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from structeg.errors import InputError, option
from structeg.io.sentences import Sentence
from structeg.linear.features import Features
from structeg.models.base import Model
from structeg.models.checksums import rare_checksums
from structeg.models.options import ModelOptions
from structeg.models.reading import Data, DataReader, LabelledData
from structeg.models.ruling import broken_in, texts_of, warn_of_broken
from structeg.models.tagger.tokens import TokenModel, marked_spans
from structeg.models.training_set import BuildInputs, MatrixSet
from structeg.training.dual import dual_run
from structeg.training.missed import build_with_missed
from structeg.training.options import (
    RunOptions,
)

if TYPE_CHECKING:
    from structeg.models.encoder import Encoder

_HELPER = ModelOptions(C=0.1, tol=0.1, route="fused")  # A loose gap is enough for a model that serves another.
_HELPER_PASSES = 7
_SCARCE = 100_000  # tokens


def training_set_from(
    options: ModelOptions, run_options: RunOptions, reader: DataReader, data: LabelledData, val: Data | None
) -> MatrixSet:
    """Build the kind's training set from the sentences, and log what the data was taken to be."""
    given = build_inputs(options, run_options, reader, data)
    sentences, layout, origin = given.sentences, data.layout, data.origin
    build: Callable[[BuildInputs], MatrixSet] = resolve_name(f"structeg.models.{options.kind.build}")
    if options.missed:

        def dev_of(model: Model) -> list[Sentence]:
            model.layout = layout
            return [] if val is None else reader.held_out(model, val)

        training_set = build_with_missed(given, build, dev_of)
    else:
        training_set = build(given)
    if training_set.evidence and options.solver != "eg":
        place = training_set.sentences[min(training_set.evidence)].place
        raise InputError(f"{place}: these labels are incomplete, which needs the solver eg or {option('optimizer')}")
    training_set.name = origin.name
    units = ("sequences", f"steps of {layout.width} features") if options.task == "signal" else ("sentences", "tokens")
    sizes = f"{len(sentences):,} {units[0]}, {sum(sentence.length for sentence in sentences):,} {units[1]}"
    if training_set.evidence:
        sizes += f", {len(training_set.evidence):,} examples with incomplete labels"
    if options.task == "signal" and isinstance(layout.label_column, str):
        sizes += f", labelled by {layout.label_column!r}"
    if training_set.labels_summary:
        training_set.summary = f"{origin.name}: {sizes}; {training_set.labels_summary}"
        logging.getLogger("structeg").info("%s", training_set.summary)
    if _could_use_vectors(options, training_set.model, sentences):
        remedy = f"{option('model.word_vectors')} FacebookAI/roberta-base"
        training_set.advice = f"with so little data, pretrained vectors often add several points; try {remedy}"
    training_set.model.layout = layout
    training_set.model.checksums = rare_checksums(sentences)
    training_set.scorer.backend = options.backend
    if options.rules:
        training_set.model.rules = training_set.model.checked_rules(options.rules)
        _warn_of_broken_rules(training_set.model, sentences)
    return training_set


def build_training_set(options: ModelOptions, run_options: RunOptions, reader: DataReader, train: Data) -> MatrixSet:
    """Read the data, and build its training set."""
    return training_set_from(options, run_options, reader, reader.training(options.kind, train), None)


def build_inputs(options: ModelOptions, run_options: RunOptions, reader: DataReader, data: LabelledData) -> BuildInputs:
    """Gather what a kind of model is built from: the sentences that can train it, the options and the encoder."""
    sentences, layout, origin, has_spans = data
    if run_options.recipe.drops_unlabelled:
        sentences = _with_labels(sentences, origin.name)
    if not any(sentence.weight for sentence in sentences):
        raise InputError(f"{origin.name}: every example has the weight 0")
    if options.solver == "counts" and (weighted := [sentence for sentence in sentences if sentence.weight != 1]):
        raise weighted[0].error("the solver counts takes no weights")
    return BuildInputs(
        sentences,
        origin.name,
        options,
        train_helper=partial(_train_helper, run_options),
        encoder=_encoder(options, run_options),
        layout=layout,
        encoding=reader.encoding,
        has_spans=has_spans,
        withstands_outliers=run_options.recipe.withstands_outliers,
        has_finer_templates=run_options.recipe.has_finer_templates,
    )


def _could_use_vectors(options: ModelOptions, model: Model, sentences: Sequence[Sentence]) -> bool:
    """Tell whether a model of words has little data, and nothing pretrained."""
    has_words = isinstance(model, TokenModel) and isinstance(model.features, Features) and options.solver != "counts"
    is_scarce = sum(sentence.length for sentence in sentences) < _SCARCE
    return has_words and is_scarce and options.features == "default" and not (options.word_vectors or options.encoder)


def _warn_of_broken_rules(model: Model, sentences: Sequence[Sentence]) -> None:
    """Warn of the training texts that break the model's rules. Those with incomplete labels cannot be judged."""
    texts = (text for text in texts_of(sentences, model.reads_documents) if not any(s.is_incomplete for s in text))
    warn_of_broken(
        (
            (text[0].place, broken_in(model.rules, text, [sorted(marked_spans(s, model.tagging)) for s in text]))
            for text in texts
        ),
        "training examples break a rule",
    )


def _with_labels(sentences: list[Sentence], name: str) -> list[Sentence]:
    """Leave out the sentences of which nothing is known. The next one then opens their document."""
    kept: list[Sentence] = []
    opens = False
    for sentence in sentences:
        opens |= sentence.opens_document
        if not sentence.is_unlabelled:
            sentence.opens_document = opens
            opens = False
            kept.append(sentence)
    if not kept:
        raise InputError(f"{name}: no token has a label")
    if left_out := len(sentences) - len(kept):
        logging.getLogger("structeg").warning(
            f"{name}: sentences with no known label train nothing ({left_out:,} in all)"
        )
    return kept


def _train_helper(run_options: RunOptions, training_set: MatrixSet, is_kept: bool) -> None:
    passes = _HELPER_PASSES if is_kept else run_options.recipe.blind_passes
    dual_run(training_set, _HELPER, RunOptions()).train(passes)


def _encoder(options: ModelOptions, run_options: RunOptions) -> "Encoder | None":
    """Load the encoder that the options name, if any, as the run's recipe has it."""
    if options.encoder is None:
        return None
    from structeg.models.encoder import Encoder

    encoder = Encoder.load(options.encoder, options.last_subword)
    encoder.scales_dimensions = run_options.recipe.scales_dimensions
    encoder.stored_as = run_options.recipe.vector_type
    if run_options.recipe.adapts_encoder:
        encoder.adapt(options.encoder_layers, middle=options.kind.middle_layers)
    encoder.to(run_options.encoder_device)
    encoder.half_precision = run_options.bfloat16
    encoder.cache = Path(options.vector_cache) if options.vector_cache else run_options.vector_cache
    return encoder
