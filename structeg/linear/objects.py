"""Copies the names and values of tokens' attributes out of Python's dicts and lists, in a kernel.

It calls CPython's stable C interface, and holds the GIL. Python's own loops take several times as long.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import types

from structeg.arrays import Array
from structeg.kernels.jit import helper, inline, kernel_with_gil
from structeg.linear.names import SLACK, Strings

_COLON = ord(":")
_UNUSUAL, _FULL = -1, -2
_NAMES_A_TOKEN = 32  # a first guess
_BYTES_A_NAME = 24
_TYPES = np.array(list(map(id, (dict, list, str, float, bool, int))))
_DICT, _LIST, _STR, _FLOAT, _BOOL, _INT = range(6)
_POSITION, _KEY, _VALUE, _SIZE = range(4)  # cells that the C functions write to
_ADDRESS = types.int64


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


class Entries(NamedTuple):
    """Some tokens' attributes."""

    counts: Array  # for each token
    names: Strings
    values: Array


def plain_entries(tokens: list[object]) -> Entries | None:
    """Read tokens that are lists of strings, or dicts from strings to strings and finite numbers. Else return None."""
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
