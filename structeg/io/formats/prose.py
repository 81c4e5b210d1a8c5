"""Text as it is written: raw, or with spans in JSON or in brat's files.

For raw text, a tagger writes a line of JSON for each sentence, with `file`, `start`, `end`, `sentence` and `entities`.
Offsets count characters from the file's beginning. A CRLF counts as two and a byte-order mark as none, so open the file
with newline="" and utf-8-sig. A model that reads documents answers up to 2,000 words late. To get one answer for each
request, send JSON Lines such as {"text": "..."}.

Of brat's annotations, the T lines are read. The parts of a discontinuous span count as spans of their own.

PubTator has an article's title and abstract, and then a line for each mention. Offsets run through both.
"""

import json
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, pairwise
from json.encoder import encode_basestring as quoted
from pathlib import Path
from typing import cast

import numpy as np

from structeg.arrays import Array
from structeg.errors import InputError, option
from structeg.io.formats.annotations import (
    Excerpt,
    Mark,
    Text,
    in_characters,
    learned_counting,
    learned_cutting,
    located,
    sentences_of,
    shared_counting,
    usual_counting,
)
from structeg.io.formats.base import Format
from structeg.io.formats.json_items import BLANK, JsonItems, entity_record, json_line, with_verdict
from structeg.io.formats.span_records import CluenerRecord, SpanRecord, as_span_record, span_record
from structeg.io.layout import Layout, tidy_label
from structeg.io.lines import Lines, Origin
from structeg.io.sentences import EntityTable, Prediction, Purpose, Reason, Sentence, as_they_arrive, file_batches
from structeg.io.state import Json
from structeg.limits import LONGEST_LINE
from structeg.text.offsets import CHARACTERS, counting_named
from structeg.text.prose import BLOCK, Prose, cut_prose, in_blocks
from structeg.text.rules import NO_VERDICT, Verdict
from structeg.text.sentences import Passage, count_line_breaks, passages
from structeg.text.tokens import Cutting

_TEXT_BOUND = re.compile(r"T\S*\t(?P<type>\S+) (?P<places>\d{1,12} \d{1,12}(;\d{1,12} \d{1,12})*)(\t(?P<quote>.*))?")
_LINE = re.compile(r"[^\r\n]+")
_PASSAGE = re.compile(r"(?P<article>[^|\s]+)\|[ta]\|(?P<text>.*)", re.DOTALL)
_MENTION = re.compile(r"[^|\s]+\t(?P<start>\d{1,12})\t(?P<end>\d{1,12})\t(?P<quote>[^\t]*)\t(?P<type>[^\t]+)(\t.*)?")
_RELATION = re.compile(r"[^|\s]+\t\D[^\t]*\t.+")


def raw_sentences(parts: Iterable[str], cutting: Cutting) -> Iterator[Sentence]:
    """Cut a text into the sentences of one document. Each sentence's `source` is its `Passage`."""
    for number, passage in enumerate(passages(parts, cutting)):
        words = [token.text for token in passage.tokens]
        yield Sentence([words], 0, len(words), passage, opens_document=number == 0)


class ProseFormat(Format):
    """A format of running text writes entities, not tags. Each sentence's `source` has its `tokens`."""

    has_columns = False
    makes_tags = True

    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        whole = self._finished_text(sentence, prediction)
        return "" if whole is None else self._written(whole, prediction.shows_confidence)

    def as_json(self, sentence: Sentence, prediction: Prediction) -> Json | None:
        if (whole := self._finished_text(sentence, prediction)) is None:
            return None
        entities = [entity_record((start, end, kind), whole.text[start:end], p) for start, end, kind, p in whole.found]
        return {"file": self.lines.name, **whole.identity, "text": whole.text, "entities": entities}

    def _finished_text(self, sentence: Sentence, prediction: Prediction) -> Text | None:
        """Add the sentence's entities to its text, and return the text if it ends here."""
        whole, tokens = sentence.source_as(Excerpt)
        whole.found += [in_characters(entity, tokens) for entity in prediction.entities]
        whole.verdict = prediction.verdict
        return None if tokens else whole

    @classmethod
    def with_habits(cls, layout: Layout, sentences: list[Sentence]) -> tuple[Layout, list[Sentence]]:
        return learned_cutting(replace(layout, counting=learned_counting(sentences)), sentences)

    @abstractmethod
    def _written(self, whole: Text, confidence: bool) -> str: ...


class RawFormat(Format):
    """This reads plain text. Each sentence gives a line of JSON, whose offsets count from the file's beginning."""

    has_columns = False
    makes_tags = True

    def __init__(self, lines: Lines, layout: Layout, purpose: Purpose) -> None:
        super().__init__(lines, layout, purpose)
        self.counting = counting_named(layout.offsets or "characters")
        self._offset = 0  # of the end of the last sentence that was written

    def read(self) -> Iterator[Sentence]:
        line = 1
        for sentence in raw_sentences(self.blocks(), self.layout.cutting):
            passage = sentence.source_as(Passage)
            sentence.line = line + count_line_breaks(passage.gap)
            line = sentence.line + count_line_breaks(passage.text)
            yield sentence

    def read_prose(self, in_documents: bool) -> Iterator[Prose]:
        blocks = (piece for block in self.blocks() for piece in in_blocks(block))
        return cut_prose(blocks, self.layout.cutting, in_documents)

    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        raise NotImplementedError("raw text is written by `write_prose`")

    def write_prose(
        self, prose: Prose, entities: EntityTable, reasons: Sequence[Reason], verdict: Verdict = NO_VERDICT
    ) -> str:
        """Return the lines of the next sentences. They are what `json_line` gives, in a third of its time."""
        found = self._places(prose, entities.begins, entities.ends)
        records = [
            f'{{"start": {start}, "end": {end}, "type": {quoted(label)}, "text": {text}, "confidence": {confidence}}}'
            for (start, end, text), label, confidence in zip(
                found, entities.labels, entities.confidences.round(6).tolist()
            )
        ]
        if reasons:
            pairs = zip(map(json.loads, records), reasons)
            records = [json.dumps(record | reason, ensure_ascii=False) for record, reason in pairs]
        name = quoted(self.lines.name)
        sentences = self._places(prose, prose.firsts[:-1], prose.firsts[1:])
        owners = prose.firsts.searchsorted(entities.begins, "right")
        shares = pairwise(np.bincount(owners, minlength=len(prose.firsts)).cumsum().tolist())
        lines = [
            f'{{"file": {name}, "start": {start}, "end": {end}, "sentence": {text}, '
            f'"entities": [{", ".join(records[a:b])}]}}'
            for (start, end, text), (a, b) in zip(sentences, shares)
        ]
        self._offset += self.counting.size(prose.text)
        if any(verdict):
            return "".join(json_line(with_verdict(json.loads(line), verdict)) for line in lines)
        return "".join([line + "\n" if line.isprintable() else json_line(json.loads(line)) for line in lines])

    def _places(self, prose: Prose, begins: Array, ends: Array) -> Iterator[tuple[int, int, str]]:
        """Give the offsets and the quoted text of these runs of tokens."""
        starts, ends = prose.starts[begins], prose.ends[ends - 1]
        texts = map(quoted, prose.between(starts, ends))
        if self.counting != CHARACTERS:
            starts = np.array(self.counting.counted(prose.text, starts.tolist()), int)
            ends = np.array(self.counting.counted(prose.text, ends.tolist()), int)
        return zip((starts + self._offset).tolist(), (ends + self._offset).tolist(), texts)

    def blocks(self) -> Iterator[str]:
        if self.labelled:
            hint = f"if the file has some, name its format with {option('data.format')}"
            raise InputError(f"{self.lines.name}: raw text has no labels; {hint}")
        lines = self.lines.with_endings()
        for group in as_they_arrive(lines) if self.lines.is_stream else [lines]:
            yield from map("".join, file_batches(group, len, BLOCK))


class BratFormat(ProseFormat):
    """A `.txt` file, with the `.ann` file beside it. Only text-bound annotations are read."""

    def __init__(self, lines: Lines, layout: Layout, purpose: Purpose) -> None:
        super().__init__(lines, layout, purpose)
        self._kept: list[str] = []  # the lines of the `.ann` file

    def read(self) -> Iterator[Sentence]:
        whole = Text(self._text(), counting=CHARACTERS, is_open=self.purpose is Purpose.KEEP)
        path = Path(self.lines.name).with_suffix(".ann")
        if not self.labelled or (self.purpose is Purpose.KEEP and not path.exists()):
            whole.counting = usual_counting(self.layout)
            return sentences_of(whole, [] if self.labelled else None, self.layout, self.lines, self.purpose)
        if not path.exists():
            self.lines.notice("texts without an .ann file are left out", 1)
            return iter(())
        standoff = Lines(path, self.lines.encoding, self.lines.notices)
        fragments: list[Mark] = []
        for line in standoff:
            if self.purpose is Purpose.KEEP and line.strip():
                self._kept.append(line)
            if line.startswith("T"):
                fragments += _fragments(standoff, line)
        marks = _rejoined(
            whole.text, located(whole, self._after_bom(fragments, whole), self.layout, standoff), standoff
        )
        return self._with_lines(whole, list(sentences_of(whole, marks, self.layout, standoff, self.purpose)))

    def _text(self) -> str:
        parts = []
        size = 0
        for part in self.lines.with_endings():
            parts.append(part)
            if (size := size + len(part)) > LONGEST_LINE:
                raise self.lines.error(f"the text has over {LONGEST_LINE:,} characters, which is the limit")
        return "".join(parts)

    def _after_bom(self, marks: list[Mark], whole: Text) -> list[Mark]:
        """Move the marks back by one if they count the byte-order mark as a character, as brat does."""
        first = marks[0] if marks else None
        if first and self.lines.has_bom and first.quote == whole.text[max(first.start - 1, 0) : first.end - 1]:
            return [mark._replace(start=mark.start - 1, end=mark.end - 1) for mark in marks]
        return marks

    def _with_lines(self, whole: Text, sentences: list[Sentence]) -> Iterator[Sentence]:
        line = 1
        counted = 0
        for sentence in sentences:
            place = sentence.source_as(Excerpt).tokens[0].start if sentence.length else counted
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
    """Join the fragments of one annotation that have only white space between them."""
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


class PubTatorFormat(ProseFormat):
    """This reads PubTator's files. Predictions replace the file's mentions and relations, unless those are kept."""

    @classmethod
    def has_signature(cls, lines: Lines, layout: Layout) -> bool:
        return bool(re.match(r"[^|\s]+\|t\|", "".join(lines.head()[:1])))

    def read(self) -> Iterator[Sentence]:
        article: list[tuple[int, str]] = []
        for line in self.lines:
            if article and re.match(r"[^|\s]+\|t\|", line):
                yield from self._sentences(article)
                article = []
            if line.strip():
                article.append((self.lines.number, line))
        if article:
            yield from self._sentences(article)

    def _sentences(self, article: list[tuple[int, str]]) -> Iterator[Sentence]:
        passages = []
        marks = []
        for number, line in article:
            if passage := _PASSAGE.fullmatch(line):
                passages.append(passage)
            elif passages and (mention := _MENTION.fullmatch(line.rstrip())):
                start, end = int(mention["start"]), int(mention["end"])
                marks.append(Mark(start, end, tidy_label(mention["type"]), mention["quote"], number))
            elif not (passages and _RELATION.fullmatch(line)):
                raise self.lines.error(
                    f"expected PubTator's title, abstract, mention or relation, got {line!r:.60}", number
                )
        kept = [line for _, line in article] if self.purpose is Purpose.KEEP else [passage[0] for passage in passages]
        whole = Text(
            _joined([passage["text"] for passage in passages], marks), kept, is_open=self.purpose is Purpose.KEEP
        )
        whole.counting = usual_counting(self.layout)
        found = located(whole, marks, self.layout, self.lines) if self.labelled else None
        for sentence in sentences_of(whole, found, self.layout, self.lines, self.purpose):
            sentence.line = article[0][0]
            yield sentence

    def _written(self, whole: Text, confidence: bool) -> str:
        rows: list[str] = list(whole.record)  # type: ignore[call-overload]
        for start, end, label, _ in whole.added:
            cells = *whole.counting.counted(whole.text, [start, end]), " ".join(whole.text[start:end].split()), label
            rows.append("\t".join(map(str, [rows[0].partition("|")[0], *cells, "-"])))
        return "\n".join(rows) + "\n\n"


def _joined(texts: list[str], marks: list[Mark]) -> str:
    """Join a title and its abstract by one character. Drop spaces at their ends if the mentions then fit better."""
    readings = ["\n".join(texts), "\n".join(text.rstrip() for text in texts)]
    return max(readings, key=lambda text: sum(text[mark.start : mark.end] == mark.quote for mark in marks))


class SpanFormat(ProseFormat):
    """This reads texts with their spans, from JSON Lines or from one JSON array."""

    takes_notes = True

    def __init__(self, lines: Lines, layout: Layout, purpose: Purpose) -> None:
        super().__init__(lines, layout, purpose)
        self.items = JsonItems(lines)

    @classmethod
    def takes(cls, item: object, layout: Layout) -> bool:
        return as_span_record(item, layout) is not None

    @classmethod
    def read_row(cls, row: object, origin: Origin, layout: Layout, purpose: Purpose) -> Iterable[Sentence]:
        return cls._record(row, origin, layout).sentences(purpose)

    def read(self) -> Iterator[Sentence]:
        layout = self.layout
        if self.labelled and layout.offsets is None and not self.lines.is_stream:
            layout = replace(layout, offsets=self._shared_counting())
        for item in self.items:
            if item is not BLANK:
                yield from self.read_row(item, self.lines, layout, self.purpose)

    def learned_layout(self, sentences: Sequence[Sentence]) -> Layout:
        records = (cast(SpanRecord, sentence.source_as(Excerpt).whole.record) for sentence in sentences)
        return replace(self.layout, controls=next(filter(None, (record.controls() for record in records)), ()))

    def ending(self) -> str:
        return self.items.ending()

    @classmethod
    def _record(cls, row: object, origin: Origin, layout: Layout) -> SpanRecord:
        return span_record(row, layout, origin)

    def _shared_counting(self) -> str | None:
        """Find how the file counts characters. One tool wrote it, so what some records show holds for all."""
        lines = Lines(self.lines.source, self.lines.encoding)
        records = (self._record(item, lines, self.layout) for item in JsonItems(lines) if item is not BLANK)
        with suppress(InputError):  # The reading itself will say what is wrong.
            return shared_counting(record.countings() for record in records)
        return None

    def _written(self, whole: Text, confidence: bool) -> str:
        record = cast(SpanRecord, whole.record).with_predictions(whole, confidence)
        return self.items.written(with_verdict(record, whole.verdict))


class CluenerFormat(SpanFormat):
    @classmethod
    def takes(cls, item: object, layout: Layout) -> bool:
        """Tell whether an item is CLUENER's. One without a label counts only if the training data was."""
        if not (isinstance(item, Mapping) and isinstance(item.get("text"), str)):
            return False
        is_bare = item.keys() <= {"id", "text"} and layout.format == "cluener"
        return is_bare or isinstance(item.get(layout.label_column or "label"), Mapping)

    @classmethod
    def _record(cls, row: object, origin: Origin, layout: Layout) -> SpanRecord:
        return CluenerRecord(row, layout, origin) if isinstance(row, Mapping) else span_record(row, layout, origin)
