"""Formats with a sentence on each line: JSON Lines and plain text."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from structeg.data.formats.base import Format, Layout, Sentence
from structeg.errors import InputError

_WORD = re.compile("[^ \t]+")
_LABEL_KEYS = ("tags", "ner_tags", "labels")
_UNKNOWN_NUMBER = -100


def json_line(record: dict[str, Any]) -> str:
    line = json.dumps(record, ensure_ascii=False)
    # Lone surrogates cannot be written as they are, and some readers end a line at U+2028.
    return (line if line.isprintable() else json.dumps(record)) + "\n"


class TextFormat(Format):
    """Tokens between spaces. A prediction follows its token after a slash."""

    takes_notes = True

    def read(self, labelled: bool) -> Iterator[Sentence]:
        if labelled:
            raise InputError(f"{self.lines.name}: plain text has no labels, so it serves only for labelling")
        for line in self.lines:
            tokens = _WORD.findall(line)
            self._check_length(len(tokens))
            yield Sentence([tokens], None, self.lines.number, len(tokens))

    def write(self, sentence: Sentence, labels: Sequence[str], notes: Sequence[str] | None = None) -> str:
        return " ".join(map("/".join, zip(sentence.inputs[0], labels, *([notes] if notes else [])))) + "\n"


class JsonFormat(Format):
    """Objects with `tokens` and `tags`. Predictions go to `tags`, and what was there to `gold_tags`."""

    takes_notes = True

    def read(self, labelled: bool) -> Iterator[Sentence]:
        layout = self.layout
        keys = [layout.token_column or "tokens", *layout.feature_columns]
        for line in self.lines:
            if not line.strip():
                yield Sentence([[]] * len(keys), [], self.lines.number, 0)
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise self.lines.error(f"JSON Lines has one object on each line, but: {error}") from None
            if not isinstance(record, dict):
                raise self.lines.error("JSON Lines has one object on each line, but this is no object")
            length = len(self._list(record, keys[0], "token_column", None))
            self._check_length(length)
            columns = [[self._text(v, key) for v in self._list(record, key, "feature_columns", length)] for key in keys]
            labels = None
            if labelled:
                key = layout.label_column or next((key for key in _LABEL_KEYS if key in record), "tags")
                labels = [self._label(tag) for tag in self._list(record, key, "label_column", length)]
            yield Sentence(columns, labels, self.lines.number, length, record)

    def write(self, sentence: Sentence, labels: Sequence[str], notes: Sequence[str] | None = None) -> str:
        if sentence.source is None:
            return "\n"
        record = self.with_tags(sentence.source, labels)
        return json_line(record if notes is None else record | {"confidences": list(map(float, notes))})

    @classmethod
    def resembles(cls, head: Sequence[str], layout: Layout, labels: Sequence[str]) -> bool:
        return bool(head) and head[0].lstrip().startswith('{"')

    def with_tags(self, record: dict[str, Any], labels: Sequence[str]) -> dict[str, Any]:
        numbered = all(label.isascii() and label.isdecimal() and str(int(label)) == label for label in labels)
        gold = {"gold_tags": record["tags"]} if "tags" in record else {}
        return record | gold | {"tags": list(map(int, labels)) if numbered else list(labels)}

    def _list(self, record: dict[str, Any], key: Any, option: str, length: int | None) -> list[Any]:
        if not isinstance(record.get(key), list):
            raise self.lines.error(f"the object has no list named {key!r}; name one with {self.lines.prefix}{option}")
        if length is not None and len(record[key]) != length:
            raise self.lines.error(f"there are {length} tokens but {len(record[key])} {key}")
        return record[key]

    def _text(self, value: Any, key: Any) -> str:
        if not isinstance(value, str | int | float):
            raise self.lines.error(f"{key} must hold strings, got {value!r:.40}")
        return str(value)

    def _label(self, tag: Any) -> str | None:
        names = self.layout.label_names
        if tag is None or tag in (_UNKNOWN_NUMBER, self.layout.unknown_label):
            return None
        if isinstance(tag, int) and names:
            if not 0 <= tag < len(names):
                raise self.lines.error(f"tag {tag} has no name among the {len(names)} label_names")
            return names[tag]
        if tag == "":
            raise self.lines.error("a tag is empty")
        return self._text(tag, "tags")
