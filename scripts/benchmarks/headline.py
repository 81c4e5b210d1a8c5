"""Writes the headline figures into the README and docs/benchmarks.md, and draws the README's picture."""

import re
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from scripts.benchmarks.common import RESULTS, say
from scripts.figures import BLUE, DOCS, GREY, ORANGE, save


class Row(NamedTuple):
    benchmark: str
    key: str  # in `RESULTS`
    work: str
    peer: str = ""
    in_readme: bool = False
    is_time: bool = True

    @property
    def ratio(self) -> float | None:
        """The peer's time over ours, if the row has both."""
        return RESULTS[self.key][1] / RESULTS[self.key][0] if self.peer and self.is_time else None

    def cells(self) -> list[str]:
        """Return the work, our figure, the peer's and the ratio."""
        figures = [_duration(figure) if self.is_time else f"{figure:.1f}" for figure in RESULTS[self.key]]
        theirs = f"{self.peer} {figures[1]}" if self.peer else ""
        return [self.work, figures[0], theirs, "" if self.ratio is None else _rounded(self.ratio)]


ROWS = [
    Row("tagger.default", "whole fit", "the whole `fit` on CoNLL-2003", "CRFsuite", in_readme=True),
    Row("tagger.default", "F1", "its test F1", "CRFsuite", in_readme=True, is_time=False),
    Row("tagger.default", "tagging", "tagging 46,000 words", "CRFsuite", in_readme=True),
    Row("clock.tagger", "label on all cores", "the whole `label` on 20 MB of prose", in_readme=True),
    Row("tagger.log", "optimum at C = 1", "reaching a CRF's optimum", "CRFsuite"),
    Row("layers.chain", "chain (32, 128, 17), loss", "a CRF layer's loss", "pytorch-crf", in_readme=True),
    Row("layers.chain", "chain (32, 128, 17), decoding", "decoding chains", "pytorch-crf"),
    Row("layers.trees", "tree (16, 40, 30), loss", "a span tree's loss", "torch-struct"),
    Row("layers.trees", "grammar (4, 30, 30, 60), loss", "a grammar's loss", "torch-struct"),
    Row("structures.dependencies", "projective (32, 40)", "a projective tree's loss", "torch-struct"),
    Row("structures.dependencies", "non-projective (32, 40)", "a non-projective tree's loss", "torch-struct"),
    Row("signals.decoding", "signal", "decoding a million steps", "hmmlearn"),
    Row("rivals.liblinear", "dna.scale, hinge", "classifying `dna.scale`", "liblinear"),
]
NAMES = list(dict.fromkeys(row.benchmark for row in ROWS))


def write() -> None:
    """Put the results of the benchmarks in `NAMES`, which must have run, in place of the old ones."""
    head = ["work", "structeg", "peer", "times as fast"]
    _replace_table(DOCS.parent / "README.md", head, [row.cells() for row in ROWS if row.in_readme])
    _replace_table(DOCS / "benchmarks.md", ["name", *head], [[f"`{row.benchmark}`", *row.cells()] for row in ROWS])
    save(_picture([row for row in ROWS if row.ratio is not None]), "speed")
    say("\nwrote README.md, docs/benchmarks.md and docs/speed.png")


def _rounded(number: float) -> str:
    return f"{float(f'{number:.2g}'):g}"


def _duration(seconds: float) -> str:
    return f"{_rounded(seconds)} s" if seconds >= 0.1 else f"{_rounded(1000 * seconds)} ms"


def _replace_table(page: Path, head: list[str], rows: list[list[str]]) -> None:
    first, *others = (f"| {' | '.join(cells)} |\n".replace("  ", " ") for cells in [head, *rows])
    table = "".join([first, "|---" * len(head) + "|\n", *others])
    text, count = re.subn(rf"{re.escape(first)}(\|.*\n)+", table, page.read_text("utf-8"))
    if count != 1:
        raise ValueError(f"{page.name} must have one table with the columns {head}, and has {count}")
    page.write_text(text, "utf-8")


def _picture(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(8.5, 0.9 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    ratios = [row.ratio for row in rows]
    names = [f"{row.work}, beside {row.peer}".replace("`", "") for row in rows]
    colours = [BLUE if ratio > 1 else ORANGE for ratio in ratios]
    bars = axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours, log=True)
    axes.bar_label(bars, [f"{_rounded(ratio)}×" for ratio in ratios], padding=3)
    axes.axvline(1, color=GREY)
    axes.set(xlabel="times as fast as the peer, on a CPU", xlim=(min(ratios) / 3, max(ratios) * 3))
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.invert_yaxis()
    return figure
