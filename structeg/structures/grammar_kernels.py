"""Carries a grammar's tensors to its kernels and back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from structeg.kernels.cpu import grammar
from structeg.kernels.cpu.threads import spread
from structeg.kernels.matmul.grammar import log_partition
from structeg.structures.arrays import as_array
from structeg.structures.backends import Result
from structeg.structures.base import present, refill


def by_matmul(parts: Any, lengths: Tensor, dtype: torch.dtype, wanted: bool) -> Result | None:
    """From dense potentials with 0 for padding. None if underflow could matter."""
    with torch.inference_mode(False), torch.set_grad_enabled(wanted):
        leaves = [part.detach().to(torch.float64, copy=True).requires_grad_(wanted) for part in present(parts)]
        values, exact = log_partition(*refill(parts, leaves), lengths.clone())  # type: ignore[call-arg]
        if not (exact.is_meta or exact):
            return None
        if wanted:
            leaves = list(torch.autograd.grad(values, leaves, torch.ones_like(values), materialize_grads=True))
    return values.detach().to(dtype), refill(parts, [leaf.to(dtype) for leaf in leaves])


def by_numba(parts: Any, rule_index: Tensor, lengths: Tensor, summed: bool, wanted: bool) -> Result:
    """From potentials in one dtype, with 0 for padding."""
    batch, width, _, count = parts.spans.shape
    splits = parts.spans.new_zeros(batch, 0, count) if parts.splits is None else parts.splits
    tensors = parts.terminals, parts.rules.flatten(1), parts.roots, parts.spans, splits
    given = tuple([as_array(tensor, torch.float64) for tensor in tensors])
    values, out = np.empty(batch), tuple([np.zeros((batch * wanted, *array.shape[1:])) for array in given])
    rules, seconds = grammar.sorted_rules(rule_index.numpy(), count), batch * width**2 * len(rule_index) * 5e-9
    arguments = rules, given, as_array(lengths, torch.long), summed, values, out
    spread(grammar.marginals, batch, seconds, torch.get_num_threads(), *arguments)
    # The kernel's comparisons pass over NaN, so a row that holds one is marked here.
    values[~np.all([(array < np.inf).reshape(batch, -1).all(1) for array in given], 0)] = np.nan
    dtype = parts.terminals.dtype
    found = [
        None if part is None else torch.from_numpy(a).view(len(a), *part.shape[1:]).to(dtype)
        for part, a in zip(parts, out)
    ]
    return torch.from_numpy(values).to(dtype), found
