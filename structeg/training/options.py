"""The `--model.*` options."""

from dataclasses import asdict, dataclass
from typing import Any

from structeg.errors import InputError, check_positive
from structeg.limits import LONGEST_PARSE
from structeg.models.loading import model_class
from structeg.optim.eg import EG
from structeg.optim.solver import Solver
from structeg.solvers import SMO, BatchEG, CompactEG, FrankWolfe, OnlineEG, SMOThenEG
from structeg.structures.objectives import objective_named

SOLVERS: dict[str, type[Solver]] = {
    "eg": EG,
    "online_eg": OnlineEG,
    "batch_eg": BatchEG,
    "compact_eg": CompactEG,
    "smo": SMO,
    "smo_eg": SMOThenEG,
    "frank_wolfe": FrankWolfe,
}
PRINTED = ("online_eg", "batch_eg", "compact_eg")
# For hinge, chosen on dev data. The smooth objectives take ten times as much.
_DEFAULT_C = {"tagger": 0.1, "parser": 0.02, "wcfg": 0.02, "dependency": 0.03, "classifier": 0.1}
_FREE = ("tol", "dual_storage", "checkpoint_seconds", "init_from", "vector_cache")  # These may change on a resume.


@dataclass
class Options:
    """What to train, and how.

    Args:
        task: tagger, parser (labelled spans), wcfg, dependency or classifier.
        C: the weight of the losses; by default one that suits the task. Of a list, the best on dev data is kept.
        objective: hinge, log or softmax_margin.
        tol: the relative duality gap at which to stop; by default 1e-2 for hinge and 1e-3 for the others.
        l1: the weight of an L1 term, which makes the model sparse.
        features: default, basic, none, or a CRF++ template file.
        edge_features: whether a tagger's transitions see the words around them.
        min_count: how often an attribute must occur; by default 1, or 3 for the constituency parsers.
        max_length: a parser trains on the sentences of up to so many words.
        encoder: a Hugging Face encoder's name or folder, for the tagger or the span parser.
        finetune_epochs: epochs in which AdamW trains the encoder; with 0 it stays frozen.
        encoder_lr: AdamW's first learning rate, which then falls linearly.
        vector_cache: the folder for the encoder's vectors; by default `vectors` in the run's folder.
        solver: eg, online_eg, batch_eg, compact_eg, smo, smo_eg, frank_wolfe, or counts for an HMM or a PCFG.
        step_size: η, for online_eg, batch_eg and compact_eg.
        start: their first θ on the gold parts.
        route: fused (CPU kernels), general (PyTorch, on any device), or auto.
        init_from: an earlier run's folder. Sentences that it had too start from their duals there.
        dual_storage: cpu, or a folder for a memory-mapped file.
        checkpoint_seconds: the time between checkpoints.
    """

    task: str = "tagger"
    C: float | list[float] | None = None
    objective: str = "hinge"
    tol: float | None = None
    l1: float = 0.0
    features: str = "default"
    edge_features: bool = False
    min_count: int | None = None
    max_length: int = 40
    encoder: str | None = None
    finetune_epochs: int = 0
    encoder_lr: float = 5e-5
    vector_cache: str | None = None
    solver: str = "eg"
    step_size: float | None = None
    start: float = 0.0
    route: str = "auto"
    init_from: str | None = None
    dual_storage: str | None = None
    checkpoint_seconds: float = 120.0

    @property
    def path(self) -> list[float]:
        """The values of C, rising."""
        if self.C is None:
            return [_DEFAULT_C[self.task] * (1 if self.objective == "hinge" else 10)]
        return sorted(set(self.C)) if isinstance(self.C, list) else [self.C]

    @property
    def tolerance(self) -> float:
        return self.tol if self.tol is not None else 1e-2 if self.objective == "hinge" else 1e-3

    def fixed(self) -> dict[str, Any]:
        """The options that a resumed run must share with its checkpoint."""
        return {name: value for name, value in asdict(self).items() if name not in _FREE} | {"C": self.path}

    def check(self, by_gradient: bool, processes: int, has_dev: bool) -> None:
        """Refuse what cannot work, before any data is read."""
        model_class(self.task)
        objective_named(self.objective)
        if not self.path:
            raise InputError("the list of C is empty")
        for C in self.path:
            check_positive("C", C)
        check_positive("tol", self.tolerance)
        check_positive("encoder_lr", self.encoder_lr)
        if self.l1:
            check_positive("l1", self.l1)
        if self.route not in ("auto", "fused", "general"):
            raise InputError(f"route must be auto, fused or general, got {self.route!r}")
        if not 0 < self.max_length <= LONGEST_PARSE:
            raise InputError(f"max_length must be from 1 to {LONGEST_PARSE}, got {self.max_length}")
        if self.min_count is not None and self.min_count < 1:
            raise InputError(f"min_count must be at least 1, got {self.min_count}")
        if self.finetune_epochs < 0:
            raise InputError(f"finetune_epochs must be at least 0, got {self.finetune_epochs}")
        if self.finetune_epochs and not self.encoder:
            raise InputError("finetune_epochs needs an encoder; give --model.encoder")
        self._check_solver(by_gradient, processes)
        if len(self.path) > 1 and not has_dev:
            raise InputError("a list of C is chosen on dev data; give --data.val")
        if len(self.path) > 1 and self.finetune_epochs:
            raise InputError("a list of C needs a frozen encoder; give one C, or finetune_epochs 0")

    def _check_solver(self, by_gradient: bool, processes: int) -> None:
        solver = self.solver
        if solver not in (*SOLVERS, "counts"):
            raise InputError(f"solver must be one of {', '.join(SOLVERS)} or counts, got {solver!r}")
        if by_gradient and solver != "eg":
            raise InputError("give --optimizer or --model.solver, not both")
        if (by_gradient or solver != "eg") and (len(self.path) > 1 or self.init_from or self.dual_storage):
            raise InputError("a list of C, init_from and dual_storage need the solver eg")
        if solver != "eg" and (self.l1 or self.finetune_epochs or processes > 1):
            raise InputError("l1, finetune_epochs and several processes need the solver eg or an --optimizer")
        if solver in PRINTED and self.step_size is None:
            raise InputError(f"the solver {solver} needs --model.step_size")
        if solver not in PRINTED and (self.step_size is not None or self.start):
            raise InputError(f"step_size and start are for the solvers {', '.join(PRINTED)}; eg needs neither")
        if solver.startswith("smo") and self.task != "tagger":
            raise InputError("SMO trains the task tagger only; use the solver eg or frank_wolfe")
        if solver == "counts" and (self.task not in ("tagger", "wcfg") or self.encoder):
            raise InputError("the solver counts is for the tasks tagger and wcfg, without an encoder")
