"""The default paths of an accelerator: their launches, waits and memory, and their results at larger sizes."""

import math
import random

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import structeg
from structeg import InputError, LinearChain, SpanTree
from structeg.nn import CRF, TreeCRF
from structeg.optim import EG
from structeg.structures.chain import by_shallow
from tests.counting import as_accelerator, counting, slow_copies
from tests.enumeration import CASES
from tests.kernels.cases import damaged, outcome
from tests.problems import Problem, certifies

pytestmark = pytest.mark.quick
TAGS = ["O", *(f"{prefix}-{kind}" for kind in "ABCD" for prefix in "BI")]


def chain_batch(width=128, count=9):
    return torch.randn(32, width, count, requires_grad=True), torch.zeros(32, width, dtype=torch.long)


@pytest.mark.parametrize(("width", "most"), [(128, 250), (1024, 350)])
@pytest.mark.parametrize("objective", ["log", "softmax_margin", "hinge"])
def test_a_chains_loss(objective, width, most):
    layer, (emissions, labels) = CRF(9, labels=TAGS), chain_batch(width)
    with counting() as counts:
        layer.loss(emissions, labels, labels * 0 + 1, objective).backward()
    assert counts.launches <= most
    assert counts.waits == 0


def test_nothing_waits_without_checks_or_to_decode():
    layer, (emissions, labels) = CRF(9, labels=TAGS), chain_batch()
    with counting() as counts, structeg.unchecked():
        layer.loss(emissions, labels).backward()
    assert counts.waits == 0
    with counting() as counts:
        layer(emissions).argmax()
    assert counts.launches <= 150
    assert counts.waits == 0


def test_many_labels_take_a_few_launches_a_position_and_bounded_memory():
    emissions, labels = chain_batch(512, 45)
    with counting() as counts:
        CRF(45).loss(emissions, labels).backward()
    assert counts.launches <= 6 * 512
    assert counts.largest <= 256e6


@pytest.mark.parametrize("empty", [None, 0])
def test_a_trees_loss(empty):
    layer, spans, lengths = TreeCRF(10, empty_label=empty), torch.randn(4, 40, 40, 10), torch.tensor([40, 3, 17, 40])
    gold = layer(spans, lengths).argmax()
    with counting() as counts:
        layer.loss(spans, gold, lengths).backward()
    assert counts.launches <= 600
    assert counts.waits == 0


@pytest.mark.parametrize("objective", ["log", "hinge"])
def test_an_eg_step_and_a_batch_of_the_certificate(objective):
    head, layer, inputs, labels = torch.nn.Linear(16, 9), CRF(9), torch.randn(32, 128, 16) / 10, chain_batch()[1]
    optimizer = EG(
        [*head.parameters(), *layer.parameters()],
        32,
        3e-4 if objective == "log" else 1e-6,
        objective,
        tol=1e-12,
        seed=0,
    )

    def step():
        with counting() as counts:
            optimizer.step(lambda: layer(head(inputs)), gold=labels, ids=range(32))
        return counts

    def end_pass(batches):
        with counting() as counts:
            optimizer.end_pass(lambda: [(layer(head(inputs)), labels, range(32))] * batches)
        return counts

    step(), end_pass(1), step(), end_pass(1)
    counts = step()
    assert counts.launches <= 500
    assert counts.waits == 0
    state = optimizer.state_dict()
    passes = []
    for batches in (1, 2):
        optimizer.load_state_dict(state)
        end_pass(1)
        passes.append(end_pass(batches))
    sweeps = 2 if objective == "hinge" else 1
    assert 0 < passes[1].launches - passes[0].launches <= 500 * sweeps
    assert passes[1].waits == passes[0].waits


@pytest.mark.parametrize("name", ["chain", "chain by step", "tree of 3 labels", "classes"])
@pytest.mark.parametrize(("objective", "tol"), [("hinge", 1e-3), ("log", 1e-7)])
def test_eg_reaches_the_optimum_as_on_an_accelerator(name, objective, tol):
    problem = Problem(name)
    with as_accelerator():
        report = problem.solve(EG([problem.weight], 3, 0.7, objective, tol))
    assert certifies(report, problem.optimum(0.7, objective), tol)


def test_deferred_checks_still_name_what_is_wrong():
    layer, (emissions, labels) = CRF(9, labels=TAGS), chain_batch(5)
    spans = torch.randn(1, 3, 3, 2)
    with as_accelerator():
        for label, message in [(99, "got 99 in row 3, position 2"), (2, "cannot follow label 0")]:
            labels[3, 2] = label
            with pytest.raises(InputError, match=message):
                layer.loss(emissions, labels, objective="hinge")
        with pytest.raises(InputError, match="labels must be from 0 to 1, got 7"):
            TreeCRF(2).loss(spans, torch.full((1, 3, 3), 7), objective="hinge")
        with pytest.raises(InputError, match="lengths must be from 0 to 3"):
            TreeCRF(2).loss(spans, SpanTree(spans).argmax(), torch.tensor([9]))


@pytest.mark.parametrize("name", CASES)
def test_wrong_labels_index_nothing_before_their_error_arrives(name):
    case, generator = CASES[name](), random.Random(0)
    structure = case.build(case.inputs, "reference")
    for trial in range(12):
        labels, objective = damaged(structure.sample(), generator), ("log", "hinge")[trial % 2]
        wanted = outcome(structure, labels, objective)
        with as_accelerator(), slow_copies():
            found = outcome(structure, labels, objective)
        is_error = isinstance(wanted, str)
        assert isinstance(found, str) if is_error else found == pytest.approx(wanted)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if hasattr(case(), "lengths")])
@pytest.mark.parametrize("length", [-5, 99])
def test_nor_do_wrong_lengths(name, length):
    case = CASES[name]()
    arguments = (structure := case.build(case.inputs))._named_scores() | structure._settings()
    with as_accelerator(), slow_copies(), pytest.raises(InputError, match="lengths must be from 0"):  # noqa: PT012
        wrong = structure._from_arguments(arguments | {"lengths": torch.tensor([length, 1, 1])})
        wrong.marginals(), wrong.argmax(), structeg.finish_checks()


def test_a_nan_that_arrives_later_is_named_by_the_certificate():
    problem = Problem()
    solver = EG([problem.weight], 3, 1.0, "log", 1e-9)
    with as_accelerator():
        problem.one_pass(solver)
        problem.offsets[0][1] = math.nan
        with pytest.raises(InputError, match="scores of example 1 hold NaN"):
            solver.end_pass(problem.everything)


@pytest.mark.parametrize("plan", ["scan", "shares", "steps"])
@pytest.mark.parametrize(("width", "shape"), [(1, ()), (1, (6, 0)), (2, (6, 1)), (37, ()), (70, (6,)), (67, (6, 66))])
@pytest.mark.parametrize("scale", [1.0, 1e4])
def test_chains_of_odd_sizes_equal_the_reference(plan, width, shape, scale, monkeypatch):
    def scores(*size):
        return (torch.randn(*size, dtype=torch.float64) * scale).masked_fill(torch.rand(*size) < 0.1, -math.inf)

    if plan != "scan":
        monkeypatch.setattr(by_shallow, "_MOST_BYTES", 3 * 35 * 4**3 * 8 * (plan == "shares"))
        monkeypatch.setattr(by_shallow, "_MOST_STRETCH_BYTES", 6 * 16 * 8 * 11)
    mask = torch.rand(6, width) < 0.8
    mask[0], mask[1] = True, False
    emissions = scores(6, width, 4).masked_fill(~mask[..., None], math.nan)
    emissions[0, -1] = -math.inf
    rest = scores(*shape, 4, 4), mask, None, scores(4), scores(6, 4)
    ours, reference = (LinearChain(emissions, *rest, backend=backend) for backend in ("shallow", "reference"))
    for method in ("log_partition", "marginals", "max_score", "argmax"):
        assert_close(getattr(ours, method)(), getattr(reference, method)())


@pytest.mark.parametrize("count", [5, 30])
def test_long_chains_are_precise_in_float32(count):
    emissions, transitions = torch.randn(2, 3000, count) * 5 + 20, torch.randn(count, count)
    single = LinearChain(emissions, transitions, backend="shallow").marginals().emissions
    assert_close(single, LinearChain(emissions.double(), transitions).marginals().emissions.float(), atol=1e-4, rtol=0)


def test_marginals_add_up_also_under_a_mask_of_minus_1e9():
    spans = torch.randn(1, 3, 3, 2)
    spans[0, 1, 1] = -1e9
    assert_close(SpanTree(spans, backend="shallow").marginals().spans.sum(), torch.tensor(5.0))
    chain = LinearChain(spans[:, 1], torch.zeros(2, 2), backend="shallow")
    assert_close(chain.marginals().emissions.sum(2), torch.ones(1, 3))
    assert_close(structeg.Multiclass(torch.full((1, 3), -1e9)).marginals().scores, torch.full((1, 3), 1 / 3))


def test_a_state_loads_under_another_default_device():
    problem = Problem()
    with torch.device("meta"):
        first, second = (EG([problem.weight], 3, 1.0, "softmax_margin", 1e-6) for _ in range(2))
        options = {"sample_weight": [1.0] * 3}
        problem.one_pass(first, **options)
        second.load_state_dict(first.state_dict())
        report = problem.solve(second, **options)
    assert certifies(report, problem.optimum(1.0, "softmax_margin"), 1e-6)


class WithoutFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if torch.is_tensor(result) and result.is_meta and result.dtype == torch.float64:
            raise TypeError("this device has no float64")
        return result


@pytest.mark.parametrize("name", CASES)
def test_every_structure_works_without_float64(name):
    case = CASES[name]()
    inputs = [part.float().to("meta").requires_grad_() for part in case.inputs]
    with WithoutFloat64():
        structure = case.build(inputs)
        gold = structure.argmax()
        results = [structure.entropy(), structure.count(), structure.log_prob(gold), structure.loss(gold, "hinge")]
        structure.loss(gold).sum().backward()
        with pytest.raises(InputError, match="duals need float64"):
            EG(inputs, 3)
    assert [result.dtype for result in results] == [torch.float32] * 4
    assert inputs[0].grad.shape == inputs[0].shape
