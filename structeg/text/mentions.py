"""What the other sentences of a document say about a capitalised word."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

Column = list[str | None]


class Mention(NamedTuple):
    """This describes one use of a word within its run of capitalised words. A sentence's edge is an empty string."""

    previous: str
    next: str
    before_run: str
    after_run: str
    place: str  # how many words of the run come before it and after it, each up to 2
    first: str
    last: str


NAMES = ("case", *Mention._fields)


class _Use(NamedTuple):
    sentence: int
    run_length: int
    mention: Mention


def mention_columns(words: Sequence[str], starts: Sequence[int]) -> list[Column]:
    """Make a column for each of `NAMES`, which holds None for all but capitalised words.

    `case` is how the other sentences write the word: l in lower case, and T or U in title or upper case past their
    first word. The rest describe the longest run that it has there. Headlines in capitals count for neither.
    """
    cases: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
    uses: defaultdict[str, list[_Use]] = defaultdict(list)
    capitalised = [
        (number, t) for number, edges in enumerate(pairwise(starts)) for t in range(*edges) if words[t][:1].isupper()
    ]
    wanted = {words[t].lower() for _, t in capitalised}
    for number, (begin, end) in enumerate(pairwise(starts)):
        sentence = words[begin:end]
        for word in wanted.intersection(sentence):
            cases[word].append((number, "l"))
        if not "".join(sentence).isupper():
            _note_runs(number, sentence, cases, uses)
    columns: list[Column] = [[None] * len(words) for _ in NAMES]
    for number, t in capitalised:
        key = words[t].lower()
        columns[0][t] = "".join(sorted({case for source, case in cases[key] if source != number}))
        if others := [use for use in uses[key] if use.sentence != number]:
            for column, value in zip(columns[1:], max(others, key=lambda use: use.run_length).mention):
                column[t] = value
    return columns


def _note_runs(
    number: int,
    sentence: Sequence[str],
    cases: defaultdict[str, list[tuple[int, str]]],
    uses: defaultdict[str, list[_Use]],
) -> None:
    padded = ["", *sentence, ""]
    for is_run, group in groupby(range(1, len(sentence) + 1), key=lambda t: padded[t][:1].isupper()):
        run = list(group) if is_run else []
        for t in run:
            key = padded[t].lower()
            if t > 1:
                cases[key].append((number, "T" if padded[t].istitle() else "U"))
            place = f"{min(t - run[0], 2)}{min(run[-1] - t, 2)}"
            around = padded[t - 1], padded[t + 1], padded[run[0] - 1], padded[run[-1] + 1]
            uses[key].append(_Use(number, len(run), Mention(*around, place, padded[run[0]], padded[run[-1]])))
