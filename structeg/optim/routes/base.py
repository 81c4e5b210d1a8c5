"""A route is how a solver reaches the data: `general.py` by autograd, `fused.py` or `device.py` inside kernels."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from structeg.arrays import Array
from structeg.optim.problem.curvature import Sketch
from structeg.optim.problem.problem import Problem
from structeg.optim.routes.batch import Batch, Closure
from structeg.optim.routes.moments import Moments
from structeg.optim.routes.visit import FusedProblem

if TYPE_CHECKING:
    from structeg.optim.routes.device import DeviceRoute


class Measurement(NamedTuple):
    """One number for each example, at given weights. ℓ is the cost, s the scores and μ the duals' marginals."""

    loss: Array  # smax(ℓ + s) − ⟨gold, ℓ + s⟩ at the objective's temperature
    smooth_loss: Array  # the same at the updates' temperature
    linear: Array  # ⟨μ − gold, ℓ + s⟩
    entropy: Array
    gold_parts: float  # of all these examples together: a chain has two for each position
    inputs_changed: bool = False  # since the last measurement


class UpdateRule(Protocol):
    """A solver's update, in the form that each route calls."""

    def update_batch(self, batch: Batch, closure: Closure) -> None:
        """One joint step for all of a batch's examples."""

    def update_fused(self, fused: FusedProblem, ids: Array) -> None:
        """A step for each example in turn."""

    def update_on_device(self, route: "DeviceRoute", ids: Array) -> None:
        """The joint steps of a whole pass."""


class Route(ABC):
    """Examples that belong to other processes are left alone, and measure as 0."""

    name: str

    @abstractmethod
    def update(self, problem: Problem, rule: UpdateRule, ids: Array) -> None:
        """Apply the rule to these examples' duals, and to the weights with them."""

    @abstractmethod
    def measure(self, problem: Problem, weights: Tensor) -> Measurement: ...

    @abstractmethod
    def losses(self, problem: Problem, weights: Tensor) -> Array:
        """The measurement's `loss` alone."""

    def inputs_changed(self, problem: Problem) -> bool:
        """Since the last measurement. It may move the parameters."""
        return False

    def can_apply(self, strengths: Tensor) -> bool:
        """Whether its steps can have these strengths of the proximal term."""
        return True

    @abstractmethod
    def rebuild(self, problem: Problem) -> Tensor:
        """This process's share of w(α) = Σ C_i Φ_iᵀ(gold_i − μ_i), from the duals alone."""

    @abstractmethod
    def respond(self, problem: Problem, weights: Tensor) -> tuple[Measurement, Tensor]:
        """Set every θ to (ℓ + s)/τ at these weights. Gives `measure` and `rebuild` from that one evaluation."""

    @abstractmethod
    def moments(self, problem: Problem, with_tables: bool, seed: int) -> Moments:
        """Over all processes."""

    @abstractmethod
    def sketch(self, problem: Problem, rows: int, rounds: int, random: np.random.Generator) -> Sketch:
        """This process's share of the curvature at C = τ = 1, from up to so many directions of each example."""

    @abstractmethod
    def batches(self, problem: Problem, graph: bool) -> Iterator[Batch]:
        """This process's examples once each, at the model's present parameters; with autograd on if `graph`."""
