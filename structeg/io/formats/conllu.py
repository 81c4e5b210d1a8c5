"""CoNLL-U and CoNLL-U Plus, with the suffixes conllu and conllup.

The token is `form`. The label is `upos`, or the last field if there are more than ten. A column option takes a field's
name, or `misc.KEY` or `feats.KEY`. `_` is unknown, except in FEATS and MISC. All but the predictions is written back
unchanged.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from structeg.errors import InputError, option
from structeg.io.formats.base import NEW_DOCUMENT, NOTE, Block, Format
from structeg.io.layout import Layout
from structeg.io.lines import Lines
from structeg.io.sentences import Prediction, Purpose, Sentence
from structeg.text.tags import OUTSIDE

FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
EMPTY = "_"
_KEYED = ("feats", "misc")  # There, "_" is a value, and elsewhere it is unknown.
_WORD = re.compile(r"\d+(\t[^\t]*){9,}")
_NO_WORD = re.compile(r"#|\d+[-.]\d+\t")
_NAMES = re.compile(r"# *global\.columns *=(.*)")
_KEYED_TAG = re.compile(r"(?:^|\|)(\w+)=[BI]-")


class Field(NamedTuple):
    place: int
    key: str | None = None  # in FEATS or MISC
    is_sorted: bool = False  # whether its keys must stand in order, as those of FEATS

    def read(self, fields: Sequence[str]) -> str:
        if self.key is None:
            return fields[self.place]
        items = (item.partition("=") for item in fields[self.place].split("|"))
        return next((value for key, _, value in items if key == self.key), EMPTY)

    def with_value(self, old: str, value: str) -> str:
        if self.key is None:
            return value
        items = {item.partition("=")[0]: item for item in old.split("|") if item != EMPTY}
        items[self.key] = "" if value == EMPTY else f"{self.key}={value}"
        keys = sorted(items, key=str.lower) if self.is_sorted else items
        return "|".join(items[key] for key in keys if items[key]) or EMPTY


class ConlluFormat(Format):
    """A sentence's `source` is its lines, its words' fields by line, and whether a blank line follows."""

    names: Sequence[str] = ()  # of the fields, once the first lines are read

    def read(self) -> Iterator[Sentence]:
        for sentence in self._sentences():
            if self.labelled:
                lines, words, _ = sentence.source_as(Block)
                comments = lines[: next(iter(words), 0)]
                self._add_labels(sentence, [self._fields[-1].read(fields) for fields in words.values()], comments)
                sentence.labels = [None if self._is_unknown(tag) else tag for tag in sentence.labels]
            yield sentence

    def _sentences(self) -> Iterator[Sentence]:
        """Give the sentences without their labels."""
        for first, block, closed in self.lines.blocks():
            self.names = self.names or _names_in(block)
            words = self._words(first, block)
            comments = block[: next(iter(words), 0)]
            inputs = self._fields[:-1] if words else [Field(0)] * (1 + len(self.layout.input_columns))
            columns = [list(map(field.read, words.values())) for field in inputs]
            sentence = Sentence(columns, first + len(comments), len(words), Block(block, words, closed))
            sentence.opens_document = any(map(NEW_DOCUMENT.match, comments))
            yield sentence

    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        tags = self._flat_tags(prediction)
        return rewritten(sentence, {self._fields[-1]: tags} if sentence.length else {})

    def learned_layout(self, sentences: Sequence[Sentence]) -> Layout:
        """Return the layout to keep. If a key is O on some words, it is unknown on words that lack it."""
        place, key, _ = self._fields[-1]
        labels = {label for sentence in sentences for label in sentence.labels if label}
        if key is None and self.names[place] in _KEYED and (found := _KEYED_TAG.search("|".join(sorted(labels)))):
            remedy = f"{option('data.label_column')} {self.names[place]}.{found[1]}"
            raise InputError(f"{self.lines.name}: the tags are under a key; give {remedy}")
        if key and OUTSIDE in labels and EMPTY in labels:
            for sentence in sentences:
                sentence.labels = [None if label == EMPTY else label for label in sentence.labels]
        return self.layout

    @classmethod
    def has_signature(cls, lines: Lines, layout: Layout) -> bool:
        head = lines.head()
        is_expected = layout.format == "conllu" or (layout.format is None and layout.token_column is None)
        has_words = any(_WORD.fullmatch(line.rstrip()) and line.startswith("1\t") for line in head)
        return is_expected and (has_words or bool(head and _NAMES.match(head[0])))

    @classmethod
    def resembles(cls, head: Sequence[str], layout: Layout, labels: Sequence[str]) -> bool:
        return not head or bool(NOTE.match(head[0])) or any(line.count("\t") > 5 for line in head)

    def _words(self, first: int, block: list[str]) -> dict[int, list[str]]:
        words: dict[int, list[str]] = {}
        for n, line in enumerate(block):
            if _NO_WORD.match(line):
                continue
            words[n] = fields = line.split("\t")
            if len(fields) != len(self.names):
                message = f"CoNLL-U has {len(self.names)} fields between tabs, but here are {len(fields)}"
                raise self.lines.error(message, first + n)
            if self.names[0] == "id" and fields[0].strip() != str(len(words)):
                message = f"expected word {len(words)}, got {fields[0][:20]!r}; a blank line must end each sentence"
                raise self.lines.error(message, first + n)
            if '""""' in fields[1:2]:  # A spreadsheet's way to save a quotation mark.
                fields[1] = '"'
        return words

    def _is_unknown(self, tag: str | None) -> bool:
        place, key, _ = self._fields[-1]
        is_value = self.names[place] in _KEYED and not (key and self.purpose is Purpose.KEEP)
        return not tag or (tag == EMPTY and not is_value)

    @cached_property
    def _fields(self) -> list[Field]:
        """The token, the feature columns and the label. That is the last of any further fields, or else UPOS."""
        layout = self.layout
        label = layout.label_column or ("upos" if self.names[-1] in FIELDS else -1)
        fields = list(map(self._field, (layout.token_column or "form", *layout.input_columns, label)))
        if any(field.place == fields[-1].place and field.key in (None, fields[-1].key) for field in fields[:-1]):
            raise InputError(f"the column {self.names[fields[-1].place]} would be both the label and an input")
        return fields

    def _field(self, column: int | str) -> Field:
        name, dot, key = str(column).partition(".")
        if dot and name.lower() in _KEYED:
            return Field(self._place_among(self.names, name), key, is_sorted=name.lower() == "feats")
        return Field(self._place_among(self.names, column))


def _names_in(block: Sequence[str]) -> Sequence[str]:
    """Return the names of a sentence's fields. Fields after the tenth that have no name go by their number."""
    for line in block:
        if named := _NAMES.match(line):
            return named[1].lower().split()
        if not _NO_WORD.match(line):
            return [*FIELDS, *map(str, range(len(FIELDS) + 1, line.count("\t") + 2))]
    return ()


def rewritten(sentence: Sentence, changes: Mapping[Field, Sequence[object]]) -> str:
    """Return the sentence's lines, with new values in some fields of its words."""
    block = sentence.source_as(Block)
    lines = {}
    for t, n in enumerate(block.rows):
        fields = block.lines[n].split("\t")
        for field, values in changes.items():
            fields[field.place] = field.with_value(fields[field.place], str(values[t]))
        lines[n] = "\t".join(fields)
    return block.with_lines(lines)
