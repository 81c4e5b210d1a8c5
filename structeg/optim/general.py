"""The general route: any structure and any linear scorer, through autograd."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from structeg.errors import InputError
from structeg.kernels.cpu import rules
from structeg.optim.batch import Batch, as_ids, dots
from structeg.optim.problem import Data, Measurement, Problem
from structeg.optim.weights import Weights
from structeg.structures.base import Structure

Closure = Callable[[], Structure[Any]]


class Move:
    """The change `-scale * gradients` to the weights. Of a sparse gradient, only its rows are touched."""

    def __init__(self, weights: Weights, gradients: list[Tensor | None], scale: float) -> None:
        self.weights, self.scale = weights, scale
        self.points = weights.split(weights.point)
        self.pieces: list[tuple[int, Any, Tensor]] = []  # the parameter's number, an index into it, and the change
        for number, gradient in enumerate(gradients):
            if gradient is not None and gradient.is_sparse and gradient.is_cpu:  # On a GPU, `coalesce` would wait.
                gradient = gradient.double().coalesce()
                self.pieces.append((number, tuple(gradient.indices()), gradient.values() * -scale))
            elif gradient is not None:
                self.pieces.append((number, ..., gradient.double().to_dense() * -scale))

    def curvature(self) -> Tensor:
        """q: twice the amount by which ½‖w‖² outgrows its tangent, over the scale."""
        total = self.weights.point.new_zeros(())
        for number, index, change in self.pieces:
            if self.weights.l1:
                point = self.points[number]
                old, new = self.weights.shrunk(point[index]), self.weights.shrunk(point[index] + change)
                total += ((new - old) * (new + old) - 2 * old * change).sum()
            else:
                total += change.square().sum()
        return total / self.scale

    def add_to(self, vector: Tensor, share: float = 1.0) -> None:
        targets = self.weights.split(vector)
        for number, index, change in self.pieces:
            targets[number][index] += change if share == 1 else change * share

    @torch.no_grad()
    def commit(self, share: float = 1.0) -> None:
        self.add_to(self.weights.point, share)
        for number, index, _ in self.pieces:
            parameter = self.weights.parameters[number]
            parameter[index] = self.weights.shrunk(self.points[number][index]).to(parameter.dtype)


def implied_by(batch: Batch, usage: Tensor, total: Tensor) -> None:
    """Add Σ C_i Φ_iᵀ usage_i to `total`."""
    problem = batch.problem
    Move(problem.weights, batch.transposed(usage * batch.column(batch.sample_weights)), -problem.C).add_to(total)


def update(problem: Problem, batch: Batch, closure: Closure) -> None:
    """One joint step θ ← (1 − ρτ)θ + ρ(ℓ + s) for the batch, shortened until the dual does not fall."""
    duals, temperature, ids = problem.duals, problem.temperature, batch.ids
    fresh = ~duals.visited[ids]
    step_sizes = np.where(fresh, 1 / temperature, duals.step_sizes[ids])
    theta, marginals, entropy = batch.stored()
    sample_weights, bonus = batch.sample_weights, 0.0
    scale = batch.column(sample_weights)
    together = batch.rows.sum() > 1
    for _ in range(rules.MOST_TRIALS):
        trial = theta * batch.column(1 - step_sizes * temperature) + batch.target * batch.column(step_sizes)
        if bonus and fresh.any():
            # The ½ matters only where structures differ in size: one that holds gold and more must lose too.
            trial += (batch.gold.clamp(max=1) - 0.5) * batch.column(fresh * bonus)
        new_marginals, new_entropy = batch.distribution(trial)
        change = new_marginals - marginals
        lin = dots(change, batch.target) + temperature * (new_entropy - entropy)
        move = Move(problem.weights, batch.transposed(change * scale), problem.reach)
        # All that the host needs crosses in one transfer.
        *rows, q = torch.cat([lin, batch.mask.sum(1), move.curvature()[None]]).tolist()
        gains, sizes = np.array(rows).reshape(2, -1)
        if not np.isfinite(q):
            raise InputError("the gradient of the scores holds NaN or inf; check the inputs, padding included")
        if rules.acceptable(gains @ sample_weights, q):
            break
        step_sizes, bonus = np.where(fresh, step_sizes, step_sizes * rules.RETREAT), rules.stronger(bonus)
    else:
        batch.reserve(sizes)  # It names an example that has changed.
        return
    batch.store(trial, sizes)
    move.commit()
    shares = q / np.maximum(sample_weights, 1e-300)
    if together and not fresh.all():  # Each example's share of q is how much the move lowers the scores it raised.
        with torch.no_grad():
            shares = dots(change, batch.scores - batch.rescored(closure())).cpu().numpy()
    for row in np.flatnonzero(batch.rows):
        size = step_sizes[row]
        duals.step_sizes[ids[row]] = (
            size if fresh[row] else rules.adapted(size, gains[row], shares[row], problem.aim, temperature)
        )


class Everything(Data):
    """The user's function that yields (structure, gold, ids) over all the data."""

    def __init__(self, source: Callable[[], Iterable[Any]], note: Callable[..., None] = lambda ids: None) -> None:
        if not callable(source):
            raise InputError(f"everything must be a function that yields (structure, gold, ids), got {source!r:.60}")
        self.source, self.note = source, note

    def measure(self, problem: Problem, weights: Tensor, loss_only: bool = False) -> Measurement:
        problem.weights.show(weights)
        table = np.zeros((4, len(problem.duals)))
        for batch in self.batches(problem, graph=False):
            batch.reserve()
            columns = [batch.loss(problem.objective.temperature)]
            if not loss_only:
                _, marginals, entropy = batch.stored()
                cooling = problem.temperature != problem.objective.temperature
                smooth = batch.loss(problem.temperature) if cooling else columns[0]
                columns += [smooth, dots(marginals - batch.gold, batch.target), entropy]
            table[: len(columns), batch.ids[batch.rows]] = torch.stack(columns).cpu().numpy()[:, batch.rows]
        return Measurement(*table)

    def rebuild(self, problem: Problem) -> Tensor:
        total = torch.zeros_like(problem.weights.point)
        for batch in self.batches(problem, graph=True):
            batch.reserve()
            implied_by(batch, batch.gold - batch.stored()[1], total)
        return total

    def batches(self, problem: Problem, graph: bool) -> Iterator[Batch]:
        seen = ~problem.ranks.owns(np.arange(len(problem.duals)))
        with torch.set_grad_enabled(graph):
            for item in self.source() or ():
                if not isinstance(item, tuple | list) or len(item) not in (3, 4):
                    raise InputError("everything() must yield (structure, gold, ids), with a dict of options or not")
                ids, options = as_ids(item[2], len(seen)), item[3] if len(item) == 4 else {}
                if not isinstance(options, dict) or set(options) - {"sample_weight", "cost"}:
                    raise InputError(f"options must be a dict of sample_weight and cost, got {options!r:.60}")
                self.note(ids, **options)
                batch = Batch(problem, item[0], item[1], ids)
                batch.rows &= ~seen[ids]
                seen[ids] = True
                yield batch
        if not seen.all():
            raise InputError(
                f"everything() left out {(~seen).sum()} of the {len(seen)} examples, such as {seen.argmin()}; "
                "the certificate needs them all"
            )
