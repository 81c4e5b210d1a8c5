"""The fused route against the general route, and against a general solver."""

import itertools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from structeg.models.options import ModelOptions
from structeg.models.reading import DataReader
from structeg.optim import rules
from structeg.training.build import build_training_set
from structeg.training.dual import DualRun, dual_run
from structeg.training.options import RunOptions
from tests import toys
from tests.enumeration import bracketings, is_tree
from tests.problems import certifies, optimum


def build(kind, folder, text=None, **options):
    path = toys.write(kind, folder, count=8)
    if text is not None:
        (folder / path).write_text(text)
    return build_training_set(ModelOptions(kind, **options), RunOptions(), DataReader(), path)


def solve(training_set, passes, batch_size=None, **options):
    run = dual_run(training_set, ModelOptions(**options), RunOptions(batch_size=batch_size))
    run.train(passes)
    return run.finish()


def retrying(run, ids):
    """Repeat a dropped step, as the fused kernel does."""
    problem, bonus = run.solver.problem, 0.0
    for _ in range(rules.MOST_TRIALS):
        (step_size,), point = problem.duals.step_sizes[ids], problem.weights.point.clone()
        run.solver.joint.bonus.fill_(bonus)
        run.step(ids)
        has_shrunk = problem.duals.step_sizes[ids] < step_size
        if problem.duals.visited[ids] and not (has_shrunk and torch.equal(point, problem.weights.point)):
            return
        run.solver.revisits[ids] -= problem.duals.visited[ids]
        problem.duals.step_sizes[ids], bonus = step_size * rules.RETREAT, rules.stronger(bonus)


def trace(training_set, route, passes=4, **options):
    """The weights after each step at batch size 1, and the bounds after each pass."""
    run = dual_run(training_set, ModelOptions(C=0.5, tol=1e-12, route=route, **options), RunOptions())
    found = []
    for _ in range(passes):
        for i in range(len(training_set)):
            step = retrying if route == "general" and run.options.solver == "eg" else DualRun.step
            step(run, np.array([i]))
            found.append(run.solver.problem.weights.point.clone())
        run.end_pass()
        found.append(torch.tensor([run.solver.report.primal, run.solver.report.dual]))
    return found


@pytest.mark.parametrize(
    "options", [{"objective": "hinge"}, {"objective": "log"}, {"objective": "softmax_margin", "l1": 0.05}]
)
@pytest.mark.parametrize(
    ("kind", "features"),  # The span parser's duals are factored on the fused route, so only its optimum is the same.
    [("tagger", {"edge_features": True}), *((kind, {}) for kind in toys.CORPORA if kind != "parser")],
)
def test_the_routes_agree_step_for_step(kind, features, options, tmp_path, monkeypatch):
    monkeypatch.setattr("structeg.optim.general.step.CAUTION", 1.0)  # The fused kernel's values.
    monkeypatch.setattr("structeg.optim.general.step.FACTORS", (0.5, 2.0))
    training_set = build(kind, tmp_path, **features)
    assert_close(
        trace(training_set, "fused", **options), trace(training_set, "general", **options), atol=1e-6, rtol=1e-6
    )


@pytest.mark.parametrize("solver", ["online_eg", "batch_eg"])
@pytest.mark.parametrize("kind", ["tagger", "wcfg"])
def test_the_printed_algorithms_agree_step_for_step(solver, kind, tmp_path):
    training_set = build(kind, tmp_path)
    traces = [trace(training_set, route, 3, solver=solver, step_size=0.1) for route in ("fused", "general")]
    assert_close(*traces, atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize("solver", ["frank_wolfe", "smo", "smo_eg"])
@pytest.mark.slow
def test_the_fused_rivals_reach_egs_optimum(solver, tmp_path):
    training_set = build("tagger", tmp_path, solver="smo")
    best = solve(training_set, 5000, C=0.02, tol=1e-6)
    assert certifies(solve(training_set, 5000, solver=solver, C=0.02, tol=1e-3), best.primal, 1e-3)


def _labellings(kind, training_set, i):
    n, gold = training_set.sentences[i].length, training_set.scorer.gold(np.array([i]))
    if kind == "dependency":
        heads = itertools.product(range(n + 1), repeat=n)
        yield from (torch.tensor([h]) for h in heads if is_tree(h, True) and h.count(0) == 1)
        return
    for spans in bracketings(0, n - 1):
        if kind == "parser":
            choices = [range(len(training_set.model.chains))] * len(spans)
        else:
            nodes = training_set.scorer.pruned.nodes[slice(*training_set.scorer.corpus.starts[0, i : i + 2])].tolist()
            choices = [[s for a, b, s in nodes if (a, b) == span[:2]] for span in spans]
        for symbols in itertools.product(*choices):
            labels, at = torch.full_like(gold, -100), dict(zip((span[:2] for span in spans), symbols))
            for span, symbol in at.items():
                labels[0][span] = symbol
            if kind == "parser" and any(k is not None and k > a and not at[a, k] for a, _, k in spans):
                continue
            if kind == "parser" or all(
                k is None or [at[a, b], at[a, k], at[k + 1, b]] in training_set.model.grammar.rules.tolist()
                for a, b, k in spans
            ):
                yield labels


TINY = {
    "parser": "(A (A (X a) (X b)) (X a))\n(A (X b) (A (X a)) (X b))\n(A (X a) (X a))\n",
    "wcfg": "(A (B (X a) (X b)) (X a))\n(A (X b) (B (X a) (X b)))\n"
    "(B (X a) (A (X a) (X a)))\n(A (X b) (X b) (X a) (X a))\n",
    "dependency": "".join(
        "".join(f"{t}\t{w}\t_\tX\t_\t_\t{h}\tdep\t_\t_\n" for t, (w, h) in enumerate(zip("abab", heads), 1)) + "\n"
        for heads in ["202", "20", "0141"]
    ),
}


@pytest.mark.parametrize("kind", TINY)
@pytest.mark.parametrize(("objective", "tol"), [("hinge", 1e-3), ("log", 1e-7)])
def test_parsers_equal_a_general_solver_on_toy_grammars(kind, objective, tol, tmp_path):
    training_set, features, costs = build(kind, tmp_path, TINY[kind]), [], []
    for i in range(len(training_set)):
        structure, gold = training_set.scorer(np.array([i])), training_set.scorer.gold(np.array([i]))
        trees = [labels for labels in _labellings(kind, training_set, i) if structure.score(labels).isfinite()]
        margins = [structure.score(labels) - structure.score(gold) for labels in trees]
        features.append(
            np.array(
                [
                    torch.autograd.grad(m, training_set.scorer.weight, retain_graph=True)[0]
                    .to_dense()
                    .flatten()
                    .numpy()
                    for m in margins
                ]
            )
        )
        cost = structure.with_potentials(structure.cost(gold))
        costs.append(np.array([float(cost.score(labels) - cost.score(gold)) for labels in trees]))
    assert max(map(len, features)) > 3
    _, values, basis = np.linalg.svd(np.vstack(features), full_matrices=False)  # The optimum lies in the rows' span.
    least = optimum(
        [np.pad(rows @ basis[values > 1e-9].T, [(0, 0), (0, 1)]) for rows in features], costs, 0.1, objective
    )
    for route in ("fused", "general"):
        assert certifies(solve(training_set, 2000, 1, C=0.1, objective=objective, tol=tol, route=route), least, tol)
