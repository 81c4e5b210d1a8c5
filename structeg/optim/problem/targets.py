"""The gold of examples whose labels are incomplete.

Their loss is smax(ℓ + s) − smax(s + e), where the evidence e is −inf on the parts that the labels rule out. The second
term is convex in w. Its tangent leaves the usual convex problem, with the marginals under s + e as a soft gold.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array, ranges, starts_of
from structeg.structures.evidence import Evidence


class Targets(NamedTuple):
    """The last three arrays hold each incomplete example's parts, in the order of its θ."""

    offsets: Array  # [examples]; −1 for whole labels. Empty if all are whole.
    sizes: Array  # [examples]; 0 for whole labels
    pending: Array  # [examples]: whether its gold is to be estimated at its next visit
    is_fixed: Array  # [examples]: as `Evidence.is_fixed`
    evidence: Array
    costs: Array
    gold: Array

    @classmethod
    def of(cls, evidence: Mapping[int, Evidence], sizes: Array) -> "Targets":
        """`sizes` are those of all examples' θ."""
        pending = np.zeros(len(sizes), bool)
        pending[list(evidence)] = True
        sizes = sizes * pending
        offsets = np.where(pending, starts_of(sizes)[:-1], -1)
        targets = cls(offsets, sizes, pending, np.zeros_like(pending), *np.zeros((3, sizes.sum())))
        for i, own in evidence.items():
            parts = slice(offsets[i], offsets[i] + own.scores.size)
            targets.evidence[parts] = own.scores.ravel()
            targets.costs[parts] = own.costs.ravel()
            targets.is_fixed[i] = own.is_fixed
        return targets

    def places(self, ids: Array) -> Array:
        """Of these examples' parts."""
        return ranges(self.offsets[ids], self.sizes[ids])

    def laid_over(self, rows: Tensor, values: Array, ids: Array, mask: Tensor) -> Tensor:
        """`rows` [B,P], with `values` in those of incomplete examples. `mask` is false for padding."""
        is_incomplete = torch.from_numpy(self.offsets[ids] >= 0).to(mask.device)[:, None]
        own = torch.from_numpy(values[self.places(ids)]).to(mask.device)
        return rows.masked_scatter(mask & is_incomplete, own)


NO_TARGETS = Targets.of({}, np.zeros(0, np.int64))
