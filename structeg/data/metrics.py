"""Precision, recall and F1 of labelled spans, as conlleval counts them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from structeg.tags import OUTSIDE, Tagging


def rates(correct: int, found: int, gold: int) -> dict[str, Any]:
    return {
        "precision": correct / found if found else 0.0,
        "recall": correct / gold if gold else 0.0,
        "f1": 2 * correct / (found + gold) if correct else 0.0,
        "correct": correct,
        "found": found,
        "gold": gold,
    }


def summary(correct: Counter[str], found: Counter[str], gold: Counter[str]) -> dict[str, Any]:
    """The rates over all types, and under `types` those of each."""
    types = {kind: rates(correct[kind], found[kind], gold[kind]) for kind in sorted(found | gold)}
    return rates(correct.total(), found.total(), gold.total()) | {"types": types}


def score_tags(
    gold: Sequence[Sequence[str | None]], predicted: Sequence[Sequence[str]], tagging: Tagging, strict: bool = False
) -> dict[str, Any]:
    """Plain labels count as spans of one token. Tokens of unknown label, and chunks on or beside them, do not count.

    In `strict` mode a span counts only if it is tagged as the scheme would tag it.
    """
    read = tagging.strict_spans if strict else tagging.spans
    reach = int(tagging.scheme is not None)  # A chunk may go on into an unknown neighbour.
    correct: list[str] = []
    found: list[str] = []
    wanted: list[str] = []
    agreed = tokens = 0
    for truth, guess in zip(gold, predicted, strict=True):
        true_spans = guessed = read([tag or OUTSIDE for tag in truth] if None in truth else truth)  # type: ignore[arg-type]
        tokens += len(truth) - truth.count(None)
        if truth == guess:
            agreed += len(truth)
        else:
            agreed += sum(a == b for a, b in zip(truth, guess, strict=True))
            guessed = read(guess)
        if None in truth:
            true_spans, guessed = (
                [span for span in spans if None not in truth[max(span[0] - reach, 0) : span[1] + reach]]
                for spans in (true_spans, guessed)
            )
        correct += [span[2] for span in set(true_spans).intersection(guessed)]
        found += [span[2] for span in guessed]
        wanted += [span[2] for span in true_spans]
    scores = summary(Counter(correct), Counter(found), Counter(wanted))
    return {"accuracy": agreed / tokens if tokens else 0.0, "tokens": tokens} | scores
