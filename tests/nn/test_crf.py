import math

import numpy as np
import pytest
import torch
import torchcrf
from torch.testing import assert_close

from structeg import InputError, LinearChain, SpanTree
from structeg.nn import CRF, TreeCRF, align_labels, word_mask

TAGS = ["O", "B-PER", "I-PER", "I-LOC"]


def batch(size=3, width=6, count=4):
    mask = torch.arange(width) < torch.linspace(width, 1, size)[:, None]
    return torch.randn(size, width, count, requires_grad=True), torch.randint(count, (size, width)), mask


def trained(**options):
    layer = CRF(4, **options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "token_mean"])
def test_pytorch_crfs_state_gives_its_results(reduction):
    (emissions, labels, mask), theirs, ours = batch(), torchcrf.CRF(4, batch_first=True), CRF(4)
    ours.load_state_dict(theirs.state_dict())
    losses = ours.loss(emissions, labels, mask, reduction=reduction), -theirs(emissions, labels, mask, reduction)
    assert_close(*losses)
    assert_close(
        *(
            torch.autograd.grad(loss.sum(), [emissions, layer.transitions, layer.end_transitions])
            for loss, layer in zip(losses, (ours, theirs))
        )
    )
    assert [row[row >= 0].tolist() for row in ours(emissions, mask).argmax()] == theirs.decode(emissions, mask)


def test_ignored_labels_are_holes_and_weights_multiply():
    layer, emissions = CRF(2), torch.full((1, 6, 2), math.nan)
    layer.transitions.data = torch.tensor([[0, -1], [0.5, 0]])
    emissions[0, [1, 3, 4]] = torch.tensor([[1.0, 0], [0, 2], [1, 0]])
    labels = torch.tensor([[-100, 0, -100, 1, 0, -100]])
    assert layer.loss(emissions, labels).item() == pytest.approx(1.048455)
    assert layer.loss(emissions, labels, sample_weight=torch.tensor([2])).item() == pytest.approx(2 * 1.048455)


def test_constraints_hold_in_decoding_and_training():
    layer, emissions = CRF(4, labels=TAGS), torch.tensor([[[0, 1e6, 0, 0], [0, 0, 1, 1e6]]])
    assert layer(emissions).argmax().tolist() == [[1, 2]]
    with pytest.raises(InputError, match="position 1 cannot follow"):
        layer.loss(emissions, torch.tensor([[1, 3]]))


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = trained(labels=["O", "B-X", "B-Y", "I-X"])

    def forward(self, emissions, labels, mask):
        return self.layer.loss(emissions, labels, mask, reduction="none"), self.layer(emissions, mask).argmax()


def legal_batch(size, width):
    emissions, labels, mask = batch(size, width)
    return emissions, labels % 3, mask


@pytest.mark.slow
def test_compiling_the_whole_graph():
    module, (emissions, labels, mask) = Decoder(), legal_batch(3, 6)
    compiled = torch.compile(module, fullgraph=True)
    results = compiled(emissions, labels, mask), module(emissions, labels, mask)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(loss.sum(), [emissions, *module.parameters()]) for loss, _ in results))
    labels[0, :2] = torch.tensor([0, 3])
    assert compiled(emissions, labels, mask)[0][0] == math.inf


def test_export_with_dynamic_batch_and_length():
    module, sizes = Decoder(), {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    program = torch.export.export(module, legal_batch(3, 6), dynamic_shapes=[sizes] * 3).module()
    inputs = legal_batch(5, 11)
    assert_close(program(*inputs), module(*inputs))


def test_parameters_stay_float32_in_a_half_precision_model():
    assert CRF(3).bfloat16().transitions.dtype == torch.float32
    assert CRF(3).double().transitions.dtype == torch.float64


def test_word_ids_give_one_chain_for_training_and_decoding():
    word_ids = [[None, 0, 0, 1, None], [None, 0, None]]
    labels = align_labels(word_ids, [[2, 1], [3]])
    assert labels.tolist() == [[-100, 2, -100, 1, -100], [-100, 3, -100, -100, -100]]
    assert torch.equal(word_mask(word_ids), labels != -100)


def test_the_tree_layer_learns_its_bias():
    layer, spans = TreeCRF(3, empty_label=0), torch.randn(2, 4, 4, 3)
    tree = SpanTree(spans, [4, 2], 0)
    gold = tree.argmax()
    layer.loss(spans, gold, tree.lengths, reduction="sum").backward()
    assert_close(layer.bias.grad, (tree.marginals().spans - tree.indicator(gold).spans).sum((0, 1, 2)))


def test_narrow_integers_mean_what_wide_ones_do():
    layer, emissions, labels = CRF(np.int64(300)), torch.randn(1, 300, 300), torch.full((1, 300), 156)
    assert layer.loss(emissions, labels.byte()) == layer.loss(emissions, labels) > 0
    assert layer(emissions).condition(labels.byte()).count() == 1
    assert LinearChain(emissions, layer.transitions, lengths=labels[0, :1].byte()).mask.sum() == 156


@pytest.mark.parametrize("labels", [{0: "O", 1: "B-X"}, {"B-X": 1, "O": 0}, [0, 1]])
def test_labels_are_a_list_of_names(labels):
    with pytest.raises(InputError, match="list of the 2 tag names"):
        CRF(2, labels=labels)


@pytest.mark.parametrize("weight", [-1.0, float("nan"), float("inf")])
def test_a_wrong_weight_is_refused(weight):
    with pytest.raises(InputError, match="sample_weight must"):
        CRF(2).loss(torch.zeros(1, 1, 2), torch.zeros(1, 1).long(), sample_weight=torch.tensor([weight]))


@pytest.mark.filterwarnings("ignore")
def test_a_trace_follows_its_input():
    def total(emissions):
        return LinearChain(emissions, torch.eye(3)).log_partition()

    first, second = torch.randn(2, 2, 4, 3)
    torch.testing.assert_close(torch.jit.trace(total, first)(second), total(second))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_short_batch_has_the_references_loss_and_derivatives(batch, reduction):
    emissions, labels = torch.randn(batch, 4, 3, requires_grad=True), torch.tensor([[1, -100, 2, 0]] * batch)
    mask, weights, found = torch.tensor([[True, True, True, False]] * batch), torch.randn(3, 3), []
    for backend in (None, "reference"):
        layer = CRF(3, labels=["O", "B-X", "I-X"], backend=backend)
        layer.transitions.data = weights
        inputs, loss = [emissions, *layer.parameters()], 3 * layer.loss(emissions, labels, mask, reduction=reduction)
        first = torch.autograd.grad(loss, inputs, retain_graph=True)
        second = torch.autograd.grad(torch.autograd.grad(loss, emissions, create_graph=True)[0].square().sum(), inputs)
        found.append((loss, first, second))
    torch.testing.assert_close(*found)


def test_labels_and_mask_that_are_reused_never_give_a_wrong_gradient():
    emissions, layer = torch.randn(2, 4, 3, requires_grad=True), CRF(3)
    labels, mask = torch.tensor([[1, 0, 2, 0]] * 2), torch.ones(2, 4, dtype=torch.bool)
    short, chain = layer.loss(emissions, labels, mask), layer(emissions, mask)
    values = [chain.loss(labels).sum(), chain.log_partition().sum()]
    before = [torch.autograd.grad(value, emissions, retain_graph=True) for value in (short, *values)]
    labels[:], mask[:, 2:] = 0, False
    torch.testing.assert_close(torch.autograd.grad(short, emissions, create_graph=True), before[0])
    for value, wanted in zip(values, before[1:]):
        with pytest.raises(RuntimeError, match="changed in place"):
            torch.autograd.grad(value, emissions, create_graph=True)
        torch.testing.assert_close(torch.autograd.grad(value, emissions), wanted)
