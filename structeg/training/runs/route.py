"""Chooses the route on which a solver trains a built-in model."""

from structeg.models.options import ModelOptions
from structeg.models.tagger.model import MANY_STATES
from structeg.training.options import RunOptions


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
