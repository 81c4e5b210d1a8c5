"""Small structures, each with a list of all its labellings that shares no code or recursion with the package.

A case has `inputs` (tensors), `build(inputs, backend)`, and `listing(inputs, row)`: every labelling with its score,
which autograd can differentiate. `cost(gold, other)` counts mistakes from the labels alone.
"""

import functools
import itertools
import math

import torch

import structeg

NONE = -100


def _random(generator, *shape):
    return torch.randn(*shape, generator=generator, dtype=torch.float64)


class Case:
    backends = ("reference",)
    batch = 3

    def __init__(self, seed=0, forbid=0.0, scale=1.0, **options):
        self.__dict__.update(options)
        generator = torch.Generator().manual_seed(seed)
        self.inputs = [_random(generator, *shape) * scale for shape in self.shapes()]
        for part in self.inputs:
            part[torch.rand(part.shape, generator=generator) < forbid] = -math.inf

    def cost_in(self, row, gold, other):
        return self.cost(gold, other)


class Chain(Case):
    backends = ("reference", "numba", "shallow", "matmul", "triton")
    labels, steps = 3, ()
    mask = torch.tensor([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 1, 0]]).bool()

    def shapes(self):
        k = self.labels
        return [(3, self.mask.shape[1], k), (*self.steps, k, k), (k,), (3, k)]

    def build(self, inputs, backend=None):
        emissions, transitions, start, end = inputs
        return structeg.LinearChain(
            emissions, transitions, self.mask.to(start.device), None, start, end, backend=backend
        )

    def listing(self, inputs, row):
        emissions, transitions, start, end = inputs
        places = self.mask[row].nonzero()[:, 0].tolist()
        for path in itertools.product(range(self.labels), repeat=len(places)):
            labels = torch.full(self.mask[row].shape, NONE)
            labels[places] = torch.tensor(path)
            score = start[path[0]] + end[row, path[-1]] + sum(emissions[row, t, y] for t, y in zip(places, path))
            for t, a, b in zip(places[1:], path, path[1:]):
                score = score + transitions[(row, t - 1)[: len(self.steps)]][a, b]
            yield labels, score

    def cost(self, gold, other):
        return int((gold != other).sum())


@functools.cache
def bracketings(first, last):
    """All binary trees, as lists of (first, last, split or None)."""
    if first == last:
        return [[(first, last, None)]]
    return [
        [(first, last, k), *a, *b]
        for k in range(first, last)
        for a in bracketings(first, k)
        for b in bracketings(k + 1, last)
    ]


def _chart(width, spans, symbols):
    labels = torch.full((width, width), NONE)
    for (i, j, _), symbol in zip(spans, symbols):
        labels[i, j] = symbol
    return labels


class Tree(Case):
    backends = ("reference", "numba", "shallow", "triton")
    labels, empty, lengths = 2, None, (4, 2, 1)

    def shapes(self):
        return [(3, self.lengths[0], self.lengths[0], self.labels)]

    def build(self, inputs, backend=None):
        return structeg.SpanTree(inputs[0], list(self.lengths), self.empty, backend=backend)

    def listing(self, inputs, row):
        for spans in bracketings(0, self.lengths[row] - 1):
            lefts = {(i, k) for i, _, k in spans if k is not None and k > i}
            for symbols in itertools.product(range(self.labels), repeat=len(spans)):
                if not any(symbol == self.empty and span[:2] in lefts for span, symbol in zip(spans, symbols)):
                    first, last, _ = map(list, zip(*spans))
                    yield _chart(self.lengths[0], spans, symbols), inputs[0][row, first, last, list(symbols)].sum()

    def cost(self, gold, other):
        a, b = (
            {(i, j, int(y[i, j])) for i, j in (y >= 0).nonzero().tolist() if y[i, j] != self.empty}
            for y in (gold, other)
        )
        return len(b - a) if self.empty is None else len(a ^ b)


class Grammar(Case):
    backends = ("reference", "numba", "matmul", "triton")
    lengths, anchored, sparse, tags = (4, 2, 1), False, False, 1

    def shapes(self):
        size, width = 2 + self.tags, self.lengths[0]
        self.rules = [
            r for r in itertools.product(range(2), range(size), range(size)) if not self.sparse or sum(r) % 5 != 3
        ]
        self.rules = self.rules[::-1] if self.sparse else self.rules
        shapes = [(3, width, self.tags), (len(self.rules),) if self.sparse else (3, 2, size, size), (size,)]
        return shapes + [(3, width, width, 2), (3, width - 1, 2)] * self.anchored

    def build(self, inputs, backend=None):
        index = torch.tensor(self.rules, device=inputs[0].device) if self.sparse else None
        return structeg.WCFG(*inputs[:3], list(self.lengths), *inputs[3:], rule_index=index, backend=backend)

    def listing(self, inputs, row):
        terminals, rules, roots, *anchors = inputs
        for spans in bracketings(0, self.lengths[row] - 1):
            choices = [range(2, 2 + self.tags) if k is None else range(2) for _, _, k in spans]
            for symbols in itertools.product(*choices):
                at, score = {span[:2]: symbol for span, symbol in zip(spans, symbols)}, roots[symbols[0]]
                for i, j, k in spans:
                    if k is None:
                        score = score + terminals[row, i, at[i, j] - 2]
                        continue
                    if (rule := (at[i, j], at[i, k], at[k + 1, j])) not in self.rules:
                        break
                    score = score + (rules[self.rules.index(rule)] if self.sparse else rules[row][rule])
                    score = score + (anchors[0][row, i, j, rule[0]] + anchors[1][row, k, rule[0]] if anchors else 0)
                else:
                    yield _chart(self.lengths[0], spans, symbols), score

    def cost(self, gold, other):
        return int(((other >= 0) & (other != gold)).sum())


class Field(Case):
    sizes, cliques = (2, 3, 2, 2, 2), ((1, 0), (1, 2, 3), (3, 0), (2,), (4,), (0, 2))

    def shapes(self):
        return [(3,) * (n != 2) + tuple(self.sizes[v] for v in clique) for n, clique in enumerate(self.cliques)]

    def build(self, inputs, backend=None):
        return structeg.MarkovField(self.cliques, inputs)

    def listing(self, inputs, row):
        for y in itertools.product(*map(range, self.sizes)):
            tables = [table[row] if table.dim() > len(c) else table for table, c in zip(inputs, self.cliques)]
            yield torch.tensor(y), sum(table[tuple(y[v] for v in c)] for table, c in zip(tables, self.cliques))

    cost = Chain.cost


class Classes(Case):
    def shapes(self):
        return [(3, 4)]

    def build(self, inputs, backend=None):
        return structeg.Multiclass(inputs[0])

    def listing(self, inputs, row):
        return ((torch.tensor(k), inputs[0][row, k]) for k in range(4))

    cost = Chain.cost


class Segments(Case):
    backends = ("reference", "numba", "triton")
    lengths = (5, 3, 2)

    def shapes(self):
        return [(3, 4, 4, 2, 2)]

    def build(self, inputs, backend=None):
        return structeg.SemiMarkov(inputs[0], list(self.lengths), backend=backend)

    @staticmethod
    def edges(labels):
        ends = [(t, y) for t, y in enumerate(labels.tolist()) if y >= 0]
        return {(s, t - s, y, x) for (s, x), (t, y) in itertools.pairwise(ends)}

    def listing(self, inputs, row):
        n = self.lengths[row]
        for y in itertools.product((0, 1), *[(NONE, 0, 1)] * (n - 2), (0, 1)):
            labels = torch.tensor([*y, *[NONE] * (5 - n)])
            if all(edge[1] < 4 for edge in self.edges(labels)):
                yield labels, sum(inputs[0][row][edge] for edge in self.edges(labels))

    def cost(self, gold, other):
        return len(self.edges(other) - self.edges(gold))


def is_tree(heads, projective):
    def above(word):
        seen = []
        while word and word not in seen:
            seen.append(word)
            word = heads[word - 1]
        return [*seen, word]

    words = range(1, len(heads) + 1)
    inside = ((h, between) for d, h in zip(words, heads) for between in range(min(d, h) + 1, max(d, h)))
    return all(above(word)[-1] == 0 for word in words) and (
        not projective or all(h in above(between) for h, between in inside)
    )


class Arcs(Case):
    backends = ("reference", "numba", "triton")
    lengths, multiroot, relations, projective = (4, 3, 1), False, (), True

    def shapes(self):
        return [(3, self.lengths[0], self.lengths[0], *self.relations)]

    def build(self, inputs, backend=None):
        kind = structeg.DependencyTree if self.projective else structeg.SpanningTree
        return kind(inputs[0], list(self.lengths), self.multiroot, backend=backend)

    def listing(self, inputs, row):
        n = self.lengths[row]
        for heads in itertools.product(range(n + 1), repeat=n):
            if is_tree(heads, self.projective) and (self.multiroot or heads.count(0) == 1):
                for names in itertools.product(*[range(*self.relations or (1,))] * n):
                    labels = torch.tensor([*zip(heads, names), *[(NONE, NONE)] * (self.lengths[0] - n)])
                    arcs = [
                        (h - 1 if h else d, d, name)[: 2 + len(self.relations)]
                        for d, (h, name) in enumerate(zip(heads, names))
                    ]
                    yield labels if self.relations else labels[:, 0], sum(inputs[0][row][arc] for arc in arcs)

    def cost(self, gold, other):
        return int((gold != other).view(len(gold), -1).any(1).sum())


class SparseChain(Chain):
    backends = ("reference", "numba")
    index = ((2, 0), (0, 0), (1, 2), (0, 1), (2, 1), (1, 1), (0, 2))

    def shapes(self):
        return [(3, 4, 3), (len(self.index),), (3,), (3, 3)]

    def build(self, inputs, backend=None):
        emissions, transitions, start, end = inputs
        index, mask = torch.tensor(self.index, device=start.device), self.mask.to(start.device)
        return structeg.LinearChain.from_sparse(emissions, transitions, index, mask, None, start, end, backend=backend)

    def listing(self, inputs, row):
        dense = torch.zeros(3, 3).double().index_put(tuple(torch.tensor(self.index).T), inputs[1])
        for labels, score in super().listing([inputs[0], dense, *inputs[2:]], row):
            if set(itertools.pairwise(labels[labels >= 0].tolist())) <= set(self.index):
                yield labels, score


class SpanSegments(Case):
    backends = ("reference", "numba", "triton")
    lengths = (4, 3, 1)

    def shapes(self):
        return [(3, 4, 3, 2), (2, 2)]

    def build(self, inputs, backend=None):
        return structeg.SemiMarkov.from_spans(*inputs, list(self.lengths), backend=backend)

    def segments(self, labels, n):
        starts = [t for t in range(n) if labels[t] >= 0]
        return [(t, end - t - 1, int(labels[t])) for t, end in itertools.pairwise([*starts, n])]

    def listing(self, inputs, row):
        n = self.lengths[row]
        for y in itertools.product((0, 1), *[(NONE, 0, 1)] * (n - 1)):
            segments = self.segments(y, n)
            if all(extent < 3 for _, extent, _ in segments):
                moves = sum(inputs[1][a[2], b[2]] for a, b in itertools.pairwise(segments))
                yield torch.tensor([*y, *[NONE] * (4 - n)]), sum(inputs[0][row][s] for s in segments) + moves

    def cost_in(self, row, gold, other):
        wrong = set(self.segments(other, self.lengths[row])) - set(self.segments(gold, self.lengths[row]))
        return sum(extent + 1 for _, extent, _ in wrong)


class Nested(Case):
    backends = ("reference", "numba", "triton")
    lengths, widest, labels, flat = (4, 3, 1), 3, 1, False

    def shapes(self):
        return [(3, self.lengths[0], self.widest, self.labels)]

    def build(self, inputs, backend=None):
        return structeg.NestedSpans(
            inputs[0], list(self.lengths), flat=self.flat, missed_cost=2.5, wrong_cost=0.75, backend=backend
        )

    def listing(self, inputs, row):
        n = self.lengths[row]
        places = [(i, e) for i in range(n) for e in range(self.widest) if i + e < n]
        for symbols in itertools.product((NONE, *range(self.labels)), repeat=len(places)):
            spans = [(i, e, k) for (i, e), k in zip(places, symbols) if k >= 0]
            pairs = itertools.permutations(spans, 2)
            if not any(i <= j <= i + e if self.flat else i < j <= i + e < j + f for (i, e, _), (j, f, _) in pairs):
                labels = torch.full((self.lengths[0], self.widest), NONE)
                for i, e, k in spans:
                    labels[i, e] = k
                yield labels, sum((inputs[0][row][span] for span in spans), inputs[0][row, :0].sum())

    def cost(self, gold, other):
        differs = gold != other
        return 2.5 * int((differs & (gold >= 0)).sum()) + 0.75 * int((differs & (other >= 0)).sum())


class Grid(Case):
    backends = ("reference", "numba", "triton")
    lengths, other_lengths = (3, 2, 1), (4, 2, 3)

    def shapes(self):
        return [(3, 3, 4, 3)]

    def build(self, inputs, backend=None):
        return structeg.Alignment(inputs[0], list(self.lengths), list(self.other_lengths), backend=backend)

    def listing(self, inputs, row):
        last = self.lengths[row] - 1, self.other_lengths[row] - 1
        for steps in (path for n in range(sum(last) + 1) for path in itertools.product(range(3), repeat=n)):
            cells = [(0, 0, 1)]
            for step in steps:
                cells.append((cells[-1][0] + (step > 0), cells[-1][1] + (step < 2), step))
            if cells[-1][:2] == last:
                labels = torch.full((3, 4), NONE)
                for i, j, step in cells:
                    labels[i, j] = step
                yield labels, sum(inputs[0][row][cell] for cell in cells)

    cost = Grammar.cost


_ON_CPU = "reference", "numba"
CASES = {
    "chain": Chain,
    "chain by row": functools.partial(Chain, steps=(3,), backends=(*_ON_CPU, "shallow")),
    "chain by step": functools.partial(Chain, steps=(3, 3), backends=("reference", "numba", "shallow", "triton")),
    "chain of 17 labels": functools.partial(
        Chain, labels=17, mask=torch.tensor([[1, 1], [0, 1], [1, 0]]).bool(), backends=(*_ON_CPU, "shallow", "matmul")
    ),
    "tree": Tree,
    "tree with empty": functools.partial(Tree, empty=1),
    "tree of 3 labels": functools.partial(Tree, labels=3, empty=0, lengths=(3, 1, 2), backends=(*_ON_CPU, "shallow")),
    "grammar": functools.partial(Grammar, tags=2, lengths=(3, 2, 1)),
    "grammar of 5 words": functools.partial(Grammar, lengths=(5, 4, 3), backends=(*_ON_CPU, "matmul")),
    "anchored grammar": functools.partial(Grammar, anchored=True, backends=(*_ON_CPU, "matmul")),
    "sparse grammar": functools.partial(Grammar, anchored=True, sparse=True, backends=("reference", "numba", "triton")),
    "field": Field,
    "classes": Classes,
    "segments": Segments,
    "arcs": Arcs,
    "labelled arcs": functools.partial(Arcs, multiroot=True, relations=(2,), lengths=(3, 2, 1)),
    "spanning arcs": functools.partial(Arcs, projective=False),
    "labelled spanning arcs": functools.partial(
        Arcs, projective=False, multiroot=True, relations=(2,), lengths=(3, 2, 1)
    ),
    "sparse chain": SparseChain,
    "segments from spans": SpanSegments,
    "nested spans": Nested,
    "nested spans of 2 labels": functools.partial(Nested, lengths=(3, 1, 2), widest=2, labels=2, backends=_ON_CPU),
    "flat spans": functools.partial(Nested, lengths=(3, 1, 2), labels=2, flat=True),
    "alignment": Grid,
}
