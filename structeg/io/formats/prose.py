"""Text as it is written: raw, or with spans in JSON or in brat's files.

For raw text, a tagger writes a line of JSON for each sentence, with `file`, `start`, `end`, `sentence` and `entities`.
Offsets count characters from the file's beginning. A CRLF counts as two and a byte-order mark as none, so open the file
with newline="" and utf-8-sig. A model that reads documents answers up to 2,000 words late. To get one answer for each
request, send JSON Lines such as {"text": "..."}.

Of brat's annotations, the T lines are read. The parts of a discontinuous span count as spans of their own.
"""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from structeg.errors import InputError
from structeg.io.formats import annotations
from structeg.io.formats.annotations import Found, Mark, Text, located, sentences_of, usual_counting
from structeg.io.formats.base import Format, Layout, Sentence
from structeg.io.formats.json_items import BLANK, JsonItems, entity_record, json_line
from structeg.io.formats.span_records import SpanRecord, as_span_record
from structeg.io.lines import Lines
from structeg.limits import LONGEST_LINE
from structeg.text.offsets import CHARACTERS, counting_named
from structeg.text.sentences import Passage, count_line_breaks, passages
from structeg.text.tokens import Cutting

_TEXT_BOUND = re.compile(r"T\S*\t(?P<type>\S+) (?P<places>\d{1,12} \d{1,12}(;\d{1,12} \d{1,12})*)(\t(?P<quote>.*))?")
_LINE = re.compile(r"[^\r\n]+")


def raw_sentences(parts: Iterable[str], cutting: Cutting, line: int = 1) -> Iterator[Sentence]:
    """A text as one document. Each sentence's `source` is its `Passage`."""
    for number, passage in enumerate(passages(parts, cutting)):
        words = [token.text for token in passage.tokens]
        yield Sentence([words], None, line, len(words), passage, opens_document=not number)


class ProseFormat(Format):
    """Its predictions are entities, not tags. A sentence's `source` has its `tokens`."""

    has_columns = False
    makes_tags = True

    def write(self, sentence: Sentence, labels: Sequence[Found], notes: Sequence[str] | None = None) -> str:
        """A text is written at its end. With `notes` of any kind, entities have their confidence."""
        whole, tokens = sentence.source
        whole.found += labels
        return "" if tokens else self._written(whole, confidence=notes is not None)

    @classmethod
    def with_habits(cls, layout: Layout, sentences: list[Sentence]) -> tuple[Layout, list[Sentence]]:
        return annotations.learned_cutting(replace(layout, counting=annotations.learned_counting(sentences)), sentences)

    @abstractmethod
    def _written(self, whole: Text, confidence: bool) -> str: ...


class RawFormat(Format):
    """Running text. Each sentence gives a line of JSON, whose offsets count from the file's beginning."""

    has_columns = False
    makes_tags = True

    def __init__(self, lines: Lines, layout: Layout) -> None:
        super().__init__(lines, layout)
        self.counting = counting_named(layout.offsets or "characters")
        self._offset = 0  # of the end of the last sentence that was written

    def read(self, labelled: bool) -> Iterator[Sentence]:
        if labelled:
            hint = f"if the file has some, name its format with {self.lines.prefix}format"
            raise InputError(f"{self.lines.name}: raw text has no labels; {hint}")
        line = 1
        for sentence in raw_sentences(self.lines.with_endings(), self.layout.cutting):
            sentence.line = line + count_line_breaks(sentence.source.gap)
            line = sentence.line + count_line_breaks(sentence.source.text)
            yield sentence

    def write(self, sentence: Sentence, labels: Sequence[Found], notes: Sequence[str] | None = None) -> str:
        passage: Passage = sentence.source
        start = self._offset + self.counting.size(passage.gap)
        self._offset = start + self.counting.size(passage.text)
        first = passage.tokens[0].start
        places = self.counting.counted(passage.text, [place - first for found in labels for place in found[:2]])
        entities = [
            entity_record((start + begin, start + end, found.label), passage.between(*found[:2]), found.confidence)
            for found, begin, end in zip(labels, places[::2], places[1::2])
        ]
        place = {"file": self.lines.name, "start": start, "end": self._offset}
        return json_line(place | {"sentence": passage.text, "entities": entities})


class SpanFormat(ProseFormat):
    """JSON Lines, or one JSON array, of texts with their spans."""

    record = SpanRecord
    takes_notes = True

    def __init__(self, lines: Lines, layout: Layout) -> None:
        super().__init__(lines, layout)
        self.items = JsonItems(lines)

    @classmethod
    def takes(cls, item: object, layout: Layout) -> bool:
        return as_span_record(item, layout) is not None

    def read(self, labelled: bool) -> Iterator[Sentence]:
        layout = self.layout
        if labelled and layout.offsets is None and not self.lines.is_stream:
            layout = replace(layout, offsets=self._shared_counting())
        for record in self._records(self.items, layout):
            yield from record.sentences(labelled)

    def learned_layout(self, sentences: Sequence[Sentence]) -> Layout:
        named = (sentence.source.whole.record.controls() for sentence in sentences)
        return replace(self.layout, controls=next(filter(None, named), ()))

    def ending(self) -> str:
        return self.items.ending()

    def _records(self, items: JsonItems, layout: Layout) -> Iterator[SpanRecord]:
        for item in items:
            if item is BLANK:
                continue
            record = item if isinstance(item, dict) else as_span_record(item, layout)
            if record is None:
                raise items.lines.error(f"expected an object, or a pair of a text and its spans, got {item!r:.40}")
            yield self.record(record, layout, items.lines, is_pair=record is not item)

    def _shared_counting(self) -> str | None:
        """One tool wrote the file. So where some records show how it counts, and none differs, that holds for all."""
        items = JsonItems(Lines(self.lines.source, self.lines.encoding, self.lines.prefix))
        with suppress(InputError):  # The reading itself will say what is wrong.
            return annotations.shared_counting(record.countings() for record in self._records(items, self.layout))
        return None

    def _written(self, whole: Text, confidence: bool) -> str:
        assert isinstance(whole.record, SpanRecord)
        return self.items.written(whole.record.with_predictions(whole, confidence))


class BratFormat(ProseFormat):
    """A `.txt` file, with the `.ann` file beside it. Only text-bound annotations are read."""

    def __init__(self, lines: Lines, layout: Layout) -> None:
        super().__init__(lines, layout)
        self._kept: list[str] = []  # the lines of the `.ann` file

    def read(self, labelled: bool) -> Iterator[Sentence]:
        whole = Text(self._text(), counting=CHARACTERS, is_open=self.lines.keeps)
        path = Path(self.lines.name).with_suffix(".ann")
        if not labelled or (self.lines.keeps and not path.exists()):
            whole.counting = usual_counting(self.layout)
            return sentences_of(whole, [] if labelled else None, self.layout, self.lines)
        if not path.exists():
            self.lines.notice("texts without an .ann file are left out", 1)
            return iter(())
        standoff = Lines(path, self.lines.encoding, self.lines.prefix, self.lines.notices)
        standoff.trains = self.lines.trains
        standoff.keeps = self.lines.keeps
        fragments: list[Mark] = []
        for line in standoff:
            self._kept += [line] * bool(self.lines.keeps and line.strip())
            fragments += _fragments(standoff, line) if line.startswith("T") else ()
        marks = _rejoined(
            whole.text, located(whole, self._after_bom(fragments, whole), self.layout, standoff), standoff
        )
        return self._with_lines(whole, list(sentences_of(whole, marks, self.layout, standoff)))

    def _text(self) -> str:
        parts = []
        size = 0
        for part in self.lines.with_endings():
            parts.append(part)
            if (size := size + len(part)) > LONGEST_LINE:
                raise self.lines.error(f"the text has over {LONGEST_LINE:,} characters, which is the limit")
        return "".join(parts)

    def _after_bom(self, marks: list[Mark], whole: Text) -> list[Mark]:
        """brat counts a byte-order mark as a character, unless an editor added the mark later."""
        first = marks[0] if marks else None
        if first and self.lines.has_bom and first.quote == whole.text[max(first.start - 1, 0) : first.end - 1]:
            return [mark._replace(start=mark.start - 1, end=mark.end - 1) for mark in marks]
        return marks

    def _with_lines(self, whole: Text, sentences: list[Sentence]) -> Iterator[Sentence]:
        line = 1
        counted = 0
        for sentence in sentences:
            place = sentence.source.tokens[0].start if sentence.length else counted
            line += count_line_breaks(whole.text[counted:place])
            counted = place
            sentence.line = line
            yield sentence

    def _written(self, whole: Text, confidence: bool) -> str:
        rows = [line + "\n" for line in self._kept]
        taken = [int(number) for line in self._kept for number in re.findall(r"^T(\d{1,12})\t", line)]
        for number, found in enumerate(whole.added, 1 + max(taken, default=0)):
            parts = list(_LINE.finditer(whole.text, found.start, found.end))  # A fragment holds no line break.
            places = whole.counting.counted(whole.text, list(chain.from_iterable(part.span() for part in parts)))
            places = [place + self.lines.has_bom for place in places]
            stretches = ";".join(f"{start} {end}" for start, end in zip(places[::2], places[1::2]))
            kind = "_".join(found.label.split()) or "Entity"
            rows.append(f"T{number}\t{kind} {stretches}\t{' '.join(part[0] for part in parts)}\n")
        return "".join(rows)


def _fragments(standoff: Lines, line: str) -> Iterator[Mark]:
    if not (match := _TEXT_BOUND.fullmatch(line.rstrip())):
        raise standoff.error(f"expected an annotation such as 'T1<tab>PER 0 3<tab>Ada', got {line!r:.60}")
    stretches = [tuple(map(int, stretch.split())) for stretch in match["places"].split(";")]
    for start, end in stretches:
        yield Mark(start, end, match["type"], match["quote"] if len(stretches) == 1 else None, standoff.number)


def _rejoined(text: str, fragments: list[Mark], standoff: Lines) -> list[Mark]:
    """Fragments of one annotation with only white space between them are one span."""
    marks: list[Mark] = []
    for mark in fragments:
        continues = marks and marks[-1].line == mark.line
        if continues and marks[-1].end <= mark.start and not text[marks[-1].end : mark.start].strip():
            marks[-1] = marks[-1]._replace(end=mark.end)
            continue
        if continues:
            standoff.notice("the parts of a discontinuous span count as spans of their own", mark.line)
        marks.append(mark)
    return marks
