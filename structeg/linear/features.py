"""Turns text into numbered attributes by templates."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, compress
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array, ranges, starts_of
from structeg.io.state import Json, ModelState, pack_strings, require
from structeg.linear import interning
from structeg.linear.interning import ATOMS, GROUP, SINGLE
from structeg.linear.matrix import Items
from structeg.linear.templates import FARTHEST, VIEWS, Template, views_of
from structeg.text.numbering import Encoded, Memo, Numbering

Columns = Sequence[Sequence[str | None]]  # One sentence: its tokens, then each feature column. None makes no attribute.
_CHUNK = 1 << 18  # Attributes looked up in one call.


class Column(NamedTuple):
    """One or more columns of all the sentences' tokens."""

    strings: Sequence[str | None]
    numbers: Array  # [tokens] or [tokens, columns]: places among the strings
    shares_words: bool = False  # whether the first column's strings follow its own


class Text(NamedTuple):
    """A text holds sentences as numbers. Each stands between margins, so that templates may look past its edges."""

    words: Array  # [places, columns]: rows of `views`
    views: Array  # each word's strings in the vocabulary; −1 for one that training never saw
    strings: int  # in the vocabulary
    margin: int
    lengths: Array
    tokens: Array  # the place of each token

    @property
    def firsts(self) -> Array:
        """The place of each sentence's first token."""
        return starts_of(self.lengths + 2 * self.margin)[:-1] + self.margin

    def places(self, skip: int = 0) -> Array:
        """Return anchors [items, 1] at each token but the first `skip` of a sentence."""
        return (ranges(self.firsts + skip, np.maximum(self.lengths - skip, 0)) if skip else self.tokens)[:, None]


class Anchors(NamedTuple):
    """A model gives a table's templates so many places in the text for each item, and then so many numbers."""

    places: int
    numbers: int = 0


class Table:
    """A table holds the attributes that one set of templates has made."""

    def __init__(self, templates: Sequence[Template], views: Sequence[str]) -> None:
        self.templates = list(templates)
        self._groups = Numbering().numbers(template.name for template in templates)
        atoms = Numbering.of(dict.fromkeys(atom for template in templates for atom in template.atoms))
        width = max((len(template.atoms) for template in templates), default=0)
        rows = [(a.anchor, a.offset, a.column, -1 if a.view == "number" else views.index(a.view)) for a in atoms]
        self._atoms = np.array(rows, np.int64).reshape(-1, 4)
        self._plans = np.full((len(templates), ATOMS + width), -1)
        for row, template in zip(self._plans, templates):
            row[ATOMS : ATOMS + len(template.atoms)] = atoms.numbers(template.atoms)
        singles = [n for n, t in enumerate(templates) if len(t.atoms) == 1 and t.atoms[0].view != "number"]
        self._plans[singles, SINGLE] = range(len(singles))
        self._plans[:, GROUP] = self._groups
        self._singles = np.zeros((0, len(singles)), np.int32)
        self.reset(np.empty((0, 1 + width), np.int32))

    def __len__(self) -> int:
        return self._count

    @property
    def keys(self) -> Array:
        return self._keys[: self._count]

    def reset(self, keys: Array, spare: int = 0) -> None:
        self._count = len(keys)
        self._keys = np.empty((len(keys) + max(spare, 1), keys.shape[1]), np.int32)
        self._keys[: len(keys)] = keys
        self._slots = np.full(1 << (2 * len(self._keys)).bit_length(), interning.EMPTY, np.int32)
        self._singles = self._singles[:0]
        if len(keys):
            interning.index(self.keys, self._slots)

    def look_up(self, text: Text, anchors: Array, grow: bool = False) -> Items:
        """Return the attributes of items whose anchors are the rows of `anchors`."""
        if grow:
            self._singles = self._singles[:0]  # It may say that an attribute does not exist.
        width = len(self._groups)
        counts = np.empty(len(anchors), np.int32)
        out = np.empty(len(anchors) * width, np.int32)
        used = 0
        step = _CHUNK // max(width, 1)
        for begin in range(0, len(anchors), step):
            chunk = np.ascontiguousarray(anchors[begin : begin + step], np.int64)
            if grow and self._count + len(chunk) * width > len(self._keys):
                self.reset(self.keys, self._count + len(chunk) * width)
            if len(singles := self._singles) <= text.strings:
                singles = np.zeros((1 + text.strings, singles.shape[1]), np.int32)
                singles[0] = interning.NO_SINGLE
                self._singles = singles
            table = self._keys, self._count, self._slots, singles
            self._count, added = interning.look_up(
                self._atoms, self._plans, text.words, text.views, chunk, *table, grow, counts[begin:], out[used:]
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
        reads_string = np.append(self._atoms[:, 3] >= 0, False)
        strings[self._groups, 1:] = reads_string[self._plans[:, ATOMS:]]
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
        self._views = sorted({atom.view for atom in atoms})
        self._margin = 1 + max((abs(atom.offset) for atom in atoms), default=0)
        self._numbered_margins = numbered_margins
        self.columns = 1 + max((atom.column for atom in atoms), default=0)
        self.vocabulary = Numbering()
        self._memo: Memo | None = None
        self.tables = {name: Table(group, self._views) for name, group in templates.items()}

    def read(self, sentences: Sequence[Columns], grow: bool = False) -> Text:
        lengths = np.array([len(sentence[0]) for sentence in sentences], np.int64)
        return self.read_columns(columns_of(sentences, self.columns), lengths, grow)

    def read_columns(self, columns: Sequence[Column], lengths: Array, grow: bool = False) -> Text:
        """Return the views of every token. They are computed once for each distinct word, and remembered."""
        memo = self._new_memo(grow) if grow or self._memo is None else self._memo
        self._memo = None if grow else memo
        strings = chain.from_iterable([column.strings for column in columns])
        rows, views = memo.look_up(strings, partial(self._describe, grow))
        places = np.empty(len(columns[0].numbers), np.int64)
        words = np.empty((len(places) + 2 * self._margin * len(lengths), self.columns), np.int32)
        done = used = 0
        for distinct, numbers, shares_words in columns:
            of_column = rows[used : used + len(distinct)]
            of_column = np.concatenate([of_column, rows]) if shares_words else of_column
            numbers = numbers if numbers.ndim == 2 else numbers[:, None]
            interning.lay_out(of_column, numbers, lengths, self._margin, done, words, places)
            done += numbers.shape[1]
            used += len(distinct)
        return Text(words, views, len(self.vocabulary), self._margin, lengths, places)

    def _new_memo(self, grow: bool) -> Memo:
        """Return a memo with rows for no word, for the places before a sentence, and for those after one."""
        steps = range(1, self._margin + 1)
        markers = ["<s>"] * self._margin + ["</s>"] * self._margin
        if self._numbered_margins:
            markers = [f"_B-{step}" for step in reversed(steps)] + [f"_B+{step}" for step in steps]
        numbers = np.insert(self.vocabulary.numbers(markers, grow), 0, -1)
        return Memo(numbers[:, None].repeat(len(self._views), 1))

    def _describe(self, grow: bool, words: list[str]) -> Array:
        strings = chain.from_iterable(views_of(words, self._views))
        return self.vocabulary.numbers(strings, grow).reshape(-1, len(words)).T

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
        features.vocabulary = saved_numbering(state, "strings")
        for name, table in features.tables.items():
            keys = state.array(name, np.int32, None, table.keys.shape[1])
            groups = len({template.name for template in table.templates})
            require((keys >= 0).all() and (keys[:, 0] < groups).all(), f"the keys of {name} do not fit its templates")
            strings = keys[table.string_places(keys)]
            require((strings < len(features.vocabulary)).all(), f"the keys of {name} do not fit its strings")
            table.reset(keys)
        return features


def columns_of(sentences: Sequence[Columns], count: int) -> list[Column]:
    """Join each of the sentences' first so many columns."""
    return [Column(*Encoded.of(chain.from_iterable(map(itemgetter(n), sentences)))) for n in range(count)]


def saved_numbering(state: ModelState, name: str) -> Numbering:
    strings = state.strings(name)
    numbering = Numbering.of(strings)
    require(len(numbering) == len(strings), f"{name} holds a string twice")
    return numbering


def _check_template(template: Template, anchors: Anchors, columns: int) -> None:
    for atom in template.atoms:
        usable = anchors.places + anchors.numbers if atom.view == "number" else anchors.places
        known = atom.view == "number" or atom.view in VIEWS
        inside = 0 <= atom.anchor < usable and 0 <= atom.column < columns and abs(atom.offset) <= FARTHEST
        require(known and inside, f"the template {template.name[:40]!r} reads what does not exist")
