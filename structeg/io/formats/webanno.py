"""WebAnno TSV 3, which INCEpTION exports.

The label is the only feature of spans, or else NamedEntity.value, unless `label_column` names a layer or a feature.
Offsets are checked against the text. A span that cuts a token takes all of it. Sentences that a span runs over
count as one. `label` replaces the whole layer, so a file with relations or chains needs --keep or --json. A file
without the layer was never annotated, and `label` adds it.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import NamedTuple

from structeg.errors import InputError, option
from structeg.io.formats.base import Block, Format, set_spans
from structeg.io.layout import Layout, tidy_label
from structeg.io.lines import Lines
from structeg.io.sentences import Prediction, Purpose, Sentence
from structeg.text.tags import Span

_SIGNATURE = "#FORMAT=WebAnno TSV 3"
_LAYER = re.compile(r"#T_(SP|CH|RL)=(.*)")
_ROW = re.compile(r"\d+-\d+(?P<part>\.\d+)?\t(?P<start>\d{1,12})-(?P<end>\d{1,12})\t")
_STACKED = re.compile(r"(?:\\.|[^|\\])+")
_NUMBERED = re.compile(r"(?P<value>.*?)(?:(?<!\\)\[(?P<number>\d+)\])?")
_RESERVED = re.compile(r"[\\\[\]|_;*]|->")
_ESCAPE = re.compile(r"\\(u[0-9A-Fa-f]{4}|->|.)")
_FIRST_FEATURE = 3  # after a token's number, its offsets and its text
_FIRST_NUMBER = 1_000_000  # of a predicted span, which must be unlike those of the other layers


class _Feature(NamedTuple):
    kind: str  # SP for a layer of spans, CH for chains and RL for relations
    layer: str
    name: str

    def __str__(self) -> str:
        return f"{self.layer.rpartition('.')[2]}.{self.name}"


_ENTITIES = _Feature("SP", "de.tudarmstadt.ukp.dkpro.core.api.ner.type.NamedEntity", "value")


class _Block(NamedTuple):
    """The lines of one sentence, or of several that a span runs over. It is a sentence's `source`."""

    first: int  # the number of its first line
    lines: list[str]
    rows: dict[int, list[str]]  # the cells, by their place among the lines
    is_closed: bool  # whether a blank line follows

    def joined(self, other: "_Block") -> "_Block":
        shift = other.first - self.first
        lines = [*self.lines, *[""] * (shift - len(self.lines)), *other.lines]
        return _Block(self.first, lines, self.rows | {n + shift: row for n, row in other.rows.items()}, other.is_closed)


class WebAnnoFormat(Format):
    has_columns = False
    makes_tags = True

    def __init__(self, lines: Lines, layout: Layout, purpose: Purpose) -> None:
        super().__init__(lines, layout, purpose)
        self._features: list[_Feature] = []
        self._numbers = count(_FIRST_NUMBER)
        self._lacks_layer = False  # whether the file has no layer for the labels, so that it gets an empty one

    @classmethod
    def has_signature(cls, lines: Lines, layout: Layout) -> bool:
        return "".join(lines.head()[:1]).startswith(_SIGNATURE)

    def read(self) -> Iterator[Sentence]:
        has_opened = False
        for block in self._joined_blocks() if self.labelled else self._blocks():
            if self.labelled and self._lacks_layer and self.purpose is not Purpose.KEEP:
                self.lines.notice("files without a layer for the labels were never annotated, and are left out", 1)
                return
            words = [_token(cells) for cells in block.rows.values() if "." not in cells[0]]
            sentence = Sentence([words], block.first + next(iter(block.rows), 0), len(words), block)
            sentence.opens_document = bool(words) and not has_opened
            has_opened |= bool(words)
            if self.labelled:
                set_spans(sentence, self._spans(block), is_open=self.purpose is Purpose.KEEP)
            yield sentence

    def learned_layout(self, sentences: Sequence[Sentence]) -> Layout:
        label = self._label()
        return replace(self.layout, controls=(label.layer, label.name))

    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        block = sentence.source_as(_Block)
        spans = prediction.spans
        if self.purpose is Purpose.KEEP:
            given = self._spans(block)
            spans = [span for span in spans if span not in given]
        elif not self._lacks_layer and any(
            feature.kind != "SP" or feature.name.startswith("ROLE_") for feature in self._features
        ):
            raise self.lines.error(
                "new spans would break this file's relations or chains; add --keep or --json", sentence.line
            )
        stacks: list[list[tuple[str, int]]] = [[] for _ in range(sentence.length)]
        for (begin, end, kind), number in zip(spans, self._numbers):
            for stack in stacks[begin:end]:
                stack.append((_RESERVED.sub(r"\\\g<0>", kind), number))
        by_token = iter(stacks)
        lines = {n: self._row_with(cells, [] if "." in cells[0] else next(by_token)) for n, cells in block.rows.items()}
        return Block(block.lines, block.rows, block.is_closed).with_lines(lines)

    def _blocks(self) -> Iterator[_Block]:
        for first, lines, is_closed in self.lines.blocks():
            if lines and not self._features:
                self._read_header(lines)
            rows = {n: self._cells(line, first + n) for n, line in enumerate(lines) if not line.startswith("#")}
            block = _Block(first, lines, rows, is_closed)
            self._check_offsets(block)
            yield block

    def _joined_blocks(self) -> Iterator[_Block]:
        """Give the blocks, with those that a span runs over as one."""
        held: list[_Block] = []  # the latest with rows, and those without rows after it
        for block in self._blocks():
            if not block.rows:
                held.append(block)
            elif held and held[0].rows and self._runs_over(held[0], block):
                held = [held[0].joined(block)]
            else:
                yield from held
                held = [block]
        yield from held

    def _runs_over(self, block: _Block, following: _Block) -> bool:
        def numbers(cells: list[str]) -> set[str]:
            return {number for _, number in self._items(cells) if number}

        return any(numbers(cells) & numbers(next(iter(following.rows.values()))) for cells in block.rows.values())

    def _read_header(self, lines: list[str]) -> None:
        """Take the features from these lines. If the labels have no layer, it is added to them as the first."""
        for layer in filter(None, map(_LAYER.fullmatch, lines)):
            name, *features = layer[2].split("|")
            self._features += [_Feature(layer[1], name, feature) for feature in features or [""]]
        of_spans = [feature for feature in self._features if feature.kind == "SP"]
        layers = {feature.layer for feature in of_spans}
        wanted = self._trained_feature() or _ENTITIES
        has_only_others = self._trained_feature() and not layers & {wanted.layer, _ENTITIES.layer}
        if not of_spans or (has_only_others and self.layout.label_column is None):
            self._lacks_layer = True
            self._features.insert(0, wanted)
            lines[0] += f"\n#T_SP={wanted.layer}|{wanted.name}"  # The lines keep their numbers.

    def _trained_feature(self) -> _Feature | None:
        return _Feature("SP", *self.layout.controls) if len(self.layout.controls) == 2 else None

    def _row_with(self, cells: list[str], stack: list[tuple[str, int]]) -> str:
        """Write a token's row with the predicted spans. The layer's other features get no value for them."""
        label = self._label()
        written = cells[:_FIRST_FEATURE]
        for feature, cell in zip(self._features, cells[_FIRST_FEATURE:]):
            values = [cell] if self.purpose is Purpose.KEEP and cell != "_" else []
            values += (f"{kind if feature == label else '*'}[{number}]" for kind, number in stack)
            written.append("|".join(values) or "_" if feature.layer == label.layer else cell)
        return "\t".join(written) + "\t"

    def _cells(self, line: str, number: int) -> list[str]:
        cells = line.split("\t")
        if self._lacks_layer:
            cells.insert(_FIRST_FEATURE, "_")
        if not _ROW.match(line) or len(cells) < _FIRST_FEATURE + len(self._features):
            message = f"expected a token's number, its offsets, its text and {len(self._features)} values"
            raise self.lines.error(f"{message}, got {line!r:.60}", number)
        return cells

    def _check_offsets(self, block: _Block) -> None:
        """Check that each token stands at its offsets, which count as UTF-16 does, from the document's beginning."""
        tokens = {n: cells for n, cells in block.rows.items() if "." not in cells[0]}
        texts = [line.removeprefix("#Text=") for line in block.lines if line.startswith("#Text=")]
        if tokens and not texts:
            raise self.lines.error("a sentence must begin with its #Text= line", block.first)
        if not tokens or len(texts) > 1 or "\n" in _unescaped(texts[0]):  # A line break may count as two.
            return
        misplaced = _misplaced(tokens, _unescaped(texts[0]))
        if misplaced is not None and _misplaced(tokens, texts[0]) is not None:
            n, found = misplaced
            message = f"the token is {tokens[n][2]!r:.40}, but the text at {tokens[n][1]} is {found!r:.40}"
            raise self.lines.error(message, block.first + n)

    def _spans(self, block: _Block) -> list[Span]:
        spans: dict[object, Span] = {}
        token = -1
        for n, cells in block.rows.items():
            token += "." not in cells[0]
            for value, number in self._items(cells):
                if "." in cells[0]:
                    self.lines.notice("spans that cut a token take all of it", block.first + n)
                if value == "*":
                    self.lines.notice("spans without a value are left out", block.first + n)
                    continue
                key = number or (n, value)
                spans[key] = spans.get(key, (token,))[0], token + 1, tidy_label(_unescaped(value))
        return list(spans.values())

    def _items(self, cells: list[str]) -> list[tuple[str, str | None]]:
        """List the labels in a row, each with the number that ties a span's rows together."""
        cell = cells[self._label_place].strip()
        items = [] if cell == "_" else map(_NUMBERED.fullmatch, _STACKED.findall(cell))
        return [(item["value"], item["number"]) for item in items if item]

    @cached_property
    def _label_place(self) -> int:
        return _FIRST_FEATURE + self._features.index(self._label())

    def _label(self) -> _Feature:
        """Find the labels' feature: the named one, the training data's, the only one, or the built-in one."""
        column = self.layout.label_column
        if self._lacks_layer:
            return self._features[0]
        if column is None and (trained := self._trained_feature()) and trained in self._features:
            return trained
        found = of_spans = [feature for feature in self._features if feature.kind == "SP"]
        if isinstance(column, int):
            found = [feature for number, feature in enumerate(self._features, _FIRST_FEATURE + 1) if number == column]
        elif column is not None:
            found = [
                feature
                for feature in of_spans
                if column in (str(feature), feature.name, str(feature).partition(".")[0])
            ]
        if len(found) > 1:
            found = [feature for feature in found if str(feature) == "NamedEntity.value"]
        if len(found) != 1:
            names = ", ".join(map(str, of_spans)) or "it has none"
            raise InputError(
                f"{self.lines.name}: {option('data.label_column')} must name one feature of spans: {names}"
            )
        return found[0]


def _offsets(cells: list[str]) -> tuple[int, int]:
    start, end = cells[1].split("-")
    return int(start), int(end)


def _token(cells: list[str]) -> str:
    """Read a row's token. WebAnno escapes tokens and INCEpTION does not, so its offsets tell whether to unescape."""
    start, end = _offsets(cells)
    return cells[2] if len(cells[2].encode("utf-16-le")) == 2 * (end - start) else _unescaped(cells[2])


def _misplaced(tokens: dict[int, list[str]], text: str) -> tuple[int, str] | None:
    """Find the first token that differs from the text at its offsets, and return its line and that text."""
    units = text.lstrip().encode("utf-16-le")
    first, _ = _offsets(next(iter(tokens.values())))
    for n, cells in tokens.items():
        start, end = _offsets(cells)
        found = units[2 * (start - first) : 2 * (end - first)].decode("utf-16-le", "replace")
        if found.strip() != _token(cells).strip():
            return n, found
    return None


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        if len(escape[1]) == 5:
            return chr(int(escape[1][1:], 16))
        return {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}.get(escape[1], escape[1])

    halves = _ESCAPE.sub(character, text)  # An emoji is escaped as two.
    return halves.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
