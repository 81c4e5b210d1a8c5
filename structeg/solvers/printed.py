"""The rivals' base class, and EG as Bartlett, Collins, Taskar and McAllester (2004) print it.

That has one fixed step size, and a chosen start.
"""

import math
from abc import abstractmethod
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.errors import InputError, check_positive
from structeg.io.state import Json
from structeg.kernels.jit import helper, kernel
from structeg.kernels.simd import LANES, load, minimum, store
from structeg.kernels.vectors import combine
from structeg.linear.product import close_table, count_rows, push
from structeg.optim import rules
from structeg.optim.batch import Batch, Closure, add_implied, dots
from structeg.optim.fused.route import FusedRoute
from structeg.optim.fused.visit import (
    Buffers,
    FusedProblem,
    buffers_in,
    distribution,
    following,
    load_marginals,
    open_visits,
    prefetch_example,
    score_example,
    store_trial,
    unpack,
)
from structeg.optim.general.route import GeneralRoute, Projection
from structeg.optim.general.step import Move
from structeg.optim.problem.problem import Problem
from structeg.optim.problem.weights import snapshot
from structeg.optim.route import Route
from structeg.optim.solver import Solver


class Rival(Solver):
    """A solver whose rule has one form for the fused route and one for the general route."""

    def step(self, route: Route, ids: Array) -> None:
        if isinstance(route, FusedRoute):
            self.update_fused(route.for_steps(self.problem), ids)
            return
        assert isinstance(route, GeneralRoute)
        with route.stepping(self.problem, ids) as (batch, closure):
            self.update_batch(batch, closure)

    @abstractmethod
    def update_batch(self, batch: Batch, closure: Closure) -> None:
        """Take one joint step for all of a batch's examples."""

    @abstractmethod
    def update_fused(self, fused: FusedProblem, ids: Array) -> None:
        """Take a step for each example in turn."""


class PrintedSolver(Rival):
    share_by_gap = 0.0
    step_size: float
    start: float

    def __init__(self, problem: Problem, tol: float, seed: int | None, step_size: float, start: float) -> None:
        check_positive("step_size", step_size)
        if not isinstance(start, Real) or not math.isfinite(start):
            raise InputError(f"start must be a finite number, got {start!r}")
        self.step_size = float(step_size * problem.C)  # ρ
        self.start = float(start)
        if self.step_size * problem.temperature > 1:
            raise InputError(
                f"step_size times C must be at most 1 for {problem.objective.name}, got {self.step_size:g}"
            )
        super().__init__(problem, tol, seed)

    def first_theta(self, batch: Batch) -> Tensor:
        return batch.gold.clamp(max=1) * self.start

    def next_theta(self, batch: Batch, theta: Tensor) -> Tensor:
        stepped = rules.proposed(theta, batch.augmented, self.step_size, self.problem.temperature)
        return torch.where(batch.column(self.problem.duals.visited[batch.ids]), stepped, self.first_theta(batch))


class OnlineSolver(PrintedSolver):
    name = "OnlineEG"

    def update_batch(self, batch: Batch, closure: Closure) -> None:
        old = batch.stored()
        theta = self.next_theta(batch, old.theta)
        batch.store(theta)
        marginals, _ = batch.distribution(theta)
        change = (marginals - old.marginals) * batch.column(batch.sample_weights)
        Move(self.problem.weights, batch.transposed(change), self.problem.weight_step).commit()

    def update_fused(self, fused: FusedProblem, ids: Array) -> None:
        _update(fused, ids, self.step_size, self.start)

    def order(self, random: np.random.Generator) -> Array:
        count = len(self.problem.duals)
        return random.integers(count, size=count) if self.passes else np.arange(count)


class BatchSolver(PrintedSolver):
    """The weights stay still during a pass, and are rebuilt from the duals at its end."""

    name = "BatchEG"

    def update_batch(self, batch: Batch, closure: Closure) -> None:
        batch.store(self.next_theta(batch, batch.stored().theta))

    def update_fused(self, fused: FusedProblem, ids: Array) -> None:
        still = fused._replace(constants=fused.constants._replace(weight_step=0.0))
        _update(still, ids, self.step_size, self.start)

    def settle(self, route: Route) -> None:
        self.problem.weights.reset(route.rebuild(self.problem), 0.0)

    def audit_duals(self, route: Route) -> None:
        """Check nothing, since each certificate starts from the duals alone."""


class CompactSolver(PrintedSolver):
    """Keeps the sum z of the weights in place of duals, and does all its work at the end of a pass."""

    name = "CompactEG"
    hinge_only = True

    def __init__(self, problem: Problem, tol: float, seed: int | None, step_size: float, start: float) -> None:
        super().__init__(problem, tol, seed, step_size, start)
        self.weight_sum = torch.zeros_like(problem.weights.point)  # z

    def update_batch(self, batch: Batch, closure: Closure) -> None:
        pass

    def update_fused(self, fused: FusedProblem, ids: Array) -> None:
        pass

    def conclude(self, route: Route) -> None:
        """Derive the duals from z, certify the weights that they imply, and add those to z."""
        problem = self.problem
        total_step = self.passes * self.step_size
        mean = self.weight_sum / (total_step or 1.0)
        problem.weights.set_parameters(mean)
        implied = torch.zeros_like(mean)
        linear = 0.0
        projection = Projection(problem, mean)
        for batch in route.batches(problem, graph=True):
            projection.add(batch)
            marginals, _ = batch.distribution(self.first_theta(batch) + total_step * batch.augmented)
            usage = batch.gold - marginals
            add_implied(batch, usage, implied)
            linear -= problem.C * float(dots(usage, batch.augmented).cpu().numpy() @ batch.sample_weights)
        problem.weights.reset(implied, 0.0)
        if projection.has_changed():
            self.bounds.forget()
        self.latest_dual = self.bounds.certificate.offer_dual(implied, linear + float(mean @ implied))
        self.bounds.offer_weights(route, implied)
        self.weight_sum.add_(implied, alpha=self.step_size)

    def audit_duals(self, route: Route) -> None:
        """Check nothing, since each certificate starts from z alone."""

    def method_state(self) -> Json:
        return {"sum": snapshot(self.weight_sum)}

    def load_method_state(self, state: Json) -> None:
        self.weight_sum.copy_(state["sum"])


@kernel
def _update(fused: FusedProblem, ids: Array, step_size: float, start: float) -> None:
    """Take a step of fixed size for each example, whether or not the dual rises. A first visit only sets θ."""
    matrix, corpus, _, duals, constants = fused
    table, memory, work = open_visits(fused, ids)
    for n, i in enumerate(ids):
        buffers = buffers_in(memory, count_rows(matrix, i))
        score_example(matrix, corpus, i, following(ids, n), table, constants, buffers)
        prefetch_example(matrix, following(ids, n), duals)
        load_marginals(matrix, corpus, i, duals, buffers, work)
        if duals.visited[i]:
            unpack(matrix, i, duals.theta, duals.offsets[i], buffers.theta)
            combine(buffers.theta, 1 - step_size * constants.temperature, buffers.augmented, step_size, buffers.trial)
        else:
            _start(buffers, start)
        entropy = distribution(corpus, i, buffers.trial, buffers, work, buffers.new_marginals)
        store_trial(matrix, i, buffers, entropy, duals)
        if constants.weight_step:
            combine(buffers.new_marginals, 1.0, buffers.marginals, -1.0, buffers.spare)
            push(matrix, i, buffers.spare, -constants.weight_step * duals.sample_weights[i], table, 0.0)
    close_table(matrix, table)


@helper
def _start(buffers: Buffers, start: float) -> None:
    for row in range(len(buffers.trial)):
        for k in range(0, buffers.trial.shape[1], LANES):
            store(buffers.trial, (row, k), minimum(load(buffers.gold, (row, k)), 1.0) * start)
