"""Training a tagger of many labels on the active route, which revises its lattices between passes."""

import torch

from structeg.arrays import Array
from structeg.io.state import Json
from structeg.models.tagger.active import ActiveRoute, ActiveSet
from structeg.optim.eg_solver import EGSolver
from structeg.optim.problem.weights import lengthened
from structeg.optim.solver import Solver
from structeg.training.runs.dual import DualRun

_SWEEPS = 3  # A visit to a lattice costs far less than its share of the certificate.
_WORTH_REVISING = 0.1  # the violations' size, beside the gaps that the visits can close


class ActiveRun(DualRun):
    training_set: ActiveSet
    route: ActiveRoute

    def state(self) -> Json:
        return super().state() | {"active": self.training_set.state()}

    def load(self, state: Json, optimizer_states: list[Json]) -> None:
        self.training_set.load(state["active"])
        self._start_on_new_lattices()
        super().load(state, optimizer_states)

    def adopt(self, solver_state: Json, hashes: Array, progress: Json) -> int:
        if "active" in progress:  # A run that starts again from its own checkpoint has its lattices already.
            self.training_set.adopt(progress["active"], self._origins(hashes))
            self._start_on_new_lattices()
        return super().adopt(solver_state, hashes, progress)

    def _new_solver(self) -> Solver:
        solver = super()._new_solver()
        assert isinstance(solver, EGSolver)
        solver = EGSolver(solver.problem, solver.tol, solver.seed, may_turn=False)
        solver.sweeps = _SWEEPS
        return solver

    def _start_on_new_lattices(self) -> None:
        self.route = self.training_set.route(fused=True)
        self.solver = self._new_solver()

    def _end_pass(self) -> None:
        super()._end_pass()
        problem = self.solver.problem
        report = self.solver.report
        assert report is not None
        violations = self.route.violations @ problem.duals.sample_weights
        if not report.converged and violations > _WORTH_REVISING * (self.route.gaps @ problem.duals.sample_weights):
            self._revise()

    def _revise(self) -> None:
        duals = self.solver.problem.duals
        with self.solver.working():
            marginals = self.route.node_marginals(self.solver.problem)
            theta = self.training_set.revise(self.route.nominees, marginals, duals.theta.numpy(), duals.offsets, self.C)
            self.route = self.training_set.route(fused=True)
            self._check_memory()
            duals.replace(torch.from_numpy(theta), self.route.sizes)
            self._eg.relayout(self.route)
        if self.kept is not None:
            self.kept["weights"] = lengthened(self.kept["weights"].flatten(), len(self.training_set.pairs))
