"""Scores tags and spans as conlleval does, trees as evalb does, and arcs by their attachment."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from structeg.text import nesting
from structeg.text.hints import NO_HINTS, Hints
from structeg.text.tags import OUTSIDE, Span, Tagging
from structeg.text.trees import TRACE, Bracket, Tree, category

Scores = dict[str, Any]  # rates from 0 to 1, counts, and under `types` the same for each type


Confusion = dict[str, dict[str, int]]  # by gold label, and then by predicted label
_SHORT = 40


def rates(correct: int, found: int, gold: int) -> Scores:
    return {
        "precision": correct / found if found else 0.0,
        "recall": correct / gold if gold else 0.0,
        "f1": 2 * correct / (found + gold) if correct else 0.0,
        "correct": correct,
        "found": found,
        "gold": gold,
    }


def as_ratio(scores: Scores, name: str) -> tuple[float, float]:
    """Return the numerator and the denominator of F1 or of a share of the tokens, which add up over sentences."""
    if name == "f1":
        return 2 * scores["correct"], scores["found"] + scores["gold"]
    return scores[name] * scores["tokens"], scores["tokens"]


def summary(correct: Counter[str], found: Counter[str], gold: Counter[str]) -> Scores:
    """Turn counts by type into the rates over all types, with those of each type under `types`."""
    types = {kind: rates(correct[kind], found[kind], gold[kind]) for kind in sorted(found | gold)}
    return rates(correct.total(), found.total(), gold.total()) | {"types": types}


def counted_spans(
    truth: Sequence[str | None], guess: Sequence[str], tagging: Tagging, strict: bool, hints: Hints = NO_HINTS
) -> tuple[list[Span], list[Span]]:
    """Return one sentence's gold and predicted spans, as far as its labels say which are right."""
    read = tagging.strict_spans if strict else tagging.spans
    if truth == guess:
        spans = read(guess)
        return spans, spans
    gold = known_spans(read([tag or OUTSIDE for tag in truth]), truth, tagging, hints)
    return gold, judged_spans(read(guess), gold, truth, tagging, hints)


def known_spans(spans: list[Span], truth: Sequence[str | None], tagging: Tagging, hints: Hints) -> list[Span]:
    """Keep the spans whose tokens' labels are known, and whose gold chunks cannot go on into an unknown neighbour."""
    if None not in truth:
        return spans

    def is_known(begin: int, end: int) -> bool:
        if None in truth[begin:end]:
            return False
        if tagging.scheme is None or hints.exact:
            return True
        is_open_before = begin > 0 and truth[begin - 1] is None and not tagging.opens(str(truth[begin]))
        is_open_after = end < len(truth) and truth[end] is None and not tagging.closes(str(truth[end - 1]))
        return not (is_open_before or is_open_after)

    return [span for span in spans if is_known(*span[:2])]


def judged_spans(
    predicted: list[Span], gold: Sequence[Span], truth: Sequence[str | None], tagging: Tagging, hints: Hints
) -> list[Span]:
    """Keep the predicted spans that are known to be right or wrong."""
    known = known_spans(predicted, truth, tagging, hints)
    if hints.types is not None:
        known = [span for span in known if span[2] in hints.types or tagging.outside not in truth[span[0] : span[1]]]
    return known + [span for span in predicted if span in hints.rejected and span not in known and span not in gold]


def definite_tags(truth: Sequence[str | None], tagging: Tagging, hints: Hints) -> Sequence[str | None]:
    """Replace by None each outside tag that may hide a chunk of a type that was not marked."""
    return truth if hints.types is None else [None if tag == tagging.outside else tag for tag in truth]


def score_spans(pairs: Iterable[tuple[Sequence[Span], Sequence[Span]]], may_nest: bool = True) -> Scores:
    """Score each sentence's predicted spans against its gold ones. Nested gold spans add `inner_recall`."""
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
    hints: Sequence[Hints] = (),
) -> Scores:
    """Score tags by their spans, without tokens of unknown label. `untagged` are each sentence's further spans.

    Plain labels have `macro_f1` over all but O, and no `f1` over all types, which would be the accuracy.

    In `strict` mode a span counts only if it is tagged as the scheme would tag it.
    """
    if tagging.scheme is None:
        return _score_plain(confusion_matrix(gold, predicted), tagging.outside)
    pairs = []
    agreed = tokens = 0
    rows = zip(gold, predicted, untagged or [()] * len(gold), hints or [NO_HINTS] * len(gold), strict=True)
    for truth, guess, further, row_hints in rows:
        known = definite_tags(truth, tagging, row_hints)
        tokens += len(known) - known.count(None)
        agreed += len(known) if known == guess else sum(a == b for a, b in zip(known, guess, strict=True))
        true_spans, guessed = counted_spans(truth, guess, tagging, strict, row_hints)
        pairs.append(([*true_spans, *further], guessed))
    scores = score_spans(pairs, may_nest=any(untagged))
    return {"accuracy": agreed / tokens if tokens else 0.0, "tokens": tokens} | scores


def confusion_matrix(gold: Sequence[Sequence[str | None]], predicted: Sequence[Sequence[str]]) -> Confusion:
    """Count each pair of gold and predicted label, over the tokens whose label is known."""
    counts = Counter(chain.from_iterable(zip(*pair, strict=True) for pair in zip(gold, predicted, strict=True)))
    labels = sorted({label for pair in counts if pair[0] is not None for label in pair if label is not None})
    return {truth: {guess: counts[truth, guess] for guess in labels} for truth in labels}


def _score_plain(matrix: Confusion, outside: str) -> Scores:
    correct = {label: row[label] for label, row in matrix.items()}
    types = {
        label: rates(correct[label], sum(other[label] for other in matrix.values()), sum(row.values()))
        for label, row in matrix.items()
    }
    tokens = sum(row["gold"] for row in types.values())
    types.pop(outside, None)
    macro_f1 = sum(row["f1"] for row in types.values()) / max(len(types), 1)
    return {"accuracy": sum(correct.values()) / max(tokens, 1), "tokens": tokens, "macro_f1": macro_f1, "types": types}


class Parameters(NamedTuple):
    deleted: frozenset[str]  # brackets with these labels, and words with these tags
    equal: Mapping[str, str]


COLLINS = Parameters(frozenset(["TOP", TRACE, ",", ":", "``", "''", "."]), {"PRT": "ADVP"})


def _brackets(tree: Tree, parameters: Parameters) -> Counter[Bracket]:
    labelled = ((i, j, category(label)) for i, j, label in tree.brackets[tree.root is not None :])
    return Counter((i, j, parameters.equal.get(k, k)) for i, j, k in labelled if k not in parameters.deleted)


def score_trees(gold: Sequence[Tree], predicted: Sequence[Tree], parameters: Parameters = COLLINS) -> Scores:
    """Score the brackets of trees that have the same words, traces aside. `accuracy` is that of the tags.

    An outer wrapper counts as TOP. The gold tags decide what is punctuation in both trees, so that a wrong tag never
    makes a sentence drop out of the score.
    """
    by_label: list[Counter[str]] = [Counter(), Counter(), Counter()]  # correct, found and gold brackets
    in_short = [0, 0, 0]  # the same, in short sentences
    exact = tokens = agreed = 0
    same = parameters.equal.get
    for pair in zip(gold, predicted, strict=True):
        truth, guess = (tree.without(tag == TRACE for tag in tree.tags) for tree in pair)
        is_short = len(truth.words) <= _SHORT
        dropped = [tag in parameters.deleted for tag in truth.tags]
        truth = truth.without(dropped)
        guess = guess.without(dropped)
        wanted = _brackets(truth, parameters)
        found = _brackets(guess, parameters)
        for n, brackets in enumerate((wanted & found, found, wanted)):
            by_label[n].update(label for _, _, label in brackets.elements())
            in_short[n] += brackets.total() if is_short else 0
        exact += wanted == found
        tokens += len(truth.tags)
        agreed += sum(same(a, a) == same(b, b) for a, b in zip(truth.tags, guess.tags))
    overall = {"accuracy": agreed / max(tokens, 1), "tokens": tokens, "exact_match": exact / max(len(gold), 1)}
    return overall | {f"f1_up_to_{_SHORT}_words": rates(*in_short)["f1"]} | summary(*by_label)


def score_arcs(gold: Sequence[Sequence[tuple[Any, Any]]], predicted: Sequence[Sequence[tuple[int, str]]]) -> Scores:
    """Score heads and relations over all words whose gold head is known, punctuation included.

    As in CoNLL 2018, `las` ignores the subtype after a relation's colon. `strict_las` does not.
    """
    pairs = [pair for sentences in zip(gold, predicted, strict=True) for pair in zip(*sentences, strict=True)]
    pairs = [(a, b) for a, b in pairs if a[0] is not None]
    unlabelled = sum(a[0] == b[0] for a, b in pairs) / max(len(pairs), 1)
    named = [(a, b) for a, b in pairs if a[1] is not None]
    count = max(len(named), 1)
    labelled = sum(a[0] == b[0] and a[1].partition(":")[0] == b[1].partition(":")[0] for a, b in named) / count
    strict = sum(a == b for a, b in named) / count
    return {"uas": unlabelled, "las": labelled, "strict_las": strict, "tokens": len(pairs)}
