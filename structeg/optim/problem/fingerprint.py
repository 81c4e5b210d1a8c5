"""Notices when a user's inputs change between passes, after which the earlier bounds no longer hold.

The scores are s = Φw + offset. For a fixed random u, ⟨u, ℓ + s + gold⟩ − ⟨Φᵀu, w⟩ does not depend on w. So it stays the
same from pass to pass unless the features, offsets, costs or gold labels change. It costs one backward pass, for Φᵀu.
"""

import torch
from torch import Tensor


class Fingerprint:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.pullback: Tensor | None = None  # this process's share of Φᵀu
        self.value: float | None = None

    def has_changed(self, value: float, tolerance: float) -> bool:
        """Compare with the first value since the last change, so that a slow drift adds up."""
        if self.value is not None and abs(value - self.value) <= tolerance:
            return False
        changed = self.value is not None
        self.value = value
        return changed


def random_direction(ids: Tensor, mask: Tensor) -> Tensor:
    """u, [B,P]. An entry depends only on the example's id [B,1] and the part's place among its own."""
    phases = ids.double() * 12.9898 + mask.cumsum(1, dtype=torch.float64) * 78.233
    return phases.sin_().mul_(43758.5453).frac_().mul_(mask)
