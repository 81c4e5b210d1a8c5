"""The dtypes that devices have."""

import torch


def widest(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that lacks it, as Apple's MPS does."""
    if device.type not in ("cpu", "cuda"):
        try:
            torch.empty(0, dtype=torch.float64, device=device)
        except (TypeError, RuntimeError):
            return torch.float32
    return torch.float64
