"""CoNLL-2012, as OntoNotes comes: rows of varying width, with entities in brackets."""

import re
from collections.abc import Iterator, Sequence

from structeg.errors import InputError
from structeg.io.formats.base import NEW_DOCUMENT, Format, Layout, Sentence
from structeg.text.tags import Span, Tagging

_WORD = 4
_ENTITIES = 11
_BRACKET = re.compile(r"(?:\((?P<type>[^()*]+))?\*?(?P<closes>\))?")
_CELL = re.compile(r"[^ \t]+")
_TAGGING = Tagging("IOB2")


class Conll2012Format(Format):
    """From the entities' column on, labels are brackets. Predictions take the labels' place."""

    @property
    def makes_tags(self) -> bool:  # type: ignore[override]
        return self._places[-1] >= _ENTITIES - 1

    def read(self, labelled: bool) -> Iterator[Sentence]:
        *inputs, label = self._places
        opens = False
        for first, block, closed in self.lines.blocks():
            rows = {n: _CELL.findall(line) for n, line in enumerate(block) if not line.startswith("#")}
            opens |= any(map(NEW_DOCUMENT.match, block))
            for n, row in rows.items():
                if len(row) <= (last := max(self._places)):
                    raise self.lines.error(
                        f"the row has {len(row)} columns, and column {last + 1} is needed", first + n
                    )
            labels = None
            if labelled:
                cells = {first + n: row[label] for n, row in rows.items()}
                labels = _TAGGING.of_spans(self._spans(cells), len(rows)) if self.makes_tags else list(cells.values())
            columns = [[row[place] for row in rows.values()] for place in inputs]
            line = first + next(iter(rows), 0)
            yield Sentence(columns, labels, line, len(rows), (block, rows, closed), opens_document=opens and bool(rows))
            opens &= not rows

    def write(self, sentence: Sentence, labels: Sequence[str], notes: Sequence[str] | None = None) -> str:
        block, rows, closed = sentence.source
        cells = list(labels)
        if self.makes_tags:
            cells = ["*"] * len(labels)
            for begin, end, kind in _TAGGING.spans(labels):
                kind = re.sub(r"[\s()*]", "_", kind) or "_"
                cells[begin] = f"({kind}*" if end - begin > 1 else f"({kind})"
                cells[end - 1] += ")" * (end - begin > 1)
        lines = list(block)
        for n, cell in zip(rows, cells):
            old = list(_CELL.finditer(block[n]))[self._places[-1]]
            lines[n] = block[n][: old.start()] + cell + block[n][old.end() :]
        return "".join(line + "\n" for line in lines) + "\n" * closed

    @classmethod
    def resembles(cls, head: Sequence[str], layout: Layout, labels: Sequence[str]) -> bool:
        return bool(head) and head[0].startswith("#begin document")

    @property
    def _places(self) -> list[int]:
        layout = self.layout
        columns = [layout.token_column or _WORD, *layout.input_columns, layout.label_column or _ENTITIES]
        places = [column - 1 for column in columns if isinstance(column, int) and column > 0]
        if len(places) < len(columns) or places[-1] in places[:-1]:
            raise InputError(f"CoNLL-2012's columns count from 1, and the label is no input; got {columns}")
        return places

    def _spans(self, cells: dict[int, str]) -> list[Span]:
        spans: list[Span] = []
        opened: tuple[int, str, int] | None = None
        for t, (line, cell) in enumerate(cells.items()):
            match = _BRACKET.fullmatch("*" if cell == "-" else cell)
            if not match or (match["type"] and opened) or (match["closes"] and not (match["type"] or opened)):
                raise self.lines.error(f"expected flat brackets such as (PER*, * and *), got {cell!r:.40}", line)
            if match["type"]:
                opened = t, match["type"], line
            if match["closes"] and opened:
                spans.append((opened[0], t + 1, opened[1]))
                opened = None
        if opened:
            raise self.lines.error(f"the bracket ({opened[1]} never closes", opened[2])
        return spans
