import numpy as np
import pytest
import torch
from torch.testing import assert_close

from structeg import InputError, LinearChain
from structeg.optim import solve_simplex_qp
from structeg.solvers import SMO, BatchEG, CompactEG, FrankWolfe, OnlineEG, SMOThenEG
from structeg.solvers.marginals import potentials_of
from tests.problems import Problem, certifies

SOLVERS = {
    OnlineEG: {"step_size": 0.3},
    BatchEG: {"step_size": 0.3},
    CompactEG: {"step_size": 0.3},
    FrankWolfe: {},
    SMO: {},
    SMOThenEG: {"smo_passes": 2},
}


@pytest.mark.parametrize("kind", SOLVERS)
def test_every_solver_reaches_the_same_optimum(kind):
    problem = Problem()
    report = problem.solve(kind([problem.weight], 3, 0.5, tol=2e-3, **SOLVERS[kind]))
    assert certifies(report, problem.optimum(0.5, "hinge"), 2e-3)


@pytest.mark.parametrize("name", ["tree of 3 labels", "field"])
def test_frank_wolfe_takes_any_structure(name):
    problem = Problem(name)
    assert certifies(problem.solve(FrankWolfe([problem.weight], 3, 0.5, tol=1e-2)), problem.optimum(0.5, "hinge"), 1e-2)


@pytest.mark.parametrize("kind", SOLVERS)
def test_every_solver_resumes_exactly(kind):
    problems = Problem(), Problem()
    whole, resumed = (kind([problem.weight], 3, 2.0, tol=1e-12, **SOLVERS[kind]) for problem in problems)
    for _ in range(3):
        problems[0].one_pass(whole)
    resumed.load_state_dict(whole.state_dict())
    for _ in range(3):
        a, b = problems[0].one_pass(whole), problems[1].one_pass(resumed)
    assert (a.primal, a.dual) == (b.primal, b.dual)


def test_batch_eg_and_its_compact_form_are_eg_qp_on_the_enumerated_dual():
    problems, C, step = (Problem(), Problem()), 0.5, 0.3
    solvers = [kind([p.weight], 3, C, tol=1e-12, step_size=step) for kind, p in zip((BatchEG, CompactEG), problems)]
    rows, sizes = np.vstack(problems[0].features), list(map(len, problems[0].features))
    A, b = C * C * rows[:, :-1] @ rows[:, :-1].T, -C * (np.concatenate(problems[0].costs) + rows[:, -1])
    for iteration in range(8):
        wanted = solve_simplex_qp(A, b, sizes, 1e-300, step_size=step, max_iterations=iteration)
        for problem, solver in zip(problems, solvers):
            problem.one_pass(solver)
            assert solver._solver.problem.weights.point.numpy() == pytest.approx(-C * wanted.solution @ rows[:, :-1])
            assert solver._solver.latest_dual == pytest.approx(-wanted.value)
    assert len(solvers[1].state_dict()["ranks"][0]["duals"]["theta"]) == 1


def test_the_weighted_average_of_frank_wolfe():
    problem, iterates = Problem(), []
    solver = FrankWolfe([problem.weight], 3)
    for _ in range(6):
        solver.step(problem.model, gold=problem.gold, ids=[0, 1, 2])
        iterates.append(problem.weight.detach().clone())
    assert_close(solver._solver.mean_weights(iterates[-1]), sum(k * w for k, w in enumerate(iterates, 1)) / 21)


def test_converting_marginals_gives_them_back():
    transitions = torch.randn(2, 4, 3, 3).double().masked_fill(torch.eye(3).bool(), -torch.inf)
    chain = LinearChain(torch.randn(2, 5, 3).double(), transitions, torch.tensor([[1, 1, 1, 1, 1], [0, 1, 0, 1, 1]]))
    theta = potentials_of(chain, chain.marginals())
    theta = theta._replace(transitions=theta.transitions.masked_fill(transitions.isinf(), -torch.inf))
    assert_close(chain.with_potentials(theta).marginals(), chain.marginals())


def test_what_a_rival_cannot_solve_is_refused():
    problem = Problem("field")
    with pytest.raises(InputError, match="only the hinge"):
        FrankWolfe([problem.weight], 3, objective="log")
    with pytest.raises(InputError, match="linear chains"):
        problem.one_pass(SMO([problem.weight], 3))
