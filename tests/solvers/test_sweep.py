"""The fused sweeps against the general route, and against a general solver."""

import itertools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from structeg.models.building import BUILDERS
from structeg.models.loading import model_class
from structeg.models.reading import Reading
from structeg.models.task import Recipe
from structeg.optim import EG
from structeg.solvers import SMO, BatchEG, FrankWolfe, OnlineEG, SMOThenEG
from tests import toys
from tests.enumeration import bracketings, is_projective_tree
from tests.problems import certifies, optimum


def build(kind, folder, text=None, **recipe):
    path = toys.write(kind, folder, count=8)
    if text is not None:
        (folder / path).write_text(text)
    return BUILDERS[kind](Reading().training(model_class(kind), path)[0], Recipe(**recipe))


def trace(task, fused, kind=EG, passes=4, **options):
    """The weights after each step at batch size 1, and the bounds after each pass."""
    task.fused, solver, found = fused, kind([task.scorer.weight], len(task), 0.5, tol=1e-12, seed=0, **options), []
    for _ in range(passes):
        for i in range(len(task)):
            task.step(solver, np.array([i]))
            found.append(solver._problem.weights.point.clone())
        report = solver.end_pass(task.everything())
        found.append(torch.tensor([report.primal, report.dual]))
    return found


@pytest.mark.parametrize(
    "options", [{"objective": "hinge"}, {"objective": "log"}, {"objective": "softmax_margin", "l1": 0.05}]
)
@pytest.mark.parametrize(
    ("kind", "recipe"), [("tagger", {}), ("tagger", {"edge_features": True}), ("classifier", {}), ("dependency", {})]
)
def test_the_routes_agree_step_for_step(kind, recipe, options, tmp_path):
    task = build(kind, tmp_path, **recipe)
    assert_close(trace(task, True, **options), trace(task, False, **options), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("solver", [OnlineEG, BatchEG])
@pytest.mark.parametrize("kind", ["tagger", "wcfg"])
def test_the_printed_algorithms_agree_step_for_step(solver, kind, tmp_path):
    task = build(kind, tmp_path)
    assert_close(*(trace(task, fused, solver, 3, step_size=0.1) for fused in (True, False)), atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize("solver", [FrankWolfe, SMO, SMOThenEG])
def test_the_fused_rivals_reach_egs_optimum(solver, tmp_path):
    task = build("tagger", tmp_path, stepwise=True)
    best = task.solve(EG([task.scorer.weight], len(task), 0.02, tol=1e-6), 5000)
    assert certifies(task.solve(solver([task.scorer.weight], len(task), 0.02, tol=1e-3), 5000), best.primal, 1e-3)


def _labellings(kind, task, i):
    n, gold = task.sentences[i].length, task.scorer.gold(np.array([i]))
    if kind == "dependency":
        heads = itertools.product(range(n + 1), repeat=n)
        yield from (torch.tensor([h]) for h in heads if is_projective_tree(h) and h.count(0) == 1)
        return
    for spans in bracketings(0, n - 1):
        if kind == "parser":
            choices = [range(len(task.model.chains))] * len(spans)
        else:
            nodes = task.scorer.pruned.nodes[slice(*task.scorer.corpus.starts[0, i : i + 2])].tolist()
            choices = [[s for a, b, s in nodes if (a, b) == span[:2]] for span in spans]
        for symbols in itertools.product(*choices):
            labels, at = torch.full_like(gold, -100), dict(zip((span[:2] for span in spans), symbols))
            for span, symbol in at.items():
                labels[0][span] = symbol
            if kind == "parser" and any(k is not None and k > a and not at[a, k] for a, _, k in spans):
                continue
            if kind == "parser" or all(
                k is None or [at[a, b], at[a, k], at[k + 1, b]] in task.model.grammar.rules.tolist()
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
    task, features, costs = build(kind, tmp_path, TINY[kind]), [], []
    for i in range(len(task)):
        structure, gold = task.scorer(np.array([i])), task.scorer.gold(np.array([i]))
        trees = [labels for labels in _labellings(kind, task, i) if structure.score(labels).isfinite()]
        margins = [structure.score(labels) - structure.score(gold) for labels in trees]
        features.append(
            np.array(
                [
                    torch.autograd.grad(m, task.scorer.weight, retain_graph=True)[0].to_dense().flatten().numpy()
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
    for task.fused in (True, False):
        assert certifies(task.solve(EG([task.scorer.weight], len(task), 0.1, objective, tol), 2000, 1), least, tol)
