"""The course of a run, epoch by epoch. This base has no epochs, and serves the models that come from counts."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from structeg.data.formats.base import Sentence
from structeg.kernels.cpu.jit import Array
from structeg.models.tagger import Tagger
from structeg.models.tagger_task import calibrate
from structeg.models.task import Task
from structeg.optim.certificate import Report
from structeg.optim.ranks import Ranks
from structeg.training.options import Options

GRADIENT_BATCH = 16


@dataclass
class Setup:
    task: Task
    options: Options
    dev: Sequence[Sentence]
    ranks: Ranks
    seed: int
    batch_size: int | None


class Course:
    """`optimizers` are this course's own. Lightning hands them back, wrapped, to `step`."""

    def __init__(self, setup: Setup) -> None:
        self.task, self.options, self.dev, self.ranks = setup.task, setup.options, setup.dev, setup.ranks
        self.seed, self.batch_size = setup.seed, setup.batch_size
        self.encoder = self.task.model.encoder
        self.optimizers: list[Any] = []
        self.history: list[dict[str, Any]] = []  # a row for each pass
        self.epoch = self.tuned = 0  # Of all epochs so far, `tuned` trained the encoder.
        self.C = self.options.path[0]
        self._prepared: Any = None

    @property
    def done(self) -> bool:
        return True

    def plan(self) -> list[Array]:
        """This epoch's batches. A resumed run gets the same."""
        return []

    def step(self, optimizers: Sequence[Any], ids: Array, progress: float) -> None:
        """`progress` is the share of the epoch that came before."""

    def end_epoch(self) -> None:
        self.epoch += 1

    def conclude(self) -> Report | None:
        """Put the weights to keep into the scorer."""
        return None

    def chosen_C(self) -> float:
        return self.C

    def finish(self) -> Report | None:
        """Make the model ready to save."""
        report, model, options = self.conclude(), self.task.model, self.options
        self.task.show()
        model.training = {"solver": options.solver}
        if report is not None:
            problem = {
                "objective": options.objective,
                "C": self.chosen_C(),
                "l1": options.l1,
                "examples": len(self.task),
            }
            model.training |= problem | {name: value for name, value in asdict(report).items() if name != "seconds"}
        if isinstance(model, Tagger) and report is not None and options.objective == "hinge":
            model.training["calibrated"] = bool(self.dev)
            if self.dev:
                calibrate(model, self.dev, self._dev_inputs())
        return report

    def state(self) -> dict[str, Any]:
        """What a resume needs beside the optimizers' states and the encoder's weights."""
        return {"history": self.history, "epoch": self.epoch, "tuned": self.tuned, "C": self.C}

    def load(self, state: dict[str, Any]) -> None:
        self.history, self.epoch, self.tuned, self.C = (state[key] for key in ("history", "epoch", "tuned", "C"))
        if self.tuned:
            self._encode_again()

    def _record(self, report: Report) -> None:
        model, score = self.task.model, None
        if self.dev:
            self.task.show()
            score = model.score(self.dev, model.decode(self._dev_inputs()))[model.metric]
        self.history.append(asdict(report) | {"C": self.C, "dev": score})

    def _dev_inputs(self) -> Any:
        if self._prepared is None:
            self._prepared = self.task.model.prepare([sentence.inputs for sentence in self.dev])
        return self._prepared

    # Training by gradient, of the encoder or of the whole model.

    def _shuffled(self) -> list[Array]:
        order, size = (
            np.random.default_rng([self.seed, self.epoch]).permutation(len(self.task)),
            self.batch_size or GRADIENT_BATCH,
        )
        together = size * self.ranks.size
        return [
            order[begin : begin + together][self.ranks.rank :: self.ranks.size]
            for begin in range(0, len(order), together)
        ]

    def _losses(self, ids: Array, tuning: bool) -> Tensor:
        scorer, dense = self.task.scorer, None
        if tuning and self.encoder is not None:
            dense = self.encoder.train()([self.task.sentences[i].inputs[0] for i in ids])
        with torch.autocast(scorer.weight.device.type, enabled=False):
            structure: Any = scorer(ids, dense)
            if self.task.partial:
                return -structure.partial_log_prob(scorer.gold(ids))
            return structure.loss(scorer.gold(ids), self.options.objective)

    def _backward(self, loss: Tensor | None, parameters: list[Tensor]) -> None:
        """Leave the mean over the processes in the gradients. A process with an empty batch has no loss."""
        for parameter in parameters:
            parameter.grad = None
        if loss is not None:
            loss.backward(inputs=parameters)
        for parameter in parameters if self.ranks.size > 1 else ():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = self.ranks.add_up(gradient).div_(self.ranks.size)

    def _encoder_optimizer(self) -> list[Any]:
        if self.encoder is None or not self.options.finetune_epochs:
            return []
        return [torch.optim.AdamW(self.encoder.parameters(), self.options.encoder_lr, fused=True)]

    def _begin_tuning_step(self, progress: float) -> list[Tensor]:
        """Set the step's learning rate and dropout, which a resumed run repeats. Returns the encoder's parameters."""
        (group,) = self.optimizers[-1].param_groups
        group["lr"] = self.options.encoder_lr * (1 - (self.tuned + progress) / self.options.finetune_epochs)
        torch.manual_seed(hash((self.seed, self.epoch, progress, self.ranks.rank)) % 2**63)
        return group["params"]

    def _encode_again(self) -> None:
        assert self.encoder is not None
        self.encoder.vectors([sentence.inputs[0] for sentence in self.task.sentences], self.task.scorer.design.dense)
        self._prepared = None
