"""Every Triton kernel builds for real GPUs, and spills no register. Between them the cases cover each task and type."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")
ONE_EACH = ["chain", "chain of 37 labels", "long chain", "wide chain", "span tree with empty", "projective"]
ONE_EACH += ["spanning", "segments", "segments from spans", "alignment", "sparse grammar", "nested"]


@pytest.mark.parametrize(
    ("architecture", "dtype", "operation", "labels"),
    [
        pytest.param("80", "bfloat16", "argmax", "37", marks=pytest.mark.slow),
        pytest.param("89", "float64", "marginals", "17", marks=pytest.mark.slow),
        ("90", "float32", "softmax_margin", "9"),
    ],
)
@pytest.mark.parametrize("shift", [0, *(pytest.param(shift, marks=pytest.mark.slow) for shift in (1, 2))])
def test_every_kernel_compiles_and_spills_no_register(architecture, dtype, operation, labels, shift, tmp_path):
    """Each shift gives each architecture another third of the kernels."""
    names = ONE_EACH[(["80", "89", "90"].index(architecture) + shift) % 3 :: 3]
    environment = {"TRITON_CACHE_DIR": str(tmp_path)} | os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.kernels.compiling", architecture, labels, dtype, operation, *names]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [line.split() for line in done.stdout.splitlines()]
    assert len(kernels) >= len(names)
    assert [name for name, _, spilled in kernels if spilled != "0"] == []
