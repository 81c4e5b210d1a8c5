"""The items of a JSON file: one on each line, or all in one array."""

import json
import re
from collections.abc import Iterator

from structeg.io.lines import Lines
from structeg.io.state import Json
from structeg.text.rules import Verdict
from structeg.text.tags import Span

BLANK = object()  # stands for an empty line
_VERDICT_KEYS = "broken_rules", "enforced_rules"
_BETWEEN = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder()


def json_line(record: object) -> str:
    line = json.dumps(record, ensure_ascii=False)
    # Lone surrogates cannot be written as they are, and some readers end a line at U+2028.
    return (line if line.isprintable() else json.dumps(record)) + "\n"


def with_verdict(record: object, verdict: Verdict) -> object:
    """Name in a record the broken and the enforced rules, in place of those of an earlier prediction."""
    if not isinstance(record, dict) or (not any(verdict) and record.keys().isdisjoint(_VERDICT_KEYS)):
        return record
    kept = {key: value for key, value in record.items() if key not in _VERDICT_KEYS}
    return kept | {key: list(names) for key, names in zip(_VERDICT_KEYS, verdict) if names}


def entity_record(span: Span, text: str | None = None, confidence: float | None = None) -> Json:
    start, end, kind = span
    rounded = None if confidence is None else round(confidence, 6)
    record = {"start": start, "end": end, "type": kind, "text": text, "confidence": rounded}
    return {key: value for key, value in record.items() if value is not None}


class JsonItems:
    """This reads the items of a JSON file, and writes items back in the same form."""

    def __init__(self, lines: Lines) -> None:
        self.lines = lines
        head = lines.head()
        self.is_array = bool(head) and head[0].lstrip().startswith("[") and not self._begins_with_item(head)
        self._is_indented = bool(head) and head[0].strip() == "{"  # objects that take several lines each
        self._has_written = False

    def __iter__(self) -> Iterator[object]:
        """Yield the items. While one is read, messages name the line on which it begins."""
        return self._of_whole_text() if self.is_array or self._is_indented else self._of_lines()

    def first(self) -> object:
        """Peek at the first item without using it up. Return None if there is none, or if it is broken."""
        text = self.lines.peek_all() if self.is_array or self._is_indented else "".join(self.lines.head()[:1])
        try:
            return _DECODER.raw_decode(text.lstrip()[self.is_array :].lstrip())[0]
        except (ValueError, RecursionError):
            return None

    def written(self, item: object) -> str:
        if not self.is_array:
            return json_line(item)
        before = ",\n" if self._has_written else "[\n"
        self._has_written = True
        return before + json_line(item).removesuffix("\n")

    def ending(self) -> str:
        return ("\n]\n" if self._has_written else "[]\n") if self.is_array else ""

    def _begins_with_item(self, head: list[str]) -> bool:
        """Tell whether the first line is a pair, and so one of JSON Lines."""
        try:
            first = json.loads(head[0])
        except (ValueError, RecursionError):
            return False
        is_pair = len(first) == 2 and not isinstance(first[0], dict)
        return len(head) > 1 or (
            is_pair and (self.lines.is_stream or self.lines.name.lower().endswith((".jsonl", ".ndjson")))
        )

    def _of_lines(self) -> Iterator[object]:
        for line in self.lines:
            try:
                item = json.loads(line) if line.strip() else BLANK
            except (ValueError, RecursionError) as error:
                raise self.lines.error(f"JSON Lines has one object on each line, but: {error}") from None
            yield item

    def _of_whole_text(self) -> Iterator[object]:
        text = "\n".join(self.lines).rstrip()
        place = text.index("[") + 1 if self.is_array else 0
        counted = 0
        self.lines.number = 1
        self.lines.item = 0
        while True:
            place = _BETWEEN.match(text, place).end()  # type: ignore[union-attr]
            self.lines.number += text.count("\n", counted, place)
            counted = place
            if len(text) - place <= 1 and text[place:] == "]" * self.is_array:
                return
            self.lines.item += 1
            try:
                item, place = _DECODER.raw_decode(text, place)
            except (ValueError, RecursionError) as error:
                raise self.lines.error(f"this is no JSON array of objects: {error}") from None
            yield item
