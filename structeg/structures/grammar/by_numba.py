"""The CPU kernels of grammars."""

import math

import numpy as np
import torch
from torch import Tensor

from structeg.structures.backends.on_cpu import CpuCall, OnCpu, lengths_array, scores_array
from structeg.structures.common.checks import check_indices, check_shape
from structeg.structures.common.parts import as_array, map_parts
from structeg.structures.dispatch.results import Marginals
from structeg.structures.grammar import cpu, cpu_dense
from structeg.structures.grammar.structure import WCFG


def _is_dense(grammar: WCFG) -> bool:
    return grammar.rule_index is None and grammar._scores.splits is None


def _prepare(grammar: WCFG) -> CpuCall:
    terminals, rules, roots, spans, splits = grammar._scores
    width = terminals.shape[1]
    count = grammar._count
    table = scores_array(grammar, "rules", rules, grammar._rule_shape)
    scores = (
        scores_array(grammar, "terminals", terminals, (width, grammar._symbols - count)),
        table.reshape(len(table), math.prod(grammar._rule_shape)),
        scores_array(grammar, "roots", roots, (count if roots.shape[-1] == count else grammar._symbols,)),
        scores_array(grammar, "spans", spans, (width, width, count)),
        np.zeros((1, 0, count), table.dtype)
        if splits is None
        else scores_array(grammar, "splits", splits, (width if splits.shape[1] == width else width - 1, count)),
    )
    lengths = lengths_array(grammar, grammar.lengths, width)
    seconds = width**2 * scores[1].shape[1] * (0.2e-9 if _is_dense(grammar) else 5e-9)
    if _is_dense(grammar):
        return CpuCall(cpu_dense, (lengths,), scores, seconds, 2 * width)
    index = as_array(grammar._rules(), torch.long)
    check_shape("rule_index", index.shape, (scores[1].shape[1], 3))
    check_indices("the parents in rule_index", index[:, 0], 0, count - 1)
    check_indices("the children in rule_index", index[:, 1:], 0, grammar._symbols - 1)
    layout = cpu.Sentences(lengths, cpu.sorted_rules(index, count))
    return CpuCall(cpu, layout, scores, seconds, width)


def _as_list(grammar: WCFG, values: Tensor) -> WCFG | None:
    """Return the grammar as a list of all its rules, if the products of `cpu_dense.py` would underflow."""
    if not (_is_dense(grammar) and (values == math.inf).any()):
        return None
    listed = grammar.with_potentials(grammar._scores)
    listed.rule_index = grammar._rules()
    return listed


class _Grammars(OnCpu[WCFG]):
    def value(self, grammar: WCFG) -> Tensor:
        values = super().value(grammar)
        return values if (listed := _as_list(grammar, values)) is None else self.value(listed)

    def marginals(self, grammar: WCFG) -> Marginals:
        values, parts = super().marginals(grammar)
        if (listed := _as_list(grammar, values)) is not None:
            return self.marginals(listed)
        return Marginals(values, map_parts(lambda part, found: found.view(part.shape), grammar.potentials, parts))

    def sample(self, grammar: WCFG, count: int, generator: torch.Generator | None) -> Tensor:
        values, labels = self.values_and_samples(grammar, count, generator)
        return labels if (listed := _as_list(grammar, values)) is None else self.sample(listed, count, generator)


_Grammars(_prepare).register(WCFG, "numba")
