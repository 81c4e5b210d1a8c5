"""Carries a grammar's tensors to the matrix products and back."""

from typing import NamedTuple

import torch
from torch import Tensor

from structeg.devices import widest
from structeg.structures.backends import Result
from structeg.structures.grammar import matmul
from structeg.structures.parts import present, refill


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
