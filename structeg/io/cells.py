"""What a cell of a table means, and how one is written so that a spreadsheet shows it as text."""

import math
import re
from collections.abc import Sequence
from itertools import count, takewhile

from structeg.errors import InputError

_MISSING = ("", "na", "n/a", "#n/a", "null", "none", "<na>")
# A number with marks between its thousands. Only the other mark before its fraction shows which is which.
_GROUPED = re.compile(r"[-+]?\d{1,3}(?P<mark>[,.'\s])\d{3}((?P=mark)\d{3})*(?!(?P=mark))[.,]\d+")
_FORMULA = re.compile(r"[-+=@].*\w", re.DOTALL)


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
