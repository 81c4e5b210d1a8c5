"""Makes a problem from `EG`'s arguments."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from structeg.devices import widest
from structeg.errors import InputError, as_whole, check_positive
from structeg.io.files import PathLike
from structeg.optim.distributed.ranks import Ranks
from structeg.optim.problem.duals import Duals
from structeg.optim.problem.problem import Problem
from structeg.optim.problem.weights import Weights
from structeg.structures.contract.objectives import objective_named


def define_problem(
    parameters: Sequence[tuple[str, Tensor]],
    num_examples: int,
    C: float,
    objective: str,
    l1: float = 0.0,
    dual_storage: PathLike | None = None,
    process_group: "dist.ProcessGroup | None" = None,
) -> Problem:
    """The problem at w = 0, from named parameters and `EG`'s arguments."""
    check_positive("C", C)
    if l1 != 0:
        check_positive("l1", l1)
    num_examples = as_whole("num_examples", num_examples)
    target = objective_named(objective)
    names, tensors = zip(*parameters)
    device = tensors[0].device
    if widest(device) != torch.float64:
        raise InputError(
            f"the duals need float64, which {device.type} lacks; keep EG's parameters on the CPU, and move the "
            "features there"
        )
    return Problem(
        C=float(C),
        objective=target,
        temperature=target.temperature,
        weights=Weights(tensors, names, float(l1)),
        duals=Duals(num_examples, device, dual_storage),
        ranks=Ranks(process_group, device),
    )
