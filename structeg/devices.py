"""What differs between devices."""

import functools
import math
import warnings
from typing import Any

import torch
from torch import Tensor

TRITON_DEVICES = ("cuda",)


class LaunchError(RuntimeError):
    """A Triton kernel could not be built or launched."""


def widest(device: torch.device) -> torch.dtype:
    """Return float64, or float32 for a device that lacks it, as Apple's MPS does."""
    if device.type not in ("cpu", "cuda"):
        try:
            torch.empty(0, dtype=torch.float64, device=device)
        except (TypeError, RuntimeError):
            return torch.float32
    return torch.float64


def free_bytes(device: torch.device) -> float:
    """Return a GPU's free memory, with what torch holds in reserve. For other devices it is infinite."""
    if device.type != "cuda":
        return math.inf
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def has_triton(like: Tensor) -> bool:
    """Tell whether Triton's kernels are the default on this tensor's device."""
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
    """Launch a Triton kernel on the device of `like`, in its current stream."""
    # Without a stated limit on registers, NVIDIA's assembler may spill a few to fit more programs.
    options = {"num_warps": warps, "enable_fp_fusion": True} | ({} if torch.version.hip else {"maxnreg": 255})
    try:
        with torch.cuda.device_of(like):
            kernel[grid](*arguments, **constants, **options)
    except Exception as error:  # Triton has no one type for a missing compiler, an old card or a new version.
        raise LaunchError(f"{type(error).__name__}: {error}") from error


def warn_of_failure(what: str, device: torch.device, error: Exception) -> None:
    cause = " ".join(str(error).split())
    warnings.warn(f"{what} failed on {device}, so a slower way serves there ({cause:.300})", RuntimeWarning, 2)
