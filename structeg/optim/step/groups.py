"""EG's joint step on the fused route, which a curvature needs."""

import numpy as np
import torch

from structeg.arrays import Array, starts_of
from structeg.optim.problem.curvature import Curvature
from structeg.optim.problem.problem import Problem
from structeg.optim.routes.visit import FusedProblem
from structeg.optim.step import groups_kernel, rules

_SMALLEST_GROUP = 32
_GROUPS_A_PASS = 16


def update_in_groups(problem: Problem, curvature: Curvature, fused: FusedProblem, ids: Array, aim: float) -> None:
    size = max(len(problem.duals) // _GROUPS_A_PASS, _SMALLEST_GROUP)
    for begin in range(0, len(ids), size):
        _joint_step(problem, curvature, fused, np.unique(ids[begin : begin + size]), aim)


def _joint_step(problem: Problem, curvature: Curvature, fused: FusedProblem, ids: Array, aim: float) -> None:
    duals = problem.duals
    starts = starts_of(duals.sizes[ids])
    theta, marginals, changes = np.empty((3, starts[-1]))
    entropies, gains = np.empty((2, len(ids)))
    trial = groups_kernel.Trial(ids, starts, duals.step_sizes[ids], theta, marginals, changes, entropies, gains)
    for _ in range(rules.MOST_TRIALS):
        gradient = np.zeros_like(fused.weights)
        groups_kernel.propose(fused, trial, gradient)
        fall = problem.weight_step * curvature.solve(torch.from_numpy(gradient.ravel())).numpy().reshape(gradient.shape)
        if rules.acceptable(float(gains @ duals.sample_weights[ids]), float(np.vdot(gradient, fall))):
            groups_kernel.accept(fused.matrix, fused.duals, trial, fall, aim, fused.constants.temperature)
            fused.weights[:] -= fall
            return
        trial.step_sizes[:] *= rules.RETREAT
