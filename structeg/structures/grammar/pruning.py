"""Prunes a sentence's chart by a PCFG, and lists what is left as `corpus.Forests` reads it."""

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, kernel
from structeg.kernels.semirings import MAX
from structeg.kernels.simd import LANES, above, load, maximum, store
from structeg.kernels.vectors import NEVER
from structeg.structures.grammar.cpu import Chart, Rules, applied, inside, new_chart


@helper
def _outside(chart: Chart, left: Array, right: Array, floor: float, numbers: Array) -> None:
    """Set `numbers[first, slot, last]` to 0 where some tree through that node scores above `floor`.

    `left` and `right` hold the best scores outside a node, laid out as the chart's. Pruned nodes pass nothing on.
    """
    n = len(left)
    for i in range(n):
        for j in range(n - 1, i - 1, -1):
            for a in range(len(chart.splits) if j > i else left.shape[1]):
                outer = max(left[i, a, j], right[j, a, i - 1] if i else NEVER)
                if not outer + chart.left[i, a, j] > floor:
                    continue
                numbers[i, a, j] = 0
                for k in range(i, j, LANES):
                    for r in range(chart.rules.starts[a], chart.rules.starts[a + 1]):
                        if above(applied(chart, r, i, j, k), floor - outer):
                            b = (i, chart.rules.left[r], k)
                            d = (j, chart.rules.right[r], k)
                            rest = outer + chart.scores[r]
                            store(left, b, maximum(load(chart.right, d) + rest, load(left, b)))
                            store(right, d, maximum(load(chart.left, b) + rest, load(right, d)))


@allocating
def _grown(rows: Array, used: int) -> Array:
    if used < len(rows):
        return rows
    larger = np.empty((2 * len(rows), rows.shape[1]), np.int32)
    for row in range(used):
        for column in range(rows.shape[1]):
            larger[row, column] = rows[row, column]
    return larger


@kernel
def prune(
    rules: Rules, scores: Array, roots: Array, terminals: Array, gold: Array, beam: float
) -> tuple[Array, Array, Array, Array]:
    """Keep the nodes of trees within `beam` of the best, and those of `gold` [nodes, (first, last, symbol)].

    Returns the nodes (first, last, symbol, edges so far, whether gold), children first; all the edges among them
    (left node, right node, rule, split), where the last two number the next results; the rules (number); and the
    splits (word before it, parent).
    """
    n = len(terminals)
    count = len(rules.starts) - 1
    chart = new_chart(rules, scores, terminals, np.zeros((0, count)))
    best = inside(chart, np.zeros((0, 0, 0)), roots, MAX)
    left = np.full(chart.left.shape, NEVER)
    right = np.full(chart.left.shape, NEVER)
    slots = chart.left.shape[1]
    numbers = np.full((n, slots, n), -1, np.int32)
    symbols = np.zeros(slots, np.int64)
    for symbol in range(len(roots)):
        if chart.slots[symbol] >= 0:
            left[0, chart.slots[symbol], n - 1] = roots[symbol]
            symbols[chart.slots[symbol]] = symbol
    _outside(chart, left, right, best - beam, numbers)
    for row in range(len(gold)):
        numbers[gold[row, 0], chart.slots[gold[row, 2]], gold[row, 1]] = 1
    nodes = np.empty((256, 5), np.int32)
    edges = np.empty((1024, 4), np.int32)
    used_rules = np.empty((len(scores), 1), np.int32)
    used_splits = np.empty((n * count, 2), np.int32)
    rule_numbers = np.full(len(scores), -1)
    split_numbers = np.full((n, count), -1)
    last_ends = np.full((n, slots), -1)  # of the kept nodes so far that start at a word
    node = edge = rule = split = 0
    for i in range(n - 1, -1, -1):
        for j in range(i, n):
            for a in range(count if j > i else slots):
                if numbers[i, a, j] < 0:
                    continue
                if j > i:
                    for r in range(chart.rules.starts[a], chart.rules.starts[a + 1]):
                        for k in range(i, min(last_ends[i, chart.rules.left[r]] + 1, j)):
                            b = numbers[i, chart.rules.left[r], k]
                            d = numbers[k + 1, chart.rules.right[r], j]
                            if b < 0 or d < 0:
                                continue
                            if rule_numbers[r] < 0:
                                rule_numbers[r] = rule
                                used_rules[rule, 0] = chart.rules.numbers[r]
                                rule = rule + 1
                            if split_numbers[k, a] < 0:
                                split_numbers[k, a] = split
                                used_splits[split, 0] = k
                                used_splits[split, 1] = a
                                split += 1
                            edges = _grown(edges, edge)
                            edges[edge, 0] = b
                            edges[edge, 1] = d
                            edges[edge, 2] = rule_numbers[r]
                            edges[edge, 3] = split_numbers[k, a]
                            edge += 1
                if j > i and edge == (nodes[node - 1, 3] if node else 0):  # Rounding kept it and not its children.
                    numbers[i, a, j] = -1
                    continue
                nodes = _grown(nodes, node)
                nodes[node, 0] = i
                nodes[node, 1] = j
                nodes[node, 2] = symbols[a]
                nodes[node, 3] = edge
                nodes[node, 4] = numbers[i, a, j]
                numbers[i, a, j] = node
                last_ends[i, a] = j
                node += 1
    for e in range(edge):
        edges[e, 2] += node
        edges[e, 3] += node + rule
    return nodes[:node].copy(), edges[:edge].copy(), used_rules[:rule].copy(), used_splits[:split].copy()
