import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize

from structeg import InputError
from structeg.optim import solve_simplex_qp


def problem(seed, sizes):
    random = np.random.default_rng(seed)
    factor = random.normal(size=(sum(sizes), random.integers(1, 6)))
    return factor @ factor.T, random.normal(size=sum(sizes)), sizes


def exact(A, b, sizes):
    sums = optimize.LinearConstraint(np.eye(len(sizes)).repeat(sizes, 1), 1, 1)
    start = 1 / np.repeat(sizes, sizes)
    return optimize.minimize(
        lambda x: (b @ x + x @ A @ x / 2, b + A @ x),
        start,
        jac=True,
        bounds=[(0, None)] * len(b),
        constraints=sums,
        tol=1e-13,
    )


problems = st.builds(problem, st.integers(0, 10**6), st.lists(st.integers(1, 5), min_size=1, max_size=4))


@settings(max_examples=25)
@given(problems)
def test_the_gap_bounds_the_distance_to_scipys_minimum(arguments):
    found, least = solve_simplex_qp(*arguments), exact(*arguments).fun
    assert found.converged
    assert found.value - found.gap - 1e-9 <= least <= found.value + 1e-9
    assert np.add.reduceat(found.solution, np.cumsum([0, *arguments[2][:-1]])) == pytest.approx(1)


@settings(max_examples=15)
@given(problems)
def test_a_safe_step_descends_within_the_bound(arguments):
    (A, _, sizes), best = arguments, exact(*arguments)
    step = 1 / (len(sizes) * abs(A).max())
    divergence = best.x @ np.log(np.maximum(best.x, 1e-300) * np.repeat(sizes, sizes))
    values = [solve_simplex_qp(*arguments, 1e-300, step_size=step, max_iterations=t).value for t in range(13)]
    assert (np.diff(values) <= 1e-12).all()
    assert all(values[t] - best.fun <= divergence / (step * t) + 1e-9 for t in range(1, 13))


def test_a_function_and_tensors_serve_as_well():
    A, b, sizes = problem(0, [30, 2, 20])
    matrix = torch.from_numpy(A)
    found = solve_simplex_qp(lambda vector: matrix @ vector, torch.from_numpy(b), sizes)
    assert isinstance(found.solution, torch.Tensor)
    assert found.value == pytest.approx(solve_simplex_qp(A, b, sizes).value, abs=2e-6)


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize(
    ("A", "message"),
    [([[1, 1], [0, 1]], "symmetric"), ([[1, 2], [2, 1]], "negative curvature"), ([[1, 0], [0, np.nan]], "finite")],
)
def test_unfit_matrices_are_refused(A, message, as_function):
    with pytest.raises(InputError, match=message):
        solve_simplex_qp(np.array(A).dot if as_function else A, [0, 0], [2])


def test_sizes_must_cover_the_vector():
    with pytest.raises(InputError, match="sizes must"):
        solve_simplex_qp(np.eye(3), np.zeros(3), [2])


def test_slight_negative_curvature_in_float64_is_refused():
    with pytest.raises(InputError, match="negative curvature"):
        solve_simplex_qp(np.diag([1e7, -1.0, -1.0]), np.zeros(3), [3])
