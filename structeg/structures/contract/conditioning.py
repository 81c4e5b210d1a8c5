"""Structures and losses under `Evidence`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from structeg.arrays import Array
from structeg.structures.common.objectives import objective_named
from structeg.structures.common.parts import forbidden_only, map_parts, present, refill
from structeg.structures.contract.base import Structure
from structeg.structures.evidence import Evidence


def shifted(structure: Structure, rows: Sequence[Array]) -> Structure:
    """Add these numbers to the first of the potentials. They come without padding, one array for each row."""
    first, *others = present(structure.potentials)
    values = torch.from_numpy(np.concatenate([row.ravel() for row in rows])).to(first)
    added = torch.zeros_like(first).masked_scatter(present(structure.part_mask())[0], values)
    return structure.with_potentials(refill(structure.potentials, [first + added, *others]))


def sharpened(structure: Structure, sharpness: float) -> Structure:
    """Return the structure with all its potentials times `sharpness`."""
    return structure.with_potentials(map_parts(lambda part: part * sharpness, structure._scores))


def incomplete_losses(structure: Structure, evidence: Sequence[Evidence], objective: str) -> Tensor:
    """Return smax(ℓ + s) − smax(s + e), [B]. With a fixed gold, the second term is ⟨gold, ℓ + s⟩."""
    temperature, has_cost = objective_named(objective)
    scores = [row.scores for row in evidence]

    def total(of: Structure) -> Tensor:
        return of.log_partition() if temperature else of.max_score()

    augmented = shifted(structure, [row.costs for row in evidence]) if has_cost else structure
    given = total(shifted(structure, scores))
    given = given - given.new_tensor([row.clip(min=0).sum() for row in scores])
    if any(row.is_fixed for row in evidence):
        allowed = structure.with_potentials(map_parts(lambda part: forbidden_only(part.detach()), structure.potentials))
        expected = augmented._expect(shifted(allowed, scores).marginals())
        given = expected.where(given.new_tensor([row.is_fixed for row in evidence]) > 0, given)
    return total(augmented) - given
