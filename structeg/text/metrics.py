"""Precision, recall and F1 of labelled spans, as conlleval counts them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from structeg.text import nesting
from structeg.text.tags import OUTSIDE, Span, Tagging

Scores = dict[str, Any]  # rates from 0 to 1, counts, and under `types` the same for each type


def rates(correct: int, found: int, gold: int) -> Scores:
    return {
        "precision": correct / found if found else 0.0,
        "recall": correct / gold if gold else 0.0,
        "f1": 2 * correct / (found + gold) if correct else 0.0,
        "correct": correct,
        "found": found,
        "gold": gold,
    }


def summary(correct: Counter[str], found: Counter[str], gold: Counter[str]) -> Scores:
    """The rates over all types, and under `types` those of each."""
    types = {kind: rates(correct[kind], found[kind], gold[kind]) for kind in sorted(found | gold)}
    return rates(correct.total(), found.total(), gold.total()) | {"types": types}


def counted_spans(
    truth: Sequence[str | None], guess: Sequence[str], tagging: Tagging, strict: bool
) -> tuple[list[Span], list[Span]]:
    """One sentence's gold and predicted spans, less those that lie on or beside a token of unknown label."""
    read = tagging.strict_spans if strict else tagging.spans
    if truth == guess:
        spans = read(guess)
        return spans, spans
    gold = read([tag or OUTSIDE for tag in truth])
    predicted = read(guess)
    return known_spans(gold, truth, tagging), known_spans(predicted, truth, tagging)


def known_spans(spans: list[Span], truth: Sequence[str | None], tagging: Tagging) -> list[Span]:
    if None not in truth:
        return spans
    reach = int(tagging.scheme is not None)  # A chunk may go on into an unknown neighbour.
    return [(begin, end, kind) for begin, end, kind in spans if None not in truth[max(begin - reach, 0) : end + reach]]


def score_spans(pairs: Iterable[tuple[Sequence[Span], Sequence[Span]]], may_nest: bool = True) -> Scores:
    """From each sentence's gold and predicted spans. If gold spans lie in others, it has `inner_recall` too."""
    correct: list[str] = []
    found: list[str] = []
    wanted: list[str] = []
    inner_found: list[bool] = []
    for gold, predicted in pairs:
        right = set(gold).intersection(predicted)
        correct += [kind for _, _, kind in right]
        found += [kind for _, _, kind in predicted]
        wanted += [kind for _, _, kind in gold]
        if may_nest:
            inner_found += [span in right for span in nesting.inner(gold)]
    scores = summary(Counter(correct), Counter(found), Counter(wanted))
    if inner_found:
        scores |= {"inner_recall": sum(inner_found) / len(inner_found), "inner_gold": len(inner_found)}
    return scores


def score_tags(
    gold: Sequence[Sequence[str | None]],
    predicted: Sequence[Sequence[str]],
    tagging: Tagging,
    strict: bool = False,
    untagged: Sequence[Sequence[Span]] = (),
) -> Scores:
    """Tokens of unknown label do not count. `untagged` are each sentence's further gold spans.

    Plain labels have `macro_f1`, and no `f1` over all types, which would be the accuracy.

    In `strict` mode a span counts only if it is tagged as the scheme would tag it.
    """
    pairs = []
    agreed = tokens = 0
    for truth, guess, further in zip(gold, predicted, untagged or [()] * len(gold), strict=True):
        tokens += len(truth) - truth.count(None)
        agreed += len(truth) if truth == guess else sum(a == b for a, b in zip(truth, guess, strict=True))
        true_spans, guessed = counted_spans(truth, guess, tagging, strict)
        pairs.append(([*true_spans, *further], guessed))
    scores = score_spans(pairs, may_nest=any(untagged))
    if tagging.scheme is None:
        by_type = [row["f1"] for row in scores["types"].values()]
        scores = {"macro_f1": sum(by_type) / max(len(by_type), 1), "types": scores["types"]}
    return {"accuracy": agreed / tokens if tokens else 0.0, "tokens": tokens} | scores
