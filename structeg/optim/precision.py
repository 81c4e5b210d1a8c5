"""Products in full float32. TensorFloat-32 and autocast round their inputs, which makes a scorer nonlinear."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch


@contextmanager
def full_precision(device: str) -> Iterator[None]:
    """torch has an older setting for all products and a newer one for each backend. Both end as they were."""
    backends: Any = torch.backends
    switches = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
    each = [switch.fp32_precision for switch in switches]
    overall = "highest"
    with suppress(RuntimeError):  # It cannot be read where the newer ones contradict it.
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        with torch.autocast(device if torch.amp.is_autocast_available(device) else "cpu", enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for switch, precision in zip(switches, each):
            switch.fp32_precision = precision
