"""What the optimizer shares with the routes that update and measure it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from structeg.kernels.cpu.jit import Array
from structeg.optim.duals import Duals
from structeg.optim.ranks import Ranks
from structeg.optim.weights import Weights
from structeg.structures.objectives import Objective


@dataclass
class Problem:
    C: float
    objective: Objective
    temperature: float  # τ of the updates: the objective's own, or above it while `hinge` is cooling
    weights: Weights
    duals: Duals
    ranks: Ranks
    cost: Tensor | None = None  # by label pair
    # For EG's rivals:
    holds_marginals: bool = False  # The duals are μ itself, of no entropy, in place of θ.
    fixed_step: float | None = None  # One ρ for every step, taken whether or not the dual rises.
    first_bonus: float = 0.0  # β at the first trial of a first visit
    held: bool = False  # The weights stay still during a pass.
    recast: Callable[[Any], Any] | None = None  # Gives the scorer's structure the form that the duals need.

    @property
    def reach(self) -> float:
        """How far the weights move for a unit change of the marginals.

        Each of R processes counts its own change R times, so that the sum of their changes cannot lower the dual.
        """
        return 0.0 if self.held else self.C * self.ranks.size / (1 + self.weights.kappa)

    @property
    def aim(self) -> float:
        """The share of the best step along its line that an example aims for."""
        return 0.7 if self.objective.temperature else 1.0


class Measurement(NamedTuple):
    """One number for each example, at given weights. ℓ is the cost, s the scores and μ the duals' marginals."""

    loss: Array  # smax(ℓ + s) − ⟨gold, ℓ + s⟩ at the objective's temperature
    smooth_loss: Array  # the same at the updates' temperature
    linear: Array  # ⟨μ − gold, ℓ + s⟩
    entropy: Array


class Data(ABC):
    """All the training data, as the certificate needs it. Examples of other processes measure as 0."""

    @abstractmethod
    def measure(self, problem: Problem, weights: Tensor, loss_only: bool = False) -> Measurement: ...

    @abstractmethod
    def rebuild(self, problem: Problem) -> Tensor:
        """This process's share of w(α) = Σ C_i Φ_iᵀ(gold_i − μ_i), from the duals alone."""

    @abstractmethod
    def batches(self, problem: Problem, graph: bool) -> Iterator[Any]:
        """This process's examples once each, as `Batch`es at the model's present parameters."""


class Sweep(Data):
    """A fused route. It knows its structure and its data, and updates many examples in turn in one call."""

    @abstractmethod
    def update(self, problem: Problem, ids: Array) -> None: ...
