"""The general route: any structure and any linear scorer, through autograd."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError
from structeg.optim.problem.curvature import Sketch
from structeg.optim.problem.fingerprint import random_direction
from structeg.optim.problem.problem import Problem
from structeg.optim.routes import moments
from structeg.optim.routes.base import Measurement, Route, UpdateRule
from structeg.optim.routes.batch import Batch, Closure, StoredDuals, dots
from structeg.optim.routes.gradients import add_gradients, add_implied
from structeg.optim.routes.probe import check_scorer
from structeg.optim.routes.sketcher import Sketcher
from structeg.structures.contract.base import Structure
from structeg.structures.contract.checks import trusting
from structeg.structures.contract.deferred import finish_checks
from structeg.structures.contract.parts import present


class ScoredExamples(Protocol):
    def batch(self, ids: Array) -> tuple[Closure, Tensor]:
        """A function that scores these examples, and their gold labels."""

    def scored_batches(self, ids: Array) -> Iterable[tuple[Structure, Tensor, Array]]:
        """(structure, gold labels, ids) for at least these examples, in batches of any size."""


class GeneralRoute(Route):
    name = "general"

    def __init__(self, examples: ScoredExamples) -> None:
        self.examples = examples

    def update(self, problem: Problem, rule: UpdateRule, ids: Array) -> None:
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
            rule.update_batch(Batch(problem, closure(), gold, ids), closure)

    def measure(self, problem: Problem, weights: Tensor) -> Measurement:
        return self._checked_measure(problem, weights, None)

    def respond(self, problem: Problem, weights: Tensor) -> tuple[Measurement, Tensor]:
        implied = torch.zeros_like(weights)
        return self._checked_measure(problem, weights, implied), implied

    def moments(self, problem: Problem, with_tables: bool, seed: int) -> moments.Moments:
        return moments.of_batches(problem, self.batches(problem, graph=True), with_tables, seed)

    def losses(self, problem: Problem, weights: Tensor) -> Array:
        problem.weights.set_parameters(weights)
        columns = _Columns(problem)
        with trusting(_is_trusted(problem, problem.ranks.own(len(problem.duals)))):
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
            for structure, gold, ids in self.examples.scored_batches(problem.ranks.own(count)):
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
        with trusting(trusted := _is_trusted(problem, problem.ranks.own(len(problem.duals)))):
            measured = self._measure(problem, weights, implied)
        if trusted and (measured.inputs_changed or not np.isfinite(measured.smooth_loss).all()):
            for _ in self.batches(problem, graph=False):  # Their checks name what is wrong.
                pass
            finish_checks()
        return measured

    def _measure(self, problem: Problem, weights: Tensor, implied: Tensor | None) -> Measurement:
        """With `implied`, the duals respond first, and their w(α) is added to it."""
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
    """On an accelerator the checks of values take many launches, so examples that have passed them once are spared."""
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
        """[count, all examples]. Reserving their duals names an example whose number of parts has changed."""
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
