"""Sorts the differences between gold and predicted spans by their cause."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from structeg.text.tags import CutSpan, Span

CORRECT = "correct"
WRONG_TYPE = "wrong type"
WRONG_BOUNDARY = "wrong boundary"
MISSED = "missed"
SPURIOUS = "spurious"
OUTCOMES = (CORRECT, WRONG_TYPE, WRONG_BOUNDARY, MISSED, SPURIOUS)
_CONTEXT = 5  # tokens on each side


class Match(NamedTuple):
    """A gold span with the predicted spans that overlap it, or a predicted span that overlaps none."""

    outcome: str
    gold: Span | None
    predicted: list[Span]

    @property
    def spans(self) -> list[Span]:
        return self.predicted if self.gold is None else [self.gold, *self.predicted]


class ComparedSentence(NamedTuple):
    line: int  # or the example's number
    place: str  # the same with its file
    words: Sequence[str]
    matches: list[Match]  # in the order of the words


def compare(gold: Sequence[Span], predicted: Sequence[Span]) -> list[Match]:
    """Match predicted spans to gold ones, with one outcome each. A wrong boundary outranks a wrong type."""
    right = set(gold).intersection(predicted)  # Each of these answers its own gold span, and none that it overlaps.
    placed = {span[:2] for span in gold}
    covering = defaultdict(list)
    for span in predicted:
        if span not in right:
            for token in range(span[0], span[1]):
                covering[token].append(span)
    matches = []
    for span in gold:
        begin, end, _ = span
        near = dict.fromkeys(other for token in range(begin, end) for other in covering[token])
        same = [other for other in near if other[:2] == (begin, end)]
        overlapping = [span] if span in right else same or [other for other in near if other[:2] not in placed]
        matches.append(Match(_outcome(span, overlapping), span, overlapping))
    matched = {span for match in matches for span in match.predicted}
    matches += [Match(SPURIOUS, None, [span]) for span in predicted if span not in matched]
    return sorted(matches, key=lambda match: match.spans[0])


def confusion(sentences: Iterable[ComparedSentence]) -> dict[str, dict[str, object]]:
    """Count each type's outcomes, and under `taken for` the wrong types that it was given."""
    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    taken_for: dict[str, Counter[str]] = defaultdict(Counter)
    for sentence in sentences:
        for match in sentence.matches:
            _, _, kind = match.spans[0]
            outcomes[kind][match.outcome] += 1
            if match.outcome == WRONG_TYPE:
                taken_for[kind][match.predicted[0][2]] += 1
    return {
        kind: {outcome: counts[outcome] for outcome in OUTCOMES} | {"taken for": dict(taken_for[kind].most_common())}
        for kind, counts in sorted(outcomes.items())
    }


def listed(sentences: Iterable[ComparedSentence]) -> list[dict[str, object]]:
    """Describe each mistake, with the words around it as the gold tags and as the predicted tags mark them."""
    return [
        _described(sentence, match) for sentence in sentences for match in sentence.matches if match.outcome != CORRECT
    ]


def _outcome(gold: Span, overlapping: list[Span]) -> str:
    if not overlapping:
        return MISSED
    if overlapping == [gold]:
        return CORRECT
    return WRONG_TYPE if overlapping[0][:2] == gold[:2] and not isinstance(gold, CutSpan) else WRONG_BOUNDARY


def _described(sentence: ComparedSentence, match: Match) -> dict[str, object]:
    words = sentence.words
    first = max(min(begin for begin, _, _ in match.spans) - _CONTEXT, 0)
    last = max(end for _, end, _ in match.spans) + _CONTEXT

    def in_context(spans: list[Span]) -> str:
        marked = list(words[first:last])
        for begin, end, kind in sorted(spans, key=lambda span: span[1] - span[0]):
            marked[begin - first] = f"[{marked[begin - first]}"
            marked[end - 1 - first] += f"]{kind}"
        return " ".join(marked)

    def as_objects(spans: list[Span]) -> list[dict[str, object]]:
        return [{"start": a, "end": b, "type": kind, "text": " ".join(words[a:b])} for a, b, kind in spans]

    gold = [] if match.gold is None else [match.gold]
    return {
        "line": sentence.line,
        "place": sentence.place,
        "error": match.outcome,
        "gold": as_objects(gold),
        "predicted": as_objects(match.predicted),
        "gold_context": in_context(gold),
        "predicted_context": in_context(match.predicted),
    }
