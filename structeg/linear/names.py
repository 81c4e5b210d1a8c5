"""Numbers strings by the million. They are joined and encoded in one call each, and a kernel does the rest.

A dict of them would spend most of its time on making, hashing and finding each string as an object of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.kernels.jit import inline, kernel

_COLON = ord(":")
_NEVER_IN_UTF8 = 255
_EMPTY = -1


class Joined(NamedTuple):
    """These bytes hold strings in UTF-8, with the separator between them."""

    data: bytes
    separator: int


def joined(strings: Sequence[str]) -> Joined:
    """Encode the strings as one run of bytes. Raise a `TypeError` if one is no string."""
    data = "\0".join(strings).encode(errors="surrogatepass")
    if len(data) - np.count_nonzero(np.frombuffer(data, np.uint8)) < max(len(strings), 1):  # `count` is slower.
        return Joined(data, 0)
    return Joined(b"\xff".join([string.encode(errors="surrogatepass") for string in strings]), _NEVER_IN_UTF8)


class Names:
    _text: Array  # all the names, one after the other
    _starts: Array
    _slots: Array  # an open-addressed table of their numbers
    _count: int

    def __init__(self) -> None:
        self._set(np.empty(0, np.uint8), np.zeros(1, np.int64), count=0, room=0)

    @classmethod
    def of(cls, strings: Sequence[str]) -> Self:
        """Number these strings. One that comes twice counts once."""
        names = cls()
        names.numbers(joined(strings), np.zeros(len(strings), np.bool_), joined(()), grow=True)
        return names

    def __len__(self) -> int:
        return self._count

    def numbers(self, keys: Joined, has_value: Array, values: Joined, grow: bool) -> Array:
        """Number each key, or "key:value" with the next of the values. Unless `grow`, a new name is −1."""
        out = np.empty(len(has_value), np.int32)
        if grow:
            self._make_room(len(out), len(keys.data) + len(values.data) + len(out))
        count = _number(*keys, has_value, *values, self._text, self._starts, self._slots, self._count, grow, out)
        if grow:
            self._count = count
        return out

    def strings(self, numbers: Array) -> list[str]:
        text = self._text[: self._starts[self._count]].tobytes()
        bounds = zip(self._starts[numbers].tolist(), self._starts[numbers + 1].tolist())
        return [text[begin:end].decode(errors="surrogatepass") for begin, end in bounds]

    def keep(self, kept: Array) -> None:
        """Forget the names for which `kept` is false, and number the others in order."""
        sizes = np.diff(self._starts[: self._count + 1])
        text = self._text[: self._starts[self._count]][kept.repeat(sizes)]
        self._set(text, starts_of(sizes[kept]), count=int(kept.sum()), room=0)

    def _make_room(self, names: int, size: int) -> None:
        used = self._starts[self._count]
        if used + size > len(self._text):
            self._text = np.concatenate([self._text[:used], np.empty(used + size, np.uint8)])
        if self._count + names >= len(self._starts):
            self._set(self._text, self._starts[: self._count + 1], self._count, room=self._count + names)

    def _set(self, text: Array, starts: Array, count: int, room: int) -> None:
        self._text = text
        self._starts = np.concatenate([starts, np.zeros(room, np.int64)])
        self._count = count
        self._slots = np.full(1 << (2 * (count + room)).bit_length(), _EMPTY, np.int32)
        if count:
            _index(self._text, self._starts[: count + 1], self._slots)


@inline
def _first_slot(text: Array, begin: int, end: int, slots: Array) -> int:
    code = np.uint64(0)
    for place in range(np.uint64(begin), np.uint64(end)):
        code = (code ^ np.uint64(text[place])) * np.uint64(0x100000001B3)
    return int(np.int64((code * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(33))) & (len(slots) - 1)


@kernel
def _index(text: Array, starts: Array, slots: Array) -> None:
    for number in range(len(starts) - 1):
        slot = _first_slot(text, starts[number], starts[number + 1], slots)
        while slots[slot] != _EMPTY:
            slot = (slot + 1) & (len(slots) - 1)
        slots[slot] = number


@inline
def _append(source: bytes, separator: int, place: int, name: Array, size: int) -> tuple[int, int]:
    """Copy one string. Returns the place of the next, and the name's new size."""
    while place < len(source) and source[np.uint64(place)] != separator:
        name[np.uint64(size)] = source[np.uint64(place)]
        place += 1
        size += 1
    return place + 1, size


@inline
def _is_at(name: Array, size: int, text: Array, begin: int, end: int) -> bool:
    if end - begin != size:
        return False
    same = True
    for n in range(np.uint64(size)):
        same &= text[np.uint64(begin) + n] == name[n]
    return same


@kernel
def _number(
    keys: bytes,
    key_separator: int,
    has_value: Array,
    values: bytes,
    value_separator: int,
    text: Array,
    starts: Array,
    slots: Array,
    count: int,
    grow: bool,
    out: Array,
) -> int:
    """Number the entries into `out`, and return the count of names. If `grow`, all must have room."""
    name = np.empty(len(keys) + len(values) + 1, np.uint8)
    key_place = value_place = 0
    for n in range(len(out)):
        key_place, size = _append(keys, key_separator, key_place, name, 0)
        if has_value[n]:
            name[size] = _COLON
            value_place, size = _append(values, value_separator, value_place, name, size + 1)
        slot = _first_slot(name, 0, size, slots)
        while slots[slot] != _EMPTY and not _is_at(name, size, text, starts[slots[slot]], starts[slots[slot] + 1]):
            slot = (slot + 1) & (len(slots) - 1)
        if grow and slots[slot] == _EMPTY:
            for place in range(size):
                text[starts[count] + place] = name[place]
            starts[count + 1] = starts[count] + size
            slots[slot] = count
            count += 1
        out[n] = slots[slot]
    return count
