"""The arguments of the subcommands that need no Lightning."""

import argparse
from collections.abc import Callable
from typing import NoReturn

from structeg.errors import InputError
from structeg.io.layout import LAYOUT_OPTIONS
from structeg.kernels.processors import FAMILIES
from structeg.limits import MOST_BEST
from structeg.version import __version__

LIGHTNING_COMMANDS = {
    "fit": "train a model; `structeg fit --help` lists the options",
    "validate": "score a run or a checkpoint on --data.val",
    "test": "score a run or a checkpoint on --data.test",
    "predict": "label --data.predict with a run or a checkpoint",
}
_MODEL = "a folder such as run/model, a checkpoint, or a CRFsuite model"
_RULES = "a YAML file of rules for each text, in place of the model's own; or none"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


def _column(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.strip("[]").split(",") if name.strip()]


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= MOST_BEST:
        raise argparse.ArgumentTypeError(f"must be from 1 to {MOST_BEST}, got {text!r}")
    return int(text)


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"must be true or false, got {text!r}")
    return text.lower() == "true"


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)


def _add_layout(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group(
        "the file's layout", "By default it is the training file's. `fit --help` says more."
    )
    kinds: dict[str, Callable[[str], object]] = {
        "token_column": _column,
        "label_column": lambda text: list(map(_column, _names(text))) if text.startswith("[") else _column(text),
        "label_names": _names,
        "sentence_column": _column,
        "allow_nan": _truth,
    }
    kinds["feature_columns"] = kinds["numeric_columns"] = lambda text: list(map(_column, _names(text)))
    for name in (*LAYOUT_OPTIONS, "encoding"):
        group.add_argument(f"--{name}", f"--data.{name}", type=kinds.get(name, str), metavar="X")


def _add_classes(command: argparse.ArgumentParser) -> None:
    command.add_argument("--scorer", metavar="CLASS", help="the class of a network of your own, such as mine.Net")
    command.add_argument("--backbone", metavar="CLASS", help="the class of its backbone, if that is yours too")


def parser() -> argparse.ArgumentParser:
    main = _Parser("structeg", description="Train and run taggers, parsers and classifiers.")
    main.add_argument("--version", action="version", version=__version__)
    commands = main.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in LIGHTNING_COMMANDS.items():
        commands.add_parser(name, help=summary)

    def add(name: str, summary: str, first: str, meaning: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument(first, help=meaning)
        if first == "model":
            _add_classes(command)
            command.add_argument("--encoder-precision", default="auto", metavar="X", help="32-true or bf16-mixed")
        return command

    label = add("label", "write a file with predictions to standard output", "model", _MODEL)
    label.add_argument("file", nargs="?", default="-", help="a file or a folder; by default standard input")
    label.add_argument("--confidence", action="store_true", help="add each tag's probability")
    label.add_argument("--nbest", type=_count, metavar="N", help="give the N best sequences")
    label.add_argument("--json", action="store_true", help="write JSON Lines, with entities and their confidence")
    label.add_argument("--keep", action="store_true", help="keep the file's tags or spans, and fill in the rest")
    label.add_argument(
        "--least-sure", "--least_sure", type=_positive, metavar="N", help="write only the N sentences to annotate next"
    )
    label.add_argument("--output", metavar="FOLDER", help="write a file there for each one that is read")
    label.add_argument("--explain", action="store_true", help="write JSON Lines, with the reasons for each entity")
    label.add_argument(
        "--min-confidence", "--min_confidence", type=float, metavar="P", help="write every span that is so likely"
    )
    label.add_argument("--rules", metavar="FILE", help=_RULES)
    _add_layout(label)
    evaluate = add("evaluate", "score a model on a labelled file", "model", _MODEL)
    evaluate.add_argument("file", help="a file, a folder, or a corpus such as wnut17:test")
    evaluate.add_argument("--json", action="store_true", help="write the scores, from 0 to 1, as JSON")
    evaluate.add_argument(
        "--strict", action="store_true", help="count only the spans that are tagged as the scheme says"
    )
    evaluate.add_argument("--errors", action="store_true", help="list the wrong spans in their context")
    evaluate.add_argument("--confusion", action="store_true", help="count wrong types, wrong boundaries and the like")
    evaluate.add_argument("--html", metavar="FILE", help="write a page with the errors, their reasons and more")
    evaluate.add_argument("--max_length", type=int, metavar="N", help="leave out longer sentences")
    evaluate.add_argument("--against", metavar="OTHER", help="compare with another model")
    evaluate.add_argument("--against-scorer", metavar="CLASS", help="its network's class, if that is another")
    table = evaluate.add_mutually_exclusive_group()
    table.add_argument("--thresholds", action="store_true", help="show precision and recall by confidence")
    table.add_argument("--min-confidence", "--min_confidence", type=float, metavar="P", help="show them at this one")
    for measure in ("precision", "recall"):
        evaluate.add_argument(f"--{measure}", type=float, metavar="P", help=f"find the confidence for this {measure}")
    evaluate.add_argument(
        "--suspects", type=_positive, metavar="N", help="write the N likeliest wrong labels for doccano"
    )
    evaluate.add_argument("--rules", metavar="FILE", help=_RULES)
    _add_layout(evaluate)
    inspect = add("inspect", "show a model's labels, certificate and strongest weights", "model", _MODEL)
    inspect.add_argument("--top", type=_count, default=15, metavar="N", help="the length of each list")
    export = add("export", "write a tagger for use elsewhere", "model", _MODEL)
    export.add_argument("out", help="a new or empty folder, or for crfsuite a file; or an earlier export")
    export.add_argument("--format", choices=("transformers", "onnx", "crfsuite"), default="transformers")
    summary = "build the kernels now, so that no later run waits for them"
    ahead = commands.add_parser("compile", help=summary, description=summary, allow_abbrev=False)
    works = (
        "a model to serve; or tagger, nested, signal, parser, wcfg, dependency, classifier or layers; by default all"
    )
    ahead.add_argument("works", nargs="*", metavar="WHAT", help=works)
    ahead.add_argument("--cpu", choices=FAMILIES, help="also build for any processor of this family")
    _add_classes(ahead)
    plot = add("plot", "draw a run's primal, dual, gap and dev score", "run", "the run's folder")
    plot.add_argument("--output", metavar="FILE", help="by default RUN/plot.png")
    return main
