"""A table with a row for each step of a signal: which column is what, and the sequences that it holds.

A guess never makes a feature of an id, a time or other labels, and it names every column that it leaves out.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from itertools import pairwise
from typing import Any, Self

import numpy as np

from structeg.arrays import Array, Frame
from structeg.errors import InputError, option
from structeg.io.cells import (
    NUMBERS,
    WRITTEN,
    are_mostly_numbers,
    array_of,
    as_number,
    earlier_predictions,
    first_unusable,
    runs_of,
    signal_labels,
    unusable,
)
from structeg.io.layout import Layout, place_among
from structeg.io.lines import Origin
from structeg.io.sentences import Sentence
from structeg.limits import LONGEST_SIGNAL

LABEL_NAMES = ("y", "label", "labels", "tag", "tags", "class", "state", "stage", "target", "activity")
TIME = re.compile(
    r"|unnamed: \d+|ts?|(date)?time([ _]?(m?s|sec|seconds|stamp))?|date|index|idx|step|frame|epoch", re.IGNORECASE
)
_SEQUENCE = re.compile(
    r"(seq(uence)?|sent(ence)?|subject|session|night|trial|recording|clip|patient|participant|person|user|run)?"
    r"[ _]?(id)?",
    re.IGNORECASE,
)
_LABEL_WORDS = {*LABEL_NAMES[1:], "annotation", "annotator", "category", "gold", "rater", "scorer", "truth"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # of a name such as ClipID or rater_2
_LOG = logging.getLogger("structeg")
_SHORTEST_RUN = 3  # rows on average. Below it, a name that returns is a sequence that goes on.
_MOST_CHANGES = 4  # of a column of other labels, for each change of the label. With more it is a measurement.
_MOST_CLASSES = 30  # of a column that is named like labels. With more values it is a measurement.


class _Role(Enum):
    FEATURE = "is a feature"
    ID = "holds ids, and is no feature"
    LABELS = "seems to hold other labels, and is no feature"
    OTHER = "is no feature"


class _Agreement(Enum):
    EXACT = "The label decides the column's value."
    NEAR = "The column has as many values as there are labels, and mostly agrees with them."


class Table:
    """A table holds named columns of one length. A column with two dimensions holds several features."""

    def __init__(
        self, columns: Mapping[str, Array], origin: Origin, place: Callable[[int], str], decimal_comma: bool = False
    ) -> None:
        """Take the columns. `place` turns a row's number into its name in messages."""
        self.columns = columns
        self.origin = origin
        self.place = place
        self.decimal_comma = decimal_comma
        self._numbers: dict[str, Array | None] = {}

    @classmethod
    def of_frame(cls, frame: Frame, origin: Origin) -> Self:
        columns = {str(name): _as_array(column) for name, column in frame.items()}
        return cls(columns, origin, lambda row: f"{origin.name}, row {row}")

    def resolved(self, layout: Layout, labelled: bool) -> Layout:
        """Return the layout with the name of every column that is read."""
        label = self._label(layout) if labelled else None
        sequence = None if layout.sentence_column is None else self._named(layout.sentence_column, layout.width is None)
        features = [name for column in layout.input_columns if (name := self._named(column, True))]
        if not features:
            taken = [label, sequence] if labelled else [sequence, *self._label_names()]
            roles = self._roles([name for name in self.columns if name not in taken], label)
            if layout.sentence_column is None:
                sequence = self._finest([name for name, role in roles.items() if role is _Role.ID])
            if sequence is not None:
                roles |= {name: _Role.FEATURE for name in roles if name != sequence and self._is_count(name)}
            features = self._features(roles, label, sequence)
        if label in features:
            raise InputError(f"{self.origin.name}: the features must be other columns than the label")
        if label is not None and layout.width is None:
            column = self.columns[label]
            are_strings = column.dtype.kind != WRITTEN and any(isinstance(cell, str) for cell in runs_of(column)[1])
            layout = replace(layout, has_text_labels=are_strings)
        layout = replace(layout, label_column=label or layout.label_column, sentence_column=sequence)
        return replace(layout, feature_columns=features, numeric_columns=())

    def sequences(self, layout: Layout, labelled: bool, cuts: Sequence[int] = ()) -> list[tuple[int, Sentence]]:
        """Return each sequence with its first row. If the resolved layout has no column of ids, `cuts` divide them."""
        vectors = self.vectors(layout)
        labels = signal_labels(self.columns[str(layout.label_column)], layout) if labelled else None
        if layout.sentence_column is not None:
            cuts, names = self._named_runs(str(layout.sentence_column))
            self._check_runs(str(layout.sentence_column), names, len(vectors))
        edges = pairwise(sorted({0, *cuts, len(vectors)}))
        found = [(a, Sentence(vectors[a:b], 0, b - a, labels=labels[a:b] if labels else [])) for a, b in edges]
        if too_long := [first for first, sentence in found if sentence.length > LONGEST_SIGNAL]:
            raise InputError(f"{self.place(too_long[0])}: the sequence has over {LONGEST_SIGNAL:,} steps, the limit")
        return found

    def vectors(self, layout: Layout) -> Array:
        """Return the layout's feature columns as [rows, D]."""
        columns = [self._feature(str(name), layout.allow_nan) for name in layout.feature_columns]
        return columns[0] if len(columns) == 1 and columns[0].ndim == 2 else np.column_stack(columns)

    # Reading a column.

    def _feature(self, name: str, allow_nan: bool) -> Array:
        if (numbers := self._as_numbers(name)) is None:
            cells = self.columns[name].tolist()
            row = next(row for row, cell in enumerate(cells) if as_number(str(cell), self.decimal_comma) is None)
            raise InputError(
                f"{self.place(row)}: the column {name!r} holds {str(cells[row])!r:.40}, which is no number; name "
                f"the features with {option('data.feature_columns')}"
            )
        if (place := first_unusable(numbers, allow_nan)) is not None:
            where = f"the column {name!r}" + "".join(f" at index {index}" for index in place[1:])
            raise InputError(f"{self.place(place[0])}: {where} {unusable(numbers[place])}")
        return numbers

    def _as_numbers(self, name: str) -> Array | None:
        """Return the column with NaN for what is missing, or None if a cell holds other text."""
        if name not in self._numbers:
            self._numbers[name] = _numbers_in(self.columns[name], self.decimal_comma)
        return self._numbers[name]

    def _named_runs(self, name: str) -> tuple[list[int], list[object]]:
        """Return the first row and the value of each run in a column. An empty cell continues the run above it."""
        firsts: list[int] = []
        values: list[object] = []
        for first, value in zip(*runs_of(self.columns[name])):
            if value is not None and values[-1:] != [value]:
                firsts.append(int(first))
                values.append(value)
        return firsts, values

    def _check_runs(self, column: str, runs: Sequence[object], rows: int) -> None:
        """Refuse a log that is sorted by time, in which several sources take turns. `runs` names each sequence."""
        distinct = len(set(runs))
        if len(runs) == distinct:
            return
        found = f"{self.origin.name}: the {distinct:,} values of {column!r} stand in {len(runs):,} runs of rows"
        if _take_turns(runs, rows):
            remedy = f"if it names no sequences, give {option('data.feature_columns')}"
            raise InputError(f"{found}; sort the rows by that column, and then by time; {remedy}")
        _LOG.warning("%s, and each run is a sequence", found)

    # Guessing which column is what.

    def _roles(self, names: list[str], label: str | None) -> dict[str, _Role]:
        roles: dict[str, _Role] = {}
        header = list(self.columns)
        predictions = [header[place] for place in earlier_predictions(header)]
        for name in names:
            is_leading = _Role.FEATURE not in roles.values()
            if name in predictions:
                roles[name] = _Role.LABELS
            elif self.columns[name].ndim > 1:
                roles[name] = _Role.FEATURE
            else:
                roles[name] = self._role(name, label, is_leading, is_only=is_leading and name == names[-1])
        return roles

    def _role(self, name: str, label: str | None, is_leading: bool, is_only: bool) -> _Role:
        """Decide what a column is for. `is_leading` means no feature comes before it, and `is_only` none after."""
        if TIME.fullmatch(name) and not is_only:
            return _Role.OTHER
        numbers = self._as_numbers(name)
        is_discrete = numbers is None or not _has_fractions(numbers)
        if self._is_named_as_labels(name, label, is_discrete):
            return _Role.LABELS
        if _is_named_as_ids(name) and (is_discrete or self._has_one_run_of_each(name)):
            names_the_labels = self._recurs(name) and self._agreement(name, label) is _Agreement.EXACT
            return _Role.LABELS if names_the_labels else _Role.ID
        if is_discrete and not is_only and self._has_one_run_of_each(name):
            return _Role.ID if is_leading else _Role.OTHER
        if numbers is None:  # One cell of text among numbers is a slip, which the error will name.
            is_slip = are_mostly_numbers(list(map(str, self.columns[name][:100].tolist())))
            return _Role.FEATURE if is_slip or is_only else _Role.OTHER
        if not is_only and (np.isnan(numbers).all() or _counts_rows(numbers)):
            return _Role.OTHER
        agreement = self._agreement(name, label) if is_discrete and not is_only else None
        if agreement is _Agreement.NEAR:
            raise InputError(
                f"{self.origin.name}: the column {name!r} nearly repeats the labels, so it could be a sensor or other "
                f"labels; name the features with {option('data.feature_columns')}"
            )
        return _Role.LABELS if agreement is _Agreement.EXACT else _Role.FEATURE

    def _is_named_as_labels(self, name: str, label: str | None, is_discrete: bool) -> bool:
        """Tell whether the column has such a name, and also the few and lasting values that labels have."""
        if name not in self._label_names() and not (is_discrete and _LABEL_WORDS.intersection(_words_of(name))):
            return False
        _, values = runs_of(self.columns[name])
        if len(set(values)) > min(_MOST_CLASSES, self._rows / 2):
            return False
        if label is None or self._as_numbers(name) is None:
            return True
        firsts, labels = runs_of(self.columns[label])
        return len(set(values)) <= len(set(labels)) + 1 or len(values) <= _MOST_CHANGES * len(firsts)

    def _is_count(self, name: str) -> bool:
        """Tell whether a column with a name such as `user` or `sent` holds numbers that change at nearly every row."""
        is_bare = bool(name and _SEQUENCE.fullmatch(name)) and not name.lower().endswith("id")
        return is_bare and self._as_numbers(name) is not None and _take_turns(self._named_runs(name)[1], self._rows)

    def _recurs(self, name: str) -> bool:
        _, values = self._named_runs(name)
        return len(values) > len(set(values))

    @property
    def _rows(self) -> int:
        return len(next(iter(self.columns.values())))

    def _has_one_run_of_each(self, name: str) -> bool:
        _, values = self._named_runs(name)
        return 0 < len(values) == len(set(values)) <= self._rows / 2

    def _agreement(self, name: str, label: str | None) -> _Agreement | None:
        """Find out whether a column of whole numbers is the labels in another code, or could be a second opinion."""
        if label is None or (numbers := self._as_numbers(name)) is None:
            return None
        values, numbered = np.unique(numbers, return_inverse=True)
        if not 1 < len(values) <= _MOST_CLASSES or self._rows < _SHORTEST_RUN * len(runs_of(numbered)[0]):
            return None
        labels = signal_labels(self.columns[label], Layout())
        pairs = Counter(pair for pair in zip(numbered.tolist(), labels) if pair[1] is not None)
        classes = Counter(known for known in labels if known is not None)
        if len(pairs) == len(classes):
            return _Agreement.EXACT
        best_guesses = {value: count for (value, _), count in reversed(pairs.most_common())}
        mistakes = pairs.total() - sum(best_guesses.values())
        is_near = len(values) == len(classes) and mistakes < (classes.total() - max(classes.values())) / 2
        return _Agreement.NEAR if is_near else None

    def _finest(self, ids: list[str]) -> str | None:
        """Choose the column of ids that gives the most sequences. One whose values take turns is the last choice."""
        runs = {name: self._named_runs(name)[1] for name in reversed(ids)}
        dividing = [name for name, values in runs.items() if 0 < len(set(values)) <= self._rows / 2]
        return max(dividing, key=lambda name: (not _take_turns(runs[name], self._rows), len(runs[name])), default=None)

    def _features(self, roles: Mapping[str, _Role], label: str | None, sequence: str | None) -> list[str]:
        """Return the columns that are features, and say what became of every column."""
        source = self.origin.name
        features = [name for name, role in roles.items() if role is _Role.FEATURE]
        if not features:
            causes = "".join(f"; the column {name!r} {role.value}" for name, role in roles.items())
            remedy = f"name the features with {option('data.feature_columns')}"
            raise InputError(f"{source}: there is no column of tokens or features{causes}; {remedy}")
        for name, role in roles.items():
            if role is not _Role.FEATURE:
                outcome = "names the sequences" if name == sequence else role.value
                _LOG.warning("%s: the column %r %s", source, name, outcome)
        named_label = "" if label is None else f"the label is {label!r}, and "
        remedy = f"; {option('data.feature_columns')} chooses others" if len(features) < len(roles) else ""
        _LOG.warning("%s: %sthe features are %s%s", source, named_label, ", ".join(map(repr, features)), remedy)
        return features

    def _label_names(self) -> list[str]:
        """List the columns that have a usual name of labels. Beside an x or a z, a y is an axis."""
        has_axes = any(name.lower() in ("x", "z") and column.ndim == 1 for name, column in self.columns.items())
        return [name for name in self.columns if name.lower() in LABEL_NAMES and not (has_axes and name in "yY")]

    def _label(self, layout: Layout) -> str:
        if layout.label_column is not None:
            return str(self._named(layout.label_column, True))
        named = self._label_names()
        *_, last = self.columns
        if last in named:
            return last
        if len(named) == 1:
            return named[0]
        numbers = self._as_numbers(last)
        if named or self.columns[last].ndim > 1 or (numbers is not None and _has_fractions(numbers)):
            raise InputError(f"{self.origin.name}: name the labels with {option('data.label_column')}")
        return last

    def _named(self, column: int | str, is_needed: bool) -> str | None:
        names = list(self.columns)
        try:
            return names[place_among(names, str(column) if str(column) in names else column)]
        except InputError as error:
            if is_needed:
                raise InputError(f"{self.origin.name}: {error}") from None
            return None


def as_vectors(steps: Any, layout: Layout) -> Array:
    """Return one sequence in memory as [T,D]. A DataFrame gives the layout's columns, if it names any."""
    if not hasattr(steps, "iterrows"):
        return array_of(steps, layout)
    table = Table.of_frame(steps, Origin("the DataFrame"))
    named = replace(layout, feature_columns=layout.input_columns or list(table.columns), sentence_column=None)
    return table.vectors(table.resolved(named, labelled=False))


def _as_array(series: Frame) -> Array:
    """Return a DataFrame's column with None or NaN for pandas' own missing value. Whole numbers keep every digit."""
    kind = getattr(series.dtype, "kind", "O")
    if kind == "f":
        return series.to_numpy(np.float64, na_value=np.nan) if series.hasnans else series.to_numpy()
    if kind in NUMBERS and not series.hasnans:
        return series.to_numpy()
    return series.astype(object).where(series.notna(), None).to_numpy()


def _numbers_in(column: Array, decimal_comma: bool) -> Array | None:
    if column.dtype.kind in NUMBERS:
        return column
    if column.dtype.kind == WRITTEN and "_" not in column[0]:
        with suppress(ValueError):
            return column.astype(np.float64)
    numbers = []
    for cell in column.ravel().tolist():
        if (number := float(cell) if isinstance(cell, bool) else as_number(str(cell), decimal_comma)) is None:
            return None
        numbers.append(number)
    return np.reshape(numbers, column.shape)


def _words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _is_named_as_ids(name: str) -> bool:
    return bool(name and _SEQUENCE.fullmatch(name)) or _words_of(name)[-1:] == ["id"]


def _take_turns(runs: Sequence[object], rows: int) -> bool:
    """Tell whether a column's values, one for each run of rows, return again and again after a few rows."""
    return len(runs) > 2 * len(set(runs)) and rows < _SHORTEST_RUN * len(runs)


def _counts_rows(numbers: Array) -> bool:
    return numbers.dtype.kind != "b" and len(numbers) > 10 and np.mean(np.diff(numbers) == 1) > 0.9


def _has_fractions(numbers: Array) -> bool:
    return numbers.dtype.kind == "f" and bool((np.floor(numbers) < numbers).any())
