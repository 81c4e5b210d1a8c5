"""Turns options and data into a run that is ready for its first step."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from structeg.errors import InputError, as_whole, option
from structeg.io.files import PathLike
from structeg.io.formats import FORMATS
from structeg.io.sentences import Sentence
from structeg.io.state import opening
from structeg.linear.features import Features
from structeg.linear.templates import BUILT_IN
from structeg.models import checkpoints
from structeg.models.base import Model
from structeg.models.options import ModelOptions, Task, check_model_options
from structeg.models.reading import Data, DataOptions, DataReader, LabelledData
from structeg.models.ruling import broken_in, texts_of, warn_of_broken
from structeg.models.tagger.tokens import TokenModel, marked_spans
from structeg.models.training_set import BuildInputs, MatrixSet
from structeg.text.nesting import count_overlapping
from structeg.text.tags import guess_tagging
from structeg.training.checkpointer import checkpoint_to_resume, start_from_earlier
from structeg.training.dual import dual_run
from structeg.training.folder import RunFolder
from structeg.training.gradient import GradientRun
from structeg.training.missed import build_with_missed
from structeg.training.options import (
    MOST_PASSES,
    Recipe,
    RunOptions,
    TrainerOptions,
    check_options,
    device_type,
    uses_bfloat16,
)
from structeg.training.run import CountsRun, Run

if TYPE_CHECKING:
    from structeg.models.encoder import Encoder

_HELPER = ModelOptions(C=0.1, tol=0.1, route="fused")  # A loose gap is enough for a model that serves another.
_HELPER_PASSES = 7
_SCARCE = 100_000  # tokens
_NESTED_SHARE = 0.01
GRADIENT_EPOCHS = 10


@dataclass
class Setup:
    """The steps from options to a run, which `structeg.fit` and the command line share: `prepare`, and then `start`."""

    model: ModelOptions
    data: DataOptions
    trainer: TrainerOptions
    seed: int
    optimizer: Callable[[list[Tensor]], Optimizer] | None
    lr_scheduler: Callable[[Optimizer], LRScheduler] | None
    root: PathLike | None  # the run's folder
    saves: bool = True  # whether anything is written there

    def __post_init__(self) -> None:
        trainer = self.trainer
        self.device_type = device_type(trainer.accelerator, self.model, by_gradient=self.optimizer is not None)
        self.run_options = RunOptions(
            seed=as_whole("seed", self.seed, 0),
            batch_size=self.data.batch_size,
            is_device_chosen=trainer.accelerator != "auto",
            bfloat16=uses_bfloat16(trainer.precision),
            vector_cache=Path(self.root, "vectors") if self.root is not None and self.saves else None,
            optimizer=self.optimizer,
            lr_scheduler=self.lr_scheduler,
            gradient_clip_val=trainer.gradient_clip_val,
            gradient_clip_algorithm=trainer.gradient_clip_algorithm,
            accumulate_grad_batches=trainer.accumulate_grad_batches,
        )

    @property
    def max_epochs(self) -> int:
        if self.trainer.max_epochs is not None:
            return self.trainer.max_epochs
        return MOST_PASSES if self.optimizer is None else self.model.finetune_epochs or GRADIENT_EPOCHS

    def prepare(self, config: str, ckpt_path: str | None, processes: int, has_dev: bool) -> None:
        """Check the options, and find the checkpoint to resume from and the folder to save to. No data is read yet."""
        check_options(self.model, self.run_options, processes, has_dev)
        self.resumed_from = checkpoint_to_resume(ckpt_path, self.root, config)
        self.folder = RunFolder(self.root, config, self.resumed_from) if self.root is not None and self.saves else None

    def start(self, train: Data, val: Data | None, device: torch.device, group: "dist.ProcessGroup | None") -> Run:
        """Read the data, and return the run. One that resumes has yet to load its checkpoint."""
        run_options = self.run_options.on(device, group)
        run = start_run(self.model, run_options, self.data.reader(), train, val, self.resumed_from)
        if self.resumed_from is None and self.model.init_from is not None:
            start_from_earlier(run, self.model.init_from)
        return run


def start_run(
    options: ModelOptions,
    run_options: RunOptions,
    reader: DataReader,
    train: Data,
    val: Data | None,
    checkpoint: Path | None = None,
) -> Run:
    """Read the data, and build the model and its run. For a `checkpoint`, its features are made again."""
    if checkpoint is not None:
        saved = checkpoints.read(checkpoint)["structeg"]
        with opening(checkpoint):
            recipe = msgspec.convert(saved["recipe"], Recipe)
            run_options = replace(run_options, recipe=recipe)
            if saved["settings"]["route"] == "fused" and options.route == "auto":
                options = replace(options, route="fused")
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
    check_model_options(options)  # The data may have shown another task.
    training_set = built_from(options, run_options, reader, data, val)
    longest = options.longest if options.kind.limits_length else None
    dev = [] if val is None else reader.held_out(training_set.model, val, longest)
    if options.solver == "counts":
        return CountsRun(training_set, options, run_options, dev)
    if run_options.optimizer is not None:
        return GradientRun(training_set, options, run_options, dev)
    run = dual_run(training_set, options, run_options, dev)
    run.check_size()
    return run


def build_training_set(options: ModelOptions, run_options: RunOptions, reader: DataReader, train: Data) -> MatrixSet:
    return built_from(options, run_options, reader, reader.training(options.kind, train), None)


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


def _task_for(options: ModelOptions, data: LabelledData) -> Task:
    """Choose nested if enough entities overlap and no option is the tagger's alone, and else tagger."""
    is_eligible = options.solver == "eg" and options.features in BUILT_IN and options.route != "active"
    if options.bioes or options.edge_features or not is_eligible or not any(s.untagged for s in data.sentences):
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


def built_from(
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
        logging.getLogger("structeg").info("%s", training_set.advice)
    training_set.model.layout = layout
    training_set.scorer.backend = options.backend
    if options.rules:
        training_set.model.rules = training_set.model.checked_rules(options.rules)
        _count_breaking(training_set.model, sentences)
    return training_set


def _could_use_vectors(options: ModelOptions, model: Model, sentences: Sequence[Sentence]) -> bool:
    """Tell whether a model of words has little data, and nothing pretrained."""
    has_words = isinstance(model, TokenModel) and isinstance(model.features, Features) and options.solver != "counts"
    is_scarce = sum(sentence.length for sentence in sentences) < _SCARCE
    return has_words and is_scarce and options.features == "default" and not (options.word_vectors or options.encoder)


def _count_breaking(model: Model, sentences: Sequence[Sentence]) -> None:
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
