"""A route is how a solver reaches the data: `general/` by autograd, and `fused/` or `device/` inside kernels.

A tagger of many labels has a variant of the fused route, in `models/tagger/active.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.io.state import Json
from structeg.optim.batch import Batch
from structeg.optim.moments import Moments
from structeg.optim.problem.curvature import Sketch
from structeg.optim.problem.problem import Problem


class Measurement(NamedTuple):
    """One number for each example, at given weights. ℓ is the cost, s the scores and μ the duals' marginals."""

    loss: Array  # smax(ℓ + s) − ⟨gold, ℓ + s⟩ at the objective's temperature
    smooth_loss: Array  # the same at the updates' temperature
    linear: Array  # ⟨μ − gold, ℓ + s⟩
    entropy: Array
    gold_parts: float  # of all these examples together: a chain has two for each position
    inputs_changed: bool = False  # since the last measurement


class JointSteps:
    """What the steps that take several examples at once carry from one to the next. Its tensors stay on the device."""

    def __init__(self, device: torch.device) -> None:
        self.bonus = torch.zeros((), dtype=torch.float64, device=device)  # for the gold parts at a first visit
        self.largest = 1  # the most examples that a step has had
        self.is_sound = torch.ones((), dtype=torch.bool, device=device)
        self.tries_triton = True

    def check(self) -> None:
        is_sound, self.is_sound = self.is_sound, torch.ones_like(self.is_sound)
        if not is_sound:
            raise InputError("the gradient of the scores holds NaN or inf; check the inputs, padding included")

    def state_dict(self) -> Json:
        return {"bonus": float(self.bonus), "largest": self.largest}

    def load_state_dict(self, state: Json) -> None:
        self.bonus.fill_(state["bonus"])
        self.largest = state["largest"]


class Route(ABC):
    """Takes steps on the examples and measures them. Those of other processes are left alone, and measure as 0."""

    name: str
    steps_jointly = True  # whether a step takes its examples all at once, and not one after the other
    takes_whole_pass = False  # whether `step` wants all of a pass's ids at once
    patience: int  # how many times as many plain passes it prefers to following a curvature of many weights

    @abstractmethod
    def step(self, problem: Problem, ids: Array, joint: JointSteps, seed: int) -> None:
        """Take EG's step on these examples' duals, and move the weights with them."""

    @abstractmethod
    def measure(self, problem: Problem, weights: Tensor) -> Measurement:
        """Measure every example at these weights and at its present duals."""

    @abstractmethod
    def losses(self, problem: Problem, weights: Tensor) -> Array:
        """Return each example's loss at these weights."""

    def inputs_changed(self, problem: Problem) -> bool:
        """Tell whether the inputs have changed since the last measurement. It may move the parameters."""
        return False

    def can_apply(self, strengths: Tensor) -> bool:
        """Tell whether its steps can have these strengths of the proximal term."""
        return True

    @abstractmethod
    def rebuild(self, problem: Problem) -> Tensor:
        """Return this process's share of w(α) = Σ C_i Φ_iᵀ(gold_i − μ_i), from the duals alone."""

    def implied(self, problem: Problem) -> Tensor:
        """Return w(α) over all processes, from the duals alone."""
        return problem.ranks.add_up(self.rebuild(problem))

    @abstractmethod
    def complete(self, problem: Problem, weights: Tensor) -> None:
        """Give every incomplete example a new gold at these weights."""

    @abstractmethod
    def slacks(self, problem: Problem, weights: Tensor) -> Array:
        """Return each example's smax(s + e) − ⟨gold, s⟩ at these weights, which is 0 if its gold is whole or fixed."""

    @abstractmethod
    def respond(self, problem: Problem, weights: Tensor) -> tuple[Measurement, Tensor]:
        """Set every θ to (ℓ + s)/τ at these weights. Gives `measure` and `rebuild` from that one evaluation."""

    @abstractmethod
    def moments(self, problem: Problem, with_tables: bool, seed: int) -> Moments:
        """Return the features' second moments, over all processes."""

    @abstractmethod
    def sketch(self, problem: Problem, rows: int, rounds: int, random: np.random.Generator) -> Sketch:
        """Sketch this process's share of the curvature at C = τ = 1, from `rounds` directions of each example."""

    @abstractmethod
    def batches(self, problem: Problem, graph: bool) -> Iterator[Batch]:
        """Give this process's examples once each, at the present parameters; with autograd on if `graph`."""
