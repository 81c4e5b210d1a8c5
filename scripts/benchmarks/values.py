"""Optima that are known from elsewhere."""

from scripts.benchmarks.common import conll, conll_set, data, eg, f1, plain_set, say, tagged
from structeg.io.lines import Lines
from structeg.linear.features import Features
from structeg.linear.templates import read_crfpp


def conll2003() -> None:
    """The three optima on the 21 basic attributes."""
    training_set = conll_set(conll("train"))
    for objective, C, tol, known in [
        ("log", 1, 1e-7, "3896.903"),
        ("log", 10, 1e-6, "about 8288.5"),
        ("hinge", 0.1, 3e-4, "439.43 to 439.89"),
    ]:
        report = eg(training_set, C, objective, tol)[-1]
        scores = f"dev F1 {f1(training_set, conll('dev')):.2f}, test F1 {f1(training_set, conll('test')):.2f}"
        say(f"{objective} at C = {C}: {report.dual:.4f} to {report.primal:.4f} (known: {known}); {scores}")


def conll2000() -> None:
    """CRF++'s chunking template, with the attributes that are seen three times."""
    train, test = (tagged(data(f"conll2000/{s}.txt"), feature_columns=[2]) for s in ("train", "test"))
    features = Features({"tokens": read_crfpp(Lines("configs/chunking.template")).tokens, "steps": []}, True)
    training_set = plain_set([s.inputs for s in train], [s.labels for s in train], features, min_count=3)
    report, (rows, labels) = eg(training_set, 1, "log", 1e-7)[-1], training_set.model.shape
    say(
        f"{(rows - 2) * labels:,} weights: {report.dual:.3f} to {report.primal:.3f} (known: 9033.03); "
        f"test F1 {f1(training_set, test):.2f}"
    )


BENCHMARKS = [conll2003, conll2000]
