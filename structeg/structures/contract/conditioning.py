"""Structures and losses under `Evidence`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.devices import widest
from structeg.structures.common.objectives import objective_named
from structeg.structures.common.parts import forbidden_only, map_parts, present, refill
from structeg.structures.contract.base import Structure
from structeg.structures.evidence import Evidence


class BatchEvidence(NamedTuple):
    """This is the `Evidence` of a batch's incomplete rows as tensors, so that it moves to a device with the batch."""

    is_incomplete: Tensor  # [B]
    is_fixed: Tensor | None  # [B]; None if no row is
    required: Tensor  # [B]: what a row's evidence adds to the score of a structure that agrees with it
    scores: Tensor  # those of the incomplete rows, one after the other and without padding
    costs: Tensor

    @classmethod
    def of(cls, rows: Sequence[Evidence | None]) -> "BatchEvidence":
        """Gather the rows' evidence. A row of None has whole labels."""
        given = [row for row in rows if row is not None]
        is_fixed = [row is not None and row.is_fixed for row in rows]
        required = [0.0 if row is None else row.scores.clip(min=0).sum() for row in rows]
        return cls(
            torch.tensor([row is not None for row in rows], device="cpu"),
            torch.tensor(is_fixed, device="cpu") if any(is_fixed) else None,
            torch.from_numpy(np.array(required)),
            _joined([row.scores for row in given]),
            _joined([row.costs for row in given]),
        )


def shifted(structure: Structure, rows: Sequence[Array]) -> Structure:
    """Add these numbers to the first of the potentials. They come without padding, one array for each row."""
    return _with_added(structure, _joined(rows), present(structure.part_mask())[0])


def sharpened(structure: Structure, sharpness: float) -> Structure:
    """Return the structure with all its potentials times `sharpness`."""
    return structure.with_potentials(map_parts(lambda part: part * sharpness, structure._scores))


def incomplete_losses(structure: Structure, evidence: BatchEvidence, objective: str) -> Tensor:
    """Return smax(ℓ + s) − smax(s + e), [B]. With a fixed gold, the second term is ⟨gold, ℓ + s⟩.

    Only the entries of the incomplete rows have a meaning.
    """
    temperature, has_cost = objective_named(objective)
    device = structure._like.device
    structure = structure.with_potentials(map_parts(lambda part: part.to(widest(device)), structure._scores))
    mask = present(structure.part_mask())[0]
    mask = mask & evidence.is_incomplete.to(device).view(-1, *[1] * (mask.dim() - 1))

    def total(of: Structure) -> Tensor:
        return of.log_partition() if temperature else of.max_score()

    augmented = _with_added(structure, evidence.costs, mask) if has_cost else structure
    given = total(_with_added(structure, evidence.scores, mask))
    given = given - evidence.required.to(given)
    if evidence.is_fixed is not None:
        allowed = structure.with_potentials(map_parts(lambda part: forbidden_only(part.detach()), structure.potentials))
        expected = augmented._expect(_with_added(allowed, evidence.scores, mask).marginals())
        given = expected.where(evidence.is_fixed.to(device), given)
    return total(augmented) - given


def _joined(rows: Sequence[Array]) -> Tensor:
    return torch.from_numpy(np.concatenate([row.ravel() for row in rows]))


def _with_added(structure: Structure, values: Tensor, mask: Tensor) -> Structure:
    """Add the values to the first of the potentials, at the places where the mask is true."""
    first, *others = present(structure.potentials)
    added = first.new_zeros(first.shape).masked_scatter(mask, values.to(first))
    return structure.with_potentials(refill(structure.potentials, [first + added, *others]))
