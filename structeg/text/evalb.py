"""Labelled brackets as EVALB (Sekine and Collins) counts them, and attachment scores."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from structeg.text.metrics import Scores, rates, summary
from structeg.text.trees import TRACE, Bracket, Tree, category

_SHORT = 40


class Parameters(NamedTuple):
    deleted: frozenset[str]  # brackets with these labels, and words with these tags
    equal: Mapping[str, str]


COLLINS = Parameters(frozenset(["TOP", TRACE, ",", ":", "``", "''", "."]), {"PRT": "ADVP"})


def _brackets(tree: Tree, parameters: Parameters) -> Counter[Bracket]:
    labelled = ((i, j, category(label)) for i, j, label in tree.brackets[tree.root is not None :])
    return Counter((i, j, parameters.equal.get(k, k)) for i, j, k in labelled if k not in parameters.deleted)


def score_trees(gold: Sequence[Tree], predicted: Sequence[Tree], parameters: Parameters = COLLINS) -> Scores:
    """The trees of a pair have the same words, traces aside. `accuracy` is that of the tags.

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
    """Over all words whose gold head is known, punctuation included.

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
