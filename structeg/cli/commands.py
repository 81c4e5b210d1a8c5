"""The subcommands that need no Lightning."""

import json
from argparse import Namespace
from pathlib import Path

from structeg.cli.arguments import LAYOUT
from structeg.errors import InputError
from structeg.models import labelling
from structeg.models.base import Output
from structeg.models.loading import open_model
from structeg.models.reading import Reading


def _reading(arguments: Namespace) -> Reading:
    return Reading({name: getattr(arguments, name) for name in LAYOUT}, arguments.encoding or "utf-8", "--")


def _shown(text: str) -> str:
    """Users' text, without characters that a terminal would act on."""
    return text if text.isprintable() else repr(text)


def label(arguments: Namespace) -> None:
    output = Output(arguments.confidence, arguments.nbest, arguments.json)
    labelling.label(open_model(arguments.model), _reading(arguments), arguments.file, output)


def evaluate(arguments: Namespace) -> None:
    model = open_model(arguments.model)
    sentences = _reading(arguments).held_out(model, arguments.file, arguments.max_length)
    if not sentences:
        raise InputError(f"{arguments.file}: no sentence is within --max_length {arguments.max_length}")
    scores = model.score(sentences, model.predict_checked([s.inputs for s in sentences]), arguments.strict)
    if arguments.json:
        print(json.dumps({"sentences": len(sentences)} | scores))
        return
    print(f"{len(sentences):,} sentences, {scores['tokens']:,} tokens")
    print("  ".join(f"{name} {100 * score:.2f}" for name, score in scores.items() if isinstance(score, float)))
    if rows := scores.get("types"):
        width = max(4, *(len(_shown(name)) for name in rows))
        print(f"\n{'type':{width}}  precision  recall      f1   found    gold")
        for name, row in rows.items():
            rates = f"{100 * row['precision']:9.2f}  {100 * row['recall']:6.2f}  {100 * row['f1']:6.2f}"
            print(f"{_shown(name):{width}}  {rates}  {row['found']:6}  {row['gold']:6}")


def inspect(arguments: Namespace) -> None:
    model = open_model(arguments.model)
    print(
        f"{model.kind} with {(model.weights != 0).sum():,} weights that are not zero"
        + ", and an encoder" * bool(model.encoder)
    )
    print(f"labels: {' '.join(map(_shown, model.labels))}")
    print("\ntraining and certificate")
    for name, value in (model.training or {}).items():
        print(f"  {name:<10}  {value:.8g}" if isinstance(value, float) else f"  {name:<10}  {value}")
    for title, rows in model.strongest(arguments.top).items():
        print(f"\nstrongest {title}")
        for source, target, weight in rows:
            print(f"  {weight:8.4f}  {_shown(source)} -> {_shown(target)}")


def plot(arguments: Namespace) -> None:
    from structeg.cli.plot import draw

    output = Path(arguments.output or Path(arguments.run, "plot.png"))
    draw(Path(arguments.run), output)
    print(output)
