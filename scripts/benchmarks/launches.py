"""What decides speed on an accelerator, counted without one."""

import functools
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from unittest import mock

import torch

import structeg
from scripts.benchmarks.common import say
from tests.counting import counting, slow_copies, with_triton

_SMALL = 2, 6  # With Triton the counts do not depend on the sizes, and its interpreter is slow.


def _interpreted(function: Callable[[], None]) -> Callable[[], None]:
    """Triton reads TRITON_INTERPRET when it is imported, so the benchmark gets a process of its own."""

    @functools.wraps(function)
    def run() -> None:
        code = f"from {__name__} import {function.__name__} as run; run()"
        subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)

    return run


def _count(name: str, call: Callable[[], object], has_triton: bool) -> None:
    """The first call is for the self-check."""
    with with_triton() if has_triton else nullcontext(), slow_copies():
        if has_triton:
            call()
        with counting() as counts:
            call()
    say(f"{name:44}{counts.launches:6} launches, {counts.triton} of them Triton's, {counts.waits} waits")


def _backward(loss: Callable[[], torch.Tensor], *inputs: torch.Tensor) -> Callable[[], object]:
    return lambda: torch.autograd.grad(loss().sum(), inputs)


def layers() -> None:
    """A loss with its backward pass, and a decoding: with Triton, and without it at batch size 32 and 40 positions."""
    for has_triton, (b, n) in [(True, _SMALL), (False, (32, 40))]:
        say("with Triton" if has_triton else "without Triton")
        for name, make, shapes in [
            (
                "LinearChain",
                lambda e, t, s, f: structeg.LinearChain(e, t, None, None, s, f),
                [(b, n, 9), (9, 9), (9,), (9,)],
            ),
            ("SemiMarkov", structeg.SemiMarkov, [(b, n - 1, 4, 3, 3)]),
            ("SemiMarkov.from_spans", structeg.SemiMarkov.from_spans, [(b, n, 8, 9), (9, 9)]),
            ("NestedSpans", structeg.NestedSpans, [(b, n, 8, 9)]),
            ("SpanTree", structeg.SpanTree, [(b, n, n, 9)]),
            ("DependencyTree", structeg.DependencyTree, [(b, n, n)]),
            ("SpanningTree", structeg.SpanningTree, [(b, n, n)]),
            ("Alignment", structeg.Alignment, [(b, n, n)]),
            ("WCFG", structeg.WCFG, [(b, n, 2), (2, 4, 4), (2,)]),
        ]:
            inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
            gold = make(*inputs).argmax()
            _count(name, _backward(lambda: make(*inputs).loss(gold), *inputs), has_triton)  # noqa: B023
            _count("  argmax", lambda: make(*inputs).argmax(), has_triton)  # noqa: B023


def eg() -> None:
    """A step of EG for a linear head under a CRF, with the scorer's own launches; and a pass on the device route."""
    for has_triton, (b, n) in [(True, _SMALL), (False, (32, 128))]:
        for objective in ("log", "hinge"):
            _general_route(b, n, objective, has_triton)
    from tests.optim.test_device import run_of

    for objective in ("log", "hinge"):
        with with_triton(), mock.patch("structeg.optim.device.route.works", return_value=True):
            run = run_of("auto", objective=objective)
            run.train(3)
            (ids,) = run.plan()
            with counting() as steps:
                run.step(ids)
            with counting() as certificate:
                run.end_pass()
        each = steps.triton // run.route.steps
        say(f"device route, {objective}: {each} launches a step, {steps.launches - steps.triton} more a pass, ", end="")
        say(f"{steps.waits} waits; the certificate {certificate.launches} launches, {certificate.waits} waits")


def _general_route(batch: int, width: int, objective: str, has_triton: bool) -> None:
    head = torch.nn.Linear(16, 9)
    layer = structeg.nn.CRF(9)
    inputs = torch.randn(3 * batch, width, 16) / 10
    labels = torch.randint(9, (3 * batch, width))
    optimizer = structeg.optim.EG([*head.parameters(), *layer.parameters()], 3 * batch, 1e-5, objective, 1e-12, seed=0)
    batches = torch.arange(3 * batch).view(3, -1).tolist() * 2

    def step() -> None:
        ids = batches.pop(0)
        rows = slice(ids[0], ids[-1] + 1)
        optimizer.step(lambda: layer(head(inputs[rows])), gold=labels[rows], ids=ids)

    name = f"general route, {objective}, {'with' if has_triton else 'without'} Triton"
    if not has_triton:
        step(), step()
    _count(f"{name}: first visits", step, has_triton)
    if has_triton:
        step()
    optimizer.end_pass(lambda: [(layer(head(inputs)), labels, range(3 * batch))])
    _count("  later", step, has_triton)


BENCHMARKS = list(map(_interpreted, [layers, eg]))
