"""`structeg.fit`'s options, from a config as the command line takes it and from keyword arguments."""

import functools
import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import msgspec
import yaml

from structeg import __version__
from structeg.errors import InputError
from structeg.io.files import PathLike
from structeg.io.state import Json
from structeg.models.options import ModelOptions
from structeg.training.options import DataOptions

_PLAIN = str | int | float | os.PathLike | list | tuple | None
_PACKAGE = Path(__file__).parents[1]
# Lightning's options that change what a run does, with the values at which they do nothing.
_NEED_LIGHTNING: dict[str, list[object]] = {
    "callbacks": [None, []], "plugins": [None, []], "logger": [None, True, False], "devices": ["auto", 1, "1"],
    "max_steps": [-1], "max_time": [None], "min_epochs": [None], "limit_train_batches": [None], "fast_dev_run": [False],
}  # fmt: skip


@dataclass
class TrainerOptions:
    """The `--trainer.*` options that need no Lightning."""

    max_epochs: int | None = None
    accelerator: str = "auto"
    precision: int | str | None = None
    enable_progress_bar: bool | None = None
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str | None = None
    accumulate_grad_batches: int = 1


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
        """For the command line's `--config`."""
        saved = {name: value for name, value in msgspec.to_builtins(self).items() if value is not None}
        saved.pop("ckpt_path", None)
        saved["trainer"]["default_root_dir"] = os.fspath(folder)
        return f"# structeg=={__version__}\n{yaml.safe_dump(saved, sort_keys=False)}"


def config_path(name: str) -> str:
    """A config that comes with the package, such as `parser` or `configs/parser.yaml`, unless a file is so named."""
    if os.path.isfile(name) or Path(name).parent not in (Path(), Path("configs")):
        return name
    found = (folder / "configs" / f"{Path(name).stem}.yaml" for folder in (_PACKAGE, _PACKAGE.parent))
    return next((str(path) for path in found if os.path.isfile(path)), name)


def parse_config(config: PathLike | Json | None, options: Mapping[str, object]) -> Config:
    """The options override the config."""
    defaults = {"seed_everything": 0, "optimizer": None, "lr_scheduler": None, "ckpt_path": None}
    sections = {"trainer": TrainerOptions, "model": ModelOptions, "data": DataOptions}
    given: Json = defaults | _loaded(config)
    if unknown := given.keys() - defaults.keys() - sections.keys():
        raise InputError(f"a config has no section {', '.join(sorted(map(str, unknown)))}")
    homes = {field.name: name for name, section in sections.items() for field in fields(section)}
    for name in sections:
        given[name] = _section(name, given.get(name) or {}, homes)
    for key, value in options.items():
        name = key.rpartition(".")[2]
        if name in homes and not isinstance(value, _PLAIN) and not hasattr(value, "tolist"):
            raise InputError(f"{name} must be a number, a string, a path or a list, got {value!r:.60}")
        if name in homes:
            given[homes[name]][name] = value
        elif name in defaults or name == "seed":
            given["seed_everything" if name == "seed" else name] = value
        else:
            raise InputError(f"there is no option {key!r}; `structeg fit --help` lists those of --model and --data")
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


def factory(spec: ClassSpec | None, module: str) -> Callable[..., Any] | None:
    """The class with its arguments. A name without a dot is looked for in `module`."""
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
