"""The problem that a solver works on, with its present weights and duals."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from structeg.devices import widest
from structeg.errors import InputError, as_whole, check_positive
from structeg.io.files import PathLike
from structeg.optim.duals import Duals
from structeg.optim.fingerprint import Fingerprint
from structeg.optim.ranks import Ranks
from structeg.optim.weights import Weights
from structeg.structures.objectives import Objective, objective_named


@dataclass
class Problem:
    C: float
    objective: Objective
    temperature: float  # τ of the updates: the objective's own, or above it while `hinge` is cooling
    weights: Weights
    duals: Duals
    ranks: Ranks
    cost: Tensor | None = None  # by label pair
    fingerprint: Fingerprint = field(default_factory=Fingerprint)
    single_precision: bool = False  # whether the fused route multiplies dense inputs in float32
    well_scaled: bool = False  # whether the features are known to be indicators, or an encoder's scaled vectors
    threads: int = 1  # that share the fused route's updates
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


def define_problem(
    parameters: Sequence[tuple[str, Tensor]],
    num_examples: int,
    C: float,
    objective: str,
    l1: float = 0.0,
    dual_storage: PathLike | None = None,
    process_group: "dist.ProcessGroup | None" = None,
) -> Problem:
    """The problem at w = 0, from named parameters and `EG`'s arguments."""
    check_positive("C", C)
    if l1 != 0:
        check_positive("l1", l1)
    num_examples = as_whole("num_examples", num_examples)
    target = objective_named(objective)
    names, tensors = zip(*parameters)
    device = tensors[0].device
    if widest(device) != torch.float64:
        raise InputError(
            f"the duals need float64, which {device.type} lacks; keep EG's parameters on the CPU, and move the "
            "features there"
        )
    return Problem(
        C=float(C),
        objective=target,
        temperature=target.temperature,
        weights=Weights(tensors, names, float(l1)),
        duals=Duals(num_examples, device, dual_storage),
        ranks=Ranks(process_group, device),
    )
