"""The error for input that the user can correct."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real

_SPELLING = ContextVar("spelling", default="the option {name}")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class InputError(ValueError):
    """A file, argument or setting is wrong. The message is one line that names the cause."""

    def __str__(self) -> str:
        return without_controls(super().__str__())


def without_controls(message: str) -> str:
    """Escape the control characters that a user's text has brought into a message."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], message)


def printable(text: str) -> str:
    """Return a user's text without characters that a terminal would act on."""
    return text if text.isprintable() else repr(text)


def option(path: str) -> str:
    """Name an option such as `data.format` for a message, as the running command or function takes it."""
    return _SPELLING.get().format(path=path, name=path.rpartition(".")[2])


@contextmanager
def spelling_options(template: str) -> Iterator[None]:
    """Make `option` fill in this template, in which `{path}` has the option's section and `{name}` lacks it."""
    token = _SPELLING.set(template)
    try:
        yield
    finally:
        _SPELLING.reset(token)


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a finite number above 0, got {value!r}")


def as_whole(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


class Stopped(SystemExit):
    """A signal ended the run in good order."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(128 + signal)
        self.message = message
