"""Several processes on loopback."""

import os
import tempfile

import torch

from scripts.benchmarks.common import conll, conll_set, data, dual_run, fit, passes, say
from structeg.models import checkpoints


def ranks() -> None:
    """CoNLL-2003, log, with the basic features: passes to converge, and each rank's duals."""
    for count in (1, 2, 4, 8):
        with tempfile.TemporaryDirectory() as folder:
            options = "--config", "crf", "--model.features", "basic", "--trainer.devices", count
            _, report = fit(folder, data("conll2003/train.txt"), *options)
            shares = checkpoints.read(checkpoints.last_in(folder))["optimizer_states"][0]["ranks"].values()
            largest = max(share["duals"]["theta"].nbytes for share in shares)
            say(
                f"{count} ranks: {report['passes']} passes, "
                f"{report['dual']:.2f} to {report['primal']:.2f}, duals {largest / 1e6:.1f} MB"
            )


def threads() -> None:
    """The same on threads. More threads than cores take turns, which gives the same passes."""
    training_set = conll_set(conll("train"))
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    for count in (1, 2, 4, 8, 16):
        run = dual_run(training_set, C=1.0, objective="log", tol=1e-4)
        run.solver.problem.threads = count
        *_, report = passes(run)
        say(f"{count} threads: {report.passes} passes, {report.seconds:.1f} s")


BENCHMARKS = [ranks, threads]
