"""The rivals as torch optimizers. Their first arguments are `EG`'s."""

from typing import ClassVar

from torch import Tensor

from structeg.optim.eg import EG
from structeg.optim.optimizer import DualOptimizer, Params
from structeg.optim.problem.problem import define_problem
from structeg.optim.solver import Solver
from structeg.solvers.marginals import FrankWolfeSolver, SMOSolver, SMOThenEGSolver
from structeg.solvers.printed import BatchSolver, CompactSolver, OnlineSolver, PrintedSolver


class _Printed(DualOptimizer[PrintedSolver]):
    _solver_class: ClassVar[type[PrintedSolver]]

    def __init__(
        self,
        params: Params,
        num_examples: int,
        C: float = 1.0,
        objective: str = "hinge",
        tol: float = 1e-3,
        *,
        step_size: float,
        start: float = 0.0,
        seed: int | None = None,
    ) -> None:
        def make_solver(parameters: list[tuple[str, Tensor]]) -> PrintedSolver:
            problem = define_problem(parameters, num_examples, C, objective)
            return self._solver_class(problem, tol, seed, step_size, start)

        super().__init__(params, make_solver)


class OnlineEG(_Printed):
    """θ_i ← θ_i + ηC(ℓ_i + s_i) for examples drawn uniformly, with w updated after each.

    `step_size` is η. θ starts at `start` on the gold parts and 0 elsewhere; the first pass only sets that. At a
    temperature of 1, θ also decays by ηC. On the general route the paper's algorithm is that of batch size 1.
    """

    _solver_class = OnlineSolver


class BatchEG(_Printed):
    """The paper's Figure 2: every θ takes its step at the same w. The arguments are those of `OnlineEG`."""

    _solver_class = BatchSolver


class CompactEG(_Printed):
    """`BatchEG` for `hinge` without duals: after t steps θ = start + tηC·ℓ + ⟨z, φ⟩, with z the sum of the ηC·w.

    All work happens in `end_pass`, and `step` may be left out.
    """

    _solver_class = CompactSolver


class _ByMarginals(DualOptimizer[Solver]):
    _solver_class: ClassVar[type[Solver]]

    def __init__(
        self,
        params: Params,
        num_examples: int,
        C: float = 1.0,
        objective: str = "hinge",
        tol: float = 1e-3,
        *,
        seed: int | None = None,
    ) -> None:
        def make_solver(parameters: list[tuple[str, Tensor]]) -> Solver:
            return self._solver_class(define_problem(parameters, num_examples, C, objective), tol, seed)

        super().__init__(params, make_solver)


class FrankWolfe(_ByMarginals):
    """Solves `hinge` for any structure. It visits examples by their gaps, and certifies a weighted average too."""

    _solver_class = FrankWolfeSolver


class SMO(_ByMarginals):
    """Solves `hinge` for chains. A visit moves mass from the worst supported labelling to the best, a few times."""

    _solver_class = SMOSolver


class SMOThenEG(EG):
    """Runs `SMO` for `smo_passes`, and then `EG` from the θ that has its marginals."""

    _group_settings = ()

    def __init__(
        self,
        params: Params,
        num_examples: int,
        C: float = 1.0,
        objective: str = "hinge",
        tol: float = 1e-3,
        *,
        smo_passes: int = 5,
        seed: int | None = None,
    ) -> None:
        def make_solver(parameters: list[tuple[str, Tensor]]) -> SMOThenEGSolver:
            return SMOThenEGSolver(define_problem(parameters, num_examples, C, objective), tol, seed, smo_passes)

        super(EG, self).__init__(params, make_solver)
