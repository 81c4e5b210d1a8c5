"""JSON with a text and its spans, as an array or with one record on each line.

    doccano       {"text": ..., "label": [[start, end, type]]}, or `entities` with `start_offset` and `end_offset`
    Prodigy       {"text": ..., "spans": [{"start": ..., "end": ..., "label": ...}], "answer": "accept"}
    Label Studio  JSON or JSON-MIN. Of several annotations the ground truth counts, or else the last.
    spaCy         [text, {"entities": [[start, end, type]]}]
    structeg      what `label` writes for raw text, whose offsets count from the file's beginning

A span may also be {"span": [start, end], "type": ...}. Texts that were rejected, skipped or never annotated are left
out. `label` moves the spans that a record had to a key such as `gold_label`, and gives Label Studio `predictions`.

In training, a span that cuts a token splits it. `evaluate` cuts text as `label` does, so there such a span is missed.
White space at a span's edge is trimmed. Of spans that overlap, a tagger learns the longer, or else the earlier.

Tools count an emoji as one or two, and a CRLF as two or one. The spans' quoted text decides which. Next comes the
option `offsets`, and then the one count that puts the file's spans on whole tokens. `label` counts as a record's own
spans do, or else as the training data did.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from structeg.errors import InputError
from structeg.io.formats.annotations import Mark, Text, located, sentences_of, usual_counting
from structeg.io.formats.base import UNKNOWN, Layout, Sentence, tidy_label
from structeg.io.formats.json_items import entity_record
from structeg.io.formats.records import Record, row_weight
from structeg.io.lines import Origin
from structeg.io.state import Json
from structeg.text.hints import as_types
from structeg.text.offsets import Counting, counting_matters

_SPAN_KEYS = ("label", "labels", "entities", "spans", "annotations", "completions", "ner")
_CONTROLS = ("from_name", "to_name")
_OF_TOOLS = ("text", "data", "tokens", "answer", "drafts", "predictions", "file_upload", "project", "types")
_OF_PASSAGES = {"file": str, "start": int, "end": int, "sentence": str}
_MISSING_IN_SPACY = "-"
_SKIPPED = "texts that were rejected, skipped or never annotated are left out"


def as_span_record(example: object, layout: Layout) -> Record | None:
    """From a row with a text, or from a pair of a text and its spans."""
    if isinstance(example, tuple | list) and len(example) == 2 and isinstance(example[0], str):
        spans = example[1].get("entities") if isinstance(example[1], Mapping) else example[1]
        if isinstance(spans, list | tuple) and not any(isinstance(span, str | int) for span in spans):
            return {str(layout.token_column or "text"): example[0], str(layout.label_column or "label"): list(spans)}
    return example if isinstance(example, Mapping) and _holds_text(example, layout) else None


def _holds_text(record: Record, layout: Layout) -> bool:
    """Whether it holds a text, and not a list of tokens."""
    tokens = record.get(str(layout.token_column or "tokens"))
    if isinstance(tokens, Sequence) and not isinstance(tokens, str) and not any(isinstance(t, Mapping) for t in tokens):
        return False
    has_text = "text" in record or isinstance(record.get("data"), str | Mapping)
    return isinstance(tokens, str) or has_text or _is_passage(record)


def _is_passage(record: Record) -> bool:
    """Whether it is a sentence of a raw file, with its place there."""
    return "text" not in record and all(type(record.get(key)) is kind for key, kind in _OF_PASSAGES.items())


@dataclass
class SpanRecord:
    record: Record
    layout: Layout
    origin: Origin
    is_pair: bool = False  # whether the file has it as spaCy's users write it

    def sentences(self, labelled: bool) -> Iterator[Sentence]:
        whole = Text(self._text(), self)
        marks = self._marks() if labelled else None
        if marks is None and (self.origin.keeps or not labelled):
            self._choose_counting(whole)
            whole.is_open = True
            return sentences_of(whole, [] if labelled else None, self.layout, self.origin)
        if marks is None:
            self.origin.notice(_SKIPPED)
            return iter(())
        read = [
            self._key,
            self.layout.token_column,
            *_OF_TOOLS,
            *(_OF_PASSAGES if _is_passage(self.record) else ()),
            *(key for key, value in self.record.items() if value == []),
        ]
        whole.weight = row_weight(self.record, read, self.origin)
        whole.types = self.origin.checking(as_types, self.record.get("types"))
        whole.is_open = self.origin.keeps or self._is_question
        return sentences_of(whole, located(whole, marks, self.layout, self.origin), self.layout, self.origin)

    def with_predictions(self, whole: Text, confidence: bool) -> object:
        """In the record's own dialect. The spans that it had move to a key that begins with `gold_`."""
        places = whole.counting.counted(whole.text, [place for found in whole.found for place in found[:2]])
        marks = [
            Mark(self._first + start, self._first + end, found.label, whole.text[found.start : found.end])
            for found, start, end in zip(whole.found, places[::2], places[1::2])
        ]
        scores = [round(found.confidence, 6) for found in whole.found]
        record = dict(self.record)
        if self._is_task:
            return record | {"predictions": self._predictions(marks, scores if confidence else [])}
        key = self._key
        if key in record:
            record.setdefault(f"gold_{key}", record[key])
        if record.get("answer", "accept") != "accept":  # It was not about these spans.
            record["gold_answer"] = record.pop("answer")
        record[key] = self.items_of(marks)
        notes = {"confidences": scores} if confidence else {}
        if self.is_pair:
            return [whole.text, {"entities": record[key], "gold_entities": record[f"gold_{key}"]} | notes]
        return record | notes

    def countings(self) -> Collection[Counting]:
        """Those that fit its spans, as far as they show."""
        whole = Text(self._text())
        if counting_matters(whole.text):
            with suppress(InputError):
                located(whole, self._marks() or [], self.layout, self.origin)
        return whole.countings

    def marks_in(self, items: object) -> Iterator[Mark]:
        if not isinstance(items, list):
            raise self._no_span(items)
        return (mark for item in items for mark in self._marks_of(item))

    def items_of(self, marks: Sequence[Mark]) -> object:
        return [self._item(number, mark) for number, mark in enumerate(marks)]

    def controls(self) -> list[str]:
        """Those that its annotations name, if it is a task of Label Studio's."""
        results = (self._results() or []) if self._is_task else []
        earlier = next((result for result in results if result.get("type") == "labels"), {})
        return [str(earlier[name]) for name in _CONTROLS] if earlier.keys() >= set(_CONTROLS) else []

    # Reading.

    @property
    def _is_task(self) -> bool:
        """Whether it is from Label Studio's full export."""
        return isinstance(self.record.get("data"), Mapping)

    @property
    def _first(self) -> int:
        """The offset of its text's first character."""
        return self.record["start"] if _is_passage(self.record) else 0  # type: ignore[return-value]

    @property
    def _is_question(self) -> bool:
        """Whether Prodigy asked yes or no about its spans, and showed no way to mark others."""
        return self.record.get("_view_id") == "ner"

    @property
    def _is_annotated(self) -> bool:
        """Prodigy and Label Studio leave the spans' key out where an annotator marked nothing."""
        record = self.record
        if "answer" in record:
            return record["answer"] == "accept" or (record["answer"] == "reject" and self._is_question)
        return record.get(self._key) is not None or record.get("annotation_id") is not None

    @property
    def _key(self) -> str:
        usual = "spans" if "_input_hash" in self.record or "answer" in self.record else "label"
        held = (key for key in _SPAN_KEYS if isinstance(self.record.get(key), list))
        return str(self.layout.label_column or next(held, usual))

    def _text(self) -> str:
        holder = self.record["data"] if self._is_task else self.record
        assert isinstance(holder, Mapping)
        strings = [key for key, value in holder.items() if isinstance(value, str)]
        usual = next(
            (key for key in ("text", "data", "sentence") if key in strings),
            strings[0] if len(strings) == 1 and "text" not in holder else "text",
        )
        key = self.layout.token_column or usual
        if key in holder and not isinstance(holder[key], str):
            raise self.origin.error(
                f"{key} must be a string, got {'null' if holder[key] is None else repr(holder[key]):.40}"
            )
        if not isinstance(text := holder.get(key), str):
            raise self.origin.error(
                f"the object has no string named {key!r}; name one with {self.origin.prefix}token_column"
            )
        return text

    def _marks(self) -> list[Mark] | None:
        """None if nobody has annotated the text."""
        if not self._is_annotated:
            return None
        if not self._is_task:
            return list(self.marks_in(self.record.get(self._key) or []))
        if (results := self._results()) is None:
            return None
        return list(self.marks_in([own.get("value") for own in results if own.get("type", "labels") == "labels"]))

    def _results(self) -> list[Json] | None:
        """Of a task's annotations, that of the ground truth or else the last."""
        annotations = [item for item in _objects(self.record.get(self._key)) if not item.get("was_cancelled")]
        if not annotations:
            return None
        return _objects(max(reversed(annotations), key=lambda item: bool(item.get("ground_truth"))).get("result"))

    def _marks_of(self, item: object) -> Iterator[Mark]:
        """One for each of its labels."""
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
        for own in label if isinstance(label, list) and label else [label]:
            if type(own) not in (str, int) or not str(own).strip():
                raise self._no_span(item)
            names = self.layout.label_names
            name = names[own] if isinstance(own, int) and 0 <= own < len(names) else str(own)
            name = UNKNOWN if answer == "ignore" or name == _MISSING_IN_SPACY else tidy_label(name)
            quoted = quote if isinstance(quote, str) else None
            yield Mark(start - self._first, end - self._first, name, quoted, is_rejected=answer == "reject")

    def _no_span(self, item: object) -> InputError:
        return self.origin.error(
            f'{self._key!r} must hold spans such as [0, 3, "PER"], or objects with a start, an end and a label, got '
            f"{item!r:.60}; {self.origin.prefix}label_column names another key"
        )

    # Writing.

    def _choose_counting(self, whole: Text) -> None:
        """Predictions count as the record's own spans do, or else as those of the training data did."""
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
                f"emoji or CRLFs count as in Python, and {self.origin.prefix}offsets names another count"
            )

    def _item(self, number: int, mark: Mark) -> object:
        if _is_passage(self.record):
            return entity_record((mark.start, mark.end, mark.label), mark.quote)
        key = self._key
        earlier = self.record.get(f"gold_{key}") or self.record.get(key)
        usual = {"entities": {"start_offset": 0}, "annotations": {"start_offset": 0}, "spans": {}}.get(key)
        if "annotation_id" in self.record:  # Label Studio's JSON-MIN
            usual = {"labels": 0}
        model = earlier[0] if isinstance(earlier, list) and earlier else usual
        if not isinstance(model, Mapping):
            return [mark.start, mark.end, mark.label]
        if "start_offset" in model:
            return {"id": number, "label": mark.label, "start_offset": mark.start, "end_offset": mark.end}
        if "span" in model:
            return {"name": mark.quote, "span": [mark.start, mark.end], "type": mark.label}
        if "labels" in model:
            return _value(mark)
        return {"start": mark.start, "end": mark.end, "label": mark.label} | self._token_numbers(mark)

    def _token_numbers(self, mark: Mark) -> Json:
        """Prodigy shows a span by the record's own tokens."""
        covered = [
            number
            for number, token in enumerate(_objects(self.record.get("tokens")))
            if type(token.get("start")) is type(token.get("end")) is int
            and token["start"] < mark.end
            and token["end"] > mark.start
        ]
        return {"token_start": covered[0], "token_end": covered[-1]} if covered else {}

    def _predictions(self, marks: Sequence[Mark], scores: Sequence[float]) -> list[Json]:
        names = dict(zip(_CONTROLS, self.controls() or self.layout.controls or ("label", "text")))
        results: list[Json] = [
            {"id": f"structeg-{number}", "type": "labels", "value": _value(mark)} | names
            for number, mark in enumerate(marks)
        ]
        for result, score in zip(results, scores):
            result["score"] = score
        others = [item for item in _objects(self.record.get("predictions")) if item.get("model_version") != "structeg"]
        return [*others, {"model_version": "structeg", "result": results}]


def _value(mark: Mark) -> Json:
    return {"start": mark.start, "end": mark.end, "text": mark.quote, "labels": [mark.label]}


def _objects(items: object) -> list[Json]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
