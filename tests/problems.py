"""Small training problems, and their optima from SciPy over the enumerated structures."""

import io
from dataclasses import replace

import numpy as np
import torch
from scipy import optimize, special

from tests.enumeration import CASES


def optimum(features, costs, C, objective, weights=None, l1=0.0):
    """`features[i]` has a row for each structure of example i: its features less the gold's, then its offset."""
    scales, size = C * (np.ones(len(features)) if weights is None else np.asarray(weights)), features[0].shape[1] - 1
    margins = [rows[:, -1] + cost * (objective != "log") for rows, cost in zip(features, costs)]
    both = [np.hstack([rows[:, :-1], -rows[:, :-1]]) for rows in features]  # w = w⁺ − w⁻ makes the L1 term smooth.

    def penalty(x):
        w = x[:size] - x[size : 2 * size]
        return w @ w / 2 + l1 * x[: 2 * size].sum(), np.concatenate([w, -w]) + l1

    def smooth(x):
        value, gradient = penalty(x)
        for scale, rows, margin in zip(scales, both, margins):
            value += scale * special.logsumexp(rows @ x + margin)
            gradient += scale * special.softmax(rows @ x + margin) @ rows
        return value, gradient

    def slack(x):
        value, gradient = penalty(x)
        return value + scales @ x[2 * size :], np.concatenate([gradient, scales])

    if objective != "hinge":
        return optimize.minimize(smooth, np.zeros(2 * size), jac=True, bounds=[(0, None)] * 2 * size, tol=1e-14).fun
    owners = np.eye(len(features)).repeat(list(map(len, features)), 0)
    limits = optimize.LinearConstraint(np.hstack([-np.vstack(both), owners]), np.concatenate(margins))
    start = np.concatenate([np.zeros(2 * size), [margin.max() for margin in margins]])
    bounds = [(0, None)] * len(start)
    return optimize.minimize(
        slack, start, jac=True, bounds=bounds, constraints=limits, method="SLSQP", tol=1e-11, options={"maxiter": 500}
    ).fun


class Problem:
    """The three rows of a case, whose potentials are a random linear map of five weights, plus a fixed offset."""

    def __init__(self, name="chain", offset=0.3):
        self.case = CASES[name]()
        generator = torch.Generator().manual_seed(1)
        self.maps = [torch.randn(*part.shape, 5, generator=generator).double() / 2 for part in self.case.inputs]
        self.offsets = [part * offset for part in self.case.inputs]
        self.weight = torch.zeros(5, dtype=torch.float64, requires_grad=True)
        self.features, self.costs, gold = [], [], []
        for row in range(3):
            columns = [[m[..., d] for m in self.maps] for d in range(5)] + [self.offsets]
            rows = np.array([[float(score) for _, score in self.case.listing(inputs, row)] for inputs in columns]).T
            labels = [labels for labels, _ in self.case.listing(self.offsets, row)]
            gold.append(labels[len(labels) // 3])
            self.features.append(rows - rows[len(labels) // 3])
            self.costs.append(np.array([self.case.cost_in(len(gold) - 1, gold[-1], other) for other in labels]))
        self.gold = torch.stack(gold)

    def model(self):
        return self.case.build([m @ self.weight + offset for m, offset in zip(self.maps, self.offsets)])

    def everything(self):
        return [(self.model(), self.gold, [0, 1, 2])]

    def one_pass(self, solver, **options):
        solver.step(self.model, gold=self.gold, ids=[0, 1, 2], **options)
        return solver.end_pass(self.everything)

    def solve(self, solver, most=3000, **options):
        while not (report := self.one_pass(solver, **options)).converged:
            assert report.passes < most, report
        return report

    def optimum(self, C, objective, **options):
        return optimum(self.features, self.costs, C, objective, **options)


def certifies(report, value, tol):
    slack = 1e-7 * abs(value)
    return report.dual - slack <= value <= report.primal + slack and report.primal - report.dual <= tol * report.primal


def assert_resumes_exactly(models, whole, second, passes):
    """`second` takes up the saved state of `whole`, and each goes on with its own of the two models."""
    torch.save(whole.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for _ in range(passes):
        reports = [replace(model.one_pass(eg), seconds=0) for model, eg in zip(models, (whole, second))]
    assert reports[0] == reports[1]
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), atol=0, rtol=0)
