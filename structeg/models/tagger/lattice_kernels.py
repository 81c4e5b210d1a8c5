"""Searches the product of a text's chain and the rules' automata, and keeps the part that matters as a lattice.

A node is a token's label, with the state of every automaton there. An *event* moves the automata: an entity of some
type begins, or one breaks a *form*, which is a `pattern` or `one_of` rule. The event −1 is none.

An edge is kept if a bound on the score of the paths through it reaches a floor. The bounds come from a backward pass
over the chain and the few automata of a `Guide`.
In `LOG`, an even sample of the edges below the floor is kept too, with their scores raised to it.
"""

import math
from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from structeg.arrays import Array
from structeg.kernels.jit import helper, inline, kernel
from structeg.kernels.semirings import LOG, MAX
from structeg.kernels.simd import LANES, Vector, above, largest, load, maximum, splat, store, total, where
from structeg.kernels.vectors import NEGLIGIBLE, NEVER, exp
from structeg.structures.chain.cpu import step_row

# The columns of the automata's states:
CODE, BROKEN, UNMET = range(3)  # a random number; whether a rule is broken; and whether one is if the text ends here
# Of a node:
LABEL, _START, _GUIDED, _OWED, _CODE, _KEY = range(6)
# Of an edge:
SOURCE, TARGET, _SEPARATES = range(3)
_GOLDEN = (math.sqrt(5) - 1) / 2


class Automata(NamedTuple):
    """Automata whose states are numbered through, and what they need to know of a tagger's labels."""

    kinds: Array  # of each label: the number of its type, which is that of the event too, or −1
    separate: Array  # [K + 1, K / 16]: lanes of the labels that carry no entity of this one on. Row −1 has all.
    forms: Array  # [types + 1, 2]: the events of a type's forms, or −1
    moves: Array  # [states, events]
    states: Array  # [states, 3]
    firsts: Array  # each automaton's first state
    movers: Array  # [events + 1, any]: the automata that an event moves, and then −1


class Guide(NamedTuple):
    """The product of some of the automata. Its state −1 is dead."""

    places: Array  # what each of the automata's states adds to the product's; −1 for those of the others
    moves: Array  # [states, events + 1]
    endings: Array  # the score of ending in each state
    penalty: float  # for each broken rule


class TextScores(NamedTuple):
    """The scores of a whole text. Each sentence's scores for its start and end are among its tokens'."""

    emissions: Array
    parts: Array
    steps: Array  # the row of the transitions that enter each token, or −1 if it opens a sentence. Then comes a −1.
    spans: Array  # sorted: the `span_key` of each span that has a form
    begins: Array  # [events, tokens]: whether such a span begins at the token
    carries: Array  # and whether one that began earlier covers it


class Lattice(NamedTuple):
    """Node 0 is the root. Nodes and edges are listed by token."""

    nodes: Array
    forward: Array  # of each node. For those of the last token, it includes the penalties.
    edges: Array
    scores: Array  # of the edges
    starts: Array  # [2, tokens + 1]: each token's first node and edge


@inline
def span_key(event: int, begin: int, end: int, length: int) -> int:
    """Number a span that has a form, in a text of this length."""
    return (event * (length + 1) + begin) * (length + 1) + end


@kernel
def lay_out(rows: Array, starts: Array, count: int, chain: TextScores) -> None:
    """Fill the chain's `emissions` and `steps` from its `parts`, which are those of sentences."""
    for i in range(len(starts) - 1):
        parts, length = chain.parts[rows[i] : rows[i + 1]], starts[i + 1] - starts[i]
        for t in range(length):
            chain.steps[starts[i] + t] = rows[i] + step_row(parts, length, count, t) if t else -1
            for k in range(0, count, LANES):
                score = load(parts, (t, k))
                if t == 0:
                    score += load(parts, (len(parts) - 2, k))
                if t == length - 1:
                    score += load(parts, (len(parts) - 1, k))
                store(chain.emissions, (starts[i] + t, k), score)


@helper
def _look_ahead(
    chain: TextScores, automata: Automata, guide: Guide, bounds: Array, t: int, state: int, out: Array
) -> None:
    """Bound the scores from token t on, by its label: in `out[0]` if that begins an entity, else in `out[1]`.

    For a form, the bound checks only that some matching span begins at the token, or covers it.
    """
    for label, kind in enumerate(automata.kinds):
        beginning = guide.moves[state, kind]
        carrying = state
        for event in automata.forms[kind]:
            if event >= 0 and not chain.begins[event, t]:
                beginning = guide.moves[beginning, event]
            if event >= 0 and not chain.carries[event, t]:
                carrying = guide.moves[carrying, event]
        out[0, label] = chain.emissions[t, label] + bounds[t, beginning, label] if beginning >= 0 else NEVER
        out[1, label] = chain.emissions[t, label] + bounds[t, carrying, label] if carrying >= 0 else NEVER


@inline
def _through(chain: TextScores, automata: Automata, ahead: Array, t: int, label: int, k: int) -> Vector:
    """Bound the scores after a label, for one block of those that token t may have."""
    if chain.steps[t] < 0:
        return load(ahead, (0, k))
    rest = where(automata.separate[label, k // LANES], load(ahead, (0, k)), load(ahead, (1, k)))
    return load(chain.parts, (chain.steps[t] + label, k)) + rest


@inline
def _bound_after(chain: TextScores, automata: Automata, ahead: Array, t: int, label: int, semiring: int) -> float:
    best = splat(NEVER)
    for k in range(0, len(automata.kinds), LANES):
        best = maximum(_through(chain, automata, ahead, t, label, k), best)
    top = largest(best)
    if semiring == MAX or top == NEVER:
        return top
    mass = splat(0.0)
    for k in range(0, len(automata.kinds), LANES):
        shifted = _through(chain, automata, ahead, t, label, k) - top
        if above(shifted, NEGLIGIBLE):
            mass += exp(shifted)
    return top + math.log(total(mass))


@kernel
def fill_bounds(chain: TextScores, automata: Automata, guide: Guide, semiring: int, bounds: Array) -> float:
    """Bound the scores after each token, by the guide's state and the label. Return the bound for the whole text."""
    ahead = np.full((2, chain.emissions.shape[1]), NEVER)
    for state in range(len(guide.endings)):
        for label in range(len(automata.kinds)):
            bounds[-1, state, label] = guide.endings[state]
    for t in range(len(bounds) - 1, 0, -1):
        for state in range(len(guide.endings)):
            _look_ahead(chain, automata, guide, bounds, t, state, ahead)
            for label in range(len(automata.kinds)):
                bounds[t - 1, state, label] = _bound_after(chain, automata, ahead, t, label, semiring)
    _look_ahead(chain, automata, guide, bounds, 0, 0, ahead)
    return _bound_after(chain, automata, ahead, 0, 0, semiring)


@inline
def _move(automata: Automata, guide: Guide, event: int, node: Array, states: Array, obstacles: Array) -> None:
    """Let an event happen at a node, whose automata have these `states`."""
    node[_GUIDED] = guide.moves[node[_GUIDED], event]
    for automaton in automata.movers[event]:
        if automaton < 0:
            return
        before = states[automaton]
        after = states[automaton] = automata.moves[before, event]
        node[_CODE] += automata.states[after, CODE] - automata.states[before, CODE]
        if guide.places[after] < 0 and automata.states[after, BROKEN] > automata.states[before, BROKEN]:
            node[_OWED] += 1
            obstacles[automaton] += 1


@helper
def _next_end(chain: TextScores, event: int, begin: int, least: int) -> int:
    """Find the first end from `least` on of a span that has the form and this beginning. It is −1 if there is none."""
    length = len(chain.emissions)
    key = span_key(event, begin, least, length)
    low, high = 0, len(chain.spans)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if chain.spans[middle] < key else (low, middle)
    return least + chain.spans[low] - key if low < len(chain.spans) and chain.spans[low] - key <= length - least else -1


@inline
def _step(
    chain: TextScores,
    automata: Automata,
    guide: Guide,
    t: int,
    label: int,
    separates: bool,
    node: Array,
    states: Array,
    obstacles: Array,
) -> None:
    """Turn a node of the token before into the one that token t reaches with this label."""
    kind = automata.kinds[label]
    if separates:
        for event in automata.forms[automata.kinds[node[LABEL]]]:
            if event >= 0 and node[_START] >= 0 and _next_end(chain, event, node[_START], t) != t:
                _move(automata, guide, event, node, states, obstacles)
        _move(automata, guide, kind, node, states, obstacles)
        node[_START] = t
    node[LABEL] = label
    ends_sentence = chain.steps[t + 1] < 0
    is_watched = False
    for event in automata.forms[kind]:
        if event >= 0 and not automata.states[states[automata.movers[event, 0]], BROKEN]:
            end = _next_end(chain, event, node[_START], t + 1)
            if end < 0 or (ends_sentence and end > t + 1):
                _move(automata, guide, event, node, states, obstacles)
            else:
                is_watched = not ends_sentence
    if not is_watched:
        node[_START] = -1
    if t == len(chain.emissions) - 1:
        for automaton, state in enumerate(states):
            if guide.places[state] < 0 and automata.states[state, UNMET]:
                node[_OWED] += 1
                obstacles[automaton] += 1
    node[_KEY] = node[_CODE] + (node[_START] * len(automata.kinds) + label) * 0x2545F4914F6CDD1D


@inline
def _owed(guide: Guide, node: Array) -> float:
    return guide.penalty * node[_OWED] if node[_OWED] else 0.0


@inline
def _plus(semiring: int, a: float, b: float) -> float:
    return max(a, b) + (math.log1p(math.exp(-abs(a - b))) if semiring == LOG else 0.0)


@inline
def _slot_of(slots: Array, nodes: Array, first: int, key: int) -> int:
    """Find the slot of the node with this key among those from `first` on, or a free one."""
    slot = (key >> 32) & (len(slots) - 1)
    while slots[slot] >= first and nodes[slots[slot], _KEY] != key:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@inline
def _drawn(reach: Vector, kept: int, floor: float, credit: float, ahead: Array) -> tuple[int, float]:
    """Sample the pruned lanes systematically, each with the chance exp(reach − floor). `credit` carries the rest on."""
    shares = exp(where(kept, NEVER, reach - floor))
    drawn = 0
    if credit + total(shares) < 1:
        return drawn, credit + total(shares)
    store(ahead, (2, 0), shares)
    for lane in range(LANES):
        credit += ahead[2, lane]
        if credit >= 1:
            drawn |= 1 << lane
            credit -= 1
    return drawn, credit


@helper
def _search(
    chain: TextScores,
    automata: Automata,
    guide: Guide,
    bounds: Array,
    semiring: int,
    floor: float,
    lattice: Lattice,
    states: Array,
    slots: Array,
    ahead: Array,
    obstacles: Array,
) -> float:
    nodes, forward, edges, scores, starts = lattice
    count = 1
    edge = 0
    missed = splat(NEVER)
    offset = 0.5
    for t in range(len(bounds)):
        starts[0, t] = count
        starts[1, t] = edge
        guided = -1
        for source in range(starts[0, t - 1] if t else 0, count):
            if nodes[source, _GUIDED] != guided:
                guided = nodes[source, _GUIDED]
                _look_ahead(chain, automata, guide, bounds, t, guided, ahead)
            before = nodes[source, LABEL]
            credit = offset = offset + _GOLDEN - (offset + _GOLDEN >= 1)  # So no node draws as the last one did.
            for k in range(0, len(automata.kinds), LANES):
                reach = _through(chain, automata, ahead, t, before, k) + forward[source] - _owed(guide, nodes[source])
                kept = above(reach, floor)
                missed = maximum(where(kept, NEVER, reach), missed)
                if semiring == LOG:
                    drawn, credit = _drawn(reach, kept, floor, credit, ahead)
                    kept |= drawn
                while kept:
                    lane = trailing_zeros(kept)
                    kept &= kept - 1
                    if edge == len(edges):
                        return math.nan
                    label = k + lane
                    node = nodes[count]
                    for column in range(len(node)):
                        node[column] = nodes[source, column]
                    for automaton in range(states.shape[1]):
                        states[count, automaton] = states[source, automaton]
                    separates = automata.separate[before if chain.steps[t] >= 0 else -1, k // LANES] >> lane & 1
                    _step(chain, automata, guide, t, label, separates > 0, node, states[count], obstacles)
                    score = chain.emissions[t, label]
                    if chain.steps[t] >= 0:
                        score += chain.parts[chain.steps[t] + before, label]
                    if semiring == LOG:  # A drawn edge stands for those that were not.
                        score += max(floor - largest(where(1 << lane, reach, NEVER)), 0.0)
                    rest = bounds[t, node[_GUIDED], label] - _owed(guide, node) if node[_GUIDED] >= 0 else NEVER
                    if not forward[source] + score + rest > (floor if semiring == MAX else floor + NEGLIGIBLE):
                        missed = maximum(splat(forward[source] + score + rest), missed)
                        continue
                    scores[edge] = score + rest if t == len(bounds) - 1 else score
                    slot = _slot_of(slots, nodes, starts[0, t], node[_KEY])
                    if slots[slot] < starts[0, t]:
                        slots[slot] = count
                        forward[count] = forward[source] + scores[edge]
                        count += 1
                    else:
                        forward[slots[slot]] = _plus(semiring, forward[slots[slot]], forward[source] + scores[edge])
                    edges[edge, SOURCE] = source
                    edges[edge, TARGET] = slots[slot]
                    edges[edge, _SEPARATES] = separates
                    edge += 1
    starts[0, -1] = count
    starts[1, -1] = edge
    return largest(missed)


@kernel
def search(
    chain: TextScores,
    automata: Automata,
    guide: Guide,
    bounds: Array,
    semiring: int,
    floor: float,
    room: int,
    obstacles: Array,
) -> tuple[Array, Array, Array, Array, Array, float, float]:
    """Return a `Lattice`'s arrays, the total of its paths, and the highest bound that missed the floor.

    That bound is NaN if the edges need more `room`, which is a power of two. `obstacles` counts how often each
    automaton outside the guide has spoiled a path.
    """
    lattice = Lattice(
        np.empty((room + 1, _KEY + 1), np.int64),
        np.empty(room + 1),
        np.empty((room, _SEPARATES + 1), np.int32),
        np.empty(room),
        np.zeros((2, len(bounds) + 1), np.int64),
    )
    nodes, forward, edges, scores, starts = lattice
    states = np.empty((room + 1, len(automata.firsts)), np.int32)
    for column in range(_KEY + 1):
        nodes[0, column] = -1 if column == _START else 0
    for automaton, state in enumerate(automata.firsts):
        states[0, automaton] = state
    forward[0] = 0.0
    slots = np.zeros(2 * room, np.int32)
    ahead = np.full((3, chain.emissions.shape[1]), NEVER)  # The third row is room for `_drawn`.
    missed = _search(chain, automata, guide, bounds, semiring, floor, lattice, states, slots, ahead, obstacles)
    found = NEVER
    for node in range(starts[0, -2], starts[0, -1]):
        found = _plus(semiring, found, forward[node])
    return nodes, forward, edges, scores, starts, found, missed


@kernel
def best_path(lattice: Lattice, path: Array) -> None:
    """Write the labels of the best path through a lattice of `MAX`."""
    nodes, forward, edges, scores, starts = lattice
    node = starts[0, -2]
    for other in range(node, starts[0, -1]):
        node = other if forward[other] > forward[node] else node
    for t in range(len(path) - 1, -1, -1):
        path[t] = nodes[node, LABEL]
        for edge in range(starts[1, t], starts[1, t + 1]):
            if edges[edge, TARGET] == node and forward[edges[edge, SOURCE]] + scores[edge] == forward[node]:
                node = edges[edge, SOURCE]
                break


@kernel
def fill_marginals(lattice: Lattice, log_partition: float, shares: Array, uses: Array, marginals: Array) -> None:
    """Write each edge's probability given its target, each node's probability, and those of the tokens' labels."""
    nodes, forward, edges, scores, starts = lattice
    for node in range(starts[0, -2], starts[0, -1]):
        uses[node] = math.exp(forward[node] - log_partition)
    for t in range(len(marginals) - 1, -1, -1):
        for edge in range(starts[1, t], starts[1, t + 1]):
            source, target = edges[edge, SOURCE], edges[edge, TARGET]
            shares[edge] = math.exp(forward[source] + scores[edge] - forward[target]) if uses[target] else 0.0
            uses[source] += uses[target] * shares[edge]
            marginals[t, nodes[target, LABEL]] += uses[target] * shares[edge]


@kernel
def span_probabilities(
    lattice: Lattice, shares: Array, uses: Array, path: Array, begins: Array, ends: Array, found: Array
) -> None:
    """Follow each span of the path from right to left. No neighbour may carry it on."""
    nodes, _, edges, _, starts = lattice
    masses = np.zeros(len(uses))
    for n in range(len(begins)):
        begin, end = begins[n], ends[n]
        for node in range(starts[0, begin], starts[0, end]):
            masses[node] = uses[node] if end == len(path) and node >= starts[0, end - 1] else 0.0
        for edge in range(starts[1, end], starts[1, min(end + 1, len(path))]):
            masses[edges[edge, SOURCE]] += uses[edges[edge, TARGET]] * shares[edge] * edges[edge, _SEPARATES]
        probability = 0.0
        for t in range(end - 1, begin - 1, -1):
            for edge in range(starts[1, t], starts[1, t + 1]):
                target = edges[edge, TARGET]
                mass = masses[target] * shares[edge] if nodes[target, LABEL] == path[t] else 0.0
                if t == begin:
                    probability += mass * edges[edge, _SEPARATES]
                else:
                    masses[edges[edge, SOURCE]] += mass
        found[n] = min(probability, 1.0)
