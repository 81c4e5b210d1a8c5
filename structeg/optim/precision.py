"""Products in full float32. TensorFloat-32 and autocast round their inputs, which makes a scorer nonlinear."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch


@contextmanager
def full_precision(device: str) -> Iterator[None]:
    """torch has older settings, and newer ones for each backend, which must agree. All end as they were."""
    backends: Any = torch.backends
    switches = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
    each = [switch.fp32_precision for switch in switches]
    overall = "highest"
    with suppress(RuntimeError):  # These cannot be read where the newer ones contradict it.
        overall = torch.get_float32_matmul_precision()
    cudnn_tf32 = True
    with suppress(RuntimeError):
        cudnn_tf32 = backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        with torch.autocast(device if torch.amp.is_autocast_available(device) else "cpu", enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(overall)
        backends.cudnn.allow_tf32 = cudnn_tf32
        for switch, precision in zip(switches, each):
            switch.fp32_precision = precision
