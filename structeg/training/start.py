"""Turns options and data into a run that is ready for its first step."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from structeg.errors import as_whole
from structeg.io.files import PathLike
from structeg.io.formats import FORMATS
from structeg.io.state import opening
from structeg.linear.templates import BUILT_IN
from structeg.models import checkpoints
from structeg.models.options import ModelOptions, Task, check_model_options
from structeg.models.reading import Data, DataOptions, DataReader, LabelledData
from structeg.models.tagger.tokens import marked_spans
from structeg.text.nesting import count_overlapping
from structeg.text.tags import guess_tagging
from structeg.training.build import training_set_from
from structeg.training.checkpointer import checkpoint_to_resume, start_from_earlier
from structeg.training.dual import dual_run
from structeg.training.folder import RunFolder
from structeg.training.gradient import GradientRun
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
    training_set = training_set_from(options, run_options, reader, data, val)
    if training_set.advice:
        logging.getLogger("structeg").info("%s", training_set.advice)
    longest = options.longest if options.kind.limits_length else None
    dev = [] if val is None else reader.held_out(training_set.model, val, longest)
    if options.solver == "counts":
        return CountsRun(training_set, options, run_options, dev)
    if run_options.optimizer is not None:
        return GradientRun(training_set, options, run_options, dev)
    run = dual_run(training_set, options, run_options, dev)
    run.check_size()
    return run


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
