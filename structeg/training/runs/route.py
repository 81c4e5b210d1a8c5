"""Chooses the route on which a solver trains a built-in model."""

from typing import TYPE_CHECKING

import numpy as np

from structeg.devices import free_bytes, has_triton
from structeg.linear.matrix import part_counts
from structeg.models.options import ModelOptions
from structeg.models.tagger.chain import MANY_STATES
from structeg.models.training_set import TrainingSet
from structeg.training.options import RunOptions

if TYPE_CHECKING:
    from structeg.optim.device.route import DeviceRoute

_BYTES_A_WEIGHT = 128  # w, its averages, the proximal term and the like
_MOST_MEMORY = 0.7  # of what is free. The rest is for a step's own buffers, and for the encoder.
_LARGEST_UNIT = 1e-9  # of the sums of features. With huge values among them, the small ones would be lost.


def choose_route(options: ModelOptions, run_options: RunOptions, sparse_states: int = 0) -> str:
    """general, fused or active. `sparse_states` are those of a tagger whose features allow the active route."""
    ranks = run_options.ranks
    if options.route == "general" or options.backend or options.solver == "compact_eg":
        return "general"
    stays_on_cpu = ranks.size == 1 and (run_options.fused_beside_gpu or options.route == "fused")
    if ranks.device.type != "cpu" and not stays_on_cpu:
        return "general"
    by_eg = options.solver == "eg" and run_options.optimizer is None and options.objective == "hinge"
    may_be_active = by_eg and ranks.size == 1 and run_options.active and options.route != "fused"
    return "active" if may_be_active and sparse_states >= (2 if options.route == "active" else MANY_STATES) else "fused"


def device_route(
    training_set: TrainingSet, options: ModelOptions, processes: int, batch_size: int
) -> "DeviceRoute | None":
    """In place of the general route on a GPU, where it can serve."""
    scorer = training_set.scorer
    matrix = scorer.matrix
    is_plain = options.route == "auto" and options.solver == "eg" and not (options.backend or options.dual_storage)
    if not (is_plain and processes == 1 and has_triton(scorer.weight)) or scorer.weight.numel() >= 2**31:
        return None
    if (inference := scorer.device_inference()) is None:
        return None
    from structeg.optim.device.route import BYTES_A_PART, DeviceRoute, unit_for

    features = sum(array.nbytes for array in matrix if isinstance(array, np.ndarray))
    needed = features + BYTES_A_PART * part_counts(matrix).sum() + _BYTES_A_WEIGHT * scorer.weight.numel()
    sample_weights = training_set.sample_weights
    unit = unit_for(matrix, 1.0 if sample_weights is None else sample_weights.max())
    if needed > _MOST_MEMORY * free_bytes(scorer.weight.device) or unit > _LARGEST_UNIT:
        return None
    return DeviceRoute(training_set, scorer, inference, batch_size, unit)
