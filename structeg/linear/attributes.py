"""Numbers attributes that come with their names: from CRFsuite's files, or as python-crfsuite takes them."""

import math
import sys
from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Real
from typing import Any, Self

import numpy as np

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.state import ModelState, pack_strings, require
from structeg.linear.matrix import Items
from structeg.linear.names import Names, Strings
from structeg.linear.objects import Entries, plain_entries

_CHUNK = 512  # tokens, whose strings then stay in the cache


def _flatten(token: object, prefix: str, names: list[str], values: dict[int, float]) -> None:
    """Append a token's attribute names, and note by its place in `names` each value other than 1."""
    if type(token) is not dict and not isinstance(token, Mapping):
        if isinstance(token, str) or not isinstance(token, Iterable):
            raise InputError(f"a token's features must be a dict or a list of strings, got {token!r:.60}")
        for name in token:
            name = name.decode(errors="replace") if isinstance(name, bytes) else name
            if not isinstance(name, str):
                where = f"feature {prefix[:-1]!r}" if prefix else "a list of features"
                raise InputError(f"{where} must hold strings, got {name!r:.60}")
            names.append(prefix + name)
        return
    for key, value in token.items():
        if type(value) is str and type(key) is str:
            names.append(f"{prefix}{key}:{value}")
            continue
        key = key.decode(errors="replace") if type(key) is bytes else key
        if type(value) is bool or type(value) is float or isinstance(value, Real | np.bool_):
            if value != 1:
                values[len(names)] = (
                    math.inf if type(value) is int and abs(value) > sys.float_info.max else float(value)
                )
            names.append(f"{prefix}{key}")
        elif isinstance(value, str | bytes):
            _flatten([value], f"{prefix}{key}:", names, values)
        elif isinstance(value, list | tuple | np.ndarray) and len(value) and isinstance(value[0], Real | np.bool_):
            _flatten(dict(enumerate(value)), f"{prefix}{key}:", names, values)
        elif isinstance(value, Iterable):
            _flatten(value, f"{prefix}{key}:", names, values)
        else:
            raise InputError(f"feature {key!r} must be a string, number, bool, list or dict, got {value!r:.60}")


def _values(names: list[str], unusual: dict[int, float]) -> Array:
    values = np.ones(len(names))
    for place, value in unusual.items():
        if not math.isfinite(value):
            raise InputError(f"feature {names[place]!r} is NaN or infinite")
        values[place] = value
    return values


def _of_any(tokens: list[object]) -> Entries:
    names: list[str] = []
    unusual: dict[int, float] = {}
    counts = []
    for token in tokens:
        before = len(names)
        _flatten(token, "", names, unusual)
        counts.append(len(names) - before)
    return Entries(np.array(counts, np.int32), Strings.of(names), _values(names, unusual))


class NamedAttributes:
    """This table numbers attributes by their names.

    `{"word": "Ada", "length": 3, "near": {"left": "Dr"}}` gives word:Ada, length (worth 3) and near:left:Dr.
    A list of numbers, as in `{"vector": [0.5, 2]}`, gives vector:0 and vector:1.
    """

    def __init__(self, names: Names | None = None) -> None:
        self._names = Names() if names is None else names

    @classmethod
    def restore(cls, state: ModelState) -> Self:
        strings = state.strings("attributes")
        attributes = cls(Names.of(strings))
        require(len(attributes) == len(strings), "attributes holds a string twice")
        return attributes

    def __len__(self) -> int:
        return len(self._names)

    def look_up(self, tokens: Iterable[object], grow: bool = False) -> Items:
        """Number the tokens' attributes. One that training never saw is left out."""
        remaining = iter(tokens)
        pieces = []
        while chunk := list(islice(remaining, _CHUNK)):
            counts, numbers, values = self.look_up_few(chunk, grow)
            items = Items(counts, numbers, None if (values == 1).all() else values.copy())
            pieces.append(items if grow else items.only(numbers >= 0))
        return Items.joined(pieces)

    def look_up_few(self, tokens: list[Any], grow: bool = False) -> tuple[Array, Array, Array]:
        """Return how many attributes each token has, their numbers or −1, and their values, with little overhead."""
        counts, names, values = plain_entries(tokens) or _of_any(tokens)
        return counts, self._names.numbers(names, grow), values

    def learn(self, tokens: Iterable[object], min_count: int = 1) -> Items:
        items = self.look_up(tokens, grow=True)
        if min_count <= 1:
            return items
        kept = items.frequent(min_count)
        self.keep(kept)
        return items.renumbered(kept)

    def keep(self, kept: Array) -> None:
        """Forget the attributes for which `kept` is false, and number the others in order."""
        self._names.keep(kept)

    def names(self, numbers: Array) -> list[str]:
        return self._names.strings(numbers)

    def packed(self, kept: Array) -> Array:
        return pack_strings(self._names.strings(np.flatnonzero(kept)))


def check_attributes(tokens: Iterable[object]) -> None:
    """Raise what numbering these tokens would raise."""
    names: list[str] = []
    unusual: dict[int, float] = {}
    for token in tokens:
        _flatten(token, "", names, unusual)
    _values(names, unusual)
