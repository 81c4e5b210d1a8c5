"""Carries a grammar's tensors to its kernels and back."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from structeg.devices import widest
from structeg.kernels.threads import spread
from structeg.structures.backends import Result
from structeg.structures.base import present, refill
from structeg.structures.checks import check_indices, check_lengths, check_shape
from structeg.structures.grammar import cpu, matmul
from structeg.structures.tensors import as_array


class GrammarParts(NamedTuple):
    terminals: Tensor
    rules: Tensor
    roots: Tensor
    spans: Tensor
    splits: Tensor | None = None


def matmul_marginals(parts: GrammarParts, lengths: Tensor, dtype: torch.dtype, wanted: bool) -> Result | None:
    """From dense potentials with 0 for padding. None if underflow could matter."""
    if widest(lengths.device) != torch.float64:
        return None
    with torch.inference_mode(False), torch.set_grad_enabled(wanted):
        leaves = [part.detach().to(torch.float64, copy=True).requires_grad_(wanted) for part in present(parts)]
        values, exact = matmul.log_partition(*refill(parts, leaves), lengths.clone())
        if not (exact.is_meta or exact):
            return None
        if wanted:
            leaves = list(torch.autograd.grad(values, leaves, torch.ones_like(values), materialize_grads=True))
    return values.detach().to(dtype), refill(parts, [leaf.to(dtype) for leaf in leaves])


def numba_marginals(parts: GrammarParts, rule_index: Tensor, lengths: Tensor, summed: bool, wanted: bool) -> Result:
    """From potentials in one dtype, with 0 for padding."""
    batch, width, _, count = parts.spans.shape
    _check(parts, rule_index, lengths)
    splits = parts.spans.new_zeros(batch, 0, count) if parts.splits is None else parts.splits
    tensors = parts.terminals, parts.rules.flatten(1), parts.roots, parts.spans, splits
    potentials = tuple([as_array(tensor, torch.float64) for tensor in tensors])
    values = np.empty(batch)
    out = tuple([np.zeros((batch if wanted else 0, *array.shape[1:])) for array in potentials])
    rules = cpu.sorted_rules(rule_index.numpy(), count)
    seconds = batch * width**2 * len(rule_index) * 5e-9
    arguments = rules, potentials, as_array(lengths, torch.long), summed, values, out
    spread(cpu.marginals, batch, seconds, torch.get_num_threads(), *arguments)
    dtype = parts.terminals.dtype
    marginals = [
        None if part is None else torch.from_numpy(array).view(len(array), *part.shape[1:]).to(dtype)
        for part, array in zip(parts, out)
    ]
    return torch.from_numpy(values).to(dtype), marginals


def _check(parts: GrammarParts, rule_index: Tensor, lengths: Tensor) -> None:
    batch, width, tags = parts.terminals.shape
    count = parts.spans.shape[-1]
    symbols = count + tags
    check_shape("spans", parts.spans.shape, (batch, width, width, count))
    check_shape("rules", parts.rules.flatten(1).shape, (batch, len(rule_index)))
    check_shape("roots", parts.roots.shape, (batch, count), (batch, symbols))
    check_shape("lengths", lengths.shape, (batch,))
    if parts.splits is not None:
        check_shape("splits", parts.splits.shape, (batch, width - 1, count), (batch, width, count))
    check_lengths(lengths.numpy(), width)
    check_indices("the parents in rule_index", rule_index.numpy()[:, 0], 0, count - 1)
    check_indices("the children in rule_index", rule_index.numpy()[:, 1:], 0, symbols - 1)
