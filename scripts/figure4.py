"""Redraws Figure 4 of Bartlett, Collins, Taskar and McAllester (2004), and adds the other solvers."""

import argparse
from typing import Any

from matplotlib.figure import Figure

from scripts.benchmarks.common import passes
from structeg import InputError
from structeg.models.reading import Reading
from structeg.models.tagger import build as tagger_task
from structeg.models.tagger.model import Tagger
from structeg.models.training_set import Recipe
from structeg.optim import EG
from structeg.solvers import SMO, FrankWolfe, OnlineEG, SMOThenEG

STEPS, STARTS = (0.3, 0.6, 1.2), (3.0, 5.0)  # ηC, and θ on the gold parts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a column file")
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--passes", type=int, default=30)
    parser.add_argument("--C", type=float, default=0.1)
    parser.add_argument("--output", default="figure4.png")
    given = parser.parse_args()
    task = tagger_task.build(
        Reading().training(Tagger, given.file)[0][: given.sentences], Recipe("basic", edge_features=True)
    )

    def run(name: str, kind: Any, **options: float) -> tuple[str, tuple[Any, ...]]:
        solver = kind([task.scorer.weight], len(task), given.C, tol=1e-9, seed=0, **options)
        rows = [(r.passes, solver._latest_dual, r.seconds, r.gap) for r in passes(task, solver, given.passes)]
        print(f"{name:24} dual {rows[-1][1]:9.3f}  gap {rows[-1][3]:8.2g}  {rows[-1][2]:5.1f} s")
        return name, tuple(zip(*rows))

    paper = [run("SMO", SMO)]
    paper += [
        run(f"EG, η = {step / given.C:g}, θ = {start:g}", OnlineEG, step_size=step / given.C, start=start)
        for start in STARTS
        for step in STEPS
    ]
    best = max(paper[1:], key=lambda curve: curve[1][1][-1])
    others = [paper[0], best, run("SMO, then EG", SMOThenEG), run("Frank-Wolfe", FrankWolfe), run("default EG", EG)]
    figure = Figure(figsize=(14, 4.4), layout="constrained")
    duals, by_pass, by_time = figure.subplots(1, 3)
    for name, (count, dual, _, _) in paper:
        duals.plot(
            count, dual, "k" if name == "SMO" else "--" if name.endswith(f"= {STARTS[0]:g}") else "-", label=name
        )
    top = max(curve[1][-1] for _, curve in others)
    duals.set(xlabel="pass", ylabel="dual objective", ylim=(0, 1.05 * top), title="The paper's experiment")
    for name, (count, _, seconds, gap) in others:
        by_pass.semilogy(count, gap, label=name)
        by_time.semilogy(seconds, gap)
    by_pass.set(xlabel="pass", ylabel="certified gap", title="All solvers, by pass")
    by_time.set(xlabel="seconds", ylabel="certified gap", title="All solvers, by time")
    duals.legend(loc="lower right", fontsize="small")
    by_pass.legend()
    figure.savefig(given.output, dpi=90)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        raise SystemExit(str(error)) from None
