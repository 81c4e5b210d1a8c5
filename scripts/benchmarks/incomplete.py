"""Training on incomplete labels, and choosing what to label. SPLIT=dev scores on the dev data."""

import logging
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import structeg
from scripts.benchmarks.common import conll, say
from structeg.text.tags import IOB2

Row = dict[str, Any]


def _rows(split: str) -> list[Row]:
    return [{"tokens": s.inputs[0], "tags": s.labels, "_opens": s.opens_document} for s in conll(split)]


def _as_file(rows: list[Row], path: Path) -> Path:
    """With the documents, which the default features read."""
    with path.open("w") as file:
        for row in rows:
            file.write("-DOCSTART- O\n\n" * row["_opens"])
            file.write(f"# types = {' '.join(row['types'])}\n" if "types" in row else "")
            file.writelines(f"{word} {tag}\n" for word, tag in zip(row["tokens"], row["tags"]))
            file.write("\n")
    return path


def _scores(name: str, rows: list[Row], **options: Any) -> dict[str, Any]:
    logging.disable(logging.WARNING)
    structeg.fit(rows[:300], enable_progress_bar=False, **options)  # It loads the kernels.
    with tempfile.TemporaryDirectory() as folder:
        train = _as_file(rows, Path(folder, "train.txt"))
        began = time.perf_counter()
        model = structeg.fit(train, enable_progress_bar=False, **options)
        seconds = time.perf_counter() - began
        scores = model.evaluate(_as_file(_rows(os.environ.get("SPLIT", "test")), Path(folder, "scored.txt")))
    types = ", ".join(f"{kind} {100 * row['f1']:.1f}" for kind, row in scores["types"].items())
    passes = f"{model.report.passes} passes in {model.report.rounds} rounds"
    say(f"{name}: F1 {100 * scores['f1']:.1f} ({types}); {seconds:.1f} s, {passes}")
    return scores


def _keeping(row: Row, is_kept: Any) -> Row:
    return row | {"tags": IOB2.of_spans(list(filter(is_kept, IOB2.spans(row["tags"]))), len(row["tags"]))}


def whole() -> None:
    """CoNLL-2003 with all its labels, for comparison."""
    _scores("all labels", _rows("train"))


def hidden() -> None:
    """Half of all tags hidden at random."""
    draw = random.Random(0).random
    rows = [row | {"tags": [tag if draw() < 0.5 else "?" for tag in row["tags"]]} for row in _rows("train")]
    for objective in ("hinge", "log"):
        _scores(objective, rows, objective=objective)


def unmarked() -> None:
    """Half of the entities turned to O."""
    draw = random.Random(0).random
    rows = [_keeping(row, lambda _: draw() < 0.5) for row in _rows("train")]
    _scores("plain", rows)
    for missed in (0.4, 0.5, 0.6):
        _scores(f"missed {missed}", rows, missed=missed)


def late_type() -> None:
    """ORG marked in every sixth sentence only."""
    rows = _rows("train")
    without = [_keeping(row, lambda span: span[2] != "ORG") for row in rows]
    _scores("that sixth alone", [row | {"_opens": False} for row in rows[::6]])
    _scores("plain", [own if n % 6 else row for n, (row, own) in enumerate(zip(rows, without))])
    typed = [own | {"types": ["LOC", "MISC", "PER"]} for own in without]
    _scores("with types", [own if n % 6 else row for n, (row, own) in enumerate(zip(rows, typed))])


def word_list() -> None:
    """Labels from the longest matches of a list of the 500 commonest training entities."""
    rows = _rows("train")
    counts = Counter((tuple(row["tokens"][a:b]), kind) for row in rows for a, b, kind in IOB2.spans(row["tags"]))
    names = dict(entity for entity, _ in reversed(counts.most_common(500)))

    def matches(tokens: list[str]) -> list[Any]:
        spans: list[Any] = []
        for begin in range(len(tokens)):
            ends = [
                end for end in range(begin + 1, min(begin + 7, len(tokens) + 1)) if tuple(tokens[begin:end]) in names
            ]
            if ends and (not spans or spans[-1][1] <= begin):
                spans.append((begin, ends[-1], names[tuple(tokens[begin : ends[-1]])]))
        return spans

    scored = [
        (set(IOB2.spans(row["tags"])), set(matches(row["tokens"]))) for row in _rows(os.environ.get("SPLIT", "test"))
    ]
    say(f"the list alone: F1 {200 * sum(len(a & b) for a, b in scored) / sum(len(a) + len(b) for a, b in scored):.1f}")
    listed = [row | {"tags": IOB2.of_spans(matches(row["tokens"]), len(row["tokens"]))} for row in rows]
    _scores("plain", listed)
    _scores("missed auto", listed, missed="auto", val=_rows("dev"))


def choosing() -> None:
    """The labelled tokens that reach F1 80, from 100 sentences on and 2,000 tokens at a time; three seeds."""
    logging.disable(logging.WARNING)
    rows, held_out = _rows("train"), _rows(os.environ.get("SPLIT", "test"))
    for is_chosen in (True, False):
        needed = []
        for seed in range(3):
            pool = random.Random(seed).sample(rows, len(rows))
            labelled, pool = pool[:100], pool[100:]
            while (model := structeg.fit(labelled, enable_progress_bar=False)).evaluate(held_out)["f1"] < 0.8:
                if is_chosen:
                    pool = [pool[n] for n in np.argsort(model.uncertainty([row["tokens"] for row in pool]))[::-1]]
                count = np.searchsorted(np.cumsum([len(row["tokens"]) for row in pool]), 2000) + 1
                labelled, pool = labelled + pool[:count], pool[count:]
            needed.append(sum(len(row["tokens"]) for row in labelled))
        say(f"{'least sure' if is_chosen else 'at random'}: {np.mean(needed):,.0f} tokens, from {needed}")


BENCHMARKS = [whole, hidden, unmarked, late_type, word_list, choosing]
