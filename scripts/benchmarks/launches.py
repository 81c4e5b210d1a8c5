"""What decides speed on an accelerator, counted without one."""

from collections.abc import Callable

import torch

import structeg
from scripts.benchmarks.common import say
from tests.counting import counting


def _count(name: str, call: Callable[[], object]) -> None:
    with counting() as counts:
        call()
    say(f"{name:44}{counts.launches:6} launches {counts.waits:3} waits {counts.largest / 1e6:6.0f} MB at most")


def layers() -> None:
    """Launches, waits and the largest intermediate of the default paths, at batch size 32."""
    for width, count in [(128, 9), (1024, 9), (512, 45)]:
        layer = structeg.nn.CRF(count)
        emissions = torch.randn(32, width, count, requires_grad=True)
        labels = torch.randint(count, (32, width))
        for objective in ("log", "softmax_margin", "hinge"):
            name = f"CRF.loss, {objective}, {width} × {count}"
            _count(name, lambda: layer.loss(emissions, labels, objective=objective).backward())  # noqa: B023
        _count(f"argmax, {width} × {count}", lambda: layer(emissions).argmax())  # noqa: B023
    tree = structeg.SpanTree(torch.randn(32, 40, 40, 10, requires_grad=True), empty_label=0)
    gold = tree.argmax()
    _count("SpanTree.loss, 40 words", lambda: tree.loss(gold).sum().backward())


def eg() -> None:
    """The same for EG on chains of 128 × 9. The difference between the certificates is that of one batch."""
    head = torch.nn.Linear(16, 9)
    layer = structeg.nn.CRF(9)
    inputs = torch.randn(32, 128, 16) / 10
    labels = torch.randint(9, (32, 128))
    optimizer = structeg.optim.EG([*head.parameters(), *layer.parameters()], 32, 0.01, "log", 1e-12, seed=0)

    def step() -> None:
        optimizer.step(lambda: layer(head(inputs)), gold=labels, ids=range(32))

    def end_pass(batches: int) -> None:
        optimizer.end_pass(lambda: [(layer(head(inputs)), labels, range(32))] * batches)

    for _ in range(3):
        step()
        end_pass(1)
    _count("a step", step)
    _count("a certificate of one batch", lambda: end_pass(1))
    _count("a certificate of two batches", lambda: end_pass(2))


BENCHMARKS = [layers, eg]
