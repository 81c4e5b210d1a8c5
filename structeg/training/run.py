"""The one training loop. `structeg.fit`, the command line, the estimators and `EGModule` all drive it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import PurePath

import numpy as np
from torch.optim import Optimizer

from structeg.arrays import Array
from structeg.errors import InputError, option
from structeg.io.sentences import Sentence
from structeg.io.state import Json, require
from structeg.models.base import Model
from structeg.models.options import ModelOptions, shareable_name
from structeg.models.training_set import TrainingSet, left_unseen
from structeg.report import Report
from structeg.training.options import RunOptions

_PASSES_A_TURN = 10  # The most passes of EG before an epoch by gradient.
_GRADIENT_BATCH = 16


@dataclass
class Turns:
    """Where a run stands in its turns: EG for a head, and a gradient optimizer for the network under it."""

    gradient_epochs: int = 0  # that are done
    by_gradient: bool = False  # whether the present epoch is one
    passes_since: int = 0  # of EG, since the last

    def after_pass(self, converged: bool, wanted_epochs: int) -> None:
        self.passes_since += 1
        self.by_gradient = self.gradient_epochs < wanted_epochs and (converged or self.passes_since >= _PASSES_A_TURN)

    def after_gradient_epoch(self) -> None:
        self.gradient_epochs += 1
        self.by_gradient = False
        self.passes_since = 0


class Run(ABC):
    """A pass is a `step` for each batch of `plan`, and then `end_pass`. Its `state` can be saved after any step."""

    saved_route = "general"  # as a checkpoint notes it

    def __init__(
        self, training_set: TrainingSet, options: ModelOptions, run_options: RunOptions, dev: Sequence[Sentence] = ()
    ) -> None:
        self.training_set = training_set
        self.options = options
        self.run_options = run_options
        self.ranks = run_options.ranks
        self.dev = dev
        self.C = options.C_values[0]
        self.turns = Turns()
        self.history: list[Json] = []  # a row for each pass that has a report
        self.epoch = 0  # passes that are done, those that train the encoder included
        self.steps = 0
        self.cursor = 0  # the steps of this pass that are done
        self.planned = 0  # and all its steps; 0 if that is not known
        self._dev_score: Callable[[], float] | None = None  # of the dev data
        self.unseen = np.zeros(0, np.int64)  # the examples that gradient steps on an encoder leave out, to calibrate
        if options.finetune_epochs and not dev and run_options.recipe.spares_held_out:
            self.unseen = left_unseen(len(training_set), run_options.seed)

    @property
    def model(self) -> Model:
        return self.training_set.model

    # The loop.

    def train(self, max_epochs: int, after_step: Callable[[], None] = lambda: None) -> None:
        """Take passes until the run is done. Lightning's trainer makes the same calls."""
        while not self.done and self.epoch < max_epochs:
            for ids in self.plan():
                self.step(ids)
                if self.cursor == self.planned:
                    self.end_pass()
                after_step()

    def plan(self) -> list[Array]:
        """Return the batches of ids that remain of this pass. A resumed run gets the same."""
        batches = self._batches()
        if self.planned != len(batches) and (self.planned or self.cursor >= len(batches)):
            self.cursor = 0  # The pass was begun on other devices, so it begins again.
        self.planned = len(batches)
        require(0 <= self.cursor < self.planned, "its place in the pass does not exist")
        return batches[self.cursor :]

    def step(self, ids: Array) -> None:
        self._update(ids)
        self.cursor += 1
        self.steps += 1

    def end_pass(self) -> None:
        self.cursor = 0
        self.epoch += 1
        self._end_pass()

    def finish(self) -> Report | None:
        """Give the model the weights to keep, and say how they were trained. Training may still go on from here."""
        report, C = self._keep_best()
        self.training_set.update_model()
        self.describe(report, C)
        return report

    def describe(self, report: Report | None, C: float) -> None:
        """Note in the model how its present weights were trained."""
        options = self.options
        training: Json = {"solver": options.solver, "data": PurePath(self.training_set.name).name}
        if options.encoder is not None:
            training["encoder"] = shareable_name(options.encoder)
            training["finetune_epochs"] = options.finetune_epochs
        if self.training_set.missed is not None:
            training["missed"] = self.training_set.missed
        if report is not None:
            training |= {"objective": options.objective, "C": C, "l1": options.l1, "examples": len(self.training_set)}
            training |= {name: value for name, value in report.as_dict().items() if name != "seconds"}
        if options.objective != "log" and options.solver != "counts":
            training["calibrated"] = False
        self.model.training = training

    def metric_names(self) -> list[str]:
        return ["primal", "dual", "gap", *([f"val_{self.model.metric}"] if self.dev else [])]

    def check_metric(self, name: str) -> None:
        if name not in self.metric_names():
            hint = "" if self.dev else f"; a score needs {option('data.val')}"
            raise InputError(f"there is no metric {name!r} to monitor, only {', '.join(self.metric_names())}{hint}")

    def metrics(self) -> dict[str, float]:
        """Return the bounds and the dev score of the last pass that has a report."""
        row = self.history[-1]
        return dict(zip(self.metric_names(), (row["primal"], row["dual"], row["gap"], row["dev"])))

    # Saving and resuming.

    def state(self) -> Json:
        """Return what a resume needs, beside `optimizer_states` and the encoder's weights."""
        counts = {"epoch": self.epoch, "steps": self.steps, "cursor": self.cursor, "planned": self.planned}
        return counts | {"history": self.history, "turns": asdict(self.turns), "C": self.C}

    def optimizer_states(self) -> list[Json]:
        """Return the optimizers' states. A solver's holds only this process's duals."""
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load(self, state: Json, optimizer_states: list[Json]) -> None:
        self.epoch = state["epoch"]
        self.steps = state["steps"]
        self.cursor = state["cursor"]
        self.planned = state["planned"]
        self.history = state["history"]
        self.turns = Turns(**state["turns"])
        self.C = state["C"]
        for optimizer, saved in zip(self.optimizers, optimizer_states, strict=True):
            optimizer.load_state_dict(saved)

    # What each kind of run supplies.

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers that work by gradient."""
        return []

    def best_so_far(self) -> Report | None:
        """Put the weights for a checkpoint's model into the scorer. Returns their report, if they have one."""
        return None

    @property
    @abstractmethod
    def done(self) -> bool: ...

    @abstractmethod
    def _batches(self) -> list[Array]: ...

    @abstractmethod
    def _update(self, ids: Array) -> None: ...

    @abstractmethod
    def _end_pass(self) -> None: ...

    @abstractmethod
    def _keep_best(self) -> tuple[Report | None, float]:
        """Put the weights to keep into the scorer. Returns their report and their C."""

    # Shared by them.

    def _record(self, report: Report) -> None:
        """Add a pass's report to the history, with the model's score on the dev data."""
        score = None
        if self.dev:
            self.training_set.update_model()
            self._dev_score = self._dev_score or self.model.judge(self.dev)
            score = self._dev_score()
        self.history.append(report.as_dict() | {"C": self.C, "dev": score})

    def _gradient_batches(self) -> list[Array]:
        """Return this process's share of each step of an epoch by gradient. A share may be empty."""
        options = self.run_options
        size = (options.batch_size or _GRADIENT_BATCH) * options.accumulate_grad_batches * self.ranks.size
        order = np.random.default_rng([options.seed, self.epoch]).permutation(len(self.training_set))
        order = self._grouped_by_length(order, size)
        steps = (order[begin : begin + size] for begin in range(0, len(order), size))
        shares = (ids[self.ranks.rank :: self.ranks.size] for ids in steps)
        return [ids[~np.isin(ids, self.unseen)] for ids in shares]

    def _grouped_by_length(self, order: Array, size: int) -> Array:
        """Return the order of an epoch by gradient, in which each `size` examples are a step, given a random one."""
        return order

    def _encode_again(self, ids: Array | None = None) -> None:
        """Renew the inputs of these examples, by default this process's, after the encoder has changed."""
        self.training_set.encode_again(self.ranks.share_of(len(self.training_set)) if ids is None else ids)
        self._dev_score = None


class CountsRun(Run):
    """The model has its weights from counts, so there are no passes."""

    saved_route = "fused"

    @property
    def done(self) -> bool:
        return True

    def plan(self) -> list[Array]:
        return []

    _batches = plan

    def _update(self, ids: Array) -> None:
        pass

    def _end_pass(self) -> None:
        pass

    def _keep_best(self) -> tuple[None, float]:
        return None, self.C
