"""Every kind of model. A kind's code loads when it is first used, since some of it needs torch."""

from dataclasses import dataclass
from enum import Flag, auto
from pkgutil import resolve_name
from typing import Any

from structeg.errors import InputError
from structeg.io import examples
from structeg.io.examples import ExampleReader


class Ability(Flag):
    NONE = 0
    ENCODER = auto()  # It can take an encoder's vectors.
    MIDDLE_LAYERS = auto()  # It takes those from the encoder's middle layers, unless told otherwise.
    COUNTS = auto()  # The solver `counts` can set its weights.
    SMO = auto()
    BACKEND = auto()  # Its structure has a choice of kernels.
    MAX_LENGTH = auto()  # It trains on, and is tuned on, the sentences of up to `max_length` words.


@dataclass(frozen=True)
class ModelKind:
    """Its code is in the folder of its `name`."""

    name: str  # as `--model.task`
    model_class: str  # in `model.py`; `build.py` has the function `build`
    formats: tuple[str, ...]  # The first is the default.
    read_examples: ExampleReader
    default_C: float  # for `hinge`, chosen on dev data. The smooth objectives take ten times as much.
    abilities: Ability = Ability.NONE
    detailed_labeller: str | None = None  # the kind whose `labeller.py` writes confidences, n-best and JSON
    encoder_C: float | None = None  # in place of `default_C`, with an encoder

    def resolve(self, module: str, name: str) -> Any:
        return resolve_name(f"structeg.models.{self.name}.{module}:{name}")


_OF_WORDS = (
    "columns", "webanno", "hipe", "pubtator", "conll2012", "conllu", "jsonl", "text", "raw", "spans", "brat", "gliner",
    "cluener",
)  # fmt: skip
_ALL = (
    ModelKind(
        "tagger",
        "Tagger",
        formats=(*_OF_WORDS, "crfsuite", "svmhmm", "table", "npz"),
        read_examples=examples.read_tagged,
        default_C=0.1,
        abilities=Ability.ENCODER | Ability.BACKEND | Ability.COUNTS | Ability.SMO,
        detailed_labeller="tagger",
    ),
    ModelKind(
        "nested",
        "NestedTagger",
        formats=_OF_WORDS,
        read_examples=examples.read_tagged,
        default_C=0.15,
        abilities=Ability.ENCODER | Ability.BACKEND,
        detailed_labeller="nested",
        encoder_C=0.04,
    ),
    ModelKind(
        "signal",
        "SignalTagger",
        formats=("table", "npz"),
        read_examples=examples.read_tagged,
        default_C=0.1,
        abilities=Ability.BACKEND,
        detailed_labeller="tagger",
    ),
    ModelKind(
        "parser",
        "SpanParser",
        formats=("trees", "text", "raw"),
        read_examples=examples.read_bracketed,
        default_C=0.02,
        abilities=Ability.ENCODER | Ability.BACKEND | Ability.MAX_LENGTH,
    ),
    ModelKind(
        "wcfg",
        "GrammarParser",
        formats=("trees", "text", "raw"),
        read_examples=examples.read_bracketed,
        default_C=0.02,
        abilities=Ability.COUNTS | Ability.MAX_LENGTH,
    ),
    ModelKind(
        "dependency",
        "DependencyParser",
        formats=("conllu", "text", "raw"),
        read_examples=examples.read_arcs,
        default_C=0.03,
        abilities=Ability.ENCODER | Ability.MIDDLE_LAYERS | Ability.MAX_LENGTH,
    ),
    ModelKind(
        "classifier",
        "Classifier",
        formats=("libsvm",),
        read_examples=examples.read_classified,
        default_C=0.1,
    ),
)
KINDS = {kind.name: kind for kind in _ALL}


def kind_named(name: str) -> ModelKind:
    if name not in KINDS:
        raise InputError(f"task must be one of {', '.join(KINDS)}, got {name!r}")
    return KINDS[name]


def kinds_with(ability: Ability) -> str:
    """For messages."""
    names = [name for name, kind in KINDS.items() if ability in kind.abilities]
    return f"the task{'s' * (len(names) > 1)} {' and '.join(names)}"
