"""Numeric signals, beside hmmlearn and logistic regression."""

import multiprocessing
import resource
import time
from typing import Any

import numpy as np

import structeg
from scripts.benchmarks.common import RESULTS, data, ocr, say, timed


def simulated(steps: int, seed: int) -> tuple[Any, Any]:
    """Five states that last 50 steps on average, in 30 features of any scale whose noise is partly shared."""
    fixed, random = np.random.default_rng(0), np.random.default_rng(seed)
    states = np.cumsum((random.random(steps) < 0.02) * random.integers(1, 5, steps)) % 5
    signal = random.standard_normal((steps, 30))
    signal += 2 * random.standard_normal((steps, 1))
    for state, mean in enumerate(0.15 * fixed.standard_normal((5, 30))):
        signal[states == state] += mean
    signal *= 10.0 ** fixed.uniform(-3, 3, 30)
    return signal, states


def supervised_hmm(sequences: list[Any], labels: list[Any], covariance: str) -> tuple[Any, Any]:
    """hmmlearn's Gaussian HMM, with its parameters from counts; and its labels."""
    from hmmlearn.hmm import GaussianHMM

    steps = np.concatenate(sequences)
    names, states = np.unique(np.concatenate(labels), return_inverse=True)
    moves = np.full((len(names), len(names)), 0.1)
    for own in np.split(states, np.cumsum(list(map(len, labels)))[:-1]):
        np.add.at(moves, (own[:-1], own[1:]), 1)
    hmm = GaussianHMM(len(names), covariance)
    hmm.startprob_ = np.bincount(states) / len(states)
    hmm.transmat_ = moves / moves.sum(1, keepdims=True)
    hmm.means_ = np.array([steps[states == k].mean(0) for k in range(len(names))])
    full = np.array([np.cov(steps[states == k].T) + np.diag(0.1 * steps.var(0)) for k in range(len(names))])
    hmm.covars_ = full if covariance == "full" else full.diagonal(0, 1, 2)
    return hmm, names


def _train(steps: int) -> str:
    structeg.fit([simulated(2000, 1)], enable_progress_bar=False)  # It loads the kernels.
    example = simulated(steps, 1)
    began = time.perf_counter()
    report = structeg.fit([example], enable_progress_bar=False).report
    seconds = time.perf_counter() - began
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return f"{seconds:.1f} s, {gigabytes:.2f} GB; converged {report.converged} after {report.passes} passes"


def training() -> None:
    """One sequence with the defaults. The memory is the whole process's, with the data."""
    for steps in (100_000, 300_000, 1_000_000):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            say(f"{steps:,} steps: {pool.apply(_train, (steps,))}")


def decoding() -> None:
    """One sequence of 1,000,000 steps."""
    signal, states = simulated(1_000_000, 2)
    model = structeg.fit([(signal[:20_000], states[:20_000])], enable_progress_bar=False)
    hmm, _ = supervised_hmm([signal], [states], "diag")
    ours, theirs = timed(lambda: model.predict([signal]), 3), timed(lambda: hmm.predict(signal), 3)
    RESULTS["signal"] = ours, theirs
    say(f"structeg {ours:.2f} s, hmmlearn's Viterbi {theirs:.2f} s; ratio {theirs / ours:.1f}")


def accuracy() -> None:
    """The OCR letters, trained on fold 1; and 100,000 simulated steps."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    made = [tuple([part] for part in simulated(100_000, seed)) for seed in (1, 2)]
    for name, (train, test) in {"OCR": (ocr(True), ocr(False)), "simulated": made}.items():
        logistic = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
        found = {
            "structeg": np.concatenate(structeg.fit(list(zip(*train)), enable_progress_bar=False).predict(test[0])),
            "logistic regression": logistic.fit(*map(np.concatenate, train)).predict(np.concatenate(test[0])),
        }
        for covariance in ("diag", "full"):
            hmm, names = supervised_hmm(*train, covariance)
            found[f"HMM, {covariance}"] = names[hmm.predict(np.concatenate(test[0]), list(map(len, test[0])))]
        gold = np.concatenate(test[1]).astype(str)
        say(
            name + ": " + ", ".join(f"{key} {100 * np.mean(own.astype(str) == gold):.1f}" for key, own in found.items())
        )


def windows() -> None:
    """A phone's sensors, and 100,000 simulated steps, under each kind of window."""
    sources = {"hapt": (data("hapt/train.npz"), data("hapt/test.npz"))}
    for name, (train, test) in (sources | {"simulated": [[simulated(100_000, seed)] for seed in (1, 2)]}).items():
        for kind in ("around", "past", "none"):
            model = structeg.fit(train, windows=kind, enable_progress_bar=False)
            say(f"{name}, {kind}: {100 * model.evaluate(test)['accuracy']:.1f} after {model.report.passes} passes")


BENCHMARKS = [training, decoding, accuracy, windows]
