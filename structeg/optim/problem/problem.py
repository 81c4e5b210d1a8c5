"""The problem that a solver works on, with its present weights and duals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from structeg.arrays import Array, ranges, starts_of
from structeg.devices import widest
from structeg.errors import InputError, as_whole, check_positive
from structeg.io.files import PathLike
from structeg.optim.problem.duals import Duals
from structeg.optim.problem.weights import Weights
from structeg.optim.ranks import Ranks
from structeg.structures.common.objectives import Objective, objective_named
from structeg.structures.evidence import Evidence


class Targets(NamedTuple):
    """The gold of examples whose labels are incomplete.

    Their loss is smax(ℓ + s) − smax(s + e), where the evidence e is −inf on the parts that the labels rule out. The
    second term is convex in w. Its tangent leaves the usual convex problem, with the marginals under s + e as a soft
    gold. The last three arrays hold each incomplete example's parts, in the order of its θ.
    """

    offsets: Array  # [examples]; −1 for whole labels. Empty if all are whole.
    sizes: Array  # [examples]; 0 for whole labels
    pending: Array  # [examples]: whether its gold is to be estimated at its next visit
    is_fixed: Array  # [examples]: as `Evidence.is_fixed`
    evidence: Array
    costs: Array
    gold: Array

    @classmethod
    def of(cls, evidence: Mapping[int, Evidence], sizes: Array) -> "Targets":
        """Lay out the evidence of the incomplete examples. `sizes` are those of all examples' θ."""
        pending = np.zeros(len(sizes), bool)
        pending[list(evidence)] = True
        sizes = sizes * pending
        offsets = np.where(pending, starts_of(sizes)[:-1], -1)
        targets = cls(offsets, sizes, pending, np.zeros_like(pending), *np.zeros((3, sizes.sum())))
        for i, given in evidence.items():
            parts = slice(offsets[i], offsets[i] + given.scores.size)
            targets.evidence[parts] = given.scores.ravel()
            targets.costs[parts] = given.costs.ravel()
            targets.is_fixed[i] = given.is_fixed
        return targets

    def places(self, ids: Array) -> Array:
        """Return where these examples' parts lie in the arrays."""
        return ranges(self.offsets[ids], self.sizes[ids])

    def any_pending(self, ids: Array) -> bool:
        """Tell whether any of these examples waits for a new gold."""
        return len(self.pending) > 0 and bool(self.pending[ids].any())

    def laid_over(self, rows: Tensor, values: Array, ids: Array, mask: Tensor) -> Tensor:
        """Return `rows` [B,P] with `values` in those of incomplete examples. `mask` is false for padding."""
        is_incomplete = torch.from_numpy(self.offsets[ids] >= 0).to(mask.device)[:, None]
        laid = torch.from_numpy(values[self.places(ids)]).to(mask.device)
        return rows.masked_scatter(mask & is_incomplete, laid)


NO_TARGETS = Targets.of({}, np.zeros(0, np.int64))


class Fingerprint:
    """Notices when a user's inputs change between passes, after which the earlier bounds no longer hold.

    The scores are s = Φw + offset. For a fixed random u, ⟨u, ℓ + s + gold⟩ − ⟨Φᵀu, w⟩ does not depend on w. So it stays
    the same unless the features, offsets, costs or gold labels change. It costs one backward pass, for Φᵀu.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.pullback: Tensor | None = None  # this process's share of Φᵀu
        self.value: float | None = None

    def has_changed(self, value: float, tolerance: float) -> bool:
        """Tell whether the value differs from the first since the last change, so that a slow drift adds up."""
        if self.value is not None and abs(value - self.value) <= tolerance:
            return False
        changed = self.value is not None
        self.value = value
        return changed


def random_direction(ids: Tensor, mask: Tensor) -> Tensor:
    """Return the fingerprint's u [B,P]. An entry depends only on its example's id and its part's place."""
    phases = ids.double() * 12.9898 + mask.cumsum(1, dtype=torch.float64) * 78.233
    return phases.sin_().mul_(43758.5453).frac_().mul_(mask)


@dataclass
class Problem:
    C: float
    objective: Objective
    temperature: float  # τ of the updates: the objective's own, or above it while `hinge` is cooling
    weights: Weights
    duals: Duals
    ranks: Ranks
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

    @property
    def aim(self) -> float:
        """The share of the best step along its line toward which each example's step size adapts."""
        return 0.7 if self.objective.temperature else 1.0

    def local_ids(self) -> Array:
        """List the examples whose duals this process holds."""
        return self.ranks.share_of(len(self.duals))

    def incomplete_ids(self) -> Array:
        """List those of this process's examples whose labels are incomplete."""
        ids = np.flatnonzero(self.targets.offsets >= 0)
        return ids[self.ranks.owns(ids)]


def define_problem(
    parameters: Sequence[tuple[str, Tensor]],
    num_examples: int,
    C: float,
    objective: str,
    l1: float = 0.0,
    dual_storage: PathLike | None = None,
    process_group: "dist.ProcessGroup | None" = None,
) -> Problem:
    """Return the problem at w = 0, from named parameters and `EG`'s arguments."""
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
