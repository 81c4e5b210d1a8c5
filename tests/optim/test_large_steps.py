"""Long examples and large batches, against the optima of other solvers."""

from itertools import chain

import numpy as np
import pytest
import torch
import torch.distributed as dist
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.testing import assert_close

from structeg import InputError, LinearChain, Multiclass
from structeg.estimators import ChainTagger
from structeg.optim import EG
from tests import toys
from tests.problems import assert_resumes_exactly, certifies


class Model(nn.Module):
    def one_pass(self, optimizer):
        for ids in optimizer.batches(self.batch_size):
            optimizer.step(lambda ids=ids: self(ids), gold=self.y[ids], ids=ids)
        return optimizer.end_pass(self.everything)

    def everything(self):
        return [(self(slice(None)), self.y, range(len(self.y)))]

    def optimizer(self, C=1.0, objective="log", tol=1e-4, seed=0, **options):
        return EG(self.parameters(), len(self.y), C, objective, tol, seed=seed, **options)

    def solve(self, optimizer, most=150):
        return [self.one_pass(optimizer) for _ in optimizer.passes(most)][-1]

    def primal(self, C=1.0, objective="log"):
        penalty = sum(parameter.square().sum() for parameter in self.parameters()) / 2
        return penalty + C * self(slice(None)).loss(self.y, objective).sum()


class Signal(Model):
    """Two sequences of 600 steps, with channels of unlike size and offset."""

    batch_size = 1

    def __init__(self):
        super().__init__()
        random = np.random.default_rng(0)
        y = random.integers(3, size=(2, 60)).repeat(10, 1)
        x = (random.normal(size=(3, 4))[y] + random.normal(size=(2, 600, 4)) + 2) * [30, 1, 1, 0.1]
        self.x, self.y = torch.from_numpy(x), torch.from_numpy(y)
        self.weight, self.transitions = (nn.Parameter(torch.zeros(n, 3, dtype=torch.float64)) for n in (4, 3))

    def forward(self, ids):
        return LinearChain(self.x[ids] @ self.weight, self.transitions)

    def optimum(self, C=1.0):
        """By Newton's method, on a copy."""
        size = self.weight.numel()

        def primal(w):
            chain = LinearChain(self.x @ w[:size].view(-1, 3), w[size:].view(3, 3))
            return w @ w / 2 + C * chain.loss(self.y).sum()

        w = torch.zeros(size + 9, dtype=torch.float64)
        for _ in range(30):
            gradient = torch.autograd.functional.jacobian(primal, w)
            step = torch.linalg.solve(torch.autograd.functional.hessian(primal, w), gradient)
            if step @ gradient < 1e-9:
                return float(primal(w))
            w = min((w - step / 2**n for n in range(8)), key=primal)
        raise AssertionError("Newton's method has not converged")


class Words(Model):
    """Bags of words with Zipf's frequencies, in large batches."""

    batch_size = 256

    def __init__(self):
        super().__init__()
        random = np.random.default_rng(0)
        x = random.zipf(1.3, size=(2048, 6)) % 700
        y = (random.normal(size=(700, 3))[x].sum(1) + random.gumbel(size=(2048, 3))).argmax(1)
        self.x, self.y = torch.from_numpy(x), torch.from_numpy(y)
        self.table = nn.EmbeddingBag(700, 3, mode="sum", dtype=torch.float64)

    def forward(self, ids):
        return Multiclass(self.table(self.x[ids]))

    def optimum(self, C=1.0):
        counts = torch.zeros(2048, 700).scatter_add_(1, self.x, torch.ones(2048, 6)).double().numpy()
        peer = LogisticRegression(C=C, fit_intercept=False, solver="newton-cg", tol=1e-10)
        weights = peer.fit(sparse.csr_matrix(counts), self.y).coef_
        loss = nn.functional.cross_entropy(torch.from_numpy(counts @ weights.T), self.y, reduction="sum")
        return (weights**2).sum() / 2 + C * float(loss)


def has_turned(optimizer):
    return optimizer.report.method == "L-BFGS" or optimizer._solver.problem.weights.strengths is not None


@pytest.mark.quick
@pytest.mark.parametrize(("kind", "method"), [(Signal, "L-BFGS"), (Words, "EG")])
def test_the_optimum_is_certified_and_the_report_names_the_method(kind, method):
    model = kind()
    optimizer = model.optimizer()
    report = model.solve(optimizer, 80)
    assert has_turned(optimizer)
    assert report.method == method
    assert certifies(report, model.optimum(), 1e-4)
    assert model.primal().item() == pytest.approx(report.primal)


@pytest.mark.parametrize("kind", [Signal, Words])
def test_the_hinges_dual_is_below_what_gradient_steps_reach(kind):
    model = kind()
    report = model.solve(model.optimizer(objective="hinge", tol=1e-2), 200)
    assert report.converged
    assert model.primal(objective="hinge").item() == pytest.approx(report.primal)
    descent = torch.optim.LBFGS(model.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def closure():
        descent.zero_grad()
        (value := model.primal(objective="hinge")).backward()
        return value

    descent.step(closure)
    assert report.dual <= closure().item() < report.primal


@pytest.mark.parametrize("objective", ["log", "hinge"])
def test_the_fused_route_certifies_the_same_optimum(objective):
    model = Signal()
    general = model.solve(model.optimizer(objective=objective, tol=1e-3), 300)
    tagger = ChainTagger(C=1.0, objective=objective, tol=1e-3, start_end=False, max_iterations=300)
    fused = tagger.fit(list(model.x.numpy()), model.y.numpy().astype(str).tolist()).report_
    assert (fused.method, fused.converged, general.converged) == ("L-BFGS", True, True)
    assert max(fused.dual, general.dual) <= min(fused.primal, general.primal) * (1 + 1e-6)


@pytest.mark.quick
@pytest.mark.parametrize("objective", ["hinge", "log"])
@pytest.mark.parametrize("kind", [Signal, Words])
def test_a_resume_is_exact(kind, objective):
    models = [kind(), kind()]
    whole, second = (model.optimizer(1.0, objective, 1e-9, seed=n) for n, model in enumerate(models))
    for _ in range(6):
        models[0].one_pass(whole)
    assert has_turned(whole)
    assert_resumes_exactly(models, whole, second, passes=4)


@pytest.mark.parametrize("kind", [Signal, pytest.param(Words, marks=pytest.mark.slow)])
def test_another_C_and_other_inputs(kind):
    model = kind()
    optimizer = model.optimizer()
    model.solve(optimizer)
    optimizer.warm_start(0.1)
    assert certifies(model.solve(optimizer), model.optimum(0.1), 1e-4)
    model.x = model.x * 0.1 if kind is Signal else model.x // 2
    optimizer.refresh(model.everything)
    assert certifies(model.solve(optimizer), model.optimum(0.1), 1e-4)


@pytest.mark.parametrize("kind", [Signal, Words])
def test_weight_decay_and_C_scale_alike(kind):
    model = kind()
    groups = [{"params": model.parameters(), "weight_decay": 4.0}]
    report = model.solve(EG(groups, len(model.y), 4.0, "log", 1e-4, seed=0))
    assert certifies(report, 4 * model.optimum(), 1e-4)


@pytest.mark.quick
def test_whole_batch_steps_refuse_changed_features_and_go_on_after_a_refresh():
    model = Signal()
    optimizer = model.optimizer()
    cold = model.solve(optimizer)
    model.x = model.x * 1.001
    for _ in range(2):
        with pytest.raises(InputError, match="the inputs changed"):
            model.one_pass(optimizer)
    optimizer.refresh(model.everything)
    assert model.primal().item() < 1.01 * cold.primal
    warm = model.solve(optimizer)
    assert certifies(warm, model.optimum(), 1e-4)
    assert warm.passes - cold.passes < cold.passes / 3


@pytest.mark.quick
def test_whole_batch_steps_take_a_sample_weight_that_comes_late():
    model = Signal()
    optimizer = model.optimizer()
    for _ in range(3):
        optimizer.step(lambda: model([0]), gold=model.y[:1], ids=[0])
        optimizer.end_pass(model.everything)
    optimizer.step(lambda: model([1]), gold=model.y[1:], ids=[1], sample_weight=[0.0])
    report = model.solve(optimizer)
    model.x, model.y = model.x[:1], model.y[:1]
    assert certifies(report, model.optimum(), 1e-4)


def test_long_documents_of_few_words_keep_the_eg_update():
    words, tags = zip(*toys.pairs(200))
    report = ChainTagger().fit([[{"word": word} for word in chain(*words)]], [[*chain(*tags)]]).report_
    assert (report.method, report.converged) == ("EG", True)


def test_an_l1_term_keeps_the_eg_update():
    model = Signal()
    optimizer = model.optimizer(l1=1.0)
    assert [model.one_pass(optimizer).method for _ in range(3)] == ["EG"] * 3


def _rank(rank, kind, folder):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    model = kind()
    optimizer = model.optimizer(process_group=dist.group.WORLD)
    torch.save((model.solve(optimizer), has_turned(optimizer), model.state_dict()), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.parametrize("kind", [Signal, Words])
def test_processes_take_the_same_turn(kind, tmp_path):
    torch.multiprocessing.start_processes(_rank, (kind, tmp_path), 2, start_method="fork")
    (report, turned, weights), (*_, other) = (torch.load(tmp_path / f"{n}.pt", weights_only=False) for n in range(2))
    assert turned
    assert certifies(report, kind().optimum(), 1e-4)
    assert_close(weights, other, atol=0, rtol=0)


@pytest.mark.quick
def test_a_step_that_would_lower_the_dual_is_dropped_and_its_step_sizes_shrink():
    model = Words()
    optimizer = model.optimizer()
    for _ in range(3):
        model.one_pass(optimizer)
    problem = optimizer._solver.problem
    ids = np.flatnonzero(problem.duals.visited)[:1024]
    problem.weights.reset(problem.weights.implied().clone(), 0.0)
    problem.duals.step_sizes[:] = 1.0
    theta, point, calls = problem.duals.theta.clone(), problem.weights.point.clone(), []
    optimizer.step(lambda: calls.append(1) or model(ids), gold=model.y[ids], ids=ids)
    assert len(calls) <= 2
    assert_close((problem.duals.theta[1:], problem.weights.point), (theta[1:], point), atol=0, rtol=0)
    assert (problem.duals.step_sizes[ids] < 1).all()
