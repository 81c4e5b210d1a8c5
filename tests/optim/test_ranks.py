"""EG in a plain loop over several processes."""

import pytest
import torch
import torch.distributed as dist

from structeg.optim import EG
from tests.problems import Problem, certifies


def _rank(rank, folder, objective, tol):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    problem = Problem()
    solver = EG([problem.weight], 3, 1.0, objective, tol, process_group=dist.group.WORLD)
    problem.solve(solver)
    torch.save((solver.report, problem.weight, solver._solver.problem.duals.visited.tolist()), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.parametrize(("objective", "tol"), [("hinge", 1e-3), ("log", 1e-7)])
def test_each_example_has_one_owner_and_the_certificate_covers_all(objective, tol, tmp_path):
    torch.multiprocessing.start_processes(_rank, (tmp_path, objective, tol), 2, start_method="fork")
    (report, weight, mine), (_, other, theirs) = (
        torch.load(tmp_path / f"{n}.pt", weights_only=False) for n in range(2)
    )
    assert certifies(report, Problem().optimum(1.0, objective), tol)
    assert torch.equal(weight, other)
    assert (mine, theirs) == ([True, False, True], [False, True, False])
