"""What the LightningCLI of the built-in models shares with that of a user's own module.

`pytorch_lightning` and `lightning.pytorch` have classes that do not mix, so the user's own classes choose the package.
The classes here are mixins, which `with_base` gives a base from it. Lightning's own classes, such as a stock callback,
are taken from that package too, whichever name the user gave.
"""

import functools
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import yaml
from jsonargparse import Namespace

from structeg.errors import InputError
from structeg.io import files
from structeg.training.fit import config_path
from structeg.training.messages import formatted, pass_line

if TYPE_CHECKING:
    from pytorch_lightning import Callback, LightningModule, Trainer
    from pytorch_lightning.callbacks import ProgressBar, TQDMProgressBar
    from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
else:
    LightningCLI = ProgressBar = TQDMProgressBar = object

_STOCK = re.compile(r"(?<![\w./])(?:pytorch_lightning|lightning\.pytorch)\.(?=[A-Za-z_][\w.]*(?![\w./]))")
_CLASS_OPTION = re.compile(r"(model|data|trainer\.(callbacks|logger|plugins|profiler))\+?(\.class_path|\.help)?")
_CLASS_PATH = re.compile(r"[A-Za-z_]\w*(\.\w+)*")


def cli_module(package: ModuleType) -> ModuleType:
    return import_module(f"{package.__name__}.cli")


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


class BaseCLI(LightningCLI):
    """This is Lightning's own command line, with errors of one line and output that suits a log."""

    def __init__(self, package: ModuleType, *classes: Any, **options: Any) -> None:
        self.package = package
        options |= {"seed_everything_default": 0, "parser_kwargs": {"prog": "structeg", "exit_on_error": False}}
        super().__init__(*classes, **options)

    @property
    def given(self) -> Namespace:
        """The subcommand's options, with their classes instantiated."""
        return self.config_init[str(self.subcommand)]

    def parse_arguments(self, parser: "LightningArgumentParser", args: Any) -> None:
        super().parse_arguments(parser, args)
        seed = self.config[self.config.subcommand].seed_everything
        if not 0 <= seed < 2**32:
            raise InputError(f"--seed_everything must be from 0 to {2**32 - 1}, got {seed}")

    def instantiate_trainer(self, **settings: object) -> "Trainer":
        given = self.given.trainer
        files.check_local(given.default_root_dir or "")
        shown = given.enable_progress_bar is not False and not given.barebones and self.subcommand == "fit"
        callbacks = as_list(given.callbacks)
        defaults = {
            "callbacks": with_progress(self.package, callbacks) if shown else callbacks,
            "enable_progress_bar": shown,
            "log_every_n_steps": 1
            if given.log_every_n_steps is None and not given.barebones
            else given.log_every_n_steps,
        }
        if given.logger in (None, True) and not given.barebones:
            fitting = self.subcommand == "fit"
            defaults["logger"] = fitting and self.package.loggers.CSVLogger(given.default_root_dir or ".", "logs")
        try:
            return super().instantiate_trainer(**defaults | settings)
        except (ValueError, RuntimeError) as error:
            raise InputError(str(error)) from None

    def _shared_options(self) -> Namespace:
        """Copy the options of `fit` without those that are its alone, so that other subcommands take them too."""
        config = self.config["fit"].clone()
        for name in self._subcommand_method_arguments["fit"]:
            config.pop(name, None)
        return config

    def _parse_ckpt_path(self) -> None:
        """Do nothing. Lightning would replace the command's options by the checkpoint's, and fail on a damaged file."""


class _Bar(TQDMProgressBar):
    def get_metrics(self, trainer: "Trainer", pl_module: "LightningModule") -> dict[str, str]:  # type: ignore[override]
        return formatted(trainer.progress_bar_metrics)


class _Lines(ProgressBar):
    enabled = True

    def disable(self) -> None:
        self.enabled = False

    def enable(self) -> None:
        self.enabled = True

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        metrics = trainer.progress_bar_metrics
        if self.enabled:
            print(pass_line(trainer.current_epoch + 1, metrics), flush=True)


def with_progress(package: ModuleType, callbacks: list["Callback"]) -> list["Callback"]:
    """Add our progress bar to the callbacks, unless the user has chosen one."""
    if any(isinstance(callback, package.callbacks.ProgressBar) for callback in callbacks):
        return callbacks
    if sys.stdout.isatty():
        return [*callbacks, with_base(_Bar, package.callbacks.TQDMProgressBar)()]
    return [*callbacks, with_base(_Lines, package.callbacks.ProgressBar)()]


Mixin = TypeVar("Mixin")


class Command(NamedTuple):
    arguments: list[str]
    package: ModuleType
    has_own_module: bool  # whether `--model` names a class, in place of the built-in models' options
    sizes: tuple[str, ...]  # those that a scorer may take, if `--data` names one of our data modules
    parts: set[str]  # which of `scorer` and `backbone` the options give


def prepare(arguments: list[str]) -> Command:
    """Resolve the configs that come with structeg, and take all of Lightning's classes from one package."""
    options = list(_options(arguments))
    class_paths = [found for option in options for found in _class_paths(option.name, option.parsed())]
    of_user = [path for _, path in class_paths if "." in path and not _STOCK.match(path)]
    if of_user and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    name = "lightning.pytorch" if any(map(_needs_other_package, of_user)) else "pytorch_lightning"
    prepared = list(arguments)
    for option in options:
        renamed = _STOCK.sub(f"{name}.", option.text())
        prepared[option.place] = option.prefix + (option.value if renamed == option.text() else renamed)
    data_classes = [resolve_name(path) for key, path in class_paths if key == "data" and _is_text_data(path)]
    flags = {part for argument in arguments if argument.startswith("--model.") for part in re.split("[.=]", argument)}
    keys = {key for option in options for key in _given_keys(option.parsed())}
    return Command(
        prepared,
        import_module(name),
        has_own_module=any(key == "model" for key, _ in class_paths),
        sizes=data_classes[-1].sizes if data_classes else (),
        parts={"scorer", "backbone"} & (flags | keys),
    )


@functools.cache
def with_base(mixin: type[Mixin], base: type) -> type[Mixin]:
    return type(mixin.__name__, (mixin, base), {"__doc__": mixin.__doc__, "__module__": mixin.__module__})


class _Option(NamedTuple):
    """One that may name classes."""

    name: str
    value: str
    place: int  # among the arguments
    prefix: str  # what precedes the value there

    def text(self) -> str:
        with suppress(OSError, ValueError):
            return Path(self.value).read_text(encoding="utf-8") if os.path.isfile(self.value) else self.value
        return self.value

    def parsed(self) -> object:
        with suppress(yaml.YAMLError, ValueError):  # The command's own parser says what is wrong.
            return yaml.safe_load(self.text())
        return None


def _options(arguments: list[str]) -> Iterator[_Option]:
    for place, argument in enumerate(arguments):
        flag, equals, value = argument.partition("=")
        name = "config" if flag == "-c" else flag.removeprefix("--")
        if not flag.startswith("-") or not (name in ("config", "trainer") or _CLASS_OPTION.fullmatch(name)):
            continue
        if not equals and place + 1 < len(arguments):
            yield _Option(name, _located(name, arguments[place + 1]), place + 1, "")
        elif equals:
            yield _Option(name, _located(name, value), place, f"{flag}=")


def _located(name: str, value: str) -> str:
    return config_path(value) if name == "config" else value


def _class_paths(key: str, value: object) -> Iterator[tuple[str, str]]:
    """Yield each class that an option's value names, with the option that names it."""
    if isinstance(value, list):
        for item in value:
            yield from _class_paths(key, item)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _class_paths(str(name) if key == "config" else f"{key}.{name}", item)
    elif isinstance(value, str) and (option := _CLASS_OPTION.fullmatch(key)) and _CLASS_PATH.fullmatch(value):
        yield option[1], value


def _given_keys(value: object) -> Iterator[str]:
    """Yield the keys of a config, at any depth, whose values are not null."""
    if isinstance(value, dict):
        for key, item in value.items():
            if item is not None:
                yield from str(key).split(".")
                yield from _given_keys(item)


def _bases(class_path: str) -> tuple[type, ...]:
    try:
        return getattr(resolve_name(class_path), "__mro__", ())
    except (ImportError, AttributeError, ValueError):
        return ()


def _is_text_data(class_path: str) -> bool:
    return any(base.__name__ == "TextDataModule" for base in _bases(class_path))


def _needs_other_package(class_path: str) -> bool:
    packages = {base.__module__.partition(".")[0] for base in _bases(class_path)}
    return "lightning" in packages and "pytorch_lightning" not in packages
