"""JSON with a text and its spans, as an array or with one record on each line.

    doccano       {"text": ..., "label": [[start, end, type]]}, or `entities` with `start_offset` and `end_offset`
    Prodigy       {"text": ..., "spans": [{"start": ..., "end": ..., "label": ...}], "answer": "accept"}
    Label Studio  JSON or JSON-MIN. Of several annotations the ground truth counts, or else the last.
    spaCy         [text, {"entities": [[start, end, type]]}]
    CLUENER       {"text": ..., "label": {type: {text: [[first character, last character]]}}}
    structeg      what `label` writes for raw text, whose offsets count from the file's beginning

A span may also be {"span": [start, end], "type": ...}. Texts that were rejected, skipped or never annotated are left
out. `label` moves the spans that a record had to a key such as `gold_label`, and gives Label Studio `predictions`.

Prodigy's yes-or-no tasks leave the rest of their text unknown. A rejected span is not an entity of that type, and a
tagger learns that none begins at the span's first word.

In training, a span that cuts a token splits it. `evaluate` cuts text as `label` does, so there such a span is missed.
White space at a span's edge is trimmed. Of spans that overlap, a tagger learns the longer, or else the earlier.

Tools count an emoji as one or two, and a CRLF as two or one. The spans' quoted text decides which. Next comes the
option `offsets`, and then the one count that puts the file's spans on whole tokens. `label` counts as a record's own
spans do, or else as the training data did.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import index
from typing import ClassVar, cast

from structeg.errors import InputError, option
from structeg.io.formats.annotations import Mark, Text, located, sentences_of, usual_counting
from structeg.io.formats.json_items import entity_record
from structeg.io.formats.records import Record, row_weight
from structeg.io.layout import UNKNOWN, Layout, tidy_label
from structeg.io.lines import Origin
from structeg.io.sentences import Purpose, Sentence
from structeg.io.state import Json
from structeg.text.hints import as_types
from structeg.text.offsets import Counting, counting_matters

_SPAN_KEYS = ("label", "labels", "entities", "spans", "annotations", "completions", "ner")
_TEXT_KEYS = ("text", "data", "sentence")
_CONTROLS = ("from_name", "to_name")
_OF_TOOLS = ("text", "data", "tokens", "answer", "drafts", "predictions", "file_upload", "project", "types")
_OF_PASSAGES = {"file": str, "start": int, "end": int, "sentence": str}
_MISSING_IN_SPACY = "-"
_SKIPPED = "texts that were rejected, skipped or never annotated are left out"


def as_span_record(example: object, layout: Layout) -> Record | None:
    """Make a record of a row with a text, or of a pair of a text and its spans. Return None for anything else."""
    if isinstance(example, tuple | list) and len(example) == 2 and isinstance(example[0], str):
        spans = example[1].get("entities") if isinstance(example[1], Mapping) else example[1]
        if isinstance(spans, list | tuple) and not any(isinstance(span, str | int) for span in spans):
            return {str(layout.token_column or "text"): example[0], str(layout.label_column or "label"): list(spans)}
    return example if isinstance(example, Mapping) and _holds_text(example, layout) else None


def _holds_text(record: Record, layout: Layout) -> bool:
    """Tell whether it holds a text, and not a list of tokens."""
    tokens = record.get(str(layout.token_column or "tokens"))
    if isinstance(tokens, Sequence) and not isinstance(tokens, str) and not any(isinstance(t, Mapping) for t in tokens):
        return False
    has_text = "text" in record or isinstance(record.get("data"), str | Mapping)
    return isinstance(tokens, str) or has_text or _is_passage(record)


def _is_passage(record: Record) -> bool:
    """Tell whether it is a sentence of a raw file, with its place there."""
    return "text" not in record and all(type(record.get(key)) is kind for key, kind in _OF_PASSAGES.items())


@dataclass
class SpanRecord:
    """One text with its spans, as doccano writes it. A subclass adds what is particular to another tool."""

    record: Record
    layout: Layout
    origin: Origin
    usual_key: ClassVar[str] = "label"  # for spans, in a record that has none yet
    tools_keys: ClassVar[Collection[str]] = _OF_TOOLS  # which training does not report as unused

    def sentences(self, purpose: Purpose) -> Iterator[Sentence]:
        whole = Text(self._text(), self, identity={"id": self.record["id"]} if "id" in self.record else {})
        marks = None if purpose is Purpose.LABEL else self._marks()
        if marks is None and purpose in (Purpose.KEEP, Purpose.LABEL):
            self._choose_counting(whole)
            whole.is_open = True
            return sentences_of(whole, [] if purpose is Purpose.KEEP else None, self.layout, self.origin, purpose)
        if marks is None:
            self.origin.notice(_SKIPPED)
            return iter(())
        empty = [key for key, value in self.record.items() if value == []]
        read = [self._key, self.layout.token_column, *self.tools_keys, *empty]
        whole.weight = row_weight(self.record, read, self.origin, purpose)
        whole.types = self.origin.checking(as_types, self.record.get("types"))
        whole.is_open = purpose is Purpose.KEEP or self._is_question
        return sentences_of(whole, located(whole, marks, self.layout, self.origin), self.layout, self.origin, purpose)

    def with_predictions(self, whole: Text, confidence: bool) -> object:
        """Return the record with the text's predicted spans, in its tool's dialect."""
        places = whole.counting.counted(whole.text, [place for found in whole.found for place in found[:2]])
        marks = [
            Mark(self._first + start, self._first + end, found.label, whole.text[found.start : found.end])
            for found, start, end in zip(whole.found, places[::2], places[1::2])
        ]
        return self._with_marks(marks, [round(found.confidence, 6) for found in whole.found] if confidence else None)

    def countings(self) -> Collection[Counting]:
        """Return the ways of counting offsets that fit the record's spans, as far as those show."""
        whole = Text(self._text())
        if counting_matters(whole.text):
            with suppress(InputError):
                located(whole, self._marks() or [], self.layout, self.origin)
        return whole.countings

    def controls(self) -> list[str]:
        """Return the names that Label Studio's predictions must repeat."""
        return []

    # Reading.

    @property
    def _first(self) -> int:
        """The offset of its text's first character."""
        return 0

    @property
    def _is_question(self) -> bool:
        """Whether the annotator judged its spans, and had no way to mark others."""
        return False

    @property
    def _is_annotated(self) -> bool:
        return self.record.get(self._key) is not None

    @property
    def _key(self) -> str:
        """The key of its spans."""
        held = (key for key in _SPAN_KEYS if isinstance(self.record.get(key), list))
        return str(self.layout.label_column or next(held, self.usual_key))

    def _text(self) -> str:
        return self._text_in(self.record)

    def _text_in(self, holder: Record) -> str:
        strings = [key for key, value in holder.items() if isinstance(value, str)]
        only = strings[0] if len(strings) == 1 and "text" not in holder else "text"
        key = str(self.layout.token_column or next((key for key in _TEXT_KEYS if key in strings), only))
        if key not in holder:
            remedy = f"name one with {option('data.token_column')}"
            raise self.origin.error(f"the object has no string named {key!r}; {remedy}")
        if not isinstance(text := holder[key], str):
            raise self.origin.error(f"{key} must be a string, got {'null' if text is None else repr(text):.40}")
        return text

    def _marks(self) -> list[Mark] | None:
        """Return its spans, or None if nobody has annotated the text."""
        return self._marks_in(self.record.get(self._key) or []) if self._is_annotated else None

    def _marks_in(self, items: object) -> list[Mark]:
        if not isinstance(items, list):
            raise self._no_span(items)
        return [mark for item in items for mark in self._marks_of(item)]

    def _marks_of(self, item: object) -> Iterator[Mark]:
        """Read one span of the record, and yield a mark for each of its labels."""
        quote = None
        answer = self.record.get("answer")
        if isinstance(item, Mapping):
            answer = item.get("answer", answer)
            start, end = (item.get(name, item.get(f"{name}_offset")) for name in ("start", "end"))
            quote = item.get("text")
            if isinstance(pair := item.get("span"), list | tuple) and len(pair) == 2:
                (start, end), quote = pair, item.get("name", quote)
            label = next((item[key] for key in ("label", "labels", "type") if key in item), None)
        elif isinstance(item, list | tuple) and len(item) == 3:
            start, end, label = item
        else:
            raise self._no_span(item)
        if type(start) is not int or type(end) is not int:
            raise self._no_span(item)
        for given in label if isinstance(label, list) and label else [label]:
            if type(given) not in (str, int) or not str(given).strip():
                raise self._no_span(item)
            names = self.layout.label_names
            name = names[given] if isinstance(given, int) and 0 <= given < len(names) else str(given)
            name = UNKNOWN if answer == "ignore" or name == _MISSING_IN_SPACY else tidy_label(name)
            quoted = quote if isinstance(quote, str) else None
            yield Mark(start - self._first, end - self._first, name, quoted, is_rejected=answer == "reject")

    def _no_span(self, item: object) -> InputError:
        return self.origin.error(
            f'{self._key!r} must hold spans such as [0, 3, "PER"], or objects with a start, an end and a label, got '
            f"{item!r:.60}; {option('data.label_column')} names another key"
        )

    # Writing.

    def _choose_counting(self, whole: Text) -> None:
        """Have predictions count offsets as the record's spans do, or else as the training data did."""
        whole.counting = usual_counting(self.layout)
        if not counting_matters(whole.text):
            return
        try:
            marks = self._marks() or []
            located(whole, marks, self.layout, self.origin)
        except InputError:  # Spans that are not needed stop nothing.
            marks = []
        if not (marks or self.layout.offsets or self.layout.counting):
            self.origin.notice(
                f"offsets count emoji and CRLFs as Python does; for another count, give {option('data.offsets')}"
            )

    def _with_marks(self, marks: Sequence[Mark], scores: Sequence[float] | None) -> object:
        """Return the record with these spans. Those that it had move to a key that begins with `gold_`."""
        record = dict(self.record)
        key = self._key
        if key in record:
            record.setdefault(f"gold_{key}", record[key])
        if record.get("answer", "accept") != "accept":  # It was not about these spans.
            record["gold_answer"] = record.pop("answer")
        record[key] = self._items(marks)
        return record if scores is None else record | {"confidences": scores}

    def _items(self, marks: Sequence[Mark]) -> object:
        """Write the spans in the form of those that the record had."""
        earlier = self.record.get(f"gold_{self._key}") or self.record.get(self._key)
        form = earlier[0] if isinstance(earlier, list) and earlier else self._usual_form()
        return [self._item(form, number, mark) for number, mark in enumerate(marks)]

    def _usual_form(self) -> object:
        """Return a span in the form that its key suggests."""
        return {"entities": {"start_offset": 0}, "annotations": {"start_offset": 0}, "spans": {}}.get(self._key)

    def _item(self, form: object, number: int, mark: Mark) -> object:
        if not isinstance(form, Mapping):
            return [mark.start, mark.end, mark.label]
        if "start_offset" in form:
            return {"id": number, "label": mark.label, "start_offset": mark.start, "end_offset": mark.end}
        if "span" in form:
            return {"name": mark.quote, "span": [mark.start, mark.end], "type": mark.label}
        if "labels" in form:
            return _value(mark)
        return {"start": mark.start, "end": mark.end, "label": mark.label} | self._token_numbers(mark)

    def _token_numbers(self, mark: Mark) -> Json:
        """Number a mark's first and last token among the record's tokens, as Prodigy needs to show it."""
        covered = [
            number
            for number, token in enumerate(_objects(self.record.get("tokens")))
            if type(token.get("start")) is type(token.get("end")) is int
            and token["start"] < mark.end
            and token["end"] > mark.start
        ]
        return {"token_start": covered[0], "token_end": covered[-1]} if covered else {}


class _Prodigy(SpanRecord):
    """These are Prodigy's records, which leave the key of the spans out where an annotator marked nothing."""

    usual_key = "spans"

    @property
    def _is_question(self) -> bool:
        return self.record.get("_view_id") == "ner"

    @property
    def _is_annotated(self) -> bool:
        if "answer" not in self.record:
            return super()._is_annotated
        return self.record["answer"] == "accept" or (self.record["answer"] == "reject" and self._is_question)


class _LabelStudioRow(SpanRecord):
    """A row of JSON-MIN, which leaves the spans' key out where an annotator marked nothing."""

    @property
    def _is_annotated(self) -> bool:
        return super()._is_annotated or self.record["annotation_id"] is not None

    def _usual_form(self) -> object:
        return {"labels": []}


class _LabelStudioTask(SpanRecord):
    """A task of the full export, whose text is under `data`."""

    def controls(self) -> list[str]:
        earlier = next((result for result in self._results() or [] if result.get("type") == "labels"), {})
        return [str(earlier[name]) for name in _CONTROLS] if earlier.keys() >= set(_CONTROLS) else []

    def _text(self) -> str:
        return self._text_in(cast(Record, self.record["data"]))

    def _marks(self) -> list[Mark] | None:
        if (results := self._results()) is None:
            return None
        return self._marks_in([result.get("value") for result in results if result.get("type", "labels") == "labels"])

    def _results(self) -> list[Json] | None:
        """Return the results of the ground truth, or else of the last annotation."""
        annotations = [item for item in _objects(self.record.get(self._key)) if not item.get("was_cancelled")]
        if not annotations:
            return None
        return _objects(max(reversed(annotations), key=lambda item: bool(item.get("ground_truth"))).get("result"))

    def _with_marks(self, marks: Sequence[Mark], scores: Sequence[float] | None) -> object:
        names = dict(zip(_CONTROLS, self.controls() or self.layout.controls or ("label", "text")))
        results: list[Json] = [
            {"id": f"structeg-{number}", "type": "labels", "value": _value(mark)} | names
            for number, mark in enumerate(marks)
        ]
        for result, score in zip(results, scores or ()):
            result["score"] = score
        others = [item for item in _objects(self.record.get("predictions")) if item.get("model_version") != "structeg"]
        return {**self.record, "predictions": [*others, {"model_version": "structeg", "result": results}]}


class _SpacyPair(SpanRecord):
    def _with_marks(self, marks: Sequence[Mark], scores: Sequence[float] | None) -> object:
        spans = {"entities": self._items(marks), "gold_entities": self.record[self._key]}
        return [self._text(), spans if scores is None else spans | {"confidences": scores}]


class _Passage(SpanRecord):
    """A sentence of a raw file, as `label` writes it. Its offsets count from the file's beginning."""

    tools_keys = (*_OF_TOOLS, *_OF_PASSAGES)

    @property
    def _first(self) -> int:
        return cast(int, self.record["start"])

    def _items(self, marks: Sequence[Mark]) -> object:
        return [entity_record((mark.start, mark.end, mark.label), mark.quote) for mark in marks]


class CluenerRecord(SpanRecord):
    def _marks_in(self, items: object) -> list[Mark]:
        try:
            return [
                Mark(index(first), index(last) + 1, tidy_label(kind), quote)
                for kind, by_text in dict(items).items()  # type: ignore[call-overload]
                for quote, places in (by_text or {}).items()
                for first, last in places
            ]
        except (AttributeError, TypeError, ValueError):
            example = '{"name": {"Ada": [[0, 2]]}}'
            raise self.origin.error(f"CLUENER's label must be as in {example}, got {items!r:.60}") from None

    def _items(self, marks: Sequence[Mark]) -> object:
        label: Json = {}
        for mark in marks:
            label.setdefault(mark.label, {}).setdefault(mark.quote, []).append([mark.start, mark.end - 1])
        return label


def span_record(item: object, layout: Layout, origin: Origin) -> SpanRecord:
    """Return a row of JSON in the dialect of the tool that wrote it."""
    if not isinstance(item, Mapping):
        if (record := as_span_record(item, layout)) is None:
            raise origin.error(f"expected an object, or a pair of a text and its spans, got {item!r:.40}")
        return _SpacyPair(record, layout, origin)
    dialects = {
        _LabelStudioTask: isinstance(item.get("data"), Mapping),
        _Passage: _is_passage(item),
        _Prodigy: "answer" in item or "_input_hash" in item or item.get("_view_id") == "ner",
        _LabelStudioRow: "annotation_id" in item,
    }
    return next((dialect for dialect, fits in dialects.items() if fits), SpanRecord)(item, layout, origin)


def _value(mark: Mark) -> Json:
    return {"start": mark.start, "end": mark.end, "text": mark.quote, "labels": [mark.label]}


def _objects(items: object) -> list[Json]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
