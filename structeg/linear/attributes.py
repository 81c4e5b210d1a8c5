"""Numbers attributes that come with their names: from CRFsuite's files, or as python-crfsuite takes them."""

import math
from collections.abc import Iterable, Mapping
from itertools import compress
from numbers import Real

import numpy as np

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.state import pack_strings
from structeg.linear.features import Numbering
from structeg.linear.matrix import Items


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
                values[len(names)] = float(value)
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


class NamedAttributes:
    """`{"word": "Ada", "length": 3, "near": {"left": "Dr"}}` gives word:Ada, length (worth 3) and near:left:Dr.

    A list of numbers, as in `{"vector": [0.5, 2]}`, gives vector:0 and vector:1.
    """

    def __init__(self, numbering: Numbering | None = None) -> None:
        self.numbering = Numbering() if numbering is None else numbering

    def __len__(self) -> int:
        return len(self.numbering)

    def look_up(self, tokens: Iterable[object], grow: bool = False) -> Items:
        """An attribute that training never saw becomes attribute 0 with the value 0."""
        names: list[str] = []
        unusual: dict[int, float] = {}
        pieces: list[Array] = []
        values: list[Array] = []
        counts = []
        done = 0
        for token in tokens:
            _flatten(token, "", names, unusual)
            counts.append(len(names) - done)
            done = len(names)
            if done > 100_000:  # Names take ten times the memory of their numbers.
                self._number(names, unusual, grow, pieces, values)
                done = 0
        self._number(names, unusual, grow, pieces, values)
        attributes, worths = (parts[0] if len(parts) == 1 else np.concatenate(parts) for parts in (pieces, values))
        if not len(self):
            return Items.constant(len(counts), False)
        return Items(np.array(counts, np.int32), attributes, None if grow and (worths == 1).all() else worths)

    def look_up_few(self, tokens: Iterable[object]) -> tuple[Array, Array, Array]:
        """With the least overhead: where each token's attributes end, their numbers or −1, and their values."""
        names: list[str] = []
        unusual: dict[int, float] = {}
        ends = []
        for token in tokens:
            _flatten(token, "", names, unusual)
            ends.append(len(names))
        return np.array(ends, np.int64), self.numbering.numbers(names, False), _values(names, unusual)

    def learn(self, tokens: Iterable[object], min_count: int = 1) -> Items:
        items = self.look_up(tokens, grow=True)
        if min_count <= 1:
            return items
        kept = items.frequent(min_count)
        self.keep(kept)
        return items.renumbered(kept)

    def keep(self, kept: Array) -> None:
        """Forget the attributes for which `kept` is false, and number the others in order."""
        self.numbering = Numbering.of(compress(self.numbering, kept.tolist()))

    def names(self, numbers: Array) -> list[str]:
        names = list(self.numbering)
        return [names[number] for number in numbers.tolist()]

    def packed(self, kept: Array) -> Array:
        return pack_strings(compress(self.numbering, kept.tolist()))

    def _number(
        self, names: list[str], unusual: dict[int, float], grow: bool, pieces: list[Array], values: list[Array]
    ) -> None:
        numbers = self.numbering.numbers(names, grow)
        pieces.append(np.maximum(numbers, 0))
        values.append(_values(names, unusual) * (numbers >= 0))
        names.clear()
        unusual.clear()


def check_attributes(tokens: Iterable[object]) -> None:
    """Raise what numbering these tokens would raise."""
    names: list[str] = []
    unusual: dict[int, float] = {}
    for token in tokens:
        _flatten(token, "", names, unusual)
    _values(names, unusual)
