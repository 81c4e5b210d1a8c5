"""Trains any structure under any linear scorer through autograd, and checks that the scorer is linear."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.devices import LaunchError, has_triton, warn_of_failure
from structeg.errors import InputError
from structeg.optim.batch import Batch, Closure, StoredDuals, add_gradients, add_implied, dots
from structeg.optim.general import step
from structeg.optim.moments import Moments, of_batches
from structeg.optim.problem.curvature import Sketch
from structeg.optim.problem.problem import Problem, random_direction
from structeg.optim.route import JointSteps, Measurement, Route
from structeg.optim.rules import NUDGE, last_share, least_variance
from structeg.structures.common.checks import trusting
from structeg.structures.common.deferred import finish_checks
from structeg.structures.common.parts import present
from structeg.structures.contract.base import Structure

_MOST_STACKED = 2**20  # parts, of the usages that share a backward pass


class ScoredExamples(Protocol):
    def batch(self, ids: Array) -> tuple[Closure, Tensor]:
        """Return a function that scores these examples, and their gold labels."""

    def scored_batches(self, ids: Array) -> Iterable[tuple[Structure, Tensor, Array]]:
        """Give (structure, gold labels, ids) for at least these examples, in batches of any size."""


class GeneralRoute(Route):
    name = "general"
    patience = 2

    def __init__(self, examples: ScoredExamples) -> None:
        self.examples = examples

    def step(self, problem: Problem, ids: Array, joint: JointSteps, seed: int) -> None:
        """Take one joint step on these examples, in Triton kernels where those serve."""
        with self.stepping(problem, ids) as (batch, closure):
            if problem.targets.any_pending(ids):
                step.complete_and_follow(batch)
                batch = batch.again(closure)
            if not problem.duals.visited.any():
                step.begin(joint, batch, seed)
            if joint.tries_triton and has_triton(problem.duals.theta):
                from structeg.optim.general import triton_step

                try:
                    triton_step.update(joint, batch, closure)
                    return
                except LaunchError as error:
                    warn_of_failure("EG's Triton step", batch.mask.device, error)
                    joint.tries_triton = False
                    problem.weights.set_parameters_to_iterate()
                    batch = batch.again(closure)
            step.update(joint, batch, closure)

    @contextmanager
    def stepping(self, problem: Problem, ids: Array) -> Iterator[tuple[Batch, Closure]]:
        """Score these examples at the present weights, for one step. Before the first, the scorer is checked."""
        closure, gold = self.examples.batch(ids)
        weights = problem.weights
        weights.set_parameters_to_iterate()
        if not problem.probed:
            try:
                check_scorer(Batch(problem, closure(), gold, ids), closure)
            finally:
                weights.set_parameters_to_iterate()
            problem.probed = True
        with trusting(_is_trusted(problem, ids)):
            yield Batch(problem, closure(), gold, ids), closure

    def complete(self, problem: Problem, weights: Tensor) -> None:
        problem.weights.set_parameters(weights)
        for batch in self.batches(problem, graph=False):
            step.complete(batch)

    def slacks(self, problem: Problem, weights: Tensor) -> Array:
        problem.weights.set_parameters(weights)
        slacks = np.zeros(len(problem.duals))
        for batch in self.batches(problem, graph=False):
            slacks[batch.ids] = step.slacks(batch).numpy(force=True)
        return slacks

    def measure(self, problem: Problem, weights: Tensor) -> Measurement:
        return self._checked_measure(problem, weights, None)

    def respond(self, problem: Problem, weights: Tensor) -> tuple[Measurement, Tensor]:
        implied = torch.zeros_like(weights)
        return self._checked_measure(problem, weights, implied), implied

    def moments(self, problem: Problem, with_tables: bool, seed: int) -> Moments:
        return of_batches(problem, self.batches(problem, graph=True), with_tables, seed)

    def losses(self, problem: Problem, weights: Tensor) -> Array:
        problem.weights.set_parameters(weights)
        columns = _Columns(problem)
        with trusting(_is_trusted(problem, problem.local_ids())):
            for batch in self.batches(problem, graph=False):
                columns.add(batch, batch.loss(problem.objective.temperature))
        return columns.read(count=1, reserve=False)[0]

    def inputs_changed(self, problem: Problem) -> bool:
        return self.measure(problem, problem.weights.iterate()).inputs_changed

    def rebuild(self, problem: Problem) -> Tensor:
        total = torch.zeros_like(problem.weights.point)
        columns = _Columns(problem)
        for batch in self.batches(problem, graph=True):
            columns.add(batch)
            add_implied(batch, batch.gold - batch.stored().marginals, total)
        columns.read(count=0)
        return total

    def sketch(self, problem: Problem, rows: int, rounds: int, random: np.random.Generator) -> Sketch:
        sketcher = Sketcher(problem, rows, rounds, random)
        for batch in self.batches(problem, graph=True):
            sketcher.add(batch)
        return sketcher.sketch

    def batches(self, problem: Problem, graph: bool) -> Iterator[Batch]:
        problem.duals.collect()
        count = len(problem.duals)
        seen = ~problem.ranks.owns(np.arange(count))
        with torch.set_grad_enabled(graph):
            for structure, gold, ids in self.examples.scored_batches(problem.ranks.share_of(count)):
                batch = Batch(problem, structure, gold, ids)
                batch.rows &= ~seen[ids]
                seen[ids] = True
                yield batch
        if not seen.all():
            raise InputError(
                f"everything() left out {(~seen).sum()} of the {count} examples, such as {seen.argmin()}; "
                "the certificate needs them all"
            )

    def _checked_measure(self, problem: Problem, weights: Tensor, implied: Tensor | None) -> Measurement:
        problem.weights.set_parameters(weights)
        with trusting(trusted := _is_trusted(problem, problem.local_ids())):
            measured = self._measure(problem, weights, implied)
        if trusted and (measured.inputs_changed or not np.isfinite(measured.smooth_loss).all()):
            for _ in self.batches(problem, graph=False):  # Their checks name what is wrong.
                pass
            finish_checks()
        return measured

    def _measure(self, problem: Problem, weights: Tensor, implied: Tensor | None) -> Measurement:
        """Measure all examples. With `implied`, the duals respond first, and their w(α) is added to it."""
        temperature = problem.temperature
        cooling = temperature != problem.objective.temperature
        projection = Projection(problem, weights)
        columns = _Columns(problem)
        for batch in self.batches(problem, graph=projection.needs_graph or implied is not None):
            projection.add(batch)
            duals = batch.stored() if implied is None else _respond(batch, implied)
            linear = dots(duals.marginals - batch.gold, batch.augmented)
            smooth_loss = batch.loss(temperature) if implied is None else linear + temperature * duals.entropy
            loss = batch.loss(problem.objective.temperature) if cooling else smooth_loss
            columns.add(batch, loss, smooth_loss, linear, duals.entropy, batch.gold.sum(1))
        table = columns.read(count=5)
        return Measurement(table[0], table[1], table[2], table[3], float(table[4].sum()), projection.has_changed())


def _respond(batch: Batch, implied: Tensor) -> StoredDuals:
    theta = batch.augmented / batch.problem.temperature
    marginals, entropy = batch.distribution(theta)
    batch.store(theta)
    add_implied(batch, batch.gold - marginals, implied)
    return StoredDuals(theta, marginals, entropy)


def _is_trusted(problem: Problem, ids: Array) -> bool:
    """Tell whether these examples are spared the checks of values: on an accelerator, once they have passed."""
    return not (problem.weights.point.is_cpu or problem.duals.may_be_unvisited(ids))


class _Columns:
    """Gathers numbers for each example on the device, so that a whole pass waits once."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.ids: list[Array] = []  # −1 for a row that does not count
        self.values: list[Tensor] = []

    def add(self, batch: Batch, *columns: Tensor) -> None:
        self.ids.append(np.where(batch.rows, batch.ids, -1))
        self.values.append(torch.stack([batch.mask.sum(1), *columns]))

    def read(self, count: int, reserve: bool = True) -> Array:
        """Return the table [count, all examples]. Reserving their duals names one whose size has changed."""
        duals = self.problem.duals
        table = np.zeros((count, len(duals)))
        if self.ids:
            ids = np.concatenate(self.ids)
            values = torch.cat(self.values, 1).numpy(force=True)[:, ids >= 0]
            finish_checks()
            if reserve:
                duals.reserve(ids[ids >= 0], values[0].astype(np.int64))
            table[:, ids[ids >= 0]] = values[1:]
        return table


class Projection:
    """Adds up the problem's `Fingerprint` over one pass through the data."""

    def __init__(self, problem: Problem, weights: Tensor) -> None:
        self.problem = problem
        self.weights = weights
        known = problem.fingerprint.pullback
        self.needs_graph = known is None
        self.pullback = torch.zeros_like(weights) if known is None else known
        self.sums = weights.new_zeros(2)  # the projection, and the squares that say how much of it is rounding
        self.exact = problem.is_exact

    def add(self, batch: Batch) -> None:
        parts = present(batch.scored.potentials)
        self.exact &= all(part.dtype == torch.float64 for part in parts)
        direction = random_direction(batch.column(batch.ids), batch.mask)
        direction.masked_fill_(batch.forbidden | batch.column(~batch.rows), 0.0)
        terms = (batch.augmented + batch.gold).mul_(direction).flatten()
        self.sums += torch.stack([terms.sum(), terms @ terms])
        if self.needs_graph and any(part.requires_grad for part in parts):
            add_gradients(self.problem.weights, batch.transposed(direction), 1.0, self.pullback)

    def has_changed(self) -> bool:
        fingerprint = self.problem.fingerprint
        fingerprint.pullback = self.pullback
        terms = self.pullback * self.weights
        self.sums += torch.stack([-terms.sum(), terms @ terms])
        value, squares = self.problem.ranks.totals(*self.sums.tolist())
        return fingerprint.has_changed(value, (1e-10 if self.exact else 1e-5) * squares**0.5)


@torch.no_grad()
def check_scorer(batch: Batch, closure: Closure) -> None:
    """Score the batch at a few random weights. The parameters are left changed."""
    for part in present(batch.scored.potentials):
        if part.dtype in (torch.float16, torch.bfloat16):
            raise InputError(f"the scores are {part.dtype}, too coarse for a certificate; compute them in float32")
    weights = batch.problem.weights
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(len(weights.point), generator=generator, device="cpu").to(weights.point) for _ in range(2))
    usage = (
        torch.randn(batch.scores.shape, generator=generator, device="cpu")
        .to(batch.scores)
        .masked_fill_(batch.unused, 0.0)
    )
    pull = torch.zeros_like(weights.point)
    add_gradients(weights, batch.transposed(usage), 1.0, pull)

    def scores(vector: Tensor) -> Tensor:
        weights.set_parameters(vector)
        return batch.rescored(closure())

    def differ(x: Tensor, y: Tensor, tolerance: float) -> bool:
        return not (x - y).norm() <= tolerance * (x.norm() + y.norm())

    def bends(a: Tensor, b: Tensor) -> bool:
        return differ(scores(a) - scores(b), scores(a - b) - scores(0 * a), 2e-3)

    if differ(scores(a), scores(a), 1e-5):
        raise InputError(
            "the scorer is not deterministic: the same weights gave different scores. EG needs fixed features, so "
            "switch off dropout (model.eval())"
        )
    if bends(a, b):
        culprits = []
        for number, name in enumerate(weights.names):
            alone = torch.zeros_like(a)
            weights.split(alone)[number].fill_(1.0)
            if bends(a * alone, b * alone):
                culprits.append(name)
        raise InputError(
            f"the scorer is not linear in {', '.join(culprits) or 'its parameters taken together'}. Give EG only "
            "the parameters of the last linear layer and the structure's own, and freeze the others"
        )
    # The backward pass must be the forward's transpose: ⟨u, Φv⟩ = ⟨Φᵀu, v⟩, here for a v along Φᵀu.
    along = pull * (a.norm() / pull.norm())
    offset = scores(0 * a)
    forward = (usage * (scores(along) - offset)).sum()
    backward = pull @ along
    if pull.norm() > 0 and (forward - backward).abs() > 1e-2 * backward + 1e-5 * offset.norm():
        raise InputError(
            "the scores do not follow the parameters as their gradient says; compute all of them inside the closure"
        )


class Sketcher:
    """Sketches the curvature. A backward pass sums over its batch, so each row of the sketch takes its own pass."""

    def __init__(self, problem: Problem, rows: int, rounds: int, random: np.random.Generator) -> None:
        self.problem = problem
        self.rounds = rounds
        self.random = random
        self.rows = problem.weights.point.new_zeros(rows, len(problem.weights.point))
        self.filled = 0
        self.directions = 0
        self.stacks = True  # whether the scorer's backward pass takes a stack of usages

    @property
    def sketch(self) -> Sketch:
        return Sketch(self.rows, self.directions)

    def add(self, batch: Batch) -> None:
        """Add the directions of a batch's examples to the sketch's rows."""
        share = math.ceil(len(self.rows) * len(batch.ids) / len(self.problem.duals))
        for usage in self._directions(batch):
            active = usage.any(1)
            count = int(active.sum())
            if not count:
                continue
            self.directions += count
            groups = (active.cumsum(0) - 1) % share  # the examples of a group share a row
            numbers = torch.arange(min(count, share), device=usage.device)
            for chunk in numbers.split(max(_MOST_STACKED // usage.numel(), 1)):
                pulled = self._transposed(batch, usage * (groups == chunk[:, None])[..., None])
                self.rows.index_add_(0, (self.filled + chunk) % len(self.rows), pulled)
            self.filled += len(numbers)

    def _directions(self, batch: Batch) -> Iterator[Tensor]:
        """Give each round's directions [B,P], as `problem/curvature.py` defines them; 0 where none is left."""
        duals = batch.stored()
        sample_weights = batch.column(batch.sample_weights)
        found: list[Tensor] = []
        for number in range(self.rounds):
            z = torch.from_numpy(self.random.standard_normal(batch.gold.shape)).to(batch.gold)
            z.masked_fill_(batch.unused, 0.0)
            nudged, _ = batch.distribution(duals.theta + NUDGE * z)
            u = (nudged - duals.marginals) / NUDGE
            whole = dots(u, z)[:, None]
            for earlier in found:
                u -= earlier * dots(earlier, z)[:, None]
            variance = dots(u, z)[:, None]
            found.append(torch.where(variance > least_variance(whole), u / variance.sqrt(), 0.0))
            share = last_share(variance.clamp(min=0.0)) if number == self.rounds - 1 else 1.0
            yield found[-1] * (sample_weights * share).sqrt()

    def _transposed(self, batch: Batch, usages: Tensor) -> Tensor:
        """Return Φᵀ·usage as a flat vector, for each of a stack of usages."""
        weights = self.problem.weights
        pulled = weights.point.new_zeros(len(usages), len(weights.point))
        if self.stacks:
            try:
                gradients = batch.transposed(usages)
            except RuntimeError:  # Sparse gradients cannot be stacked, nor those of some custom functions.
                self.stacks = False
            else:
                targets = pulled.split([parameter.numel() for parameter in weights.parameters], 1)
                for target, gradient in zip(targets, gradients):
                    if gradient is not None:
                        target.copy_(gradient.reshape(target.shape))
                return pulled
        for usage, total in zip(usages, pulled):
            add_gradients(weights, batch.transposed(usage), 1.0, total)
        return pulled
