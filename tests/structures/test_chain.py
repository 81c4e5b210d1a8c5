"""Chains: values worked out elsewhere, hard numbers, and pytorch-crf."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from structeg import InputError, LinearChain
from tests.enumeration import Chain

E, T = torch.tensor([[[1.0, 0], [0, 2], [1, 0]]]), torch.tensor([[0, -1], [0.5, 0]])
NEVER = -math.inf
backends = pytest.mark.parametrize("backend", ["reference", "numba", "shallow", "matmul"])


def near(found, wanted, tolerance=2e-6):
    assert found.flatten().tolist() == pytest.approx(wanted, abs=tolerance)


@backends
def test_known_values(backend):
    def chain(emissions=E, transitions=T, **options):
        return LinearChain(emissions, transitions, backend=backend, **options)

    near(chain().log_partition(), [4.548455])
    near(chain().marginals().emissions[..., 1], [0.482533, 0.857363, 0.173408])
    holed, padded = chain(mask=torch.tensor([[1, 0, 1]])), chain(mask=torch.tensor([[0, 1, 1]]))
    near(torch.cat([holed.log_partition(), holed.loss(torch.tensor([[0, -100, 0]]))]), [2.629782, 0.629782])
    near(padded.log_partition(), [3.774843])
    assert padded.argmax().tolist() == [[-100, 1, 0]]
    ending = chain(end=torch.tensor([NEVER, 0]))
    near(torch.cat([ending.log_partition(), ending.max_score()]), [2.796344, 2])
    pinned = chain().condition(torch.tensor([[[1, 1], [1, 0], [1, 1]]]).bool())
    near(pinned.log_partition(), [2.601005])
    assert pinned.argmax().tolist() == [[0, 0, 0]]
    near(chain().partial_log_prob(torch.tensor([[0, -100, 0]])), [-0.847041])
    near(chain().topk(10)[0], [3.5, 3.5, 2, 2, 2, 1.5, 0, -0.5, NEVER, NEVER])
    near(chain(E * 1000, T * 1000).marginals().emissions[..., 1], [0.5, 1, 0])
    near(chain(torch.zeros(1, 4, 2).double(), torch.full((2, 2), -2e5).double()).log_partition(), [-599997.227], 1e-3)


@backends
@pytest.mark.parametrize(
    ("transitions", "value"), [([[0, NEVER], [0.5, 0]], 3.958434), ([[NEVER, -1], [NEVER, 0]], 2.693147)]
)
def test_forbidden_moves_leave_everything_finite(backend, transitions, value):
    inputs = E.clone().requires_grad_(), torch.tensor(transitions, requires_grad=True)
    chain = LinearChain(*inputs, backend=backend)
    near(chain.log_partition(), [value])
    assert all(g.isfinite().all() for g in torch.autograd.grad(chain.log_partition() + chain.entropy(), inputs))


@backends
def test_lengths_down_to_zero_with_nan_padding(backend):
    lengths = torch.tensor([3, 2, 1, 0])
    emissions = (
        E.repeat(4, 1, 1).masked_fill((torch.arange(3) >= lengths[:, None])[..., None], math.nan).requires_grad_()
    )
    value = LinearChain(emissions, T, lengths=lengths, backend=backend).log_partition()
    near(value, [4.548455, 2.952048, 1.313262, 0])
    assert torch.autograd.grad(value.sum(), emissions)[0].isfinite().all()


@backends
@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2)])
def test_empty_batches_and_widths(backend, shape):
    chain = LinearChain(torch.zeros(shape, requires_grad=True), T, backend=backend)
    assert chain.argmax().shape == shape[:2]
    assert chain.loss(chain.argmax()).tolist() == chain.entropy().tolist() == [0.0] * shape[0]


@backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_long_half_precision_input(backend, dtype):
    chain = LinearChain(torch.full((1, 512, 2), 10.0, dtype=dtype), torch.zeros(2, 2, dtype=dtype), backend=backend)
    loss = chain.loss(torch.zeros(1, 512, dtype=torch.long))
    assert loss.dtype == torch.float32
    near(loss, [354.891], 1e-3)


@backends
def test_float32_marginals_hold_over_10000_positions(backend):
    emissions, transitions = torch.randn(1, 10000, 4), torch.randn(4, 4)
    exact = LinearChain(emissions.double(), transitions.double()).marginals().emissions
    assert_close(
        LinearChain(emissions, transitions, backend=backend).marginals().emissions.double(), exact, atol=1e-4, rtol=0
    )


@backends
def test_forbidden_rows_and_gold_are_named(backend):
    emissions = E.repeat(2, 1, 1)
    emissions[1, 1] = NEVER
    chain = LinearChain(emissions, T, backend=backend)
    near(chain.log_partition(), [4.548455, NEVER])
    assert not chain.marginals().emissions[1].any()
    with pytest.raises(InputError, match="row 1"):
        chain.loss(torch.zeros(2, 3, dtype=torch.long))
    with pytest.raises(InputError, match=r"row 0.*label 1 at position 2 cannot follow label 0"):
        LinearChain(E, torch.tensor([[0, NEVER], [0, 0]]), backend=backend).loss(torch.tensor([[0, 0, 1]]))


@pytest.mark.parametrize("scale", [1, 30, 300, 1e4])
@pytest.mark.parametrize("count", [5, 33, 130])
def test_kernels_equal_the_reference_at_any_range(scale, count):
    emissions, transitions = torch.randn(3, 12, count).double() * scale, torch.randn(count, count).double() * scale
    transitions[torch.rand(count, count) < 0.3] = NEVER
    results = [
        LinearChain(emissions, transitions, lengths=[12, 7, 1], backend=b)
        for b in ("reference", "numba", "shallow", "matmul")
    ]
    for chain in results[1:]:
        assert_close(chain.marginals(), results[0].marginals())
        assert torch.equal(chain.argmax(), results[0].argmax())


def test_minimum_risk_and_costs_by_pair():
    case, cost = Chain(forbid=0.1, seed=3), torch.rand(3, 3).double() * (1 - torch.eye(3))
    chain, (paths, scores) = case.build(case.inputs), map(torch.stack, zip(*case.listing(case.inputs, 0)))
    costs = cost[paths[:, None], paths].sum(2)
    risks = (scores.softmax(0) @ costs).masked_fill(scores == NEVER, math.inf)
    assert torch.equal(chain.min_risk(cost)[0], paths[risks.argmin()])
    assert_close(chain.loss(chain.argmax(), "hinge", cost)[0], (scores + costs[scores.argmax()]).max() - scores.max())


def test_the_probability_of_a_span():
    paths = torch.tensor(list(itertools.product((0, 1), repeat=3)))
    chances = LinearChain(E, T).log_prob(paths[:, None]).exp()
    assert_close(LinearChain(E, T).partial_log_prob(torch.tensor([[-100, 1, 0]])).exp(), chances[[2, 6]].sum(0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((E[0], T), r"emissions must have shape \[B, T, K\]"),
        ((E.long(), T), "emissions must have a floating-point dtype"),
        ((E, torch.zeros(3, 3)), r"transitions must have shape \[2, 2\]"),
        ((E, T.to("meta")), "transitions must be on cpu"),
        ((E, T, torch.tensor([[1, 2, 1]])), "mask must hold only 0 and 1"),
        ((E, T, None, [4]), "lengths must be from 0 to 3"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        LinearChain(*arguments)


def test_a_forced_backend_that_cannot_run_raises():
    with pytest.raises(InputError, match="cannot run on meta"):
        LinearChain(E.to("meta"), T.to("meta"), backend="numba").log_partition()


def _in_a_worker(emissions):
    torch.set_num_threads(2)
    return LinearChain(emissions, torch.zeros(9, 9)).log_partition()


def test_threads_give_the_same_and_survive_a_fork():
    emissions = torch.randn(64, 200, 9)
    try:
        threaded = _in_a_worker(emissions)
    finally:
        torch.set_num_threads(1)
    (forked,) = torch.utils.data.DataLoader(
        [emissions], batch_size=None, collate_fn=_in_a_worker, num_workers=1, timeout=60
    )
    assert_close((threaded, forked), (emissions.logsumexp(2).sum(1),) * 2)


def test_the_operators_of_an_earlier_export_still_run():
    emissions, ends, mask = E.clone().requires_grad_(), torch.ones(2), torch.tensor([[True, False, True]])
    chain, arguments = LinearChain(emissions, T, mask, None, ends, ends), (emissions, T, ends, ends, mask)
    value, *marginals = torch.ops.structeg.chain_marginals(*arguments, True, None)
    assert_close((value, *marginals), (chain.log_partition(), *chain.marginals()))
    assert_close(torch.autograd.grad(value, emissions)[0], marginals[0])
    assert_close(torch.ops.structeg.chain_argmax(*arguments, None), chain.argmax())
