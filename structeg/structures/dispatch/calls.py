"""The one wrapper: a structure's methods call these, which run a kernel under autograd, or else the reference.

In the semiring `LOG` the value is the log-partition, and its gradient the marginals. In `MAX` they are the best score
and the best structure's indicator.
"""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from structeg.semirings import LOG, MAX, Semiring
from structeg.structures.contract.checks import check_tensor
from structeg.structures.contract.objectives import Objective
from structeg.structures.contract.parts import Parts, map_parts, present, refill
from structeg.structures.dispatch import operators
from structeg.structures.dispatch.autograd import KernelMarginals, KernelValue, needs_gradient, unless_changed
from structeg.structures.dispatch.choice import choose, run
from structeg.structures.dispatch.results import Marginals, Scores, with_nan_rows

if TYPE_CHECKING:
    from structeg.structures.contract.base import Structure
    from structeg.structures.contract.inference import Inference


def value(structure: "Inference", semiring: Semiring) -> Tensor:
    if operators.is_opaque(structure):
        return operators.value(structure, semiring)
    if _is_tracked(structure):
        if (found := by_kernel(structure, semiring)) is not None:
            again = unless_changed(vars(structure).values(), lambda: marginals(structure, semiring)[1])
            return KernelValue.apply(found, again, True, *structure._scores)
    elif (values := values_by_kernel(structure, semiring)) is not None:
        return values
    return structure._total(semiring)


def marginals(structure: "Inference[Parts]", semiring: Semiring) -> tuple[Tensor, Parts]:
    """Return the value and its gradient. Gradients flow through both."""
    if (found := by_kernel(structure, semiring)) is None:
        return structure._derive(semiring)
    scores = structure._scores
    parts = map_parts(lambda _, part: part, scores, found.parts)
    if not _is_tracked(structure):
        return found.values, parts
    kept = structure._with_copies()
    values = KernelValue.apply(found, lambda: marginals(kept, semiring)[1], False, *scores)
    if semiring is MAX:
        return values, parts

    def reference(*given: Tensor) -> tuple[Tensor, ...]:
        return present(kept.with_potentials(refill(scores, given))._derive(LOG)[1])

    covariance = functools.partial(run, "covariance", kept)
    detached = [part.detach() for part in present(parts)]
    return values, refill(parts, KernelMarginals.apply(detached, covariance, reference, *present(scores)))


def best(structure: "Inference") -> Tensor:
    if operators.is_opaque(structure):
        return operators.argmax(structure)
    found = run("best", structure)
    return structure._best_by_reference() if found is None else found.labels


def sample(structure: "Structure", count: int, generator: torch.Generator | None) -> Tensor:
    found = run("sample", structure, count, generator)
    return structure._sample_by_reference(count, generator) if found is None else found


def fused_loss(structure: "Structure", labels: Tensor, objective: Objective, cost: Tensor | None) -> Tensor | None:
    """Return the loss from a kernel that subtracts the gold too, or None. `_loss` explains wrong labels."""
    if not list(choose("loss", structure)):
        return None
    check_tensor("labels", labels, "integer", structure._like, structure._label_shape)
    if (found := run("loss", structure, labels, objective, cost)) is None:
        return None
    if not needs_gradient(structure._scores):
        return found.values

    @torch.enable_grad()
    def again() -> Scores:
        """Derive the gradients in the general way, which has a graph."""
        copy = structure.with_potentials(map_parts(Tensor.clone, structure.potentials))
        losses = copy._loss(labels, objective.name, cost)
        tracked = [part for part in present(copy._scores) if part.requires_grad]
        gradients = iter(torch.autograd.grad(losses, tracked, torch.ones_like(losses), create_graph=True))
        return [next(gradients) if part is not None and part.requires_grad else None for part in copy._scores]

    checked = unless_changed([labels, cost, *vars(structure).values()], again)
    return KernelValue.apply(found, checked, True, *structure._scores)


def tracked_loss(structure: "Inference", labels: Tensor, semiring: Semiring, found: Marginals) -> Tensor:
    """Put the losses in `found` under autograd."""
    if not needs_gradient(structure._scores):
        return found.values

    def again() -> tuple[Tensor | None, ...]:
        return map_parts(torch.sub, marginals(structure, semiring)[1], structure.indicator(labels))

    return KernelValue.apply(
        found, unless_changed([labels, *vars(structure).values()], again), True, *structure._scores
    )


def by_kernel(structure: "Inference", semiring: Semiring) -> Marginals | None:
    """Return the value and its gradient without a graph; None if no kernel gives them."""
    if semiring is LOG:
        return run("marginals", structure)
    found = run("best", structure)
    return None if found is None else with_nan_rows(found.scores, structure._indicator(found.labels))


def values_by_kernel(structure: "Inference", semiring: Semiring) -> Tensor | None:
    if semiring is LOG and (values := run("value", structure)) is not None:
        return values
    found = run("marginals" if semiring is LOG else "best", structure)
    return None if found is None else found[0]


def _is_tracked(structure: "Inference") -> bool:
    """Return whether a result needs its gradient. An export to ONNX keeps none."""
    return needs_gradient(structure._scores) and not torch.compiler.is_compiling()
