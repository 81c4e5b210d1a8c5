"""`structeg.fit`: a run without Lightning."""

import csv
import itertools
import logging
import math
import os
import re
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import torch

from structeg.errors import InputError, Stopped, as_whole
from structeg.io import files
from structeg.io.files import PathLike
from structeg.io.state import Json
from structeg.models import checkpoints
from structeg.models.loading import restore
from structeg.models.predictor import Predictor
from structeg.models.reading import Data
from structeg.training.checkpointer import Checkpointer
from structeg.training.config import Config, factory, parse_config
from structeg.training.folder import RunFolder
from structeg.training.messages import explaining_memory, pass_line, summarise
from structeg.training.options import RunOptions, check_options, default_max_epochs, device_type, uses_bfloat16
from structeg.training.resume import checkpoint_to_resume, resume, start_from_earlier
from structeg.training.runs.base import Run
from structeg.training.start import start_run

# What the command line's options have in front of the keywords' names.
_FLAG = re.compile(r"(?<![\w/-])--(?:(?:model|data|trainer)\.|(?=optimizer|lr_scheduler|ckpt_path))")


def fit(
    train: Data,
    val: Data | None = None,
    config: PathLike | Json | None = None,
    run: PathLike | None = None,
    **options: object,
) -> Predictor:
    """Train a model, as `structeg fit` does. It prints a line for each pass.

    Ctrl-C ends the step and returns the model so far. With `run`, it saves a checkpoint too.

    Args:
        train: a path, a corpus by name, or examples in memory. For a tagger those are (tokens, tags) pairs, or rows as
            JSON Lines has them, so a `datasets.Dataset` works.
        val: dev data, in the same forms.
        config: a YAML file, the name of one that comes with the package, or the same as a dict.
        run: a folder to save to, as the command line does. Without one, nothing is written.
        options: any of `--model.*` and `--data.*`; and `seed`, `ckpt_path`, `optimizer`, `lr_scheduler`, `max_epochs`,
            `accelerator`, `precision`, `enable_progress_bar` and those for clipping and accumulation.

    >>> model = fit([(["Ada", "sings"], ["B-PER", "O"])], enable_progress_bar=False)
    >>> model.predict([["Ada", "sings"]])
    [['B-PER', 'O']]
    """
    try:
        with explaining_memory():
            return _fit(train, val, parse_config(config, options), run)
    except InputError as error:
        error.args = (_FLAG.sub("", str(error)),)
        raise


def _fit(train: Data, val: Data | None, parsed: Config, run: PathLike | None) -> Predictor:
    val = parsed.data.val if val is None else val
    parsed.data.train = _path_or_none(train)
    parsed.data.val = _path_or_none(val)
    run_options = _run_options(parsed, run)
    check_options(parsed.model, run_options, processes=1, has_dev=val is not None)
    saved_config = "" if run is None else parsed.dump(run)
    resumed_from = checkpoint_to_resume(parsed.ckpt_path, run, saved_config)
    folder = None if run is None else RunFolder(run, saved_config, resumed_from)
    with ExitStack() as stack:
        if folder is not None:
            stack.enter_context(folder.claimed())
        with torch.inference_mode(False), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(run_options.seed)  # An encoder may have weights that start at random.
            started = start_run(parsed.model, run_options, parsed.data.reader("the option "), train, val, resumed_from)
            if resumed_from is not None:
                resume(started, checkpoints.read(resumed_from), resumed_from)
            elif parsed.model.init_from is not None:
                start_from_earlier(started, parsed.model.init_from)
            return _train(started, parsed, folder)


class _Interrupted(Exception):
    pass


def _train(run: Run, config: Config, folder: RunFolder | None) -> Predictor:
    max_epochs = config.trainer.max_epochs
    if max_epochs is None:
        max_epochs = default_max_epochs(run.options, by_gradient=config.optimizer is not None)
    checkpointer = Checkpointer(run, folder)
    log = None if folder is None else _MetricsLog(folder.root / "logs")

    if run.training_set.summary and config.trainer.enable_progress_bar is not False:
        print(run.training_set.summary, flush=True)

    def after_step() -> None:
        if run.cursor == 0 and config.trainer.enable_progress_bar is not False:
            print(pass_line(run.epoch, run.metrics()), flush=True)
        if run.cursor == 0 and log is not None:
            log.append(run.metrics() | {"epoch": run.epoch - 1, "step": run.steps - 1})
        received = checkpointer.after_step()
        if received == signal.SIGTERM:
            raise Stopped("stopped, and saved a checkpoint", received)
        if received:
            raise _Interrupted

    signals = [signal.SIGINT] if folder is None else [signal.SIGINT, signal.SIGTERM]
    with checkpointer.catching(*signals):
        try:
            run.train(max_epochs if max_epochs >= 0 else sys.maxsize, after_step)
        except _Interrupted:
            saved = "" if folder is None else f", and ckpt_path='last' resumes from {folder.root}"
            logging.getLogger("structeg").warning("interrupted, so this is the model so far%s", saved)
            checkpointer.folder = None  # As on the command line, a stopped run leaves a checkpoint and no model.
            report = checkpointer.finish()
        else:
            if not (run.history or run.done):
                raise InputError("max_epochs ended the run before its first pass, so there is no model")
            report = checkpointer.finish()
            summarise(run, report, "out of passes after {passes}", "give a higher max_epochs")
    assert checkpointer.final_state is not None
    model = restore(checkpointer.final_state, "the trained model")  # It predicts as the saved one, and holds no duals.
    if model.encoder is not None:
        model.encoder.to(run.run_options.encoder_device)
    return Predictor(model, math.nan if report is None else report.seconds)


def _run_options(config: Config, folder: PathLike | None) -> RunOptions:
    trainer = config.trainer
    device = torch.device(device_type(trainer.accelerator, config.model, by_gradient=config.optimizer is not None))
    return RunOptions(
        seed=as_whole("seed", config.seed_everything, 0),
        batch_size=config.data.batch_size,
        fused_beside_gpu=trainer.accelerator == "auto",
        bfloat16=uses_bfloat16(trainer.precision),
        vector_cache=None if folder is None else Path(folder, "vectors"),
        optimizer=factory(config.optimizer, "torch.optim"),
        lr_scheduler=factory(config.lr_scheduler, "torch.optim.lr_scheduler"),
        gradient_clip_val=trainer.gradient_clip_val,
        gradient_clip_algorithm=trainer.gradient_clip_algorithm,
        accumulate_grad_batches=trainer.accumulate_grad_batches,
    ).on(device)


def _path_or_none(data: Data | None) -> str | None:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else None


class _MetricsLog:
    """`version_N/metrics.csv`, as Lightning's CSV logger writes it."""

    def __init__(self, root: Path) -> None:
        folders = (root / f"version_{number}" for number in itertools.count())
        self.path = next(folder for folder in folders if not folder.exists()) / "metrics.csv"

    def append(self, row: dict[str, float]) -> None:
        with files.writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", newline="") as file:
                writer = csv.DictWriter(file, sorted(row))
                if not file.tell():
                    writer.writeheader()
                writer.writerow(row)
