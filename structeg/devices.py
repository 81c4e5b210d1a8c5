"""What differs between devices."""

import functools
from typing import Any

import torch
from torch import Tensor

TRITON_DEVICES = ("cuda",)


def widest(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that lacks it, as Apple's MPS does."""
    if device.type not in ("cpu", "cuda"):
        try:
            torch.empty(0, dtype=torch.float64, device=device)
        except (TypeError, RuntimeError):
            return torch.float32
    return torch.float64


def has_triton(like: Tensor) -> bool:
    """Whether Triton's kernels are the default on this tensor's device."""
    return not like.is_cpu and like.device.type in TRITON_DEVICES and _imports_triton()


@functools.cache
def _imports_triton() -> bool:
    try:
        import triton  # noqa: F401
    except ImportError:
        return False
    return True


def launch(
    kernel: Any, grid: tuple[int, ...], warps: int, like: Tensor, *arguments: object, **constants: object
) -> None:
    """A Triton kernel, on the device of `like` and its current stream."""
    # Without a stated limit on registers, NVIDIA's assembler may spill a few to fit more programs.
    options = {"num_warps": warps, "enable_fp_fusion": True} | ({} if torch.version.hip else {"maxnreg": 255})
    with torch.cuda.device_of(like):
        kernel[grid](*arguments, **constants, **options)
