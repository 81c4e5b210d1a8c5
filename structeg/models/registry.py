"""Declares every kind of model, and opens a saved one. A kind's code loads on first use, since some needs torch."""

from dataclasses import dataclass
from pkgutil import resolve_name

from structeg.errors import InputError
from structeg.io import examples
from structeg.io.examples import ExampleReader
from structeg.io.files import PathLike
from structeg.io.state import Damaged, ModelState, opening, require
from structeg.models.base import Model


@dataclass(frozen=True)
class ModelKind:
    """What a kind of model declares about itself. Its code is named by its place within `structeg.models`."""

    name: str  # as the option `task`
    model: str  # its class
    build: str  # the function that makes its training set
    formats: tuple[str, ...]  # The first is the default.
    read_examples: ExampleReader
    default_C: float  # for `hinge`, chosen on dev data. The smooth objectives take ten times as much.
    options: tuple[str, ...] = ()  # those that it takes, of the ones that not every kind takes
    features: tuple[str, ...] | None = None  # the values of that option; None if it takes template files too
    solvers: tuple[str, ...] = ()  # those that it takes, of the ones that not every kind takes
    network_model: str | None = None  # its class in `custom/`, for a user's network
    encoder_C: float | None = None  # in place of `default_C`, with an encoder
    middle_layers: bool = False  # whether it takes an encoder's middle layers, unless told otherwise
    limits_length: bool = False  # whether it trains on, and is tuned on, the sentences of up to `max_length` words

    @property
    def model_class(self) -> type[Model]:
        return resolve_name(f"structeg.models.{self.model}")


_OF_WORDS = (
    "columns", "webanno", "hipe", "pubtator", "conll2012", "conllu", "jsonl", "text", "raw", "spans", "brat", "gliner",
    "cluener",
)  # fmt: skip
_FOR_ENTITIES = (
    "encoder",
    "backend",
    "context",
    "lexicons",
    "patterns",
    "rules",
    "word_vectors",
    "missed",
    "missed_cost",
)
_ALL = (
    ModelKind(
        "tagger",
        "tagger.model:Tagger",
        "tagger.build:build",
        formats=(*_OF_WORDS, "crfsuite", "svmhmm", "table", "npz"),
        read_examples=examples.read_tagged,
        default_C=0.1,
        options=(*_FOR_ENTITIES, "bioes", "edge_features"),
        solvers=("counts", "smo", "smo_eg"),
        network_model="tagger:NetworkTagger",
    ),
    ModelKind(
        "nested",
        "nested.model:NestedTagger",
        "nested.build:build",
        formats=_OF_WORDS,
        read_examples=examples.read_tagged,
        default_C=0.15,
        options=(*_FOR_ENTITIES, "max_width"),
        network_model="nested:NetworkNestedTagger",
        encoder_C=0.04,
    ),
    ModelKind(
        "signal",
        "signal.model:SignalTagger",
        "signal.build:build",
        formats=("table", "npz"),
        read_examples=examples.read_tagged,
        default_C=0.1,
        options=("backend", "missed_cost", "windows"),
        features=("default", "basic"),
    ),
    ModelKind(
        "parser",
        "parsers.spans:SpanParser",
        "parsers.build:build_spans",
        formats=("trees", "text", "raw"),
        read_examples=examples.read_bracketed,
        default_C=0.02,
        options=("encoder", "backend", "word_vectors"),
        network_model="parsers:NetworkSpanParser",
        features=("default", "none"),
        limits_length=True,
    ),
    ModelKind(
        "wcfg",
        "parsers.wcfg:GrammarParser",
        "parsers.build:build_wcfg",
        formats=("trees", "text", "raw"),
        read_examples=examples.read_bracketed,
        default_C=0.02,
        options=("word_vectors",),
        features=("default", "none"),
        solvers=("counts",),
        limits_length=True,
    ),
    ModelKind(
        "dependency",
        "parsers.dependency:DependencyParser",
        "parsers.build:build_dependency",
        formats=("conllu", "text", "raw"),
        read_examples=examples.read_arcs,
        default_C=0.03,
        options=("encoder", "projective", "word_vectors"),
        features=("default", "none"),
        network_model="parsers:NetworkDependencyParser",
        middle_layers=True,
        limits_length=True,
    ),
    ModelKind(
        "classifier",
        "classifier.model:Classifier",
        "classifier.build:build",
        formats=("libsvm",),
        read_examples=examples.read_classified,
        default_C=0.1,
        features=("default",),
    ),
)
KINDS = {kind.name: kind for kind in _ALL}


def kind_named(name: str) -> ModelKind:
    if name not in KINDS:
        raise InputError(f"task must be one of {', '.join(KINDS)}, got {name!r}")
    return KINDS[name]


def restore(state: ModelState, path: PathLike) -> Model:
    """Make a model of any kind from its saved state, and check it whole. `path` is for messages."""
    with opening(path):
        try:
            kind = kind_named(state.setting("kind", str))
        except InputError as error:
            raise Damaged(str(error)) from None
        model = kind.model_class.restore(state)
        require(model.layout.format in (None, *kind.formats), f"its layout has no format of a {kind.name}")
        return model
