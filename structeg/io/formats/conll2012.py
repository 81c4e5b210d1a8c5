"""CoNLL-2012, as OntoNotes comes: rows of varying width, with entities in brackets in column 11."""

import re
from collections.abc import Iterator, Sequence

from structeg.errors import InputError
from structeg.io.formats.base import NEW_DOCUMENT, Block, Format, set_spans
from structeg.io.layout import Layout
from structeg.io.lines import Lines
from structeg.io.sentences import Prediction, Purpose, Sentence
from structeg.text import nesting
from structeg.text.tags import Span

_WORD = 4
_ENTITIES = 11
_BRACKETS = re.compile(r"(?P<opens>(?:\([^()*]+)*)\*?(?P<closes>\)*)")
_CELL = re.compile(r"[^ \t]+")


class Conll2012Format(Format):
    """Labels are brackets from the entities' column on. Predictions are written in the labels' place."""

    @property
    def makes_tags(self) -> bool:  # type: ignore[override]
        return self._places[-1] >= _ENTITIES - 1

    def read(self) -> Iterator[Sentence]:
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
            columns = [[row[place] for row in rows.values()] for place in inputs]
            sentence = Sentence(columns, first + next(iter(rows), 0), len(rows), Block(block, rows, closed))
            sentence.opens_document = opens and bool(rows)
            cells = {first + n: row[label] for n, row in rows.items()}
            if self.labelled and self.makes_tags:
                set_spans(sentence, self._spans(cells), is_open=self.purpose is Purpose.KEEP)
            elif self.labelled:
                sentence.labels = list(cells.values())
            yield sentence
            opens &= not rows

    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        holds_tags = not self.makes_tags and prediction.tags is not None
        cells = self._flat_tags(prediction) if holds_tags else _brackets(prediction.spans, sentence.length)
        block = sentence.source_as(Block)
        lines = {}
        for n, cell in zip(block.rows, cells):
            line = block.lines[n]
            old = list(_CELL.finditer(line))[self._places[-1]]
            lines[n] = line[: old.start()] + cell + line[old.end() :]
        return block.with_lines(lines)

    @classmethod
    def has_signature(cls, lines: Lines, layout: Layout) -> bool:
        return "".join(lines.head()[:1]).startswith("#begin document")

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
        opened: list[tuple[int, str, int]] = []
        for t, (line, cell) in enumerate(cells.items()):
            match = _BRACKETS.fullmatch("*" if cell == "-" else cell)
            opened += [(t, kind, line) for kind in match["opens"].split("(")[1:]] if match else []
            if not match or len(match["closes"]) > len(opened):
                raise self.lines.error(f"expected brackets such as (PER*, * and *), got {cell!r:.40}", line)
            for _ in match["closes"]:
                begin, kind, _ = opened.pop()
                spans.append((begin, t + 1, kind))
        if opened:
            raise self.lines.error(f"the bracket ({opened[0][1]} never closes", opened[0][2])
        return list(dict.fromkeys(spans))


def _brackets(spans: Sequence[Span], length: int) -> list[str]:
    """Return each token's cell. A span of one token needs no star."""
    opens = [""] * length
    closes = [""] * length
    for begin, end, kind in nesting.outer_first(spans):
        opens[begin] += "(" + (re.sub(r"[\s()*]", "_", kind) or "_")
        closes[end - 1] += ")"
    return [f"{a}{b}" if a and b else f"{a}*{b}" for a, b in zip(opens, closes)]
