"""Prunes a sentence's chart by a PCFG, and lists what is left as `forest_examples` reads it."""

from typing import Any

import numpy as np

from structeg.kernels.cpu.grammar import Chart, Rules, applied, chart, inside
from structeg.kernels.cpu.jit import Array, allocating, helper, kernel
from structeg.kernels.cpu.simd import LANES, above, load, maximum, store
from structeg.kernels.cpu.vectors import NEVER


@helper
def _outside(c: Chart, left: Array, right: Array, floor: float, numbers: Array) -> None:
    """Set `numbers[first, slot, last]` to 0 where some tree through that node scores above `floor`.

    `left` and `right` hold the best scores outside a node, laid out as the chart's. Pruned nodes pass nothing on.
    """
    n = len(left)
    for i in range(n):
        for j in range(n - 1, i - 1, -1):
            for a in range(len(c.splits) if j > i else left.shape[1]):
                outer = max(left[i, a, j], right[j, a, i - 1] if i else NEVER)
                if not outer + c.left[i, a, j] > floor:
                    continue
                numbers[i, a, j] = 0
                for k in range(i, j, LANES):
                    for r in range(c.rules.starts[a], c.rules.starts[a + 1]):
                        if above(applied(c, r, i, j, k), floor - outer):
                            b, d, rest = (i, c.rules.left[r], k), (j, c.rules.right[r], k), outer + c.scores[r]
                            store(left, b, maximum(load(c.right, d) + rest, load(left, b)))
                            store(right, d, maximum(load(c.left, b) + rest, load(right, d)))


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
def prune(rules: Rules, scores: Array, roots: Array, terminals: Array, gold: Array, beam: float) -> Any:
    """Keep the nodes of trees within `beam` of the best, and those of `gold` [nodes, (first, last, symbol)].

    Returns the nodes (first, last, symbol, edges so far, whether gold), children first; all the edges among them
    (left node, right node, rule, split), where the last two number the next results; the rules (number); and the
    splits (word before it, parent).
    """
    n, count = len(terminals), len(rules.starts) - 1
    c = chart(rules, scores, terminals, np.zeros((0, count)))
    best = inside(c, np.zeros((0, 0, 0)), roots, False)
    left, right, slots = np.full(c.left.shape, NEVER), np.full(c.left.shape, NEVER), c.left.shape[1]
    numbers, symbols = np.full((n, slots, n), -1, np.int32), np.zeros(slots, np.int64)
    for symbol in range(len(roots)):
        if c.slots[symbol] >= 0:
            left[0, c.slots[symbol], n - 1], symbols[c.slots[symbol]] = roots[symbol], symbol
    _outside(c, left, right, best - beam, numbers)
    for row in range(len(gold)):
        numbers[gold[row, 0], c.slots[gold[row, 2]], gold[row, 1]] = 1
    nodes, edges = np.empty((256, 5), np.int32), np.empty((1024, 4), np.int32)
    used_rules, used_splits = np.empty((len(scores), 1), np.int32), np.empty((n * count, 2), np.int32)
    rule_numbers, split_numbers = np.full(len(scores), -1), np.full((n, count), -1)
    last_ends = np.full((n, slots), -1)  # of the kept nodes so far that start at a word
    node = edge = rule = split = 0
    for i in range(n - 1, -1, -1):
        for j in range(i, n):
            for a in range(count if j > i else slots):
                if numbers[i, a, j] < 0:
                    continue
                for r in range(c.rules.starts[a], c.rules.starts[a + 1]) if j > i else range(0):
                    for k in range(i, min(last_ends[i, c.rules.left[r]] + 1, j)):
                        b, d = numbers[i, c.rules.left[r], k], numbers[k + 1, c.rules.right[r], j]
                        if b < 0 or d < 0:
                            continue
                        if rule_numbers[r] < 0:
                            rule_numbers[r], used_rules[rule, 0], rule = rule, c.rules.numbers[r], rule + 1
                        if split_numbers[k, a] < 0:
                            split_numbers[k, a], used_splits[split, 0], used_splits[split, 1] = split, k, a
                            split += 1
                        edges = _grown(edges, edge)
                        edges[edge, 0], edges[edge, 1], edges[edge, 2], edges[edge, 3] = (
                            b,
                            d,
                            rule_numbers[r],
                            split_numbers[k, a],
                        )
                        edge += 1
                if j > i and edge == (nodes[node - 1, 3] if node else 0):  # Rounding kept it and not its children.
                    numbers[i, a, j] = -1
                    continue
                nodes = _grown(nodes, node)
                nodes[node, 0], nodes[node, 1], nodes[node, 2], nodes[node, 3] = i, j, symbols[a], edge
                nodes[node, 4], numbers[i, a, j], last_ends[i, a] = numbers[i, a, j], node, j
                node += 1
    for e in range(edge):
        edges[e, 2] += node
        edges[e, 3] += node + rule
    return nodes[:node].copy(), edges[:edge].copy(), used_rules[:rule].copy(), used_splits[:split].copy()
