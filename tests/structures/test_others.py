"""Trees, grammars and fields beyond the contract, and torch-struct as a second oracle."""

import itertools
import math

import pytest
import torch
import torch_struct
from torch.testing import assert_close

import structeg
from structeg import WCFG, InputError, MarkovField, SpanTree
from tests.enumeration import Tree

pytestmark = pytest.mark.filterwarnings("ignore:.*arg_constraints")


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_span_trees_equal_torch_struct(backend):
    spans, lengths = torch.randn(3, 19, 19, 18).double(), torch.tensor([19, 17, 2])
    ours, theirs = SpanTree(spans, lengths, backend=backend), torch_struct.TreeCRF(spans.clone(), lengths)
    assert_close((ours.log_partition(), ours.marginals().spans), (theirs.partition, theirs.marginals))
    assert_close(ours.indicator(ours.argmax()).spans, theirs.argmax)


@pytest.mark.parametrize("scale", [1, 100])
def test_wide_trees_with_an_empty_label_equal_the_reference(scale):
    spans = torch.randn(2, 35, 35, 19).double() * scale
    ours, reference = (SpanTree(spans, [35, 16], 17, backend=backend) for backend in ("numba", "reference"))
    assert_close((ours.marginals(), ours.argmax()), (reference.marginals(), reference.argmax()))


@pytest.mark.parametrize("backend", ["reference", "numba", "matmul"])
def test_grammars_equal_torch_struct(backend):
    parts = [torch.randn(shape).double().requires_grad_() for shape in [(2, 18, 3), (2, 4, 7, 7), (2, 4)]]
    ours = WCFG(*parts, torch.tensor([18, 5]), backend=backend).log_partition()
    theirs = torch_struct.CKY().sum(parts, torch.tensor([18, 5]))
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours.sum(), parts), torch.autograd.grad(theirs.sum(), parts))


@pytest.mark.parametrize("multiroot", [False, True])
def test_the_adapter_equals_torch_struct(multiroot):
    arcs, edges = torch.randn(2, 6, 6).double().requires_grad_(), torch.randn(2, 6, 4, 3, 3).double()
    lengths, words = torch.tensor([6, 4]), torch.randint(5, (2, 6))
    for theirs in (
        torch_struct.DependencyCRF(arcs, lengths, multiroot=multiroot),
        torch_struct.TreeCRF(torch.randn(2, 6, 6, 3).double(), lengths),
        torch_struct.SemiMarkovCRF(edges),
    ):
        ours = structeg.from_torch_struct(theirs)
        assert_close((ours.log_partition(), ours.marginals()[0]), (theirs.partition, theirs.marginals))
    for theirs in (
        torch_struct.LinearChainCRF(torch.randn(2, 5, 3, 3), lengths),
        torch_struct.HMM(torch.randn(3, 3), torch.randn(5, 3), torch.randn(3), words, lengths),
        torch_struct.SentCFG((torch.randn(2, 6, 2), torch.randn(2, 3, 5, 5), torch.randn(2, 3)), lengths),
    ):
        assert_close(structeg.from_torch_struct(theirs).log_partition(), theirs.partition)
    theirs = torch_struct.NonProjectiveDependencyCRF(arcs.float(), lengths, multiroot=multiroot)  # It adds 1e-5.
    assert_close(structeg.from_torch_struct(theirs).marginals().arcs, theirs.marginals, atol=1e-3, rtol=0)
    grid = torch.zeros(1, 3, 4, 3)
    assert structeg.from_torch_struct(torch_struct.AlignmentCRF(grid)).count() == 25  # A Delannoy number.
    for wrong, message in (torch_struct.AlignmentCRF(grid, local=True), "global"), (grid, "one of torch-struct's"):
        with pytest.raises(InputError, match=message):
            structeg.from_torch_struct(wrong)


def test_the_adapter_hides_torch_structs_defects():
    edges = torch.zeros(2, 6, 3, 1, 1)
    edges[0, 0, 1] = -math.inf
    with torch.inference_mode():  # No length fills the batch. The counts are Fibonacci numbers.
        assert structeg.from_torch_struct(torch_struct.SemiMarkovCRF(edges, torch.tensor([6, 3]))).count().tolist() == [
            3,
            2,
        ]


def test_counts_are_catalan_and_schroeder_numbers():
    assert SpanTree(torch.zeros(1, 4, 4, 1)).log_partition().item() == pytest.approx(math.log(5))
    spans = torch.zeros(1, 5, 5, 2)
    spans[0, range(5), range(5), 1] = spans[0, 0, 4, 0] = -math.inf
    assert SpanTree(spans, empty_label=0).count().item() == 45


def test_gold_constituents_alone_are_completed():
    tree = SpanTree(torch.randn(4, 9, 9, 3), [9, 6, 2, 1], empty_label=2)
    for labels in tree.sample((20,)):
        assert_close(tree.indicator(labels.masked_fill(labels == 2, -100)).spans.argmax(3), labels.clamp(min=0))
        assert torch.equal(tree.decode(tree.indicator(labels.masked_fill(labels == 2, -100))), labels)


@pytest.mark.parametrize("empty", [None, 1])
def test_minimum_risk_and_required_brackets(empty):
    case = Tree(empty=empty, lengths=(3, 2, 1))
    tree, (trees, scores) = case.build(case.inputs), map(torch.stack, zip(*case.listing(case.inputs, 0)))
    costs = torch.tensor([[case.cost(gold, other) for other in trees] for gold in trees]).double()
    assert torch.equal(tree.min_risk()[0], trees[(scores.softmax(0) @ costs).argmin()])
    brackets = torch.zeros(3, 3, 3, dtype=torch.bool)
    brackets[0, 1, 2] = True
    having = (trees[:, 1, 2] >= 0) & (trees[:, 1, 2] != (-1 if empty is None else empty))
    assert_close(tree.condition(brackets).log_partition()[0], scores[having].logsumexp(0))


def test_labels_that_are_no_tree_are_refused():
    labels = torch.full((1, 3, 3), -100)
    with pytest.raises(InputError, match="with 5 spans"):
        SpanTree(torch.zeros(1, 3, 3, 2)).loss(labels)
    labels[0, 0, 1] = labels[0, 1, 2] = 1
    with pytest.raises(InputError, match="crosses"):
        SpanTree(torch.zeros(1, 3, 3, 2), empty_label=0).loss(labels)
    for heads, problem in ([2, 1, 0], "a cycle"), ([3, 0, 2], "crossing arcs"), ([0, 0, 2], "several roots"):
        with pytest.raises(InputError, match=problem):
            structeg.DependencyTree(torch.zeros(1, 3, 3)).loss(torch.tensor([heads]))


def test_one_word_has_a_tree_only_if_roots_cover_the_preterminals():
    index = torch.tensor([[0, 1, 1]])
    assert [
        WCFG(torch.zeros(1, 1, 1), torch.zeros(1), torch.zeros(n), rule_index=index).count().item() for n in (1, 2)
    ] == [0, 1]


def _grid(rows, columns, labels):
    count = rows * columns
    edges = [(v, v + 1) for v in range(count) if (v + 1) % columns] + [(v, v + columns) for v in range(count - columns)]
    return edges, [torch.randn(1, labels, labels).double() for _ in edges]


def test_a_grid_equals_a_chain_over_its_rows():
    edges, tables = _grid(12, 3, 2)
    table, states = dict(zip(edges, tables)), torch.tensor(list(itertools.product((0, 1), repeat=3))).T
    within = [sum(table[3 * r + c, 3 * r + c + 1][0, states[c], states[c + 1]] for c in range(2)) for r in range(12)]
    between = [
        sum(table[3 * r + c, 3 * r + c + 3][0, states[c, :, None], states[c]] for c in range(3)) for r in range(11)
    ]
    chain, field = (
        structeg.LinearChain(torch.stack(within)[None], torch.stack(between)[None]),
        MarkovField(edges, tables),
    )
    assert_close(field.log_partition(), chain.log_partition())
    assert_close(field.vertex_marginals()[4][0, 1], chain.marginals().emissions[0, 1] @ states[1].double())


def test_a_wide_graph_is_refused_with_its_width_and_memory():
    with pytest.raises(InputError, match=r"width of at least \d\d and would need .* GB"):
        MarkovField(*_grid(20, 20, 11))
    with pytest.raises(InputError, match=r"potentials\[1\] must have shape"):
        MarkovField([(0,), (0, 1)], [torch.zeros(1, 2), torch.zeros(1, 3, 2)])
