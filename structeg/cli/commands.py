"""The subcommands that need no Lightning."""

import json
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from structeg.cli.annotating import least_sure, suspect_lines
from structeg.errors import InputError, printable
from structeg.io import files, pages, storage
from structeg.io.layout import LAYOUT_OPTIONS
from structeg.io.pages import confusion_rows, counts
from structeg.io.state import opening
from structeg.models import labelling
from structeg.models.base import Model
from structeg.models.evaluation import Evaluation, as_share, wanted_measure
from structeg.models.predictor import open_model
from structeg.models.reading import DataReader
from structeg.models.suspects import suspects
from structeg.text.metrics import Scores
from structeg.text.mistakes import OUTCOMES
from structeg.text.rules import Rules

_MARK = "A run of structeg"
_PLOTS = files.marked("an earlier plot", _MARK.encode(), within=2**20)  # A PDF has its title at the end.


def label(arguments: Namespace) -> None:
    details = labelling.Details(
        arguments.confidence, arguments.nbest, arguments.json, arguments.keep, explain=arguments.explain
    )
    if arguments.min_confidence is not None:
        details = replace(details, min_confidence=as_share("--min-confidence", arguments.min_confidence))
    model = _model(arguments)
    if arguments.least_sure is None:
        details = replace(details, rules=_rules(model, arguments))
        labelling.label(model, _reader(arguments), arguments.file, details, arguments.output)
        return
    if arguments.output is not None or arguments.rules is not None or not details.is_plain:
        raise InputError("--least-sure writes one list for an annotation tool, and goes only with --keep")
    labelling.warn_if_uncalibrated(model)
    readers = _reader(arguments).unlabelled(model, arguments.file, details.keep)
    sys.stdout.writelines(least_sure(model, readers, arguments.least_sure, details))


def evaluate(arguments: Namespace) -> None:
    model = _model(arguments)
    wanted = (
        None
        if arguments.precision is arguments.recall is None
        else wanted_measure(arguments.precision, arguments.recall)
    )
    thresholds = arguments.thresholds
    if arguments.min_confidence is not None:
        thresholds = [as_share("--min-confidence", arguments.min_confidence)]
    printed = wanted, arguments.against, arguments.json, arguments.errors, arguments.confusion, thresholds
    if arguments.suspects is not None and any(printed):
        raise InputError("--suspects writes one list for an annotation tool, in place of the scores")
    evaluation = _evaluation(model, arguments)
    if arguments.against is not None:
        other = Namespace(**vars(arguments) | {"model": arguments.against, "rules": None})
        other.scorer = arguments.against_scorer or arguments.scorer
        evaluation.compare_with(_evaluation(_model(other), other))
    result = evaluation.result(arguments.errors, arguments.confusion, thresholds)
    if wanted is not None:
        result["min_confidence"] = evaluation.threshold(*wanted)
    if arguments.html is not None:
        evaluation.write_page(arguments.html, os.path.basename(arguments.file))
    if arguments.suspects is not None:
        doubted = suspects(model, evaluation.sentences, arguments.suspects)
        sys.stdout.writelines(suspect_lines(doubted, model.layout))
        return
    if arguments.json:
        print(json.dumps(result))
        return
    _print_scores(evaluation.scores, model.units)
    if thresholds:
        _print_table(pages.THRESHOLD_HEADER, pages.threshold_rows(result["thresholds"]))
    if wanted is not None:
        advice = "give --min-confidence" if model.kind in ("tagger", "nested") else "keep the marginals from"
        print(f"\nfor a {wanted[0]} of {wanted[1]:g} on new data, {advice} {result['min_confidence']}")
    if arguments.confusion:
        _print_table(["type", *OUTCOMES, "taken for"], confusion_rows(result["confusion"]))
    for error in result.get("errors", ()):
        print(f"\n{printable(error['place'])}: {error['error']}")
        print(f"  gold       {printable(error['gold_context'])}")
        print(f"  predicted  {printable(error['predicted_context'])}")


def inspect(arguments: Namespace) -> None:
    model = _model(arguments)
    encoder = "" if model.encoder is None else ", and an encoder"
    print(f"{model.kind} with {model.count_weights():,} weights that are not zero{encoder}")
    print(f"labels: {' '.join(map(printable, model.labels))}")
    if model.rules:
        print(f"rules: {printable(json.dumps(model.rules.settings(), ensure_ascii=False))}")
    print("\ntraining and certificate")
    for name, value in (model.training or {}).items():
        print(f"  {name:<10}  {value:.8g}" if isinstance(value, float) else f"  {name:<10}  {printable(str(value))}")
    for title, weights in model.strongest(arguments.top).items():
        print(f"\nstrongest {title}")
        for weight in weights:
            print(f"  {weight.value:8.4f}  {printable(weight.feature)} -> {printable(weight.label)}")


def export(arguments: Namespace) -> None:
    from structeg.cli.export import export

    model = _model(arguments)
    export(model, Path(arguments.out), arguments.format)
    if model.rules:
        logging.getLogger("structeg").warning("the export does not hold the model's rules, and will not obey them")
    print(arguments.out)


def compile(arguments: Namespace) -> None:
    from structeg.cli.ahead import compile_ahead

    print(compile_ahead(arguments.works, arguments.cpu, partial(_opened, arguments)))


def plot(arguments: Namespace) -> None:
    output = Path(arguments.output or Path(arguments.run, "plot.png"))
    _draw(Path(arguments.run), output)
    print(output)


def _model(arguments: Namespace) -> Model:
    model = _opened(arguments, arguments.model)
    model.set_precision(arguments.encoder_precision)
    return model


def _opened(arguments: Namespace, path: str) -> Model:
    """Open a model. The classes of a user's network may lie in the current folder."""
    if arguments.scorer or arguments.backbone:
        sys.path.append(os.getcwd())
    return open_model(path, arguments.scorer, arguments.backbone)


def _evaluation(model: Model, arguments: Namespace) -> Evaluation:
    rules = _rules(model, arguments)
    sentences = _reader(arguments).held_out(model, arguments.file, arguments.max_length)
    if not sentences:
        raise InputError(f"{arguments.file}: no sentence is within --max_length {arguments.max_length}")
    return Evaluation(model, sentences, arguments.strict, rules)


def _rules(model: Model, arguments: Namespace) -> Rules:
    if arguments.rules is None:
        return model.rules
    return Rules() if arguments.rules == "none" else model.checked_rules(arguments.rules)


def _reader(arguments: Namespace) -> DataReader:
    return DataReader({name: getattr(arguments, name) for name in LAYOUT_OPTIONS}, arguments.encoding or "utf-8")


def _print_scores(scores: Scores, units: tuple[str, str]) -> None:
    unknown = f" with a known label, {scores['unknown_tokens']:,} without" if "unknown_tokens" in scores else ""
    print(f"{counts(scores, units)}{unknown}")
    print("  ".join(f"{name} {100 * score:.2f}" for name, score in scores.items() if isinstance(score, float)))
    for line in pages.interval_lines(scores):
        print(line)
    if "broken_texts" in scores:
        print(f"texts that break a rule: {scores['broken_texts']:,}")
    if rows := scores.get("types"):
        width = max(4, *(len(printable(name)) for name in rows))
        print(f"\n{'type':{width}}  precision  recall      f1   found    gold")
        for name, row in rows.items():
            rates = f"{100 * row['precision']:9.2f}  {100 * row['recall']:6.2f}  {100 * row['f1']:6.2f}"
            print(f"{printable(name):{width}}  {rates}  {row['found']:6}  {row['gold']:6}")


def _print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print rows in aligned columns. The first and the last column are text, and the others numbers."""
    lines = [header, *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    print()
    for first, *numbers, last in lines:
        cells = [first.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), last]
        print("  ".join(cells).rstrip())


def _draw(run: Path, output: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("plot needs the plot extra: pip install 'structeg[plot]'") from None
    prefixed = run / f"{storage.BESIDE_ANOTHER}history.json"  # where another program has the usual name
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
    has_bounds = any(series["dual"])  # A gradient optimizer gives none.
    for (bounds, gap, dev), axis in zip(figure.subplots(2, 3), ("passes", "seconds")):
        lines = {"primal": "primal", "dual": "dual"} if has_bounds else {"primal": "training loss"}
        for key, name in lines.items():
            bounds.plot(series[axis], series[key], ".-", label=name)
        bounds.legend()
        gap.set_visible(has_bounds)
        gap.semilogy(series[axis], [max(value, 1e-16) for value in series["gap"]], ".-")
        dev.plot(series[axis], series["dev"], ".-")
        for panel, title in ((bounds, "objective"), (gap, "relative gap"), (dev, f"dev {history['metric']}")):
            panel.set(xlabel=axis, ylabel=title)
    kind = output.suffix[1:].lower() or "png"
    if kind not in ("png", "svg", "pdf"):
        raise InputError(f"--output must end in .png, .svg or .pdf, got {output}")
    with files.replacing(output, _PLOTS) as file:
        figure.savefig(file, format=kind, metadata={"Title": _MARK})
