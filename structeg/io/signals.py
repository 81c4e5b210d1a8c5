"""Numeric signals: from named columns, wherever those come from, to sequences of vectors [T,D]."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.formats.base import Layout, Sentence, place_among, tidy_label
from structeg.io.lines import Origin
from structeg.limits import LONGEST_SIGNAL

LABEL_NAMES = ("y", "label", "labels", "tag", "tags", "class", "state", "stage", "target", "activity")
TIME = re.compile(
    r"|unnamed: \d+|t|(date)?time([ _]?(m?s|sec|seconds|stamp))?|date|index|idx|step|frame|epoch", re.IGNORECASE
)
_SEQUENCE = re.compile(
    r"(seq(uence)?|sent(ence)?|subject|session|night|trial|recording|patient|user|run)?[ _]?(id)?", re.IGNORECASE
)
_LOG = logging.getLogger("structeg")
_NUMBERS = "biuf"
_SHORTEST_RUN = 3  # rows on average. Below it, a name that returns is a sequence that goes on.


class Table:
    """Columns of one length. One that is 2-D holds several features."""

    def __init__(self, columns: Mapping[str, Array], origin: Origin, place: Callable[[int], str]) -> None:
        """`place` names a row, for messages."""
        self.columns = columns
        self.origin = origin
        self.place = place

    @classmethod
    def of_frame(cls, frame: Any, origin: Origin) -> "Table":
        columns = {str(name): _as_array(column) for name, column in frame.items()}
        return cls(columns, origin, lambda row: f"{origin.name}, row {row}")

    def resolved(self, layout: Layout, labelled: bool) -> Layout:
        """With the name of every column that is read."""
        label = self._label(layout) if labelled else None
        sequence = None if layout.sentence_column is None else self._named(layout.sentence_column, layout.width is None)
        features = [name for column in layout.input_columns if (name := self._named(column, True))]
        if not features:
            features = [
                name
                for name in self.columns
                if name not in (label, sequence) and (labelled or name not in self._label_names())
            ]
            features, named_by = self._features_among(features, may_divide=layout.sentence_column is None)
            sequence = sequence or named_by
        if not features or label in features:
            raise InputError(f"{self.origin.name}: the features must be other columns than the label")
        found = {"label_column": label or layout.label_column, "sentence_column": sequence}
        return replace(layout, feature_columns=features, numeric_columns=(), **found)  # type: ignore[arg-type]

    def sequences(self, layout: Layout, labelled: bool, cuts: Sequence[int] = ()) -> list[tuple[int, Sentence]]:
        """Each with its first row. The layout is resolved. Without a column for them, they begin at the `cuts`."""
        vectors = self.vectors(layout)
        labels = signal_labels(self.columns[str(layout.label_column)], layout) if labelled else None
        if layout.sentence_column is not None:
            names = self.columns[str(layout.sentence_column)]
            names = names[np.maximum.accumulate(np.arange(len(names)) * ~_is_missing(names))]
            cuts = (np.flatnonzero(names[1:] != names[:-1]) + 1).tolist()
            self._check_runs(str(layout.sentence_column), names[[0, *cuts]] if cuts else names[:1], len(names))
        edges = pairwise(sorted({0, *cuts, len(vectors)}))
        found = [(a, Sentence(vectors[a:b], labels and labels[a:b], 0, b - a)) for a, b in edges]
        if too_long := [first for first, sentence in found if sentence.length > LONGEST_SIGNAL]:
            raise InputError(f"{self.place(too_long[0])}: the sequence has over {LONGEST_SIGNAL:,} steps, the limit")
        return found

    def vectors(self, layout: Layout) -> Array:
        names = list(map(str, layout.feature_columns))
        for name in names:
            column = self.columns[name]
            if column.dtype.kind not in _NUMBERS:
                row = next((row for row, cell in enumerate(column) if as_number(str(cell)) is None), 0)
                raise InputError(
                    f"{self.place(row)}: the column {name!r} holds {str(column[row])!r:.40}, which is no number; name "
                    f"the features with {self.origin.prefix}feature_columns"
                )
            if (place := first_unusable(column, layout.allow_nan)) is not None:
                where = f"the column {name!r}" + "".join(f" at index {index}" for index in place[1:])
                raise InputError(f"{self.place(place[0])}: {where} {unusable(column[place], self.origin.prefix)}")
        first = self.columns[names[0]]
        return first if len(names) == 1 and first.ndim == 2 else np.column_stack([self.columns[name] for name in names])

    def _check_runs(self, column: str, runs: Array, rows: int) -> None:
        """`runs` has the name of each sequence. A log that is sorted by time has several sources in turn."""
        distinct = len(set(runs.tolist()))
        if len(runs) == distinct:
            return
        found = f"{self.origin.name}: the {distinct:,} values of {column!r} stand in {len(runs):,} runs of rows"
        if len(runs) > 2 * distinct and rows < _SHORTEST_RUN * len(runs):
            raise InputError(f"{found}; sort the rows by that column, and then by time")
        _LOG.warning("%s, and each run is a sequence", found)

    def _features_among(self, names: list[str], may_divide: bool) -> tuple[list[str], str | None]:
        """And the column that names the sequences: the last with one run of each value, if it leads or is so called."""
        features: list[str] = []
        sequence = None
        for name in names:
            column = self.columns[name]
            is_last = name == names[-1] and not features
            if is_last and name and _SEQUENCE.fullmatch(name):
                raise InputError(
                    f"{self.origin.name}: there is no column of tokens or features, as {name!r} seems to name the "
                    f"sequences; if it is a feature, give {self.origin.prefix}feature_columns"
                )
            may_name = not (TIME.fullmatch(name) or is_last) and (not features or _SEQUENCE.fullmatch(name))
            if may_name and _names_runs(column):
                sequence = name if may_divide else None
                role = "names the sequences" if may_divide else "is no feature"
            elif not is_last and (TIME.fullmatch(name) or _is_text(column) or _counts_rows(column)):
                role = "is no feature"
            else:
                features.append(name)
                continue
            _LOG.warning("%s: the column %r %s", self.origin.name, name, role)
        if len(features) > 1:
            more = f" and {len(features) - 10:,} more" * (len(features) > 10)
            _LOG.warning("%s: the features are %s%s", self.origin.name, ", ".join(map(repr, features[:10])), more)
        return features, sequence

    def _label_names(self) -> list[str]:
        """Beside an x or a z, a y is an axis."""
        has_axes = any(name.lower() in ("x", "z") and column.ndim == 1 for name, column in self.columns.items())
        return [name for name in self.columns if name.lower() in LABEL_NAMES and not (has_axes and name in "yY")]

    def _label(self, layout: Layout) -> str:
        if layout.label_column is not None:
            return str(self._named(layout.label_column, True))
        named = self._label_names()
        *_, last = self.columns
        is_measured = _has_fractions(self.columns[last])
        if last not in named and (len(named) > 1 or (not named and (is_measured or self.columns[last].ndim > 1))):
            raise InputError(f"{self.origin.name}: name the labels with {self.origin.prefix}label_column")
        return last if last in named or not named else named[0]

    def _named(self, column: int | str, is_needed: bool) -> str | None:
        names = list(self.columns)
        try:
            return names[place_among(names, str(column) if str(column) in names else column)]
        except InputError as error:
            if is_needed:
                raise InputError(f"{self.origin.name}: {error}") from None
            return None


def is_frame_of_signals(frame: Any, layout: Layout) -> bool:
    """Whether a DataFrame has a row for each step, and not one for each example."""
    if not hasattr(frame, "iterrows") or not len(frame) or {"text", "tokens", layout.token_column} & set(frame.columns):
        return False
    is_flat = all(np.ndim(cell) == 0 for cell in frame.iloc[0])
    return is_flat and any(getattr(dtype, "kind", "O") in _NUMBERS for dtype in frame.dtypes)


def is_signal(tokens: Any) -> bool:
    """Whether a sentence in memory is vectors of numbers."""
    if hasattr(tokens, "dtypes") and hasattr(tokens, "iterrows"):
        return True
    if hasattr(tokens, "ndim"):
        return tokens.ndim == 2 and getattr(tokens.dtype, "kind", "f") in _NUMBERS
    first = tokens[0] if isinstance(tokens, list | tuple) and tokens else None
    if hasattr(first, "tolist"):
        first = first.tolist()  # type: ignore[union-attr]
    return isinstance(first, list | tuple) and bool(first) and all(isinstance(x, int | float | None) for x in first)


def as_vectors(steps: Any, layout: Layout, prefix: str = "the option ") -> Array:
    """One sequence in memory as [T,D]. A DataFrame gives the layout's columns, if it names any."""
    if hasattr(steps, "iterrows"):
        table = Table.of_frame(steps, Origin("the DataFrame", prefix))
        named = replace(layout, feature_columns=layout.input_columns or list(table.columns), sentence_column=None)
        return table.vectors(table.resolved(named, labelled=False))
    try:
        vectors = np.asarray(steps.detach().cpu() if hasattr(steps, "detach") else steps)
        vectors = vectors if vectors.dtype.kind in _NUMBERS else vectors.astype(np.float64)
    except (TypeError, ValueError):
        raise InputError("a sequence must be an array [T, D] of numbers") from None
    vectors = vectors.reshape(0, layout.width or 0) if vectors.shape == (0,) else vectors
    if vectors.ndim != 2 or layout.width not in (None, vectors.shape[1]):
        names = f"; the features are {list(layout.feature_columns)!r:.200}" * (len(layout.feature_columns) > 1)
        raise InputError(f"a sequence must have shape [T, {layout.width or 'D'}], got {list(vectors.shape)}{names}")
    if len(vectors) > LONGEST_SIGNAL:
        raise InputError(f"the sequence has over {LONGEST_SIGNAL:,} steps, the limit")
    if (place := first_unusable(vectors, layout.allow_nan)) is not None:
        raise InputError(f"the value at {list(place)} {unusable(vectors[place], prefix)}")
    return vectors


def first_unusable(values: Array, allow_nan: bool) -> tuple[int, ...] | None:
    with np.errstate(all="ignore"):
        if np.isfinite(values.sum()):
            return None
    is_unusable = np.isinf(values) if allow_nan else ~np.isfinite(values)
    return tuple(map(int, np.unravel_index(is_unusable.argmax(), values.shape))) if is_unusable.any() else None


def unusable(value: float, prefix: str) -> str:
    if np.isinf(value):
        return "is infinite"
    return f"is NaN or empty; fill it in, or train with {prefix}allow_nan, which takes such values as missing"


def as_number(cell: str, decimal_comma: bool = False) -> float | None:
    """NaN for the usual ways to write that it is missing, and None for what is no number."""
    if cell.strip().lower() in ("", "na", "n/a", "#n/a", "null", "none", "<na>"):
        return np.nan
    try:
        return None if "_" in cell else float(cell.replace(",", ".") if decimal_comma else cell)
    except ValueError:
        return None


def are_mostly_numbers(cells: Sequence[str]) -> bool:
    given = [cell for cell in cells if cell.strip()]
    return sum(as_number(cell, decimal_comma=True) is not None for cell in given) > len(given) / 2


def signal_labels(column: Array, layout: Layout) -> list[str | None]:
    """A missing one is unknown."""
    is_missing = _is_missing(column)
    distinct, numbers = np.unique(
        column[~is_missing].astype(str if column.dtype == object else column.dtype), return_inverse=True
    )
    names = [_label(value, layout) for value in distinct.tolist()]
    labels = np.full(len(column), None, object)
    labels[~is_missing] = np.array(names, object)[numbers]
    return labels.tolist()


def _label(value: object, layout: Layout) -> str | None:
    """1, 1.0 and "1" are one label."""
    number = as_number(value) if isinstance(value, str) else value
    if isinstance(number, int | float) and not isinstance(number, bool) and abs(number) < 1e15 and number % 1 == 0:
        if number == -100:
            return None
        value = layout.label_names[int(number)] if 0 <= number < len(layout.label_names) else int(number)
    return None if str(value) == layout.unknown_label else tidy_label(str(value))


def _is_missing(column: Array) -> Array:
    if column.dtype.kind in "OU":
        return np.array([cell is None or cell != cell or cell == "" for cell in column.tolist()], bool)
    return np.isnan(column) if column.dtype.kind == "f" else np.zeros(len(column), bool)


def _as_array(series: Any) -> Array:
    """pandas has a missing value of its own."""
    if getattr(series.dtype, "kind", "O") in _NUMBERS:
        return series.to_numpy(np.float64, na_value=np.nan) if series.hasnans else series.to_numpy()
    return series.astype(object).where(series.notna(), None).to_numpy()


def _is_text(column: Array) -> bool:
    return column.dtype.kind not in _NUMBERS and not are_mostly_numbers(list(map(str, column[:100].tolist())))


def _counts_rows(column: Array) -> bool:
    return column.ndim == 1 and column.dtype.kind in "iuf" and len(column) > 10 and np.mean(np.diff(column) == 1) > 0.9


def _has_fractions(column: Array) -> bool:
    return column.dtype.kind == "f" and bool((np.floor(column) < column).any())


def _names_runs(column: Array) -> bool:
    """Whether each of its values is a name or a whole number, and stands in one run of rows."""
    known = column[~_is_missing(column)] if column.ndim == 1 else column[:0]
    if not len(known) or _has_fractions(known):
        return False
    names = known[np.append(True, known[1:] != known[:-1])]
    return len(names) <= len(column) / 2 and len(set(names.tolist())) == len(names)
