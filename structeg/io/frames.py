"""A DataFrame with a row for each token or each step, which is read as the same table in CSV would be."""

from dataclasses import replace
from typing import Any

import numpy as np

from structeg.io.formats.base import Layout, Sentence
from structeg.io.formats.columns import ColumnFormat
from structeg.io.formats.headers import TOKEN_HEADS
from structeg.io.lines import FrameLines, Origin
from structeg.io.signals import NUMBERS
from structeg.io.table import Table


def holds_rows_of_steps(given: Any) -> bool:
    """Tell whether this is a DataFrame of single values, and not one with an example's lists in each row."""
    if not hasattr(given, "iterrows") or not len(given):
        return False
    firsts = (column.dropna().iloc[:1].tolist() for _, column in given.items() if column.dtype == object)
    return not any(isinstance(cell, list | tuple | dict | np.ndarray) for cells in firsts for cell in cells)


def token_column_of(frame: Any, layout: Layout) -> int | str | None:
    """Return the column that holds tokens, or None for a signal."""
    if layout.format == "table":
        return None
    kinds = {str(name): getattr(column.dtype, "kind", "O") for name, column in frame.items()}
    if layout.token_column in kinds:
        return layout.token_column
    has_readings = any(kinds.get(str(name)) == "f" for name in layout.feature_columns)
    if has_readings and layout.token_column is None and not layout.numeric_columns:
        return None
    usual = (name for name, kind in kinds.items() if name.lower() in TOKEN_HEADS and kind not in NUMBERS)
    return next(usual, layout.token_column)


def read_frame(frame: Any, origin: Origin, layout: Layout, labelled: bool) -> tuple[list[Sentence], Layout]:
    """Return the frame's sentences or sequences, and the layout for a model that is trained on them."""
    if (token_column := token_column_of(frame, layout)) is None:
        table = Table.of_frame(frame, origin)
        layout = table.resolved(layout, labelled)
        sentences = [replace(own, line=n) for n, (_, own) in enumerate(table.sequences(layout, labelled), 1)]
        return sentences, replace(layout, format="table", width=sentences[0].inputs.shape[1])
    as_csv = replace(layout, format="columns", token_column=token_column, separator=",")
    reader = ColumnFormat(FrameLines(frame, origin), as_csv)
    if not labelled:
        return [sentence for sentence in reader.read(labelled=False) if sentence.length], layout
    sentences = reader.read_all()
    return sentences, replace(reader.learned_layout(sentences), separator=layout.separator)
