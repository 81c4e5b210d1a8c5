"""The general route sees a batch of any structure only as flat float64 matrices [B,P]."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from types import EllipsisType
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.optim.problem.duals import PerExample
from structeg.optim.problem.problem import Problem
from structeg.optim.problem.weights import Weights
from structeg.structures.common.checks import readable, refuse
from structeg.structures.common.parts import present, refill
from structeg.structures.contract.base import (
    Structure,
    best_indicator,
    locate_forbidden,
    value_and_marginals,
)


def as_ids(ids: ArrayLike | Tensor, count: int) -> Array:
    array = ids.numpy(force=True) if isinstance(ids, Tensor) else np.asarray(ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"ids must be whole numbers in one dimension, got {array.dtype} of shape {list(array.shape)}")
    if len(wrong := array[(array < 0) | (array >= count)]):
        raise InputError(f"ids must be from 0 to num_examples - 1 = {count - 1}, got {wrong[0]}")
    return array.astype(np.int64)


def flatten(parts: Sequence[Tensor | None]) -> Tensor:
    """Copy a structure's parts into one float64 matrix [B,P]."""
    return torch.cat([part.detach().unsqueeze(-1).flatten(1) for part in present(parts)], 1).double()


Closure = Callable[[], Structure]  # scores one batch with the present parameters


def dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1)


class StoredDuals(NamedTuple):
    theta: Tensor  # [B,P]
    marginals: Tensor  # μ, [B,P]
    entropy: Tensor  # H, [B]


class Batch:
    """A scored batch. Only its `rows` count: each id's first, among the ids that this process owns."""

    def __init__(self, problem: Problem, structure: Structure, gold: Tensor, ids: Array) -> None:
        self.problem = problem
        self.scored = self._refactored(structure)  # with its graph, for Φᵀ
        self.shapes = [part.shape for part in present(self.scored.potentials)]
        if len(ids) != self.shapes[0][0]:
            raise InputError(f"ids must have one entry for each of the {self.shapes[0][0]} rows, got {len(ids)}")
        self.ids = ids
        self.labels = gold
        self.rows = np.zeros(len(ids), np.bool_)
        self.rows[np.unique(ids, return_index=True)[1]] = True
        self.rows &= problem.ranks.owns(ids)
        self.given_scores = flatten(self.scored.potentials)  # with −inf, and anything for padding
        self.structure = self._with(self.given_scores)
        self.mask = flat_mask(self.structure)
        if readable(self.mask):
            self._check()

    @cached_property
    def gold(self) -> Tensor:
        return self._with_targets(flatten(self.structure.indicator(self.labels)), self.problem.targets.gold)

    @cached_property
    def costs(self) -> Tensor | None:
        if not self.problem.objective.has_cost:
            return None
        costs = flatten(self.structure.cost(self.labels, self.problem.cost))
        return self._with_targets(costs, self.problem.targets.costs)

    @cached_property
    def forbidden(self) -> Tensor:
        return (self.given_scores == -math.inf) & self.mask

    @cached_property
    def unused(self) -> Tensor:
        return self.forbidden | ~self.mask

    @cached_property
    def scores(self) -> Tensor:
        """The scores s, with 0 for forbidden parts and padding."""
        return self.given_scores.masked_fill(self.unused, 0.0)

    @cached_property
    def augmented(self) -> Tensor:
        """The costs plus the scores, ℓ + s, with 0 for forbidden parts and padding."""
        return self.scores if self.costs is None else (self.costs + self.scores).masked_fill_(self.unused, 0.0)

    @property
    def scores_dtype(self) -> torch.dtype:
        """The type in which the scorer computes."""
        return functools.reduce(torch.promote_types, [part.dtype for part in present(self.scored.potentials)])

    def column(self, values: Array) -> Tensor:
        """Turn one number for each row into a tensor [B,1] on the batch's device."""
        return torch.from_numpy(values).to(self.mask.device, non_blocking=True)[:, None]

    def again(self, closure: Closure) -> "Batch":
        """Score the same examples anew, at the present parameters."""
        return Batch(self.problem, closure(), self.labels, self.ids)

    @cached_property
    def sample_weights(self) -> Array:
        return self.problem.duals.sample_weights[self.ids] * self.rows

    def unflatten(self, flat: Tensor) -> list[Tensor]:
        pieces = flat.split([math.prod(shape[1:]) for shape in self.shapes], -1)
        return [piece.reshape(*flat.shape[:-2], *shape) for piece, shape in zip(pieces, self.shapes)]

    def under(self, potentials: Tensor) -> Structure:
        """Return the structure with these finite potentials, and with the scorer's −inf put back."""
        return self._with(potentials.masked_fill(self.forbidden, -math.inf))

    def inferred(self, potentials: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-partitions [B] and the marginals [B,P] under potentials that have their −inf."""
        log_partition, parts = value_and_marginals(self._with(potentials))
        return log_partition.contiguous(), flatten(parts)

    def distribution(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the marginals μ [B,P] and entropies H [B] of the Gibbs distributions with potentials θ."""
        log_partition, marginals = self.inferred(theta.masked_fill(self.forbidden, -math.inf))
        return marginals, log_partition - dots(marginals, theta)

    def stored(self) -> StoredDuals:
        """Read the examples' duals. One that was never visited has all its mass on its gold."""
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
        """Return the indicators [B,P] of the best structures under these potentials."""
        return flatten(best_indicator(self.under(potentials)))

    def reserve(self) -> PerExample:
        """Make room for the duals of the rows that count, for a step that does not wait."""
        duals = self.problem.duals
        if duals.theta.is_cpu:
            duals.reserve(self.ids[self.rows], self.mask.sum(1).numpy(force=True)[self.rows])
        else:
            duals.reserve_on_device(self.ids, self.rows, self.mask)
        return duals.per_example(self.mask)

    def write(self, theta: Tensor, sizes: Tensor, accepted: Tensor | bool = True) -> Tensor:
        """Make θ the duals of the rows that count. Returns whether it did: their `sizes` [B,1] may have changed."""
        rows = self.column(self.rows)
        written = ((self.mask.sum(1, keepdim=True) == sizes) | ~rows).all() & accepted
        kept = self.mask & rows & written
        self.problem.duals.write(self.ids, kept, theta.where(kept & ~self.forbidden, 0.0))
        return written

    def store(self, theta: Tensor) -> None:
        """Make θ the examples' duals at once. It waits for an accelerator only if some are new."""
        duals = self.problem.duals
        duals.collect()
        ids = self.ids[self.rows]
        if self.mask.is_cpu or (duals.sizes[ids] < 0).any():
            duals.reserve(ids, self.mask.sum(1).numpy(force=True)[self.rows])
        self.write(theta, self.column(duals.sizes[self.ids]))
        duals.visited[ids] = True

    def loss(self, temperature: float) -> Tensor:
        """Return each example's loss, smax(ℓ + s) − ⟨gold, ℓ + s⟩, at this temperature."""
        if temperature == 0:
            return self.under(self.augmented).max_score() - dots(self.gold, self.augmented)
        return temperature * self.under(self.augmented / temperature).log_partition() - dots(self.gold, self.augmented)

    def transposed(self, usage: Tensor) -> list[Tensor | None]:
        """Return Φᵀ·usage for each parameter, by the scorer's backward pass. Usages [S,B,P] give stacks."""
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

    def flat_scores(self, structure: Structure) -> Tensor:
        """Flatten the scores that the same batch has at other weights, with their −inf."""
        return flatten(self._refactored(structure).potentials)

    def rescored(self, structure: Structure) -> Tensor:
        """Flatten the scores that the same batch has at other weights, with 0 for what is unused."""
        return self.flat_scores(structure).masked_fill_(self.unused, 0.0)

    def _with_targets(self, rows: Tensor, values: Array) -> Tensor:
        return self.problem.targets.laid_over(rows, values, self.ids, self.mask) if len(values) else rows

    def _with(self, potentials: Tensor) -> Structure:
        return self.scored.with_potentials(refill(self.scored.potentials, self.unflatten(potentials)))

    def _refactored(self, structure: object) -> Structure:
        if not isinstance(structure, Structure):
            raise InputError(f"the model must return a structure such as LinearChain, got {type(structure).__name__}")
        with torch.enable_grad():
            refactor = self.problem.duals.refactor
            return structure if refactor is None else refactor(structure)

    def _check(self) -> None:
        """Refuse wrong labels and costs, scores that are NaN or +inf, and a gold that is forbidden."""
        _ = self.gold, self.costs  # These check the labels and the cost.
        refuse(
            ~self.scores.isfinite(),
            lambda index: f"the scores of example {self.ids[index[0]]} hold NaN or +inf; check its inputs",
        )

        def forbidden(index: list[int]) -> str:
            where = locate_forbidden(self.structure, self.labels, index[0])
            return f"the gold labels of example {self.ids[index[0]]} are forbidden (score -inf){where}"

        refuse(self.forbidden & (self.gold > 0), forbidden)


def flat_mask(structure: Structure) -> Tensor:
    """Return a mask [B,P] of the structure's parts, which is false for padding."""
    masks = []
    true = None
    for part, mask in zip(structure.potentials, structure.part_mask()):
        if part is not None:
            if mask is None:
                mask = true = part.new_ones((), dtype=torch.bool) if true is None else true
            masks.append(mask.expand(part.shape).unsqueeze(-1).flatten(1))
    return torch.cat(masks, 1)


Gradients = list[Tensor | None]  # for each parameter


class Piece(NamedTuple):
    parameter: int  # its number
    place: tuple[Tensor, ...] | EllipsisType
    values: Tensor


def pieces_of(gradients: Gradients) -> Iterator[Piece]:
    """Give each parameter's gradient in float64. Of a sparse one, only the rows that it touches come."""
    for number, gradient in enumerate(gradients):
        if gradient is not None and gradient.is_sparse and gradient.is_cpu:  # On a GPU, `coalesce` would wait.
            gradient = gradient.double().coalesce()
            yield Piece(number, tuple(gradient.indices()), gradient.values())
        elif gradient is not None:
            yield Piece(number, ..., gradient.double().to_dense())


def flat_gradient(weights: Weights, gradients: Gradients) -> Tensor:
    """Join the parameters' gradients into one dense vector like the weights."""
    pairs = zip(weights.parameters, gradients)
    dense = [torch.zeros_like(parameter) if found is None else found.to_dense() for parameter, found in pairs]
    return torch.cat([gradient.flatten() for gradient in dense]).double()


def add_gradients(weights: Weights, gradients: Gradients, scale: float, total: Tensor) -> None:
    """Add the scaled gradients to `total`, a flat vector like the weights."""
    targets = weights.split(total)
    for number, place, values in pieces_of(gradients):
        targets[number][place] += values * scale


def add_implied(batch: Batch, usage: Tensor, total: Tensor) -> None:
    """Add Σ C_i Φ_iᵀ usage_i to `total`."""
    problem = batch.problem
    add_gradients(problem.weights, batch.transposed(usage * batch.column(batch.sample_weights)), problem.C, total)
