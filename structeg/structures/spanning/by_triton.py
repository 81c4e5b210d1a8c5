"""The two algorithms of `cpu.py` in Triton: the elimination for sums, and Chu-Liu-Edmonds for the best tree.

The elimination is in log space. It takes the word with the strongest arc first, so no pivot is 0 unless Z is. Words
stay in their places, and `left` holds the step at which each one is eliminated. For the best tree, a node's incoming
arcs are one vector, and so is each list.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from structeg.kernels.tiles import NEVER, Pointer, Scalar, Task, Tile, add, exp, fill, finite, flag, plus, total
from structeg.structures.arcs.by_triton import Method, register
from structeg.structures.backends.programs import single_total
from structeg.structures.spanning.structure import SpanningTree


class _Step(NamedTuple):
    arcs: Pointer  # each arc's value when its head or its dependent is eliminated; their uses lie one table on
    left: Pointer
    m: Scalar  # n + 1
    number: Scalar
    has_root: Scalar  # whether arcs from the root count in the pivot


@triton.jit
def _step(table: Pointer, n: Scalar, number: Scalar, multiroot: Scalar) -> _Step:
    cells = (n + 1) * (n + 1)
    return _Step(table + 2 * cells, table + 4 * cells, n + 1, number, multiroot | (number == n - 1))


@triton.jit
def _notes(step: _Step) -> Pointer:
    """Return where this step's word and its pivot are kept."""
    return step.left + step.m + 2 * step.number


@triton.jit
def _remains(step: _Step, word: Tile) -> Tile:
    """Return whether a word remains at the start of this step. The root always does."""
    return flag(tl.load(step.left + word, word < step.m, -1.0) >= step.number)


@triton.jit
def _in_pivot(step: _Step, h: Tile, d: Tile, TASK: tl.constexpr) -> Tile:
    inside = _remains(step, d) & _remains(step, h) & (h != d) & ((h > 0) | step.has_root)
    return tl.load(step.arcs + d * step.m + h, inside, NEVER)


@triton.jit
def _pivot_terms(given: tl.tuple, h: Tile, column: Tile, TASK: tl.constexpr) -> Tile:
    step, k = given
    return _in_pivot(step, h, k, TASK)


@triton.jit
def _strongest(step: _Step, TASK: tl.constexpr) -> Scalar:
    MAX: tl.constexpr = Task(False, False, False, False, False, TASK.double, False, TASK.rows, TASK.columns)
    best = tl.full([], NEVER, tl.float64)
    word = tl.zeros([], tl.int32)
    for first in range(0, step.m, TASK.columns):
        d = first + tl.arange(0, TASK.columns)
        tops = total(_in_pivot, step, step.m, d, TASK.rows, MAX)
        top = tl.max(tops, 0)
        word = tl.where(top > best, tl.min(tl.where(tops == top, d, step.m), 0), word)
        best = tl.maximum(best, top)
    return word


@triton.jit
def _through(step: _Step, k: Scalar, pivot: Scalar, d: Tile, h: Tile) -> tl.tuple:
    """Return what word k's elimination adds to arcs[d, h], and which of those go on."""
    goes_on = _remains(step, d) & (d != k) & (d > 0)
    may_head = _remains(step, h) & (h != k)
    shares = tl.load(step.arcs + k * step.m + h, may_head, NEVER) - finite(pivot)
    return tl.load(step.arcs + d * step.m + k, goes_on, NEVER) + shares, goes_on & may_head & (h != d)


@triton.jit
def _eliminate(table: Pointer, n: Scalar, multiroot: Scalar, TASK: tl.constexpr, _: tl.constexpr) -> Scalar:
    m = n + 1
    for first in range(0, m * m, 1024):
        place = first + tl.arange(0, 1024)
        tl.store(table + 2 * m * m + place, tl.load(table + place, place < m * m), place < m * m)
    fill(table + 4 * m * m, m, 2.0**30)
    tl.debug_barrier()
    value = tl.zeros([], tl.float64)
    for number in range(n):
        step = _step(table, n, number, multiroot)
        k = _strongest(step, TASK)
        pivot = single_total(_pivot_terms, (step, k), m, TASK)
        value += pivot
        tl.debug_barrier()
        tl.store(step.left + k, number)
        tl.store(_notes(step), k)
        tl.store(_notes(step) + 1, pivot)
        tl.debug_barrier()
        for first_d in range(0, m, TASK.rows):
            for first_h in range(0, m, TASK.columns):
                d = first_d + tl.arange(0, TASK.rows)[:, None]
                h = first_h + tl.arange(0, TASK.columns)[None, :]
                terms, inside = _through(step, k, pivot, d, h)
                before = tl.load(step.arcs + d * m + h, inside, NEVER)
                tl.debug_barrier()
                tl.store(step.arcs + d * m + h, plus(before, terms, TASK), inside)
        tl.debug_barrier()
    return value


@triton.jit
def _part(arcs: Pointer, m: Scalar, terms: Tile, inside: Tile, TASK: tl.constexpr) -> Tile:
    """Return the use of these terms of the arcs."""
    used = tl.load(arcs + m * m, inside, 0.0)
    return used * exp(tl.where(inside, terms, NEVER) - finite(tl.load(arcs, inside, 0.0)), TASK)


@triton.jit
def _derive(table: Pointer, n: Scalar, multiroot: Scalar, TASK: tl.constexpr, _: tl.constexpr) -> None:
    """Differentiate `_eliminate`, word by word in the opposite order."""
    m = n + 1
    for back in range(n):
        step = _step(table, n, n - 1 - back, multiroot)
        uses = step.arcs + m * m
        k = tl.load(_notes(step)).to(tl.int32)
        pivot = tl.load(_notes(step) + 1)
        rest = tl.full([], 1.0, tl.float64)  # the use of the pivot
        for first_d in range(0, m, TASK.rows):
            for first_h in range(0, m, TASK.columns):
                d = first_d + tl.arange(0, TASK.rows)[:, None]
                h = first_h + tl.arange(0, TASK.columns)[None, :]
                terms, inside = _through(step, k, pivot, d, h)
                parts = _part(step.arcs + d * m + h, m, terms, inside, TASK)
                add(uses + d * m + k, tl.sum(parts, 1)[:, None])
                add(uses + k * m + h, tl.sum(parts, 0)[None, :])
                rest -= tl.sum(parts)
        for first in range(0, m, TASK.columns):
            head = first + tl.arange(0, TASK.columns)
            add(uses + k * m + head, rest * exp(_in_pivot(step, head, k, TASK) - pivot, TASK))
        tl.debug_barrier()
    for first in range(0, m * m, 1024):
        place = first + tl.arange(0, 1024)
        fits = place < m * m
        marginals = _part(table + 2 * m * m + place, m, tl.load(table + place, fits, NEVER), fits, TASK)
        tl.store(table + m * m + place, tl.maximum(marginals, 0.0), fits)


@triton.jit
def _at(vector: Tile, index: Scalar) -> Scalar:
    return tl.sum(tl.where(tl.arange(0, vector.shape[0]) == index, vector, 0), 0)


@triton.jit
def _with(vector: Tile, index: Scalar, value: Scalar) -> Tile:
    return tl.where(tl.arange(0, vector.shape[0]) == index, value, vector)


@triton.jit
def _layout(table: Pointer, m: Scalar) -> tl.tuple:
    """Return the gains and the entries, each [node, head word], and the heads that were found."""
    gains = table + 2 * m * m
    return gains, gains + 2 * m * m, gains + 4 * m * m


@triton.jit
def _arcs_into(table: Pointer, m: Scalar, node: Scalar, h: Tile) -> tl.tuple:
    """Return, by head, what the arc into a node gains and the word that it enters."""
    gains, entries, _ = _layout(table, m)
    is_word = node < m
    gain = tl.load(tl.where(is_word, table, gains) + node * m + h, h < m, NEVER)
    return gain, tl.where(is_word, node, tl.load(entries + node * m + h, h < m, 0.0).to(tl.int32))


@triton.jit
def _contract(table: Pointer, n: Scalar, multiroot: Scalar, TASK: tl.constexpr, WORDS: tl.constexpr) -> Scalar:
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
def _heads(table: Pointer, n: Scalar, newest: Scalar, cycles: Tile, sources: Tile, h: Tile) -> Tile:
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
def _indicate(table: Pointer, n: Scalar, multiroot: Scalar, TASK: tl.constexpr, WORDS: tl.constexpr) -> None:
    """Write the indicator of the heads that `_contract` has found."""
    m = n + 1
    d = tl.arange(0, WORDS)
    _, _, heads = _layout(table, m)
    is_word = (d > 0) & (d < m)
    tl.store(table + m * m + d * m + tl.load(heads + d, is_word, 0.0).to(tl.int32), 1.0, is_word)


def _method(width: int, task: Task) -> Method:
    if task.summed:
        return Method(_eliminate, _derive, tables=4)
    return Method(_contract, _indicate, 5, max(1 << width.bit_length(), task.columns))


register(SpanningTree, _method)
