"""The algorithm of `edmonds.py` in Triton. A node's incoming arcs are one vector, and so is each list."""

import triton
import triton.language as tl

from structeg.kernels.tiles import NEVER


@triton.jit
def _at(vector: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, vector.shape[0]) == index, vector, 0), 0)


@triton.jit
def _with(vector: tl.tensor, index: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, vector.shape[0]) == index, value, vector)


@triton.jit
def _layout(table: tl.tensor, m: tl.tensor) -> tl.tuple:
    """Return the gains and the entries, each [node, head word], and the heads that were found."""
    gains = table + 2 * m * m
    return gains, gains + 2 * m * m, gains + 4 * m * m


@triton.jit
def _arcs_into(table: tl.tensor, m: tl.tensor, node: tl.tensor, h: tl.tensor) -> tl.tuple:
    """Return, by head, what the arc into a node gains and the word that it enters."""
    gains, entries, _ = _layout(table, m)
    is_word = node < m
    gain = tl.load(tl.where(is_word, table, gains) + node * m + h, h < m, NEVER)
    return gain, tl.where(is_word, node, tl.load(entries + node * m + h, h < m, 0.0).to(tl.int32))


@triton.jit
def contract(
    table: tl.tensor, n: tl.tensor, multiroot: tl.tensor, TASK: tl.constexpr, WORDS: tl.constexpr
) -> tl.tensor:
    """Return the best score. `roots` counts a single root's arcs, and passes 1 if a node has no arc at all."""
    m = n + 1
    gains, entries, found = _layout(table, m)
    h = tl.arange(0, WORDS)
    nodes = tl.arange(0, 2 * WORDS)
    groups = h
    cycles = tl.zeros([2 * WORDS], tl.int32)
    sources = tl.zeros([2 * WORDS], tl.int32)
    paths = tl.where(nodes == 0, -1, 0)
    newest = n
    roots = 0
    for word in range(1, m):
        node = _at(groups, word)
        while _at(paths, node) == 0:
            paths = _with(paths, node, word)
            incoming, _ = _arcs_into(table, m, node, h)
            choices = tl.where((groups != node) & ((h > 0) | multiroot), incoming, NEVER)
            best = tl.max(choices, 0)
            source = tl.min(tl.where(choices == best, h, m), 0)  # the root, if there is no other
            roots += tl.where(source > 0, 0, tl.where(_at(incoming, 0) > NEVER, 1 - multiroot.to(tl.int32), 2))
            sources = _with(sources, node, source)
            node = _at(groups, source)
            if _at(paths, node) == word:
                newest += 1
                merged = tl.full([WORDS], NEVER, tl.float64)
                entered = tl.zeros([WORDS], tl.int32)
                outer = groups
                while _at(cycles, node) != newest:
                    cycles = _with(cycles, node, newest)
                    outer = tl.where(groups == node, newest, outer)
                    gain, entry = _arcs_into(table, m, node, h)
                    gain -= _at(gain, _at(sources, node))
                    entered = tl.where(gain > merged, entry, entered)
                    merged = tl.maximum(gain, merged)
                    node = _at(groups, _at(sources, node))
                tl.store(gains + newest * m + h, merged, h < m)
                tl.store(entries + newest * m + h, entered, h < m)
                tl.debug_barrier()
                groups = outer
                node = newest
    heads = _heads(table, n, tl.where(roots > 1, 0, newest), cycles, sources, h)
    tl.store(found + h, heads, h < m)
    score = tl.sum(tl.load(table + h * m + heads, (h > 0) & (h < m), 0.0), 0)
    return tl.where(roots > 1, NEVER, score)


@triton.jit
def _heads(
    table: tl.tensor, n: tl.tensor, newest: tl.tensor, cycles: tl.tensor, sources: tl.tensor, h: tl.tensor
) -> tl.tensor:
    """Return the heads. From the outermost node inward, each arc replaces those of the nodes that it enters."""
    heads = tl.zeros(h.shape, tl.int32)
    for back in range(newest):
        node = newest - back
        source = _at(sources, node)
        if source >= 0:
            _, entries = _arcs_into(table, n + 1, node, h)
            inner = _at(entries, source)
            heads = _with(heads, inner, source)
            while inner != node:
                sources = _with(sources, inner, -1)
                inner = _at(cycles, inner)
    return heads


@triton.jit
def indicate(table: tl.tensor, n: tl.tensor, multiroot: tl.tensor, TASK: tl.constexpr, WORDS: tl.constexpr) -> None:
    """Write the indicator of the heads that `contract` has found."""
    m = n + 1
    d = tl.arange(0, WORDS)
    _, _, heads = _layout(table, m)
    is_word = (d > 0) & (d < m)
    tl.store(table + m * m + d * m + tl.load(heads + d, is_word, 0.0).to(tl.int32), 1.0, is_word)
