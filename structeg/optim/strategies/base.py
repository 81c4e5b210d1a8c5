"""What every strategy offers to the solver."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from structeg.arrays import Array
from structeg.io.state import Json
from structeg.optim.certificate import PassBounds
from structeg.optim.problem.problem import Problem
from structeg.optim.route import Measurement, Route

FIRST_TEMPERATURE = 0.5
COLDEST = 1e-9
_REHEATED = 1 / 16  # A changed problem is solved sooner from this τ than from the cold one that the last run ended on.


class FinishedPass(NamedTuple):
    """What a strategy learns of the pass that has just ended."""

    route: Route
    bounds: PassBounds
    number: int  # from 0
    gap: float  # the certified one
    tol: float
    seed: int
    revisits: Array  # each example's visits, apart from its first ever
    largest_step: int  # the most examples that a step has had
    to_float64: Callable[[], None]  # turns the weights to float64, which all but the plainest steps need

    def random(self, rank: int) -> np.random.Generator:
        """Return random numbers that a resumed run repeats."""
        return np.random.default_rng([self.seed, self.number, rank, 1])


class Strategy(ABC):
    """Sets the temperature τ and the proximal term for the next pass. It may hand over to another strategy."""

    method: str | None = None  # what a report calls it, if that is not the solver's name
    takes_steps = True  # whether the duals change in EG's steps, and not all at once in `settle`
    rebuilds_weights = False  # whether `settle` derives w(α) from the duals alone
    moves_one_by_one = False  # whether each example can take up a new gold at its own visit
    earlier_weights: Tensor | None = None  # of a run whose duals the solver has adopted

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @abstractmethod
    def advance(self, finished: FinishedPass) -> "Strategy":
        """Prepare the next pass, and return the strategy for it."""

    @abstractmethod
    def forget_progress(self) -> None:
        """Drop the objective's earlier values, which no longer compare with those to come."""

    @abstractmethod
    def state_dict(self) -> Json: ...

    def forget(self) -> None:
        """Drop all that was learned about a problem that has changed."""
        self.forget_progress()

    def settle(self, route: Route) -> Measurement | None:
        """Bring the weights and the duals into line before the certificate. Return a measurement if that gave one."""
        return None

    def suit_route(self, route: Route) -> None:  # noqa: B027
        """Adapt a loaded state to this route, and to weights that have grown in number."""

    def refresh(self, route: Route, best: Tensor | None, seed: int) -> "Strategy":
        """Go on from the duals after the inputs have changed. `best` are the certified weights so far."""
        problem = self.problem
        problem.weights.recentre(best, route.implied(problem), problem.weights.kappa)
        return self

    def change_C(self, ratio: float, best: Tensor | None) -> None:
        """Go on from the duals after C has been multiplied by `ratio`."""
        weights = self.problem.weights
        implied = weights.implied() * ratio
        # A softer problem needs less of the proximal term, but enough to hold w near where it was.
        stiffness = max((1 + weights.kappa) * self.reheat(self.problem.temperature), 2.0)
        weights.recentre(best, implied, max(stiffness * ratio - 1, 0.0) if weights.curvature is None else 0.0)

    def reheat(self, reached: float) -> float:
        """Set τ for a changed problem, whose duals come from the temperature `reached`. Return `reached`/τ."""
        problem = self.problem
        step_sizes = problem.duals.step_sizes
        problem.temperature = problem.objective.temperature or max(reached, _REHEATED)
        step_sizes.clip(max=1 / problem.temperature, out=step_sizes)
        return reached / problem.temperature
