"""Says once that the gap has stopped falling, and why it probably has."""

import math

import torch

from structeg.optim.problem.curvature import MOST_WEIGHTS
from structeg.optim.proximal.curvature_schedule import can_follow_curvature
from structeg.optim.solver import Solver

_PATIENCE = 50  # passes; or a third of all passes so far, since a hinge's gap falls ever more slowly
_PROGRESS = 0.9  # A gap below this share of the last mark is progress.


class StallWatch:
    def __init__(self) -> None:
        self.mark = math.inf
        self.passes_since = 0
        self.warned = False

    def check(self, solver: Solver) -> str | None:
        """After a pass: a warning, or None."""
        report = solver.report
        if report is None or report.converged:
            self.mark = math.inf
            return None
        certificate = solver.bounds.certificate
        distance = certificate.primal - certificate.dual  # It falls also while the gap stays near 1.
        if distance < _PROGRESS * self.mark:
            self.mark = distance
            self.passes_since = 0
            return None
        self.passes_since += 1
        if self.warned or self.passes_since < max(_PATIENCE, report.passes // 3):
            return None
        self.warned = True
        return (
            f"the gap has stalled at {report.gap:.3g} for {self.passes_since} passes, above tol {solver.tol:g}; "
            f"{_likely_cause(solver, report.gap)}"
        )


def _likely_cause(solver: Solver, gap: float) -> str:
    problem = solver.problem
    own = problem.ranks.own(len(problem.duals))
    unvisited = own[~problem.duals.visited[own]]
    if len(problem.duals.theta) > 1 and len(unvisited):
        return f"{len(unvisited)} examples, such as {unvisited[0]}, have had no step, so check the ids given to step"
    single = any(parameter.dtype == torch.float32 for parameter in problem.weights.parameters)
    rounding = 10 * solver.bounds.noise / solver.bounds.certificate.primal if solver.bounds.noise else 0.0
    if gap < max(rounding, 1e-5 if single else 1e-11):
        return "that is about the rounding of the scores, so raise tol" + " or use float64" * single
    if problem.objective.temperature == 0 and gap < 1e-3:
        return "the hinge closes so small a gap slowly, so raise tol or use the objective log"
    if not can_follow_curvature(problem):
        return (
            "the likely cause is a large C, or features far from 0 or of unlike scale, which EG adapts to only without "
            f"l1 and up to {MOST_WEIGHTS:,} weights; lower C, or scale them"
        )
    advice = "the likely cause is a C that is large for the size of the features, so lower C"
    return advice + "; if they lie very far from 0, use float64" * single
