"""Before the device route first serves a kind of problem, it must agree with the general route on a few examples."""

from collections.abc import Callable

import numpy as np
import torch

from structeg.devices import warn_of_failure
from structeg.optim.eg_solver import EGSolver
from structeg.optim.routes.batch import Batch, dots
from structeg.optim.routes.device import DeviceRoute
from structeg.optim.routes.gradients import add_implied
from structeg.structures.dispatch.self_check import PASSED

_EXAMPLES = 4


def works(route: DeviceRoute, new_solver: Callable[[], EGSolver]) -> bool:
    """If it does not, a warning says why."""
    matrix = route.host_matrix
    solver = new_solver()
    problem = solver.problem
    kind = matrix.columns, route.inference.task, len(matrix.values) > 0, matrix.dense.dtype, matrix.dense.shape[1]
    case = DeviceRoute, route.device, kind, problem.objective, bool(problem.weights.l1)
    try:
        if case not in PASSED:
            _compare(route, solver)
            PASSED.add(case)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError) as error:  # Recording a graph may fail too.
        warn_of_failure("the device route", route.device, error)
        return False
    return True


def _compare(route: DeviceRoute, solver: EGSolver) -> None:
    """The second visit replays a graph."""
    problem = solver.problem
    ids = np.argsort(route.sizes, kind="stable")[len(route.sizes) // 2 :][: min(_EXAMPLES, route.batch_size)]
    for _ in range(2):
        solver.update(route, ids)
    problem.duals.collect()
    with solver.working():
        measured = route.measure(problem, problem.weights.iterate())
        problem.weights.set_parameters_to_iterate()
        closure, gold = route.general.examples.batch(ids)
        batch = Batch(problem, closure(), gold, ids)
        duals = batch.stored()
        implied = torch.zeros_like(problem.weights.point)
        add_implied(batch, batch.gold - duals.marginals, implied)
        linear = dots(duals.marginals - batch.gold, batch.augmented)
        wanted = batch.loss(problem.objective.temperature), batch.loss(problem.temperature), linear, duals.entropy
        found = [torch.from_numpy(column[ids]).to(implied) for column in measured[:4]]
        sums = route.rebuild(problem), problem.weights.implied()
        torch.testing.assert_close([*found, *sums], [*wanted, implied, implied], rtol=1e-5, atol=1e-5)
