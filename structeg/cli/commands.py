"""The subcommands that need no Lightning."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from structeg.errors import InputError, printable
from structeg.io.layout import LAYOUT_OPTIONS
from structeg.io.pages import confusion_rows, counts
from structeg.models import labelling
from structeg.models.evaluation import Evaluation
from structeg.models.labelling import least_sure
from structeg.models.reading import DataReader
from structeg.models.registry import open_model
from structeg.text.metrics import Scores
from structeg.text.mistakes import OUTCOMES


def label(arguments: Namespace) -> None:
    details = labelling.Details(arguments.confidence, arguments.nbest, arguments.json, arguments.keep)
    model = open_model(arguments.model)
    if arguments.least_sure is None:
        labelling.label(model, _reader(arguments), arguments.file, details, arguments.output)
        return
    if arguments.output is not None or not details.is_plain:
        raise InputError("--least-sure writes one list for an annotation tool, and goes only with --keep")
    labelling.warn_if_uncalibrated(model)
    readers = _reader(arguments).unlabelled(model, arguments.file, details.keep)
    sys.stdout.writelines(least_sure(model, readers, arguments.least_sure, details))


def evaluate(arguments: Namespace) -> None:
    model = open_model(arguments.model)
    sentences = _reader(arguments).held_out(model, arguments.file, arguments.max_length)
    if not sentences:
        raise InputError(f"{arguments.file}: no sentence is within --max_length {arguments.max_length}")
    evaluation = Evaluation(model, sentences, arguments.strict)
    result = evaluation.result(arguments.errors, arguments.confusion)
    if arguments.html is not None:
        evaluation.write_page(arguments.html, os.path.basename(arguments.file))
    if arguments.json:
        print(json.dumps(result))
        return
    _print_scores(result, model.units)
    if arguments.confusion:
        _print_table(["type", *OUTCOMES, "taken for"], confusion_rows(result["confusion"]))
    for error in result.get("errors", ()):
        print(f"\n{printable(error['place'])}: {error['error']}")
        print(f"  gold       {printable(error['gold_context'])}")
        print(f"  predicted  {printable(error['predicted_context'])}")


def inspect(arguments: Namespace) -> None:
    model = open_model(arguments.model)
    encoder = "" if model.encoder is None else ", and an encoder"
    print(f"{model.kind} with {model.count_weights():,} weights that are not zero{encoder}")
    print(f"labels: {' '.join(map(printable, model.labels))}")
    print("\ntraining and certificate")
    for name, value in (model.training or {}).items():
        print(f"  {name:<10}  {value:.8g}" if isinstance(value, float) else f"  {name:<10}  {printable(str(value))}")
    for title, weights in model.strongest(arguments.top).items():
        print(f"\nstrongest {title}")
        for weight in weights:
            print(f"  {weight.value:8.4f}  {printable(weight.feature)} -> {printable(weight.label)}")


def export(arguments: Namespace) -> None:
    from structeg.cli.export import export

    export(open_model(arguments.model), Path(arguments.out), arguments.format)
    print(arguments.out)


def compile(arguments: Namespace) -> None:
    from structeg.cli.ahead import compile_ahead

    print(compile_ahead(arguments.works, arguments.cpu))


def plot(arguments: Namespace) -> None:
    from structeg.cli.plot import draw

    output = Path(arguments.output or Path(arguments.run, "plot.png"))
    draw(Path(arguments.run), output)
    print(output)


def _reader(arguments: Namespace) -> DataReader:
    return DataReader({name: getattr(arguments, name) for name in LAYOUT_OPTIONS}, arguments.encoding or "utf-8")


def _print_scores(scores: Scores, units: tuple[str, str]) -> None:
    unknown = f" with a known label, {scores['unknown_tokens']:,} without" if "unknown_tokens" in scores else ""
    print(f"{counts(scores, units)}{unknown}")
    print("  ".join(f"{name} {100 * score:.2f}" for name, score in scores.items() if isinstance(score, float)))
    if rows := scores.get("types"):
        width = max(4, *(len(printable(name)) for name in rows))
        print(f"\n{'type':{width}}  precision  recall      f1   found    gold")
        for name, row in rows.items():
            rates = f"{100 * row['precision']:9.2f}  {100 * row['recall']:6.2f}  {100 * row['f1']:6.2f}"
            print(f"{printable(name):{width}}  {rates}  {row['found']:6}  {row['gold']:6}")


def _print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """The first and the last column are text, and the others numbers."""
    lines = [header, *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    print()
    for first, *numbers, last in lines:
        cells = [first.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), last]
        print("  ".join(cells).rstrip())
