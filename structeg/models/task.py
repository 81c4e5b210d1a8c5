"""A model with its training data: what a solver needs."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from structeg.data.design import part_counts
from structeg.data.formats.base import Sentence
from structeg.kernels.cpu.jit import Array
from structeg.models.base import Model
from structeg.nn.scorers import Scorer
from structeg.optim import general
from structeg.optim.certificate import Report
from structeg.optim.solver import Everything, Solver
from structeg.solvers.sweep import FusedSweep

if TYPE_CHECKING:
    from structeg.models.encoder import Encoder

FUSED_BATCH = 2048  # A fused sweep updates examples one by one, so this only sets how often Python has a turn.


@dataclass
class Recipe:
    """How to build a model from training data. `training.options.Options` describes the fields."""

    features: str = "default"
    edge_features: bool = False
    min_count: int | None = None
    max_length: int = 40
    stepwise: bool = False
    counts: bool = False  # Weights come from counts, not from a solver.
    encoder: "Encoder | None" = None
    source: str = "the training data"  # for messages


@dataclass
class Task:
    model: Model
    scorer: Scorer
    sentences: Sequence[Sentence]  # those that are trained on, by id
    fused: bool = True
    partial: list[int] = field(default_factory=list)  # the lines of sentences with unknown labels

    def __post_init__(self) -> None:
        self.show()

    def __len__(self) -> int:
        return self.scorer.design.items.shape[1] - 1

    @cached_property
    def sweep(self) -> FusedSweep:
        return FusedSweep(
            self.scorer.design, self.scorer.corpus, general.Everything(lambda: self._scored(np.arange(len(self))))
        )

    @cached_property
    def hashes(self) -> Array:
        """A number for each example, which changes when it does."""
        texts = (repr((sentence.inputs, sentence.labels)).encode() for sentence in self.sentences)
        return np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts), np.int64).copy()

    @property
    def sizes(self) -> Array:
        """Of each example's θ."""
        return part_counts(self.scorer.design) if self.fused else self.scorer.dual_sizes()

    def show(self) -> None:
        """Let the model predict with the scorer's weights. On the CPU they share their memory from here on."""
        self.model.weights = self.scorer.weight.numpy(force=True)

    def step(self, solver: Any, ids: Array) -> None:
        if self.fused or not len(ids):
            solver.step(lambda: self.sweep, ids=ids)
        else:
            solver.step(lambda: self.scorer(ids), gold=self.scorer.gold(ids), ids=ids)

    def everything(self, ids: Array | None = None) -> Everything:
        """All examples, or a process's own `ids`, for a certificate."""
        return self.sweep if self.fused else lambda: self._scored(np.arange(len(self)) if ids is None else ids)

    def solve(self, solver: Solver, most_passes: int, batch_size: int = FUSED_BATCH) -> Report:
        """Train without Lightning."""
        while True:
            for ids in solver.batches(batch_size):
                self.step(solver, ids.numpy())
            report = solver.end_pass(self.everything())
            if report.converged or report.passes >= most_passes:
                self.show()
                self.__dict__.pop("sweep", None)  # It holds the duals, in a cycle that would wait for the collector.
                return report

    def by_size(self, ids: Array) -> Iterator[Array]:
        """Batches of examples of like size, with about a million parts each."""
        sizes = self.scorer.dual_sizes()
        ids = ids[np.argsort(-sizes[ids], kind="stable")]
        while len(ids):
            batch, ids = np.split(ids, [max(1, min(512, 2**20 // max(sizes[ids[0]], 1)))])
            yield batch

    def _scored(self, ids: Array) -> Iterator[tuple[Any, ...]]:
        return ((self.scorer(batch), self.scorer.gold(batch), batch) for batch in self.by_size(ids))
