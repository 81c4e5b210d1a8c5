"""Data, runs and clocks for the benchmarks."""

import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scripts.benchmarks.attributes import attribute_lists
from structeg.io.sentences import Sentence
from structeg.linear.features import Features
from structeg.linear.templates import built_in
from structeg.models.options import ModelOptions
from structeg.models.reading import DataReader
from structeg.models.registry import KINDS
from structeg.models.tagger.build import tagging_set
from structeg.models.tagger.chain import ChainScores
from structeg.models.tagger.model import Tagger
from structeg.models.training_set import MatrixSet, label_set
from structeg.report import Report
from structeg.text.tags import Tagging, guess_tagging
from structeg.training import dual
from structeg.training.dual import DualRun
from structeg.training.options import RunOptions

ONE_CORE = os.environ | dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
ALL_CORES = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
say = functools.partial(print, flush=True)
RESULTS: dict[str, tuple[float, ...]] = {}  # Our figure and then the peer's, for `headline.py` to write.


def data(name: str) -> str:
    if "STRUCTEG_DATA" not in os.environ:
        sys.exit("set STRUCTEG_DATA to the folder of corpora; scripts/benchmarks/README.md lists its files")
    return str(Path(os.environ["STRUCTEG_DATA"], name))


def tagged(path: str, **layout: object) -> list[Sentence]:
    return DataReader(layout).training(KINDS["tagger"], path).sentences


@functools.cache
def conll(split: str) -> list[Sentence]:
    """CoNLL-2003 as IOB2."""
    sentences = tagged(data(f"conll2003/{split}.txt"))
    iob2 = Tagging("IOB2")
    for sentence in sentences:
        sentence.labels = iob2.convert(sentence.labels)
    return sentences


def dicts(split: str) -> list[list[dict[str, str]]]:
    """CoNLL-2003's tokens as dicts of the 21 basic features."""
    extract = attribute_lists("basic")
    return [[dict(name.split("=", 1) for name in token) for token in extract(s.inputs[0])] for s in conll(split)]


def plain_set(
    inputs: Sequence[Any], tags: Sequence[Sequence[str]], features: Any = None, min_count: int = 1
) -> MatrixSet:
    """CRFsuite's problem: no start or end scores and no constraints. Without `features` the inputs are vectors."""
    scores = ChainScores(ends=False, constrained=False, inputs=0 if features else inputs[0].shape[1])
    tagger = Tagger(label_set(tags, "the data"), guess_tagging(tags), features, scores)
    return tagging_set(tagger, inputs, tags, min_count=min_count)


def conll_set(sentences: Sequence[Sentence]) -> MatrixSet:
    features = Features({"tokens": built_in("basic"), "steps": []})
    return plain_set([s.inputs for s in sentences], [s.labels for s in sentences], features)


def ocr(training: bool) -> tuple[list[Any], list[list[str]]]:
    """The words of fold 1, or of the other nine."""
    file = np.load(data("ocr_letters/letters.npz"))
    ends, chosen = np.cumsum(file["lengths"])[:-1], np.flatnonzero((file["folds"] == 1) == training)
    images, letters = np.split(file["X"].astype(np.float32), ends), np.split(file["y"].astype(str), ends)
    return [images[n] for n in chosen], [letters[n].tolist() for n in chosen]


def passes(run: DualRun, most: int = 1000) -> Iterator[Report]:
    while run.epoch < most and not run.done:
        run.train(run.epoch + 1)
        yield run.solver.report


def dual_run(training_set: MatrixSet, **options: Any) -> DualRun:
    return dual.dual_run(training_set, ModelOptions(**options), RunOptions())


def eg(training_set: MatrixSet, C: float, objective: str, tol: float, **options: Any) -> list[Report]:
    return list(passes(dual_run(training_set, C=C, objective=objective, tol=tol, **options)))


def first(reports: Sequence[Report], reached: Callable[[Report], bool]) -> Report | None:
    return next(filter(reached, reports), None)


def f1(training_set: MatrixSet, sentences: Sequence[Sentence]) -> float:
    training_set.update_model()
    model = training_set.model
    return 100 * model.score(sentences, model.predict([sentence.inputs for sentence in sentences]))["f1"]


class Process(NamedTuple):
    seconds: float
    gigabytes: float  # the peak of resident memory
    output: str


# A small process starts the command, since a child's peak of memory begins at its parent's.
_MEASURE = """
import resource, subprocess, sys, time
began = time.perf_counter()
status = subprocess.call(sys.argv[1:])
print(f"\\n{time.perf_counter() - began} {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024e-9}", end="")
sys.exit(status)
"""


def python(*arguments: Any, text: str = "", environment: Any = ONE_CORE) -> Process:
    command = [sys.executable, "-c", _MEASURE, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise RuntimeError(done.stderr)
    output, _, measures = done.stdout.rpartition("\n")
    return Process(*map(float, measures.split()), output)


def fit(run: Any, train: str, *options: Any, environment: Any = ONE_CORE) -> tuple[Process, dict[str, Any]]:
    """`structeg fit` in a process of its own, and its report."""
    command = "-m", "structeg", "fit", "--data.train", train, "--trainer.default_root_dir", run
    process = python(*command, *options, environment=environment)
    report = Path(run, "report.json")
    return process, json.loads(report.read_text()) if report.exists() else {}


def evaluate(run: Any, file: str, *options: Any) -> dict[str, Any]:
    return json.loads(python("-m", "structeg", "evaluate", Path(run, "model"), file, "--json", *options).output)


def timed(function: Callable[[], Any], budget: float = 1.0, wait: Callable[[], None] = lambda: None) -> float:
    """The median seconds of a call, after one to warm up."""
    function()
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        wait()
        began = time.perf_counter()
        function()
        wait()
        times.append(time.perf_counter() - began)
    return float(np.median(times))
