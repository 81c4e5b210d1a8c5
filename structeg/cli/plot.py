"""Draws a run's history."""

import json
from pathlib import Path

from structeg.errors import InputError
from structeg.io import files
from structeg.io.state import opening

_MARK = "A run of structeg"
_PLOTS = files.marked("an earlier plot", _MARK.encode(), within=2**20)  # A PDF has its title at the end.


def draw(run: Path, output: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("plot needs the plot extra: pip install 'structeg[plot]'") from None
    prefixed = run / "structeg-history.json"  # where another program has the usual name
    path = prefixed if prefixed.is_file() else run / "history.json"
    if not path.is_file():
        raise InputError(f"{run} is not a finished run: it has no history.json")
    with opening(path):
        history = json.loads(path.read_bytes())
        series = {
            key: [row[key] for row in history["passes"]]
            for key in ("passes", "seconds", "primal", "dual", "gap", "dev")
        }
    if not series["passes"]:
        raise InputError(f"{run} has no passes to draw")
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    for (bounds, gap, dev), axis in zip(figure.subplots(2, 3), ("passes", "seconds")):
        for name in ("primal", "dual"):
            bounds.plot(series[axis], series[name], ".-", label=name)
        bounds.legend()
        gap.semilogy(series[axis], [max(value, 1e-16) for value in series["gap"]], ".-")
        dev.plot(series[axis], series["dev"], ".-")
        for panel, title in ((bounds, "objective"), (gap, "relative gap"), (dev, f"dev {history['metric']}")):
            panel.set(xlabel=axis, ylabel=title)
    kind = output.suffix[1:].lower() or "png"
    if kind not in ("png", "svg", "pdf"):
        raise InputError(f"--output must end in .png, .svg or .pdf, got {output}")
    with files.replacing(output, _PLOTS) as file:
        figure.savefig(file, format=kind, metadata={"Title": _MARK})
