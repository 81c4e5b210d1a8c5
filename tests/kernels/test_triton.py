"""What the contract suite leaves out: sizes past one tile, dirty buffers, launches, and compiling for real GPUs."""

import math
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import _disable_current_modes

import structeg
from structeg import LinearChain, SpanTree
from structeg.nn import CRF
from tests.counting import counting

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _dirty_buffers(monkeypatch):
    def dirty(allocate):
        def filled(*arguments, **options):
            buffer = allocate(*arguments, **options)
            with _disable_current_modes():
                buffer.fill_(math.nan if buffer.is_floating_point() else -1)
            return buffer

        return filled

    monkeypatch.setattr(torch, "empty_like", dirty(torch.empty_like))
    monkeypatch.setattr(torch.Tensor, "new_empty", dirty(torch.Tensor.new_empty))


def scores(*shape):
    values = torch.randn(*shape, dtype=torch.float64, device=DEVICE) * 3
    return values.masked_fill(torch.rand_like(values) < 0.03, -math.inf)


def agree(build):
    ours, reference = build("triton"), build("reference")
    for method in ("log_partition", "marginals", "max_score", "argmax"):
        assert_close(getattr(ours, method)(), getattr(reference, method)())


@pytest.mark.parametrize(
    ("width", "count", "steps"), [(1, 1, ()), (1, 3, (4, 0)), (7, 19, (4, 6)), (3, 35, ()), (2, 33, (4,))]
)
def test_chains_of_odd_sizes(width, count, steps):
    mask = torch.rand(4, width, device=DEVICE) < 0.8
    mask[0], mask[1] = True, False
    emissions = scores(4, width, count).masked_fill(~mask[..., None], math.nan)
    rest = scores(*steps, count, count), mask, None, scores(count), scores(4, count)
    agree(lambda backend: LinearChain(emissions, *rest, backend=backend))


@pytest.mark.parametrize(("lengths", "count", "empty"), [([1], 1, None), ([18, 0, 5], 7, 3), ([34], 3, None)])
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


@pytest.mark.parametrize("objective", ["log", "softmax_margin", "hinge"])
def test_a_loss_and_its_backward_pass_are_twenty_launches(objective, monkeypatch):
    from structeg.structures.chain import by_triton as gpu

    layer = CRF(9, backend="triton").to(DEVICE)
    emissions, labels = (
        scores(2, 6, 9).nan_to_num(0, 0, 0).float().requires_grad_(),
        torch.zeros(2, 6).long().to(DEVICE),
    )
    with counting() as counts:
        for kernel in (gpu._chain, gpu._pairs):
            monkeypatch.setattr(kernel, "run", counts.as_one(kernel.run, "launches"))
        layer.loss(emissions, labels, objective=objective).backward()
    assert counts.launches <= 20
    assert counts.waits == 1


def test_eg_trains_through_it():
    sentences = [(["a", "b"], ["X", "Y"]), (["b", "c", "a"], ["Y", "Y", "X"])]
    options = {"objective": "log", "tol": 1e-3, "accelerator": DEVICE, "enable_progress_bar": False}
    ours, fused = (structeg.fit(sentences, backend=backend, **options).report for backend in ("triton", None))
    assert ours.primal == pytest.approx(fused.primal, rel=1e-3)


COMPILE = """
import itertools, re, subprocess, sys, tempfile, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from structeg.devices import launch_options
from structeg.kernels.tiles import tile
from structeg.structures.chain import by_triton as chain
from structeg.structures.spans import by_triton as tree

architecture, real, given, itemsize = int(sys.argv[1]), *sys.argv[2:4], int(sys.argv[4])
KINDS = {"order": "*i32", "lengths": "*i32", "labels": "*i64", "mask": "*i1", "N": "i32"}
KINDS |= dict.fromkeys(chain._SIZES, "i32") | dict.fromkeys(["emissions", "transitions"], given)
tiles = {tile(size, itemsize) for size in range(1, 1000)}
kernels = chain._chain, chain._pairs, tree._inside, tree._outside
for kernel, summed, size in itertools.product(kernels, (True, False), tiles):
    constants = {"SUMMED": summed, "TILE": size, "STEPWISE": architecture == 80, "GOLD": True, "WANTED": True}
    constants = {name: value for name, value in constants.items() if name in kernel.arg_names}
    kinds = KINDS | dict.fromkeys(constants, "constexpr")
    source = ASTSource(kernel, {name: kinds.get(name, real) for name in kernel.arg_names}, constants)
    with tempfile.NamedTemporaryFile() as file:
        options = launch_options(size)
        file.write(triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options).asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    print(re.search(r"STACK:([0-9]+)", usage)[1])
"""


@pytest.mark.parametrize("target", [("80", "*fp32", "*bf16", "4"), ("90", "*fp64", "*fp32", "8")], ids=["sm80", "sm90"])
def test_every_kernel_compiles_and_spills_no_register(target, tmp_path):
    environment = {"TRITON_CACHE_DIR": str(tmp_path)} | os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-c", COMPILE, *target], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == {"0"}
