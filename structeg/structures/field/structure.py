"""Markov random fields on any graph narrow enough for exact inference, and the order of summing their vertices out."""

import functools
import math
from collections.abc import Sequence
from itertools import combinations
from numbers import Integral
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from structeg.errors import InputError
from structeg.limits import LARGEST_JUNCTION_TREE
from structeg.semirings import Semiring
from structeg.structures.common.checks import IGNORED, check_cost, check_tensor, refuse
from structeg.structures.common.parts import Masks, labels_of, zeros_like
from structeg.structures.contract.base import Structure

Clique = tuple[int, ...]
_WIDEST_COUNTED = 30  # A vertex with more neighbours is too wide in any case, and its fill is slow to count.
_HOPELESS = 2**60  # entries, past which no more is needed to refuse the graph


class JunctionTree(NamedTuple):
    order: list[int]  # of elimination
    width: int
    entries: int  # of all its tables


@functools.lru_cache(256)
def _junction_tree(cliques: tuple[Clique, ...], sizes: tuple[int, ...]) -> JunctionTree:
    """Choose the better order of two: least fill first, and the given numbering, which is best for a grid."""
    return min((_eliminate(cliques, sizes, greedy) for greedy in (False, True)), key=lambda tree: tree.entries)


def _eliminate(cliques: tuple[Clique, ...], sizes: tuple[int, ...], greedy: bool) -> JunctionTree:
    neighbours: dict[int, set[int]] = {vertex: set() for vertex in range(len(sizes))}
    for clique in cliques:
        for vertex in clique:
            neighbours[vertex].update(other for other in clique if other != vertex)

    def fill(vertex: int) -> int:
        """Count the edges that eliminating the vertex adds."""
        if len(neighbours[vertex]) > _WIDEST_COUNTED:
            return len(neighbours[vertex]) ** 2
        return sum(b not in neighbours[a] for a, b in combinations(neighbours[vertex], 2))

    fills = {vertex: fill(vertex) if greedy else 0 for vertex in neighbours}
    order: list[int] = []
    width = entries = 0
    while fills and entries < _HOPELESS:
        vertex = min(fills, key=fills.__getitem__) if greedy else len(order)
        others = neighbours.pop(vertex)
        del fills[vertex]
        order.append(vertex)
        width = max(width, len(others))
        entries += min(sizes[vertex] * math.prod(sizes[other] for other in others), 2**80)
        for other in others:
            neighbours[other] = (neighbours[other] | others) - {other, vertex}
        if greedy:
            affected = others.union(*(neighbours[other] for other in others))
            fills |= {other: fill(other) for other in affected}
    return JunctionTree(order, width, entries)


class Tables(tuple[Tensor, ...]):
    """The tables of a field are one tensor for each clique."""

    def __new__(cls, *tables: Tensor) -> Self:
        return super().__new__(cls, tables)

    def __getnewargs__(self) -> tuple[Tensor, ...]:
        return tuple(self)


class MarkovField(Structure[Tables]):
    """Labellings of V vertices, with score(y) = Σ_c potentials[c][y on clique c].

    Args:
        cliques: tuples of vertices, which count from 0. The whole batch shares them.
        potentials: for each clique a table [B, K₁, K₂, ...], with a dimension for each of its vertices. A table that
            the batch shares may lack B. Vertices may differ in their number of labels.

    Labels are [B,V], and marginals a tuple of tables. The cost is the Hamming distance, and a vertex is charged to the
    first of its smallest cliques.

    >>> field = MarkovField([(0,), (0, 1)], [torch.tensor([[0.0, 1.0]]), torch.eye(2, 3)])
    >>> field.argmax()
    tensor([[1, 1]])
    """

    _operator = "MarkovField"

    def __init__(self, cliques: Sequence[Sequence[int]], potentials: Sequence[Tensor]) -> None:
        self.cliques = _checked_cliques(cliques)
        if isinstance(potentials, Tensor) or len(potentials) != len(self.cliques):
            raise InputError(f"potentials must be a list of {len(self.cliques)} tables, one for each clique")
        sizes: dict[int, int] = {}
        self._batch = next(
            (len(t) for t, c in zip(potentials, self.cliques) if isinstance(t, Tensor) and t.dim() > len(c)), 1
        )
        for number, (clique, table) in enumerate(zip(self.cliques, potentials)):
            shape = [sizes.get(vertex, "K") for vertex in clique]
            like = potentials[0] if number else None
            check_tensor(f"potentials[{number}]", table, "floating-point", like, (self._batch, *shape), shape)
            sizes |= zip(clique, table.shape[-len(clique) :])
        self.sizes = tuple(sizes.get(vertex, 0) for vertex in range(max(sizes) + 1))
        if 0 in self.sizes:
            raise InputError(f"vertex {self.sizes.index(0)} must be in a clique and have at least one label")
        if not torch.compiler.is_compiling():  # There the operator plans it.
            self._plan()
        by_size = sorted(enumerate(self.cliques), key=lambda item: (len(item[1]), item[0]), reverse=True)
        self._homes = {vertex: number for number, clique in by_size for vertex in clique}
        super().__init__(Tables(*potentials))

    def _plan(self) -> list[int]:
        """Return the order of elimination."""
        order, width, entries = _junction_tree(self.cliques, self.sizes)
        if entries * max(self._batch, 1) > LARGEST_JUNCTION_TREE:
            raise InputError(
                f"the graph is too wide for exact inference: its junction tree has a width of at least {width} and "
                f"would need {32 * entries * max(self._batch, 1) / 1e9:.3g} GB or more for a batch of {self._batch}, "
                f"and the limit is {32 * LARGEST_JUNCTION_TREE / 1e9:.3g} GB"
            )
        return order

    @property
    def potentials(self) -> Tables:
        return Tables(*(t.expand(self._batch, *t.shape[-len(c) :]) for t, c in zip(self._scores, self.cliques)))

    def reduce(self, semiring: Semiring) -> Tensor:
        """Run the junction tree's upward pass: multiply the tables that hold a vertex, and sum that vertex out."""
        rank = {vertex: place for place, vertex in enumerate(self._plan())}
        # A table's vertices stand in reverse order of elimination, so the next to go is its last dimension.
        buckets: list[list[tuple[list[int], Tensor]]] = [[] for _ in range(len(rank) + 1)]
        for clique, table in zip(self.cliques, self._unpadded()):
            scope = sorted(clique, key=rank.__getitem__, reverse=True)
            buckets[rank[scope[-1]]].append(
                (scope, semiring.lift(table.permute(0, *(1 + clique.index(v) for v in scope))))
            )
        for bucket in buckets[:-1]:
            scope = sorted(
                {vertex for vertices, _ in bucket for vertex in vertices}, key=rank.__getitem__, reverse=True
            )
            tables = (
                table[(..., *(slice(None) if v in vertices else None for v in scope))] for vertices, table in bucket
            )
            message = semiring.sum(functools.reduce(semiring.times, tables), -1)
            buckets[rank[scope[-2]] if len(scope) > 1 else -1].append((scope[:-1], message))
        return functools.reduce(semiring.times, (table for _, table in buckets[-1]))

    def indicator(self, labels: Tensor) -> Tables:
        return self._indicator(self._checked(labels))

    def _indicator(self, labels: Tensor) -> Tables:
        chosen = [
            self._round(labels[:, v, None] == torch.arange(size, device=labels.device))
            for v, size in enumerate(self.sizes)
        ]
        return Tables(*(functools.reduce(torch.mul, (_along(chosen[v], v, c) for v in c)) for c in self.cliques))

    def decode(self, indicator: Tables) -> Tensor:
        return torch.stack([labels_of(table) for table in self._by_vertex(indicator)], 1)

    def vertex_marginals(self) -> list[Tensor]:
        """Return the probabilities [B,K] of each vertex's labels."""
        return self._by_vertex(self.marginals())

    def cost(self, labels: Tensor, matrix: Tensor | None = None) -> Tables:
        labels = self._checked(labels)
        table = check_cost(matrix, max(self.sizes), self._like.new_empty(0, dtype=self._dtype))
        zeros = zeros_like(self.potentials, self._dtype)
        return self._added(zeros, [table[labels[:, vertex], :size] for vertex, size in enumerate(self.sizes)])

    def part_mask(self) -> Masks:
        return (None,) * len(self.cliques)

    def condition(self, allowed: Tensor) -> Self:
        """Keep the labellings that agree with `allowed`: bools [B,V,most labels], or labels [B,V] with −100 for any."""
        if isinstance(allowed, Tensor) and allowed.dtype != torch.bool:
            free = allowed.long() == IGNORED
            pinned = self._checked(allowed.masked_fill(free, 0))[..., None]
            allowed = free[..., None] | (pinned == torch.arange(max(self.sizes), device=pinned.device))
        check_tensor("allowed", allowed, "bool", self._like, (self._batch, len(self.sizes), max(self.sizes)))
        penalties = self._like.new_zeros(allowed.shape).masked_fill(~allowed, -math.inf)
        return self.with_potentials(
            self._added(self.potentials, [penalties[:, v, :size] for v, size in enumerate(self.sizes)])
        )

    def min_risk(self, cost: Tensor | None = None) -> Tensor:
        """Return the allowed labelling of least expected `cost` [gold label, predicted label], by default Hamming's."""
        table = check_cost(cost, max(self.sizes), self._like.new_empty(0, dtype=self._dtype))
        risks = [
            chances @ table[:size, :size] for chances, size in zip(self._detached().vertex_marginals(), self.sizes)
        ]
        return self._least(self._added(zeros_like(self.potentials, self._dtype), risks))

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Self:
        expanded = self.with_potentials(self.potentials)  # So that some table shows the batch.
        other = Structure.__getitem__(expanded, index)
        other._batch = len(other._like)
        return other

    @property
    def _label_shape(self) -> tuple[int, ...]:
        return self._batch, len(self.sizes)

    def _named_scores(self) -> dict[str, Tensor | None]:
        return {str(number): table for number, table in enumerate(self.potentials)}

    def _settings(self) -> dict[str, object]:
        return {"cliques": self.cliques}

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        return cls(arguments.pop("cliques"), list(arguments.values()))

    def _check_comparable(self, other: Self) -> None:
        super()._check_comparable(other)
        if other.cliques != self.cliques:
            raise InputError("other must have the same cliques")

    def _by_vertex(self, tables: Tables) -> list[Tensor]:
        homes = ((self._homes[vertex], vertex) for vertex in range(len(self.sizes)))
        return [tables[c].movedim(1 + self.cliques[c].index(v), 1).unsqueeze(-1).flatten(2).sum(2) for c, v in homes]

    def _added(self, tables: Sequence[Tensor], by_vertex: Sequence[Tensor]) -> Tables:
        tables = list(tables)
        for vertex, number in self._homes.items():
            tables[number] = tables[number] + _along(by_vertex[vertex], vertex, self.cliques[number])
        return Tables(*tables)

    def _checked(self, labels: Tensor) -> Tensor:
        check_tensor("labels", labels, "integer", self._like, (self._batch, len(self.sizes)))
        sizes = torch.tensor(self.sizes, device="cpu").to(labels.device, non_blocking=True)

        def message(index: list[int]) -> str:
            row, vertex = index
            return (
                f"labels must be from 0 to {self.sizes[vertex] - 1} at vertex {vertex}, "
                f"got {int(labels[row, vertex])} in row {row}"
            )

        refuse((labels < 0) | (labels >= sizes), message)
        return labels.long().clamp(min=0).minimum(sizes - 1)


def _along(values: Tensor, vertex: int, clique: Clique) -> Tensor:
    """Shape one vertex's values [B,K] to broadcast against its clique's table."""
    return values[(slice(None), *(slice(None) if v == vertex else None for v in clique))]


def _checked_cliques(cliques: Sequence[Sequence[int]]) -> tuple[Clique, ...]:
    found = [c.tolist() if hasattr(c, "tolist") else c for c in cliques]
    if not found:
        raise InputError("cliques must hold at least one clique")
    for c in found:
        whole = isinstance(c, Sequence) and all(isinstance(v, Integral) and int(v) >= 0 for v in c)
        if not whole or not c or len(set(c)) < len(c):
            raise InputError(f"cliques must be tuples of distinct vertices, which count from 0, got {c!r:.60}")
    return tuple(tuple(map(int, c)) for c in found)
