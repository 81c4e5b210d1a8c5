"""Nested entities, beside the flat tagger."""

import json
import logging
import multiprocessing
import resource
import time
from pathlib import Path
from typing import Any

import structeg
from scripts.benchmarks.common import data, say
from scripts.benchmarks.neural import MINILM


def _measured(train: str, test: str, options: dict[str, Any]) -> str:
    logging.disable(logging.WARNING)
    began = time.perf_counter()
    model = structeg.fit(data(train), enable_progress_bar=False, **options)
    seconds = time.perf_counter() - began
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    scores = model.evaluate(data(test))
    inner = f", {100 * scores['inner_recall']:.1f}% of {scores['inner_gold']} inner" if "inner_gold" in scores else ""
    texts = (
        [json.loads(line)["text"] for line in Path(data(test)).read_text().splitlines()]
        if test.endswith("jsonl")
        else []
    )
    if confidences := [entity.confidence for entities in model.entities(texts) for entity in entities]:
        inner += f", mean confidence {sum(confidences) / len(confidences):.2f} at precision {scores['precision']:.2f}"
    return f"F1 {100 * scores['f1']:.2f} on {scores['gold']:,} entities{inner}; {seconds:.0f} s, {megabytes:.0f} MB"


def _compare(train: str, test: str, **options: Any) -> None:
    for task in ("tagger", "nested"):
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # for each one's own peak of memory
            say(f"{task}: {pool.apply(_measured, (train, test, options | {'task': task}))}")


def litbank() -> None:
    """LitBank's test books, with the default features."""
    _compare("litbank/train.jsonl", "litbank/test.jsonl")


def encoder() -> None:
    """The same with a frozen MiniLM beside the features."""
    _compare("litbank/train.jsonl", "litbank/test.jsonl", encoder=MINILM)


def flat() -> None:
    """CoNLL-2003, in which nothing nests."""
    _compare("conll2003/train.txt", "conll2003/test.txt")


def misses() -> None:
    """The flat tagger's dev F1 at each missed_cost."""
    corpora = {name: (f"{name}:train", f"{name}:dev") for name in ("wnut17", "uner_da_ddt")}
    corpora["conll2003"] = data("conll2003/train.txt"), data("conll2003/dev.txt")
    for name, (train, dev) in corpora.items():
        for cost in (1, 2, 3):
            model = structeg.fit(train, missed_cost=cost, enable_progress_bar=False)
            say(f"{name}, missed_cost {cost}: F1 {100 * model.evaluate(dev)['f1']:.1f}")


BENCHMARKS = [litbank, encoder, flat, misses]
