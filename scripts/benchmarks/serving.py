"""One sentence at a time."""

import contextlib
import functools
import os
import pickle
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from scripts.benchmarks.common import conll, data, dicts, fit, python, say, timed


def single() -> None:
    """predict_single and predict beside sklearn-crfsuite's, on dicts of 21 features."""
    from sklearn_crfsuite import CRF

    from structeg.estimators import ChainTagger

    train = dicts("train")
    tags, settings = [sentence.labels for sentence in conll("train")], {"c1": 0.1, "c2": 0.1, "max_iterations": 50}
    models = ChainTagger(**settings).fit(train, tags), CRF(**settings).fit(train, tags)
    for name in ("predict_single", "predict"):
        times = []
        for model in models:
            fresh = pickle.loads(pickle.dumps(model))  # It has seen nothing, and nor have the strings been hashed.
            test = dicts("test")
            call = fresh.predict if name == "predict" else lambda X: list(map(fresh.predict_single, X))  # noqa: B023
            call(train[:2])
            began = time.perf_counter()
            call(test)
            times.append([(time.perf_counter() - began) / len(test), timed(functools.partial(call, test)) / len(test)])
        for when, ours, theirs in zip(("at first", "again"), *times):
            say(f"{name}, {when}: {ours * 1e6:.0f} µs a sentence against {theirs * 1e6:.0f}; ratio {theirs / ours:.2f}")


def start() -> None:
    """From the start of the process to its end: label on one sentence with the CoNLL-2003 model, and --help."""
    with tempfile.TemporaryDirectory() as folder:
        fit(folder, data("conll2003/train.txt"))
        for arguments in (["label", f"{folder}/model", "--format", "text"], ["--help"]):
            times = [python("-m", "structeg", *arguments, text="Ada lives in Leeds\n").seconds for _ in range(6)]
            say(f"{arguments[0]}: {np.median(times[1:]):.2f} s")


def growth() -> None:
    """label's details at one size and at ten times that, without the start of the process."""
    import structeg
    from structeg.models.labelling import Details, label
    from structeg.models.reading import DataReader

    model = structeg.fit(data("conll2003/train.txt"), objective="log", max_epochs=3, enable_progress_bar=False)._model
    words = [word for sentence in conll("test") for word in sentence.inputs[0]]
    with tempfile.NamedTemporaryFile("w") as file, open(os.devnull, "w") as nowhere:

        def work(nbest: int | None) -> None:
            with contextlib.redirect_stdout(nowhere):
                label(model, DataReader({"format": "text"}), file.name, Details(nbest=nbest, json=True))

        for length, nbest in [(2000, None), (20_000, None), (30, 1000), (300, 1000), (300, 100)]:
            Path(file.name).write_text(" ".join(words[:length]))
            seconds = timed(functools.partial(work, nbest))
            tracemalloc.start()
            work(nbest)
            megabytes = tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
            say(f"{length:,} words, --json{f' --nbest {nbest}' * bool(nbest)}: {seconds:.3f} s, {megabytes:.1f} MB")


def nbest() -> None:
    """The parsers' nbest on one sentence, for a tenth of the parses too."""
    import structeg

    words = [word for sentence in conll("test") for word in sentence.inputs[0]]
    trees = Path(data("craft/dev.ptb")).read_text().splitlines()[:1000]
    dependencies = data("ud_en_ewt/dev.conllu")
    runs = {
        "projective": (dependencies, {"task": "dependency"}),
        "non-projective": (dependencies, {"task": "dependency", "projective": False}),
        "spans": (trees, {"task": "parser"}),
        "grammar": (trees, {"task": "wcfg"}),
    }
    for name, (train, options) in runs.items():
        model = structeg.fit(train, max_epochs=3, enable_progress_bar=False, **options)
        for length, count in [(50, 10), (50, 100), (20, 100), (20, 1000)]:
            seconds = timed(functools.partial(model.nbest, [words[:length]], count), budget=0)
            say(f"{name}, {length} words, {count:,} parses: {seconds:.2f} s")


BENCHMARKS = [single, start, growth, nbest]
