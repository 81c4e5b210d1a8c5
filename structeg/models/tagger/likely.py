"""Finds every span that a tagger finds likely enough, also outside its best path."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from structeg.io.sentences import EntityTable
from structeg.models.tagger.tokens import ROUNDING
from structeg.text.tags import Span

if TYPE_CHECKING:
    from structeg.models.tagger.model import Group, Tagger


def likely_spans(tagger: "Tagger", group: "Group", best: EntityTable, least: float) -> EntityTable:
    """Return in order the spans with a probability of at least `least`. `best` has those of the best paths."""
    least *= ROUNDING
    found = dict(zip(zip(best.begins.tolist(), best.ends.tolist(), best.labels), best.confidences.tolist()))
    waiting = sorted(span for span in _candidates(tagger, group, least) if span[:3] not in found)
    while waiting:  # Each round takes spans that one path can hold.
        path = np.zeros(group.starts[-1], np.int64)
        taken: list[Span] = []
        later = []
        for begin, end, kind, states in waiting:
            if taken and begin < taken[-1][1]:
                later.append((begin, end, kind, states))
                continue
            first, middle, last = states
            path[begin:end] = middle
            path[begin] = first
            path[end - 1] = last
            taken.append((begin, end, kind))
        begins, ends = np.array([span[:2] for span in taken]).T.copy()
        found |= zip(taken, group.span_probabilities(path, begins, ends, tagger.separate).tolist())
        waiting = later
    kept = sorted(
        (span for span, chance in found.items() if chance >= least), key=lambda span: (span[0], -span[1], span[2])
    )
    begins, ends = np.array([span[:2] for span in kept], np.int64).reshape(-1, 2).T
    return EntityTable(begins, ends, [span[2] for span in kept], np.array([found[span] for span in kept]))


def _candidates(tagger: "Tagger", group: "Group", least: float) -> Iterator[tuple[int, int, str, list[int]]]:
    """Give the spans whose tokens and neighbours are each likely enough, with their first, middle and last states."""
    marginals = group.token_marginals()
    is_edge = np.zeros(len(marginals) + 1, np.bool_)
    is_edge[group.starts] = True
    is_likely = marginals >= least
    can_open = is_likely & (is_edge[:-1, None] | (np.roll(marginals @ tagger.separate, 1, 0) >= least))
    can_close = is_likely & (is_edge[1:, None] | (np.roll(marginals @ tagger.separate.T, -1, 0) >= least))
    for kind in tagger.types:
        single, pair, longer = (tagger.states_of_span(kind, length) for length in (1, 2, 3))
        if single is not None:
            for t in np.flatnonzero(can_open[:, single[0]] & can_close[:, single[0]]).tolist():
                yield t, t + 1, kind, single * 3
        if pair is None:
            continue
        first, middle, last = states = longer or [pair[0], *pair]
        stops = np.flatnonzero(is_edge[1:] | ~is_likely[:, middle] | (longer is None))  # No span runs on past these.
        lasts = np.flatnonzero(can_close[:, last])
        begins = np.flatnonzero(can_open[:, first] & ~is_edge[1:])
        limits = stops[stops.searchsorted(begins + 1)]
        for begin, low, high in zip(begins.tolist(), *lasts.searchsorted([begins, limits], "right").tolist()):
            yield from ((begin, t + 1, kind, states) for t in lasts[low:high].tolist())
