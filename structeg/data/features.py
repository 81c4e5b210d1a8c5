"""Turns text into numbered attributes by templates."""

import json
from collections.abc import Iterable, Sequence
from itertools import chain, compress, count, repeat
from typing import Any, NamedTuple

import numpy as np

from structeg.data.design import Items, ranges, starts_of
from structeg.data.templates import VIEWS, Template, restored
from structeg.kernels.cpu import interning
from structeg.kernels.cpu.jit import Array

Columns = Sequence[Sequence[str]]  # One sentence: its tokens, then each feature column.
_CHUNK = 1 << 18  # Attributes looked up in one call.


def pack_strings(strings: Iterable[str]) -> Array:
    """As bytes of JSON, which hold any string and load fast."""
    return np.frombuffer(json.dumps(list(strings), separators=(",", ":")).encode(), np.uint8)


class Numbering(dict[Any, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: Any) -> int:
        self[key] = number = len(self)
        return number

    def numbers(self, keys: Iterable[Any], grow: bool = True) -> Array:
        """Unless `grow`, a new key is −1."""
        return np.fromiter(map(self.__getitem__, keys) if grow else map(self.get, keys, repeat(-1)), np.int32)

    @classmethod
    def of(cls, keys: Iterable[Any]) -> "Numbering":
        return cls(zip(keys, count()))

    @classmethod
    def unpack(cls, array: Array) -> "Numbering":
        return cls.of(json.loads(array.tobytes()))


class Text(NamedTuple):
    """Sentences as numbers. Each stands between margins, so that templates may look past its edges."""

    views: Array  # [places, views]; −1 for a value that training never saw
    firsts: Array  # the place of each sentence's first token
    lengths: Array

    def places(self, skip: int = 0, extra: int = 0) -> Array:
        """[items, 1]: anchors at each token but the first `skip`, and at `extra` places after each sentence."""
        return ranges(self.firsts + skip, np.maximum(self.lengths - skip + extra, 0))[:, None]


class Table:
    """The attributes that one set of templates has made."""

    def __init__(self, templates: Sequence[Template], views: Sequence[tuple[int, str]]) -> None:
        self.templates = list(templates)
        self._groups = Numbering().numbers(template.name for template in templates)
        self._atoms = np.full((len(templates), max((len(t.atoms) for t in templates), default=0), 3), -1, np.int64)
        for number, template in enumerate(templates):
            for n, (view, offset, column, anchor) in enumerate(template.atoms):
                self._atoms[number, n] = anchor, offset, -1 if view == "number" else views.index((column, view))
        self.reset(np.empty((0, 1 + self._atoms.shape[1]), np.int32))

    def __len__(self) -> int:
        return self._count

    @property
    def keys(self) -> Array:
        return self._keys[: self._count]

    def reset(self, keys: Array, room: int = 0) -> None:
        self._count, self._keys = len(keys), np.empty((len(keys) + room, keys.shape[1]), np.int32)
        self._keys[: len(keys)] = keys
        self._slots = np.empty(1 << (2 * len(self._keys)).bit_length(), np.int32)
        interning.index(self.keys, self._slots)

    def look_up(self, text: Text, anchors: Array, grow: bool = False) -> Items:
        """The attributes of items whose anchors are the rows of `anchors`."""
        width = len(self._groups)
        counts, out, used = np.empty(len(anchors), np.int32), np.empty(len(anchors) * width, np.int32), 0
        step = _CHUNK // max(width, 1)
        for begin in range(0, len(anchors), step):
            chunk = np.ascontiguousarray(anchors[begin : begin + step], np.int64)
            if grow and self._count + len(chunk) * width > len(self._keys):
                self.reset(self.keys, self._count + len(chunk) * width)
            table = self._keys, self._count, self._slots
            self._count, added = interning.look_up(
                self._groups, self._atoms, text.views, chunk, *table, grow, counts[begin:], out[used:]
            )
            used += added
        return Items(counts, out[:used])

    def learn(self, text: Text, anchors: Array, min_count: int = 1) -> Items:
        """Add the attributes that these items have at least `min_count` times."""
        items = self.look_up(text, anchors, grow=True)
        if min_count <= 1:
            return items
        kept = items.frequent(min_count)
        self.reset(self.keys[kept])
        return items.renumbered(kept)

    def string_places(self, keys: Array) -> Array:
        """Which entries of these keys stand for strings."""
        strings = np.zeros((len(self._groups), keys.shape[1]), np.bool_)
        strings[self._groups, 1:] = self._atoms[..., 2] >= 0
        return strings[keys[:, 0]]

    def names(self, numbers: Array, strings: Sequence[str]) -> list[str]:
        templates, names = dict(zip(self._groups.tolist(), self.templates)), []
        for group, *values in self._keys[numbers].tolist():
            name, atoms = templates[group]
            words = [str(value) if atom.view == "number" else strings[value] for atom, value in zip(atoms, values)]
            if "{}" in name:
                names.append("".join(chain.from_iterable(zip(name.split("{}"), [*words, ""]))))
            else:
                names.append(f"{name}={'|'.join(words)}" if words else name)
        return names


class Features:
    """Named tables over one vocabulary. With `numbered_margins`, each place outside a sentence reads differently."""

    def __init__(self, templates: dict[str, list[Template]], numbered_margins: bool = False) -> None:
        atoms = [atom for group in templates.values() for t in group for atom in t.atoms if atom.view != "number"]
        self._views = sorted({(atom.column, atom.view) for atom in atoms})
        self._margin = 1 + max((abs(atom.offset) for atom in atoms), default=0)
        self._numbered_margins = numbered_margins
        self.columns = 1 + max((column for column, _ in self._views), default=0)
        self.vocabulary = Numbering()
        self.tables = {name: Table(group, self._views) for name, group in templates.items()}

    def read(self, sentences: Sequence[Columns], grow: bool = False) -> Text:
        """The views of every token. Each is computed once for each distinct word."""
        lengths = np.array([len(sentence[0]) for sentence in sentences], np.int64)
        margin, steps = self._margin, np.arange(1, self._margin + 1)
        starts = starts_of(lengths + 2 * margin)
        views, firsts = np.empty((starts[-1], len(self._views)), np.int32), starts[:-1] + margin
        markers = ["<s>"] * margin + ["</s>"] * margin
        if self._numbered_margins:
            markers = [f"_B{side}{step}" for side in "-+" for step in steps]
        outside = self.vocabulary.numbers(markers, grow)[:, None]
        views[firsts[:, None] - steps] = outside[:margin]
        views[(firsts + lengths - 1)[:, None] + steps] = outside[margin:]
        places, done = ranges(firsts, lengths), 0
        for column in range(self.columns):
            functions = [VIEWS[view] for source, view in self._views if source == column]
            words = Numbering()
            kinds = words.numbers(chain.from_iterable(sentence[column] for sentence in sentences))
            values = self.vocabulary.numbers([function(word) for word in words for function in functions], grow)
            views[places, done : (done := done + len(functions))] = values.reshape(len(words), len(functions))[kinds]
        return Text(views, firsts, lengths)

    def names(self, table: str, numbers: Array) -> list[str]:
        return self.tables[table].names(numbers, list(self.vocabulary))

    def state(self, kept: dict[str, Array]) -> tuple[dict[str, Any], dict[str, Array]]:
        """Settings and arrays that hold the `kept` attributes of each table, and only the strings that they use."""
        keys = {name: table.keys[kept[name]] for name, table in self.tables.items()}
        places = {name: table.string_places(keys[name]) for name, table in self.tables.items()}
        used = np.zeros(len(self.vocabulary), np.bool_)
        for name in keys:
            used[keys[name][places[name]]] = True
        numbers = np.cumsum(used) - 1
        for name in keys:
            keys[name][places[name]] = numbers[keys[name][places[name]]]
        templates = {name: table.templates for name, table in self.tables.items()}
        settings = {"templates": templates, "numbered_margins": self._numbered_margins}
        return settings, keys | {"strings": pack_strings(compress(self.vocabulary, used.tolist()))}

    @classmethod
    def restore(cls, settings: dict[str, Any], arrays: dict[str, Array]) -> "Features":
        features = cls({name: restored(t) for name, t in settings["templates"].items()}, settings["numbered_margins"])
        features.vocabulary = Numbering.unpack(arrays["strings"])
        for name, table in features.tables.items():
            if arrays[name].shape[1:] != table.keys.shape[1:]:
                raise ValueError(f"the keys of {name} do not fit its templates")
            table.reset(arrays[name])
        return features
