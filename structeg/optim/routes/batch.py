"""One batch of any structure as flat float64 matrices [B,P], which is all that the general route sees."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.optim.problem.problem import Problem
from structeg.structures.contract.base import (
    Structure,
    best_indicator,
    detached_double,
    locate_forbidden,
    value_and_marginals,
)
from structeg.structures.contract.checks import refuse
from structeg.structures.contract.parts import map_parts, present, refill


def as_ids(ids: ArrayLike | Tensor, count: int) -> Array:
    array = ids.numpy(force=True) if isinstance(ids, Tensor) else np.asarray(ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"ids must be whole numbers in one dimension, got {array.dtype} of shape {list(array.shape)}")
    if len(wrong := array[(array < 0) | (array >= count)]):
        raise InputError(f"ids must be from 0 to num_examples - 1 = {count - 1}, got {wrong[0]}")
    return array.astype(np.int64)


def flatten(parts: Sequence[Tensor | None]) -> Tensor:
    return torch.cat([part.detach().unsqueeze(-1).flatten(1).double() for part in present(parts)], 1)


Closure = Callable[[], Structure]  # scores one batch with the present parameters


def dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1)


class StoredDuals(NamedTuple):
    theta: Tensor  # [B,P]
    marginals: Tensor  # μ, [B,P]
    entropy: Tensor  # H, [B]


class Batch:
    """The rows of a batch that count are `rows`: each id's first, among the ids that this process owns."""

    def __init__(self, problem: Problem, structure: Structure, gold: Tensor, ids: Array) -> None:
        self.problem = problem
        self.scored = self._refactored(structure)  # with its graph, for Φᵀ
        self.structure = detached_double(self.scored)
        self.shapes = [part.shape for part in present(self.structure.potentials)]
        if len(ids) != self.shapes[0][0]:
            raise InputError(f"ids must have one entry for each of the {self.shapes[0][0]} rows, got {len(ids)}")
        self.ids = ids
        self.labels = gold
        self.rows = np.zeros(len(ids), np.bool_)
        self.rows[np.unique(ids, return_index=True)[1]] = True
        self.rows &= problem.ranks.owns(ids)
        self.mask = _flat_mask(self.structure)
        self.gold = flatten(self.structure.indicator(gold))
        scores = flatten(self.structure.potentials)
        self.forbidden = (scores == -math.inf) & self.mask
        self.unused = self.forbidden | ~self.mask
        self.scores = scores.masked_fill_(self.unused, 0.0)
        self._check()
        self.augmented = self.scores  # ℓ + s, with 0 for forbidden parts and padding
        if problem.objective.has_cost:
            costs = flatten(self.structure.cost(gold, problem.cost))
            self.augmented = costs.masked_fill_(self.unused, 0.0).add_(scores)

    def column(self, values: Array) -> Tensor:
        """One number for each row, as [B,1] on the batch's device."""
        return torch.from_numpy(values).to(self.mask.device, non_blocking=True)[:, None]

    @cached_property
    def sample_weights(self) -> Array:
        return self.problem.duals.sample_weights[self.ids] * self.rows

    def unflatten(self, flat: Tensor) -> list[Tensor]:
        pieces = flat.split([math.prod(shape[1:]) for shape in self.shapes], -1)
        return [piece.reshape(*flat.shape[:-2], *shape) for piece, shape in zip(pieces, self.shapes)]

    def under(self, potentials: Tensor) -> Structure:
        """The structure with these finite potentials, and the scorer's −inf put back."""
        parts = self.unflatten(potentials.masked_fill(self.forbidden, -math.inf))
        return self.structure.with_potentials(refill(self.structure.potentials, parts))

    def distribution(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """The marginals μ [B,P] and entropies H [B] of the Gibbs distributions with potentials θ."""
        log_partition, parts = value_and_marginals(self.under(theta))
        marginals = flatten(parts)
        return marginals, log_partition - dots(marginals, theta)

    def stored(self) -> StoredDuals:
        duals = self.problem.duals
        if not duals.visited[self.ids].any():
            return StoredDuals(torch.zeros_like(self.gold), self.gold, self.gold.new_zeros(len(self.gold)))
        fresh = duals.unvisited(self.ids, self.mask.device)
        unused = self.unused if fresh is None else self.unused | fresh[:, None]
        theta = duals.read(self.ids, self.mask).masked_fill_(unused, 0.0)
        if duals.holds_marginals:
            marginals = theta
            entropy = theta.new_zeros(len(theta))
        else:
            marginals, entropy = self.distribution(theta)
        if fresh is None:
            return StoredDuals(theta, marginals, entropy)
        return StoredDuals(theta, torch.where(fresh[:, None], self.gold, marginals), entropy.masked_fill(fresh, 0.0))

    def best(self, potentials: Tensor) -> Tensor:
        """The indicators [B,P] of the best structures under these potentials."""
        return flatten(best_indicator(self.under(potentials)))

    def reserve(self) -> None:
        """Make room for the duals of the rows that count. On an accelerator, only new examples are worth the wait."""
        ids = self.ids[self.rows]
        if self.mask.is_cpu or (self.problem.duals.sizes[ids] < 0).any():
            self.problem.duals.reserve(ids, self.mask.sum(1).numpy(force=True)[self.rows])

    def write(self, theta: Tensor, accepted: Tensor | bool = True) -> Tensor:
        """After `reserve`: make θ the duals of the rows that count. Returns whether it did; a size may have changed."""
        duals = self.problem.duals
        rows = self.column(self.rows)
        fits = (self.mask.sum(1, keepdim=True) == self.column(duals.sizes[self.ids])) | ~rows
        written = fits.all() & accepted
        duals.write(self.ids, self.mask & rows & written, theta.where(written, 0.0))
        return written

    def store(self, theta: Tensor) -> None:
        self.reserve()
        self.write(theta)
        self.problem.duals.visited[self.ids[self.rows]] = True

    def loss(self, temperature: float) -> Tensor:
        if temperature == 0:
            return self.under(self.augmented).max_score() - dots(self.gold, self.augmented)
        return temperature * self.under(self.augmented / temperature).log_partition() - dots(self.gold, self.augmented)

    def transposed(self, usage: Tensor) -> list[Tensor | None]:
        """Φᵀ·usage for each parameter, by the scorer's backward pass. A stack of usages [S,B,P] gives stacks."""
        with torch.enable_grad():
            potentials = present(self.scored.potentials)
        pairs = [
            (part, flow.to(part.dtype)) for part, flow in zip(potentials, self.unflatten(usage)) if part.requires_grad
        ]
        if not pairs:
            raise InputError(
                "the model's scores do not depend on the optimizer's parameters; compute them inside the closure "
                "and inside everything(), without no_grad or detach"
            )
        outputs, flows = zip(*pairs)
        parameters = self.problem.weights.parameters
        stacked = usage.dim() == 3
        return list(
            torch.autograd.grad(
                outputs, parameters, flows, retain_graph=True, allow_unused=True, is_grads_batched=stacked
            )
        )

    def rescored(self, structure: Structure) -> Tensor:
        """The scores of the same batch at other weights."""
        return flatten(map_parts(Tensor.detach, self._refactored(structure).potentials)).masked_fill_(self.unused, 0.0)

    def _refactored(self, structure: object) -> Structure:
        if not isinstance(structure, Structure):
            raise InputError(f"the model must return a structure such as LinearChain, got {type(structure).__name__}")
        with torch.enable_grad():
            refactor = self.problem.duals.refactor
            return structure if refactor is None else refactor(structure)

    def _check(self) -> None:
        refuse(
            ~self.scores.isfinite(),
            lambda index: f"the scores of example {self.ids[index[0]]} hold NaN or +inf; check its inputs",
        )

        def forbidden(index: list[int]) -> str:
            where = locate_forbidden(self.structure, self.labels, index[0])
            return f"the gold labels of example {self.ids[index[0]]} are forbidden (score -inf){where}"

        refuse(self.forbidden & (self.gold > 0), forbidden)


def _flat_mask(structure: Structure) -> Tensor:
    """[B,P], false for padding."""
    masks = []
    for part, mask in zip(structure.potentials, structure.part_mask()):
        if part is not None:
            mask = part.new_ones((), dtype=torch.bool) if mask is None else mask
            masks.append(mask.expand(part.shape).unsqueeze(-1).flatten(1))
    return torch.cat(masks, 1)
