"""Inference for one text under rules, by a pruned search of the chain times the rules' automata. It needs no torch.

Edges whose bound is under a threshold, the *floor*, are pruned, and the floor is lowered until the result is found. If
the lattice grows too large, the automaton that has rejected most paths is added to the bounds, the *guide*.
A *form* is a `pattern` or `one_of` rule.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice, pairwise, takewhile
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.errors import InputError
from structeg.kernels.semirings import LOG, MAX
from structeg.kernels.simd import LANES
from structeg.kernels.vectors import NEGLIGIBLE
from structeg.limits import MOST_RULE_STATES
from structeg.models.tagger import lattice_kernels as kernels
from structeg.models.tagger.lattice_kernels import (
    BROKEN,
    LABEL,
    SOURCE,
    TARGET,
    UNMET,
    Automata,
    Guide,
    Lattice,
    TextScores,
    span_key,
)
from structeg.models.tagger.posterior import Posteriors
from structeg.structures.derivations import Edges, best_derivations, only
from structeg.text.rules import Rule, Rules

SAMPLES = 2500  # Edges with a probability over 1 in so many are kept exactly, and the others are sampled.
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
PENALTY = 2.0**30  # for a broken rule, once it is clear that some must be. No difference of scores comes near it.
_LARGE_GUIDE = 100_000  # moves, from which one is not remembered
_MOST_GUIDES = 64  # that are remembered


class _Automaton(NamedTuple):
    """It begins in state 0. If it `can_break`, its last state is the broken one."""

    moves: Array  # [states, events]
    can_break: bool = True
    least: int = 0  # the first state in which a text may end


class RuleAutomata:
    """These are the automata of some rules, for a tagger whose labels have these `kinds` of entity."""

    def __init__(self, rules: Rules, kinds: Sequence[str | None], separate: Array) -> None:
        types = list(dict.fromkeys(kind for kind in kinds if kind is not None))
        self.rules = rules
        self.events = len(types) + len(rules.forms)
        self.form_events = list(enumerate(rules.forms, len(types)))
        limits = _limits_in(rules)
        self._each = [self._counter(types.index(kind), bounds) for kind, bounds in limits.items()]
        counters = {kind: number for number, kind in enumerate(limits)}
        self._each += [self._order(rule, types) for rule in rules if rule.name == "after"]
        self.forms = tuple(range(len(self._each), len(self._each) + len(rules.forms)))  # among the automata
        self._each += [self._counter(event, {"at_most": 0}) for event, _ in self.form_events]
        self._of_required = {  # For each type that must occur, its counter and the automata of its forms by event.
            counters[required.kind]: {
                e: n for (e, rule), n in zip(self.form_events, self.forms) if rule.kind == required.kind
            }
            for required in rules
            if required.name == "at_least"
        }
        firsts = starts_of([len(automaton.moves) for automaton in self._each])
        forms = [[event for event, rule in self.form_events if rule.kind == kind] for kind in [*types, None]]
        is_moved = [(np.arange(len(automaton.moves)) != automaton.moves.T).any(1) for automaton in self._each]
        movers = [[n for n, by_event in enumerate(is_moved) if by_event[event]] for event in range(self.events)]
        self.automata = Automata(
            np.array([-1 if kind is None else types.index(kind) for kind in kinds]),
            _as_lanes(np.vstack([separate, np.ones_like(separate[:1])])),
            _padded(forms),
            np.vstack([automaton.moves + first for automaton, first in zip(self._each, firsts)]),
            self._states(firsts[-1]),
            firsts[:-1],
            _padded([*movers, []]),
        )
        self.everything = frozenset(range(len(self._each)))
        self.size = math.prod(self.sizes(self.everything, frozenset()))  # of the whole product
        self._guides: dict[object, Guide] = {}

    def conflicts(self, has_spans: Array) -> list[frozenset[int]]:
        """List disjoint sets of automata of which one must break, since a type must occur and no span has its form."""
        return [
            frozenset([counter, *forms.values()])
            for counter, forms in self._of_required.items()
            if not has_spans[list(forms)].all()
        ]

    def sizes(self, chosen: Collection[int], breakable: frozenset[int]) -> list[int]:
        """Count the states that each of these automata has in a guide, which leaves out those that cannot be."""
        return [len(self._each[n].moves) - (self._each[n].can_break and n not in breakable) for n in chosen]

    def guide(self, chosen: tuple[int, ...], breakable: frozenset[int]) -> Guide:
        """Return the product of these automata."""
        if (guide := self._guides.get((chosen, breakable))) is None:
            if len(self._guides) > _MOST_GUIDES:
                self._guides.clear()
            guide = self._product(chosen, breakable)
            if guide.moves.size < _LARGE_GUIDE:
                self._guides[chosen, breakable] = guide
        return guide

    def _product(self, chosen: tuple[int, ...], breakable: frozenset[int]) -> Guide:
        sizes = self.sizes(chosen, breakable)
        states = np.arange(math.prod(sizes))
        places = np.full(len(self.automata.states), -1)
        moves = np.zeros((len(states), self.events), np.int64)
        is_dead = np.zeros(moves.shape, np.bool_)
        endings = np.zeros(len(states))
        stride = 1
        for number, size in zip(chosen, sizes):
            digits = states // stride % size
            first, automaton = self.automata.firsts[number], self._each[number]
            places[first : first + len(automaton.moves)] = np.arange(len(automaton.moves)) * stride
            moves += automaton.moves[digits] * stride
            is_dead |= automaton.moves[digits] >= size
            fails = self.automata.states[first + digits][:, [BROKEN, UNMET]].any(1)
            endings[fails] -= PENALTY if number in breakable else math.inf
            stride *= size
        moves = np.column_stack([np.where(is_dead, -1, moves), states])
        return Guide(
            places, np.vstack([moves, np.full_like(moves[:1], -1)]), endings, PENALTY if breakable else math.inf
        )

    def _counter(self, event: int, limits: dict[str, int]) -> _Automaton:
        """Count an event, as far as its limits need."""
        last = limits["at_most"] + 1 if "at_most" in limits else limits["at_least"]
        moves = np.arange(last + 1)[:, None].repeat(self.events, 1)
        moves[:-1, event] += 1
        return _Automaton(moves, "at_most" in limits, limits.get("at_least", 0))

    def _order(self, rule: Rule, types: list[str]) -> _Automaton:
        """Note that the rule's type has come, and then that one has which should have come before."""
        moves = np.arange(3)[:, None].repeat(self.events, 1)
        moves[0, types.index(rule.kind)] = 1
        moves[1, list(map(types.index, rule.value))] = 2
        return _Automaton(moves)

    def _states(self, count: int) -> Array:
        codes = np.random.default_rng(0).integers(-(2**63), 2**63, count)
        marks = [
            (automaton.can_break and state == len(automaton.moves) - 1, state < automaton.least)
            for automaton in self._each
            for state in range(len(automaton.moves))
        ]
        return np.column_stack([codes, marks])


def _limits_in(rules: Rules) -> dict[str, dict[str, int]]:
    limits: dict[str, dict[str, int]] = {}
    for rule in rules:
        if rule.name in ("at_most", "at_least"):
            limits.setdefault(rule.kind, {})[rule.name] = rule.value
    return limits


def _padded(rows: list[list[int]]) -> Array:
    width = max(map(len, rows))
    return np.array([row + [-1] * (width - len(row)) for row in rows], np.int64)


def _as_lanes(flags: Array) -> Array:
    padded = np.pad(flags, [(0, 0), (0, -flags.shape[1] % LANES)])
    return padded.reshape(len(flags), -1, LANES) @ (1 << np.arange(LANES))


class RuledChain:
    """The distribution of one text's sentences, with the methods of `Posteriors`. The text must have tokens.

    It is over the paths that obey all the rules or, if there is none, over those that break the fewest.
    """

    def __init__(self, group: Posteriors, compiled: RuleAutomata, allowed: Allowed, place: str) -> None:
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
                    if self._extend_guide(obstacles, _BOUNDS_A_STATE * room):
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

    def _extend_guide(self, obstacles: Array, most_bounds: int) -> bool:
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


def _chain_of(group: Posteriors, compiled: RuleAutomata, allowed: Allowed, place: str) -> TextScores:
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
    chain = TextScores(emissions, group.parts, np.full(length + 1, -1), np.array(keys, np.int64), marks[0], marks[1])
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
