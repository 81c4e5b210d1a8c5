"""`structeg.fit` takes its options from a config and from keywords, and drives a run without Lightning."""

import csv
import functools
import itertools
import logging
import math
import os
import re
import signal
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, fields
from pathlib import Path
from pkgutil import resolve_name

import msgspec
import torch
import yaml

from structeg.errors import InputError, Stopped
from structeg.io import files
from structeg.io.files import PathLike
from structeg.io.state import Json
from structeg.models import checkpoints
from structeg.models.options import ModelOptions, check_choice
from structeg.models.predictor import Predictor
from structeg.models.reading import Data, DataOptions
from structeg.models.registry import restore
from structeg.training.checkpointer import Checkpointer, resume
from structeg.training.messages import explaining_memory, pass_line, summarise
from structeg.training.options import TrainerOptions
from structeg.training.run import Run
from structeg.training.start import Setup
from structeg.version import __version__

_PLAIN = str | int | float | os.PathLike | list | tuple | dict | None
_PACKAGE = Path(__file__).parents[1]
# Lightning's options that change what a run does, with the values at which they do nothing.
_NEED_LIGHTNING: dict[str, list[object]] = {
    "callbacks": [None, []], "plugins": [None, []], "logger": [None, True, False], "devices": ["auto", 1, "1"],
    "max_steps": [-1], "max_time": [None], "min_epochs": [None], "limit_train_batches": [None], "fast_dev_run": [False],
}  # fmt: skip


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
            JSON Lines has them, so a `datasets.Dataset` works. A list that holds a path is one of several sources.
        val: dev data, in the same forms.
        config: a YAML file, the name of one that comes with the package, or the same as a dict.
        run: a folder to save to, as the command line does. Without one, nothing is written.
        options: any of `--model.*` and `--data.*`; and `seed`, `ckpt_path`, `optimizer`, `lr_scheduler`, `max_epochs`,
            `accelerator`, `precision`, `enable_progress_bar` and those for clipping and accumulation.

    >>> model = fit([(["Ada", "sings"], ["B-PER", "O"])], enable_progress_bar=False)
    >>> model.predict([["Ada", "sings"]])
    [['B-PER', 'O']]
    """
    with explaining_memory():
        return _fit(train, val, parse_config(config, options), run)


def _fit(train: Data, val: Data | None, config: "Config", root: PathLike | None) -> Predictor:
    """Set the run up, resume it if it is to, and train it."""
    val = config.data.val if val is None else val
    config.data.train = _path_or_none(train)
    config.data.val = _path_or_none(val)
    optimizer = _factory(config.optimizer, "torch.optim")
    lr_scheduler = _factory(config.lr_scheduler, "torch.optim.lr_scheduler")
    setup = Setup(config.model, config.data, config.trainer, config.seed_everything, optimizer, lr_scheduler, root)
    setup.prepare("" if root is None else config.dump(root), config.ckpt_path, processes=1, has_dev=val is not None)
    claimed = nullcontext() if setup.folder is None else setup.folder.claimed()
    with claimed, torch.inference_mode(False), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(setup.seed)  # An encoder may have weights that start at random.
        run = setup.start(train, val, torch.device(setup.device_type), None)
        if setup.resumed_from is not None:
            resume(run, checkpoints.read(setup.resumed_from), setup.resumed_from)
        return _train(run, setup)


class _Interrupted(Exception):
    pass


def _train(run: Run, setup: Setup) -> Predictor:
    """Take the run's passes with their printing, logging and saving, and return its model."""
    folder = setup.folder
    max_epochs = setup.max_epochs
    shows_progress = setup.trainer.enable_progress_bar is not False
    checkpointer = Checkpointer(run, folder)
    log = None if folder is None else _MetricsLog(folder.root / "logs")

    if run.training_set.summary and shows_progress:
        print(run.training_set.summary, flush=True)
    if run.training_set.advice and shows_progress:
        print(run.training_set.advice, file=sys.stderr)

    def after_step() -> None:
        if run.cursor == 0 and shows_progress:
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


def _path_or_none(data: Data | None) -> str | None:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else None


class _MetricsLog:
    """Writes `version_N/metrics.csv`, as Lightning's CSV logger does."""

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


class ClassSpec(msgspec.Struct, forbid_unknown_fields=True):
    class_path: str
    init_args: Json = {}


@dataclass
class Config:
    seed_everything: int
    trainer: TrainerOptions
    model: ModelOptions
    data: DataOptions
    optimizer: ClassSpec | None
    lr_scheduler: ClassSpec | None
    ckpt_path: str | None

    def dump(self, folder: PathLike) -> str:
        """Return the config as YAML that the command line's `--config` takes."""
        saved = {name: value for name, value in msgspec.to_builtins(self).items() if value is not None}
        saved.pop("ckpt_path", None)
        saved["trainer"]["default_root_dir"] = os.fspath(folder)
        return f"# structeg=={__version__}\n{yaml.safe_dump(saved, sort_keys=False)}"


def config_path(name: str) -> str:
    """Find a config that comes with the package, such as `parser`, unless a file has that name."""
    if os.path.isfile(name) or Path(name).parent not in (Path(), Path("configs")):
        return name
    found = (folder / "configs" / f"{Path(name).stem}.yaml" for folder in (_PACKAGE, _PACKAGE.parent))
    return next((str(path) for path in found if os.path.isfile(path)), name)


def parse_config(config: PathLike | Json | None, options: Mapping[str, object]) -> Config:
    """Read a config, override it with the keyword options, and check the types of all."""
    defaults = {"seed_everything": 0, "optimizer": None, "lr_scheduler": None, "ckpt_path": None}
    sections = {"trainer": TrainerOptions, "model": ModelOptions, "data": DataOptions}
    given: Json = defaults | _loaded(config)
    if unknown := given.keys() - defaults.keys() - sections.keys():
        raise InputError(f"a config has no section {', '.join(sorted(map(str, unknown)))}")
    homes = {field.name: name for name, section in sections.items() for field in fields(section)}
    for name in sections:
        given[name] = _section(name, given.get(name) or {}, homes)
    for key, value in options.items():
        section, _, name = key.rpartition(".")
        if section not in ("", homes.get(name)):
            raise InputError(f"there is no option {key!r}")
        if name in homes and not isinstance(value, _PLAIN) and not hasattr(value, "tolist"):
            raise InputError(f"{name} must be a number, a string, a path, a list or a dict, got {value!r:.60}")
        if name in homes:
            given[homes[name]][name] = value
        elif name in defaults or name == "seed":
            given["seed_everything" if name == "seed" else name] = value
        else:
            raise InputError(f"there is no option {key!r}; `structeg fit --help` lists those of --model and --data")
    for name, value in given["model"].items():
        check_choice(name, value)
    for name in ("optimizer", "lr_scheduler"):
        if isinstance(given[name], type):
            given[name] = f"{given[name].__module__}.{given[name].__qualname__}"
        if isinstance(given[name], str):
            given[name] = {"class_path": given[name]}
    try:
        return msgspec.convert(msgspec.to_builtins(given, enc_hook=_as_builtin), Config, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        raise InputError(f"{place.rstrip('`')}: {problem[0].lower()}{problem[1:]}".replace("`", "")) from None


def _factory(spec: ClassSpec | None, module: str) -> functools.partial | None:
    """Return the named class with its arguments bound. A name without a dot is looked for in `module`."""
    if spec is None:
        return None
    try:
        found = resolve_name(spec.class_path if "." in spec.class_path else f"{module}.{spec.class_path}")
    except (ImportError, AttributeError, ValueError):
        raise InputError(f"there is no class {spec.class_path!r}") from None
    return functools.partial(found, **spec.init_args)


class _Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number, as the command line does."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), list("-+.0123456789"))


def _loaded(config: PathLike | Json | None) -> Json:
    """Return a config's sections, from a dict, a YAML file or the name of one in the package."""
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    if not isinstance(config, str | os.PathLike):
        raise InputError(f"config must be a name, a path or a dict, got {config!r:.60}")
    try:
        loaded = yaml.load(Path(config_path(os.fspath(config))).read_bytes(), _Loader)
    except OSError as error:
        raise InputError(f"{config}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{config} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(loaded, dict | None):
        raise InputError(f"{config} must hold sections such as model and data")
    return loaded or {}


def _section(name: str, values: object, homes: Mapping[str, str]) -> Json:
    if not isinstance(values, Mapping) or "class_path" in values:
        raise InputError(f"the config's {name} must hold options of the built-in models")
    unknown = [str(key) for key in values if homes.get(key) != name]
    if name != "trainer" and unknown:
        raise InputError(f"there is no option {name}.{unknown[0]}")
    if ignored := [key for key in unknown if key in _NEED_LIGHTNING and values[key] not in _NEED_LIGHTNING[key]]:
        logging.getLogger("structeg").warning("trainer.%s needs the command line, and is ignored here", ignored[0])
    return {key: value for key, value in values.items() if key not in unknown}


def _as_builtin(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InputError(f"an option must be a number, a string or a list, got {value!r:.60}")
