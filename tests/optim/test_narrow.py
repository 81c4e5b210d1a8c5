"""Many sparse weights are kept in float32, and their certificates hold as those in float64 do."""

import numpy as np
import pytest
import torch

from structeg.kernels.jit import kernel
from structeg.kernels.vectors import aligned, padded
from structeg.linear.matrix import Block, Items, assemble
from structeg.linear.product import open_table, push, score
from structeg.models.options import ModelOptions
from structeg.models.reading import DataReader
from structeg.optim import eg_solver
from structeg.training.build import build_training_set
from structeg.training.dual import dual_run
from structeg.training.options import RunOptions


def run_of(passes=500, **options):
    options = ModelOptions(task="tagger", **options)
    run = dual_run(build_training_set(options, RunOptions(), DataReader(), "sample:train"), options, RunOptions())
    run.train(passes)
    return run


def primal_by_autograd(run):
    losses = run.training_set.losses(np.arange(len(run.training_set)), run.options.objective)
    return (run.training_set.parameter.square().sum() / 2 + run.C * losses.sum()).item()


@pytest.mark.parametrize(("objective", "tol", "tight"), [("log", 1e-4, 1e-9), ("hinge", 1e-2, 9e-5)])
def test_every_pass_bounds_the_optimum_that_float64_finds(objective, tol, tight):
    narrow, wide = (run_of(objective=objective, tol=own, C=0.1) for own in (tol, tight))
    assert [run.solver.problem.weights.point.dtype for run in (narrow, wide)] == [torch.float32, torch.float64]
    assert narrow.done
    assert wide.done
    assert all(row["dual"] <= wide.solver.report.primal for row in narrow.history)
    assert narrow.solver.report.primal == pytest.approx(primal_by_autograd(narrow), rel=1e-12)


@pytest.mark.parametrize("limit", ["MOST_DRIFT", "_MOST_FLOAT32_KAPPA"])
def test_it_goes_on_in_float64_where_rounding_grows(limit, monkeypatch):
    monkeypatch.setattr(eg_solver, limit, 1e-9)
    run = run_of(objective="log", tol=1e-4, C=10.0)
    assert run.done
    assert not run.solver.problem.weights.is_float32
    assert run.solver.bounds.drift < 1e-7


def test_a_state_in_float32_resumes_under_a_tight_tol(caplog):
    narrow, wide = run_of(objective="log"), run_of(0, objective="log", tol=1e-9)
    wide.load(narrow.state(), narrow.optimizer_states())
    assert wide.solver.report.primal == pytest.approx(narrow.solver.report.primal, rel=1e-12)
    wide.train(100)
    assert wide.done
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@kernel
def score_and_push(matrix, weights, usage):
    scores = aligned(len(usage), padded(matrix.columns))
    table = open_table(matrix, weights)
    score(matrix, 0, 0, table, 0.0, scores)
    return scores, push(matrix, 0, usage, 0.5, table, 0.0)


@pytest.mark.parametrize("has_values", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_of_any_width_give_the_dense_product(dtype, has_values):
    random = np.random.default_rng(0)
    for width in range(1, 42):
        attributes = np.concatenate([random.permutation(5)[:3] for _ in range(4)]).astype(np.int32)
        values = random.normal(size=12) if has_values else None
        features = np.zeros((4, 5))
        features[np.arange(4).repeat(3), attributes] = values if has_values else 1
        matrix = assemble([Block(np.array([4]), Items(np.full(4, 3), attributes, values))], width)
        before = random.normal(size=(5, width)).astype(dtype)
        usage = np.pad(random.normal(size=(4, width)), [(0, 0), (0, -width % 16)])
        weights = before.copy()
        scores, growth = score_and_push(matrix, weights, usage)
        after = before + 0.5 * features.T @ usage[:, :width]
        np.testing.assert_allclose(scores, np.pad(features @ before, [(0, 0), (0, -width % 16)]), atol=1e-12)
        np.testing.assert_allclose(weights, after, atol=10 * np.finfo(dtype).eps)
        assert growth == pytest.approx(
            (after**2).sum() - (before.astype(float) ** 2).sum(), abs=1e3 * float(np.finfo(dtype).eps)
        )
