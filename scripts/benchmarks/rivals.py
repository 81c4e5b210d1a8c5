"""EG beside other solvers, and its other structures."""

import itertools
import warnings
from typing import Any

import numpy as np
import torch

import structeg
from scripts.benchmarks.common import (
    RESULTS,
    conll,
    conll_set,
    data,
    dual_run,
    eg,
    first,
    ocr,
    passes,
    plain_set,
    say,
    timed,
)
from structeg.estimators import LinearClassifier


def frank_wolfe() -> None:
    """Time to a hinge gap at C = 0.1, beside Frank-Wolfe with averaging and visits by gap."""
    for name, training_set in (("CoNLL-2003", conll_set(conll("train"))), ("OCR letters", plain_set(*ocr(True)))):
        ours, theirs = eg(training_set, 0.1, "hinge", 1e-3), []
        for report in passes(dual_run(training_set, solver="frank_wolfe", C=0.1, tol=1e-3), 10**5):
            theirs.append(report)
            if report.seconds > 12 * ours[-1].seconds:
                break
        for gap in (1e-2, 1e-3):
            a, b = (
                first(reports, lambda report, gap=gap: report.gap <= gap) or reports[-1] for reports in (ours, theirs)
            )
            ratio = f"{'over ' * (b.gap > gap)}{b.seconds / a.seconds:.1f}"
            say(
                f"{name}, {gap:g}: EG {a.passes} passes, {a.seconds:.2f} s; Frank-Wolfe {b.passes}, {b.seconds:.2f} s, "
                f"at {b.gap:.2g}; ratio {ratio}"
            )


def _train(model: Any, parameters: list[torch.Tensor], x: torch.Tensor, y: torch.Tensor, C: float) -> Any:
    optimizer = structeg.optim.EG(parameters, len(x), C, "hinge", 1e-2, seed=0)
    for _ in optimizer.passes(1000):
        for ids in optimizer.batches(128):
            optimizer.step(lambda ids=ids: model(x[ids]), gold=y[ids], ids=ids)
        optimizer.end_pass(lambda: [(model(x), y, torch.arange(len(x)))])
    return optimizer.report


def scene() -> None:
    """Multi-label scene: all pairs of labels beside independent ones. C is chosen on a fifth of the training set."""
    file = np.load(data("scene/scene.npz"))
    x, y, x_test, y_test = (torch.tensor(file[key]) for key in ("X_train", "y_train", "X_test", "y_test"))
    x, x_test = (torch.nn.functional.pad(v.double() - x.double().mean(0), (0, 1), value=1.0) for v in (x, x_test))
    for name, pairs in (("independent", []), ("all pairs", list(itertools.combinations(range(6), 2)))):
        weights = [
            torch.zeros(shape, dtype=torch.float64, requires_grad=True)
            for shape in [(x.shape[1], 12), *[(2, 2)] * len(pairs)]
        ]

        def model(inputs: torch.Tensor, weights: Any = weights, pairs: Any = pairs) -> Any:
            return structeg.MarkovField(
                [(v,) for v in range(6)] + pairs, [*(inputs @ weights[0]).split(2, 1), *weights[1:]]
            )

        def exact(train: Any, test: Any, C: float, weights: Any = weights) -> float:
            _train(model, weights, *train, C)
            return 100 * float((model(test[0]).argmax() == test[1]).all(1).double().mean())

        held = torch.arange(len(x)) % 5 == 0
        C = max((0.03, 0.1, 0.3), key=lambda C: exact((x[~held], y[~held]), (x[held], y[held]), C))
        say(f"{name}: exact match {exact((x, y), (x_test, y_test), C):.1f} at C = {C}")


def grid() -> None:
    """Denoising 5 × 8 pictures of rectangles: a grid beside independent pixels."""
    generator, rows, columns = torch.Generator().manual_seed(0), torch.arange(5)[:, None], torch.arange(8)
    top, left = (torch.randint(size, (400, 1, 1), generator=generator) for size in (3, 5))
    y = ((top <= rows) & (rows < top + 3) & (left <= columns) & (columns < left + 4)).flatten(1).long()
    x = torch.stack([y + 0.7 * torch.randn(y.shape, generator=generator), torch.ones(y.shape)], 2)
    neighbours = [(v, v + 8) for v in range(32)] + [(v, v + 1) for v in range(40) if v % 8 < 7]
    for name, edges in (("independent", []), ("grid", neighbours)):
        nodes, pair = torch.zeros(2, 2, requires_grad=True), torch.zeros(2, 2, requires_grad=True)

        def model(inputs: torch.Tensor, nodes: Any = nodes, pair: Any = pair, edges: Any = edges) -> Any:
            return structeg.MarkovField(
                [(v,) for v in range(40)] + edges, [*(inputs @ nodes).unbind(1), *[pair] * len(edges)]
            )

        report = _train(model, [nodes, pair], x[:100], y[:100], 0.01)
        say(
            f"{name}: pixel accuracy {100 * (model(x[100:]).argmax() == y[100:]).double().mean():.1f} after "
            f"{report.passes} passes"
        )


def liblinear() -> None:
    """LinearClassifier at C = 1 and a gap of 1e-3, beside liblinear at the loosest tolerance that comes as close."""
    from sklearn.datasets import load_svmlight_file
    from sklearn.linear_model import LogisticRegression
    from sklearn.svm import LinearSVC

    warnings.simplefilter("ignore")
    for name, objective in (("heart_scale", "hinge"), ("heart_scale", "log"), ("dna.scale", "hinge")):
        X, y = load_svmlight_file(data(f"libsvm/{name}"))
        X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
        ours, gold = LinearClassifier(objective=objective), torch.from_numpy(np.unique(y, return_inverse=True)[1])
        optimum = LinearClassifier(objective=objective, tol=1e-5, max_iter=10**4).fit(X, y).report_.primal
        for tol in (1, 0.3, 0.1, 0.03, 1e-2, 3e-3, 1e-3, 1e-4, 1e-5):
            settings = {"tol": tol, "fit_intercept": False, "max_iter": 10**6, "random_state": 0}
            peer = (
                LogisticRegression(solver="liblinear", **settings)
                if objective == "log"
                else LinearSVC(loss="hinge", multi_class="ovr" if gold.max() == 1 else "crammer_singer", **settings)
            )
            weights = peer.fit(X, y).coef_
            scores = torch.from_numpy(X @ np.vstack([0 * weights, weights] if len(weights) == 1 else weights).T)
            if (weights**2).sum() / 2 + structeg.Multiclass(scores).loss(gold, objective).sum() <= optimum * (1 + 1e-3):
                break
        a, b = (timed(lambda model=model, X=X, y=y: model.fit(X, y)) for model in (ours, peer))
        RESULTS[f"{name}, {objective}"] = a, b
        say(
            f"{name}, {objective}: {a * 1e3:.1f} ms ({ours.n_iter_} passes) against {b * 1e3:.1f} ms; "
            f"{a / b:.1f} times as long"
        )


BENCHMARKS = [frank_wolfe, scene, grid, liblinear]
