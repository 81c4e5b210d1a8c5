"""WebAnno TSV 3, which INCEpTION exports.

The label is the only feature of spans, or else NamedEntity.value, unless `label_column` names a layer or a feature.
Offsets are checked against the text. A span that cuts a token takes all of it. `label` replaces the whole layer, so
a file with relations or chains needs --keep or --json.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from structeg.errors import InputError
from structeg.io.formats.base import Format, Layout, Sentence, set_spans, tidy_label
from structeg.io.lines import Lines
from structeg.text.tags import IOB2, Span

_SIGNATURE = "#FORMAT=WebAnno TSV 3"
_LAYER = re.compile(r"#T_(SP|CH|RL)=(.*)")
_ROW = re.compile(r"\d+-\d+(?P<part>\.\d+)?\t(?P<start>\d{1,12})-(?P<end>\d{1,12})\t")
_STACKED = re.compile(r"(?:\\.|[^|\\])+")
_NUMBERED = re.compile(r"(?P<value>.*?)(?:(?<!\\)\[(?P<number>\d+)\])?")
_RESERVED = re.compile(r"[\\\[\]|_;*]|->")
_FIRST_FEATURE = 3  # after a token's number, its offsets and its text
_FIRST_NUMBER = 1_000_000  # of a predicted span, which must be unlike those of the other layers


class _Feature(NamedTuple):
    kind: str  # SP for a layer of spans, CH for chains and RL for relations
    layer: str
    name: str

    def __str__(self) -> str:
        return f"{self.layer.rpartition('.')[2]}.{self.name}"


class WebAnnoFormat(Format):
    """A sentence's `source` is its lines, its rows' cells by line, and whether a blank line follows."""

    has_columns = False
    makes_tags = True

    def __init__(self, lines: Lines, layout: Layout) -> None:
        super().__init__(lines, layout)
        self._features: list[_Feature] = []
        self._numbers = count(_FIRST_NUMBER)
        self._has_opened = False

    @classmethod
    def has_signature(cls, lines: Lines, layout: Layout) -> bool:
        return "".join(lines.head()[:1]).startswith(_SIGNATURE)

    def read(self, labelled: bool) -> Iterator[Sentence]:
        for first, block, closed in self.lines.blocks():
            for layer in filter(None, map(_LAYER.fullmatch, block)):
                name, *features = layer[2].split("|")
                self._features += [_Feature(layer[1], name, feature) for feature in features or [""]]
            rows = {n: self._cells(line, first + n) for n, line in enumerate(block) if not line.startswith("#")}
            tokens = {n: cells for n, cells in rows.items() if "." not in cells[0]}
            self._check_offsets(first, block, tokens)
            words = [_unescaped(cells[2]) for cells in tokens.values()]
            sentence = Sentence([words], None, first + next(iter(rows), 0), len(words), (block, rows, closed))
            sentence.opens_document = bool(words) and not self._has_opened
            self._has_opened |= bool(words)
            if labelled:
                set_spans(sentence, self._spans(first, rows), is_open=self.lines.keeps)
            yield sentence

    def write(self, sentence: Sentence, labels: Sequence[str], notes: Sequence[str] | None = None) -> str:
        return self.write_nested(sentence, IOB2.spans(labels), 1)

    def write_nested(self, sentence: Sentence, spans: Sequence[Span], depth: int) -> str:
        block, rows, closed = sentence.source
        if self.lines.keeps:
            given = self._spans(sentence.line - next(iter(rows), 0), rows)
            spans = [span for span in spans if span not in given]
        elif any(own.kind != "SP" or own.name.startswith("ROLE_") for own in self._features):
            raise self.lines.error(
                "new spans would break this file's relations or chains; add --keep or --json", sentence.line
            )
        stacks: list[list[tuple[str, int]]] = [[] for _ in range(sentence.length)]
        for (begin, end, kind), number in zip(spans, self._numbers):
            for stack in stacks[begin:end]:
                stack.append((_RESERVED.sub(r"\\\g<0>", kind), number))
        lines = list(block)
        by_token = iter(stacks)
        for n, cells in rows.items():
            lines[n] = self._row_with(cells, [] if "." in cells[0] else next(by_token))
        return "".join(line + "\n" for line in lines) + "\n" * closed

    def _row_with(self, cells: list[str], stack: list[tuple[str, int]]) -> str:
        """For a new span, the layer's other features get no value."""
        label = self._label()
        written = cells[:_FIRST_FEATURE]
        for feature, cell in zip(self._features, cells[_FIRST_FEATURE:]):
            values = [cell] * (self.lines.keeps and cell != "_")
            values += (f"{kind if feature == label else '*'}[{number}]" for kind, number in stack)
            written.append("|".join(values) or "_" if feature.layer == label.layer else cell)
        return "\t".join(written) + "\t"

    def _cells(self, line: str, number: int) -> list[str]:
        cells = line.split("\t")
        if not _ROW.match(line) or len(cells) < _FIRST_FEATURE + len(self._features):
            message = f"expected a token's number, its offsets, its text and {len(self._features)} values"
            raise self.lines.error(f"{message}, got {line!r:.60}", number)
        return cells

    def _check_offsets(self, first: int, block: list[str], tokens: dict[int, list[str]]) -> None:
        """They count as UTF-16 does, from the document's beginning."""
        if tokens and not any(line.startswith("#Text=") for line in block):
            raise self.lines.error("a sentence must begin with its #Text= line", first)
        text = "\n".join(_unescaped(line[6:]) for line in block if line.startswith("#Text="))
        if "\n" in text or not (text and tokens):  # A line break may have been stored as two characters.
            return
        units = text.lstrip().encode("utf-16-le")
        places = [[2 * int(place) for place in cells[1].split("-")] for cells in tokens.values()]
        for (n, cells), (start, end) in zip(tokens.items(), places):
            found = units[start - places[0][0] : end - places[0][0]].decode("utf-16-le", "replace")
            if found.strip() != _unescaped(cells[2]).strip():
                raise self.lines.error(
                    f"the token is {cells[2]!r:.40}, but the text at {cells[1]} is {found!r:.40}", first + n
                )

    def _spans(self, first: int, rows: dict[int, list[str]]) -> list[Span]:
        place = _FIRST_FEATURE + self._features.index(self._label()) if rows else 0
        spans: dict[object, Span] = {}
        token = -1
        for n, cells in rows.items():
            token += "." not in cells[0]
            for item in _STACKED.findall(cells[place].strip()) if cells[place].strip() != "_" else ():
                value, number = _NUMBERED.fullmatch(item).groups()  # type: ignore[union-attr]
                if "." in cells[0]:
                    self.lines.notice("spans that cut a token take all of it", first + n)
                if value == "*":
                    self.lines.notice("spans without a value are left out", first + n)
                    continue
                key = number or (n, value)
                spans[key] = spans.get(key, (token,))[0], token + 1, tidy_label(_unescaped(value))
        return list(spans.values())

    def _label(self) -> _Feature:
        """By default the one feature of spans that there is, or else the value of the built-in layer of entities."""
        column = self.layout.label_column
        found = of_spans = [feature for feature in self._features if feature.kind == "SP"]
        if isinstance(column, int):
            found = [own for number, own in enumerate(self._features, _FIRST_FEATURE + 1) if number == column]
        elif column is not None:
            found = [own for own in of_spans if column in (str(own), own.name, str(own).partition(".")[0])]
        if len(found) > 1:
            found = [own for own in found if str(own) == "NamedEntity.value"]
        if len(found) != 1:
            names = ", ".join(map(str, of_spans)) or "it has none"
            raise InputError(
                f"{self.lines.name}: {self.lines.prefix}label_column must name one feature of spans: {names}"
            )
        return found[0]


def _unescaped(text: str) -> str:
    return re.sub(r"\\(->|.)", lambda found: {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}.get(found[1], found[1]), text)
