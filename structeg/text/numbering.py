"""Numbers strings, and remembers what was worked out for each distinct one."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import count, islice, repeat
from typing import Any, NamedTuple, Self

import numpy as np

from structeg.arrays import Array

MOST_REMEMBERED = 1 << 17  # strings
_MOST_CHARACTERS = 1 << 22
_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)


class Numbering(dict[Any, int]):
    """This dict gives each new key the next number."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = number = len(self)
        return number

    def numbers(self, keys: Iterable[Hashable], grow: bool = True) -> Array:
        """Return the keys' numbers. Unless `grow`, a new key is −1."""
        return np.fromiter(map(self.__getitem__, keys) if grow else map(self.get, keys, repeat(-1)), np.int32)

    @classmethod
    def of(cls, keys: Iterable[Hashable]) -> Self:
        return cls(zip(keys, count()))


class Encoded(NamedTuple):
    """A long list of strings, as places in a short one. What depends on a string is then found once for many."""

    strings: Sequence[str]
    numbers: Array

    @classmethod
    def of(cls, strings: Iterable[str]) -> "Encoded":
        distinct: dict[str, int] = defaultdict(count().__next__)  # It runs no Python for a new key.
        numbers = np.fromiter(map(distinct.__getitem__, strings), np.int32)
        return cls(list(distinct), numbers)

    def decoded(self) -> list[str]:
        return list(map(self.strings.__getitem__, self.numbers.tolist()))


class Memo:
    """A memo has a row of numbers for each string that it has met. Once it is full, it starts afresh.

    Its first rows are given. They belong to no string, but row 0 stands for None.
    """

    _rows: Array
    _described: int  # the rows that are filled

    def __init__(self, first_rows: Array) -> None:
        self._first_rows = first_rows
        self._forget()

    def look_up(self, strings: Iterable[str | None], describe: Callable[[list[str]], Array]) -> tuple[Array, Array]:
        """Return each string's number, and the rows by number. `describe` gives the rows of new strings."""
        with _LOCK:
            if len(self._numbering) > MOST_REMEMBERED or self._characters > _MOST_CHARACTERS:
                self._forget()
            numbers = self._numbering.numbers(strings)
            if new := list(islice(reversed(self._numbering), len(self._numbering) - self._described))[::-1]:
                self._append(describe(new))
                self._characters += sum(map(len, new))
            return numbers, self._rows

    def _append(self, rows: Array) -> None:
        end = self._described + len(rows)
        if end > len(self._rows):
            larger = np.empty((2 * end, rows.shape[1]), self._rows.dtype)
            larger[: self._described] = self._rows[: self._described]
            self._rows = larger
        self._rows[self._described : end] = rows
        self._described = end

    def _forget(self) -> None:
        self._numbering = Numbering.of([None, *range(1, len(self._first_rows))])
        self._rows = self._first_rows
        self._described = len(self._rows)
        self._characters = 0
