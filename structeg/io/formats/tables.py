"""Signals: a CSV or TSV table with a header, or an NPZ file.

The label is the last column, unless another is named like one, such as `label`, `y` or `stage`. The sequences are named
by a column with one run of each value, if it comes first or is named like `subject`. Without one, blank lines divide
them. With semicolons, numbers may have a decimal comma. In NPZ, X may also be [sequences, steps, features].
"""

import csv
import io
import logging
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.formats.base import Format, Layout, Sentence
from structeg.io.formats.headers import FENCE, SEPARATORS, TOKEN_HEADS
from structeg.io.lines import Lines
from structeg.io.signals import LABEL_NAMES, TIME, Table, are_mostly_numbers, as_number

_MOST_TEXTS = 3  # columns that hold no numbers, such as the label and the name of the sequence
_MOST_TITLES = 6
_CHUNK = 4096  # rows that are held as strings at a time


class SignalFormat(Format):
    has_columns = False
    has_vectors = True
    takes_notes = True

    def learned_layout(self, sentences: Sequence[Sentence]) -> Layout:
        return replace(self.layout, width=sentences[0].inputs.shape[1])

    @classmethod
    def with_habits(cls, layout: Layout, sentences: Sequence[Sentence]) -> Layout:
        return layout


class TableFormat(SignalFormat):
    """A row for each step. A blank line begins a sequence, unless a column names them."""

    def __init__(self, lines: Lines, layout: Layout) -> None:
        super().__init__(lines, layout)
        self.separator = _separator(lines, layout)
        self._lines: list[str] = []  # all of them, for `write`
        self._numbers: list[int] = []  # of the header's line, and of each row's
        self._written = 0

    @classmethod
    def has_signature(cls, lines: Lines, layout: Layout) -> bool:
        """A header that names no tokens, above rows of numbers with a label and maybe a sequence's name."""
        separator = _separator(lines, layout)
        head = lines.head()[_count_titles(lines, separator) :]
        rows = [_cells(line, separator) for line in head if not _is_aside(line, separator)]
        is_for_words = layout.token_column is not None or layout.format not in (None, "table", "npz")
        if len(rows) < 2 or is_for_words or TOKEN_HEADS.intersection(map(str.lower, rows[0])):
            return False
        header, *body = rows
        columns = dict(zip(header, zip(*body)))
        texts = {name: cells for name, cells in columns.items() if not are_mostly_numbers(cells)}
        varying = {
            name for name, cells in texts.items() if not TIME.fullmatch(name) and len(set(cells)) > len(cells) / 2
        }
        is_named = any(isinstance(column, str) for column in layout.input_columns)
        has_words = len(texts) > _MOST_TEXTS or not varying <= {header[-1], layout.label_column, *LABEL_NAMES}
        has_header = all(as_number(name) is None or not name for name in header) or header[-1].lower() in LABEL_NAMES
        return has_header and len(texts) < len(columns) and (is_named or not has_words)

    def read(self, labelled: bool) -> Iterator[Sentence]:
        columns, cuts = self._columns(keeps_lines=self.lines.keeps or not labelled)
        if not columns:
            return
        table = Table(columns, self.lines, lambda row: self.lines.place(self._numbers[row + 1]))
        self.layout = table.resolved(self.layout, labelled)
        for first, sentence in table.sequences(self.layout, labelled, cuts):
            sentence.line = self._numbers[first + 1]
            sentence.source = first
            yield sentence

    def write(self, sentence: Sentence, labels: Sequence[str], notes: Sequence[str] | None = None) -> str:
        numbers = self._numbers[sentence.source + 1 :][: sentence.length]
        added = dict(zip(numbers, zip(labels) if notes is None else zip(labels, notes)))
        added[self._numbers[0]] = ("predicted",) if notes is None else ("predicted", "confidence")
        out = io.StringIO()
        writer = csv.writer(out, delimiter=self.separator, lineterminator="\n")
        for number in range(self._written + 1, numbers[-1] + 1):
            out.write(self._lines[number - 1] + (self.separator if number in added else ""))
            writer.writerow(added.get(number, ()))
        self._written = numbers[-1]
        return out.getvalue()

    def _columns(self, keeps_lines: bool) -> tuple[dict[str, Array], list[int]]:
        """And the rows that follow a blank line."""
        header: list[str] = []
        chunks: list[list[Array]] = []
        rows: list[list[str]] = []
        cuts = []
        titles = self.lines.head()[: _count_titles(self.lines, self.separator)]
        for line in self.lines:
            if keeps_lines:
                self._lines.append(line)
            if _is_aside(line, self.separator) or (not header and line in titles):
                cuts += [max(len(self._numbers) - 1, 0)] * (not line.startswith("#"))
                continue
            cells = _cells(line, self.separator)
            self._numbers.append(self.lines.number)
            if not header:
                header = self._header(cells)
                continue
            if any(cells[len(header) :]) or len(cells) < len(header):
                raise self.lines.error(f"the row has {len(cells)} columns, and the header {len(header)}")
            rows.append(cells[: len(header)])
            if len(rows) == _CHUNK:
                chunks.append([self._column(cells) for cells in zip(*rows)])
                rows = []
        chunks += [[self._column(cells) for cells in zip(*rows)]] * bool(rows)
        return {name: _joined(parts) for name, parts in zip(header, zip(*chunks))}, cuts

    def _header(self, cells: list[str]) -> list[str]:
        names = [cell.strip() for cell in cells]
        while names and not names[-1]:
            names.pop()
        if are_mostly_numbers(names) and sum(name != str(n) for n, name in enumerate(names)) > 1:
            raise self.lines.error("the first row holds numbers, and a table needs a header that names its columns")
        if len(set(names)) < len(names):
            raise self.lines.error(f"two columns are named {max(names, key=names.count)!r}")
        return names

    def _column(self, cells: Sequence[str]) -> Array:
        """Numbers, if all its cells are."""
        try:
            return np.array(cells, np.float64) if "_" not in cells[0] else np.array(cells, object)
        except ValueError:
            numbers = {cell: as_number(cell, self.separator == ";") for cell in set(cells)}
        if None in numbers.values() or all(number != number for number in numbers.values()):
            return np.array([cell.strip() for cell in cells], object)
        return np.array([numbers[cell] for cell in cells])


class NpzFormat(SignalFormat):
    """Arrays by name. As in hmmlearn, `X` is [steps, D], `y` the labels, and `lengths` divides them into sequences."""

    output_suffix = ".csv"

    def read(self, labelled: bool) -> Iterator[Sentence]:
        arrays = self._arrays()
        lengths = arrays.pop("lengths", None)
        if stacked := [array.shape[:2] for array in arrays.values() if array.ndim == 3]:
            lengths = np.full(*stacked[0])
            arrays = {name: a.reshape(-1, *a.shape[2:]) for name, a in arrays.items() if a.shape[:2] == stacked[0]}
        steps = max((len(array) for array in arrays.values() if array.ndim), default=0)
        columns = {name: array for name, array in arrays.items() if array.ndim in (1, 2) and len(array) == steps}
        if not steps:
            return
        if lengths is not None and (lengths.dtype.kind not in "iu" or lengths.sum() != steps or lengths.min() < 0):
            raise InputError(f"{self.lines.name}: lengths must be whole numbers that add up to the {steps:,} steps")
        matrices = [name for name, array in columns.items() if array.ndim == 2]
        layout = self.layout if self.layout.input_columns else replace(self.layout, feature_columns=matrices)
        table = Table(columns, self.lines, lambda row: f"{self.lines.name}, row {row}")
        self.layout = table.resolved(layout, labelled)
        cuts = [] if lengths is None else np.cumsum(lengths).tolist()
        for number, (_, sentence) in enumerate(table.sequences(self.layout, labelled, cuts), 1):
            sentence.line = number
            yield sentence

    def write(self, sentence: Sentence, labels: Sequence[str], notes: Sequence[str] | None = None) -> str:
        out = io.StringIO()
        writer = csv.writer(out, lineterminator="\n")
        if sentence.line == 1:
            logging.getLogger("structeg").warning("%s: writing CSV, with a row for each step", self.lines.name)
            writer.writerow(["sequence", "step", "predicted", *["confidence"] * (notes is not None)])
        writer.writerows(zip([sentence.line - 1] * len(labels), count(), labels, *([notes] if notes else [])))
        return out.getvalue()

    def _arrays(self) -> dict[str, Array]:
        try:
            with np.load(self.lines.source, allow_pickle=False) as file:
                return {name: array.astype(str) if array.dtype.kind == "S" else array for name, array in file.items()}
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            cause = getattr(error, "strerror", None) or "it is no NPZ file of numbers and strings"
            raise InputError(f"{self.lines.name}: {cause}") from None


def _separator(lines: Lines, layout: Layout) -> str:
    text = "".join(lines.head()[1:] or lines.head())
    usual = next((mark for mark in "\t;" if text.count(mark) >= len(lines.head()) / 2), ",")
    return SEPARATORS.get(layout.separator or "", layout.separator) or usual


def _count_titles(lines: Lines, separator: str) -> int:
    """The header is the last of the first lines that hold no number."""
    rows = [_cells(line, separator) for line in lines.head()[:_MOST_TITLES]]
    has_number = [any(cell and as_number(cell, True) is not None for cell in row) and len(row) > 1 for row in rows]
    return max(has_number.index(True) - 1, 0) if True in has_number else 0


def _is_aside(line: str, separator: str) -> bool:
    """An empty row, a comment, or Excel's line that names the separator."""
    return not line.strip(separator + ' \t"') or line.startswith(("# ", "sep=", FENCE))


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator)) if '"' in line else line.split(separator)


def _joined(parts: Sequence[Array]) -> Array:
    """A stretch of words such as Null is missing numbers only if the rest of its column is numbers."""
    is_text = [own.dtype == object and any(as_number(cell) is None for cell in set(own)) for own in parts]
    if not any(is_text) and any(own.dtype != object for own in parts):
        return np.concatenate([np.full(len(own), np.nan) if own.dtype == object else own for own in parts])
    texts = (own if own.dtype == object else ["" if x != x else f"{x:.15g}" for x in own.tolist()] for own in parts)
    return np.concatenate([np.array(own, object) for own in texts])
