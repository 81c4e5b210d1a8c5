"""Saves a run now and then, on a signal and at its end, and lets it go on from a checkpoint.

A job that SLURM requeues goes on from its own checkpoint, under the same command.
"""

import json
import logging
import os
import signal
import subprocess
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from structeg.errors import InputError, option
from structeg.io import crfsuite, migrations
from structeg.io.files import PathLike
from structeg.io.state import Damaged, Json, ModelState, opening
from structeg.models import checkpoints
from structeg.optim.problem.weights import without_copies
from structeg.report import Report
from structeg.training.calibration import calibrate
from structeg.training.dual import DualRun
from structeg.training.folder import RunFolder
from structeg.training.gradient import GradientRun
from structeg.training.run import Run

_LOG = logging.getLogger("structeg")
# These may change on a resume.
_FREE = ("tol", "dual_storage", "checkpoint_seconds", "init_from", "vector_cache", "backend", "rules")
_AMONG_FEATURES = ("lexicons", "patterns", "word_vectors")  # What they hold is compared with the saved model's.
_SETTING_NAMES = {"features": "templates", "resources": "lexicons, patterns, vectors, numeric columns or documents"}


class Checkpointer:
    """Saves one process's share of a run. The first process writes all but the others' duals.

    Without a folder it only notices signals. `write` saves a checkpoint to a path, for a caller that has more to put
    into it than `checkpoint` does.
    """

    def __init__(self, run: Run, folder: RunFolder | None, write: Callable[[Path], None] | None = None) -> None:
        self.run = run
        self.folder = folder
        self.final_state: ModelState | None = None  # the finished model's
        self.signal = 0
        self._is_requeued = False
        self._write = write or (lambda path: checkpoints.write(path, self.checkpoint(), run.ranks))
        self._saved_at = time.monotonic()

    @contextmanager
    def catching(self, *numbers: signal.Signals) -> Iterator[None]:
        """Let these signals only set a flag, since in the middle of a step the duals disagree with the weights."""
        if threading.current_thread() is not threading.main_thread():
            numbers = ()
        before = {
            number: signal.signal(number, lambda number, _: setattr(self, "signal", number)) for number in numbers
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def after_step(self) -> int:
        """Save if it is time. Returns SIGINT or SIGTERM if any process has had one. Other signals ask for a requeue."""
        due = time.monotonic() - self._saved_at >= self.run.options.checkpoint_seconds
        received = self.signal
        flags = received == signal.SIGINT, received == signal.SIGTERM, received != 0, due
        interrupted, terminated, signalled, overdue = self.run.ranks.totals(*flags)
        requeues = signalled > interrupted + terminated
        self._is_requeued |= requeues
        if requeues and self.signal == received:
            self.signal = 0
        if signalled or overdue:
            self.save_checkpoint()
        if requeues and self.run.ranks.rank == 0:
            _requeue()
        return signal.SIGINT if interrupted else signal.SIGTERM if terminated else 0

    def checkpoint(self) -> Json:
        job = None if self.folder is None else _slurm_job(self.folder.config, self._is_requeued)
        return checkpoint_of(self.run, self.final_state, job)

    def save_checkpoint(self) -> None:
        if self.folder is not None:
            with self.folder.saving_checkpoint() if self.run.ranks.rank == 0 else nullcontext(), without_copies():
                self._write(checkpoints.last_in(self.folder.root))
        self._saved_at = time.monotonic()

    def finish(self) -> Report | None:
        """Save the model, calibrate it and save it again, so that nothing after training can cost the result."""
        run = self.run
        report = run.finish()
        self.final_state = run.model.state()
        self._save_model(self.final_state, report)
        try:
            if calibrate(run):
                self.final_state.settings.update(run.model.calibration_settings())
                self._save_model(self.final_state, report)
        finally:
            self.save_checkpoint()
        return report

    def _save_model(self, state: ModelState, report: Report | None) -> None:
        if self.folder is not None and self.run.ranks.rank == 0:
            self.folder.save_model(state, {"metric": self.run.model.metric, "passes": self.run.history}, report)


def checkpoint_of(run: Run, model_state: ModelState | None, job: Json | None) -> Json:
    """Return the run's checkpoint, with this process's duals. A `model_state` at hand spares making one."""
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
    """Return the file that `ckpt_path` names. For `last` it is None if there is none yet."""
    if ckpt_path in ("best", "hpc", "registry"):
        raise InputError(f"{option('ckpt_path')} takes last or a file; the run's model is already the one to use")
    if ckpt_path != "last":
        return None if ckpt_path is None else Path(ckpt_path)
    if folder is None:
        raise InputError("ckpt_path last needs the run's folder")
    if not (path := checkpoints.last_in(folder)).exists():
        _LOG.info("there is no %s yet, so the run starts afresh", path)
        return None
    return path


def checkpoint_to_resume(ckpt_path: PathLike | None, folder: PathLike | None, config: str) -> Path | None:
    """Return the file that `ckpt_path` names, or the job's own checkpoint if SLURM has started it again."""
    if folder is not None and _slurm_job(config) is not None and (path := checkpoints.last_in(folder)).is_file():
        with suppress(InputError):  # Then it is not this job's.
            if _is_restart(checkpoints.read(path)["structeg"].get("job"), config):
                _LOG.info("the job was requeued, and goes on from %s", path)
                return path
    return find_checkpoint(ckpt_path, folder)


def resume(run: Run, checkpoint: Json, path: PathLike) -> None:
    """Load a checkpoint into a fresh run, or refuse it if the options or the data have changed."""
    saved_model = checkpoints.model_state(checkpoint, path)
    with opening(path):
        saved = checkpoint["structeg"]
        if "optimizer_states" not in checkpoint:
            raise InputError(f"{path} holds only a model, so training cannot resume from it")
        if change := _what_changed(run, saved, saved_model):
            earlier = Path(path).parent.parent
            raise InputError(
                f"{path} {change}; to start from what still holds, retrain with {option('model.init_from')} {earlier}"
            )
        try:
            if run.model.encoder is not None:
                run.model.encoder.load_arrays(saved_model.nested("encoder").arrays)
            run.load(saved["progress"], checkpoint["optimizer_states"])
        except RuntimeError as error:  # torch's word for a tensor of the wrong shape
            raise Damaged(str(error)) from None
        run.plan()


def start_from_earlier(run: Run, earlier: str) -> None:
    """Let the examples that an earlier run had too start from their duals there."""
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
        if (route == "active") != (run.saved_route == "active"):
            _LOG.warning(
                f"{earlier} took the {route} route, so its duals apply only with {option('model.route')} {route}"
            )
        elif same_states and checkpoints.model_state(checkpoint, path).settings["labels"] == run.model.labels:
            count = run.adopt(checkpoint["optimizer_states"][0], saved["hashes"].numpy(), saved["progress"])
        else:
            _LOG.warning("the labels have changed since %s, so its duals do not apply", earlier)
    _LOG.info(f"{count:,} of the {len(run.training_set):,} examples start from their duals in {earlier}")


def _fixed_settings(run: Run) -> Json:
    """Return what a resumed run must share with its checkpoint. A batch may shrink, where memory ran out."""
    by_gradient = isinstance(run, GradientRun)
    options = {name: value for name, value in asdict(run.options).items() if name not in _FREE + _AMONG_FEATURES}
    return options | {
        "task": run.options.kind.name,
        "max_length": run.options.longest,
        "C": run.options.C_values,
        "route": run.saved_route,
        "optimizer": type(run.optimizers[0]).__name__ if by_gradient else None,
        "lr_scheduler": type(run.scheduler).__name__ if isinstance(run, GradientRun) and run.scheduler else None,
    }


def _what_changed(run: Run, saved: Json, saved_model: ModelState) -> str | None:
    """Word why the run cannot resume, to follow the checkpoint's path. Return None if it can."""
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


def _slurm_job(config: str, is_requeued: bool = False) -> Json | None:
    """Describe the SLURM job for a checkpoint. One job may run several fits, which the config tells apart."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    return {"id": _job_id(), "config": zlib.crc32(config.encode()), "restarts": restarts, "requeued": is_requeued}


def _is_restart(saved: Json | None, config: str) -> bool:
    """Tell whether this is the fit that noted `saved`, started again by SLURM."""
    now = _slurm_job(config)
    if saved is None or now is None or any(saved[name] != now[name] for name in ("id", "config")):
        return False
    return saved["requeued"] or saved["restarts"] < now["restarts"]


def _requeue() -> None:
    """Ask SLURM to requeue the job. Training goes on until SLURM ends it."""
    try:
        subprocess.run(["scontrol", "requeue", _job_id()], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        logging.getLogger("structeg").warning("the job could not be requeued: %s", error)


def _job_id() -> str:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    return os.environ["SLURM_JOB_ID"]
