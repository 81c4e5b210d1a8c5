"""Passes to a certified gap where EG's steps are large: long examples, and joint batches."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from scripts.benchmarks import problems
from scripts.benchmarks.common import conll, conll_set, first, passes, plain_set, say
from structeg.linear.features import Features
from structeg.linear.templates import built_in
from structeg.models.options import ModelOptions
from structeg.models.training_set import MatrixSet
from structeg.report import Report
from structeg.training.dual import dual_run
from structeg.training.options import RunOptions

MOST_PASSES = 300


def signal_set(length: int, scaled: bool, seed: int = 0) -> MatrixSet:
    X, y, _ = problems.signal(scaled, seed)
    return plain_set(list(X.reshape(-1, length, X.shape[1])), y.astype(str).reshape(-1, length).tolist())


def document_set(length: int, tokens: int = 40_000) -> MatrixSet:
    """The start of CoNLL-2003, cut into documents of this length, with the default features."""
    words = list(chain.from_iterable(sentence.inputs[0] for sentence in conll("train")))
    tags = list(chain.from_iterable(sentence.labels for sentence in conll("train")))
    pieces = [slice(begin, begin + length) for begin in np.arange(0, tokens, length)]
    features = Features({"tokens": built_in("default"), "steps": []})
    return plain_set([[words[piece]] for piece in pieces], [tags[piece] for piece in pieces], features)


def reports_of(training_set: MatrixSet, batch_size: int | None = None, **options: Any) -> list[Report]:
    run = dual_run(training_set, ModelOptions(**options), RunOptions(batch_size=batch_size))
    return list(passes(run, MOST_PASSES))


def _cell(reports: Sequence[Report], *gaps: float) -> str:
    reached = [first(reports, lambda report, gap=gap: report.gap <= gap) for gap in gaps]
    counts = [f"{report.passes} to {gap:g}" if report else f"never to {gap:g}" for report, gap in zip(reached, gaps)]
    return f"{', '.join(counts)} ({reports[-1].method}, {reports[-1].seconds:.1f} s)"


def signals() -> None:
    """20,000 steps of a signal with 30 features and 5 labels, C = 1, by the length of its sequences."""
    for scaled in (True, False):
        for length in (20, 200, 1000, 5000, 20_000):
            log = reports_of(signal_set(length, scaled), C=1.0, objective="log", tol=1e-4)
            hinge = reports_of(signal_set(length, scaled), C=1.0)
            name = "one scale" if scaled else "unscaled"
            say(f"{name}, {length:>5}: log {_cell(log, 1e-4)}; hinge {_cell(hinge, 1e-2)}")


def documents() -> None:
    """40,000 tokens of CoNLL-2003 with the default features, C = 0.1, by the length of the documents."""
    for length in (20, 200, 2000, 10_000, 20_000):
        log = reports_of(document_set(length), C=0.1, objective="log")
        hinge = reports_of(document_set(length), C=0.1)
        say(f"{length:>5}: log {_cell(log, 1e-3)}; hinge {_cell(hinge, 1e-2)}")


def batches() -> None:
    """CoNLL-2003 on the general route, by batch size: log at C = 1, and hinge at C = 0.1."""
    for size in (32, 128, 512):
        log = reports_of(conll_set(conll("train")), size, route="general", C=1.0, objective="log")
        hinge = reports_of(conll_set(conll("train")), size, route="general", C=0.1)
        say(f"{size:>3}: log {_cell(log, 1e-2, 1e-3)}; hinge {_cell(hinge, 1e-2)}")


BENCHMARKS = [signals, documents, batches]
