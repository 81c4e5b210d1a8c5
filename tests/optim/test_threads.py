"""Training gives the same result on any number of threads."""

import random

import torch

from structeg.models.options import ModelOptions
from structeg.models.reading import DataReader
from structeg.training.options import RunOptions
from structeg.training.start import start_run


def weights_on(threads, examples):
    torch.set_num_threads(threads)
    try:
        run = start_run(ModelOptions(objective="log", features="basic"), RunOptions(), DataReader(), examples, None)
        run.train(3)
    finally:
        torch.set_num_threads(1)
    return run.solver.problem.weights.point


def test_a_corpus_that_is_large_enough_to_share_out():
    generator = random.Random(0)
    examples = [
        (generator.choices("abcdefgh", k=20), generator.choices("ABCDEFGHIJKLMNOPQRSTUVWXYZ", k=20))
        for _ in range(2000)
    ]
    alone = weights_on(1, examples)
    assert alone.any()
    torch.testing.assert_close(weights_on(2, examples), alone, atol=1e-10, rtol=0)  # torch's sums follow its threads.
