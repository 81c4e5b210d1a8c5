import copy
import io
import math
from dataclasses import replace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from structeg import InputError, LinearChain
from structeg.nn import CRF
from structeg.optim import EG
from tests.problems import Problem, certifies

pytestmark = pytest.mark.quick
STRUCTURES = ["chain", "chain by step", "tree of 3 labels", "anchored grammar", "field", "classes", "segments", "arcs"]


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize(("objective", "tol"), [("hinge", 1e-3), ("log", 1e-7), ("softmax_margin", 1e-7)])
def test_the_certificate_brackets_a_general_solvers_optimum(name, objective, tol):
    problem = Problem(name)
    report = problem.solve(EG([problem.weight], 3, 0.7, objective, tol))
    assert certifies(report, problem.optimum(0.7, objective), tol)
    losses = problem.model().loss(problem.gold, objective).sum()
    assert report.primal == pytest.approx((problem.weight.square().sum() / 2 + 0.7 * losses).item())


@pytest.mark.parametrize(("objective", "tol"), [("hinge", 1e-4), ("log", 1e-7)])
def test_l1_and_weights_by_example(objective, tol):
    problem, weights = Problem(), [2.0, 0.0, 0.5]
    report = problem.solve(EG([problem.weight], 3, 1.0, objective, tol, l1=1.5), sample_weight=weights)
    assert certifies(report, problem.optimum(1.0, objective, weights=weights, l1=1.5), tol)
    assert 0 < (problem.weight.abs() < 1e-3).sum() < 5


def test_costs_by_label_pair():
    problem, cost = Problem("classes"), torch.rand(4, 4).double() * (1 - torch.eye(4))
    problem.costs = list(cost[problem.gold].numpy())
    assert certifies(problem.solve(EG([problem.weight], 3, tol=1e-4), cost=cost), problem.optimum(1.0, "hinge"), 1e-4)


def test_refresh_and_warm_start_reach_the_new_optimum():
    problem = Problem()
    solver = EG([problem.weight], 3, 1.0, "log", 1e-7)
    problem.solve(solver)
    solver.warm_start(3.0)
    assert certifies(problem.solve(solver), problem.optimum(3.0, "log"), 1e-7)
    problem.maps = [2 * m for m in problem.maps]
    problem.features = [rows * [2, 2, 2, 2, 2, 1] for rows in problem.features]
    solver.refresh(problem.everything)
    assert not solver.converged
    assert certifies(problem.solve(solver), problem.optimum(3.0, "log"), 1e-7)


def test_inputs_that_change_without_refresh_are_noticed():
    problem = Problem()
    solver = EG([problem.weight], 3, 1.0, "log", 1e-7)
    problem.one_pass(solver)
    problem.maps[0] = problem.maps[0].flip(0)
    with pytest.raises(InputError, match="inputs changed"):
        problem.solve(solver)


class Tagger(torch.nn.Module):
    """Twenty ragged sequences of word ids, under a float32 embedding."""

    def __init__(self, sparse=False, padding=0, between=None):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.words = [torch.randint(12, (2 + n % 5,), generator=generator) for n in range(20)]
        self.tags = [(words + (torch.rand(len(words), generator=generator) < 0.2)) % 3 for words in self.words]
        self.embedding, self.transitions = (
            torch.nn.Embedding(12, 3, sparse=sparse),
            torch.nn.Parameter(torch.ones(3, 3)),
        )
        self.padding, self.between = padding, between or torch.nn.Identity()

    def batch(self, ids):
        words, tags = (pad_sequence([rows[i] for i in ids], True, -100) for rows in (self.words, self.tags))
        extra = int(torch.randint(self.padding + 1, ()))
        words, tags = (torch.nn.functional.pad(rows, (extra, extra), value=-100) for rows in (words, tags))
        return lambda: LinearChain(self.between(self.embedding(words.clamp(min=0))), self.transitions, words >= 0), tags

    def everything(self):
        closure, tags = self.batch(range(20))
        yield closure(), tags, range(20)

    def one_pass(self, optimizer, batches=None):
        for ids in batches or optimizer.batches(6):
            closure, tags = self.batch(ids)
            optimizer.step(closure, gold=tags, ids=ids)
        return optimizer.end_pass(self.everything)


@pytest.mark.parametrize("variant", ["sparse", "padding", "repeats", "mapped", "inference_mode"])
def test_a_users_habits_change_nothing(variant, tmp_path):
    reports = []
    for name in ("plain", variant):
        model = Tagger(sparse=name == "sparse", padding=3 * (name == "padding"))
        optimizer = EG(model.parameters(), 20, 1.0, "log", 1e-5, dual_storage=tmp_path if name == "mapped" else None)
        while not optimizer.converged:
            with torch.inference_mode(name == "inference_mode"):
                model.one_pass(optimizer, torch.randint(20, (4, 8)).tolist() if name == "repeats" else None)
        reports.append(optimizer.report)
    assert reports[0].primal == pytest.approx(reports[1].primal, rel=2e-5)


def test_a_weight_of_two_is_listing_an_example_twice():
    weighted, doubled = Tagger(), Tagger()
    doubled.words[19], doubled.tags[19] = doubled.words[0], doubled.tags[0]
    a, b = (EG(model.parameters(), 20, 1.0, "log", 1e-6) for model in (weighted, doubled))
    while not (a.converged and b.converged):
        closure, tags = weighted.batch(range(20))
        a.step(closure, gold=tags, ids=range(20), sample_weight=[2] + [1] * 18 + [0])
        a.end_pass(weighted.everything)
        doubled.one_pass(b)
    assert a.report.primal == pytest.approx(b.report.primal, rel=1e-5)


@pytest.mark.parametrize("objective", ["hinge", "log"])
def test_five_passes_and_five_more_are_ten(objective):
    models = [Tagger() for _ in range(3)]
    whole, first, second = (EG(m.parameters(), 20, 20.0, objective, 1e-9, seed=n // 2) for n, m in enumerate(models))
    for _ in range(5):
        models[0].one_pass(whole)
        models[1].one_pass(first)
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for _ in range(5):
        reports = [
            replace(model.one_pass(optimizer), seconds=0)
            for model, optimizer in ((models[0], whole), (models[2], second))
        ]
    assert reports[0] == reports[1]
    assert_close(models[0].state_dict(), models[2].state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("between", "message"),
    [(torch.nn.Tanh(), "not linear in embedding.weight"), (torch.nn.Dropout(), "not deterministic")],
)
def test_an_unfit_scorer_is_named(between, message):
    model = Tagger(between=between)
    with pytest.raises(InputError, match=message):
        model.one_pass(EG(model.named_parameters(), 20))


@pytest.mark.parametrize(
    "options", [{"C": 0}, {"C": math.nan}, {"tol": -1}, {"objective": "crf"}, {"l1": -1}, {"num_examples": 0}]
)
def test_wrong_settings_are_named(options):
    with pytest.raises(InputError, match=f"^{next(iter(options))} must"):
        EG(Tagger().parameters(), **{"num_examples": 20} | options)


def test_wrong_ids_and_missing_examples_are_named():
    model = Tagger()
    with pytest.raises(InputError, match="ids must be from 0"):
        model.one_pass(EG(model.parameters(), 19), [range(20)])
    with pytest.raises(InputError, match="left out 1 of the 21"):
        model.one_pass(EG(model.parameters(), 21), [range(20)])


class Dense(torch.nn.Module):
    """Eight sequences of random vectors with random labels, which share every feature."""

    def __init__(self, seed=1):
        super().__init__()
        torch.manual_seed(seed)
        self.x, self.y = torch.randn(8, 4, 10), torch.randint(3, (8, 4))
        self.head, self.crf = torch.nn.Linear(10, 3), CRF(3)

    def forward(self, ids=slice(None)):
        return self.crf(self.head(self.x[ids]))

    def solve(self, optimizer, most=400, **options):
        while not optimizer.converged:
            for ids in optimizer.batches(32):
                optimizer.step(lambda ids=ids: self(ids), gold=self.y[ids], ids=ids, **options)
            assert optimizer.end_pass(lambda: [(self(), self.y, range(8))]).passes < most
        return optimizer.report


@pytest.mark.parametrize("seed", [1, 3, 7])
def test_the_hinge_converges_on_a_few_dense_examples_in_one_batch(seed):
    model = Dense(seed)
    assert model.solve(EG(model.parameters(), 8, seed=0)).gap <= 1e-3


@pytest.mark.filterwarnings("ignore:optimizer contains")
def test_a_parameter_that_is_listed_twice_counts_once():
    model = Dense()
    once, twice = (
        model.solve(EG([*model.parameters(), *more], 8, objective="log", seed=0)) for more in ([], [model.head.weight])
    )
    assert once.primal == twice.primal


def test_an_optimum_of_zero_is_certified():
    model = Dense()
    assert model.solve(EG(model.parameters(), 8, seed=0), cost=torch.zeros(3, 3)).primal < 1e-9


def test_a_refused_cost_is_not_kept_and_a_copy_trains_alike():
    model = Dense()
    optimizer = EG(model.parameters(), 8, objective="softmax_margin")
    with pytest.raises(InputError, match="cost must have shape"):
        model.solve(optimizer, cost=torch.ones(2, 2))
    optimizer.step(model, gold=model.y, ids=range(8))
    other, its_optimizer = copy.deepcopy((model, optimizer))
    assert model.solve(optimizer).primal == other.solve(its_optimizer).primal


def test_scores_from_outside_the_closure_or_in_half_precision_are_refused():
    model = Dense()
    optimizer = EG(model.parameters(), 8)
    emissions = model.head(model.x)
    with pytest.raises(InputError, match="inside the closure"):
        optimizer.step(lambda: model.crf(emissions), gold=model.y, ids=range(8))
    with pytest.raises(InputError, match="bfloat16"):
        optimizer.step(torch.autocast("cpu")(model.forward), gold=model.y, ids=range(8))


def test_a_padding_row_without_a_gradient_is_no_fault():
    model = Tagger()
    model.embedding.padding_idx = 0
    model.one_pass(EG(model.parameters(), 20))
    assert model.embedding.weight.any(1).tolist() == [False] + [True] * 11


@pytest.mark.parametrize(("objective", "tol"), [("hinge", 1e-3), ("log", 1e-6)])
@pytest.mark.parametrize("step", [-0.2, 0.2])
def test_the_certificate_holds_for_an_offset_as_it_is_at_the_end(objective, tol, step):
    problem = Problem()
    solver = EG([problem.weight], 3, 1.0, objective, tol, seed=0)
    for number in range(1, 5):
        problem.one_pass(solver)
        drifted = Problem(offset=0.3 + step * number)
        problem.offsets = drifted.offsets
    assert certifies(problem.solve(solver), drifted.optimum(1.0, objective), tol)


@pytest.mark.parametrize("sealed", [True, False])
@pytest.mark.parametrize(("bound", "factor"), [("dual", 3.0), ("primal", 0.3)])
def test_a_saved_bound_that_is_wrong_is_not_believed(bound, factor, sealed):
    problem = Problem()
    first, second = (EG([problem.weight], 3, 1.0, "hinge", 1e-3, seed=0) for _ in range(2))
    for _ in range(8):
        problem.one_pass(first)
    state = first.state_dict()
    state["certificate"][bound] *= factor
    state["averages"]["linear"] = [factor * linear for linear in state["averages"]["linear"]]
    if not sealed:  # as the first release saved it
        state["checksum"] = None
    second.load_state_dict(state)
    assert certifies(problem.solve(second), problem.optimum(1.0, "hinge"), 1e-3)


def test_saved_duals_that_do_not_imply_the_saved_weights_are_refused():
    problem = Problem()
    first, second = (EG([problem.weight], 3, 1.0, "log", seed=0) for _ in range(2))
    problem.one_pass(first)
    state = first.state_dict()
    state["ranks"][0]["duals"]["theta"][:8] = 0
    second.load_state_dict(state)
    with pytest.raises(InputError, match="the saved state is damaged"):
        second.end_pass(problem.everything)


def test_a_loop_ends_at_convergence_or_at_its_limit():
    problem = Problem()
    solver = EG([problem.weight], 3, 1.0, "log", 1e-7)
    with pytest.warns(RuntimeWarning, match="out of passes after 2, at a gap of"):
        reports = [problem.one_pass(solver) for _ in solver.passes(2)]
    reports += [problem.one_pass(solver) for _ in solver.passes(500)]
    assert [report.converged for report in reports] == [False] * (len(reports) - 1) + [True]


def test_a_stalled_gap_gets_one_warning_with_its_cause():
    model = Tagger()
    optimizer = EG(model.parameters(), 20, 1.0, "log")
    with pytest.warns(RuntimeWarning, match="stalled.*10 examples, such as 10, have had no step") as caught:
        _ = [model.one_pass(optimizer, [range(10)]) for _ in range(130)]
    assert len(caught) == 1
