"""A user's own structure, with and without a recursion."""

from typing import NamedTuple

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, softplus
from torch.testing import assert_close

import structeg
from structeg.structures.dispatch import table

pytestmark = pytest.mark.quick


class Parts(NamedTuple):
    cells: torch.Tensor  # [B,N,M]


class Cells(structeg.Structure):
    """Any set of cells. Its labels have three dimensions, and it has no `reduce`."""

    def log_partition(self):
        return softplus(self.potentials.cells).sum((1, 2))

    def indicator(self, labels):
        return Parts(labels.to(self.potentials.cells))

    def decode(self, indicator):
        return indicator.cells.round().long()

    def cost(self, labels, matrix=None):
        return Parts(1 - 2 * self.indicator(labels).cells)

    def part_mask(self):
        return Parts(None)


class ByArgmax(Cells):
    def argmax(self):
        return (self.potentials.cells > 0).long()


class ByMaxScore(Cells):
    def max_score(self):
        return self.potentials.cells.relu().sum((1, 2))


@pytest.mark.parametrize("kind", [ByArgmax, ByMaxScore])
def test_everything_follows_from_the_hooks(kind):
    x, gold = torch.randn(3, 2, 4).double().requires_grad_(), torch.randint(2, (3, 2, 4))
    cells, independent = kind(Parts(x)), torch.distributions.Bernoulli(logits=x)
    wanted = independent.log_prob(gold.double()).sum((1, 2))
    assert_close((cells.log_prob(gold), cells.loss(gold)), (wanted, -wanted))
    assert_close(cells.log_prob(torch.stack([gold] * 5)), wanted.expand(5, 3))
    assert_close(cells.loss(gold, "hinge"), (1 - (2 * gold - 1) * x).relu().sum((1, 2)))
    entropies = cells.entropy(), independent.entropy().sum((1, 2))
    assert_close(*entropies)
    assert_close(*(torch.autograd.grad(entropy.sum(), x) for entropy in entropies))
    assert_close((cells.argmax(), cells.min_risk(), cells[1:].argmax()), ((x > 0).long(),) * 2 + ((x[1:] > 0).long(),))
    with torch.inference_mode():
        assert_close(kind(Parts(x * 1)).marginals().cells, x.sigmoid())
    with pytest.raises(NotImplementedError, match="has no `reduce`"):
        cells.sample()


@pytest.mark.parametrize("objective", ["log", "hinge"])
def test_eg_certifies_it(objective):
    x = torch.randn(12, 2, 2, 3).double()
    gold, weight = (x[..., 0] + torch.randn(12, 2, 2) > 0).long(), torch.zeros(3).double().requires_grad_()
    optimizer = structeg.optim.EG([weight], 12, 1.0, objective, 1e-3)
    for _ in optimizer.passes(200):
        optimizer.step(lambda: ByArgmax(Parts(x @ weight)), gold=gold, ids=range(12))
        report = optimizer.end_pass(lambda: [(ByArgmax(Parts(x @ weight)), gold, range(12))])
    hinge = (1 - (2 * gold - 1) * (x @ weight)).relu()
    losses = (
        hinge if objective == "hinge" else binary_cross_entropy_with_logits(x @ weight, gold.double(), reduction="none")
    )
    assert report.converged
    assert report.primal == pytest.approx((weight @ weight / 2 + losses.sum()).item())


def test_a_built_in_structures_overrides_are_honoured():
    class Tempered(structeg.LinearChain):
        def log_partition(self):
            return 2 * super().log_partition()

        def max_score(self):
            return self.score(self.argmax())

    inputs, gold = (torch.randn(2, 3, 4), torch.randn(4, 4)), torch.zeros(2, 3, dtype=torch.long)
    plain, tempered = structeg.LinearChain(*inputs), Tempered(*inputs)
    assert_close(tempered.loss(gold), 2 * plain.log_partition() - plain.score(gold))
    assert_close(tempered.loss(gold, "hinge"), plain.loss(gold, "hinge"))
    assert_close(tempered.marginals().emissions, 2 * plain.marginals().emissions)


def test_a_subclass_with_a_kernel_of_its_own_keeps_the_others():
    class Counted(structeg.LinearChain):
        pass

    table.register(Counted, "mine", best=table.hand_over)
    assert set(table.kernels(Counted, "best")) == {"mine", *table.kernels(structeg.LinearChain, "best")}
    assert table.kernels(Counted, "marginals") == table.kernels(structeg.LinearChain, "marginals") != {}
