"""Turns text into numbered attributes by templates."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain, compress, count, repeat
from typing import Any, NamedTuple

import numpy as np

from structeg.arrays import Array, ranges, starts_of
from structeg.io.state import Json, ModelState, pack_strings, require
from structeg.linear import interning
from structeg.linear.matrix import Items
from structeg.linear.templates import FARTHEST, VIEWS, Template

Columns = Sequence[Sequence[str | None]]  # One sentence: its tokens, then each feature column. None makes no attribute.
_CHUNK = 1 << 18  # Attributes looked up in one call.


class Numbering(dict[Any, int]):
    """This dict gives each new key the next number."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = number = len(self)
        return number

    def numbers(self, keys: Iterable[Hashable], grow: bool = True) -> Array:
        """Return the keys' numbers. Unless `grow`, a new key is −1."""
        return np.fromiter(map(self.__getitem__, keys) if grow else map(self.get, keys, repeat(-1)), np.int32)

    @classmethod
    def of(cls, keys: Iterable[Hashable]) -> "Numbering":
        return cls(zip(keys, count()))

    @classmethod
    def restore(cls, state: ModelState, name: str) -> "Numbering":
        strings = state.strings(name)
        numbering = cls.of(strings)
        require(len(numbering) == len(strings), f"{name} holds a string twice")
        return numbering


class Text(NamedTuple):
    """A text holds sentences as numbers. Each stands between margins, so that templates may look past its edges."""

    views: Array  # [places, views]; −1 for a value that training never saw
    firsts: Array  # the place of each sentence's first token
    lengths: Array

    def places(self, skip: int = 0, extra: int = 0) -> Array:
        """Return anchors [items, 1] at each token but the first `skip`, and at `extra` places after a sentence."""
        return ranges(self.firsts + skip, np.maximum(self.lengths - skip + extra, 0))[:, None]


class Anchors(NamedTuple):
    """A model gives a table's templates so many places in the text for each item, and then so many numbers."""

    places: int
    numbers: int = 0


class Table:
    """A table holds the attributes that one set of templates has made."""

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

    def reset(self, keys: Array, spare: int = 0) -> None:
        self._count = len(keys)
        self._keys = np.empty((len(keys) + spare, keys.shape[1]), np.int32)
        self._keys[: len(keys)] = keys
        self._slots = np.empty(1 << (2 * len(self._keys)).bit_length(), np.int32)
        interning.index(self.keys, self._slots)

    def look_up(self, text: Text, anchors: Array, grow: bool = False) -> Items:
        """Return the attributes of items whose anchors are the rows of `anchors`."""
        width = len(self._groups)
        counts = np.empty(len(anchors), np.int32)
        out = np.empty(len(anchors) * width, np.int32)
        used = 0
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

    def attributes_of(self, name: str) -> Array:
        """Return the numbers of the attributes that the templates of this name have made."""
        groups = self._groups[[template.name == name for template in self.templates]]
        return np.flatnonzero(np.isin(self.keys[:, 0], groups))

    def string_places(self, keys: Array) -> Array:
        """Return which entries of these keys stand for strings."""
        strings = np.zeros((len(self._groups), keys.shape[1]), np.bool_)
        strings[self._groups, 1:] = self._atoms[..., 2] >= 0
        return strings[keys[:, 0]]

    def names(self, numbers: Array, strings: Sequence[str]) -> list[str]:
        templates = dict(zip(self._groups.tolist(), self.templates))
        names = []
        for group, *values in self._keys[numbers].tolist():
            name, atoms = templates[group]
            words = [str(value) if atom.view == "number" else strings[value] for atom, value in zip(atoms, values)]
            if "{}" in name:
                names.append("".join(chain.from_iterable(zip(name.split("{}"), [*words, ""]))))
            else:
                names.append(f"{name}={'|'.join(words)}" if words else name)
        return names


class Features:
    """Features are named tables over one vocabulary. With `numbered_margins`, each margin place reads differently."""

    def __init__(self, templates: dict[str, list[Template]], numbered_margins: bool = False) -> None:
        atoms = [atom for group in templates.values() for t in group for atom in t.atoms if atom.view != "number"]
        self._views = sorted({(atom.column, atom.view) for atom in atoms})
        self._margin = 1 + max((abs(atom.offset) for atom in atoms), default=0)
        self._numbered_margins = numbered_margins
        self.columns = 1 + max((column for column, _ in self._views), default=0)
        self.vocabulary = Numbering()
        self.tables = {name: Table(group, self._views) for name, group in templates.items()}

    def read(self, sentences: Sequence[Columns], grow: bool = False) -> Text:
        """Return the views of every token. Each is computed once for each distinct word."""
        lengths = np.array([len(sentence[0]) for sentence in sentences], np.int64)
        margin = self._margin
        steps = np.arange(1, self._margin + 1)
        starts = starts_of(lengths + 2 * margin)
        views = np.empty((starts[-1], len(self._views)), np.int32)
        firsts = starts[:-1] + margin
        markers = ["<s>"] * margin + ["</s>"] * margin
        if self._numbered_margins:
            markers = [f"_B{side}{step}" for side in "-+" for step in steps]
        outside = self.vocabulary.numbers(markers, grow)[:, None]
        views[firsts[:, None] - steps] = outside[:margin]
        views[(firsts + lengths - 1)[:, None] + steps] = outside[margin:]
        places = ranges(firsts, lengths)
        done = 0
        for column in range(self.columns):
            functions = [VIEWS[view] for source, view in self._views if source == column]
            words = Numbering()
            kinds = words.numbers(chain.from_iterable(sentence[column] for sentence in sentences))
            known = [word for word in words if word is not None]
            values = self.vocabulary.numbers([function(word) for word in known for function in functions], grow)
            values = values.reshape(len(known), len(functions))
            if None in words:
                values = np.insert(values, words[None], -1, axis=0)
            views[places, done : done + len(functions)] = values[kinds]
            done += len(functions)
        return Text(views, firsts, lengths)

    def names(self, table: str, numbers: Array) -> list[str]:
        return self.tables[table].names(numbers, list(self.vocabulary))

    def settings(self) -> Json:
        templates = {name: table.templates for name, table in self.tables.items()}
        return {"templates": templates, "numbered_margins": self._numbered_margins}

    def state(self, kept: dict[str, Array]) -> ModelState:
        """Return the settings, the `kept` attributes of each table, and only the strings that those use."""
        keys = {name: table.keys[kept[name]] for name, table in self.tables.items()}
        places = {name: table.string_places(keys[name]) for name, table in self.tables.items()}
        used = np.zeros(len(self.vocabulary), np.bool_)
        for name in keys:
            used[keys[name][places[name]]] = True
        numbers = np.cumsum(used) - 1
        for name in keys:
            keys[name][places[name]] = numbers[keys[name][places[name]]]
        return ModelState(self.settings(), keys | {"strings": pack_strings(compress(self.vocabulary, used.tolist()))})

    @classmethod
    def restore(cls, state: ModelState, anchors: Mapping[str, Anchors], columns: int) -> "Features":
        """Rebuild the features of a model with tables of these `anchors`, and at most so many `columns` of input."""
        templates: dict[str, list[Template]] = state.setting("templates", dict[str, list[Template]])
        require(list(templates) == list(anchors), f"its templates must be those of {' and '.join(anchors)}")
        for name, group in templates.items():
            for template in group:
                _check_template(template, anchors[name], columns)
        features = cls(templates, state.setting("numbered_margins", bool))
        features.vocabulary = Numbering.restore(state, "strings")
        for name, table in features.tables.items():
            keys = state.array(name, np.int32, None, table.keys.shape[1])
            groups = len({template.name for template in table.templates})
            require((keys >= 0).all() and (keys[:, 0] < groups).all(), f"the keys of {name} do not fit its templates")
            strings = keys[table.string_places(keys)]
            require((strings < len(features.vocabulary)).all(), f"the keys of {name} do not fit its strings")
            table.reset(keys)
        return features


def _check_template(template: Template, anchors: Anchors, columns: int) -> None:
    for atom in template.atoms:
        usable = anchors.places + anchors.numbers if atom.view == "number" else anchors.places
        known = atom.view == "number" or atom.view in VIEWS
        inside = 0 <= atom.anchor < usable and 0 <= atom.column < columns and abs(atom.offset) <= FARTHEST
        require(known and inside, f"the template {template.name[:40]!r} reads what does not exist")
