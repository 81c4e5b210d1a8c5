"""What differs between devices."""

import torch


def widest(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that lacks it, as Apple's MPS does."""
    if device.type not in ("cpu", "cuda"):
        try:
            torch.empty(0, dtype=torch.float64, device=device)
        except (TypeError, RuntimeError):
            return torch.float32
    return torch.float64


def launch_options(tile: int) -> dict[str, int]:
    """For Triton. Without a stated limit on registers, NVIDIA's assembler may spill a few to fit more programs."""
    return {"num_warps": tile // 8} | ({} if torch.version.hip else {"maxnreg": 255})
