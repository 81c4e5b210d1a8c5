"""The exponentiated gradient optimizer."""

from typing import ClassVar

import torch.distributed as dist
from torch import Tensor

from structeg.errors import InputError, check_positive
from structeg.io.files import PathLike
from structeg.io.state import Json
from structeg.optim.eg_solver import EGSolver
from structeg.optim.optimizer import DualOptimizer, Everything, Params
from structeg.optim.problem.problem import define_problem


class EG(DualOptimizer[EGSolver]):
    """Minimises ½‖w‖² + l1·‖w‖₁ + C Σ_i loss_i(w) by exponentiated gradient steps on the dual.

    The scores must be linear in `params`, which are set to zero here, and put back if the first step is refused.
    There is no learning rate. Training has converged when the duality gap proves that the objective is within `tol`,
    relatively, of its minimum.

    Args:
        params: the weights w, in float32 or float64, or their (name, parameter) pairs, or groups of them. A group's
            `weight_decay`, 1 by default, multiplies its ½‖w‖². With a small one such as 1e-4, a bias is all but free.
        num_examples: examples are known by their ids, from 0 to `num_examples` − 1.
        C: the weight of the losses.
        objective: "hinge", "log" or "softmax_margin".
        tol: the relative duality gap at which to stop.
        l1: the weight of the L1 term.
        seed: for the order of visits; drawn from torch's generator if None.
        dual_storage: None keeps the duals beside the parameters, "cpu" in host memory, a folder in a mapped file.
        process_group: trains with these processes. Example i belongs to rank i mod R.

    >>> from structeg import LinearChain
    >>> x, y = torch.eye(2)[torch.tensor([[0, 1, 1], [1, 0, 0]])], torch.tensor([[0, 1, 1], [1, 0, 0]])
    >>> head, transitions = torch.nn.Linear(2, 2), torch.zeros(2, 2, requires_grad=True)
    >>> model = lambda inputs: LinearChain(head(inputs), transitions)
    >>> optimizer = EG([*head.parameters(), transitions], num_examples=2)
    >>> for _ in optimizer.passes(100):
    ...     for ids in optimizer.batches(32):
    ...         optimizer.step(lambda: model(x[ids]), gold=y[ids], ids=ids)
    ...     report = optimizer.end_pass(lambda: [(model(x), y, [0, 1])])
    >>> report.gap <= 1e-3
    True
    """

    _group_settings: ClassVar[tuple[str, ...]] = ("weight_decay",)

    def __init__(
        self,
        params: Params,
        num_examples: int,
        C: float = 1.0,
        objective: str = "hinge",
        tol: float = 1e-3,
        *,
        l1: float = 0.0,
        seed: int | None = None,
        dual_storage: PathLike | None = None,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        def make_solver(parameters: list[tuple[str, Tensor]]) -> EGSolver:
            problem = define_problem(parameters, num_examples, C, objective, l1, dual_storage, process_group)
            decays = {id(parameter): _decay(group) for group in self.param_groups for parameter in group["params"]}
            problem.weights.set_decay([decays[id(parameter)] for _, parameter in parameters])
            return EGSolver(problem, tol, seed)

        super().__init__(params, make_solver)

    def refresh(self, everything: Everything) -> None:
        """Rebuild the weights from the duals after the inputs have changed. Earlier bounds are dropped."""
        with self._route_over(everything) as route:
            self._solver.refresh(route)

    def warm_start(self, C: float) -> None:
        """Go on to another C from the present duals. Earlier bounds are dropped."""
        self._solver.warm_start(C)


def _decay(group: Json) -> float:
    decay = group.get("weight_decay", 1.0)
    if decay == 0:
        raise InputError(
            "weight_decay must be above 0, since EG's dual exists only where every weight has a penalty; "
            "with 1e-4, the weights are all but free"
        )
    check_positive("weight_decay", decay)
    return float(decay)
