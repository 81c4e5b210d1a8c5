"""Compiles rules into the automata that `lattice_kernels` reads."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array, starts_of
from structeg.kernels.simd import LANES
from structeg.models.tagger.lattice_kernels import BROKEN, UNMET, Automata, Guide
from structeg.text.rules import Rule, Rules

PENALTY = 2.0**30  # for a broken rule, once it is clear that some must be. No difference of scores comes near it.
_LARGE_GUIDE = 100_000  # moves, from which one is not remembered
_MOST_GUIDES = 64  # that are remembered


class _Automaton(NamedTuple):
    """It begins in state 0. If it `can_break`, its last state is the broken one."""

    moves: Array  # [states, events]
    can_break: bool = True
    least: int = 0  # the first state in which a text may end


class Compiled:
    """These are the automata of some rules, for a tagger whose labels have these `kinds` of entity."""

    def __init__(self, rules: Rules, kinds: Sequence[str | None], separate: Array) -> None:
        types = list(dict.fromkeys(kind for kind in kinds if kind is not None))
        self.rules = rules
        self.events = len(types) + len(rules.forms)
        self.form_events = list(enumerate(rules.forms, len(types)))
        limits = _limits_in(rules)
        self._each = [self._counter(types.index(kind), own) for kind, own in limits.items()]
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
        movers = [[n for n, own in enumerate(is_moved) if own[event]] for event in range(self.events)]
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
            own = states // stride % size
            first, automaton = self.automata.firsts[number], self._each[number]
            places[first : first + len(automaton.moves)] = np.arange(len(automaton.moves)) * stride
            moves += automaton.moves[own] * stride
            is_dead |= automaton.moves[own] >= size
            fails = self.automata.states[first + own][:, [BROKEN, UNMET]].any(1)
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
