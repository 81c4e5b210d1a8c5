"""Declares and checks the `--model.*` options. A checkpoint that lacks one resumes with its default."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, get_args, get_origin

from structeg.errors import InputError, check_positive, option
from structeg.limits import LONGEST_PARSE, WIDEST_ENTITY
from structeg.models.registry import KINDS, ModelKind, kind_named
from structeg.text.rules import Pattern, read_rules

Task = Literal["auto", "tagger", "nested", "signal", "parser", "wcfg", "dependency", "classifier"]
ObjectiveName = Literal["hinge", "log", "softmax_margin"]
SolverName = Literal["eg", "online_eg", "batch_eg", "compact_eg", "smo", "smo_eg", "frank_wolfe", "counts"]
RouteName = Literal["auto", "fused", "active", "general"]
PRINTED = "online_eg", "batch_eg", "compact_eg"  # EG as the paper prints it, with a fixed step size


def _between(least: float, most: float = math.inf) -> Callable[[str, float], None]:
    def check(name: str, value: float) -> None:
        if not least <= value <= most:
            allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise InputError(f"{name} must be {allowed}, got {value}")

    return check


def _positive_or_zero(name: str, value: float) -> None:
    if value:
        check_positive(name, value)


def _all_positive(name: str, value: float | list[float]) -> None:
    if value == []:
        raise InputError(f"the list of {name} is empty")
    for number in value if isinstance(value, list) else [value]:
        check_positive(name, number)


def _all_compile(name: str, patterns: dict[str, str]) -> None:
    for title, source in patterns.items():
        Pattern(title, source)


def _shares_or_auto(name: str, value: object) -> None:
    shares = value if isinstance(value, list) else [value]
    if value != "auto" and not (shares and all(isinstance(x, int | float) and 0 <= x < 1 for x in shares)):
        raise InputError(f"{name} must be a share from 0 to under 1, a list of them, or auto, got {value!r}")


@dataclass
class ModelOptions:
    """What to train, and how.

    Args:
        task: tagger, nested (entities), signal, parser (labelled spans), wcfg, dependency or classifier. With auto it
            is signal for vectors, nested if 1% of the training entities overlap another, and else tagger.
        C: the weight of the losses. Of a list, the best on dev data is kept. Under hinge the default is 0.1 for a
            tagger, a signal or a classifier, 0.15 for nested entities (0.04 with an encoder), 0.03 for dependencies and
            0.02 for constituents. Under the other objectives it is ten times that.
        objective: hinge, log or softmax_margin.
        tol: the relative duality gap at which to stop; by default 1e-2 for hinge and 1e-3 for the others.
        l1: the weight of an L1 term, which makes the model sparse.
        features: default, basic, none, or a CRF++ template file. For a signal, basic leaves out the squares.
        windows: whether a signal's model sees the means and spreads of the steps around each, or of the past ones, or
            none. The default is around, or none with the features basic.
        edge_features: whether a tagger's transitions see the words around them.
        min_count: how often an attribute must occur; by default 1, or 3 for the constituency parsers.
        max_length: a parser trains on the sentences of up to so many words; by default 200 for dependencies, else 40.
        max_width: the most tokens of a nested entity; by default enough for 99.5% of those in training, from 8 to 32.
        missed_cost: what the margin charges for a miss, where any other mistake costs 1. More raises recall. By default
            1 for a tagger, and from 1 to 6 for nested entities, by how rare they are among all spans.
        missed: the share of the entities that the training data fails to mark. Of a list, the best on dev data is
            kept; auto compares how many entities the two have.
        projective: whether the dependency parser rules crossing arcs out.
        encoder: a Hugging Face encoder's name or folder, for any task but wcfg and classifier.
        encoder_layers: the layers whose mean is a word's vector, where 0 is the embeddings and -1 the last; by
            default the last four, or the middle ones for the dependency parser.
        last_subword: whether a word's vector has that of its last subword beside that of its first.
        bioes: whether a tagger of chunks also learns which tokens end one. Its tags stay in the data's scheme.
        context: whether a tagger reads the document around a sentence; by default it does where the data marks
            documents and has chunks, with the default features and no fine-tuning. Training hides the document from a
            third of the sentences.
        lexicons: for a tagger, files with a name of one or several words on each line; or a dict from a title to such a
            file or to a list of names.
        patterns: for a tagger, a dict from a title to a regular expression. The tokens that it matches get a feature.
        rules: what the entities of each text must obey, as a YAML file or a dict. They are saved with the model.
        word_vectors: a text file of GloVe, word2vec or fastText; or an encoder's name or folder, of which only the
            table of pieces is used. A parser's tagger reads them.
        finetune_epochs: epochs in which AdamW trains the encoder; with 0 it stays frozen.
        encoder_lr: AdamW's first learning rate, which then falls linearly.
        vector_cache: the folder for the encoder's vectors; by default `vectors` in the run's folder.
        solver: eg, online_eg, batch_eg, compact_eg, smo, smo_eg, frank_wolfe, or counts for an HMM or a PCFG.
        step_size: η, for online_eg, batch_eg and compact_eg.
        start: their first θ on the gold parts.
        route: fused (CPU kernels), active (the same on a few labels for each token), general (PyTorch, on any device),
            or auto. From 64 labels on, auto is active, given hinge, one process, and no vectors or edge features. Its
            gap still covers all labels.
        backend: the layer's kernel on the general route and under a gradient optimizer, such as triton.
        init_from: an earlier run's folder. Sentences that it had too start from their duals there.
        dual_storage: cpu, or a folder for a memory-mapped file.
        checkpoint_seconds: the time between checkpoints.
    """

    task: Task = "auto"
    C: Annotated[float | list[float] | None, _all_positive] = None
    objective: ObjectiveName = "hinge"
    tol: Annotated[float | None, check_positive] = None
    l1: Annotated[float, _positive_or_zero] = 0.0
    features: str = "default"
    edge_features: bool = False
    min_count: Annotated[int | None, _between(1)] = None
    max_length: Annotated[int | None, _between(1, LONGEST_PARSE)] = None
    encoder: str | None = None
    finetune_epochs: Annotated[int, _between(0)] = 0
    encoder_lr: Annotated[float, check_positive] = 5e-5
    vector_cache: str | None = None
    solver: SolverName = "eg"
    step_size: float | None = None
    start: float = 0.0
    route: RouteName = "auto"
    init_from: str | None = None
    dual_storage: str | None = None
    checkpoint_seconds: float = 120.0
    backend: Literal["reference", "numba", "shallow", "triton"] | None = None
    encoder_layers: list[int] | None = None
    last_subword: bool = False
    bioes: bool = False
    context: bool | None = None
    lexicons: list[str] | dict[str, list[str] | str] | None = None
    patterns: Annotated[dict[str, str] | None, _all_compile] = None
    rules: Annotated[dict[str, dict[str, Any]] | str | None, lambda _, rules: read_rules(rules)] = None
    word_vectors: str | None = None
    projective: bool = True
    max_width: Annotated[int | None, _between(1, WIDEST_ENTITY)] = None
    windows: Literal["around", "past", "none"] | None = None
    missed_cost: Annotated[float | None, check_positive] = None
    missed: Annotated[float | list[float] | str | None, _shares_or_auto] = None

    @property
    def kind(self) -> ModelKind:
        return kind_named("tagger" if self.task == "auto" else self.task)

    @property
    def C_values(self) -> list[float]:
        """The values of C to train with, in rising order."""
        if self.C is None:
            usual = (self.kind.encoder_C if self.encoder else None) or self.kind.default_C
            return [usual * (1 if self.objective == "hinge" else 10)]
        return sorted(set(self.C)) if isinstance(self.C, list) else [self.C]

    @property
    def longest(self) -> int:
        """The most words of a sentence that trains a parser."""
        return self.max_length or (200 if self.task == "dependency" else 40)

    @property
    def tolerance(self) -> float:
        return default_tol(self.objective) if self.tol is None else self.tol


def default_tol(objective: str) -> float:
    return 1e-2 if objective == "hinge" else 1e-3


def check_choice(name: str, value: object) -> None:
    """Refuse a value that the option's `Literal` does not list."""
    declared = ModelOptions.__annotations__[name]
    literals = [part for part in (declared, *get_args(declared)) if get_origin(part) is Literal]
    if literals and value is not None and value not in (choices := get_args(literals[0])):
        raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def check_model_options(options: ModelOptions, is_final: bool = True) -> None:
    """Hold the options against their own declarations, against those of their kind of model, and against each other.

    Until the task `is_final`, the data may yet show a signal.
    """
    kind = options.kind
    for field in fields(options):
        value = getattr(options, field.name)
        check_choice(field.name, value)
        if value is None:
            continue
        for check in getattr(field.type, "__metadata__", ()):
            check(field.name, value)
        takers = [name for name, other in KINDS.items() if field.name in other.options]
        may_be_signal = options.task in ("auto", "tagger") and takers == ["signal"] and not is_final
        if takers and kind.name not in takers and bool(value) != bool(field.default) and not may_be_signal:
            raise InputError(f"{field.name} is for {_tasks(takers)} only, and the task here is {kind.name}")
    takers = [name for name, other in KINDS.items() if options.solver in other.solvers]
    if takers and kind.name not in takers:
        raise InputError(f"the solver {options.solver} is for {_tasks(takers)} only; use eg or frank_wolfe")
    if kind.features is not None and options.features not in kind.features:
        raise InputError(f"the features of the task {kind.name} are {' or '.join(kind.features)}")
    _check_together(options)


def _tasks(names: Sequence[str]) -> str:
    return f"the task {names[0]}" if len(names) == 1 else f"the tasks {', '.join(names[:-1])} and {names[-1]}"


def _check_together(options: ModelOptions) -> None:
    """Refuse options that need another, or that cannot go together."""
    solver = options.solver
    for name in ("encoder_layers", "last_subword", "finetune_epochs"):
        if getattr(options, name) and not options.encoder:
            raise InputError(f"{name} needs an encoder; give {option('model.encoder')}")
    if options.word_vectors and (options.finetune_epochs or solver == "counts"):
        raise InputError("word_vectors need a frozen encoder or none, and no solver counts")
    if options.missed_cost and (options.objective == "log" or options.route == "active"):
        raise InputError("missed_cost needs hinge or softmax_margin, and cannot take the active route")
    if solver == "counts" and (options.encoder or options.missed_cost or options.missed is not None):
        raise InputError("the solver counts takes no encoder, missed or missed_cost")
    if options.backend is not None and options.route == "fused":
        raise InputError(f"the fused route has its own kernels; leave out {option('model.backend')}")
    if len(options.C_values) > 1 and options.finetune_epochs:
        raise InputError("a list of C needs a frozen encoder; give one C, or finetune_epochs 0")
    if solver in PRINTED and options.step_size is None:
        raise InputError(f"the solver {solver} needs {option('model.step_size')}")
    if solver not in PRINTED and (options.step_size is not None or options.start):
        raise InputError(f"step_size and start are for the solvers {', '.join(PRINTED)}; eg needs neither")


def shareable_name(encoder: str) -> str:
    """Name an encoder for a saved model. A folder is named without the path to it, since models get shared."""
    return os.path.basename(os.path.abspath(encoder)) if os.path.isdir(encoder) else encoder
