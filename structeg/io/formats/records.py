"""Tokenised sentences: JSON objects, and plain text with a sentence on each line.

An object has `tokens`, and `tags`, `ner_tags` or `labels`. Its `weight` multiplies its loss in training, and `evaluate`
counts every row once. `fit` names the keys that it does not use. White space around a label is ignored.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from structeg.errors import InputError
from structeg.io.formats.base import (
    NUMERIC_SHARE,
    UNKNOWN,
    Format,
    Layout,
    Sentence,
    are_numbered,
    as_weight,
    check_length,
    depth_tags,
    inner_spans,
    tidy_label,
)
from structeg.io.formats.json_items import BLANK, JsonItems
from structeg.io.lines import Lines, Origin
from structeg.io.signals import is_signal
from structeg.io.state import Json
from structeg.text.hints import Hints, as_types, split_choices
from structeg.text.tags import Span

_WORD = re.compile("[^ \t]+")
_LABEL_KEYS = ("tags", "ner_tags", "labels")
_UNKNOWN_NUMBER = -100
_SAMPLE = 500  # rows that show what the tokens and the tags are
# These name a row or tell of its history, and say nothing about its labels.
_BOOKKEEPING = re.compile(
    r"(.*_)?(id|at|by)|_.*|meta|[Cc]omments?|annotator|lead_time|.*(_count|_annotations|_predictions)"
)
Record = Mapping[str, object]


def vectors_of(row: Record, layout: Layout) -> object:
    """What a row holds where it would hold a signal."""
    return row.get(str(layout.token_column or ("tokens" if "tokens" in row else "features")))


def row_weight(row: Record, read: Collection[object], origin: Origin) -> float:
    """The weight of a labelled row whose other keys of use are `read`. Training says which keys it does not use."""
    if origin.trains:
        known = {"weight", *map(str, read)}
        for key in row:
            if str(key) not in known and not _BOOKKEEPING.fullmatch(str(key)):
                origin.notice(f"the key {key!r:.40} is not used")
    weight = row.get("weight")
    return 1.0 if weight is None else origin.checking(as_weight, weight)


class TextFormat(Format):
    """Tokens between spaces. A prediction follows its token after a slash."""

    has_columns = False
    takes_notes = True

    def read(self, labelled: bool) -> Iterator[Sentence]:
        if labelled:
            raise InputError(f"{self.lines.name}: plain text has no labels, so it serves only for labelling")
        for line in self.lines:
            tokens = _WORD.findall(line)
            check_length(self.lines, len(tokens))
            yield Sentence([tokens], None, self.lines.number, len(tokens))

    def write(self, sentence: Sentence, labels: Sequence[str], notes: Sequence[str] | None = None) -> str:
        return " ".join(map("/".join, zip(sentence.inputs[0], labels, *([notes] if notes else [])))) + "\n"

    @classmethod
    def resembles(cls, head: Sequence[str], layout: Layout, labels: Sequence[str]) -> bool:
        return True

    def write_nested(self, sentence: Sentence, spans: Sequence[Span], depth: int) -> str:
        return " ".join(map("/".join, zip(sentence.inputs[0], *self._columns_of(sentence, spans, depth)))) + "\n"


class RecordParser:
    """Reads a sentence from an object of JSON Lines, or from a row like it."""

    def __init__(self, origin: Origin, layout: Layout) -> None:
        self.origin = origin
        self.layout = layout
        self.keys = [layout.token_column or "tokens", *layout.input_columns]

    def sentence(self, record: Record, labelled: bool) -> Sentence:
        length = len(self._list(record, self.keys[0], "token_column", None))
        check_length(self.origin, length)
        columns = []
        for key in self.keys:
            values = self._list(record, key, "feature_columns", length)
            columns.append([value if type(value) is str else self._as_text(value, key) for value in values])
        sentence = Sentence(columns, None, self.origin.number, length, record)
        if labelled:
            self.add_labels(sentence, record)
        return sentence

    def add_labels(self, sentence: Sentence, record: Record) -> None:
        origin = self.origin
        key = self.label_key(record)
        if origin.keeps:
            key = next((own for own in (str(key), *_LABEL_KEYS) if record.get(own) is not None), key)
        if origin.keeps and record.get(str(key)) is None:
            origin.notice(f"rows without the key {key!r} have nothing to keep")
            sentence.labels = [None] * sentence.length
            return
        tags = self._list(record, key, "label_column", sentence.length)
        sentence.labels, choices = origin.checking(lambda tags: split_choices(tags, self._label), tags)
        types = origin.checking(as_types, record.get("types"))
        if choices or types is not None:
            sentence.hints = Hints(choices, types)
        inner = self.layout.inner_columns
        sentence.weight = row_weight(record, [*self.keys, key, "types", *inner], origin)
        if inner:
            deeper = [self.tags(record, sentence.length, name) for name in inner]
            sentence.untagged = origin.checking(lambda deeper: inner_spans(sentence.labels, deeper), deeper)

    def label_key(self, record: Record) -> int | str:
        return self.layout.label_column or next((key for key in _LABEL_KEYS if key in record), "tags")

    def tags(self, record: Record, length: int, key: int | str | None = None) -> list[str | None]:
        """Each a single one."""
        tags = self._list(record, key or self.label_key(record), "label_column", length)
        return self.origin.checking(lambda tags: list(map(self._label, tags)), tags)

    def _list(self, record: Record, key: int | str, option: str, length: int | None) -> list[object]:
        if not isinstance(values := record.get(str(key)), list):
            raise self.origin.error(f"the object has no list named {key!r}; name one with {self.origin.prefix}{option}")
        if length is not None and len(values) != length:
            raise self.origin.error(f"there are {length} tokens but {len(values)} {key}")
        return values

    def _as_text(self, value: object, key: int | str) -> str:
        return self.origin.checking(lambda value: _text(value, key), value)

    def _label(self, tag: object) -> str | None:
        names = self.layout.label_names
        tag = tidy_label(tag) if isinstance(tag, str) else tag
        if isinstance(tag, str) and not tag.strip():
            raise InputError("a tag is empty")
        if tag is None or tag in (_UNKNOWN_NUMBER, self.layout.unknown_label):
            return None
        if isinstance(tag, int) and names:
            if not 0 <= tag < len(names):
                raise InputError(f"tag {tag} has no name among the {len(names)} label_names")
            return tidy_label(names[tag])
        return _text(tag, "tags")


def learned_from_records(layout: Layout, sentences: Sequence[Sentence], origin: Origin) -> Layout:
    """Note whether the tags of these rows are strings. Refuse to train on tokens that are numbers, unless asked to."""
    records = [sentence.source for sentence in sentences[:_SAMPLE] if isinstance(sentence.source, Mapping)]
    if not origin.trains or not records:
        return layout
    tokens = [token for record in records for token in record.get("tokens") or ()]
    if layout.token_column is None and sum(type(token) in (int, float) for token in tokens) > NUMERIC_SHARE * len(
        tokens
    ):
        raise InputError(
            f"{origin.name}: the tokens are numbers; give a signal as an array [steps, features], and words as strings"
        )
    parser = RecordParser(origin, layout)
    tags = [tag for record in records for tag in record.get(str(parser.label_key(record))) or ()]
    return with_label_form(layout, tags)


def with_label_form(layout: Layout, tags: Iterable[object]) -> Layout:
    """Return the layout that knows whether these tags were given as strings."""
    return replace(layout, has_text_labels=any(isinstance(tag, str) and tag != UNKNOWN for tag in tags))


def _text(value: object, key: int | str) -> str:
    if not isinstance(value, str | int | float) or value != value:  # pandas has NaN for what is missing.
        raise InputError(f"{key} must hold strings, got {value!r:.40}")
    return str(value)


class JsonFormat(Format):
    """Objects with `tokens` and `tags`. Predictions go to `tags`, and what was there to `gold_tags`."""

    parser = RecordParser
    takes_notes = True
    has_depths = True

    def __init__(self, lines: Lines, layout: Layout) -> None:
        super().__init__(lines, layout)
        self.items = JsonItems(lines)

    def read(self, labelled: bool) -> Iterator[Sentence]:
        parser = self.parser(self.lines, self.layout)
        for item in self.items:
            if item is BLANK:
                yield Sentence([[]] * len(parser.keys), [], self.lines.number, 0)
            elif isinstance(item, dict):
                yield parser.sentence(item, labelled)
            elif isinstance(item, list) and len(item) == 2:
                yield parser.sentence({str(parser.keys[0]): item[0], str(parser.label_key({})): item[1]}, labelled)
            else:
                raise self.lines.error("JSON Lines has one object on each line, but this is no object")

    def write(self, sentence: Sentence, labels: Sequence[str], notes: Sequence[str] | None = None) -> str:
        if sentence.source is None:
            return "\n"
        record = self.with_tags(sentence.source, labels)
        return self.items.written(record if notes is None else record | {"confidences": list(map(float, notes))})

    def write_nested(self, sentence: Sentence, spans: Sequence[Span], depth: int) -> str:
        return "\n" if sentence.source is None else self.items.written(self.with_spans(sentence, spans, depth))

    def learned_layout(self, sentences: Sequence[Sentence]) -> Layout:
        return learned_from_records(self.layout, sentences, self.lines)

    def ending(self) -> str:
        return self.items.ending()

    def with_spans(self, sentence: Sentence, spans: Sequence[Span], depth: int) -> Json:
        """The outermost go to `tags`, and the others to `tags_2`, `tags_3` and so on."""
        outer, *deeper = depth_tags(spans, sentence.length, depth)
        record = self.with_tags(sentence.source, outer)
        for number, tags in enumerate(deeper, 2):
            if (key := f"tags_{number}") in record:
                record.setdefault(f"gold_{key}", record[key])
            record[key] = tags
        return record

    @classmethod
    def takes(cls, item: object, layout: Layout) -> bool:
        """Also a file that is broken or empty, to say so."""
        return item is None or (isinstance(item, Mapping) and not is_signal(vectors_of(item, layout)))

    def with_tags(self, record: Json, labels: Sequence[str]) -> Json:
        numbered = are_numbered(labels, self.layout)
        gold = {"gold_tags": record["tags"]} if "tags" in record and "gold_tags" not in record else {}
        return record | gold | {"tags": list(map(int, labels)) if numbered else list(labels)}
