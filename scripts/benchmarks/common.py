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

from structeg.io.formats.base import Sentence
from structeg.linear.features import Features
from structeg.linear.templates import built_in
from structeg.models.reading import Reading
from structeg.models.tagger.build import chain_task, label_set
from structeg.models.tagger.model import Form, Tagger
from structeg.models.training_set import FUSED_BATCH, Task
from structeg.optim import EG, Report
from structeg.text.tags import Tagging

ONE_CORE = os.environ | dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
say = functools.partial(print, flush=True)


def data(name: str) -> str:
    if "STRUCTEG_DATA" not in os.environ:
        sys.exit("set STRUCTEG_DATA to the folder of corpora; docs/benchmarks.md lists its files")
    return str(Path(os.environ["STRUCTEG_DATA"], name))


@functools.cache
def conll(split: str) -> list[Sentence]:
    """CoNLL-2003 as IOB2."""
    sentences, iob2 = Reading().training(Tagger, data(f"conll2003/{split}.txt"))[0], Tagging("IOB2")
    for sentence in sentences:
        sentence.labels = iob2.convert(sentence.labels)
    return sentences


def plain_task(inputs: Sequence[Any], tags: Sequence[Sequence[str]], features: Any = None, min_count: int = 1) -> Task:
    """CRFsuite's problem: no start or end scores and no constraints. Without `features` the inputs are vectors."""
    form = Form(ends=False, constrained=False, inputs=0 if features else inputs[0].shape[1])
    tagger = Tagger(label_set(tags, "the data"), Tagging.detect(tags), features, form)
    return chain_task(tagger, inputs, tags, min_count=min_count)


def conll_task(sentences: Sequence[Sentence]) -> Task:
    features = Features({"tokens": built_in("basic", 0), "steps": []})
    return plain_task([s.inputs for s in sentences], [s.labels for s in sentences], features)


def ocr(training: bool) -> tuple[list[Any], list[list[str]]]:
    """The words of fold 1, or of the other nine."""
    file = np.load(data("ocr_letters/letters.npz"))
    ends, chosen = np.cumsum(file["lengths"])[:-1], np.flatnonzero((file["folds"] == 1) == training)
    images, letters = np.split(file["X"].astype(np.float32), ends), np.split(file["y"].astype(str), ends)
    return [images[n] for n in chosen], [letters[n].tolist() for n in chosen]


def passes(task: Task, solver: Any, most: int = 1000) -> Iterator[Report]:
    for _ in range(most):
        for ids in solver.batches(FUSED_BATCH):
            task.step(solver, ids.numpy())
        yield solver.end_pass(task.everything())
        if solver.converged:
            return


def eg(task: Task, C: float, objective: str, tol: float, **options: Any) -> list[Report]:
    return list(passes(task, EG([task.scorer.weight], len(task), C, objective, tol, seed=0, **options)))


def first(reports: Sequence[Report], reached: Callable[[Report], bool]) -> Report | None:
    return next(filter(reached, reports), None)


def f1(task: Task, sentences: Sequence[Sentence]) -> float:
    task.show()
    return 100 * task.model.score(sentences, task.model.predict_checked([s.inputs for s in sentences]))["f1"]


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


def fit(run: Any, train: str, *options: Any) -> tuple[Process, dict[str, Any]]:
    """`structeg fit` in a process of its own, and its report."""
    process = python("-m", "structeg", "fit", "--data.train", train, "--trainer.default_root_dir", run, *options)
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
