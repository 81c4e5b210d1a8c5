"""The Triton path inside what GPU users wrap a layer in, and when a launch fails."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import structeg
from structeg import InputError, LinearChain, MarkovField
from structeg.devices import LaunchError, launch
from structeg.nn import CRF, TreeCRF
from structeg.structures.common import deferred
from structeg.structures.common.parts import map_parts, present
from tests.counting import as_accelerator, counting, slow_copies, with_triton
from tests.kernels import cases
from tests.kernels.test_triton import DEVICE, interpreted, loss_and_gradients, scores, under

pytest.importorskip("triton")
by_default = with_triton if DEVICE == "cpu" else contextlib.nullcontext


@pytest.fixture(autouse=True)
def self_check(monkeypatch):
    """No kernel has been checked yet."""
    from structeg.structures.backends import on_gpu, self_check

    monkeypatch.setattr(self_check, "PASSED", set())
    monkeypatch.setattr(self_check, "FAILED", set())
    monkeypatch.setattr(on_gpu, "_FAILED", set())
    return self_check


def offloaded(function, inputs):
    with torch.autograd.graph.save_on_cpu():
        return function(inputs)


OPERATIONS = {
    "loss": lambda structure: structure.loss(structure.argmax()),
    "marginals": lambda structure: present(structure.marginals())[0].square(),
    "sample": lambda structure: structure.score(structure.sample((), torch.Generator(DEVICE).manual_seed(0))),
    "topk": lambda structure: structure.topk(2)[0],
}
BUILDERS = {
    "chain": lambda parts: LinearChain(parts, parts[0, :3]),
    "field": lambda parts: MarkovField([(0,), (1,), (0, 1)], [parts[:, 0], parts[:, 1], parts[0, :3]]),
}


@pytest.mark.parametrize("wrap", [functools.partial(checkpoint, use_reentrant=False), offloaded], ids=["again", "cpu"])
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("kind", BUILDERS)
def test_a_first_call_under_hooks_for_saved_tensors(kind, operation, wrap):
    parts = scores(2, 4, 3, forbidden=0)

    def total(parts):
        return OPERATIONS[operation](BUILDERS[kind](parts.tanh())).sum()

    with by_default():
        found, wanted = (torch.autograd.grad(value, parts) for value in (wrap(total, parts), total(parts)))
    assert_close(found, wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["chain", "span tree", pytest.param("projective", marks=pytest.mark.slow)])
def test_the_binary_that_serves_is_the_one_checked(name, dtype, monkeypatch, self_check):
    structure = cases.build(name, monkeypatch, functools.partial(scores, forbidden=0, dtype=torch.float32), None)
    first, *others = structure._scores
    narrow = structure.with_potentials(type(structure._scores)(first.detach().to(dtype).requires_grad_(), *others))
    gold = under(structure, "reference").sample()
    checked = []

    def results(small, *arguments, results=self_check._results):
        checked.append(small._like.dtype)
        return results(small, *arguments)

    monkeypatch.setattr(self_check, "_results", results)
    with by_default():
        for one in (structure, narrow, narrow):
            one.loss(gold), one.loss(gold, "hinge"), one.argmax()
    assert checked == [torch.float32] * 6 + [dtype] * 6


@pytest.mark.parametrize("name", ["chain", "long chain", "chain by step", "wide chain", "span tree", "grammar"])
def test_a_backward_pass_whose_launch_fails_falls_back(name, monkeypatch):
    structure = cases.build(name, monkeypatch, functools.partial(scores, forbidden=0))
    gold = under(structure, "reference").sample()
    wanted = loss_and_gradients(under(structure, "reference"), gold, "log")

    def launch_all_but_the_backward_pass(kernel, *arguments, **constants):
        if kernel.fn.__name__ == "_weigh":
            raise LaunchError("no room")
        launch(kernel, *arguments, **constants)

    monkeypatch.setattr("structeg.structures.backends.on_gpu.launch", launch_all_but_the_backward_pass)
    with pytest.warns(RuntimeWarning, match="backward pass failed .*no room"):
        assert_close(loss_and_gradients(structure, gold, "log"), wanted)
    narrow = structure.with_potentials(
        map_parts(lambda part: part.detach().bfloat16().requires_grad_(), structure._scores)
    )
    assert all(gradient.isfinite().all() for gradient in loss_and_gradients(narrow, gold, "log")[1])


@interpreted
def test_a_captured_backward_pass_asks_no_event(monkeypatch):
    layer, emissions = CRF(3, backend="triton"), scores(2, 3, 3, forbidden=0, dtype=torch.float32)
    with with_triton(), slow_copies():
        loss = layer.loss(emissions, torch.tensor([[0, 1, 2], [0, 2, 0]]))
        (pending,) = deferred._PENDING
        pending.copied.query = mock.Mock(side_effect=RuntimeError("the capture has ended"))
        monkeypatch.setattr("structeg.structures.backends.on_gpu.is_capturing", lambda _: True)
        loss.backward()
    assert emissions.grad.any()
    deferred._PENDING.clear()


@interpreted
def test_a_loss_waits_once_on_a_device_without_events(monkeypatch):
    monkeypatch.delattr(torch.cpu, "Event")
    emissions, labels, spans = torch.randn(2, 4, 3), torch.zeros(2, 4).long(), torch.randn(2, 4, 4, 3)
    trees, lengths = structeg.SpanTree(spans, [4, 2]).argmax(), torch.tensor([4, 2])
    calls = [
        lambda: CRF(3).loss(emissions, labels, torch.ones_like(labels), "hinge"),
        lambda: LinearChain(emissions, torch.eye(3)).loss(labels),
        lambda: TreeCRF(3).loss(spans, trees, lengths),
    ]
    for call in calls:
        with mock.patch.object(deferred, "_run_together", wraps=deferred._run_together) as reads, counting() as counts:
            call()
        (checks,), _ = reads.call_args
        assert (reads.call_count, counts.waits) == (1, len(checks))  # Those are of its one copy on the host.
        assert len(checks) > 1
    labels[1, 2] = 7
    with as_accelerator(), pytest.raises(InputError, match="got 7 in row 1, position 2"):
        calls[0]()
