"""Chooses between `pytorch_lightning` and `lightning.pytorch`, whose classes do not mix.

The user's own classes decide. Lightning's own, such as a stock callback or logger, are then taken from that package,
whichever name the user gave.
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
from typing import NamedTuple, TypeVar

import yaml

from structeg.training.fit import config_path

Mixin = TypeVar("Mixin")
_STOCK = re.compile(r"(?<![\w./])(?:pytorch_lightning|lightning\.pytorch)\.(?=[A-Za-z_][\w.]*(?![\w./]))")
_CLASS_OPTION = re.compile(r"(model|data|trainer\.(callbacks|logger|plugins|profiler))\+?(\.class_path|\.help)?")
_CLASS_PATH = re.compile(r"[A-Za-z_]\w*(\.\w+)*")


class Command(NamedTuple):
    arguments: list[str]
    package: ModuleType
    has_own_module: bool  # whether `--model` names a class, in place of the built-in models' options
    has_tagging_data: bool  # whether `--data` names a `TaggingDataModule`


def prepare(arguments: list[str]) -> Command:
    """The arguments, with the configs that come with structeg found and Lightning's classes from one package."""
    options = list(_options(arguments))
    class_paths = [found for option in options for found in _class_paths(option.name, option.parsed())]
    own = [path for _, path in class_paths if "." in path and not _STOCK.match(path)]
    if own and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    name = "lightning.pytorch" if any(map(_needs_other_package, own)) else "pytorch_lightning"
    prepared = list(arguments)
    for option in options:
        renamed = _STOCK.sub(f"{name}.", option.text())
        prepared[option.place] = option.prefix + (option.value if renamed == option.text() else renamed)
    is_tagging = any("TaggingDataModule" in _base_names(path) for key, path in class_paths if key == "data")
    return Command(prepared, import_module(name), any(key == "model" for key, _ in class_paths), is_tagging)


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
    """Each class that a value names, with its option."""
    if isinstance(value, list):
        for item in value:
            yield from _class_paths(key, item)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _class_paths(str(name) if key == "config" else f"{key}.{name}", item)
    elif isinstance(value, str) and (option := _CLASS_OPTION.fullmatch(key)) and _CLASS_PATH.fullmatch(value):
        yield option[1], value


def _bases(class_path: str) -> tuple[type, ...]:
    try:
        return getattr(resolve_name(class_path), "__mro__", ())
    except (ImportError, AttributeError, ValueError):
        return ()


def _base_names(class_path: str) -> list[str]:
    return [base.__name__ for base in _bases(class_path)]


def _needs_other_package(class_path: str) -> bool:
    packages = {base.__module__.partition(".")[0] for base in _bases(class_path)}
    return "lightning" in packages and "pytorch_lightning" not in packages
