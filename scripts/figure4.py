"""Redraws Figure 4 of Bartlett, Collins, Taskar and McAllester (2004), and adds the other solvers."""

import argparse
from typing import Any

from matplotlib.figure import Figure

from scripts.benchmarks.common import dual_run, passes, tagged
from structeg import InputError
from structeg.models.options import ModelOptions
from structeg.models.reading import DataReader
from structeg.training.build import build_training_set
from structeg.training.options import RunOptions

STEPS, STARTS = (0.3, 0.6, 1.2), (3.0, 5.0)  # ηC, and θ on the gold parts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a column file")
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--passes", type=int, default=30)
    parser.add_argument("--C", type=float, default=0.1)
    parser.add_argument("--output", default="figure4.png")
    given = parser.parse_args()
    examples = [(sentence.inputs[0], sentence.labels) for sentence in tagged(given.file)[: given.sentences]]
    features = ModelOptions(features="basic", edge_features=True)
    training_set = build_training_set(features, RunOptions(), DataReader(), examples)

    def run(name: str, solver: str, **options: float) -> tuple[str, tuple[Any, ...]]:
        started = dual_run(training_set, solver=solver, C=given.C, tol=1e-9, **options)
        rows = [(r.passes, started.solver.latest_dual, r.seconds, r.gap) for r in passes(started, given.passes)]
        print(f"{name:24} dual {rows[-1][1]:9.3f}  gap {rows[-1][3]:8.2g}  {rows[-1][2]:5.1f} s")
        return name, tuple(zip(*rows))

    paper = [run("SMO", "smo")]
    paper += [
        run(f"EG, η = {step / given.C:g}, θ = {start:g}", "online_eg", step_size=step / given.C, start=start)
        for start in STARTS
        for step in STEPS
    ]
    best = max(paper[1:], key=lambda curve: curve[1][1][-1])
    others = [paper[0], best, run("SMO, then EG", "smo_eg"), run("Frank-Wolfe", "frank_wolfe"), run("default EG", "eg")]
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
