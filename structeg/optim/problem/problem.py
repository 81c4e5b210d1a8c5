"""The problem that a solver works on, with its present weights and duals."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from structeg.optim.problem.duals import Duals
from structeg.optim.problem.fingerprint import Fingerprint
from structeg.optim.problem.targets import NO_TARGETS, Targets
from structeg.optim.problem.weights import Weights
from structeg.structures.contract.objectives import Objective

if TYPE_CHECKING:
    from structeg.optim.distributed.ranks import Ranks


@dataclass
class Problem:
    C: float
    objective: Objective
    temperature: float  # τ of the updates: the objective's own, or above it while `hinge` is cooling
    weights: Weights
    duals: Duals
    ranks: "Ranks"
    cost: Tensor | None = None  # by label pair
    targets: Targets = NO_TARGETS
    fingerprint: Fingerprint = field(default_factory=Fingerprint)
    single_precision: bool = False  # whether the fused route multiplies dense inputs in float32
    well_scaled: bool = False  # whether the features are known to be indicators, or an encoder's scaled vectors
    probed: bool = False  # whether the scorer has passed `probe.check_scorer`

    @property
    def is_exact(self) -> bool:
        """Whether scores are computed in float64."""
        return not self.single_precision and all(p.dtype == torch.float64 for p in self.weights.parameters)

    @property
    def weight_step(self) -> float:
        """How far the weights move for a unit change of the marginals.

        Each of R processes counts its own change R times, so that the sum of their changes cannot lower the dual.
        """
        return self.C * self.ranks.size / (1 + self.weights.kappa)
