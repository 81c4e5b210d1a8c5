"""Before a Triton kernel serves by default on a device, it must agree with the reference on a small case."""

from collections.abc import Callable, Hashable
from typing import Any, Generic

import torch
from torch import Tensor

from structeg.devices import LaunchError, warn_of_failure
from structeg.structures.common.checks import trusting, without_saved_tensor_hooks
from structeg.structures.common.deferred import is_capturing
from structeg.structures.common.objectives import Objective
from structeg.structures.common.parts import map_parts, present, refill
from structeg.structures.contract.base import Kind, Structure

Scorer = Callable[..., Tensor]  # from sizes to random scores
Example = Callable[[Kind, Scorer], Structure]  # a small structure that takes the same kernel as the given one
_TOLERANCE = 1e-3
PASSED: set[Hashable] = set()
FAILED: set[tuple[object, torch.device]] = set()


class SelfCheck(Generic[Kind]):
    """This wraps a structure's operations. After one has failed on a device, they all decline there."""

    def __init__(self, kind: type[Kind], example: Example[Kind], variant: Callable[[Kind], Hashable]) -> None:
        self.kind = kind
        self.example = example
        self.variant = variant

    def __call__(self, operation: str, function: Callable[..., object]) -> Callable[..., object]:
        def checked(structure: Kind, *arguments: Any) -> object:
            if structure._backend == "triton":
                return function(structure, *arguments)
            device = structure._like.device
            if (self.kind, device) in FAILED:
                return None
            objective = arguments[1] if operation == "loss" else None
            dtypes = tuple(part.dtype for part in present(structure._scores))  # Each has a binary of its own.
            case = self.kind, operation, objective, device, dtypes, self.variant(structure)
            try:
                if case not in PASSED and not is_capturing(structure._like):
                    self._compare(structure, operation, objective)
                    PASSED.add(case)
                return function(structure, *arguments)
            except (LaunchError, AssertionError) as error:
                FAILED.add((self.kind, device))
                warn_of_failure(f"the Triton kernel of {self.kind.__name__}", device, error)
                return None

        return checked

    def _compare(self, structure: Kind, operation: str, objective: Objective | None) -> None:
        like = structure._like
        generator = torch.Generator().manual_seed(0)

        def scores(*sizes: int) -> Tensor:
            return torch.randn(sizes, generator=generator, dtype=structure._dtype, device="cpu").to(like.device)

        with torch.inference_mode(False), torch.enable_grad(), trusting(), without_saved_tensor_hooks():
            small = _in_dtypes_of(structure, self.example(structure, scores))
            found, wanted = (_results(small, backend, operation, objective) for backend in ("triton", "reference"))
        rounding = max(torch.finfo(part.dtype).eps for part in present(small._scores))
        if rounding > _TOLERANCE / 2 and objective is not None and not objective.temperature:
            found, wanted = found[:1], wanted[:1]  # Coarse scores may tie, and the hinge's gradient then has a choice.
        tolerance = max(_TOLERANCE, 2 * rounding)
        torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance)


def _in_dtypes_of(structure: Structure, small: Structure) -> Structure:
    pairs = zip(small._scores, structure._scores)
    parts = [part if like is None else part.to(like.dtype) for part, like in pairs if part is not None]
    return small.with_potentials(refill(small._scores, parts))


def _results(small: Structure, backend: str, operation: str, objective: Objective | None) -> list[Tensor]:
    small._backend = "reference"
    gold = None if objective is None else small.with_potentials(map_parts(torch.neg, small._scores)).argmax()
    small._backend = backend
    if gold is not None and objective is not None:
        tracked = small.with_potentials(map_parts(lambda part: part.clone().requires_grad_(), small._scores))
        losses = tracked.loss(gold, objective.name)
        return [losses.detach(), *torch.autograd.grad(losses.sum(), present(tracked._scores))]
    if operation == "best":
        return [small.max_score(), small.score(small.argmax())]
    return [small.log_partition()] if operation == "value" else list(present(small.marginals()))
