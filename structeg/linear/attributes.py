"""Numbers attributes that come with their names: from CRFsuite's files, or as python-crfsuite takes them."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, compress, islice
from numbers import Real
from operator import getitem
from typing import Any

import numpy as np

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.state import pack_strings
from structeg.linear.features import Numbering
from structeg.linear.matrix import Items

_ZERO, _OTHER = 1, 2  # kinds of value beside 1
_WORTHS = np.array([1.0, 0.0, math.nan])
_MOST_KEYS = 10_000  # With more, the keys are words and not the names of features.
_CHUNK = 4096  # tokens. Names take ten times the memory of their numbers.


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


class _Values(dict[object, int]):
    """For one key of tokens' dicts, each value's code: 4 × its attribute's number + its kind. No names are joined.

    Only what is known is kept, so it grows no larger than the attributes.
    """

    def __init__(self, key: str, number: Callable[[str], int]) -> None:
        self.key = key
        self.prefix = f"{key}:"
        self.number = number

    def __missing__(self, value: object) -> int:
        if type(value) is str:
            code = self.number(self.prefix + value) * 4
        elif type(value) in (bool, float, int):
            code = self.number(self.key) * 4 + (0 if value == 1 else _ZERO if value == 0 else _OTHER)
        else:
            raise TypeError
        if code >= 0 and code % 4 != _OTHER:
            self[value] = code
        return code


class _Keys(dict[object, _Values]):
    def __init__(self, number: Callable[[str], int]) -> None:
        self.number = number

    def __missing__(self, key: object) -> _Values:
        if type(key) is not str or len(self) >= _MOST_KEYS:
            raise TypeError
        self[key] = values = _Values(key, self.number)
        return values


def _flat_dicts(tokens: list[Any], keys: _Keys) -> tuple[Array, Array] | None:
    """The numbers, or −1, and the values of plain dicts' entries. None for anything else, which `_flatten` takes."""
    if not set(map(type, tokens)) <= {dict}:
        return None
    tables = map(keys.__getitem__, chain.from_iterable(tokens))
    try:
        codes = np.fromiter(map(getitem, tables, chain.from_iterable(map(dict.values, tokens))), np.int64)
        worths = _WORTHS[codes & 3]
        if math.isnan(worths.sum()):
            places = np.flatnonzero(np.isnan(worths))
            values = list(chain.from_iterable(map(dict.values, tokens)))
            worths[places] = [values[place] for place in places.tolist()]
            if not np.isfinite(worths).all():
                return None
    except (TypeError, OverflowError):
        return None
    return (codes >> 2).astype(np.int32), worths


class NamedAttributes:
    """`{"word": "Ada", "length": 3, "near": {"left": "Dr"}}` gives word:Ada, length (worth 3) and near:left:Dr.

    A list of numbers, as in `{"vector": [0.5, 2]}`, gives vector:0 and vector:1.
    """

    def __init__(self, numbering: Numbering | None = None) -> None:
        self.numbering = Numbering() if numbering is None else numbering
        self._keys = self._known_keys()

    def __reduce__(self) -> tuple[type, tuple[Numbering]]:
        return NamedAttributes, (self.numbering,)

    def __len__(self) -> int:
        return len(self.numbering)

    def look_up(self, tokens: Iterable[object], grow: bool = False) -> Items:
        """An attribute that training never saw becomes attribute 0 with the value 0."""
        keys = _Keys(self.numbering.__getitem__) if grow else self._keys
        remaining = iter(tokens)
        pieces = [self._numbered([], keys, grow)]
        while chunk := list(islice(remaining, _CHUNK)):
            pieces.append(self._numbered(chunk, keys, grow))
        counts, numbers, worths = map(np.concatenate, zip(*pieces))
        if not len(self):
            return Items.constant(len(counts), False)
        if grow:
            return Items(counts, numbers, None if (worths == 1).all() else worths)
        return Items(counts, numbers.clip(min=0), worths * (numbers >= 0))

    def look_up_few(self, tokens: list[object]) -> tuple[Array, Array, Array]:
        """With the least overhead: how many attributes each token has, their numbers or −1, and their values."""
        return self._numbered(tokens, self._keys, grow=False)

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
        self._keys = self._known_keys()

    def names(self, numbers: Array) -> list[str]:
        names = list(self.numbering)
        return [names[number] for number in numbers.tolist()]

    def packed(self, kept: Array) -> Array:
        return pack_strings(compress(self.numbering, kept.tolist()))

    def _known_keys(self) -> _Keys:
        get = self.numbering.get
        return _Keys(lambda name: get(name, -1))

    def _numbered(self, tokens: list[Any], keys: _Keys, grow: bool) -> tuple[Array, Array, Array]:
        if (found := _flat_dicts(tokens, keys)) is not None:
            return np.array(list(map(len, tokens)), np.int32), *found
        names: list[str] = []
        unusual: dict[int, float] = {}
        counts = []
        for token in tokens:
            before = len(names)
            _flatten(token, "", names, unusual)
            counts.append(len(names) - before)
        return np.array(counts, np.int32), self.numbering.numbers(names, grow), _values(names, unusual)


def check_attributes(tokens: Iterable[object]) -> None:
    """Raise what numbering these tokens would raise."""
    names: list[str] = []
    unusual: dict[int, float] = {}
    for token in tokens:
        _flatten(token, "", names, unusual)
    _values(names, unusual)
