"""Compiles the Triton kernels for a GPU that need not exist. Prints each one's name, registers and spilled bytes.

TRITON_INTERPRET=0 python -m tests.kernels.compiling ARCHITECTURE LABELS DTYPE OPERATION [CASE ...]

EG's kernels are compiled for so many labels. The operation is a structure's method, or an objective for its loss.
"""

import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import structeg
from structeg.structures.dispatch import choice
from tests.kernels import cases


def compile_in_place_of_launches(architecture):
    target, run, seen = GPUTarget("cuda", architecture, 32), triton.JITFunction.run, set()
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )

    def compile_only(kernel, *arguments, warmup, **options):
        binary = run(kernel, *arguments, warmup=True, **options).asm["cubin"]
        if binary not in seen:
            seen.add(binary)
            with tempfile.NamedTemporaryFile() as file:
                file.write(binary)
                file.flush()
                usage = subprocess.check_output(
                    [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
                )
            registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
            print(f"{kernel.fn.__module__}.{kernel.fn.__name__}", registers, spilled, flush=True)

    triton.JITFunction.run = compile_only
    choice.has_triton = lambda _: True


def training(labels):
    """The kernels' results are rubbish, so only what launches them runs."""
    from structeg.optim.batch import Batch
    from structeg.optim.general import triton_step
    from tests.counting import with_triton
    from tests.optim.test_device import run_of

    rows = [{"tokens": ["a"] * labels, "tags": list(map(str, range(labels)))}] * 2
    dense = np.zeros((2 * labels, 32), np.int16) if labels > 16 else None
    with with_triton(), mock.patch("structeg.optim.device.route.works", return_value=True), structeg.unchecked():
        run = run_of("auto", rows, dense, l1=0.1 * (labels > 32))
        problem, ids = run.solver.problem, np.arange(2)
        problem.duals.visited[0] = True
        run.route.measure(problem, problem.weights.point), run.route.rebuild(problem)
        run.solver.update(run.route, ids)
        if labels <= 16:
            run.training_set.scorer.backend = "triton"
            closure, gold = run.training_set.batch(ids)
            triton_step.update(run.solver.joint, Batch(problem, closure(), gold, ids), closure)


def main(architecture, count, dtype, operation, *names):
    compile_in_place_of_launches(int(architecture))
    training(int(count))
    for name in names or cases.BUILDERS:
        with pytest.MonkeyPatch.context() as patch, structeg.unchecked():
            structure = cases.build(
                name, patch, lambda *sizes: torch.zeros(sizes, dtype=getattr(torch, dtype), requires_grad=True)
            )
            if operation in ("log", "hinge", "softmax_margin"):
                labels = torch.zeros(structure._label_shape, dtype=torch.long)
                structure.loss(labels, operation).sum().backward()
            else:
                getattr(structure._detached(), operation)()


if __name__ == "__main__":
    main(*sys.argv[1:])
