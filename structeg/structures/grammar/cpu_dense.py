"""Inside-outside and CKY for dense rules without split scores, as `backends/on_cpu.py` describes the kernels.

    pairs(B, C) = ⊕_split left(B) ⊗ right(C)        inner(A) = ⊕_{B,C} pairs(B, C) ⊗ rules(A, B, C)

The second is one product of matrices for all the spans of a width. A child of one word is a preterminal and any other a
nonterminal, so the rules fall into four blocks. A chart is [last − first, first, symbol]. In `REAL` each span's vector
is divided by its largest entry. A row for which underflow could matter gets the value +inf, and is left to `cpu.py`.
"""

import math
from typing import NamedTuple

import numpy as np

from structeg.arrays import Array
from structeg.kernels.jit import allocating, helper, inline, kernel
from structeg.kernels.semirings import LOG, MAX, REAL, choose, times, zero
from structeg.kernels.simd import LANES, Vector, above, load, maximum, splat, store, total, where
from structeg.kernels.vectors import (
    NEVER,
    add_to,
    aligned,
    combine,
    exp,
    fill,
    load_scores,
    multiply,
    padded,
    peak,
    store_scores,
)
from structeg.structures.grammar.cpu import Potentials, is_row_sound

_LEAST = 1e-50  # While no factor above 0 is below this, no product of five underflows.


class Block(NamedTuple):
    """A block holds the rules with one kind of left child and one kind of right child."""

    left_is_word: bool
    right_is_word: bool
    lefts: int  # the number of symbols of that kind
    rights: int
    rules: Array  # [B · padded rights + C, A]
    pairs: Array  # [first, B · padded rights + C]


class Workspace(NamedTuple):
    blocks: tuple[Block, Block, Block, Block]
    chart: Array
    inner: Array  # the chart without the spans' own scores and divisors
    scales: Array  # [last − first, first]: the logarithms of the divisors
    weights: Array  # [last − first, first, split]: the children's divisors, over the largest such
    product: Array  # [first, A]
    roots: Array


@allocating
def _block(left_is_word: bool, right_is_word: bool, width: int, count: int, tags: int) -> Block:
    lefts = tags if left_is_word else count
    rights = tags if right_is_word else count
    size = lefts * padded(rights)
    return Block(left_is_word, right_is_word, lefts, rights, aligned(size, padded(count)), aligned(width, size))


@allocating
def _workspace(width: int, count: int, tags: int) -> Workspace:
    blocks = (
        _block(False, False, width, count, tags),
        _block(False, True, width, count, tags),
        _block(True, False, width, count, tags),
        _block(True, True, width, count, tags),
    )
    size = padded(max(count, tags))
    charts = aligned(2 * width * width, size).reshape((2, width, width, size))
    return Workspace(
        blocks,
        charts[0],
        charts[1],
        np.zeros((width, width)),
        np.zeros((width, width, width)),
        aligned(width, padded(count)),
        aligned(1, size),
    )


@inline
def _splits(block: Block, w: int) -> tuple[int, int]:
    """Return the range of left children's extents, last − first, with which this block serves."""
    begin = max(0 if block.left_is_word else 1, w - 1 if block.right_is_word else 0)
    return begin, min(1 if block.left_is_word else w, w if block.right_is_word else w - 1)


@inline
def _symbol(is_word: bool, count: int, number: int) -> int:
    return count + number if is_word else number


@inline
def _rule_number(block: Block, count: int, symbols: int, a: int, b: int, c: int) -> int:
    return (a * symbols + _symbol(block.left_is_word, count, b)) * symbols + _symbol(block.right_is_word, count, c)


@inline
def _is_faint(x: Vector, scores: Vector) -> bool:
    """Return whether a factor is below the least, though its score is not −inf."""
    return above(_LEAST, x) & above(scores, NEVER) != 0


@helper
def _exponentiate(matrix: Array, top: float) -> float:
    """Exponentiate the matrix less `top`, in place. Return `top`, or +inf if a factor is faint."""
    top = top if top > NEVER else 0.0
    faint = False
    for row in range(len(matrix)):
        for k in range(0, matrix.shape[1], LANES):
            scores = load(matrix, (row, k))
            store(matrix, (row, k), exp(scores - top))
            faint |= _is_faint(load(matrix, (row, k)), scores)
    return math.inf if faint else top


@helper
def _read_vector(semiring: int, scores: Array, out: Array) -> float:
    """Read scores into the one row of `out`. Return the log of its divisor, or +inf if a factor is faint."""
    for k in range(0, out.shape[1], LANES):
        store(out, (0, k), load_scores(scores, (k,), len(scores) - k) if k < len(scores) else splat(NEVER))
    return _exponentiate(out, peak(out, 0, 1)) if semiring == REAL else 0.0


@helper
def _read_rules(semiring: int, rules: Array, count: int, symbols: int, work: Workspace) -> float:
    """Read the rules into the blocks. Return the log of their divisor, or +inf if a factor is faint."""
    top = NEVER
    for block in work.blocks:
        fill(block.rules, 0, len(block.rules), NEVER)
        for b in range(block.lefts):
            for a in range(count):
                number = _rule_number(block, count, symbols, a, b, 0)
                for c in range(block.rights):
                    block.rules[b * padded(block.rights) + c, a] = rules[number + c]
        top = max(top, peak(block.rules, 0, len(block.rules)))
    shift = NEVER
    for block in work.blocks:
        shift = max(shift, _exponentiate(block.rules, top) if semiring == REAL else 0.0)
    return shift


@helper
def _pairs(semiring: int, block: Block, w: int, i: int, work: Workspace) -> None:
    begin, end = _splits(block, w)
    chart = work.chart
    for b in range(block.lefts):
        for k in range(0, block.rights, LANES):
            pairs = splat(zero(semiring))
            for a in range(begin, end):
                right = load(chart, (w - 1 - a, i + a + 1, k))
                if semiring == REAL:
                    pairs += right * (chart[a, i, b] * work.weights[w, i, a])
                else:
                    pairs = maximum(right + chart[a, i, b], pairs)
            store(block.pairs, (i, b * padded(block.rights) + k), pairs)


@helper
def _best_products(left: Array, right: Array, out: Array) -> None:
    """Set out = left @ right in the max semiring."""
    for k in range(0, right.shape[1], LANES):
        for row in range(0, len(left), 2):
            other = min(row + 1, len(left) - 1)
            a = b = splat(NEVER)
            for i in range(len(right)):
                shared = load(right, (i, k))
                a = maximum(shared + left[row, i], a)
                b = maximum(shared + left[other, i], b)
            store(out, (row, k), a)
            store(out, (other, k), b)


@helper
def _weigh_splits(n: int, w: int, work: Workspace) -> bool:
    """Set the weights, and the scales to their divisors. False if a weight is faint."""
    scales = work.scales
    for i in range(n - w):
        top = NEVER
        for a in range(w):
            top = max(top, scales[a, i] + scales[w - 1 - a, i + a + 1])
        scales[w, i] = top
        for a in range(w):
            scale = scales[a, i] + scales[w - 1 - a, i + a + 1]
            work.weights[w, i, a] = math.exp(scale - top) if scale > NEVER else 0.0
            if scale > NEVER and work.weights[w, i, a] < _LEAST:
                return False
    return True


@helper
def _rescale(w: int, i: int, work: Workspace) -> bool:
    """Divide a span's vector by its largest entry. Return False if an entry is faint."""
    vectors = work.chart[w]
    top = peak(vectors, i, i + 1)
    work.scales[w, i] += math.log(top)
    if top:
        for k in range(0, vectors.shape[1], LANES):
            vector = load(vectors, (i, k)) * (1 / top)
            store(vectors, (i, k), vector)
            if above(vector, 0.0) & above(_LEAST, vector):
                return False
    return True


@helper
def _inside(semiring: int, given: Potentials, row: int, n: int, work: Workspace) -> float:
    """Run the inside pass and return the total, whose terms are left in `work.roots`."""
    terminals, rules, roots, spans, _ = given
    count = spans.shape[3]
    chart = work.chart
    rule_shift = _read_rules(semiring, rules[row % len(rules)], count, count + terminals.shape[2], work)
    for i in range(n):
        work.scales[0, i] = _read_vector(semiring, terminals[row % len(terminals), i], chart[0, i : i + 1])
        if max(rule_shift, work.scales[0, i]) == math.inf:
            return math.inf
    for w in range(1, n):
        if semiring == REAL and not _weigh_splits(n, w, work):
            return math.inf
        fill(work.inner[w], 0, n - w, zero(semiring))
        for block in work.blocks:
            begin, end = _splits(block, w)
            if begin >= end:
                continue
            for i in range(n - w):
                _pairs(semiring, block, w, i, work)
            if semiring == REAL:
                multiply(block.pairs[: n - w], block.rules, work.product)
            else:
                _best_products(block.pairs[: n - w], block.rules, work.product)
            for i in range(n - w):
                for k in range(0, count, LANES):
                    found = load(work.product, (i, k))
                    so_far = load(work.inner, (w, i, k))
                    store(work.inner, (w, i, k), found + so_far if semiring == REAL else maximum(found, so_far))
        for i in range(n - w):
            shift = _read_vector(semiring, spans[row % len(spans), i, i + w], chart[w, i : i + 1])
            for k in range(0, count, LANES):
                store(chart, (w, i, k), times(semiring, load(chart, (w, i, k)), load(work.inner, (w, i, k))))
            work.scales[w, i] += shift + rule_shift
            if semiring == REAL and (shift == math.inf or not _rescale(w, i, work)):
                return math.inf
    row_roots = roots[row % len(roots)]
    shift = _read_vector(semiring, row_roots[:count] if n > 1 else row_roots[count:], work.roots)
    mass = splat(0.0)
    for k in range(0, work.roots.shape[1], LANES):
        store(work.roots, (0, k), times(semiring, load(work.roots, (0, k)), load(chart, (n - 1, 0, k))))
        mass += load(work.roots, (0, k))
    if semiring == MAX:
        return peak(work.roots, 0, 1)
    return shift if shift == math.inf else math.log(total(mass)) + shift + work.scales[n - 1, 0]


@helper
def _share_pairs(block: Block, n: int, w: int, work: Workspace, uses: Array) -> None:
    """Hand the derivatives by the pairs, which `block.pairs` holds, on to the children."""
    begin, end = _splits(block, w)
    chart = work.chart
    for i in range(n - w):
        for a in range(begin, end):
            for k in range(0, block.rights, LANES):
                place = (w - 1 - a, i + a + 1, k)
                right = load(chart, place) * work.weights[w, i, a]
                used = splat(0.0)
                for b in range(block.lefts):
                    share = load(block.pairs, (i, b * padded(block.rights) + k)) * right * chart[a, i, b]
                    uses[a, i, b] += total(share)
                    used += share
                add_to(uses, place, used)


@allocating
def _outside(n: int, count: int, work: Workspace, uses: Array, rule_uses: Array) -> None:
    """Fill the chart `uses`, which comes with the root's marginals, and write those of the rules."""
    tags = work.blocks[3].lefts
    flipped = [aligned(count, len(block.rules)) for block in work.blocks]
    sums = [aligned(len(block.rules), padded(count)) for block in work.blocks]
    product = aligned(max(count, tags) * padded(max(count, tags)), padded(count))
    for number in range(4):
        rules = work.blocks[number].rules
        for r in range(len(rules)):
            for a in range(count):
                flipped[number][a, r] = rules[r, a]
    for w in range(n - 1, 0, -1):
        for i in range(n - w):
            for k in range(0, count, LANES):
                inner = load(work.inner, (w, i, k))
                store(work.product, (i, k), where(above(inner, 0.0), load(uses, (w, i, k)) / inner, 0.0))
        for number in range(4):
            block = work.blocks[number]
            begin, end = _splits(block, w)
            if begin >= end:
                continue
            for i in range(n - w):
                _pairs(REAL, block, w, i, work)
            multiply(block.pairs[: n - w].T, work.product, product)
            combine(sums[number], 1.0, product, 1.0, sums[number])
            multiply(work.product[: n - w, :count], flipped[number], block.pairs)
            _share_pairs(block, n, w, work, uses)
    for number in range(4):
        block = work.blocks[number]
        found = sums[number]
        for b in range(block.lefts):
            for a in range(count):
                first_rule = _rule_number(block, count, count + tags, a, b, 0)
                for c in range(block.rights):
                    r = b * padded(block.rights) + c
                    rule_uses[first_rule + c] = found[r, a] * block.rules[r, a]


@kernel
def marginals(begin: int, end: int, layout: tuple[Array], given: Potentials, values: Array, out: Potentials) -> None:
    _, width, tags = given[0].shape
    count = given[3].shape[3]
    work = _workspace(width, count, tags)
    for b in range(begin, end):
        n = layout[0][b]
        if n == 0:
            continue
        value = values[b] = _inside(REAL, given, b, n, work) if is_row_sound(given, b, n) else math.nan
        if not (len(out[0]) and NEVER < value < math.inf):
            continue
        uses = np.zeros(work.chart.shape)
        mass = 0.0
        for symbol in range(work.roots.shape[1]):
            mass += work.roots[0, symbol]
        for symbol in range(count if n > 1 else tags):
            out[2][b, _symbol(n == 1, count, symbol)] = uses[n - 1, 0, symbol] = work.roots[0, symbol] / mass
        _outside(n, count, work, uses, out[1][b])
        for i in range(n):
            for k in range(0, tags, LANES):
                store_scores(out[0], (b, i, k), load(uses, (0, i, k)), tags - k)
            for j in range(i + 1, n):
                for k in range(0, count, LANES):
                    store_scores(out[3], (b, i, j, k), load(uses, (j - i, i, k)), count - k)


@helper
def _expand(
    semiring: int, i: int, w: int, count: int, work: Workspace, uniforms: Array, terms: Array, labels: Array
) -> None:
    """Label a span's children. The first uniform number chooses their symbols, and the second the split."""
    parent = labels[i, i + w]
    chart = work.chart
    size = 0
    for block in work.blocks:
        begin, end = _splits(block, w)
        if begin < end:
            _pairs(semiring, block, w, i, work)
            for r in range(len(block.rules)):
                terms[size + r] = times(semiring, block.pairs[i, r], block.rules[r, parent])
            size += len(block.rules)
    chosen = choose(semiring, terms[:size], uniforms[0])
    for block in work.blocks:
        begin, end = _splits(block, w)
        if begin >= end:
            continue
        if chosen < len(block.rules):
            b, c = divmod(chosen, padded(block.rights))
            for a in range(begin, end):
                children = times(semiring, chart[a, i, b], chart[w - 1 - a, i + a + 1, c])
                terms[a - begin] = children * work.weights[w, i, a] if semiring == REAL else children
            a = begin + choose(semiring, terms[: end - begin], uniforms[1])
            labels[i, i + a] = _symbol(block.left_is_word, count, b)
            labels[i + a + 1, i + w] = _symbol(block.right_is_word, count, c)
            return
        chosen -= len(block.rules)


@kernel
def walks(
    begin: int,
    end: int,
    layout: tuple[Array],
    given: Potentials,
    semiring: int,
    uniforms: Array,
    values: Array,
    labels: Array,
) -> None:
    _, width, tags = given[0].shape
    count = given[3].shape[3]
    work = _workspace(width, count, tags)
    terms = np.empty((padded(count) + padded(tags)) ** 2 + width)
    semiring = REAL if semiring == LOG else MAX
    for b in range(begin, end):
        n = layout[0][b]
        if n == 0:
            continue
        value = values[b] = _inside(semiring, given, b, n, work) if is_row_sound(given, b, n) else math.nan
        if NEVER < value < math.inf:
            for s in range(labels.shape[1]):
                for symbol in range(work.roots.shape[1]):
                    terms[symbol] = work.roots[0, symbol]
                root = choose(semiring, terms[: work.roots.shape[1]], uniforms[b, s, 0])
                labels[b, s, 0, n - 1] = _symbol(n == 1, count, root)
                draw = 1
                for i in range(n):
                    for j in range(n - 1, i, -1):
                        if labels[b, s, i, j] >= 0:
                            _expand(semiring, i, j - i, count, work, uniforms[b, s, draw:], terms, labels[b, s])
                            draw += 2
