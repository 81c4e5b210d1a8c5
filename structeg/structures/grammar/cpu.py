"""Inside-outside and CKY in log space for one sentence and a list of rules.

Symbols are the nonterminals and then the preterminals. A span's scores are kept twice, as `left[first, symbol, last]`
and as `right[last, symbol, first − 1]`, so that one vector holds 16 split points of a rule.
"""

import math
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline, kernel
from structeg.kernels.semirings import LOG, choose
from structeg.kernels.simd import LANES, Vector, above, largest, load, maximum, splat, store, total
from structeg.kernels.vectors import NEGLIGIBLE, NEVER, exp


class Rules(NamedTuple):
    """These rules stand in the order of their parents."""

    starts: Array  # [nonterminals + 1]
    left: Array
    right: Array
    numbers: Array  # in the caller's list


def sorted_rules(index: Array, nonterminals: int) -> Rules:
    """Sort rows of (parent, left, right) by their parent."""
    order = np.argsort(index[:, 0], kind="stable")
    return Rules(np.searchsorted(index[order, 0], np.arange(nonterminals + 1)), index[order, 1], index[order, 2], order)


class Chart(NamedTuple):
    """A chart gives slots only to the preterminals that some word allows, and keeps only their rules."""

    slots: Array  # for each symbol, or −1
    rules: Rules  # between slots
    scores: Array  # of those rules
    splits: Array  # [parent, split]
    left: Array
    right: Array


@allocating
def new_chart(rules: Rules, scores: Array, terminals: Array, splits: Array) -> Chart:
    """Allocate a sentence's chart and enter its words, from `terminals` [n,T] and `splits` [n−1 or 0, NT]."""
    n = len(terminals)
    count = len(rules.starts) - 1
    slots = np.arange(count + terminals.shape[1])
    size = count
    for t in range(terminals.shape[1]):
        slots[count + t] = -1
        for i in range(n):
            if terminals[i, t] > NEVER and slots[count + t] < 0:
                slots[count + t] = size
                size = size + 1
    most = len(rules.left)
    live = Rules(
        np.zeros(count + 1, np.int64), np.empty(most, np.int64), np.empty(most, np.int64), np.empty(most, np.int64)
    )
    width = n + LANES
    chart = Chart(
        slots,
        live,
        np.empty(most),
        np.zeros((count, width)),
        np.full((n, size, width), NEVER),
        np.full((n, size, width), NEVER),
    )
    kept = 0
    for a in range(count):
        for r in range(rules.starts[a], rules.starts[a + 1]):
            live.left[kept] = slots[rules.left[r]]
            live.right[kept] = slots[rules.right[r]]
            live.numbers[kept] = rules.numbers[r]
            chart.scores[kept] = scores[rules.numbers[r]]
            kept += live.left[kept] >= 0 and live.right[kept] >= 0 and chart.scores[kept] > NEVER  # without a branch
        live.starts[a + 1] = kept
        for k in range(len(splits)):
            chart.splits[a, k] = splits[k, a]
    for i in range(n):
        for t in range(terminals.shape[1]):
            if slots[count + t] >= 0:
                enter(chart, i, i, slots[count + t], terminals[i, t])
    return chart


@inline
def enter(chart: Chart, i: int, j: int, slot: int, score: float) -> None:
    chart.left[i, slot, j] = score
    if i:
        chart.right[j, slot, i - 1] = score


@inline
def applied(chart: Chart, r: int, i: int, j: int, k: int) -> Vector:
    """Score rule r over words i to j, split after words k to k + 15. It is −inf from j on."""
    return (
        load(chart.left, (i, chart.rules.left[r], k))
        + load(chart.right, (j, chart.rules.right[r], k))
        + chart.scores[r]
    )


@inline
def _best(chart: Chart, a: int, i: int, j: int) -> float:
    best = splat(NEVER)
    for k in range(i, j, LANES):
        found = splat(NEVER)
        for r in range(chart.rules.starts[a], chart.rules.starts[a + 1]):
            found = maximum(applied(chart, r, i, j, k), found)
        best = maximum(found + load(chart.splits, (a, k)), best)
    return largest(best)


@helper
def inside(chart: Chart, spans: Array, roots: Array, semiring: int) -> float:
    """Return the log-partition or the best score. `spans` is [N,N,nonterminals], or empty for zeros."""
    n = len(chart.left)
    for i in range(n - 2, -1, -1):
        for j in range(i + 1, n):
            for a in range(len(chart.splits)):
                span = spans[i, j, a] if len(spans) else 0.0
                top = _best(chart, a, i, j) if span > NEVER else NEVER
                if semiring == LOG and top > NEVER:
                    mass = splat(0.0)
                    for k in range(i, j, LANES):
                        shift = load(chart.splits, (a, k)) - top
                        for r in range(chart.rules.starts[a], chart.rules.starts[a + 1]):
                            term = applied(chart, r, i, j, k) + shift
                            if above(term, NEGLIGIBLE):
                                mass += exp(term)
                    top += math.log(total(mass))
                enter(chart, i, j, a, top + span)
    top = NEVER
    whole = 0.0
    for symbol in range(len(roots)):
        top = max(top, _rooted(chart, roots, symbol))
    if semiring == LOG and top > NEVER:
        for symbol in range(len(roots)):
            whole += math.exp(_rooted(chart, roots, symbol) - top)
    return top + math.log(whole) if whole else top


@inline
def _rooted(chart: Chart, roots: Array, symbol: int) -> float:
    return (
        roots[symbol] + chart.left[0, chart.slots[symbol], len(chart.left) - 1] if chart.slots[symbol] >= 0 else NEVER
    )


@helper
def _share(chart: Chart, uses: Chart, a: int, i: int, j: int, used: float, inner: float) -> None:
    """Hand a span's marginal on to its rules, splits and children."""
    for k in range(i, j, LANES):
        shift = load(chart.splits, (a, k)) - inner
        split = load(uses.splits, (a, k))
        for r in range(chart.rules.starts[a], chart.rules.starts[a + 1]):
            term = applied(chart, r, i, j, k) + shift
            if above(term, NEGLIGIBLE):
                share = exp(term) * used
                left = (i, chart.rules.left[r], k)
                right = (j, chart.rules.right[r], k)
                store(uses.left, left, load(uses.left, left) + share)
                store(uses.right, right, load(uses.right, right) + share)
                uses.scores[r] += total(share)
                split += share
        store(uses.splits, (a, k), split)


@helper
def _outside(chart: Chart, uses: Chart, spans: Array, roots: Array, value: float, out: Array) -> None:
    """Write each span's marginal into `uses.left`, and those of the roots into `out`."""
    n = len(chart.left)
    for symbol in range(len(roots)):
        if _rooted(chart, roots, symbol) > NEVER:
            out[symbol] = uses.left[0, chart.slots[symbol], n - 1] = math.exp(_rooted(chart, roots, symbol) - value)
    for i in range(n):
        for j in range(n - 1, i - 1, -1):
            for slot in range(len(chart.splits) if j > i else chart.left.shape[1]):
                used = uses.left[i, slot, j] = uses.left[i, slot, j] + (uses.right[j, slot, i - 1] if i else 0.0)
                if j > i and used > 1e-18:
                    _share(chart, uses, slot, i, j, used, chart.left[i, slot, j] - spans[i, j, slot])


@helper
def _walk(
    semiring: int, chart: Chart, roots: Array, uniforms: Array, symbols: Array, terms: Array, labels: Array
) -> None:
    """Label a sample, or the best tree with ties to the earlier rule and split. `symbols` has each slot's symbol."""
    n = len(chart.left)
    rules = chart.rules
    for symbol in range(len(roots)):
        terms[symbol] = _rooted(chart, roots, symbol)
    labels[0, n - 1] = choose(semiring, terms[: len(roots)], uniforms[n - 1])
    draw = 0
    for i in range(n):
        for j in range(n - 1, i, -1):
            a = labels[i, j]
            if a < 0:
                continue
            count = 0
            for r in range(rules.starts[a], rules.starts[a + 1]):
                for k in range(i, j):
                    children = chart.left[i, rules.left[r], k] + chart.right[j, rules.right[r], k]
                    terms[count] = children + chart.scores[r] + chart.splits[a, k]
                    count += 1
            rule, split = divmod(choose(semiring, terms[:count], uniforms[draw]), j - i)
            labels[i, i + split] = symbols[rules.left[rules.starts[a] + rule]]
            labels[i + split + 1, j] = symbols[rules.right[rules.starts[a] + rule]]
            draw += 1


Potentials = tuple[Array, Array, Array, Array, Array]  # terminals, rules, roots, spans and splits, each by batch


class Sentences(NamedTuple):
    lengths: Array
    rules: Rules


@helper
def _are_sound(scores: Array) -> bool:
    sound = True
    for k in range(scores.size):
        sound &= scores.flat[k] < math.inf
    return sound


@helper
def is_row_sound(given: Potentials, b: int, n: int) -> bool:
    """Return whether none of the scores that count is NaN or +inf."""
    terminals, rules, roots, spans, splits = given
    sound = _are_sound(terminals[b % len(terminals), :n]) & _are_sound(splits[b % len(splits), : n - 1])
    for i in range(n):
        sound &= _are_sound(spans[b % len(spans), i, i + 1 : n])
    return sound & _are_sound(rules[b % len(rules)]) & _are_sound(roots[b % len(roots)])


@allocating
def _chart_of(layout: Sentences, given: Potentials, b: int) -> Chart:
    terminals, scores, _, _, splits = given
    n = layout.lengths[b]
    return new_chart(
        layout.rules, scores[b % len(scores)], terminals[b % len(terminals), :n], splits[b % len(splits), : n - 1]
    )


@kernel
def walks(
    begin: int,
    end: int,
    layout: Sentences,
    given: Potentials,
    semiring: int,
    uniforms: Array,
    values: Array,
    labels: Array,
) -> None:
    """Find the best trees or draw samples, as `backends/on_cpu.py` describes it."""
    _, _, roots, spans, _ = given
    starts = layout.rules.starts
    most = roots.shape[1]
    for a in range(len(starts) - 1):
        most = max(most, (starts[a + 1] - starts[a]) * spans.shape[1])
    terms = np.empty(most)
    for b in range(begin, end):
        if layout.lengths[b] == 0:
            continue
        if not is_row_sound(given, b, layout.lengths[b]):
            values[b] = math.nan
            continue
        chart = _chart_of(layout, given, b)
        value = values[b] = inside(chart, spans[b % len(spans)], roots[b % len(roots)], semiring)
        symbols = np.empty(len(chart.slots), np.int64)
        for symbol in range(len(symbols)):
            if chart.slots[symbol] >= 0:
                symbols[chart.slots[symbol]] = symbol
        if value > NEVER:
            for s in range(labels.shape[1]):
                _walk(semiring, chart, roots[b % len(roots)], uniforms[b, s], symbols, terms, labels[b, s])


@kernel
def marginals(begin: int, end: int, layout: Sentences, given: Potentials, values: Array, out: Potentials) -> None:
    """Find the log-partitions and the marginals, as `backends/on_cpu.py` describes it."""
    terminals, _, roots, spans, splits = given
    count = len(layout.rules.starts) - 1
    for b in range(begin, end):
        n = layout.lengths[b]
        if n == 0:
            continue
        if not is_row_sound(given, b, layout.lengths[b]):
            values[b] = math.nan
            continue
        chart = _chart_of(layout, given, b)
        value = values[b] = inside(chart, spans[b % len(spans)], roots[b % len(roots)], LOG)
        if not len(out[0]) or not value > NEVER:
            continue
        uses = Chart(
            chart.slots,
            chart.rules,
            np.zeros(len(chart.scores)),
            np.zeros(chart.splits.shape),
            np.zeros(chart.left.shape),
            np.zeros(chart.left.shape),
        )
        _outside(chart, uses, spans[b % len(spans)], roots[b % len(roots)], value, out[2][b])
        for r in range(chart.rules.starts[count]):
            out[1][b, chart.rules.numbers[r]] = uses.scores[r]
        for i in range(n):
            for t in range(terminals.shape[2]):
                out[0][b, i, t] = uses.left[i, chart.slots[count + t], i] if chart.slots[count + t] >= 0 else 0.0
            for a in range(count):
                for j in range(i + 1, n):
                    out[3][b, i, j, a] = uses.left[i, a, j]
                if i < min(n - 1, splits.shape[1]):
                    out[4][b, i, a] = uses.splits[a, i]
