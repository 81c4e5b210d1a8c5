"""Tokenised sentences: JSON objects, and plain text with a sentence on each line.

An object has `tokens`, and `tags`, `ner_tags` or `labels`. Its `weight` multiplies its loss in training, and `evaluate`
counts every row once. `fit` names the keys that it does not use. White space around a label is ignored.

GLiNER's objects have `tokenized_text`, and under `ner` each entity's first token, its last token and its type.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import cast

from structeg.errors import InputError, option
from structeg.io.cells import is_signal
from structeg.io.formats.base import NUMERIC_SHARE, Format, as_weight, check_length, depth_tags, inner_spans, set_spans
from structeg.io.formats.json_items import BLANK, JsonItems, with_verdict
from structeg.io.layout import UNKNOWN, Layout, are_numbered, tidy_label
from structeg.io.lines import Lines, Origin
from structeg.io.sentences import Inputs, Prediction, Purpose, Sentence
from structeg.io.state import Json
from structeg.text.hints import Hints, as_types, split_choices

_WORD = re.compile("[^ \t]+")
_LABEL_KEYS = ("tags", "ner_tags", "labels")
_GLINER_TOKENS = "tokenized_text"
_GLINER_ENTITIES = "ner"
_UNKNOWN_NUMBER = -100
_SAMPLE = 500  # rows that show what the tokens and the tags are
# These name a row or tell of its history, and say nothing about its labels.
_BOOKKEEPING = re.compile(
    r"(.*_)?(id|at|by)|_.*|meta|[Cc]omments?|annotator|lead_time|.*(_count|_annotations|_predictions)"
)
Record = Mapping[str, object]


def vectors_of(row: Record, layout: Layout) -> object:
    """Return the row's value under the key that would hold a signal."""
    return row.get(str(layout.token_column or ("tokens" if "tokens" in row else "features")))


def row_weight(row: Record, read: Collection[object], origin: Origin, purpose: Purpose) -> float:
    """Return a labelled row's weight. In training, also report its keys that are not among those `read`."""
    if purpose is Purpose.TRAIN:
        known = {"weight", *map(str, read)}
        for key in row:
            if str(key) not in known and not _BOOKKEEPING.fullmatch(str(key)):
                origin.notice(f"the key {key!r:.40} is not used")
    weight = row.get("weight")
    return 1.0 if weight is None else origin.checking(as_weight, weight)


class TextFormat(Format):
    """Each line is a sentence, with spaces between its tokens. A prediction follows its token after a slash."""

    has_columns = False
    takes_notes = True
    answers_each_line = True

    def read(self) -> Iterator[Sentence]:
        if self.labelled:
            raise InputError(f"{self.lines.name}: plain text has no labels, so it serves only for labelling")
        for line in self.lines:
            tokens = _WORD.findall(line)
            check_length(self.lines, len(tokens))
            yield Sentence([tokens], self.lines.number, len(tokens))

    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        columns = self._tag_columns(sentence, prediction, prediction.depth)
        return " ".join(map("/".join, zip(sentence.words, *columns, *prediction.notes))) + "\n"

    @classmethod
    def resembles(cls, head: Sequence[str], layout: Layout, labels: Sequence[str]) -> bool:
        return True


class RecordParser:
    """Reads a sentence from an object of JSON Lines, or from a row like it."""

    def __init__(self, origin: Origin, layout: Layout, purpose: Purpose = Purpose.SCORE) -> None:
        self.origin = origin
        self.purpose = purpose
        self.layout = layout
        self.keys = [layout.token_column or "tokens", *layout.input_columns]

    def sentence(self, record: Record) -> Sentence:
        length = len(self._list(record, self.keys[0], "data.token_column", None))
        check_length(self.origin, length)
        sentence = Sentence(self._inputs(record, length), self.origin.number, length, record)
        if self.purpose is not Purpose.LABEL:
            self.add_labels(sentence, record)
        return sentence

    def add_labels(self, sentence: Sentence, record: Record) -> None:
        origin = self.origin
        key = self.label_key(record)
        if self.purpose is Purpose.KEEP:
            key = next((name for name in (str(key), *_LABEL_KEYS) if record.get(name) is not None), key)
            if record.get(str(key)) is None:
                origin.notice(f"rows without the key {key!r} have nothing to keep")
                sentence.labels = [None] * sentence.length
                return
        tags = self._list(record, key, "data.label_column", sentence.length)
        sentence.labels, choices = origin.checking(lambda tags: split_choices(tags, self._label), tags)
        types = origin.checking(as_types, record.get("types"))
        if choices or types is not None:
            sentence.hints = Hints(choices, types)
        inner = self.layout.inner_columns
        sentence.weight = row_weight(record, [*self.keys, key, "types", *inner], origin, self.purpose)
        if inner:
            deeper = [self.tags(record, sentence.length, name) for name in inner]
            sentence.untagged = origin.checking(lambda deeper: inner_spans(sentence.labels, deeper), deeper)

    def label_key(self, record: Record) -> int | str:
        return self.layout.label_column or next((key for key in _LABEL_KEYS if key in record), "tags")

    def tags(self, record: Record, length: int, key: int | str | None = None) -> list[str | None]:
        """Read one plain tag for each token, where lists and dicts of choices are not allowed."""
        tags = self._list(record, key or self.label_key(record), "data.label_column", length)
        return self.origin.checking(lambda tags: list(map(self._label, tags)), tags)

    def _inputs(self, record: Record, length: int) -> Inputs:
        """Return the columns of strings, or the dicts of attributes that examples in memory may have."""
        if self.layout.format == "crfsuite":
            return cast(Inputs, record["tokens"])
        columns = ((key, self._list(record, key, "data.feature_columns", length)) for key in self.keys)
        return [[cell if type(cell) is str else self._as_text(cell, key) for cell in cells] for key, cells in columns]

    def _list(self, record: Record, key: int | str, setting: str, length: int | None) -> list[object]:
        if not isinstance(values := record.get(str(key)), list):
            raise self.origin.error(f"the object has no list named {key!r}; name one with {option(setting)}")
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
    if not records:
        return layout
    tokens = [token for record in records for token in record.get("tokens") or ()]
    numbers = sum(type(token) in (int, float) for token in tokens)
    if layout.token_column is None and numbers > NUMERIC_SHARE * len(tokens):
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
    """Each object has `tokens` and `tags`. Predictions go to `tags`, and what was there to `gold_tags`."""

    has_depths = True
    answers_each_line = True

    def __init__(self, lines: Lines, layout: Layout, purpose: Purpose) -> None:
        super().__init__(lines, layout, purpose)
        self.items = JsonItems(lines)

    @classmethod
    def takes(cls, item: object, layout: Layout) -> bool:
        """Take any object that holds no signal. A file that is broken or empty is taken too, to say so."""
        return item is None or (isinstance(item, Mapping) and not is_signal(vectors_of(item, layout)))

    @classmethod
    def read_row(cls, row: object, origin: Origin, layout: Layout, purpose: Purpose) -> Iterable[Sentence]:
        parser = cls._parser(origin, layout, purpose)
        if isinstance(row, list) and len(row) == 2:
            row = {str(parser.keys[0]): row[0], str(parser.label_key({})): row[1]}
        if not isinstance(row, Mapping):
            raise origin.error("JSON Lines has one object on each line, but this is no object")
        return [parser.sentence(row)]

    def read(self) -> Iterator[Sentence]:
        for item in self.items:
            if item is BLANK:
                yield Sentence([[]] * (1 + len(self.layout.input_columns)), self.lines.number, 0)
            else:
                yield from self.read_row(item, self.lines, self.layout, self.purpose)

    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        if sentence.source is None:
            return "\n"
        return self.items.written(with_verdict(self._labelled_record(sentence, prediction), prediction.verdict))

    def learned_layout(self, sentences: Sequence[Sentence]) -> Layout:
        is_training = self.purpose is Purpose.TRAIN
        return learned_from_records(self.layout, sentences, self.lines) if is_training else self.layout

    def ending(self) -> str:
        return self.items.ending()

    @classmethod
    def _parser(cls, origin: Origin, layout: Layout, purpose: Purpose) -> RecordParser:
        return RecordParser(origin, layout, purpose)

    def _labelled_record(self, sentence: Sentence, prediction: Prediction) -> Json:
        """Put the tags under `tags`. Those of deeper entities go to `tags_2`, `tags_3` and so on."""
        if sentence.source is None:
            return super()._labelled_record(sentence, prediction)
        if prediction.tags is None:
            outer, *deeper = depth_tags(prediction.spans, sentence.length, prediction.depth)
        else:
            outer, deeper = list(prediction.tags), []
        columns = {"tags": list(map(int, outer)) if are_numbered(outer, self.layout) else outer}
        record = dict(sentence.source_as(dict))
        for key, tags in (columns | {f"tags_{number}": tags for number, tags in enumerate(deeper, 2)}).items():
            if key in record:
                record.setdefault(f"gold_{key}", record[key])
            record[key] = tags
        return record


class _GlinerParser(RecordParser):
    def add_labels(self, sentence: Sentence, record: Record) -> None:
        is_open = self.purpose is Purpose.KEEP
        items = record.get(_GLINER_ENTITIES, [] if is_open else None)
        if not isinstance(items, list | tuple):
            raise self.origin.error(f"the object has no list named {_GLINER_ENTITIES!r}")
        spans = []
        for item in items:
            is_triple = isinstance(item, list | tuple) and list(map(type, item)) == [int, int, str]
            if not (is_triple and 0 <= item[0] <= item[1] < sentence.length):
                message = f"an entity must be [first token, last token, type] within the {sentence.length} tokens"
                raise self.origin.error(f"{message}, got {item!r:.60}")
            spans.append((item[0], item[1] + 1, tidy_label(item[2])))
        set_spans(sentence, spans, is_open)
        sentence.weight = row_weight(record, [_GLINER_TOKENS, _GLINER_ENTITIES], self.origin, self.purpose)


class GlinerFormat(JsonFormat):
    has_columns = False
    has_depths = False
    makes_tags = True
    answers_each_line = False

    @classmethod
    def takes(cls, item: object, layout: Layout) -> bool:
        return isinstance(item, Mapping) and _GLINER_TOKENS in item and layout.label_column in (None, _GLINER_ENTITIES)

    @classmethod
    def _parser(cls, origin: Origin, layout: Layout, purpose: Purpose) -> RecordParser:
        return _GlinerParser(origin, replace(layout, token_column=_GLINER_TOKENS), purpose)

    def _labelled_record(self, sentence: Sentence, prediction: Prediction) -> Json:
        record = sentence.source_as(dict)
        gold = {f"gold_{_GLINER_ENTITIES}": record[_GLINER_ENTITIES]} if _GLINER_ENTITIES in record else {}
        return gold | record | {_GLINER_ENTITIES: [[begin, end - 1, kind] for begin, end, kind in prediction.spans]}
