"""Convergence on features of unlike scale, against the optima of other solvers."""

import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from scipy import special
from sklearn.linear_model import LogisticRegression
from torch import nn

from scripts.benchmarks import convergence, problems
from structeg import InputError, LinearChain, Multiclass
from structeg.estimators import ChainTagger, LinearClassifier
from structeg.models.options import ModelOptions
from structeg.models.reading import DataReader
from structeg.optim import EG
from structeg.solvers import SMOThenEG
from structeg.training.options import RunOptions
from structeg.training.start import start_run
from tests import problems as small
from tests import toys
from tests.problems import assert_resumes_exactly, certifies

PROBLEMS = problems.raw() | problems.gaussian()


def logistic_optimum(X, y, C, intercept_decay=1.0):
    """By Newton's method. A penalty of d·b² on an intercept is the usual one on a constant feature of 1/√d."""
    X = np.hstack([X, np.full((len(X), 1), intercept_decay**-0.5)])
    weights = LogisticRegression(C=C, fit_intercept=False, solver="newton-cholesky", tol=1e-11).fit(X, y).coef_
    scores = X @ weights.T
    return (weights**2).sum() / 2 + C * (special.logsumexp(scores, 1) - scores[np.arange(len(y)), y]).sum()


class Wine(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        X, y, _ = PROBLEMS["wine"]
        self.x, self.y = torch.tensor(X, dtype=dtype), torch.from_numpy(y)
        self.head, self.offset = nn.Linear(13, 3, dtype=dtype), torch.zeros(3)

    def forward(self, ids):
        return Multiclass(self.head(self.x[ids]) + self.offset)

    def one_pass(self, optimizer):
        for ids in optimizer.batches(64):
            optimizer.step(lambda ids=ids: self(ids), gold=self.y[ids], ids=ids)
        return optimizer.end_pass(lambda: [(self(slice(None)), self.y, range(178))])

    def solve(self, optimizer, most=80):
        return [self.one_pass(optimizer) for _ in optimizer.passes(most)][-1]


@pytest.mark.parametrize("route", [convergence.fused, convergence.general])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("wine", marks=pytest.mark.quick),
        *(f"{name}, C = 100" for name in ("features + 10", "two features × 100", "a shared factor")),
    ],
)
def test_raw_features_converge_to_the_optimum_as_given(name, route):
    report = route(PROBLEMS[name], "log")
    assert certifies(report, logistic_optimum(*PROBLEMS[name]), 1e-4)
    assert report.passes <= 50
    hinge = route(PROBLEMS[name], "hinge")
    assert hinge.converged
    assert hinge.passes <= 200


@pytest.mark.quick
@pytest.mark.parametrize("route", [convergence.fused, convergence.general])
def test_the_hinge_under_a_curvature_brackets_a_general_solvers_optimum(route):
    random = np.random.default_rng(0)
    X, y = random.normal(size=(30, 3)) * [100, 1, 1] + 10, random.integers(3, size=30)
    parts = np.einsum("kl,nd->nkld", np.eye(3), np.pad(X, [(0, 0), (0, 1)], constant_values=1)).reshape(30, 3, 12)
    features = [np.pad(rows - rows[gold], [(0, 0), (0, 1)]) for rows, gold in zip(parts, y)]
    least = small.optimum(features, list(1 - np.eye(3)[y]), 1.0, "hinge")
    assert certifies(route(problems.Problem(X, y, 1.0), "hinge"), least, 1e-3)


@pytest.mark.parametrize("many", [False, True])
def test_a_number_near_1e9_among_indicators(many):
    """Its weight is all but free, as that of the number over 1e5 is to within 1e-8."""
    X, y, C = problems.with_timestamp()
    X = X[:, -100:]
    least = logistic_optimum(X / np.where(X[0] > 1e8, 1e5, 1), y, C)
    padded = np.pad(X, [(0, 0), (20_000 * many, 0)])
    report = convergence.fused(problems.Problem(padded, y, C), "log")
    assert certifies(report, least, 1e-4)
    assert report.passes <= 60


def test_a_large_number_under_l1_gives_the_optimum_of_the_enumerated_problem():
    random = np.random.default_rng(1)
    X, y = random.normal(size=(20, 3)) * [15, 1, 1], random.integers(3, size=20)
    parts = np.einsum("kl,nd->nkld", np.eye(3), X).reshape(20, 3, 9)
    features = [np.pad(rows - rows[gold], [(0, 0), (0, 1)]) for rows, gold in zip(parts, y)]
    report = LinearClassifier(objective="log", tol=1e-5, l1=0.5).fit(X, y).report_
    assert certifies(report, small.optimum(features, list(np.zeros((20, 3))), 1.0, "log", l1=0.5), 1e-5)


@pytest.mark.parametrize("sparse", [False, True])
def test_more_weights_than_a_matrix_holds(sparse):
    X, y, C = PROBLEMS["wine"]
    table, x, gold = nn.Embedding(700, 3, sparse=sparse), torch.tensor(X).float(), torch.from_numpy(y)
    optimizer = EG(table.parameters(), 178, C, "log", 1e-4, seed=0)

    def model(ids):
        return Multiclass(x[ids] @ table(torch.arange(13)) + table(torch.tensor(13)))

    for _ in optimizer.passes(60):
        for ids in optimizer.batches(64):
            optimizer.step(lambda ids=ids: model(ids), gold=gold[ids], ids=ids)
        optimizer.end_pass(lambda: [(model(slice(None)), gold, range(178))])
    assert certifies(optimizer.report, logistic_optimum(X, y, C), 1e-4)


def chains(count, size, scale=1.0, shift=0.0):
    random = np.random.default_rng(0)
    y = random.integers(4, size=(count, 5))
    return ((random.normal(size=(4, size))[y] + random.normal(size=(count, 5, size))) * scale + shift).astype("f4"), y


def lbfgs_chain_optimum(X, y, C):
    x, gold = torch.from_numpy(X).double(), torch.from_numpy(y)
    weights = torch.zeros(X.shape[2] + 4, 4, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=5000, tolerance_change=1e-13, line_search_fn="strong_wolfe")

    def objective():
        optimizer.zero_grad()
        value = weights.square().sum() / 2 + C * LinearChain(x @ weights[4:], weights[:4]).loss(gold).sum()
        value.backward()
        return value

    optimizer.step(objective)
    return objective().item()


def fit_chains(X, y, C, tol):
    tagger = ChainTagger(C=C, objective="log", tol=tol, start_end=False)
    return tagger.fit(list(X), y.astype(str).tolist()).report_


def test_chains_on_vectors_far_from_the_origin():
    X, y = chains(60, 6, shift=30.0)
    report = fit_chains(X, y, 1.0, 1e-4)
    assert certifies(report, lbfgs_chain_optimum(X, y, 1.0), 1e-4)
    assert report.passes <= 60


@pytest.mark.parametrize("size", [5, 50, 100])
@pytest.mark.slow
def test_products_in_float32_certify_the_same_optimum(size, monkeypatch):
    X, y = chains(100, size, scale=0.3)
    least, exact = lbfgs_chain_optimum(X, y, 0.5), fit_chains(X, y, 0.5, 1e-5)
    monkeypatch.setattr("structeg.training.route.MANY_INPUTS", 1)
    single = fit_chains(X, y, 0.5, 1e-5)
    assert certifies(exact, least, 1e-5)
    assert certifies(single, least, 1e-5)
    assert single.primal != exact.primal


@pytest.mark.quick
@pytest.mark.parametrize("objective", ["hinge", "log"])
def test_a_resume_under_a_curvature_is_exact(objective):
    models = [Wine(), Wine()]
    whole, second = (EG(model.parameters(), 178, 1.0, objective, 1e-9, seed=n) for n, model in enumerate(models))
    for _ in range(14):
        models[0].one_pass(whole)
    assert whole._solver.problem.weights.curvature is not None
    assert_resumes_exactly(models, whole, second, passes=5)


def test_another_C_and_other_inputs_under_a_curvature():
    model, (X, y, _) = Wine(torch.float64), PROBLEMS["wine"]
    optimizer = EG(model.parameters(), 178, 1.0, "log", 1e-5, seed=0)
    model.solve(optimizer)
    optimizer.warm_start(10.0)
    assert certifies(model.solve(optimizer), logistic_optimum(X, y, 10.0), 1e-5)
    optimizer.warm_start(1.0)
    model.one_pass(optimizer)
    model.x[:, 6] *= 0.1
    assert certifies(model.solve(optimizer), logistic_optimum(model.x.numpy(), y, 1.0), 1e-5)


def _rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    model = Wine()
    optimizer = EG(model.parameters(), 178, 1.0, "log", 1e-4, process_group=dist.group.WORLD)
    torch.save((model.solve(optimizer), model.head.weight), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_processes_share_a_curvature(tmp_path):
    torch.multiprocessing.start_processes(_rank, (tmp_path,), 2, start_method="fork")
    (report, weight), (_, other) = (torch.load(tmp_path / f"{n}.pt", weights_only=False) for n in range(2))
    assert certifies(report, logistic_optimum(*PROBLEMS["wine"]), 1e-4)
    assert torch.equal(weight, other)


@pytest.mark.quick
@pytest.mark.parametrize("standardised", [False, True])
@pytest.mark.parametrize("decay", [1e-4, 30.0])
def test_a_groups_weight_decay_scales_its_penalty(decay, standardised):
    model = Wine()
    if standardised:
        model.x = (model.x - model.x.mean(0)) / model.x.std(0)
    groups = [{"params": [model.head.weight]}, {"params": [model.head.bias], "weight_decay": decay}]
    optimizer = EG(groups, 178, 1.0, "log", 1e-4, seed=0)
    least = logistic_optimum(model.x.double().numpy(), model.y.numpy(), 1.0, decay)
    assert certifies(model.solve(optimizer), least, 1e-4)
    with pytest.raises(InputError, match="saved with weight_decay"):
        EG(model.parameters(), 178, 1.0, "log").load_state_dict(optimizer.state_dict())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("decay", "message"), [(0, "with 1e-4"), (-1, "weight_decay must"), ("1", "weight_decay must")]
)
def test_a_weight_decay_that_has_no_dual_is_refused(decay, message):
    with pytest.raises(InputError, match=message):
        EG([{"params": Wine().parameters(), "weight_decay": decay}], 178)


@pytest.mark.quick
def test_tf32_does_not_reach_egs_products():
    def rounded(tensor):
        if torch.get_float32_matmul_precision() == "highest":
            return tensor
        return tensor + ((tensor.detach().view(torch.int32) & ~0x1FFF).view(torch.float32) - tensor.detach())

    model = Wine()
    model.forward = lambda ids: Multiclass(rounded(model.x[ids]) @ rounded(model.head.weight).T + model.head.bias)
    torch.set_float32_matmul_precision("high")
    try:
        report = model.solve(EG(model.parameters(), 178, 1.0, "log", 1e-4, seed=0))
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert certifies(report, logistic_optimum(*PROBLEMS["wine"]), 1e-4)


def test_float32_scores_that_cancel_certify_nothing_false():
    torch.manual_seed(4)
    centred = torch.randn(96, 5)
    x, y, head = centred + 3e5, (centred[:, :3] + torch.randn(96, 3)).argmax(1), nn.Linear(5, 3)
    optimizer = EG(head.parameters(), 96, 10.0, seed=0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in optimizer.passes(150):
            for ids in optimizer.batches(32):
                optimizer.step(lambda ids=ids: Multiclass(head(x[ids])), gold=y[ids], ids=ids)
            optimizer.end_pass(lambda: [(Multiclass(head(x)), y, range(96))])
    assert not optimizer.converged
    assert "use float64" in str(caught[0].message)


def test_a_resume_under_a_curvature_on_other_inputs_solves_those():
    model, (X, y, C) = Wine(torch.float64), PROBLEMS["wine"]
    first, second = (EG(model.parameters(), 178, C, "log", 1e-5, seed=0) for _ in range(2))
    for _ in range(16):
        model.one_pass(first)
    second.load_state_dict(first.state_dict())
    model.x /= 10
    assert certifies(model.solve(second), logistic_optimum(X / 10, y, C), 1e-5)


def test_a_rival_refuses_weight_decay():
    with pytest.raises(InputError, match="no setting weight_decay"):
        SMOThenEG([{"params": Wine().parameters(), "weight_decay": 2.0}], 178)


def test_a_scorer_may_set_cudnns_flags():
    model = Wine()
    model.forward = torch.backends.cudnn.flags(enabled=False)(model.forward)
    assert model.one_pass(EG(model.parameters(), 178)).passes == 1
    assert torch.backends.cudnn.allow_tf32


def test_a_tagger_of_indicators_keeps_its_cheap_passes(tmp_path):
    run = start_run(ModelOptions(tol=1e-6), RunOptions(), DataReader(), toys.write("tagger", tmp_path), None)
    run.train(150)
    assert run.solver.passes == 150
    assert run.solver.problem.weights.curvature is None
