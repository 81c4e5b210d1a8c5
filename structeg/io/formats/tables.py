"""Signals: a CSV or TSV table with a header, or an NPZ file.

The label is the last column, unless another is named like one, such as `label`, `y` or `stage`. The sequences are named
by a column of ids. That is one named like `subject` or `clip_id`, or a first one with one run of each value. Without
one, blank lines divide them. Titles above the header and units below it are skipped. With semicolons, numbers may have
a decimal comma. In NPZ, X may also be [sequences, steps, features].

Of several columns of ids, the one that gives the most sequences names them. Other labels are known by a name such as
`label_2` or `annotator`, or because the label decides their value. A column that nearly repeats the labels could be a
good sensor or a second annotator, so `fit` then asks for `feature_columns`.

Labels and ids are text, so `1.1` and `1.10` differ, and `none` is a label. R's row names are skipped. `label` replaces
its own earlier `predicted` column, and puts `'` before any cell that a spreadsheet would run as a formula.
"""

import csv
import io
import logging
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.cells import (
    WRITTEN,
    are_mostly_numbers,
    as_number,
    check_replaceable,
    confidence_title,
    earlier_predictions,
    guarded,
)
from structeg.io.formats.base import Format
from structeg.io.layout import FENCE, TOKEN_HEADS, Layout, named_separator
from structeg.io.lines import Lines
from structeg.io.sentences import Prediction, Purpose, Sentence, steps_in
from structeg.io.table import LABEL_NAMES, TIME, Table

_MOST_TEXTS = 3  # columns that hold no numbers, such as the label and the name of the sequence
_MOST_OPENING = 12  # rows, among which the header and the first row of numbers are looked for
_CHUNK = 4096  # rows that are held as Python's strings at a time


class SignalFormat(Format):
    has_columns = False
    has_vectors = True
    takes_notes = True

    def learned_layout(self, sentences: Sequence[Sentence]) -> Layout:
        return replace(self.layout, width=steps_in(sentences[0].inputs).shape[1])


class _Row(NamedTuple):
    line: int  # on which it begins
    cells: list[str]

    @property
    def is_empty(self) -> bool:
        return not any(map(str.strip, self.cells))

    @property
    def is_aside(self) -> bool:
        """Whether it is empty, a comment, or Excel's line that names the separator."""
        first = self.cells[0] if self.cells else ""
        return first.startswith(("# ", "sep=", FENCE)) if first.strip() else self.is_empty

    @property
    def width(self) -> int:
        """The number of its cells, less the empty ones at its end."""
        return max((number for number, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


class _Heading(NamedTuple):
    names: list[str]
    line: int  # of the header
    units: list[int]  # the lines between the header and the data


class TableFormat(SignalFormat):
    """A row for each step. A blank line begins a sequence, unless a column names them."""

    def __init__(self, lines: Lines, layout: Layout, purpose: Purpose) -> None:
        super().__init__(lines, layout, purpose)
        self.separator = _separator(lines, layout)
        self._columns: dict[str, Array] = {}  # as they are written
        self._numbers: list[int] = []  # of each step's line
        self._opening: list[_Row] = []  # the rows above the header
        self._asides: dict[int, list[_Row]] = defaultdict(list)  # by the step that follows them

    @classmethod
    def has_signature(cls, lines: Lines, layout: Layout) -> bool:
        """Tell whether a header that names no tokens stands above rows of numbers with a label."""
        try:
            rows = [row for row in _rows(lines.head(), _separator(lines, layout), lines) if not row.is_aside]
        except InputError:
            return False
        is_for_words = layout.token_column is not None or layout.format not in (None, "table", "npz")
        if len(rows) < 2 or is_for_words:
            return False
        header, line, units = _heading(rows)
        if not header or TOKEN_HEADS.intersection(map(str.lower, header)):
            return False
        columns = dict(zip(header, zip(*(row.cells for row in rows if row.line > max([line, *units])))))
        texts = {name: cells for name, cells in columns.items() if any(cells) and not are_mostly_numbers(cells)}
        varying = {
            name for name, cells in texts.items() if not TIME.fullmatch(name) and len(set(cells)) > len(cells) / 2
        }
        is_named = any(isinstance(column, str) for column in layout.input_columns)
        has_words = len(texts) > _MOST_TEXTS or not varying <= {header[-1], layout.label_column, *LABEL_NAMES}
        has_header = all(as_number(name) is None or not name for name in header) or header[-1].lower() in LABEL_NAMES
        has_numbers = any(map(are_mostly_numbers, columns.values()))
        return has_header and has_numbers and (is_named or not has_words)

    def read(self) -> Iterator[Sentence]:
        self._read_columns()
        if not self._numbers:
            return
        decimal_comma = self.separator == ";"
        table = Table(self._columns, self.lines, lambda row: self.lines.place(self._numbers[row]), decimal_comma)
        self.layout = table.resolved(self.layout, self.labelled)
        cuts = [step for step, rows in self._asides.items() if any(row.is_empty for row in rows)]
        for first, sentence in table.sequences(self.layout, self.labelled, cuts):
            sentence.line = self._numbers[first]
            sentence.source = first
            yield sentence

    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        header = list(self._columns)
        check_replaceable(header, self.layout.input_columns, self.lines.name)
        replaced = earlier_predictions(header)
        names = [name for place, name in enumerate(header) if place not in replaced]
        first = sentence.source_as(int)
        notes = prediction.notes
        rows: list[Sequence[str]] = []
        if first == 0:
            titles = ["predicted", confidence_title(header)] if notes else ["predicted"]
            rows = [*(_guarded(row.cells) for row in self._opening), _guarded([*names, *titles])]
        given = {name: self._columns[name][first : first + sentence.length].tolist() for name in names}
        columns = [cells if name in self.layout.input_columns else _guarded(cells) for name, cells in given.items()]
        for step, cells in enumerate(zip(*columns, _guarded(self._flat_tags(prediction)), *notes), first):
            if step in self._asides:
                rows += [_guarded(row.cells) for row in self._asides[step]]
            rows.append(cells)
        return _as_csv(rows, self.separator)

    def _read_columns(self) -> None:
        rows = _rows(self.lines, self.separator, self.lines)
        opening: list[_Row] = []
        full: list[_Row] = []
        for row in rows:
            opening.append(row)
            if not row.is_aside:
                full.append(row)
            if len(full) == _MOST_OPENING:
                break
        if not full:
            return
        heading = self._checked(_heading(full))
        steps = self._steps(chain(opening, rows), heading)
        chunks = []
        while chunk := list(islice(steps, _CHUNK)):
            chunks.append(np.array(chunk, WRITTEN))
        if chunks:
            self._columns = dict(zip(heading.names, np.concatenate(chunks).T))

    def _steps(self, rows: Iterable[_Row], heading: _Heading) -> Iterator[list[str]]:
        """Give the cells of each step, and keep the other rows for `write`."""
        width = len(heading.names)
        for row in rows:
            if row.line < heading.line:
                self._opening.append(row)
            elif row.line in heading.units or row.is_aside:
                self._asides[len(self._numbers)].append(row)
            elif row.line > heading.line:
                if len(row.cells) != width and (len(row.cells) < width or row.width > width):
                    raise self.lines.error(f"the row has {len(row.cells)} columns, and the header {width}", row.line)
                self._numbers.append(row.line)
                yield row.cells[:width]

    def _checked(self, heading: _Heading) -> _Heading:
        names = heading.names
        if are_mostly_numbers(names) and sum(name != str(n) for n, name in enumerate(names)) > 1:
            message = "the first row holds numbers, and a table needs a header that names its columns"
            raise self.lines.error(message, heading.line)
        if len(set(names)) < len(names):
            raise self.lines.error(f"two columns are named {max(names, key=names.count)!r}", heading.line)
        for line in heading.units:
            self.lines.notice("rows of units under the header are skipped", line)
        return heading


class NpzFormat(SignalFormat):
    """This reads arrays as hmmlearn has them: `X` [steps, D], the labels `y`, and the sequences' `lengths`."""

    output_suffix = ".csv"

    def read(self) -> Iterator[Sentence]:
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
        self.layout = table.resolved(layout, self.labelled)
        cuts = [] if lengths is None else np.cumsum(lengths).tolist()
        for number, (_, sentence) in enumerate(table.sequences(self.layout, self.labelled, cuts), 1):
            sentence.line = number
            yield sentence

    def write(self, sentence: Sentence, prediction: Prediction) -> str:
        rows: list[Sequence[str]] = []
        if sentence.line == 1:
            logging.getLogger("structeg").warning("%s: writing CSV, with a row for each step", self.lines.name)
            rows.append(["sequence", "step", "predicted", *([] if prediction.confidences is None else ["confidence"])])
        tags = _guarded(self._flat_tags(prediction))
        rows += zip([str(sentence.line - 1)] * len(tags), map(str, count()), tags, *prediction.notes)
        return _as_csv(rows, ",")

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
    return named_separator(layout) or usual


def _rows(lines: Iterable[str], separator: str, origin: Lines) -> Iterator[_Row]:
    """Parse lines as CSV, in which a quoted cell may hold line breaks."""
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise origin.error(f"a quotation mark in this row may never close ({error})", line) from None


def _heading(rows: Sequence[_Row]) -> _Heading:
    """Find the header among a table's first rows. Of those above the numbers, it is the first with the most names."""
    first = next((n for n, row in enumerate(rows) if len(row.cells) > 1 and any(map(_is_number, row.cells))), 0)
    data = rows[first].cells
    fitting = [row for row in rows[:first] if row.width <= len(data)] or rows[:first][-1:] or rows[:1]
    header = max(fitting, key=lambda row: len(set(row.cells) - {""}))
    units = [
        row.line
        for row in rows[:first]
        if row.line > header.line and any(cell.strip() and _is_number(below) for cell, below in zip(row.cells, data))
    ]
    names = [cell.strip() for cell in header.cells[: header.width]]
    body = [row for row in rows if row.line > header.line and row.line not in units]
    has_row_names = bool(body) and all(row.width == len(header.cells) + 1 for row in body)  # as R writes them
    return _Heading(["", *names] if has_row_names and _are_row_names(body) else names, header.line, units)


def _are_row_names(rows: Sequence[_Row]) -> bool:
    """Tell whether the first cells are distinct, and are names or whole numbers."""
    cells = [row.cells[0] for row in rows]
    return len(set(cells)) == len(cells) and all(cell.isdecimal() or not _is_number(cell) for cell in cells)


def _is_number(cell: str) -> bool:
    return bool(cell.strip()) and as_number(cell, decimal_comma=True) is not None


def _guarded(cells: Sequence[str]) -> list[str]:
    """Guard cells against a spreadsheet. A feature's need none, since they have been read as numbers."""
    written = {cell: guarded(cell) for cell in set(cells)}
    return [written[cell] for cell in cells]


def _as_csv(rows: Iterable[Sequence[str]], separator: str) -> str:
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(rows)
    return out.getvalue()
