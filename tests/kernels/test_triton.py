"""What the contract suite leaves out: sizes past one tile, dirty buffers, launches, and compiling for real GPUs."""

import math
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from structeg import LinearChain, SpanTree

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _dirty_buffers(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda like, **options: torch.full_like(like, math.nan, **options))


def scores(*shape):
    values = torch.randn(*shape, dtype=torch.float64, device=DEVICE) * 3
    return values.masked_fill(torch.rand_like(values) < 0.03, -math.inf)


def agree(build):
    ours, reference = build("triton"), build("reference")
    for method in ("log_partition", "marginals", "max_score", "argmax"):
        assert_close(getattr(ours, method)(), getattr(reference, method)())


@pytest.mark.parametrize(
    ("width", "count", "steps"), [(1, 1, ()), (1, 3, (4, 0)), (7, 19, (4, 6)), (5, 67, ()), (3, 130, (4,))]
)
def test_chains_of_odd_sizes(width, count, steps):
    mask = torch.rand(4, width, device=DEVICE) < 0.8
    mask[0], mask[1] = True, False
    emissions = scores(4, width, count).masked_fill(~mask[..., None], math.nan)
    rest = scores(*steps, count, count), mask, None, scores(count), scores(4, count)
    agree(lambda backend: LinearChain(emissions, *rest, backend=backend))


@pytest.mark.parametrize(("lengths", "count", "empty"), [([1], 1, None), ([19, 0, 5], 7, 3), ([67], 3, None)])
def test_trees_of_odd_sizes(lengths, count, empty):
    spans = scores(len(lengths), lengths[0], lengths[0], count)
    spans = spans.masked_fill(~SpanTree(spans, lengths).part_mask()[0], math.nan)
    agree(lambda backend: SpanTree(spans, lengths, empty, backend=backend))


def test_the_operations_of_a_call_do_not_grow_with_the_length():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            self.calls += 1
            return function(*arguments, **(options or {}))

    def calls(structure):
        with Counting() as mode:
            structure.marginals()
        return mode.calls

    assert len({calls(LinearChain(scores(2, n, 3), scores(3, 3), backend="triton")) for n in (3, 9)}) == 1
    assert len({calls(SpanTree(scores(2, n, n, 3), backend="triton")) for n in (3, 9)}) == 1


COMPILE = """
import itertools, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from structeg.structures.chain import gpu as chain
from structeg.structures.spans import gpu as tree

KINDS = {"order": "*i64", "lengths": "*i32", "values": "*fp64"}
KINDS |= dict.fromkeys(["T", "K", "N", "row_stride", "step_stride"], "i32")
targets = [(80, "*fp32", "*bf16"), (90, "*fp64", "*fp32")]
kernels = chain._forward, chain._backward, chain._pairs, tree._inside, tree._outside
for kernel, summed, (architecture, real, given) in itertools.product(kernels, (True, False), targets):
    constants = {"SUMMED": summed, "TILE": 32, "STEPWISE": architecture == 80}
    constants = {name: value for name, value in constants.items() if name in kernel.arg_names}
    kinds = KINDS | {"transitions": given} | dict.fromkeys(constants, "constexpr")
    source = ASTSource(kernel, {name: kinds.get(name, real) for name in kernel.arg_names}, constants)
    print(len(triton.compile(source, target=GPUTarget("cuda", architecture, 32)).asm["cubin"]))
"""


def test_every_kernel_compiles_for_sm80_and_sm90(tmp_path):
    environment = {"TRITON_CACHE_DIR": str(tmp_path)} | os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [int(size) > 1000 for size in done.stdout.split()] == [True] * 20
