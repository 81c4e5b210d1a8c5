"""Updates on several threads."""

import numpy as np
import pytest
import torch

from structeg.models.options import ModelOptions
from structeg.models.reading import DataReader
from structeg.optim.distributed import threads as threaded
from structeg.training.options import RunOptions
from structeg.training.start import start_run
from tests import toys


def trained(threads, cores, source="sample:train", task="tagger"):
    run = start_run(ModelOptions(task, objective="log", tol=1e-4), RunOptions(), DataReader(), source, None)
    attributes = run.training_set.scorer.matrix.attributes.copy()
    run.solver.problem.threads = threads
    torch.set_num_threads(cores)
    try:
        run.train(100)
    finally:
        torch.set_num_threads(1)
    assert np.array_equal(attributes, run.training_set.scorer.matrix.attributes)
    return run.solver.report, run.solver.problem.weights.point


@pytest.mark.parametrize("task", ["tagger", "parser"])
def test_threads_reach_the_optimum_whatever_their_timing(task, tmp_path, monkeypatch):
    monkeypatch.setattr(threaded, "_ROUND", 24)
    source = "sample:train" if task == "tagger" else toys.write(task, tmp_path, "train")
    (one, alone), (three, in_turns), (_, at_once) = (trained(*own, source, task) for own in [(1, 1), (3, 1), (3, 2)])
    assert three.converged
    assert max(one.dual, three.dual) <= min(one.primal, three.primal)
    assert not torch.equal(alone, in_turns)
    assert torch.allclose(in_turns, at_once, atol=1e-10, rtol=0)  # torch's own sums follow its threads.


def test_a_round_that_shares_too_much_runs_on_one_thread(monkeypatch):
    monkeypatch.setattr(threaded, "_MOST_SHARED", 70)
    assert torch.equal(trained(2, 1)[1], trained(1, 1)[1])
