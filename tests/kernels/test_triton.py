"""What the contract suite leaves out: several tiles, races, wrong labels, launches, and the check before first use."""

import contextlib
import functools
import math
import random
import re
import warnings

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import _disable_current_modes

import structeg
from structeg import InputError, LinearChain, SpanningTree, SpanTree
from structeg.devices import LaunchError
from structeg.nn import CRF, TreeCRF
from structeg.structures.common.parts import map_parts, present
from tests.counting import counting, slow_copies, with_triton
from tests.kernels import cases
from tests.kernels.cases import damaged, outcome

triton = pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TAGS = ["O", *(f"{prefix}-{kind}" for kind in "ABCD" for prefix in "BI")]
main_cases = pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * bool(re.search("step|37|with|bare", n))) for n in cases.BUILDERS],
)
interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="it watches Triton's interpreter")


@pytest.fixture(autouse=True)
def watch(monkeypatch):
    """Fresh memory is dirty, and the interpreter is watched for races."""

    def dirty(allocate):
        def filled(*arguments, **options):
            buffer = allocate(*arguments, **options)
            with _disable_current_modes():
                buffer.fill_(math.nan if buffer.is_floating_point() else -1)
            return buffer

        return filled

    monkeypatch.setattr(torch, "empty_like", dirty(torch.empty_like))
    monkeypatch.setattr(torch.Tensor, "new_empty", dirty(torch.Tensor.new_empty))
    from tests.interpreter import watching

    with watching() if DEVICE == "cpu" else contextlib.nullcontext() as watch:
        yield watch


@pytest.fixture
def small_tiles(monkeypatch):
    from structeg.kernels.tiles import Task
    from structeg.structures.backends import on_gpu

    monkeypatch.setattr(on_gpu, "Task", functools.partial(Task, rows=4, columns=4))


def scores(*shape, forbidden=0.03, dtype=torch.float64):
    values = torch.randn(*shape, dtype=torch.float64) * 3
    return values.masked_fill(torch.rand_like(values) < forbidden, -math.inf).to(DEVICE, dtype).requires_grad_()


def under(structure, backend):
    other = structure.with_potentials(structure._scores)
    other._backend = backend
    return other


def loss_and_gradients(structure, labels, objective, cost=None):
    losses = structure.loss(labels, objective, cost)
    tracked = [part for part in present(structure._scores) if part.requires_grad]
    return losses, torch.autograd.grad(losses, tracked, torch.tensor([0.5, -2.0, 3.0]).to(losses))


@main_cases
@pytest.mark.usefixtures("small_tiles")
def test_every_operation_over_several_tiles_and_without_races(name, monkeypatch):
    ours = cases.build(name, monkeypatch, scores)
    reference = under(ours, "reference")
    assert reference.log_partition()[0].isfinite()
    assert_close(ours._detached().marginals(), reference.marginals())
    best = ours.argmax()
    assert_close(reference._expect(reference._indicator(best))[0], reference.max_score()[0])
    assert torch.equal(best >= 0, reference.argmax() >= 0)
    ours = cases.build(name, monkeypatch, functools.partial(scores, forbidden=0))
    reference = under(ours, "reference")
    gold = reference.sample()
    assert_close(*(loss_and_gradients(one, gold, "softmax_margin") for one in (ours, reference)))


@main_cases
def test_equal_scores_still_give_one_structure(name, monkeypatch):
    ours = cases.build(name, monkeypatch, lambda *shape: scores(*shape, forbidden=0).detach().sign())
    reference = under(ours, "reference")
    assert_close(reference.score(ours.argmax()), reference.max_score())


@pytest.mark.parametrize("name", ["chain by step", "long chain", "long chain by step", "wide chain"])
def test_chains_with_nan_or_nothing_allowed(name, monkeypatch):
    ours = cases.build(name, monkeypatch, functools.partial(scores, forbidden=0))._detached()
    ours._like[0, 2, 1] = math.nan
    ours._like[1, ours.mask[1].nonzero()[-1]] = -math.inf
    ours._like[2] = math.nan  # It is all padding.
    assert_close(ours.log_partition(), ours._like.new_tensor([math.nan, -math.inf, 0]), equal_nan=True)
    marginals = ours.marginals()
    assert marginals.emissions[0].isnan().all()
    assert not any(part[1:].any() for part in present(marginals))
    assert (ours.argmax() == -100).all()


def test_a_long_chain_is_precise_in_float32():
    emissions, transitions = scores(1, 520, 2, forbidden=0).detach() + 1000, scores(2, 2, forbidden=0).detach()
    emissions, transitions = emissions.float(), transitions.float()
    ours, wide = LinearChain(emissions, transitions, backend="triton"), LinearChain(emissions.double(), transitions)
    assert_close(ours.marginals().emissions, wide.marginals().emissions.float(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("multiroot", [False, True])
def test_spanning_trees_with_nested_cycles_and_few_arcs(multiroot):
    arcs = scores(12, 7, 7, forbidden=0.45).detach()
    arcs = arcs + arcs.mT.nan_to_num(neginf=0.0) - 8 * torch.eye(7, device=DEVICE)
    ours, other = (SpanningTree(arcs, None, multiroot, backend=backend) for backend in ("triton", "reference"))
    assert_close(ours.max_score(), other.max_score())
    assert_close(ours[:4].log_partition(), other[:4].log_partition())


def test_marginals_add_up_under_huge_masks():
    masked = torch.full((1, 3, 3), -1e9, device=DEVICE)
    chain = LinearChain(masked, masked[0], backend="triton")
    assert_close(chain.marginals().emissions, torch.full_like(masked, 1 / 3))
    assert_close(SpanTree(masked[..., None], backend="triton").marginals().spans.sum().item(), 5.0)
    arcs = torch.zeros_like(masked)
    arcs[0, 1:, 0] = torch.finfo(torch.float32).min  # Only the root may head the first word.
    assert_close(SpanningTree(arcs, backend="triton").log_partition().item(), math.log(3))


@pytest.mark.parametrize("name", ["chain", "span tree with empty", "grammar"])
def test_a_matrix_of_costs_and_half_precision(name, monkeypatch):
    ours = cases.build(name, monkeypatch, functools.partial(scores, forbidden=0, dtype=torch.float16))
    reference = under(ours, "reference")
    count = {"chain": 9, "grammar": 3}.get(name, 5)
    cost = torch.rand(count, count).fill_diagonal_(0)
    gold = reference.sample()
    assert_close(
        *(loss_and_gradients(one, gold, "softmax_margin", cost) for one in (ours, reference)), atol=1e-2, rtol=0
    )


def test_a_second_derivative_of_a_loss(monkeypatch):
    ours = cases.build("long chain", monkeypatch, functools.partial(scores, forbidden=0))
    gold = under(ours, "reference").sample()

    def second(chain):
        first = torch.autograd.grad(chain.loss(gold).sum(), chain._scores, create_graph=True)
        return torch.autograd.grad(sum(part.square().sum() for part in first), chain._scores)

    assert_close(second(ours), second(under(ours, "reference")))


@pytest.mark.parametrize("name", [name for name in cases.BUILDERS if "step" not in name and "37" not in name])
def test_damaged_labels_give_the_cpus_loss_or_its_error(name, monkeypatch):
    ours = cases.build(name, monkeypatch, functools.partial(scores, forbidden=0))._detached()[:1]
    reference = under(ours, "reference")
    generator = random.Random(0)
    for trial in range(6):
        labels, objective = damaged(reference.sample(), generator), ("log", "hinge")[trial % 2]
        assert outcome(ours, labels, objective) == pytest.approx(outcome(reference, labels, objective)), labels


def test_unknown_heads_are_summed_over(monkeypatch):
    ours = cases.build("projective with relations", monkeypatch, functools.partial(scores, forbidden=0))
    reference = under(ours, "reference")
    gold = reference.sample()
    gold[0, 1, 0] = gold[0, 2, 1] = gold[1, 0] = -100
    assert_close(*(loss_and_gradients(one, gold, "log") for one in (ours, reference)))


@interpreted
def test_the_error_of_wrong_labels_comes_later_and_they_teach_nothing():
    layer, emissions = CRF(9, labels=TAGS, backend="triton"), scores(2, 3, 9, forbidden=0, dtype=torch.float32)
    with with_triton(), slow_copies():
        losses = layer.loss(emissions, torch.tensor([[0, 1, 2], [0, 2, 0]]), reduction="none")
        losses.sum().backward()
        assert losses[1] == math.inf
        assert emissions.grad[0].any()
        assert not emissions.grad[1].any()
        assert layer.transitions.grad.isfinite().all()
        with pytest.raises(InputError, match=r"in an earlier call: .* row 1 .* label 2 at position 1 cannot follow"):
            structeg.finish_checks()
        structeg.finish_checks()


@interpreted
@main_cases
def test_launches_and_waits(name, monkeypatch):
    structure = cases.build(name, monkeypatch, functools.partial(scores, forbidden=0, dtype=torch.float32))
    gold = under(structure, "reference").sample()
    settings = structure._settings()
    with counting() as counts:
        structure.log_partition().sum().backward()
        structure.max_score()
    assert (counts.triton <= 4, counts.waits) == (True, 0)
    inputs = map_parts(lambda part: part.detach().requires_grad_(), structure._scores)
    arguments = structure.with_potentials(inputs)._named_scores() | settings
    with counting() as counts:
        structure._from_arguments(arguments).loss(gold, "hinge").sum().backward()
    assert (counts.launches <= 10, counts.waits) == (True, 0), counts.names
    assert counts.largest <= 8 * max(part.numel() for part in present(structure.potentials)) * len(present(inputs))
    with counting() as counts:
        structure._from_arguments(arguments).argmax()
    assert (counts.launches <= 5, counts.waits) == (True, 0), counts.names


@interpreted
@pytest.mark.parametrize("objective", ["log", "softmax_margin", "hinge"])
def test_the_layers_launches_by_default(objective):
    layer, tree_layer = CRF(9, labels=TAGS), TreeCRF(3, empty_label=0)
    emissions, spans = (scores(2, 4, *shape, forbidden=0, dtype=torch.float32) for shape in ((9,), (4, 3)))
    labels, mask, trees = torch.zeros(2, 4).long(), torch.ones(2, 4).long(), torch.full((2, 4, 4), -100)
    calls = [
        (10, lambda: layer.loss(emissions, labels, mask, objective).backward()),
        (10, lambda: tree_layer.loss(spans, trees, None, objective).backward()),
        (5, lambda: layer(emissions, mask).argmax()),
        (5, lambda: tree_layer(spans).argmax()),
    ]
    for most, call in calls:
        with with_triton():
            call()
            emissions.grad = spans.grad = None
            layer.zero_grad(), tree_layer.zero_grad()
            with counting() as counts:
                call()
        assert (counts.triton > 0, counts.launches <= most, counts.waits) == (True, True, 0), counts.names


@interpreted
@pytest.mark.parametrize("name", [name for name in cases.BUILDERS if "chain" not in name] + ["chain", "wide chain"])
def test_the_default_passes_its_self_check_once(name, monkeypatch):
    structure = cases.build(name, monkeypatch, scores, backend=None)._detached()
    state = torch.get_rng_state()
    with with_triton(), warnings.catch_warnings(action="error", category=RuntimeWarning), torch.inference_mode():
        first = structure.log_partition()
        with counting() as counts:
            structure.log_partition()
    assert (counts.triton, counts.waits) == (1, 0)
    assert_close(first, under(structure, "reference").log_partition())
    assert torch.equal(torch.get_rng_state(), state)


@interpreted
@pytest.mark.parametrize("fault", ["no compiler", "a wrong sum"])
def test_a_kernel_that_fails_says_so_once_and_leaves_the_work(fault, monkeypatch):
    from structeg.kernels import tiles
    from structeg.structures.alignment import by_triton
    from structeg.structures.backends import on_gpu, self_check

    def fail(*_, **__):
        raise LaunchError("Failed to find C compiler")

    monkeypatch.setattr(self_check, "PASSED", set())
    monkeypatch.setattr(self_check, "FAILED", set())
    monkeypatch.setattr(*((on_gpu, "launch", fail) if fault == "no compiler" else (tiles, "log", tiles.finite)))
    grid = by_triton.Alignment(scores(2, 3, 3))
    with with_triton(), pytest.warns(RuntimeWarning, match="Triton kernel of Alignment failed") as caught:
        found = [grid.log_partition(), grid.log_partition(), grid.argmax()]
    assert [warning.category for warning in caught].count(RuntimeWarning) == 1
    assert_close(found, [grid.log_partition(), grid.log_partition(), grid.argmax()])


@interpreted
@pytest.mark.parametrize("name", ["chain", "span tree", "alignment"])
def test_the_race_check_catches_each_removed_barrier(name, monkeypatch, watch):
    import sys

    import triton.language as tl

    structure = cases.build(name, monkeypatch, functools.partial(scores, forbidden=0))._detached()[:1]
    lines, removed = set(), None

    def barrier():
        caller = sys._getframe(1)
        lines.add(line := (caller.f_code.co_name, caller.f_lineno))
        watch.barriers += line != removed

    monkeypatch.setattr(tl, "debug_barrier", barrier)
    structure.marginals()
    missed = []
    for removed in sorted(lines):
        try:
            structure.marginals()
            missed.append(removed[0])
        except LaunchError as error:
            assert "no barrier between" in str(error)  # noqa: PT017
    assert lines
    assert set(missed) <= {"finish"}  # Here another barrier comes just before that one.
