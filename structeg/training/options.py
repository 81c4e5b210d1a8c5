"""The options of a run beside the model's own, and the checks of them all together."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from structeg.devices import widest
from structeg.errors import InputError, as_whole, check_positive
from structeg.io.formats.base import LAYOUT_OPTIONS
from structeg.io.state import Json
from structeg.limits import LONGEST_PARSE, WIDEST_ENTITY
from structeg.models.options import ModelOptions
from structeg.models.reading import DataReader
from structeg.models.registry import Ability, kind_named, kinds_with
from structeg.optim.eg_solver import EGSolver
from structeg.optim.ranks import Ranks
from structeg.optim.solver import Solver
from structeg.solvers.marginals import FrankWolfeSolver, SMOSolver, SMOThenEGSolver
from structeg.solvers.printed import BatchSolver, CompactSolver, OnlineSolver
from structeg.structures.contract.objectives import objective_named

SOLVERS: dict[str, type[Solver]] = {
    "eg": EGSolver,
    "online_eg": OnlineSolver,
    "batch_eg": BatchSolver,
    "compact_eg": CompactSolver,
    "smo": SMOSolver,
    "smo_eg": SMOThenEGSolver,
    "frank_wolfe": FrankWolfeSolver,
}
PRINTED = ("online_eg", "batch_eg", "compact_eg")  # EG as the paper prints it, with a fixed step size
MOST_PASSES = 500
_GRADIENT_EPOCHS = 10
_BACKENDS = ("reference", "numba", "shallow", "triton")
_PRECISIONS = {None: False, 32: False, "32": False, "32-true": False, "bf16": True, "bf16-mixed": True}


@dataclass
class DataOptions:
    """The data: files, folders, or corpora such as wnut17:train.

    Args:
        train: the labelled data to train on.
        val: dev data, scored after each pass and by `validate`.
        test: for `test`.
        predict: for `predict`.
        format: columns, conllu, conll2012, webanno, hipe, jsonl, spans, gliner, cluener, pubtator, brat, table, npz,
            crfsuite, svmhmm, libsvm, trees, examples, text or raw; by default the file shows it.
        encoding: of all the files.
        token_column: a number from 1, a name from the header, a key of JSON, or in CoNLL-U such as lemma or misc.name.
        label_column: the same; by default the last, upos or tags. A list names a column for each depth of nesting.
        feature_columns: further columns that the features read; or a signal's features, by default all its numbers.
        numeric_columns: further columns that hold numbers, and not categories.
        scheme: how the tags mark chunks: IOB2, IOB1, IO, IOE2, IOE1, BIOES, BILOU or BMES; bare for types without
            prefixes, of which a run is one chunk; or none for plain labels. By default the tags decide.
        sentence_column: in a file without blank lines, the column that names the sentences or sequences.
        offsets: how spans count: characters, or utf16 as doccano does; with _lf after either, a CRLF counts as one.
        separator: tab, space or one character; by default that of the first row.
        unknown_label: marks a token whose label is not known; by default ? among chunk tags. With '' none does.
        allow_nan: whether NaN and empty cells in a signal are missing values, and no error.
        label_names: the names of numbered tags in JSON Lines.
        cut: where texts are cut into sentences. With auto, never at a kind of place that a training span runs over.
            With never, each text stays whole. With sentences, at every stop and line break that ends one.
        batch_size: examples in a step of one process; by default 2048 fused (512 over several), 64 general (up
            to 512 on a GPU), and 16 by gradient.
    """

    train: str | None = None
    val: str | None = None
    test: str | None = None
    predict: str | None = None
    format: str | None = None
    encoding: str = "utf-8"
    token_column: int | str | None = None
    label_column: int | str | list[int | str] | None = None
    feature_columns: list[int | str] | None = None
    separator: str | None = None
    unknown_label: str | None = None
    label_names: list[str] | None = None
    batch_size: int | None = None
    numeric_columns: list[int | str] | None = None
    scheme: str | None = None
    sentence_column: int | str | None = None
    offsets: str | None = None
    allow_nan: bool | None = None
    cut: str | None = None

    def reader(self, prefix: str = "--data.") -> DataReader:
        return DataReader({name: getattr(self, name) for name in LAYOUT_OPTIONS}, self.encoding, prefix)


@dataclass(frozen=True)
class Recipe:
    """How a run makes its features, beyond the user's options. A resumed run takes its checkpoint's."""

    data: Json = field(default_factory=dict)  # `--data` options, over the user's
    model: Json = field(default_factory=dict)  # the same for `--model`
    blind_passes: int = 3  # for a tagger that only makes a parser's training tags as faulty as those of new text
    adapts_encoder: bool = True  # whether its tokenizer and layers are suited to its family
    scales_dimensions: bool = True  # whether each dimension of the vectors has a scale of its own
    vector_type: str = "int16"  # of the stored vectors
    drops_unlabelled: bool = True  # whether the rows of which nothing is known are left out
    withstands_outliers: bool = True  # whether they have no part in a feature's scale
    spares_held_out: bool = True  # whether fine-tuning leaves some examples unseen, where there is no dev data


@dataclass
class RunOptions:
    """How and where a run takes its steps. On the command line, these come from `--trainer.*` and the like."""

    seed: int = 0
    batch_size: int | None = None
    ranks: Ranks = field(default_factory=lambda: Ranks(None, torch.device("cpu")))
    active: bool = True  # whether it may take the active route
    fused_beside_gpu: bool = False  # whether a GPU serves only the encoder, where the fused route can do the rest
    bfloat16: bool = False  # for the encoder
    vector_cache: Path | None = None  # unless the model's options name one
    optimizer: Callable[[list[Tensor]], Optimizer] | None = None  # in place of a solver
    lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str | None = None
    accumulate_grad_batches: int = 1
    recipe: Recipe = field(default_factory=Recipe)
    device_for_encoder: torch.device | None = None  # where that is not the ranks' device

    @property
    def encoder_device(self) -> torch.device:
        return self.device_for_encoder or self.ranks.device

    def on(self, device: torch.device, group: "dist.ProcessGroup | None" = None) -> "RunOptions":
        """A device without float64 serves only the encoder."""
        if widest(device) == torch.float64:
            return replace(self, ranks=Ranks(group, device))
        return replace(self, ranks=Ranks(group, torch.device("cpu")), device_for_encoder=device)


def default_max_epochs(options: ModelOptions, by_gradient: bool) -> int:
    return (options.finetune_epochs or _GRADIENT_EPOCHS) if by_gradient else MOST_PASSES


def uses_bfloat16(precision: object) -> bool:
    if precision not in list(_PRECISIONS):
        raise InputError(
            f"precision {precision} cannot work, since duals are float64; use 32-true, or bf16-mixed for the encoder"
        )
    return _PRECISIONS[precision]


def device_type(accelerator: object, options: ModelOptions, by_gradient: bool) -> str:
    """`auto` takes a GPU only for what the fused route does not do faster."""
    if accelerator == "auto":
        wanted = options.encoder or by_gradient or options.route == "general"
        return "cuda" if wanted and torch.cuda.is_available() else "cpu"
    if accelerator == "mps":
        if not options.encoder:
            raise InputError("mps serves only an encoder, since duals are float64; use --trainer.accelerator cpu")
        if not torch.backends.mps.is_available():
            raise InputError("torch sees no MPS device here; use --trainer.accelerator cpu")
        return "mps"
    if accelerator not in ("cpu", "gpu", "cuda"):
        raise InputError(f"the accelerator {accelerator} cannot work, since duals are float64; use cpu, gpu or mps")
    if accelerator != "cpu" and not torch.cuda.is_available():
        raise InputError("torch sees no CUDA GPU here; use --trainer.accelerator cpu")
    return "cpu" if accelerator == "cpu" else "cuda"


def check_options(options: ModelOptions, run: RunOptions, processes: int, has_dev: bool) -> None:
    """Refuse what cannot work, before any data is read."""
    _check_values(options)
    _check_solver(options, run.optimizer is not None, processes)
    _check_gradient_steps(options, run)
    if options.encoder and Ability.ENCODER not in options.kind.abilities:
        raise InputError(f"an encoder serves {kinds_with(Ability.ENCODER)} only")
    if (options.encoder_layers or options.last_subword) and not options.encoder:
        raise InputError("encoder_layers and last_subword need an encoder; give --model.encoder")
    task = options.kind.name
    if (options.context or options.lexicons or options.word_vectors) and task not in ("tagger", "nested"):
        raise InputError("context, lexicons and word_vectors are for the tasks tagger and nested only")
    if options.bioes and task != "tagger":
        raise InputError("bioes is for the task tagger only")
    if options.max_width and task != "nested":
        raise InputError("max_width is for the task nested only; give --config nested")
    if options.missed_cost and (task not in ("tagger", "nested", "signal") or options.objective == "log"):
        raise InputError("missed_cost is for the tasks tagger and nested, under hinge or softmax_margin")
    if options.missed_cost and (options.solver == "counts" or options.route == "active"):
        raise InputError("missed_cost cannot go with the solver counts or the active route")
    if options.missed is not None:
        _check_missed(options, has_dev)
    if not options.projective and options.task != "dependency":
        raise InputError("projective is for the task dependency only")
    if options.word_vectors and options.encoder:
        raise InputError("an encoder brings its own vectors; give --model.word_vectors or --model.encoder")
    if options.finetune_epochs and not options.encoder:
        raise InputError("finetune_epochs needs an encoder; give --model.encoder")
    if len(options.C_values) > 1 and not has_dev:
        raise InputError("a list of C is chosen on dev data; give --data.val")
    if len(options.C_values) > 1 and options.finetune_epochs:
        raise InputError("a list of C needs a frozen encoder; give one C, or finetune_epochs 0")
    if run.batch_size is not None and run.batch_size < 1:
        raise InputError(f"batch_size must be at least 1, got {run.batch_size}")


def _check_values(options: ModelOptions) -> None:
    if options.task != "auto":
        kind_named(options.task)
    if options.missed_cost is not None:
        check_positive("missed_cost", options.missed_cost)
    if options.max_width is not None and not 0 < options.max_width <= WIDEST_ENTITY:
        raise InputError(f"max_width must be from 1 to {WIDEST_ENTITY}, got {options.max_width}")
    objective_named(options.objective)
    if not options.C_values:
        raise InputError("the list of C is empty")
    for C in options.C_values:
        check_positive("C", C)
    check_positive("tol", options.tolerance)
    check_positive("encoder_lr", options.encoder_lr)
    if options.l1:
        check_positive("l1", options.l1)
    if options.route not in ("auto", "fused", "active", "general"):
        raise InputError(f"route must be auto, fused, active or general, got {options.route!r}")
    if options.backend is not None:
        if Ability.BACKEND not in options.kind.abilities:
            raise InputError(f"a backend serves {kinds_with(Ability.BACKEND)} only")
        if options.backend not in _BACKENDS:
            raise InputError(f"backend must be one of {', '.join(_BACKENDS)}, got {options.backend!r}")
        if options.route == "fused":
            raise InputError("the fused route has its own kernels; leave out --model.backend")
    if not 0 < options.max_length <= LONGEST_PARSE:
        raise InputError(f"max_length must be from 1 to {LONGEST_PARSE}, got {options.max_length}")
    if options.min_count is not None and options.min_count < 1:
        raise InputError(f"min_count must be at least 1, got {options.min_count}")
    if options.finetune_epochs < 0:
        raise InputError(f"finetune_epochs must be at least 0, got {options.finetune_epochs}")


def _check_missed(options: ModelOptions, has_dev: bool) -> None:
    shares = options.missed if isinstance(options.missed, list) else [options.missed]
    if options.missed != "auto" and not (shares and all(isinstance(x, int | float) and 0 <= x < 1 for x in shares)):
        raise InputError(f"missed must be a share from 0 to under 1, a list of them, or auto, got {options.missed!r}")
    if options.kind.name not in ("tagger", "nested") or options.solver == "counts":
        raise InputError("missed is for the tasks tagger and nested, and not for the solver counts")
    if not (has_dev or isinstance(options.missed, int | float)):
        raise InputError(f"missed {options.missed} is chosen on dev data; give --data.val")


def _check_solver(options: ModelOptions, by_gradient: bool, processes: int) -> None:
    solver = options.solver
    abilities = options.kind.abilities
    if solver not in (*SOLVERS, "counts"):
        raise InputError(f"solver must be one of {', '.join(SOLVERS)} or counts, got {solver!r}")
    if by_gradient and solver != "eg":
        raise InputError("give --optimizer or --model.solver, not both")
    if (by_gradient or solver != "eg") and (len(options.C_values) > 1 or options.init_from or options.dual_storage):
        raise InputError("a list of C, init_from and dual_storage need the solver eg")
    if solver != "eg" and (options.l1 or options.finetune_epochs or processes > 1):
        raise InputError("l1, finetune_epochs and several processes need the solver eg or an --optimizer")
    if solver in PRINTED and options.step_size is None:
        raise InputError(f"the solver {solver} needs --model.step_size")
    if solver not in PRINTED and (options.step_size is not None or options.start):
        raise InputError(f"step_size and start are for the solvers {', '.join(PRINTED)}; eg needs neither")
    if solver.startswith("smo") and Ability.SMO not in abilities:
        raise InputError(f"SMO trains {kinds_with(Ability.SMO)} only; use the solver eg or frank_wolfe")
    if solver == "counts" and (Ability.COUNTS not in abilities or options.encoder):
        raise InputError(f"the solver counts is for {kinds_with(Ability.COUNTS)}, without an encoder")


def _check_gradient_steps(options: ModelOptions, run: RunOptions) -> None:
    as_whole("accumulate_grad_batches", run.accumulate_grad_batches)
    if run.gradient_clip_val:
        check_positive("gradient_clip_val", run.gradient_clip_val)
    if run.gradient_clip_algorithm not in (None, "norm", "value"):
        raise InputError(f"gradient_clip_algorithm must be norm or value, got {run.gradient_clip_algorithm!r}")
    if run.lr_scheduler is not None and run.optimizer is None:
        raise InputError("--lr_scheduler needs an --optimizer; EG has no learning rate")
    has_gradients = run.optimizer is not None or options.finetune_epochs
    if not has_gradients and (run.gradient_clip_val or run.accumulate_grad_batches > 1):
        raise InputError("clipping and accumulation need an --optimizer or finetune_epochs; EG takes no gradient steps")
