"""What a checkpoint holds of a run, and how a run goes on from one."""

import json
import logging
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from structeg.errors import InputError
from structeg.io import crfsuite, migrations
from structeg.io.files import PathLike
from structeg.io.state import Damaged, Json, ModelState, opening
from structeg.models import checkpoints
from structeg.training import slurm
from structeg.training.runs.base import Run
from structeg.training.runs.dual import DualRun
from structeg.training.runs.gradient import GradientRun

_LOG = logging.getLogger("structeg")
# These may change on a resume.
_FREE = ("tol", "dual_storage", "checkpoint_seconds", "init_from", "vector_cache", "backend")
_SETTING_NAMES = {"features": "templates", "resources": "lexicons, vectors, numeric columns or documents"}


def checkpoint_of(run: Run, model_state: ModelState | None, job: Json | None) -> Json:
    """With this process's duals. `model_state` spares the work where it is at hand."""
    if model_state is None:
        run.describe(run.best_so_far(), run.C)
        run.training_set.update_model()
        model_state = run.model.state()
    return {
        "epoch": run.epoch,
        "global_step": run.steps,
        "optimizer_states": run.optimizer_states(),
        "structeg": {
            "format_version": migrations.CHECKPOINT_VERSION,
            "settings": _fixed_settings(run),
            "job": job,
            "recipe": asdict(run.run_options.recipe),
            "hashes": torch.from_numpy(run.training_set.hashes),
            "model": checkpoints.packed_model(model_state),
            "progress": run.state(),
        },
    }


def find_checkpoint(ckpt_path: PathLike | None, folder: PathLike | None) -> Path | None:
    """What `ckpt_path` means for a run that is to be trained. `last` is None if there is none yet."""
    if ckpt_path in ("best", "hpc", "registry"):
        raise InputError("--ckpt_path takes last or a file; the run's model is already the one to use")
    if ckpt_path != "last":
        return None if ckpt_path is None else Path(ckpt_path)
    if folder is None:
        raise InputError("ckpt_path last needs the run's folder")
    if not (path := checkpoints.last_in(folder)).exists():
        _LOG.info("there is no %s yet, so the run starts afresh", path)
        return None
    return path


def checkpoint_to_resume(ckpt_path: PathLike | None, folder: PathLike | None, config: str) -> Path | None:
    """As `find_checkpoint`, but a job that SLURM has started again goes on from where it had come to."""
    if folder is not None and slurm.job(config) is not None and (path := checkpoints.last_in(folder)).is_file():
        with suppress(InputError):  # Then it is not this job's.
            if slurm.is_restart(checkpoints.read(path)["structeg"].get("job"), config):
                _LOG.info("the job was requeued, and goes on from %s", path)
                return path
    return find_checkpoint(ckpt_path, folder)


def resume(run: Run, checkpoint: Json, path: PathLike) -> None:
    saved_model = checkpoints.model_state(checkpoint, path)
    with opening(path):
        saved = checkpoint["structeg"]
        if "optimizer_states" not in checkpoint:
            raise InputError(f"{path} holds only a model, so training cannot resume from it")
        if change := _what_changed(run, saved, saved_model):
            earlier = Path(path).parent.parent
            raise InputError(
                f"{path} {change}; to start from what still holds, retrain with --model.init_from {earlier}"
            )
        try:
            if run.model.encoder is not None:
                run.model.encoder.load_arrays(saved_model.nested("encoder").arrays)
            run.load(saved["progress"], checkpoint["optimizer_states"])
        except RuntimeError as error:  # torch's word for a tensor of the wrong shape
            raise Damaged(str(error)) from None
        run.plan()


def start_from_earlier(run: Run, earlier: str) -> None:
    """`init_from`: the examples that an earlier run had too start from their duals there."""
    assert isinstance(run, DualRun)
    path = checkpoints.last_in(earlier) if os.path.isdir(earlier) else Path(earlier)
    if not path.exists() and Path(earlier, "model.json").exists():
        raise InputError(f"init_from needs the duals in a run's folder, not a model; try {Path(earlier).parent}")
    if path.is_file() and crfsuite.is_model(path):
        raise InputError(f"init_from needs the duals in a run's folder, and {earlier} is a model of CRFsuite's")
    checkpoint = checkpoints.read(path)
    count = 0
    with opening(path):
        saved = checkpoint["structeg"]
        if [saved["settings"][name] for name in ("task", "solver", "optimizer")] != [run.model.kind, "eg", None]:
            raise InputError(f"init_from needs a run in which EG trained a {run.model.kind}, and {earlier} is none")
        same_states = saved["settings"]["bioes"] == run.options.bioes
        route = saved["settings"]["route"]
        if (route == "active") != (run.route_name == "active"):
            _LOG.warning("%s took the %s route, so its duals apply only with --model.route %s", earlier, route, route)
        elif same_states and checkpoints.model_state(checkpoint, path).settings["labels"] == run.model.labels:
            count = run.adopt(checkpoint["optimizer_states"][0], saved["hashes"].numpy(), saved["progress"])
        else:
            _LOG.warning("the labels have changed since %s, so its duals do not apply", earlier)
    _LOG.info(f"{count:,} of the {len(run.training_set):,} examples start from their duals in {earlier}")


def _fixed_settings(run: Run) -> Json:
    """What a resumed run must share with its checkpoint. A batch may shrink, as it must where memory ran out."""
    by_gradient = isinstance(run, GradientRun)
    options = {name: value for name, value in asdict(run.options).items() if name not in _FREE}
    return options | {
        "task": run.options.kind.name,
        "C": run.options.C_values,
        "route": run.route_name,
        "optimizer": type(run.optimizers[0]).__name__ if by_gradient else None,
        "lr_scheduler": type(run.scheduler).__name__ if isinstance(run, GradientRun) and run.scheduler else None,
    }


def _what_changed(run: Run, saved: Json, saved_model: ModelState) -> str | None:
    """The rest of a sentence that begins with the checkpoint's path; None if the run can resume."""
    then = asdict(type(run.options)()) | saved["settings"]  # An option that is newer than it had its default.
    for name, value in _fixed_settings(run).items():
        if then[name] != value:
            return f"was saved with {name} {then[name]}, and cannot resume with {value}"
    if not np.array_equal(saved["hashes"].numpy(), run.training_set.hashes):
        return "cannot resume, since the training data has changed"
    for name, value in json.loads(json.dumps(run.model.feature_settings())).items():
        if saved_model.settings[name] != value:
            return f"cannot resume, since the {_SETTING_NAMES.get(name, name)} have changed"
    turns = saved["progress"]["turns"]
    tuned = (
        turns["gradient_epochs"]
        or turns["by_gradient"]
        or (isinstance(run, GradientRun) and run.options.finetune_epochs)
    )
    encoder = run.model.encoder
    if encoder is not None and not encoder.equals(saved_model.nested("encoder"), weights_too=not tuned):
        return "cannot resume, since the encoder has changed"
    return None
