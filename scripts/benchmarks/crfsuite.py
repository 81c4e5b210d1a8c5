"""python-crfsuite as a peer. Run as a module, it trains with its defaults on our default features."""

import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

import pycrfsuite

from scripts.benchmarks.attributes import attribute_lists
from structeg.text.tags import Tagging

ALL_PAIRS = {"feature.possible_states": True, "feature.possible_transitions": True}


class Reached(Exception):
    pass


class Trainer(pycrfsuite.Trainer):
    """`trace` has the seconds and the loss after each iteration. Its clock starts with L-BFGS, after indexing.

    Training ends in a `Reached` once the loss is at `goal`.
    """

    goal = 0.0

    def __init__(self, X: Iterable[Any], y: Iterable[Sequence[str]], settings: dict[str, Any]) -> None:
        super().__init__(verbose=False)
        self.trace: list[tuple[float, float]] = []
        self.set_params(settings)
        for tokens, tags in zip(X, y):
            self.append(tokens, tags)

    def message(self, message: str) -> None:
        if message.startswith("L-BFGS optimization"):
            self.began = time.perf_counter()
        elif message.startswith("Loss:"):
            self.trace.append((time.perf_counter() - self.began, float(message.split()[1])))
            if self.trace[-1][1] <= self.goal:
                raise Reached


if __name__ == "__main__":
    # It reads the file itself, so that its time includes no import of torch.
    with open(sys.argv[1]) as file:
        blocks = [[line.split() for line in block.splitlines()] for block in file.read().split("\n\n")]
    blocks = [rows for rows in blocks if rows and rows[0][0] != "-DOCSTART-"]
    extract, iob2 = attribute_lists("default"), Tagging("IOB2")
    X, y = (
        (extract([row[0] for row in rows]) for rows in blocks),
        (iob2.convert([row[-1] for row in rows]) for rows in blocks),
    )
    Trainer(X, y, {}).train(sys.argv[2])
