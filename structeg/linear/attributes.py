"""Numbers attributes that come with their names: from CRFsuite's files, or as python-crfsuite takes them."""

import math
import sys
from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from numba import types

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.state import ModelState, pack_strings, require
from structeg.kernels.jit import helper, inline, kernel_with_gil
from structeg.linear.matrix import Items
from structeg.linear.names import SLACK, Names, Strings

_CHUNK = 512  # tokens, whose strings then stay in the cache
_COLON = ord(":")
_UNUSUAL, _FULL = -1, -2
_NAMES_A_TOKEN = 32  # a first guess
_BYTES_A_NAME = 24
_TYPES = np.array(list(map(id, (dict, list, str, float, bool, int))))
_DICT, _LIST, _STR, _FLOAT, _BOOL, _INT = range(6)
_POSITION, _KEY, _VALUE, _SIZE = range(4)  # cells that the C functions write to
_ADDRESS = types.int64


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


class Entries(NamedTuple):
    """Some tokens' attributes."""

    counts: Array  # for each token
    names: Strings
    values: Array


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


def _c(name: str, result: types.Type, arguments: int) -> types.ExternalFunction:
    return types.ExternalFunction(name, result(*[_ADDRESS] * arguments))


_type_of = _c("PyObject_Type", _ADDRESS, 1)
_release = _c("Py_DecRef", types.void, 1)
_list_size = _c("PyList_Size", types.int64, 1)
_list_item = _c("PyList_GetItem", _ADDRESS, 2)
_next_entry = _c("PyDict_Next", types.int32, 4)
_as_utf8 = _c("PyUnicode_AsUTF8AndSize", _ADDRESS, 2)
_as_double = _c("PyFloat_AsDouble", types.float64, 1)
_has_failed = _c("PyErr_Occurred", _ADDRESS, 0)
_forget_failure = _c("PyErr_Clear", types.void, 0)
_copy_bytes = _c("memcpy", _ADDRESS, 3)


def plain_entries(tokens: list[object]) -> Entries | None:
    """Read tokens that are lists of strings, or dicts from strings to strings and finite numbers. Else return None.

    Its kernel calls CPython's stable C interface, and holds the GIL. Python's own loops take several times as long.
    """
    counts = np.empty(len(tokens), np.int32)
    room = _NAMES_A_TOKEN * (len(tokens) + 1)
    while True:
        text, starts, values = np.empty(_BYTES_A_NAME * room, np.uint8), np.empty(room + 1, np.int64), np.empty(room)
        count = _read(id(tokens), _TYPES, np.empty(4, np.int64), counts, text, starts, values)
        if count != _FULL:
            return None if count == _UNUSUAL else Entries(counts, Strings(text, starts[: count + 1]), values[:count])
        room *= 4


@kernel_with_gil
def _read(tokens: int, kinds: Array, cells: Array, counts: Array, text: Array, starts: Array, values: Array) -> int:
    """Return the number of attributes, or why there is none."""
    count = starts[0] = 0
    for t in range(len(counts)):
        after = _read_token(_list_item(tokens, t), kinds, cells, count, text, starts, values)
        if after < 0:
            _forget_failure()
            return after
        counts[t] = after - count
        count = after
    return count


@helper
def _read_token(token: int, kinds: Array, cells: Array, count: int, text: Array, starts: Array, values: Array) -> int:
    kind = _kind(token)
    if kind != kinds[_DICT] and kind != kinds[_LIST]:
        return _UNUSUAL
    at = np.int64(cells.ctypes.data)
    cells[_POSITION] = 0
    while True:
        if kind == kinds[_DICT]:
            if not _next_entry(token, at + 8 * _POSITION, at + 8 * _KEY, at + 8 * _VALUE):
                return count
        elif cells[_POSITION] < _list_size(token):
            cells[_KEY] = _list_item(token, cells[_POSITION])
            cells[_POSITION] += 1
        else:
            return count
        if count == len(values):
            return _FULL
        end = _append(cells[_KEY], cells, text, starts[count]) if _kind(cells[_KEY]) == kinds[_STR] else _UNUSUAL
        values[count] = 1.0
        if end >= 0 and kind == kinds[_DICT]:
            of_value = _kind(cells[_VALUE])
            if of_value == kinds[_STR]:
                text[end] = _COLON
                end = _append(cells[_VALUE], cells, text, end + 1)
            elif of_value in (kinds[_FLOAT], kinds[_BOOL], kinds[_INT]):
                values[count] = _as_double(cells[_VALUE])
                end = end if math.isfinite(values[count]) and not _has_failed() else _UNUSUAL
            else:
                end = _UNUSUAL
        if end < 0:
            return end
        count += 1
        starts[count] = end


@inline
def _kind(item: int) -> int:
    kind = _type_of(item)
    _release(kind)
    return kind


@inline
def _append(string: int, cells: Array, text: Array, place: int) -> int:
    """Copy a string, and return where it ends. One with a lone surrogate is unusual."""
    source = _as_utf8(string, np.int64(cells.ctypes.data) + 8 * _SIZE)
    if not source:
        return _UNUSUAL
    if place + cells[_SIZE] + 1 + SLACK > len(text):
        return _FULL
    _copy_bytes(np.int64(text.ctypes.data) + place, source, cells[_SIZE])
    return place + cells[_SIZE]
