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


def structures() -> None:
    """The other structures' value with its backward pass, and their argmax, at batch size 32 and 40 positions."""

    def scores(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, requires_grad=True)

    moves = torch.cartesian_prod(torch.arange(50), torch.arange(10))
    moves[:, 1] = moves.sum(1) % 50
    cliques = [(v, v + 1) for v in range(39)]
    for name, structure in {
        "DependencyTree": structeg.DependencyTree(scores(32, 40, 40)),
        "SpanningTree": structeg.SpanningTree(scores(32, 40, 40)),
        "Alignment": structeg.Alignment(scores(32, 40, 40)),
        "SemiMarkov.from_spans": structeg.SemiMarkov.from_spans(scores(32, 40, 8, 9), scores(9, 9)),
        "SemiMarkov": structeg.SemiMarkov(scores(32, 39, 8, 9, 9)),
        "LinearChain.from_sparse": structeg.LinearChain.from_sparse(scores(32, 40, 50), scores(500), moves),
        "SpanTree": structeg.SpanTree(scores(32, 40, 40, 9)),
        "WCFG": structeg.WCFG(scores(32, 40, 2), scores(2, 4, 4), scores(2)),
        "MarkovField": structeg.MarkovField(cliques, [scores(32, 9, 9) for _ in cliques]),
    }.items():
        _count(name, lambda: structure.log_partition().sum().backward())  # noqa: B023
        _count("  argmax", structure.argmax)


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


BENCHMARKS = [layers, structures, eg]
