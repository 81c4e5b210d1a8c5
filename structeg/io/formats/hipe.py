"""HIPE's files of historical newspapers: a header, and a token on each line.

The label is NE-COARSE-LIT unless `label_column` names another, and `_` is unknown. EndOfSentence in MISC ends a
sentence, unless an entity goes on there or the model has learned that one may. A comment with a document_id begins a
document.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

from structeg.io.formats.base import Block, Format, check_length, inner_spans, unread_tags
from structeg.io.layout import Layout
from structeg.io.lines import Lines
from structeg.io.sentences import Prediction, Purpose, Sentence
from structeg.text.tags import IOB2

_TOKEN = "TOKEN"
_LABEL = "NE-COARSE-LIT"
_NESTED = "NE-NESTED"
_UNANNOTATED = "_"


class HipeFormat(Format):
    """A sentence's `source` is its lines, and its tokens' cells by line. Predictions take the labels' place."""

    has_depths = True

    def __init__(self, lines: Lines, layout: Layout, purpose: Purpose) -> None:
        super().__init__(lines, layout, purpose)
        self._header = _header_of(lines)

    @classmethod
    def has_signature(cls, lines: Lines, layout: Layout) -> bool:
        return {_TOKEN, _LABEL} <= set(_header_of(lines))

    def read(self) -> Iterator[Sentence]:
        block: list[str] = []
        rows: dict[int, list[str]] = {}
        is_at_end = False  # whether the latest row says that it ends a sentence
        for line in self.lines:
            cells = [cell.strip(" ") or cell for cell in line.rstrip().split("\t")]
            is_comment = line.startswith("#") and cells[0].strip() != "#" and (len(cells) == 1 or line[1] == " ")
            is_row = bool(line.strip()) and not is_comment and list(map(str.upper, cells)) != self._header
            if is_row:
                cells = self._padded(cells)
                ends = is_at_end and not self._goes_on(list(rows.values()), cells)
            else:
                ends = not line.strip() or "document_id" in line
            if rows and ends:
                yield self._sentence(self.lines.number - len(block), block, rows)
                block, rows = [], {}
            block.append(line)
            if is_row:
                rows[len(block) - 1] = cells
                check_length(self.lines, len(rows))
                is_at_end = "endofsentence" in dict(zip(self._header, cells)).get("MISC", "").lower()
        yield self._sentence(self.lines.number + 1 - len(block), block, rows)

    def learned_layout(self, sentences: Sequence[Sentence]) -> Layout:
        if self.purpose is Purpose.TRAIN and self.layout.label_column is None:
            rows = [cells for sentence in sentences for cells in sentence.source_as(Block).rows.values()]
            for place, name in enumerate(self._header):
                if name != _LABEL and name.startswith("NE-") and any(IOB2.opens(cells[place]) for cells in rows):
                    self.lines.notice(unread_tags(f"the column {name}"), 1)
        return self.layout

    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        places = self._label_places
        if len(places) == 1 and _NESTED in self._header:
            places = [*places, self._place(_NESTED)]
        columns = dict(zip(places, self._tag_columns(sentence, prediction, len(places))))
        block = sentence.source_as(Block)
        lines = {
            n: "\t".join(columns[place][t] if place in columns else cell for place, cell in enumerate(cells))
            for t, (n, cells) in enumerate(block.rows.items())
        }
        return block.with_lines(lines)

    def _padded(self, cells: list[str]) -> list[str]:
        """Return a cell for each column. Only the columns that are read must have a value."""
        needed = [self._place(self.layout.token_column or _TOKEN), *(self._label_places if self.labelled else ())]
        padded = cells + [""] * (len(self._header) - len(cells))
        if not 1 < len(cells) <= len(self._header) or not all(padded[place] for place in needed):
            raise self.lines.error(f"the row must have the header's {len(self._header)} columns, and no empty label")
        return padded

    def _goes_on(self, rows: list[list[str]], following: list[str]) -> bool:
        """Tell whether the sentence goes on into the following row, though its last row says that it ends."""
        token = self._place(self.layout.token_column or _TOKEN)
        if "".join(cells[token] for cells in rows[-2:]) in self.layout.cutting.abbreviations:
            return True
        places = self._label_places if self.labelled else []
        return bool(rows) and any(IOB2.joins(rows[-1][place], following[place]) for place in places)

    def _sentence(self, first: int, block: list[str], rows: dict[int, list[str]]) -> Sentence:
        def column(place: int) -> list[str]:
            return [cells[place] for cells in rows.values()]

        places = map(self._place, [self.layout.token_column or _TOKEN, *self.layout.input_columns])
        sentence = Sentence(
            list(map(column, places)), first + next(iter(rows), 0), len(rows), Block(block, rows, False)
        )
        sentence.opens_document = any(line.startswith("#") and "document_id" in line for line in block)
        if self.labelled:
            outer, *deeper = map(column, self._label_places)
            self._add_labels(sentence, outer)
            sentence.labels = [None if label == _UNANNOTATED else label for label in sentence.labels]
            sentence.untagged = self.lines.checking(lambda deeper: inner_spans(sentence.labels, deeper), deeper)
        return sentence

    @cached_property
    def _label_places(self) -> list[int]:
        return list(map(self._place, [self.layout.label_column or _LABEL, *self.layout.inner_columns]))

    def _place(self, column: int | str) -> int:
        return self._place_among(self._header, column)


def _header_of(lines: Lines) -> list[str]:
    return [name.strip().upper() for name in "".join(lines.head()[:1]).rstrip().split("\t")]
