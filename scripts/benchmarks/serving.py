"""One sentence at a time."""

import itertools
import tempfile

import numpy as np

from scripts.benchmarks.attributes import attribute_lists
from scripts.benchmarks.common import Process, conll, data, fit, python, say, timed


def single() -> None:
    """predict_single beside sklearn-crfsuite's, on dicts of 21 features."""
    from sklearn_crfsuite import CRF

    from structeg.estimators import ChainTagger

    extract = attribute_lists("basic")
    train, test = (
        [[dict(name.split("=", 1) for name in token) for token in extract(s.inputs[0])] for s in conll(split)]
        for split in ("train", "test")
    )
    tags, settings = [sentence.labels for sentence in conll("train")], {"c1": 0.1, "c2": 0.1, "max_iterations": 50}
    models = ChainTagger(**settings).fit(train, tags), CRF(**settings).fit(train, tags)
    rounds = [[timed(lambda m=m: list(map(m.predict_single, test)), 0) for m in models] for _ in range(5)]
    ours, theirs = np.median(rounds, 0) / len(test)
    say(f"{ours * 1e6:.0f} µs a sentence against {theirs * 1e6:.0f}; ratio {theirs / ours:.2f}")


def start() -> None:
    """From the start of the process to its end: label on one sentence with the CoNLL-2003 model, and --help."""
    with tempfile.TemporaryDirectory() as folder:
        fit(folder, data("conll2003/train.txt"))
        for arguments in (["label", f"{folder}/model", "--format", "text"], ["--help"]):
            times = [python("-m", "structeg", *arguments, text="Ada lives in Leeds\n").seconds for _ in range(6)]
            say(f"{arguments[0]}: {np.median(times[1:]):.2f} s")


def growth() -> None:
    """label's details at one size and at ten times that: seconds and memory beyond those for a single word."""
    words = [word for sentence in conll("test") for word in sentence.inputs[0]]
    cases = [
        ("--json by length", [(1200, "--json"), (12_000, "--json"), (120_000, "--json")]),
        ("--nbest 1000 by length", [(30, "--json --nbest 1000"), (300, "--json --nbest 1000")]),
        ("300 words by --nbest", [(300, "--json --nbest 100"), (300, "--json --nbest 1000")]),
    ]
    with tempfile.TemporaryDirectory() as folder:
        fit(folder, data("conll2003/train.txt"), "--trainer.max_epochs", 3)

        def label(length: int, options: str) -> Process:
            text = " ".join(itertools.islice(itertools.cycle(words), length))
            command = "-m", "structeg", "label", f"{folder}/model", "--format", "text", *options.split()
            return min(python(*command, text=text) for _ in range(3))

        least = label(1, "--json --nbest 2")
        for name, sizes in cases:
            say(name)
            for length, options in sizes:
                process = label(length, options)
                megabytes = 1e3 * (process.gigabytes - least.gigabytes)
                say(f"  {length:,} words, {options}: {process.seconds - least.seconds:.2f} s, {megabytes:.0f} MB")


BENCHMARKS = [single, start, growth]
