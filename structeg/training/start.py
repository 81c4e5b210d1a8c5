"""From options and data to a run that is ready for its first step."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from structeg.errors import InputError
from structeg.io.formats import FORMATS
from structeg.io.formats.base import Sentence
from structeg.io.state import opening
from structeg.linear.templates import BUILT_IN
from structeg.models import checkpoints
from structeg.models.base import Model
from structeg.models.nested.evidence import marked_spans
from structeg.models.options import ModelOptions
from structeg.models.reading import Data, DataReader, LabelledData
from structeg.models.registry import Ability
from structeg.models.tagger.active import ActiveSet
from structeg.models.training_set import BuildInputs, TrainingSet
from structeg.text.nesting import count_overlapping
from structeg.text.schemes import guess_tagging
from structeg.training.missed import build_with_missed
from structeg.training.options import Recipe, RunOptions
from structeg.training.runs.active import ActiveRun
from structeg.training.runs.base import CountsRun, Run
from structeg.training.runs.dual import DualRun
from structeg.training.runs.gradient import GradientRun
from structeg.training.runs.route import choose_route

if TYPE_CHECKING:
    from structeg.models.encoder import Encoder

_HELPER = ModelOptions(C=0.1, tol=0.1)  # A loose gap is enough for a model that serves another.
_HELPER_PASSES = 12
_NESTED_SHARE = 0.01


def start_run(
    options: ModelOptions,
    run_options: RunOptions,
    reader: DataReader,
    train: Data,
    val: Data | None,
    checkpoint: Path | None = None,
) -> Run:
    """`checkpoint` is the one that the run will resume from, whose features it must make again."""
    if checkpoint is not None:
        saved = checkpoints.read(checkpoint)["structeg"]
        with opening(checkpoint):
            recipe = msgspec.convert(saved["recipe"], Recipe)
            stays_fused = saved["settings"]["route"] == "fused" and options.route == "auto"
            run_options = replace(run_options, recipe=recipe, active=not stays_fused)
            reader = replace(reader, given=reader.given | recipe.data)
            options = replace(options, **recipe.model)
            if options.task == "auto" and saved["settings"]["task"] in ("tagger", "nested"):
                options = replace(options, task=saved["settings"]["task"])
        del saved  # It holds the duals.
    data = reader.training(options.kind, train)
    if options.task in ("auto", "tagger") and FORMATS[str(data.layout.format)].has_vectors:
        options = replace(options, task="signal")
    elif options.task == "auto":
        options = replace(options, task=_task_for(options, data))
    training_set = _built(options, run_options, reader, data, val)
    longest = options.max_length if Ability.MAX_LENGTH in options.kind.abilities else None
    dev = [] if val is None else reader.held_out(training_set.model, val, longest)
    if options.solver == "counts":
        return CountsRun(training_set, options, run_options, dev)
    if run_options.optimizer is not None:
        return GradientRun(training_set, options, run_options, dev)
    run = dual_run(training_set, options, run_options, dev)
    run.check_size()
    return run


def build_training_set(options: ModelOptions, run_options: RunOptions, reader: DataReader, train: Data) -> TrainingSet:
    return _built(options, run_options, reader, reader.training(options.kind, train), None)


def _task_for(options: ModelOptions, data: LabelledData) -> str:
    """Nested, if enough entities overlap and no option is the tagger's alone."""
    is_plain = options.solver == "eg" and options.features in BUILT_IN and options.route != "active"
    if options.bioes or options.edge_features or not is_plain or not any(s.untagged for s in data.sentences):
        return "tagger"
    if any(None in sentence.labels and not sentence.hints.exact for sentence in data.sentences):
        return "tagger"
    tagging = guess_tagging([sentence.labels for sentence in data.sentences], data.layout.scheme)
    marked = [marked_spans(sentence, tagging) for sentence in data.sentences]
    untagged = sum(len(sentence.untagged) for sentence in data.sentences)  # Columns may also lie side by side.
    share = max(sum(map(count_overlapping, marked)), untagged) / sum(map(len, marked))
    if share < _NESTED_SHARE:
        return "tagger"
    message = "%s: %.0f%% of the entities overlap another, so the task is nested; the config tagger gives flat tags"
    logging.getLogger("structeg").warning(message, data.origin.name, 100 * share)
    return "nested"


def _built(
    options: ModelOptions, run_options: RunOptions, reader: DataReader, data: LabelledData, val: Data | None
) -> TrainingSet:
    sentences, layout, origin, has_spans = data
    if run_options.recipe.drops_unlabelled:
        sentences = _with_labels(sentences, origin.name)
    if not any(sentence.weight for sentence in sentences):
        raise InputError(f"{origin.name}: every example has the weight 0")
    if options.solver == "counts" and (weighted := [sentence for sentence in sentences if sentence.weight != 1]):
        raise weighted[0].error("the solver counts takes no weights")
    build: Callable[[BuildInputs], TrainingSet] = options.kind.resolve("build", "build")
    given = BuildInputs(
        sentences,
        origin.name,
        options,
        train_helper=partial(_train_helper, run_options),
        encoder=_encoder(options, run_options),
        layout=layout,
        encoding=reader.encoding,
        has_spans=has_spans,
        route_for=partial(choose_route, options, run_options),
        withstands_outliers=run_options.recipe.withstands_outliers,
    )
    if options.missed:

        def dev_of(model: Model) -> list[Sentence]:
            model.layout = layout
            return [] if val is None else reader.held_out(model, val)

        training_set = build_with_missed(given, build, dev_of)
    else:
        training_set = build(given)
    if training_set.evidence and options.solver != "eg":
        place = training_set.sentences[min(training_set.evidence)].place
        raise InputError(f"{place}: these labels are incomplete, which needs the solver eg or an --optimizer")
    if options.route == "active" and not isinstance(training_set, ActiveSet):
        raise InputError(
            "the active route is for a tagger of two labels or more under EG and the hinge, in one process on the CPU, "
            "without vectors, edge features or large attribute values"
        )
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
    training_set.model.layout = layout
    training_set.scorer.backend = options.backend
    return training_set


def _with_labels(sentences: list[Sentence], name: str) -> list[Sentence]:
    """Less those of which nothing is known. The next one then opens their document."""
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


def dual_run(
    training_set: TrainingSet, options: ModelOptions, run_options: RunOptions, dev: Sequence[Sentence] = ()
) -> DualRun:
    if isinstance(training_set, ActiveSet):
        return ActiveRun(training_set, options, run_options, dev)
    return DualRun(training_set, options, run_options, dev)


def _train_helper(run_options: RunOptions, training_set: TrainingSet, is_kept: bool) -> None:
    passes = _HELPER_PASSES if is_kept else run_options.recipe.blind_passes
    DualRun(training_set, _HELPER, RunOptions()).train(passes)


def _encoder(options: ModelOptions, run_options: RunOptions) -> "Encoder | None":
    if options.encoder is None:
        return None
    from structeg.models.encoder import Encoder

    encoder = Encoder.load(options.encoder, options.last_subword)
    encoder.scales_dimensions = run_options.recipe.scales_dimensions
    encoder.stored_as = run_options.recipe.vector_type
    if run_options.recipe.adapts_encoder:
        encoder.adapt(options.encoder_layers, middle=Ability.MIDDLE_LAYERS in options.kind.abilities)
    encoder.to(run_options.encoder_device)
    encoder.half_precision = run_options.bfloat16
    encoder.cache = Path(options.vector_cache) if options.vector_cache else run_options.vector_cache
    return encoder
