"""EG in a plain loop over several processes."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from structeg.optim import EG
from structeg.optim.ranks import Ranks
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


def _exchange(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    ranks = Ranks(dist.group.WORLD, torch.device("cpu"))
    before = torch.arange(100_000, dtype=torch.float64)
    for changed in (0, 50, 90_000):
        points = [before.clone(), before.clone()]
        points[0][:changed] += 2
        points[1][changed // 2 : changed + 10] -= 6
        wanted = (points[0] + points[1]) / 2
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            ranks.combine(points[rank], before)
        assert torch.equal(points[rank], wanted)
        assert (max(call.args[0].numel() for call in all_reduce.call_args_list) > 2) == (changed > 50)
    with mock.patch("structeg.optim.ranks._PIECE_BYTES", 100):
        items = [[n] * 500 * n for n in range(2)]
        assert ranks.gather(items[rank]) == items
        parameters = [torch.zeros(4, 5), torch.zeros(9), torch.zeros(2, dtype=torch.float64), torch.zeros(3)]
        for number, parameter in enumerate(parameters if rank else parameters[:2]):
            parameter.grad = parameter + 2 * number + 2
        ranks.average_gradients(parameters)
    assert [parameter.grad.unique().tolist() for parameter in parameters] == [[2], [4], [3], [4]]
    dist.destroy_process_group()


def test_what_the_ranks_exchange(tmp_path):
    torch.multiprocessing.start_processes(_exchange, (tmp_path,), 2, start_method="fork")
