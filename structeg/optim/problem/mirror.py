"""What the steps on an accelerator change about each example. It stays there for the pass, so they never wait."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.structures.contract.deferred import check_later, finish_checks

if TYPE_CHECKING:
    from structeg.optim.problem.duals import Duals


class PerExample(NamedTuple):
    """The arrays of `Duals` with these names."""

    step_sizes: Tensor
    visited: Tensor
    offsets: Tensor
    sizes: Tensor


class Mirror:
    """While it is open, it is ahead of the arrays of `Duals`. Its tensors never move, so a CUDA graph may hold them."""

    def __init__(self, duals: "Duals", device: torch.device) -> None:
        self.duals = duals
        self.tensors = PerExample(*[torch.empty_like(array, device=device) for array in shared_arrays(duals)])
        self.is_open = False

    def open(self) -> PerExample:
        if not self.is_open:
            for tensor, array in zip(self.tensors, shared_arrays(self.duals)):
                tensor.copy_(array.clone(), non_blocking=True)
            self.is_open = True
            self.confirmed = self.duals.visited.copy()  # The device may drop any other example's step.
            self.placed = self.duals.sizes >= 0
            self.most_used = self.duals.used  # of θ, as far as the host knows
            self._used: Tensor | int = self.duals.used
        return self.tensors

    def place(self, ids: Array, sizes: Tensor, most: int) -> None:
        """Give new examples their places in θ. Each counts as `most` parts, until their true number arrives."""
        index = torch.from_numpy(ids).to(sizes.device, non_blocking=True)
        counted = sizes.cumsum(0)
        ends = counted + self._used
        self.tensors.offsets[index] = ends - sizes
        self.tensors.sizes[index] = sizes
        self._used = ends[-1]
        self.placed[ids] = True
        self.most_used += len(ids) * most

        def correct(parts: Array) -> None:
            self.most_used -= len(ids) * most - int(parts)

        check_later(correct, counted[-1])

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            rows = torch.stack([tensor.double() for tensor in self.tensors]).numpy(force=True)
            for name, row in zip(PerExample._fields, rows):
                getattr(self.duals, name)[:] = row
            self.duals.used = int(np.max(self.duals.offsets + self.duals.sizes, initial=self.duals.used))
            finish_checks()


def shared_arrays(duals: "Duals") -> PerExample:
    return PerExample(*[torch.from_numpy(getattr(duals, name)) for name in PerExample._fields])
