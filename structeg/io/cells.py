"""What a cell of a table means, and how one is written so that a spreadsheet shows it as text."""

import math
import re
from collections.abc import Sequence
from itertools import count, takewhile
from typing import Any

import numpy as np

from structeg.arrays import Array, unmasked
from structeg.errors import InputError, option
from structeg.io.layout import Layout, tidy_label
from structeg.limits import LONGEST_SIGNAL

_MISSING = ("", "na", "n/a", "#n/a", "null", "none", "<na>")
# A number with marks between its thousands. Only the other mark before its fraction shows which is which.
_GROUPED = re.compile(r"[-+]?\d{1,3}(?P<mark>[,.'\s])\d{3}((?P=mark)\d{3})*(?!(?P=mark))[.,]\d+")
_FORMULA = re.compile(r"[-+=@].*\w", re.DOTALL)
NUMBERS = "biuf"  # NumPy's kinds
WRITTEN = "T"  # the kind of a column as a file has it, in which nothing tells numbers from text
_WHOLE_NUMBER = re.compile(r"(?P<digits>0|-?[1-9][0-9]*)([.,]0)?")  # pandas writes 1.0 in a column that has gaps.
_NO_NUMBER = ("NA", "N/A", "#N/A", "<NA>", "NaN", "nan")
_UNKNOWN_NUMBER = -100
_SAMPLE = 100  # steps that show what a sequence holds


def as_number(cell: str, decimal_comma: bool = False) -> float | None:
    """Return the cell's number, or NaN for the usual ways to write that one is missing, or None for other text."""
    if cell.strip().lower() in _MISSING:
        return math.nan
    try:
        return None if "_" in cell else float(cell.replace(",", ".") if decimal_comma else cell)
    except ValueError:
        grouped = _GROUPED.fullmatch(cell.strip())
        return float(cell.replace(grouped["mark"], "").replace(",", ".")) if grouped else None


def are_mostly_numbers(cells: Sequence[str], share: float = 0.5) -> bool:
    """Tell whether more than this share of the cells that are not empty hold a number."""
    given = [cell for cell in cells if cell.strip()]
    return sum(as_number(cell, decimal_comma=True) is not None for cell in given) > share * len(given)


def guarded(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return "'" + cell if _is_formula(cell) else cell


def unguarded(cell: str) -> str:
    """Undo `guarded`."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def earlier_predictions(header: Sequence[str]) -> list[int]:
    """Find the columns that `label` has added to a table, which new predictions replace."""
    depths = takewhile(header.__contains__, (f"predicted_{depth}" for depth in count(1)))
    titles = {"predicted", "predicted_confidence"} if "predicted" in header else set(depths)
    return [
        place
        for place, (before, name) in enumerate(zip(["", *header], header))
        if name in titles or (before, name) == ("predicted", "confidence")
    ]


def check_replaceable(header: Sequence[str], features: Sequence[int | str], source: str) -> None:
    """Refuse to write predictions in place of a column that the model reads."""
    for place in earlier_predictions(header):
        if header[place] in features:
            raise InputError(
                f"{source}: the predictions would replace the feature {header[place]!r}; rename it, and train again"
            )


def confidence_title(header: Sequence[str]) -> str:
    """Name the column of confidences unlike the table's own columns."""
    replaced = earlier_predictions(header)
    is_taken = any(name == "confidence" and place not in replaced for place, name in enumerate(header))
    return "predicted_confidence" if is_taken else "confidence"


def _is_formula(cell: str) -> bool:
    return bool(_FORMULA.match(cell)) and as_number(cell, decimal_comma=True) is None


def is_signal(tokens: Any) -> bool:
    """Tell whether a sentence in memory is vectors of numbers, or the readings of a single sensor."""
    if hasattr(tokens, "dtypes") and hasattr(tokens, "iterrows"):
        return True
    if hasattr(tokens, "ndim") and tokens.ndim == 2:
        return getattr(tokens.dtype, "kind", "f") in NUMBERS
    if getattr(tokens, "ndim", None) == 1:
        tokens = tokens[:_SAMPLE].tolist()
    if not isinstance(tokens, list | tuple) or not tokens:
        return False
    first = tokens[0].tolist() if hasattr(tokens[0], "tolist") else tokens[0]
    if isinstance(first, list | tuple):
        return bool(first) and all(isinstance(x, int | float | None) for x in first)
    readings = tokens[:_SAMPLE]
    are_numbers = all(isinstance(x, int | float | np.number | None) for x in readings)
    return are_numbers and any(isinstance(x, float | np.floating) for x in readings)


def array_of(steps: Any, layout: Layout) -> Array:
    """Return one sequence as [T,D]. A masked value is missing, and a flat list is one feature."""
    try:
        vectors = unmasked(steps.detach().cpu() if hasattr(steps, "detach") else steps)
        vectors = vectors if vectors.dtype.kind in NUMBERS else vectors.astype(np.float64)
    except (TypeError, ValueError):
        raise InputError("a sequence must be an array [T, D] of numbers") from None
    if vectors.shape == (0,):
        vectors = vectors.reshape(0, layout.width or 0)
    elif vectors.ndim == 1 and layout.width in (None, 1):
        vectors = vectors[:, None]
    if vectors.ndim != 2 or layout.width not in (None, vectors.shape[1]):
        names = f"; the features are {list(layout.feature_columns)!r:.200}" if len(layout.feature_columns) > 1 else ""
        raise InputError(f"a sequence must have shape [T, {layout.width or 'D'}], got {list(vectors.shape)}{names}")
    if len(vectors) > LONGEST_SIGNAL:
        raise InputError(f"the sequence has over {LONGEST_SIGNAL:,} steps, the limit")
    if (place := first_unusable(vectors, layout.allow_nan)) is not None:
        raise InputError(f"the value at {list(place)} {unusable(vectors[place])}")
    return vectors


def first_unusable(values: Array, allow_nan: bool) -> tuple[int, ...] | None:
    """Find the first value that is infinite, or that is NaN where none is allowed."""
    with np.errstate(all="ignore"):
        if np.isfinite(values.sum()):
            return None
    is_unusable = np.isinf(values) if allow_nan else ~np.isfinite(values)
    return tuple(map(int, np.unravel_index(is_unusable.argmax(), values.shape))) if is_unusable.any() else None


def unusable(value: float) -> str:
    """Say what is wrong with a value that `first_unusable` has found."""
    if np.isinf(value):
        return "is infinite"
    return (
        f"is NaN, masked or empty; fill it in, or train with {option('data.allow_nan')}, "
        f"which takes such values as missing"
    )


def runs_of(column: Array) -> tuple[Array, list[object]]:
    """Return the first row and the value of each run of equal cells. A missing value is None."""
    firsts = np.flatnonzero(np.append(True, column[1:] != column[:-1])[: len(column)])
    values = (cell.strip() if isinstance(cell, str) else cell for cell in column[firsts].tolist())
    return firsts, [None if value != value or value == "" else value for value in values]


def signal_labels(column: Array, layout: Layout) -> list[str | None]:
    """Return each step's label as text, or None where it is unknown."""
    firsts, values = runs_of(column)
    distinct = list(dict.fromkeys(values))
    meant = _as_meant(distinct, layout) if column.dtype.kind == WRITTEN else distinct
    names = {value: _label(text, layout) for value, text in zip(distinct, meant)}
    return np.array([names[value] for value in values], object).repeat(np.diff(firsts, append=len(column))).tolist()


def _as_meant(cells: Sequence[Any], layout: Layout) -> list[object]:
    """Read a file's labels as whole numbers if all are, and no two would become one. Otherwise they are text."""
    known = [cell for cell in cells if cell not in (None, layout.unknown_label, *_NO_NUMBER)]
    numbers = {cell: int(match["digits"]) for cell in known if (match := _WHOLE_NUMBER.fullmatch(cell))}
    if known and len(set(numbers.values())) == len(known):
        return [numbers.get(cell, cell if cell == layout.unknown_label else None) for cell in cells]
    return [None if cell is None else unguarded(cell) for cell in cells]


def _label(value: object, layout: Layout) -> str | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or value == _UNKNOWN_NUMBER or str(value) == layout.unknown_label:
        return None
    names = {str(number): name for number, name in enumerate(layout.label_names)}
    return tidy_label(names.get(str(value), str(value)))
