"""Numbers strings by the million, from their bytes.

A dict of them would spend most of its time on making, hashing and finding each string as an object of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.kernels.jit import helper, inline, kernel
from structeg.kernels.simd import eight_bytes, prefetch

SLACK = 8  # bytes after the last string, since strings are read eight bytes at a time
_EMPTY = -1
_AHEAD = 6  # strings, by which each of a search's three fetches runs ahead of the next


class Strings(NamedTuple):
    text: Array  # in UTF-8, one after the other
    starts: Array

    @classmethod
    def of(cls, strings: Sequence[str]) -> "Strings":
        joined = "".join(strings)
        sizes = map(len, strings if joined.isascii() else map(_encoded, strings))
        text = np.frombuffer(bytearray(_encoded(joined) + bytes(SLACK)), np.uint8)
        return cls(text, starts_of(np.fromiter(sizes, np.int64)))


def _encoded(string: str) -> bytes:
    return string.encode(errors="surrogatepass")


class Names:
    _text: Array  # all the names, one after the other
    _starts: Array
    _slots: Array  # an open-addressed table of their numbers
    _count: int

    def __init__(self) -> None:
        self._set(np.empty(SLACK, np.uint8), np.zeros(1, np.int64), count=0, room=0)

    @classmethod
    def of(cls, strings: Sequence[str]) -> Self:
        """Number these strings. One that comes twice counts once."""
        names = cls()
        names.numbers(Strings.of(strings), grow=True)
        return names

    def __len__(self) -> int:
        return self._count

    def numbers(self, strings: Strings, grow: bool) -> Array:
        """Number each string. Unless `grow`, a new one is −1."""
        out = np.empty(len(strings.starts) - 1, np.int32)
        if grow:
            self._make_room(len(out), int(strings.starts[-1]))
        count = _number(*strings, self._text, self._starts, self._slots, self._count, grow, out)
        if grow:
            self._count = count
        return out

    def strings(self, numbers: Array) -> list[str]:
        text = self._text[: self._starts[self._count]].tobytes()
        bounds = zip(self._starts[numbers].tolist(), self._starts[numbers + 1].tolist())
        return [text[begin:end].decode(errors="surrogatepass") for begin, end in bounds]

    def keep(self, kept: Array) -> None:
        """Forget the names for which `kept` is false, and number the others in order."""
        if kept.all():
            return
        sizes = np.diff(self._starts[: self._count + 1])
        text = self._text[: self._starts[self._count]][kept.repeat(sizes)]
        self._set(np.pad(text, (0, SLACK)), starts_of(sizes[kept]), count=int(kept.sum()), room=0)

    def _make_room(self, names: int, size: int) -> None:
        used = self._starts[self._count]
        if used + size + SLACK > len(self._text):
            self._text = np.concatenate([self._text[:used], np.empty(used + size + SLACK, np.uint8)])
        if self._count + names >= len(self._starts):
            self._set(self._text, self._starts[: self._count + 1], self._count, room=self._count + names)

    def _set(self, text: Array, starts: Array, count: int, room: int) -> None:
        self._text = text
        self._starts = np.concatenate([starts, np.zeros(room, np.int64)])
        self._count = count
        self._slots = np.full(1 << (2 * (count + room)).bit_length(), _EMPTY, np.int32)
        if count:  # Each name is entered again, and copied onto itself.
            _number(text, starts, text, self._starts, self._slots, 0, True, np.empty(count, np.int32))


@inline
def _piece(text: Array, place: int, end: int) -> np.uint64:
    """Return the next eight bytes, or the fewer that are left."""
    return eight_bytes(text, place) << np.uint64(8 * max(place + 8 - end, 0))


@inline
def _first_slot(text: Array, begin: int, end: int, slots: Array) -> int:
    code = np.uint64(end - begin)
    for place in range(begin, end, 8):
        code = (code ^ _piece(text, place, end)) * np.uint64(0x9E3779B97F4A7C15)
        code ^= code >> np.uint64(32)
    return int(np.int64((code * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(33))) & (len(slots) - 1)


@inline
def _is_at(given: Array, begin: int, end: int, text: Array, start: int, stop: int) -> bool:
    if stop - start != end - begin:
        return False
    same = True
    for offset in range(0, end - begin, 8):
        same &= _piece(given, begin + offset, end) == _piece(text, start + offset, stop)
    return same


@kernel
def _number(
    given: Array, edges: Array, text: Array, starts: Array, slots: Array, count: int, grow: bool, out: Array
) -> int:
    """Number the given strings into `out`, and return the count of names. If `grow`, all must have room."""
    for n in range(len(out)):
        out[n] = _first_slot(given, edges[n], edges[n + 1], slots)
    for n in range(len(out)):
        _fetch_ahead(out, n, text, starts, slots)
        begin, end, slot = edges[n], edges[n + 1], np.int64(out[n])
        while slots[slot] != _EMPTY and not _is_at(
            given, begin, end, text, starts[slots[slot]], starts[slots[slot] + 1]
        ):
            slot = (slot + 1) & (len(slots) - 1)
        if grow and slots[slot] == _EMPTY:
            for place in range(end - begin):
                text[starts[count] + place] = given[begin + place]
            starts[count + 1] = starts[count] + end - begin
            slots[slot] = count
            count += 1
        out[n] = slots[slot]
    return count


@helper
def _fetch_ahead(first_slots: Array, n: int, text: Array, starts: Array, slots: Array) -> None:
    if n + 3 * _AHEAD < len(first_slots):
        prefetch(slots, (first_slots[n + 3 * _AHEAD],))
        prefetch(starts, (slots[first_slots[n + 2 * _AHEAD]],))
        prefetch(text, (starts[max(slots[first_slots[n + _AHEAD]], 0)],))
