"""Passes to a certified gap on features of many kinds."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

import structeg
from scripts.benchmarks import problems
from scripts.benchmarks.common import say
from scripts.benchmarks.problems import Problem
from structeg.estimators import LinearClassifier
from structeg.report import Report

TOLS = {"log": 1e-4, "hinge": 1e-3}
MOST_PASSES = 300


def fused(problem: Problem, objective: str) -> Report:
    classifier = LinearClassifier(problem.C, objective, TOLS[objective], fit_intercept=True, max_iter=MOST_PASSES)
    return classifier.fit(problem.X, problem.y).report_


def train(module: nn.Module, x: Tensor, problem: Problem, objective: str, cost: Tensor | None = None) -> Report:
    """On the general route, at batch size 64."""
    y = torch.from_numpy(problem.y)
    optimizer = structeg.optim.EG(module.parameters(), len(y), problem.C, objective, TOLS[objective], seed=0)
    for _ in optimizer.passes(MOST_PASSES):
        for ids in optimizer.batches(64):
            optimizer.step(lambda ids=ids: structeg.Multiclass(module(x[ids])), gold=y[ids], ids=ids, cost=cost)
        optimizer.end_pass(
            lambda: ((structeg.Multiclass(module(x[i])), y[i], i) for i in torch.arange(len(y)).split(256))
        )
    return optimizer.report


def general(problem: Problem, objective: str, cost: Tensor | None = None) -> Report:
    """A `Linear` in float32, unless the features are too large for that."""
    x = torch.tensor(problem.X, dtype=torch.float32 if problem.X.max() < 1e6 else torch.float64)
    return train(nn.Linear(x.shape[1], problem.y.max() + 1, dtype=x.dtype), x, problem, objective, cost)


def bag(problem: Problem, objective: str) -> Report:
    words = torch.stack([torch.repeat_interleave(counts) for counts in torch.from_numpy(problem.X).long()])
    return train(nn.EmbeddingBag(problem.X.shape[1], 4, mode="sum"), words, problem, objective)


def small_costs(problem: Problem, objective: str) -> Report:
    return general(problem, objective, 0.01 * (1 - torch.eye(4)) if objective == "hinge" else None)


Trainer = Callable[[Problem, str], Report]


def rows() -> dict[str, tuple[Problem, list[Trainer]]]:
    dense = problems.raw() | problems.gaussian() | {"indicators and a number near 1e9": problems.with_timestamp()}
    return {name: (problem, [fused, general]) for name, problem in dense.items()} | {
        "an EmbeddingBag that sums": (problems.indicators(), [fused, bag]),
        "costs × 0.01": (dense["plain, C = 1"], [small_costs]),
        "300 features + 10": (problems.wide(), [fused, general]),
    }


def table() -> None:
    """Passes and seconds: log to 1e-4 and hinge to 1e-3, on the fused route and on the general one."""
    warnings.simplefilter("ignore")
    for name, (problem, trainers) in rows().items():
        cells = []
        for objective in TOLS:
            for trainer in trainers:
                report = trainer(problem, objective)
                passes = report.passes if report.converged else f"({report.gap:.1g})"
                cells.append(f"{objective} {trainer.__name__} {passes:>3} {report.seconds:5.2f} s")
        say(f"{name:34}" + "   ".join(cells))


BENCHMARKS = [table]
