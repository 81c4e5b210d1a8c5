"""The kernels beside the references at sizes that fill several vectors, and beside other oracles."""

import math

import pytest
import torch
from torch.testing import assert_close

import structeg
from scripts.benchmarks.structures import numpy_edmonds, rooted_first, segments_by_loop
from structeg import (
    WCFG,
    Alignment,
    DependencyTree,
    InputError,
    LinearChain,
    NestedSpans,
    SemiMarkov,
    SpanningTree,
    SpanTree,
)
from structeg.structures.common.parts import present
from tests.counting import counting

INDEX = (torch.rand(37, 37, generator=torch.Generator().manual_seed(0)) < 0.2).nonzero()
LENGTHS = [34, 0, 17, 1, 16]
KINDS = {
    "chain": (lambda *x, **k: LinearChain(*x, lengths=LENGTHS, **k), [(5, 34, 19), (19, 19)]),
    "sparse": (lambda *x, **k: LinearChain.from_sparse(*x, INDEX, lengths=LENGTHS, **k), [(5, 34, 37), (len(INDEX),)]),
    "projective": (lambda x, **k: DependencyTree(x, LENGTHS, **k), [(5, 34, 34)]),
    "forest": (lambda x, **k: DependencyTree(x, LENGTHS, True, **k), [(5, 34, 34, 2)]),
    "spanning": (lambda x, **k: SpanningTree(x, LENGTHS, **k), [(5, 34, 34)]),
    "spanning forest": (lambda x, **k: SpanningTree(x, LENGTHS, True, **k), [(5, 34, 34)]),
    "spans": (lambda x, **k: SpanTree(x, LENGTHS, 17, **k), [(5, 34, 34, 19)]),
    "segments": (lambda *x, **k: SemiMarkov.from_spans(*x, LENGTHS, **k), [(5, 34, 5, 19), (19, 19)]),
    "nested": (lambda x, **k: NestedSpans(x, LENGTHS, **k), [(5, 34, 18, 19)]),
    "edges": (lambda x, **k: SemiMarkov(x, LENGTHS, **k), [(5, 33, 3, 17, 17)]),
    "alignment": (lambda x, **k: Alignment(x, LENGTHS, [9, 3, 0, 5, 9], **k), [(5, 34, 9, 3)]),
    "grammar": (lambda *x, **k: WCFG(*x, [5, 0, 3, 1, 2], **k), [(5, 5, 18), (17, 35, 35), (35,)]),
}


def scores(*shape, scale=1.0, forbid=0.0):
    return (torch.randn(*shape).double() * scale).masked_fill(torch.rand(*shape) < forbid, -math.inf).requires_grad_()


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(("scale", "forbid"), [(1, 0), (12, 0.2), (1e4, 0.2)])
def test_a_kernel_equals_its_reference(name, scale, forbid):
    build, shapes = KINDS[name]
    inputs = [scores(*shape, scale=scale, forbid=forbid) for shape in shapes]
    ours, reference = (build(*inputs, backend=backend) for backend in ("numba", "reference"))
    assert_close((ours.log_partition(), ours.max_score()), (reference.log_partition(), reference.max_score()))
    found, wanted = present(ours.marginals()), present(reference.marginals())
    assert_close(found, wanted)
    direction = [torch.randn_like(part) for part in found]
    assert_close(*(torch.autograd.grad(parts, inputs, direction) for parts in (found, wanted)), atol=1e-6, rtol=1e-6)
    possible = ours[ours.max_score() > -math.inf]
    assert_close(possible.score(possible.argmax()), possible.max_score())
    assert (possible.log_prob(possible.sample((3,))) > -400).all()


@pytest.mark.parametrize("name", ["chain", "projective", "spanning", "spans", "segments", "grammar"])
def test_the_mean_of_samples_is_the_marginals(name):
    build, shapes = KINDS[name]
    structure = build(*(scores(*shape, scale=2).detach() for shape in shapes))[2]
    many = structure[[0] * 400]
    assert_close(many.indicator(many.sample())[0].mean(0), structure.marginals()[0][0], atol=0.12, rtol=0)


def test_a_rare_parts_log_marginal_has_a_precise_gradient():
    arcs = torch.randn(1, 6, 6)
    arcs[0, 1, 4] = -40
    gradients = [
        torch.autograd.grad(DependencyTree(x, backend=backend).marginals().arcs[0, 1, 4].log(), x)[0].float()
        for x, backend in [(arcs.clone().requires_grad_(), None), (arcs.double().requires_grad_(), "reference")]
    ]
    assert_close(*gradients)


def test_spanning_trees_by_cayleys_formula_and_another_decoder():
    for n in (1, 2, 3, 30, 200):
        found = [SpanningTree(torch.zeros(1, n, n), multiroot=many).log_partition().item() for many in (False, True)]
        assert found == pytest.approx([(n - 1) * math.log(n), (n - 1) * math.log(n + 1)], abs=1e-6, rel=1e-6)
    arcs = scores(30, 25, 25).detach()
    assert SpanningTree(arcs, multiroot=True).argmax().tolist() == [
        numpy_edmonds(rooted_first(a))[1:].tolist() for a in arcs
    ]
    one_root = SpanningTree(arcs).argmax()
    assert one_root.tolist() == [numpy_edmonds(rooted_first(a - 100 * torch.eye(25)))[1:].tolist() for a in arcs]


@pytest.mark.parametrize("backend", ["numba", "reference"])
@pytest.mark.parametrize("multiroot", [False, True])
def test_a_strong_cycle_costs_a_spanning_tree_no_precision(backend, multiroot):
    tree = SpanningTree(torch.tensor([[[-1e4, 1e4], [1e4, -1e4]]]), multiroot=multiroot, backend=backend)
    assert_close(tree.log_partition(), torch.tensor([math.log(2)]))
    assert_close(tree.marginals().arcs, torch.full((1, 2, 2), 0.5))
    assert {tuple(heads) for heads in tree.sample((40,))[:, 0].tolist()} == {(0, 1), (2, 0)}


def test_trees_outside_the_support_and_unknown_heads():
    arcs = scores(1, 3, 3)
    tree, crossing = DependencyTree(arcs), torch.tensor([[3, 0, 2]])
    assert tree.log_prob(crossing) == tree.log_prob(torch.tensor([[0, 0, 2]])) == -math.inf
    assert SpanningTree(arcs).log_prob(crossing).isfinite()
    for tree in (DependencyTree(arcs), SpanningTree(arcs)):
        partial = torch.tensor([[-100, 3, -100]])
        assert_close(tree.log_prob(partial).exp()[0], tree.marginals().arcs[0, 2, 1])
        assert_close(tree.loss(partial), -tree.log_prob(partial))
        with pytest.raises(InputError, match="a head of -100"):
            tree.loss(partial, "hinge")
        with pytest.raises(InputError, match="no tree agrees"):
            tree.loss(torch.tensor([[2, 1, -100]]))


def test_segments_equal_a_plain_loop():
    inputs = scores(2, 30, 4, 5), scores(5, 5)
    assert_close(SemiMarkov.from_spans(*inputs).log_partition(), segments_by_loop(*inputs))


def test_edit_distance_and_time_warping():
    pairs = [("kitten", "sitting", 3), ("flaw", "lawn", 2), ("", "abc", 3), ("same", "same", 0), ("", "", 0)]
    matches = torch.tensor([[[-1.0 * (x != y) for y in b.ljust(7)] for x in a.ljust(6)] for a, b, _ in pairs])
    lengths = [[len(pair[side]) for pair in pairs] for side in (0, 1)]
    assert (-Alignment.with_gaps(matches, -1, -1, *lengths).max_score()).tolist() == [pair[2] for pair in pairs]
    a, b = torch.tensor([1.0, 2, 3, 3]), torch.tensor([1.0, 1, 2, 4])
    assert Alignment(-(a[:, None] - b).abs()[None]).max_score() == -2


def test_wrong_sparse_chains_segments_and_paths_are_named():
    emissions, index = torch.zeros(1, 2, 2), torch.tensor([[0, 1], [1, 1]])
    chain = LinearChain.from_sparse(emissions, torch.zeros(2), index)
    assert chain.log_prob(torch.tensor([[1, 0]])) == -math.inf
    for call, message in [
        (lambda: chain.loss(torch.tensor([[1, 0]])), "lacks the transition into label 0 at position 1"),
        (lambda: LinearChain.from_sparse(emissions, torch.zeros(2), index + 1), "states from 0 to 1"),
        (lambda: LinearChain.from_sparse(emissions, torch.zeros(2), index[[0, 0]]), r"twice, as it does \[0, 1\]"),
        (
            lambda: SemiMarkov.from_spans(torch.zeros(1, 2, 1, 1), torch.zeros(1, 1)).loss(torch.tensor([[0, -100]])),
            "at most 1",
        ),
        (lambda: Alignment(torch.zeros(1, 2, 2)).loss(torch.tensor([[[1, 0], [-100, 1]]])), "breaks at cell"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize("name", ["projective", "spanning", "segments", "alignment"])
def test_an_accelerator_hands_these_to_the_host(name):
    build, shapes = KINDS[name]
    inputs = [scores(*shape) for shape in shapes]
    structure = build(*inputs)
    with counting() as counts:
        found = structure.log_partition()
        found.sum().backward()
    assert counts.launches <= 20
    assert counts.waits <= 3
    assert_close(found, structure.log_partition())


def test_a_graph_serves_other_sizes():
    def infer(arcs, lengths):
        tree = structeg.SpanningTree(arcs, lengths)
        return tree.log_partition(), tree.argmax()

    compiled = torch.compile(infer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, width in [(2, 5), (3, 9)]:
            inputs = torch.randn(batch, width, width), torch.randint(width, (batch,))
            assert_close(compiled(*inputs), infer(*inputs))


@pytest.mark.parametrize("kind", [DependencyTree, SpanningTree])
def test_lengths_may_change_before_the_backward_pass(kind):
    arcs, lengths = scores(2, 5, 5), torch.tensor([5, 4])
    wanted, entropy = torch.autograd.grad(kind(arcs, lengths).entropy().sum(), arcs), kind(arcs, lengths).entropy()
    lengths.fill_(2)
    assert_close(torch.autograd.grad(entropy.sum(), arcs), wanted)
    assert kind(arcs).log_prob(kind(arcs).sample((0,))).shape == (0, 2)
    with pytest.raises(InputError, match="several roots"):
        kind(arcs, multiroot=True).kl(kind(arcs))


def test_a_backward_pass_under_autocast_stays_in_float32():
    emissions, transitions, weights = torch.randn(8, 5, 100), torch.randn(100, 100, requires_grad=True), torch.rand(8)
    with torch.autocast("cpu"):
        (found,) = torch.autograd.grad(LinearChain(emissions, transitions).log_partition(), transitions, weights)
    moves = LinearChain(emissions, transitions).marginals().transitions
    assert_close(found, (moves * weights[:, None, None]).sum(0), atol=0, rtol=1e-5)
