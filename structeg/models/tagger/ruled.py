"""What a tagger believes about a whole text, given rules. It needs no torch.

The search lowers its floor until the lattice holds what is wanted. Where that makes the lattice too large, the
automaton that has spoiled most paths joins the guide, whose bounds then foresee it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice, pairwise, takewhile
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.errors import InputError
from structeg.kernels.semirings import LOG, MAX
from structeg.kernels.vectors import NEGLIGIBLE
from structeg.limits import MOST_RULE_STATES
from structeg.models.tagger import lattice_kernels as kernels
from structeg.models.tagger.automata import PENALTY, Compiled
from structeg.models.tagger.lattice_kernels import LABEL, SOURCE, TARGET, Chain, Lattice, span_key
from structeg.models.tagger.posterior import Posteriors
from structeg.structures.derivations import Edges, best_derivations, only
from structeg.text.rules import Rule

SAMPLES = 2500  # No edge whose probability is over 1 in so many is left to chance.
_ROUNDING = 1e-3
_MARGIN = 0.3  # by which a floor lies lower than seems to be needed
_SMALL = 100_000  # edges of a whole product, of which all are kept
_FIRST_STEP = 2.0
_KNOWN_LACK = 1e3  # A greater shortfall comes from paths that break rules in vain.
_STEP_GROWTH = 1.5
_FIRST_ROOM = 1 << 13  # edges, for a short text
_SHORT_TEXT = 128
_MANY_AUTOMATA = 64  # from which their states take most of a lattice's memory
_BOUNDS_A_STATE = 8
_TOP = -1
Allowed = Callable[[Rule], Iterable[tuple[int, int]]]  # the spans that have a rule's form, in order


class RuledChain:
    """The distribution of one text's sentences, with the methods of `Posteriors`. The text must have tokens.

    It is over the paths that obey all the rules or, if there is none, over those that break the fewest.
    """

    def __init__(self, group: Posteriors, compiled: Compiled, allowed: Allowed, place: str) -> None:
        self.scores = group
        self._allowed = allowed
        self._place = place
        self.starts = group.starts
        self.labels = group.labels
        self._compiled = compiled
        self._chain = _chain_of(group, compiled, allowed, place)
        conflicts = compiled.conflicts(self._chain.begins.sum(1) > 0) if compiled.forms else []
        # If a path breaks just one automaton of each conflict, then no best path breaks any other automaton.
        for breakable, most_broken in (frozenset().union(*conflicts), len(conflicts)), (compiled.everything, math.inf):
            self._breakable = breakable
            self._guiding = tuple(form for form in compiled.forms if form not in breakable)  # Each has one state.
            self._least = -(most_broken + 0.5) * PENALTY
            self._best = self._search(MAX, _ROUNDING, _lack_of_a_path)
            if self._best.total > self._least:
                return
        raise InputError(f"{place}: the scores forbid every sequence of tags")

    def best_paths(self) -> Array:
        paths = np.empty(self.starts[-1], np.int64)
        kernels.best_path(self._best.lattice, paths)
        return paths

    def best_among(self, scores: Posteriors) -> Array | None:
        """Return the best path under scores that forbid more, unless it breaks more rules than this one's best."""
        other = RuledChain(scores, self._compiled, self._allowed, self._place)
        return other.best_paths() if other._best.total > self._best.total - PENALTY / 2 else None

    def token_marginals(self) -> Array:
        return self._inferred[3]

    def span_probabilities(self, paths: Array, begins: Array, ends: Array, separate: Array) -> Array:
        likely, shares, uses, _ = self._inferred
        found = np.empty(len(begins))
        kernels.span_probabilities(likely.lattice, shares, uses, paths, begins, ends, found)
        return found

    def ranked(self, count: int) -> Iterator[list[tuple[Array, float]]]:
        """Give each sentence's share of the text's best paths, with the probabilities of the whole paths."""

        def shortfall(found: _Found) -> float:
            is_whole = found.missed < self._best.total - PENALTY / 2
            is_enough = is_whole or sum(score > found.floor for score, _ in _best_paths(found, count)) == count
            return 0.0 if is_enough else math.inf

        likely = self._inferred[0]
        best = _best_paths(self._search(MAX, _FIRST_STEP, shortfall), count)
        for begin, end in pairwise(self.starts.tolist()):
            yield [(path[begin:end], min(math.exp(score - likely.total), 1.0)) for score, path in best]

    @cached_property
    def _inferred(self) -> tuple["_Found", Array, Array, Array]:
        """The likely paths; the probabilities of their edges given the targets, of their nodes, and of the labels."""
        is_small = int(self.starts[-1]) * self.labels**2 * self._compiled.size < _SMALL
        depth = -NEGLIGIBLE if is_small else math.log(SAMPLES)
        loss = self._best.top - self._best.total

        def shortfall(found: _Found) -> float:
            return found.floor + depth - found.total

        likely = self._search(LOG, loss + depth + _MARGIN, shortfall)
        nodes, edges = likely.lattice.starts[:, -1].tolist()
        arrays = np.empty(edges), np.zeros(nodes), np.zeros((self.starts[-1], self.labels))
        kernels.fill_marginals(likely.lattice, likely.total, *arrays)
        return likely, *arrays

    def _search(self, semiring: int, depth: float, shortfall: Callable[["_Found"], float]) -> "_Found":
        """Search from `depth` below the best bound downward, until the lattice is enough or has every path.

        `shortfall` says by how much the floor is too high. It is infinite where that is not known.
        """
        automata = self._compiled.automata
        length = len(self._chain.emissions)
        most_room = MOST_RULE_STATES >> (len(automata.firsts) // _MANY_AUTOMATA).bit_length()
        room = min(_FIRST_ROOM << (length // _SHORT_TEXT).bit_length(), most_room)
        while True:
            guide = self._compiled.guide(self._guiding, self._breakable)
            bounds = np.empty((length, len(guide.endings), self.labels))
            top = kernels.fill_bounds(self._chain, automata, guide, semiring, bounds)
            floor = top - depth
            step = _FIRST_STEP
            obstacles = np.zeros(len(automata.firsts), np.int64)
            while True:
                *arrays, total, missed = kernels.search(
                    self._chain, automata, guide, bounds, semiring, floor, room, obstacles
                )
                if math.isnan(missed):
                    is_full = room == most_room
                    room = min(2 * room, most_room)
                    if self._guides_by_more(obstacles, _BOUNDS_A_STATE * room):
                        break
                    if is_full:
                        raise _too_many_states(self._place, length)
                    continue
                found = _Found(Lattice(*arrays), top, floor, total, missed)
                if missed <= self._least or (lack := shortfall(found)) <= 0:
                    return found
                floor = min(floor - (lack + _MARGIN if lack < _KNOWN_LACK else step), missed - _ROUNDING)
                step *= _STEP_GROWTH
            depth = min(depth, math.log(SAMPLES) + _MARGIN)

    def _guides_by_more(self, obstacles: Array, most_bounds: int) -> bool:
        """Add the automaton that has spoiled most paths to the guide, unless that would need too many bounds."""
        guiding = (*self._guiding, int(obstacles.argmax()))
        states = math.prod(self._compiled.sizes(guiding, self._breakable))
        fits = obstacles.any() and states * max(self.starts[-1] * self.labels, self._compiled.events) <= most_bounds
        if fits:
            self._guiding = guiding
        return bool(fits)


class _Found(NamedTuple):
    lattice: Lattice
    top: float  # the bound on all paths
    floor: float
    total: float  # of the lattice's paths
    missed: float  # the highest bound below the floor


def _lack_of_a_path(found: _Found) -> float:
    return math.inf if found.total == -math.inf else 0.0


def check_size(place: str, length: int, sentences: int, labels: int) -> None:
    """Refuse a text whose scores alone are past the limit. Each sentence has a matrix of transitions."""
    if length > MOST_RULE_STATES or (length + sentences * labels) * labels > _BOUNDS_A_STATE * MOST_RULE_STATES:
        raise _too_many_states(place, length)


def _too_many_states(place: str, length: int) -> InputError:
    return InputError(
        f"{place}: under these rules its {length:,} tokens need more states than the limit of {MOST_RULE_STATES:,}; "
        "give shorter texts or fewer rules"
    )


def _chain_of(group: Posteriors, compiled: Compiled, allowed: Allowed, place: str) -> Chain:
    length = int(group.starts[-1])
    marks = np.zeros((2, compiled.events if compiled.forms else 0, length), np.bool_)
    keys = []
    for event, rule in compiled.form_events:
        spans = list(islice(allowed(rule), MOST_RULE_STATES + 1))
        if len(spans) > MOST_RULE_STATES:
            raise _too_many_states(place, length)
        keys += [span_key(event, begin, end, length) for begin, end in spans]
        for begin, end in dict(spans).items():  # That has the longest from each token.
            marks[0, event, begin] = marks[1, event, begin + 1 : end] = True
    emissions = np.empty((length, group.parts.shape[1]))
    chain = Chain(emissions, group.parts, np.full(length + 1, -1), np.array(keys, np.int64), marks[0], marks[1])
    kernels.lay_out(group.rows, group.starts, group.labels, chain)
    return chain


def _best_paths(found: _Found, count: int) -> list[tuple[float, Array]]:
    """Return the best scores and paths in a lattice of `MAX`. None breaks more rules than the first."""
    if found.total == -math.inf:
        return []
    nodes, forward, edges, scores, starts = found.lattice
    by_target = np.argsort(edges[: starts[1, -1], TARGET], kind="stable")
    firsts = starts_of(np.bincount(edges[by_target, TARGET]))

    def edges_of(node: int) -> Edges:
        if node == _TOP:
            return Edges(forward[starts[0, -2] : starts[0, -1]], lambda number: [int(starts[0, -2] + number)])
        if node == 0:
            return only()
        entering = by_target[firsts[node] : firsts[node + 1]]
        sources = edges[entering, SOURCE]
        return Edges(forward[sources] + scores[entering], lambda number: [int(sources[number])])

    best = takewhile(lambda pair: pair[0] < PENALTY / 2, best_derivations(_TOP, edges_of, count))
    return [(found.total - loss, nodes[path[-2:0:-1], LABEL]) for loss, path in best]
