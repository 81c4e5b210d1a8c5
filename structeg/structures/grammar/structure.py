"""Weighted context-free grammars in Chomsky normal form."""

import math
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.semirings import Semiring
from structeg.structures.common.checks import (
    IGNORED,
    Lengths,
    as_index,
    as_lengths,
    check_cost,
    check_labels,
    check_tensor,
    readable,
    refuse,
)
from structeg.structures.common.deferred import check_later
from structeg.structures.common.parts import labels_of, zeros_like
from structeg.structures.contract.base import Structure
from structeg.structures.spans.structure import check_binary, check_nested, crossing, span_mask

_Rules = TypeVar("_Rules", Tensor, Array)


class GrammarParts(NamedTuple):
    terminals: Tensor
    rules: Tensor
    roots: Tensor
    spans: Tensor
    splits: Tensor | None = None


class WCFG(Structure[GrammarParts]):
    """Derivations of a grammar with S symbols: NT nonterminals, and after them T preterminals.

    Using A → B C over words i to j, split after word k, scores rules[A,B,C] + spans[i,j,A] + splits[k,A].

    Args:
        terminals: [B,N,T], each preterminal over each word.
        rules: [B,NT,S,S] or [NT,S,S]; with `rule_index`, [B,R] or [R].
        roots: [B,NT] or [NT]. With S in place of NT, a sentence of one word has a tree too.
        lengths: [B].
        spans: [B,N,N,NT], by first and last word; zeros if None. Only spans of several words are read.
        splits: [B,N−1,NT]; a row N is allowed and not read.
        rule_index: [R,3], the distinct rules (A, B, C) of a sparse grammar.
        backend: forces "reference", "numba", "triton" or "matmul". The last is for dense rules only.

    Labels are symbols [B,N,N], with −100 where there is no span. The cost is 1 for each labelled span, preterminals
    included, that the gold tree lacks.

    >>> WCFG(torch.zeros(1, 4, 1), torch.zeros(1, 2, 2), torch.zeros(1)).count()
    tensor([5.], dtype=torch.float64)
    """

    _operator = "WCFG"
    _shared = ("rule_index",)

    def __init__(
        self,
        terminals: Tensor,
        rules: Tensor,
        roots: Tensor,
        lengths: Lengths = None,
        spans: Tensor | None = None,
        splits: Tensor | None = None,
        rule_index: Tensor | None = None,
        *,
        backend: str | None = None,
    ) -> None:
        check_tensor("terminals", terminals, "floating-point", None, ("B", "N", "T"))
        batch, width, tags = terminals.shape
        check_tensor("roots", roots, "floating-point", terminals, (batch, "NT"), ("NT",))
        if spans is not None:
            check_tensor("spans", spans, "floating-point", terminals, (batch, width, width, "NT"))
        if rule_index is None:
            check_tensor("rules", rules, "floating-point", terminals, (batch, "NT", "S", "S"), ("NT", "S", "S"))
            count = rules.shape[-3]
            shape: tuple[int, ...] = count, count + tags, count + tags
        else:
            check_tensor("rule_index", rule_index, "integer", terminals, ("R", 3))
            rule_index = rule_index.long()
            shape = (len(rule_index),)
            count = _nonterminals(rule_index, roots.shape[-1], tags, splits if spans is None else spans)
        if not (count and tags and width):
            raise InputError(f"a grammar needs words, nonterminals and preterminals, got {width}, {count} and {tags}")
        check_tensor("rules", rules, "floating-point", terminals, (batch, *shape), shape)
        check_tensor(
            "roots", roots, "floating-point", None, (batch, count), (count,), (batch, count + tags), (count + tags,)
        )
        spans = terminals.new_zeros(()).expand(batch, width, width, count) if spans is None else spans
        check_tensor("spans", spans, "floating-point", terminals, (batch, width, width, count))
        if splits is not None:
            check_tensor(
                "splits", splits, "floating-point", terminals, (batch, width - 1, count), (batch, width, count)
            )
        self.lengths = as_lengths(lengths, terminals)
        self.rule_index = rule_index
        self._count = count
        self._symbols = count + tags
        self._rule_shape = shape
        super().__init__(GrammarParts(terminals, rules, roots, spans, splits), backend)

    @property
    def potentials(self) -> GrammarParts:
        parts = self._scores
        batch = self._like.shape[0]
        return parts._replace(rules=parts.rules.expand(batch, *self._rule_shape), roots=parts.roots.expand(batch, -1))

    def reduce(self, semiring: Semiring) -> Tensor:
        """Sum β(i, j, A) = spans(i, j, A) ⊗ ⊕_k splits(k, A) ⊗ ⊕_{B,C} rules(A, B, C) ⊗ β(i, k, B) ⊗ β(k + 1, j, C)."""
        terminals, rules, roots, spans, splits = self._unpadded()
        lift = semiring.lift
        times = semiring.times
        count = self._count
        width = terminals.shape[1]

        def widened(scores: Tensor, before: int, after: int) -> Tensor:
            return lift(torch.nn.functional.pad(scores, (before, after), value=-math.inf))

        by_parent, children = self._by_parent()
        rules = widened(rules.flatten(1), 0, 1)[..., by_parent]
        roots = widened(roots, 0, self._symbols - roots.shape[1])
        total = lift(terminals[..., :0].sum((1, 2)))
        inner = widened(terminals, count, 0)
        # `lefts` is [first word, width] and `rights` [last word, width reversed], so a span's splits line up.
        lefts = rights = inner[..., None, :]
        for w in range(width):
            if w:
                lefts = lefts[..., :-1, :, :]
                rights = rights[..., 1:, :, :]
                pairs = times(lefts[..., children[0]], rights[..., children[1]])
                if splits is None:
                    inner = semiring.sum(times(semiring.sum(pairs, -3), rules[..., None, :, :]), -1)
                else:
                    inner = semiring.sum(times(pairs, rules[..., None, None, :, :]), -1)
                    inner = semiring.sum(times(inner, lift(splits[:, : width - 1].unfold(1, w, 1).mT)), -2)
                inner = times(inner, lift(spans.diagonal(w, 1, 2).mT))
                inner = torch.cat([inner, widened(terminals[:, w:, :0], 0, self._symbols - count)], -1)
                lefts = torch.cat([lefts, inner[..., None, :]], -2)
                rights = torch.cat([inner[..., None, :], rights], -2)
            total = torch.where(self.lengths == w + 1, semiring.sum(times(inner[..., 0, :], roots), -1), total)
        return total

    def indicator(self, labels: Tensor) -> GrammarParts:
        return self._indicator(self._checked(labels))

    def _indicator(self, labels: Tensor) -> GrammarParts:
        _, rules, roots, _, splits = self.potentials
        positions = torch.arange(labels.shape[1], device=labels.device)
        chart = self._round(labels[..., None] == torch.arange(self._symbols, device=labels.device))
        # A span's left child is the next shorter span that starts with it.
        ends = (
            torch.where(labels != IGNORED, positions, 0)
            .cummax(2)
            .values.roll(1, 2)
            .clamp(max=len(positions) - 2)
            .clamp(min=0)
        )
        branching = (labels != IGNORED) & (positions[:, None] < positions)
        left = labels.gather(2, ends)
        right = labels.gather(1, (ends + 1).clamp(max=len(positions) - 1))
        numbers = self._rule_numbers(torch.stack([labels, left, right], -1), branching)
        amounts = self._round(branching.flatten(1))
        used = chart.new_zeros(rules.shape).flatten(1).scatter_add(1, numbers.flatten(1), amounts).view(rules.shape)
        root = (chart[:, 0] * (positions == self.lengths[:, None] - 1)[..., None]).sum(1)
        refuse(
            root[:, roots.shape[1] :] > 0,
            lambda index: f"row {index[0]} has one word, so roots must cover the preterminals too",
        )
        if splits is not None:
            places = as_index((ends * self._count + labels) * branching, len(positions) * self._count).flatten(1)
            splits = (
                chart.new_zeros(len(chart), len(positions) * self._count)
                .scatter_add(1, places, amounts)
                .unflatten(1, (-1, self._count))[:, : splits.shape[1]]
            )
        return self._from_chart(chart)._replace(rules=used, roots=root[:, : roots.shape[1]], splits=splits)

    def decode(self, indicator: GrammarParts) -> Tensor:
        tags = labels_of(indicator.terminals)
        tags = torch.where(tags == IGNORED, tags, tags + self._count)
        return torch.where(
            torch.eye(tags.shape[1], dtype=torch.bool, device=tags.device), tags[..., None], labels_of(indicator.spans)
        )

    def cost(self, labels: Tensor, matrix: Tensor | None = None) -> GrammarParts:
        labels = self._checked(labels)
        table = check_cost(matrix, self._symbols, self._like.new_empty(0, dtype=self._dtype))
        rows = as_index(labels.masked_fill(labels == IGNORED, self._symbols), self._symbols + 1)
        chart = torch.cat([table, torch.ones_like(table[:1])])[rows]
        return self._from_chart(chart)

    def part_mask(self) -> tuple[Tensor, None, None, Tensor, Tensor | None]:
        inside = span_mask(self.lengths, self._like.shape[1])
        splits = self._scores.splits
        positions = torch.arange(inside.shape[1], device=inside.device)
        before_last = None if splits is None else (positions < self.lengths[:, None] - 1)[:, : splits.shape[1], None]
        return inside[:, 0, :, None], None, None, (inside & (positions[:, None] < positions))[..., None], before_last

    def condition(self, allowed: Tensor) -> Self:
        """Keep the derivations that agree with `allowed`.

        That is bools [B,N,N,S], the labelled spans that may be used; or bools [B,N,N], brackets that must be there;
        or labels [B,N,N], spans that must be there with that symbol, and −100 elsewhere.
        """
        terminals = self._like
        shape = self._scores.spans.shape[:3]
        if isinstance(allowed, Tensor) and allowed.dim() == 3:
            check_tensor("allowed", allowed, "bool" if allowed.dtype == torch.bool else "integer", terminals, shape)
            brackets = allowed if allowed.dtype == torch.bool else allowed != IGNORED
            fitting = terminals.new_ones(self._symbols, dtype=torch.bool)
            if allowed.dtype != torch.bool:
                check_labels(allowed, brackets, self._symbols)
                fitting = allowed[..., None] == torch.arange(self._symbols, device=terminals.device)
            check_nested(brackets, span_mask(self.lengths, shape[1]))
            allowed = ~crossing(brackets)[..., None] & (fitting | ~brackets[..., None])
        check_tensor("allowed", allowed, "bool", terminals, (*shape, self._symbols))
        terminals = terminals.masked_fill(~allowed.diagonal(0, 1, 2).mT[..., self._count :], -math.inf)
        spans = self._scores.spans.masked_fill(~allowed[..., : self._count], -math.inf)
        return self.with_potentials(self._scores._replace(terminals=terminals, spans=spans))

    @property
    def _label_shape(self) -> tuple[int, ...]:
        return self._scores.spans.shape[:3]

    def _risks(self, marginals: GrammarParts) -> GrammarParts:
        return zeros_like(marginals, self._dtype)._replace(terminals=-marginals.terminals, spans=-marginals.spans)

    def _settings(self) -> dict[str, object]:
        return {"lengths": self.lengths, "rule_index": self.rule_index, "backend": self._backend}

    def _rules(self) -> Tensor:
        if self.rule_index is not None:
            return self.rule_index
        return torch.cartesian_prod(*(torch.arange(size, device=self._like.device) for size in self._rule_shape))

    def _by_parent(self) -> tuple[Tensor, Tensor]:
        """Return each parent's rule numbers [NT, most], padded with R; and their left and right children."""
        index = self._rules()
        all_numbers = torch.arange(len(index), device=index.device)
        if self.rule_index is None:
            children = index[None, : self._symbols**2, 1:]  # Every parent has the same.
            return all_numbers.view(self._count, -1), children.permute(2, 0, 1)
        is_parent = index[:, 0] == torch.arange(self._count, device=index.device)[:, None]
        numbers = torch.where(is_parent, all_numbers, len(index)).sort(1).values
        if not index.is_meta:
            numbers = numbers[:, : int(is_parent.sum(1).max())]
        return numbers, as_index(index[numbers.clamp(max=len(index) - 1), 1:], self._symbols).permute(2, 0, 1)

    def _rule_numbers(self, rules: Tensor, used: Tensor) -> Tensor:
        """Return the numbers of `rules` [...,3] where they are `used`, and 0 elsewhere."""
        keys = _keys(rules, self._symbols)
        if self.rule_index is None:
            return as_index(keys * used, math.prod(self._rule_shape))
        known, order = _keys(self.rule_index, self._symbols).sort()
        places = torch.searchsorted(known, keys).clamp(max=len(known) - 1)
        refuse(
            used & (known[places] != keys),
            lambda index: (
                f"labels use the rule {rules[tuple(index)].tolist()} in row {index[0]}, span {tuple(index[1:])}, "
                "but rule_index lacks it"
            ),
        )
        return order[places] * used

    def _from_chart(self, chart: Tensor) -> GrammarParts:
        """Return parts that hold a number for each labelled span, [B,N,N,S], and zeros elsewhere."""
        zeros = zeros_like(self.potentials, chart.dtype)
        masks = self.part_mask()
        terminals = chart.diagonal(0, 1, 2).mT[..., self._count :]
        return zeros._replace(terminals=terminals * masks[0], spans=chart[..., : self._count] * masks[3])

    def _checked(self, labels: Tensor) -> Tensor:
        check_tensor("labels", labels, "integer", self._like, self._scores.spans.shape[:3])
        brackets = labels != IGNORED
        words = torch.eye(labels.shape[1], dtype=torch.bool, device=labels.device)
        check_labels(labels, brackets, self._symbols)
        check_nested(brackets, span_mask(self.lengths, labels.shape[1]))
        check_binary(brackets, self.lengths)
        refuse(
            brackets & ((labels >= self._count) != words),
            lambda index: (
                f"labels must be preterminals ({self._count} and up) on single words and nowhere else, got "
                f"{int(labels[tuple(index)])} in row {index[0]}, span {tuple(index[1:])}"
            ),
        )
        return labels.long()


def _keys(rules: _Rules, symbols: int) -> _Rules:
    return (rules[..., 0] * symbols + rules[..., 1]) * symbols + rules[..., 2]


def _nonterminals(rule_index: Tensor, roots: int, tags: int, anchored: Tensor | None) -> int:
    """Count a sparse grammar's nonterminals, and check its rules."""
    if not len(rule_index):
        raise InputError("rule_index must hold at least one rule")
    if isinstance(anchored, Tensor) and anchored.dim():
        count = anchored.shape[-1]
    else:  # Some rule has a preterminal child, and that tells whether `roots` covers them.
        count = roots - tags if not rule_index.is_meta and roots > max(tags, int(rule_index.max())) else roots

    def check(rules: Array) -> None:
        if len(wrong := rules[((rules < 0) | (rules >= [count, count + tags, count + tags])).any(1)]):
            raise InputError(
                f"rule_index must hold a parent below {count} and children below {count + tags}, "
                f"got {wrong[0].tolist()}"
            )
        if (np.diff(np.sort(_keys(rules, count + tags))) == 0).any():
            raise InputError("rule_index must not hold a rule twice")

    if readable(rule_index):
        check_later(check, rule_index)
    return count
