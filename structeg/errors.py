"""The error for input that the user can correct."""

import math
from numbers import Integral, Real


class InputError(ValueError):
    """A file, argument or setting is wrong. The message is one line that names the cause."""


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
